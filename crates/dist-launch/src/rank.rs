//! One rank's process, and the process group that holds its children.

use std::io::{self, PipeReader, Read};
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::WaitStatus;

use crate::error::{Context, Error, Result};
use crate::job::Job;
use crate::output::Capture;
use crate::unix::{self, Watchdog};
use crate::verdict::{Accusation, Ending, Exit};

/// A process that SIGKILL has not ended by then is stuck in the kernel, and is given up on.
const KILL_WAIT: Duration = Duration::from_secs(5);

pub(crate) struct Rank<'job> {
    pub(crate) output: Capture,
    /// Filled in as the rank ends.
    ending: Ending,
    watchdog: &'job Watchdog,
    /// Where the rank says whom it blames. Read once, when the rank ends or is told to stop.
    report: Option<PipeReader>,
    frozen: bool,
    /// The rank and all of its children have ended.
    gone: bool,
    asked_to_stop: Option<Instant>,
    killed: Option<Instant>,
}

impl<'job> Rank<'job> {
    pub(crate) fn start(job: &'job Job, local_rank: u32, run_id: &str, restarts: u32) -> Result<Self> {
        let rank = job.environment.rank(local_rank);
        let (report, report_writer) = io::pipe().doing("make a pipe")?;
        rustix::io::ioctl_fionbio(&report, true).doing("set up a pipe")?;

        let program = &job.options.command[0];
        let mut command = Command::new(program);
        command.args(&job.options.command[1..]);
        job.environment.apply(&mut command, local_rank);
        command.env("DIST_RUN_ID", run_id).env("DIST_RESTART_COUNT", restarts.to_string());
        command.env("DIST_REPORT_FD", report_writer.as_raw_fd().to_string());
        command.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        unix::prepare_rank(&mut command, report_writer.as_raw_fd(), job.environment.cpus(local_rank));
        let output = Capture::attach(&mut command, rank, job.options)?;
        if restarts > 0 {
            output.note(format_args!("restart {restarts}"));
        }

        let started = command.spawn().map_err(|source| Error::Start { program: program.display().to_string(), source });
        let pid = started?.id() as i32;
        job.watchdog.watch(pid);
        Ok(Self {
            output,
            ending: Ending { rank, node: job.options.node_rank, pid, ..Ending::default() },
            watchdog: &job.watchdog,
            report: Some(report),
            frozen: false,
            gone: false,
            asked_to_stop: None,
            killed: None,
        })
    }

    /// What is known so far of how the rank ended, without its output.
    pub(crate) fn ending(&self) -> &Ending {
        &self.ending
    }

    pub(crate) fn is_running(&self) -> bool {
        self.ending.exit.is_none()
    }

    pub(crate) fn is_frozen(&self) -> bool {
        self.frozen
    }

    /// Takes in what `wait` said of this rank's process.
    pub(crate) fn observe(&mut self, status: WaitStatus) {
        self.frozen = status.stopped();
        self.ending.exit = status.exit_status().map(Exit::Code).or(status.terminating_signal().map(Exit::Signal));
        if !self.is_running() {
            self.read_report();
        }
    }

    /// Whether the rank and all of its children have ended.
    pub(crate) fn is_gone(&mut self) -> bool {
        let stuck = self.killed.is_some_and(|killed| killed.elapsed() > KILL_WAIT);
        if !self.gone && (stuck || (!self.is_running() && !unix::kill(-self.ending.pid, 0))) {
            self.gone = true;
            self.watchdog.forget(self.ending.pid);
        }
        self.gone
    }

    /// Signals the rank alone: its children may not expect the signal.
    pub(crate) fn signal(&self, signal: i32) {
        if self.is_running() {
            unix::kill(self.ending.pid, signal);
        }
    }

    pub(crate) fn signal_group(&self, signal: i32) {
        // A rank can leave its own group, which is then empty.
        if !self.gone && !unix::kill(-self.ending.pid, signal) {
            self.signal(signal);
        }
    }

    /// Starts the grace period with `signal`, unless it has started.
    pub(crate) fn ask_to_stop(&mut self, signal: i32) {
        if self.asked_to_stop.is_none() {
            // What the rank says from here on is about the stopping, not about its cause.
            self.read_report();
            self.ending.stopped = self.is_running();
            self.asked_to_stop = Some(Instant::now());
            self.signal_group(signal);
            self.signal_group(libc::SIGCONT);
        }
    }

    /// Kills the rank and its children if they were asked to stop at least `grace` ago.
    pub(crate) fn kill_after(&mut self, grace: Duration) {
        if self.killed.is_none() && self.asked_to_stop.is_some_and(|asked| asked.elapsed() >= grace) {
            self.killed = Some(Instant::now());
            self.signal_group(libc::SIGKILL);
        }
    }

    fn read_report(&mut self) {
        let mut bytes = [0; 4096];
        if let Some(Ok(count)) = self.report.take().map(|mut report| report.read(&mut bytes)) {
            self.ending.accusation = Accusation::parse(&bytes[..count]);
        }
    }
}

impl Drop for Rank<'_> {
    fn drop(&mut self) {
        self.signal_group(libc::SIGKILL);
    }
}
