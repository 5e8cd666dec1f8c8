//! A job from start to end: the nodes meet, and then attempts run until one is the last.

use dist_core::process::clock::TickerThread;
use dist_transport::Config;

use crate::attempt::Attempt;
use crate::console::Logger;
use crate::environment::{Environment, Run};
use crate::error::{Context, Error, Result};
use crate::event::Events;
use crate::job::Job;
use crate::messages::Message;
use crate::nodes::Nodes;
use crate::options::Options;
use crate::watchdog::Watchdog;

/// Runs the job, and gives the status to exit with.
pub(crate) fn run(options: Options) -> Result<u8> {
    // A malformed setting is reported once here, not once by each rank.
    let settings = &Config::settings_from_env()?;
    let options = &options.with_defaults(settings)?;
    // While there is no thread, handler or socket for the fork to copy.
    let watchdog = Watchdog::start(options.nproc_per_node as usize).doing("start the watchdog")?;
    #[cfg(target_os = "linux")]
    crate::linux::adopt_orphans();
    let (events, logger) = (&Events::start()?, Logger::start()?);
    let _ticking = TickerThread::start().doing("start a thread")?;
    let outcome = Nodes::connect(options, settings, events).and_then(|(nodes, assignment)| {
        let (nodes, logger, world_size, timeout) = (&nodes, &logger, assignment.world_size, settings.timeout);
        let outcome = Environment::new(options, settings, &assignment).and_then(|environment| {
            attempts(
                &Job { options, world_size, timeout, environment, events, logger, nodes, watchdog },
                &assignment.job_id,
            )
        });
        outcome.inspect_err(|error| nodes.tell(&Message::quit(options.node_rank, error)))
    });
    let status = outcome.inspect_err(|error| logger.say(error)).unwrap_or_else(|error| error.status());
    logger.finish(events);
    Ok(status)
}

fn attempts(job: &Job, job_id: &str) -> Result<u8> {
    if let Some(min_ranks) = job.options.min_ranks.filter(|&min_ranks| min_ranks > job.world_size) {
        return Err(Error::Setting(format!("--min-ranks is {min_ranks}, but the job has only {}", job.world_size)));
    }
    let mut run = Run::new(job_id, 0);
    loop {
        let (result, again) = Attempt::start(job, &run)?.supervise()?;
        if !(result.summary.is_empty() || job.options.quiet && result.self_explained) {
            job.logger.say(&result.summary);
        }
        if !again {
            return Ok(result.status);
        }
        run = Run::new(job_id, run.restarts + 1);
        let (restarts, most) = (run.restarts, job.options.max_restarts);
        job.logger.say(format_args!("starting all ranks again (restart {restarts} of {most})"));
    }
}
