//! One rank's process, and the process group that holds its children.

use std::io::{self, PipeWriter, Write};
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dist_core::config::pipe_variables;
use dist_core::distrun::Notice;
use dist_core::process::clock;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitStatus, kill_process, kill_process_group, test_kill_process_group};

use crate::environment::Run;
use crate::error::{Context, Error, Result};
use crate::job::Job;
use crate::output::Capture;
use crate::rank_exit::{Exit, Intervention, RankExit};
use crate::reports::{RankEvent, Reports};
use crate::unix;
use crate::watchdog::Watchdog;

/// A process that SIGKILL has not ended by then is stuck in the kernel, and is given up on.
const KILL_WAIT: Duration = Duration::from_secs(5);

pub(crate) struct Rank<'job> {
    pub(crate) output: Capture,
    /// Filled in as the rank ends, but for its output.
    pub(crate) ending: RankExit,
    /// Shared with the threads that tag its output.
    pub(crate) reports: Arc<Mutex<Reports>>,
    exits: PipeWriter,
    pid: Pid,
    watchdog: &'job Watchdog,
    frozen: bool,
    /// Its rank at the start of the job, which a replacement has not.
    first_rank: Option<u32>,
    /// The others have been told not to wait for it.
    is_absent: bool,
    /// Its own exit has been passed on.
    vouched_for: bool,
    /// The rank and all of its children have ended.
    gone: bool,
    asked_to_stop: Option<Instant>,
    killed: Option<Instant>,
}

impl<'job> Rank<'job> {
    /// Starts one of the job's first ranks, or with addresses to `join` at, a replacement.
    pub(crate) fn start(job: &'job Job, run: &Run, local_rank: u32, join: Option<&str>) -> Result<Self> {
        let rank = job.environment.rank(local_rank);
        let (reports, their_reports) = Reports::open().doing("make a pipe")?;
        let reports = Arc::new(Mutex::new(reports));
        let (their_exits, exits) = io::pipe().doing("make a pipe")?;
        rustix::io::ioctl_fionbio(&exits, true).doing("set up a pipe")?;
        let pipes = [their_reports.as_raw_fd(), their_exits.as_raw_fd()];

        let program = &job.options.command[0];
        let mut command = Command::new(program);
        command.args(&job.options.command[1..]);
        job.environment.apply(&mut command, run, local_rank, join);
        command.envs(pipe_variables("DIST_REPORT", &their_reports).doing("set up a pipe")?);
        command.envs(pipe_variables("DIST_EXITS", &their_exits).doing("set up a pipe")?);
        command.stdin(if rank == 0 && join.is_none() { Stdio::inherit() } else { Stdio::null() });
        unix::prepare_rank(&mut command, pipes, job.environment.cpus(local_rank));

        let (first_rank, heard) = (join.is_none().then_some(rank), reports.clone());
        let tag = move || match heard.lock().catch_up().rank.or(first_rank) {
            Some(rank) => format!("[rank {rank}] "),
            None => "[joining] ".to_owned(),
        };
        let output = Capture::attach(&mut command, rank, tag, job.options)?;
        if join.is_some() {
            output.note("replacement");
        } else if run.restarts > 0 {
            output.note(format_args!("restart {}", run.restarts));
        }

        let started = command.spawn().map_err(|source| Error::Start { program: program.display().to_string(), source });
        let pid = Pid::from_child(&started?);
        job.watchdog.watch(pid);
        Ok(Self {
            output,
            ending: RankExit { rank, node: job.options.node_rank, pid: pid.as_raw_pid(), ..RankExit::default() },
            reports,
            exits,
            pid,
            watchdog: &job.watchdog,
            frozen: false,
            first_rank,
            is_absent: false,
            vouched_for: false,
            gone: false,
            asked_to_stop: None,
            killed: None,
        })
    }

    pub(crate) fn is_running(&self) -> bool {
        self.ending.exit.is_none() && !self.gone
    }

    pub(crate) fn is_frozen(&self) -> bool {
        self.frozen
    }

    /// Takes in what `wait` said, if that was of this rank's process.
    pub(crate) fn observe(&mut self, pid: Pid, status: WaitStatus) {
        if self.is_running() && pid == self.pid {
            self.frozen = status.stopped();
            self.ending.exit = status.exit_status().map(Exit::Code).or(status.terminating_signal().map(Exit::Signal));
            if !self.is_running() && self.ending.intervention.is_none() {
                self.note_blame();
            }
        }
    }

    /// What the rank has reported since the last call, and at last its own exit.
    pub(crate) fn rank_events(&mut self) -> Vec<RankEvent> {
        let mut reports = self.reports.lock();
        let mut rank_events = std::mem::take(&mut reports.catch_up().rank_events);
        let exit = reports.proof_of_exit(self.first_rank).filter(|_| self.ending.exit.is_some() && !self.vouched_for);
        self.vouched_for |= exit.is_some();
        // One that has voted shows that the job has started.
        let is_absent = !self.is_running() && (reports.rank.is_none() || self.vouched_for && reports.voted == 0);
        let absent = self.first_rank.filter(|_| is_absent && !std::mem::replace(&mut self.is_absent, true));
        rank_events.extend(exit.into_iter().chain(absent.map(|rank| RankEvent::Absent { rank })));
        rank_events
    }

    /// Whether it is one of the job's first ranks, and has yet to meet the others.
    pub(crate) fn is_to_start(&self) -> bool {
        self.first_rank.is_some() && self.reports.lock().rank.is_none()
    }

    /// A rank that does not read its pipe misses this.
    pub(crate) fn tell(&self, notice: &Notice) {
        let _ = (&self.exits).write(format!("{notice}\n").as_bytes());
    }

    /// Whether the rank and all of its children have ended.
    pub(crate) fn is_gone(&mut self) -> bool {
        let stuck = self.killed.is_some_and(|killed| clock::since(killed) > KILL_WAIT);
        if !self.gone && (stuck || (!self.is_running() && test_kill_process_group(self.pid).is_err())) {
            self.gone = true;
            self.watchdog.forget(self.pid);
        }
        self.gone
    }

    /// Signals the rank alone: its children may not expect the signal.
    pub(crate) fn signal(&self, signal: Signal) {
        if self.is_running() {
            let _ = kill_process(self.pid, signal);
        }
    }

    pub(crate) fn signal_group(&self, signal: Signal) {
        // A rank can leave its own group, which is then empty.
        if !self.gone && kill_process_group(self.pid, signal).is_err() {
            self.signal(signal);
        }
    }

    /// Starts the grace period with `signal`, unless it has started.
    pub(crate) fn ask_to_stop(&mut self, signal: Signal) {
        if self.asked_to_stop.is_none() {
            self.intervene(Intervention::AskedToStop);
            self.signal_group(signal);
            self.signal_group(Signal::CONT);
        }
    }

    /// Kills a frozen rank without waking it.
    pub(crate) fn kill_frozen(&mut self) {
        if self.asked_to_stop.is_none() {
            self.intervene(Intervention::KilledFrozen);
            self.kill_after(Duration::ZERO);
        }
    }

    /// Kills the rank and its children if they were asked to stop at least `grace` ago.
    pub(crate) fn kill_after(&mut self, grace: Duration) {
        if self.killed.is_none() && self.asked_to_stop.is_some_and(|asked| clock::since(asked) >= grace) {
            self.killed = Some(clock::now());
            self.signal_group(Signal::KILL);
        }
    }

    fn intervene(&mut self, intervention: Intervention) {
        self.asked_to_stop = Some(clock::now());
        if self.is_running() {
            // What the rank says from here on is about the stopping, not about its cause.
            self.note_blame();
            self.ending.intervention = Some(intervention);
        }
    }

    fn note_blame(&mut self) {
        // A rank that a signal has killed, or that has succeeded, did not end over a failed call.
        let may_have_given_up = !matches!(self.ending.exit, Some(Exit::Signal(_) | Exit::Code(0)));
        let mut reports = self.reports.lock();
        let suspicion = reports.catch_up().recent_suspicion().filter(|_| may_have_given_up);
        self.ending.blame = suspicion.or_else(|| reports.blame.clone());
    }
}

impl Drop for Rank<'_> {
    fn drop(&mut self) {
        self.signal_group(Signal::KILL);
    }
}
