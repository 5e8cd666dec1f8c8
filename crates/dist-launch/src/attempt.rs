//! One run of all ranks, in which the nodes agree on when it ends and how it went.
//!
//! Node 0 is the judge. In a job that survives losses, a node that loses node 0 becomes its own.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rustix::process::Signal;

use crate::census::{Census, Outlook, Seat, Standing};
use crate::crew::Crew;
use crate::ending::Ending;
use crate::environment::Run;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::job::Job;
use crate::nodes::Message;
use crate::reports::News;
use crate::verdict::{Alarm, Verdict, judge};

/// How often to look at what raises no event: reports, deadlines, the ranks' children and their output.
const TICK: Duration = Duration::from_millis(50);
const HURRIED_TICK: Duration = Duration::from_millis(5);

/// The verdict, and whether all ranks are to start again.
type Outcome = (Verdict, bool);

pub(crate) struct Attempt<'job> {
    job: &'job Job<'job>,
    crew: Crew<'job>,
    census: Census,
    is_judge: bool,
    may_restart: bool,
    first_alarm: Option<Alarm>,
    /// Some node got a signal that ends the job.
    interrupted: bool,
    /// The one that this node got.
    signal: Option<Signal>,
    /// That signal takes only this node out of the job.
    withdrawing: bool,
    /// The judge has said that the members have finished.
    finished: bool,
    /// Why there will be no verdict.
    broken: Option<Error>,
    /// This node's endings have been handed in.
    reported: bool,
    /// The nodes whose endings this one still waits for.
    awaited: BTreeSet<u32>,
    endings: BTreeMap<u32, Ending>,
    outcome: Option<Outcome>,
}

impl<'job> Attempt<'job> {
    pub(crate) fn start(job: &'job Job, run: &'job Run) -> Result<Self> {
        let is_judge = job.nodes.is_leader();
        Ok(Self {
            job,
            crew: Crew::start(job, run)?,
            census: Census::new(job.world_size, job.options.min_ranks.unwrap_or(0)),
            is_judge,
            may_restart: run.restarts < job.options.max_restarts,
            first_alarm: None,
            interrupted: false,
            signal: None,
            withdrawing: false,
            finished: false,
            broken: None,
            reported: false,
            awaited: (1..job.options.nnodes).filter(|_| is_judge).collect(),
            endings: BTreeMap::new(),
            outcome: None,
        })
    }

    pub(crate) fn supervise(mut self) -> Result<Outcome> {
        loop {
            if !self.reported {
                self.watch_crew();
            }
            self.take_stock();
            self.crew.keep_time(if self.is_impatient() { Duration::ZERO } else { self.job.options.grace_period });
            if self.crew.is_gone() {
                self.conclude()?;
            }
            match (self.outcome.take(), self.signal) {
                // The signal crossed node 0's decision to restart.
                (Some((_, true)), Some(signal)) => return Err(Error::Interrupted(signal)),
                (Some(outcome), _) => return Ok(outcome),
                (None, _) => {}
            }
            let hurried = self.crew.is_ending() && !self.reported;
            if let Some(event) = self.job.events.next(if hurried { HURRIED_TICK } else { TICK }) {
                self.handle(event);
            }
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Child | Event::Arrived(_) => {}
            Event::Forward(signal) => self.crew.forward(signal),
            Event::Suspend => self.crew.suspend(),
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
            Message::Alarm(alarm) if is_leader => self.raise(alarm),
            Message::Alarm(alarm) => self.obey(alarm),
            Message::News(news) => self.spread(news, Some(node)),
            Message::Quit { reason } => self.give_up(reason),
            Message::Seat(seat) if is_leader => self.census.update(seat),
            Message::Ended(ending) if is_leader => drop(self.endings.insert(ending.rank, ending)),
            Message::AllEnded if is_leader => drop(self.awaited.remove(&node)),
            Message::Finished if !is_leader => self.crew.finish(),
            Message::Verdict { verdict, again } if !is_leader => self.outcome = Some((verdict, again)),
            _ => self.give_up(format!("node {node} sent a message out of turn")),
        }
    }

    fn watch_crew(&mut self) {
        let news = self.crew.news();
        let changes = self.crew.changes(!self.is_judge || self.census.has_members());
        // News first: it is what excuses a loss.
        news.into_iter().for_each(|news| self.spread(news, None));
        changes.into_iter().for_each(|seat| self.note(seat));
    }

    /// Acts on news, and passes it on to the nodes that it did not come `from`.
    fn spread(&mut self, news: News, from: Option<u32>) {
        let known = matches!(news, News::Out { rank } if !self.census.put_out(rank));
        if self.crew.hear(&news) && !known {
            self.job.nodes.tell_all_but(from, &Message::News(news));
        }
    }

    fn note(&mut self, seat: Seat) {
        if self.job.options.survives() {
            self.census.update(seat);
            self.job.nodes.tell_leader(&Message::Seat(seat));
        } else if let Standing::Lost { culprit, .. } = seat.standing {
            self.raise(Alarm::Failed { rank: Some(seat.rank), culprit, reason: None });
        }
    }

    /// As the judge of a job that survives losses, ends it if it has finished or cannot.
    fn take_stock(&mut self) {
        if self.is_judge && self.job.options.survives() && self.first_alarm.is_none() {
            match self.census.outlook() {
                Outlook::Finished if !std::mem::replace(&mut self.finished, true) => {
                    self.job.nodes.tell(&Message::Finished);
                    self.census.drop_minimum();
                    self.crew.finish();
                }
                Outlook::Failed(alarm) => self.raise(alarm),
                Outlook::Finished | Outlook::Running => {}
            }
        }
    }

    fn interrupt(&mut self, signal: Signal) {
        self.signal = Some(signal);
        let alarm = Alarm::Interrupted { node: self.job.options.node_rank, signal: signal.as_raw() };
        // A machine that is shut down or taken back sends these. A scheduler that ends the job signals every node.
        if self.job.options.survives() && matches!(signal, Signal::TERM | Signal::HUP) {
            self.withdrawing = true;
            self.obey(alarm);
        } else {
            self.raise(alarm);
        }
    }

    /// Acts on an alarm, and passes it on: to node 0, or from there to all.
    fn raise(&mut self, alarm: Alarm) {
        self.job.nodes.tell(&Message::Alarm(alarm.clone()));
        self.obey(alarm);
    }

    fn obey(&mut self, alarm: Alarm) {
        match alarm {
            Alarm::Failed { culprit, .. } => self.crew.end(culprit),
            Alarm::Interrupted { signal, .. } => {
                (self.interrupted, self.may_restart) = (true, false);
                self.crew.stop(Signal::from_named_raw(signal).unwrap_or(Signal::TERM));
            }
        }
        self.first_alarm.get_or_insert(alarm);
    }

    fn lose(&mut self, node: u32, reason: String) {
        if !self.job.options.survives() {
            return self.give_up(reason);
        }
        if !self.crew.is_ending() {
            self.job.voice.say(reason);
        }
        self.census.lose_node(node);
        self.awaited.remove(&node);
        (self.is_judge, self.may_restart) = (true, false);
    }

    fn give_up(&mut self, reason: String) {
        self.job.nodes.tell(&Message::Quit { reason: reason.clone() });
        self.broken.get_or_insert(Error::Nodes(reason));
        self.crew.end(None);
    }

    /// Whether the user has pressed Ctrl-C twice.
    fn is_impatient(&self) -> bool {
        matches!(self.broken, Some(Error::Interrupted(_)))
    }

    /// With all of this node's processes gone, moves towards the verdict.
    fn conclude(&mut self) -> Result<()> {
        // Output waits for a slow reader, but a signal must end the launcher even if nobody reads at all.
        if !(self.crew.is_drained() || self.is_impatient() || self.interrupted && self.crew.is_overdue()) {
            return Ok(());
        }
        if let Some(error) = self.broken.take() {
            return Err(error);
        }
        if !self.reported {
            self.hand_in();
        }
        if self.withdrawing {
            self.outcome = Some((judge(self.first_alarm.as_ref(), &self.endings), false));
        } else if self.is_judge && self.awaited.is_empty() {
            let verdict = judge(self.first_alarm.as_ref(), &self.endings);
            let again = verdict.status != 0 && self.may_restart;
            self.job.nodes.tell(&Message::Verdict { verdict: verdict.clone(), again });
            self.outcome = Some((verdict, again));
        }
        Ok(())
    }

    fn hand_in(&mut self) {
        // The last child of a rank may have ended since the last look.
        self.watch_crew();
        self.reported = true;
        for ending in self.crew.endings() {
            self.job.nodes.tell_leader(&Message::Ended(ending.clone()));
            self.endings.insert(ending.rank, ending);
        }
        // Node 0 must not count on a node that withdraws for a restart.
        if !self.withdrawing {
            self.job.nodes.tell_leader(&Message::AllEnded);
        }
    }
}
