//! One run of all ranks, in which the nodes agree on when it ends and how it went.
//!
//! Node 0 is the coordinator. In a job that survives losses, a node that loses node 0 becomes its own.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rustix::process::Signal;

use crate::environment::Run;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::job::Job;
use crate::job_result::{JobResult, StopCause, job_result};
use crate::job_state::{JobState, JobStatus, SlotReport, SlotState};
use crate::messages::Message;
use crate::rank_exit::RankExit;
use crate::reports::RankEvent;
use crate::worker_group::WorkerGroup;

/// How often to look at what raises no event: reports, deadlines, the ranks' children and their output.
const TICK: Duration = Duration::from_millis(50);
const HURRIED_TICK: Duration = Duration::from_millis(5);

/// The result, and whether all ranks are to start again.
type Outcome = (JobResult, bool);

pub(crate) struct Attempt<'job> {
    job: &'job Job<'job>,
    workers: WorkerGroup<'job>,
    job_state: JobState,
    is_coordinator: bool,
    may_restart: bool,
    first_cause: Option<StopCause>,
    /// Some node got a signal that ends the job.
    interrupted: bool,
    /// The one that this node got.
    signal: Option<Signal>,
    /// That signal takes only this node out of the job.
    withdrawing: bool,
    /// The coordinator has said that the members have finished.
    finished: bool,
    /// Why there will be no result.
    broken: Option<Error>,
    /// This node's exits have been handed in.
    reported: bool,
    /// The nodes whose exits this one still waits for.
    awaited: BTreeSet<u32>,
    exits: BTreeMap<u32, RankExit>,
    outcome: Option<Outcome>,
}

impl<'job> Attempt<'job> {
    pub(crate) fn start(job: &'job Job, run: &'job Run) -> Result<Self> {
        let is_coordinator = job.nodes.is_leader();
        Ok(Self {
            job,
            workers: WorkerGroup::start(job, run)?,
            job_state: JobState::new(job.world_size, job.options.min_ranks.unwrap_or(0)),
            is_coordinator,
            may_restart: run.restarts < job.options.max_restarts,
            first_cause: None,
            interrupted: false,
            signal: None,
            withdrawing: false,
            finished: false,
            broken: None,
            reported: false,
            awaited: (1..job.options.nnodes).filter(|_| is_coordinator).collect(),
            exits: BTreeMap::new(),
            outcome: None,
        })
    }

    pub(crate) fn supervise(mut self) -> Result<Outcome> {
        loop {
            if !self.reported {
                self.poll_workers();
            }
            self.check_job();
            self.workers.check_timers(if self.is_forced() { Duration::ZERO } else { self.job.options.grace_period });
            if self.workers.is_gone() {
                self.conclude()?;
            }
            match (self.outcome.take(), self.signal) {
                // The signal crossed node 0's decision to restart.
                (Some((_, true)), Some(signal)) => return Err(Error::Interrupted(signal)),
                (Some(outcome), _) => return Ok(outcome),
                (None, _) => {}
            }
            let hurried = self.workers.is_ending() && !self.reported;
            if let Some(event) = self.job.events.next(if hurried { HURRIED_TICK } else { TICK }) {
                self.handle(event);
            }
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Child | Event::Connected(_) => {}
            Event::Forward(signal) => self.workers.forward(signal),
            Event::Suspend => self.workers.suspend(),
            // Only Ctrl-C counts twice: schedulers and wrappers repeat SIGTERM without meaning more by it.
            Event::Stop(Signal::INT) if self.signal.is_some() => self.broken = Some(Error::Interrupted(Signal::INT)),
            Event::Stop(signal) => self.interrupt(signal),
            Event::Message { node, message } => self.receive(node, message),
            Event::NodeLost { node, reason } => {
                self.lose(node, format!("the launcher of node {node} was lost: {reason}"))
            }
        }
    }

    fn receive(&mut self, node: u32, message: Message) {
        let is_leader = self.job.nodes.is_leader();
        match message {
            Message::StopCause(cause) if is_leader => self.broadcast(cause),
            Message::StopCause(cause) => self.act_on(cause),
            Message::RankEvent(rank_events) => self.relay(rank_events, Some(node)),
            Message::Quit { reason } => self.give_up(reason),
            Message::SlotReport(report) if is_leader => self.job_state.update(report),
            Message::Ended(ending) if is_leader => drop(self.exits.insert(ending.rank, ending)),
            Message::AllEnded if is_leader => drop(self.awaited.remove(&node)),
            Message::Finished if !is_leader => self.workers.finish(),
            Message::JobResult { result, again } if !is_leader => self.outcome = Some((result, again)),
            _ => self.give_up(format!("node {node} sent a message out of turn")),
        }
    }

    fn poll_workers(&mut self) {
        let rank_events = self.workers.rank_events();
        let changes = self.workers.changes(!self.is_coordinator || self.job_state.has_members());
        // Events first: they are what excuses a loss.
        rank_events.into_iter().for_each(|rank_events| self.relay(rank_events, None));
        changes.into_iter().for_each(|report| self.note(report));
    }

    /// Acts on events, and passes it on to the nodes that it did not come `from`.
    fn relay(&mut self, rank_events: RankEvent, from: Option<u32>) {
        let known = matches!(rank_events, RankEvent::Out { rank } if !self.job_state.mark_excluded(rank));
        if self.workers.handle(&rank_events) && !known {
            self.job.nodes.tell_all_but(from, &Message::RankEvent(rank_events));
        }
    }

    fn note(&mut self, report: SlotReport) {
        if self.job.options.survives() {
            self.job_state.update(report);
            self.job.nodes.tell_leader(&Message::SlotReport(report));
        } else if let SlotState::Lost { culprit, .. } = report.state {
            self.broadcast(StopCause::Failed { rank: Some(report.rank), culprit, reason: None });
        }
    }

    /// As the coordinator of a job that survives losses, ends it if it has finished or cannot.
    fn check_job(&mut self) {
        if self.is_coordinator && self.job.options.survives() && self.first_cause.is_none() {
            match self.job_state.status() {
                JobStatus::Finished if !std::mem::replace(&mut self.finished, true) => {
                    self.job.nodes.tell(&Message::Finished);
                    self.job_state.drop_minimum();
                    self.workers.finish();
                }
                JobStatus::Failed(cause) => self.broadcast(cause),
                JobStatus::Finished | JobStatus::Running => {}
            }
        }
    }

    fn interrupt(&mut self, signal: Signal) {
        self.signal = Some(signal);
        let cause = StopCause::Interrupted { node: self.job.options.node_rank, signal: signal.as_raw() };
        // A machine that is shut down or taken back sends these. A scheduler that ends the job signals every node.
        if self.job.options.survives() && matches!(signal, Signal::TERM | Signal::HUP) {
            self.withdrawing = true;
            self.act_on(cause);
        } else {
            self.broadcast(cause);
        }
    }

    /// Acts on a cause to stop, and passes it on: to node 0, or from there to all.
    fn broadcast(&mut self, cause: StopCause) {
        self.job.nodes.tell(&Message::StopCause(cause.clone()));
        self.act_on(cause);
    }

    fn act_on(&mut self, cause: StopCause) {
        match cause {
            StopCause::Failed { culprit, .. } => self.workers.end(culprit),
            StopCause::Interrupted { signal, .. } => {
                (self.interrupted, self.may_restart) = (true, false);
                self.workers.stop(Signal::from_named_raw(signal).unwrap_or(Signal::TERM));
            }
        }
        self.first_cause.get_or_insert(cause);
    }

    fn lose(&mut self, node: u32, reason: String) {
        if !self.job.options.survives() {
            return self.give_up(reason);
        }
        if !self.workers.is_ending() {
            self.job.logger.say(reason);
        }
        let ranks = self.job.nodes.ranks_of(node);
        if self.job_state.lose_node(node, ranks.len()) {
            ranks.for_each(|rank| self.relay(RankEvent::Absent { rank }, Some(node)));
        }
        self.awaited.remove(&node);
        (self.is_coordinator, self.may_restart) = (true, false);
    }

    fn give_up(&mut self, reason: String) {
        self.job.nodes.tell(&Message::Quit { reason: reason.clone() });
        self.broken.get_or_insert(Error::Nodes(reason));
        self.workers.end(None);
    }

    /// Whether the user has pressed Ctrl-C twice.
    fn is_forced(&self) -> bool {
        matches!(self.broken, Some(Error::Interrupted(_)))
    }

    /// With all of this node's processes gone, moves towards the result.
    fn conclude(&mut self) -> Result<()> {
        // Output waits for a slow reader, but a signal must end the launcher even if nobody reads at all.
        if !(self.workers.is_drained() || self.is_forced() || self.interrupted && self.workers.is_overdue()) {
            return Ok(());
        }
        if let Some(error) = self.broken.take() {
            return Err(error);
        }
        if !self.reported {
            self.report_exits();
        }
        if self.withdrawing {
            self.outcome = Some((job_result(self.first_cause.as_ref(), &self.exits), false));
        } else if self.is_coordinator && self.awaited.is_empty() {
            let result = job_result(self.first_cause.as_ref(), &self.exits);
            let again = result.status != 0 && self.may_restart;
            self.job.nodes.tell(&Message::JobResult { result: result.clone(), again });
            self.outcome = Some((result, again));
        }
        Ok(())
    }

    fn report_exits(&mut self) {
        // The last child of a rank may have ended since the last look.
        self.poll_workers();
        self.reported = true;
        for ending in self.workers.exits() {
            self.job.nodes.tell_leader(&Message::Ended(ending.clone()));
            self.exits.insert(ending.rank, ending);
        }
        // Node 0 must not count on a node that withdraws for a restart.
        if !self.withdrawing {
            self.job.nodes.tell_leader(&Message::AllEnded);
        }
    }
}
