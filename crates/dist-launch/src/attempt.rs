//! One run of all ranks: watching them, ending them, and agreeing with the other nodes on how it went.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rustix::process::{WaitOptions, wait};

use crate::environment::random_hex;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::job::Job;
use crate::nodes::Message;
use crate::rank::Rank;
use crate::unix;
use crate::verdict::{Alarm, Ending, Exit, Verdict, judge};

/// After a failure, ranks get this long to hear of it from the library, say so and end by themselves.
const VICTIM_WAIT: Duration = Duration::from_secs(1);
/// A rank that others blame gets longer, since its own last words and exit status are what the user needs.
const CULPRIT_WAIT: Duration = Duration::from_secs(5);
/// How often to look at what raises no event: deadlines, the ranks' children and their output.
const TICK: Duration = Duration::from_millis(5);
const IDLE_TICK: Duration = Duration::from_secs(1);

/// The verdict, and the next attempt's run id if there is to be one.
type Outcome = (Verdict, Option<String>);

pub(crate) struct Attempt<'job> {
    job: &'job Job<'job>,
    restarts: u32,
    ranks: Vec<Rank<'job>>,
    first_alarm: Option<Alarm>,
    /// Since when whatever still runs here has been due to end.
    ending_since: Option<Instant>,
    accused: BTreeSet<u32>,
    /// Some node got a signal that ends the job, which rules out a restart.
    interrupted: bool,
    /// The one that this node got.
    signal: Option<i32>,
    /// Why there will be no verdict.
    broken: Option<Error>,
    /// This node's endings have been handed in.
    reported: bool,
    /// On node 0, the endings handed in so far.
    endings: BTreeMap<u32, Ending>,
    outcome: Option<Outcome>,
}

impl<'job> Attempt<'job> {
    pub(crate) fn start(job: &'job Job, run_id: &str, restarts: u32) -> Result<Self> {
        let ranks = (0..job.options.nproc_per_node).map(|local_rank| Rank::start(job, local_rank, run_id, restarts));
        Ok(Self {
            job,
            restarts,
            ranks: ranks.collect::<Result<_>>()?,
            first_alarm: None,
            ending_since: None,
            accused: BTreeSet::new(),
            interrupted: false,
            signal: None,
            broken: None,
            reported: false,
            endings: BTreeMap::new(),
            outcome: None,
        })
    }

    pub(crate) fn supervise(mut self) -> Result<Outcome> {
        loop {
            let hurried = self.ending_since.is_some() && !self.reported;
            if let Some(event) = self.job.events.next(if hurried { TICK } else { IDLE_TICK }) {
                self.handle(event);
            }
            self.end_overdue_ranks();
            // No short cut: each rank has to notice that its group is empty.
            if self.ranks.iter_mut().fold(true, |all, rank| rank.is_gone() & all) {
                self.conclude()?;
            }
            match (self.outcome.take(), self.signal) {
                // The signal crossed node 0's decision to restart.
                (Some((_, Some(_))), Some(signal)) => return Err(Error::Interrupted(signal)),
                (Some(outcome), _) => return Ok(outcome),
                (None, _) => {}
            }
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Child => self.reap(),
            Event::Forward(signal) => self.ranks.iter().for_each(|rank| rank.signal(signal)),
            Event::Suspend => {
                self.ranks.iter().for_each(|rank| rank.signal_group(libc::SIGSTOP));
                unix::kill(std::process::id() as i32, libc::SIGSTOP);
                self.ranks.iter().for_each(|rank| rank.signal_group(libc::SIGCONT));
            }
            // Only Ctrl-C counts twice: schedulers and wrappers repeat SIGTERM without meaning more by it.
            Event::Stop(libc::SIGINT) if self.signal.is_some() => self.broken = Some(Error::Interrupted(libc::SIGINT)),
            Event::Stop(signal) => {
                self.signal = Some(signal);
                self.raise(Alarm::Interrupted { node: self.job.options.node_rank, signal });
            }
            Event::Message { message: Message::Alarm(alarm), .. } if self.job.nodes.is_leader() => self.raise(alarm),
            Event::Message { message: Message::Alarm(alarm), .. } => self.obey(alarm),
            Event::Message { message: Message::Ended(ending), .. } => self.record(ending),
            Event::Message { message: Message::Verdict { verdict, next_run_id }, .. } => {
                self.outcome = Some((verdict, next_run_id));
            }
            Event::Message { message: Message::Quit { reason }, .. } => self.give_up(reason),
            Event::Message { node, .. } => self.give_up(format!("node {node} sent a message out of turn")),
            Event::NodeLost { node, reason } => self.give_up(format!("the launcher of node {node} was lost: {reason}")),
            Event::Arrived(_) => {}
        }
    }

    fn reap(&mut self) {
        let mut failures = Vec::new();
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED) {
            let pid = pid.as_raw_nonzero().get();
            let Some(rank) = self.ranks.iter_mut().find(|rank| rank.is_running() && rank.ending().pid == pid) else {
                continue;
            };
            rank.observe(status);
            let ending = rank.ending();
            let culprit = ending.accusation.as_ref().map(|accusation| accusation.culprit);
            failures.extend(ending.failure().map(|exit| (exit, Alarm::Failed { rank: ending.rank, culprit })));
        }
        // Of ranks found dead together, one that a signal killed is likelier the cause than one that exited.
        failures.sort_by_key(|(exit, _)| matches!(exit, Exit::Code(_)));
        failures.into_iter().for_each(|(_, alarm)| self.raise(alarm));
        if !self.ranks.iter().any(Rank::is_running) {
            self.ending_since.get_or_insert_with(Instant::now);
        }
    }

    /// Acts on an alarm, and passes it on: to node 0, or from there to all.
    fn raise(&mut self, alarm: Alarm) {
        self.job.nodes.tell(&Message::Alarm(alarm));
        self.obey(alarm);
    }

    fn obey(&mut self, alarm: Alarm) {
        self.first_alarm.get_or_insert(alarm);
        self.ending_since.get_or_insert_with(Instant::now);
        match alarm {
            Alarm::Failed { culprit, .. } => self.accused.extend(culprit),
            Alarm::Interrupted { signal, .. } => {
                self.interrupted = true;
                self.ranks.iter_mut().for_each(|rank| rank.ask_to_stop(signal));
            }
        }
    }

    fn give_up(&mut self, reason: String) {
        self.job.nodes.tell(&Message::Quit { reason: reason.clone() });
        self.broken.get_or_insert(Error::Nodes(reason));
        self.ending_since.get_or_insert_with(Instant::now);
    }

    fn end_overdue_ranks(&mut self) {
        let Some(since) = self.ending_since else { return };
        let grace = if self.is_impatient() { Duration::ZERO } else { self.job.options.grace_period };
        for rank in &mut self.ranks {
            let spared = self.accused.contains(&rank.ending().rank) && rank.is_running() && !rank.is_frozen();
            if since.elapsed() >= if spared { CULPRIT_WAIT } else { VICTIM_WAIT } {
                rank.ask_to_stop(libc::SIGTERM);
            }
            rank.kill_after(grace);
        }
    }

    /// Whether the user has pressed Ctrl-C twice.
    fn is_impatient(&self) -> bool {
        matches!(self.broken, Some(Error::Interrupted(_)))
    }

    /// With all of this node's processes gone, moves towards the verdict.
    fn conclude(&mut self) -> Result<()> {
        // Output waits for a slow reader, but a signal must end the launcher even if nobody reads at all.
        let overdue =
            self.ending_since.is_some_and(|since| since.elapsed() > self.job.options.grace_period + VICTIM_WAIT);
        let drained = self.ranks.iter_mut().fold(true, |all, rank| rank.output.drained() & all);
        if !(drained || self.is_impatient() || self.interrupted && overdue) {
            return Ok(());
        }
        if let Some(error) = self.broken.take() {
            return Err(error);
        }
        if !std::mem::replace(&mut self.reported, true) {
            let endings =
                self.ranks.iter().map(|rank| Ending { last_lines: rank.output.last_lines(), ..rank.ending().clone() });
            for ending in endings.collect::<Vec<_>>() {
                self.record(ending);
            }
        }
        if self.job.nodes.is_leader() && self.endings.len() == self.job.nodes.world_size() {
            let verdict = judge(self.first_alarm, &self.endings);
            let again = verdict.status != 0 && !self.interrupted && self.restarts < self.job.options.max_restarts;
            let next_run_id = again.then(random_hex::<16>).transpose()?;
            self.job.nodes.tell(&Message::Verdict { verdict: verdict.clone(), next_run_id: next_run_id.clone() });
            self.outcome = Some((verdict, next_run_id));
        }
        Ok(())
    }

    fn record(&mut self, ending: Ending) {
        if !self.job.nodes.is_leader() {
            self.job.nodes.tell(&Message::Ended(ending));
        } else if (ending.rank as usize) < self.job.nodes.world_size() {
            self.endings.insert(ending.rank, ending);
        }
    }
}
