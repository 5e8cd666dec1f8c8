//! A job from start to end: the nodes meet, and then attempts run until one is the last.

use dist_transport::Config;

use crate::attempt::Attempt;
use crate::environment::Environment;
use crate::error::{Context, Error, Result};
use crate::event::Events;
use crate::nodes::{Message, Nodes};
use crate::options::Options;
use crate::output::say;
use crate::unix::Watchdog;

/// What all attempts share.
pub(crate) struct Job<'a> {
    pub(crate) options: &'a Options,
    pub(crate) environment: Environment,
    pub(crate) events: &'a Events,
    pub(crate) nodes: &'a Nodes,
    pub(crate) watchdog: Watchdog,
}

/// Runs the job, and gives the status to exit with.
pub(crate) fn run(options: &Options) -> Result<u8> {
    // A malformed setting is reported once here, not once by each rank.
    let settings = &Config::settings_from_env().map_err(|error| Error::Setting(error.to_string()))?;
    // While there is no thread, handler or socket for the fork to copy.
    let watchdog = Watchdog::start(options.nproc_per_node as usize).doing("start the watchdog")?;
    #[cfg(target_os = "linux")]
    crate::linux::adopt_orphans();
    let events = &Events::start()?;
    let (nodes, place) = &Nodes::meet(options, settings, events)?;
    let outcome = Environment::new(options, settings, place)
        .and_then(|environment| attempts(&Job { options, environment, events, nodes, watchdog }, &place.run_id));
    outcome.inspect_err(|error| nodes.tell(&Message::quit(options.node_rank, error)))
}

fn attempts(job: &Job, first_run_id: &str) -> Result<u8> {
    let (mut run_id, mut restarts) = (first_run_id.to_owned(), 0);
    loop {
        let (verdict, next_run_id) = Attempt::start(job, &run_id, restarts)?.supervise()?;
        if !(verdict.summary.is_empty() || job.options.quiet && verdict.self_explained) {
            say(&verdict.summary);
        }
        let Some(next_run_id) = next_run_id else { return Ok(verdict.status) };
        (run_id, restarts) = (next_run_id, restarts + 1);
        say(format_args!("starting all ranks again (restart {restarts} of {})", job.options.max_restarts));
    }
}
