//! This node's processes in one attempt: watching them, passing events to them, and ending them.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use dist_core::distrun::Notice;
use dist_core::process::clock;
use rustix::process::{Signal, WaitOptions, getpid, kill_process, wait};

use crate::environment::Run;
use crate::error::Result;
use crate::job::Job;
use crate::job_state::SlotReport;
use crate::rank_exit::{Exit, RankExit};
use crate::reports::RankEvent;
use crate::slot::{Replacing, Slot};

/// After a failure, ranks get this long to hear of it from the library, say so and end by themselves.
const VICTIM_WAIT: Duration = Duration::from_secs(1);
/// A rank that others blame gets longer, since its own last words and exit status are what the user needs.
const CULPRIT_WAIT: Duration = Duration::from_secs(5);
/// How many replaced ranks are remembered for the summary.
const MAX_PAST: usize = 1024;

pub(crate) struct WorkerGroup<'job> {
    job: &'job Job<'job>,
    run: &'job Run,
    slots: Vec<Slot<'job>>,
    past: VecDeque<RankExit>,
    /// The latest generation that a rank gave addresses for, and those.
    contacts: Option<(u64, String)>,
    absent: BTreeSet<u32>,
    /// Since when whatever still runs here has been due to end.
    ending_since: Option<Instant>,
    blamed: BTreeSet<u32>,
    /// The job's members have finished.
    finished: bool,
}

impl<'job> WorkerGroup<'job> {
    pub(crate) fn start(job: &'job Job, run: &'job Run) -> Result<Self> {
        let slots = (0..job.options.nproc_per_node).map(|local_rank| Slot::start(job, run, local_rank));
        Ok(Self {
            job,
            run,
            slots: slots.collect::<Result<_>>()?,
            past: VecDeque::new(),
            contacts: None,
            absent: BTreeSet::new(),
            ending_since: None,
            blamed: BTreeSet::new(),
            finished: false,
        })
    }

    /// Finds out which processes have ended, frozen or thawed, and gives what they have reported.
    pub(crate) fn rank_events(&mut self) -> BTreeSet<RankEvent> {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED) {
            self.slots.iter_mut().for_each(|slot| slot.rank.observe(pid, status));
        }
        self.slots.iter_mut().flat_map(|slot| slot.rank.rank_events()).collect()
    }

    /// Gives the slots whose state has changed. A replacement that fails to join is tried again only if `has_members`.
    pub(crate) fn changes(&mut self, has_members: bool) -> Vec<SlotReport> {
        let going_on = self.job.options.survives() && self.ending_since.is_none();
        let replacing = match (going_on && self.job.options.elastic && !self.finished, has_members) {
            (false, _) => Replacing::None,
            (true, false) => Replacing::Members,
            (true, true) => Replacing::All,
        };
        let mut slots = Vec::from_iter(&mut self.slots);
        // Of ranks found dead together, one that a signal killed is likelier the cause than one that exited, and
        // those that finished may have outlived both.
        slots.sort_by_key(|slot| (slot.rank.ending.succeeded(), matches!(slot.rank.ending.exit, Some(Exit::Code(_)))));
        slots.into_iter().filter_map(|slot| slot.update(replacing, going_on)).collect()
    }

    /// Acts on events from any node. Tells whether the other nodes could need it.
    pub(crate) fn handle(&mut self, rank_events: &RankEvent) -> bool {
        match *rank_events {
            RankEvent::Exited { rank, voted } => {
                self.slots.iter().for_each(|slot| slot.rank.tell(&Notice::Exited { rank: rank as usize, voted }));
            }
            RankEvent::Absent { .. } if !self.job.options.survives() || self.is_ending() => return false,
            RankEvent::Absent { rank } => {
                self.absent.insert(rank);
                let master = (0..self.job.world_size).find(|rank| !self.absent.contains(rank));
                let master_host = master.and_then(|rank| self.job.nodes.host_of(rank)).map(|ip| ip.to_string());
                let notice = Notice::Absent { rank: rank as usize, master_host };
                self.slots.iter().filter(|slot| slot.rank.is_to_start()).for_each(|slot| slot.rank.tell(&notice));
            }
            RankEvent::Blamed { rank } => {
                self.slots.iter_mut().filter(|slot| slot.has_rank(rank)).for_each(Slot::blame)
            }
            RankEvent::Out { rank } => {
                self.slots.iter_mut().filter(|slot| slot.has_rank(rank)).for_each(Slot::mark_excluded)
            }
            RankEvent::Contacts { generation, ref addresses } => {
                let known = self.contacts.as_ref().map(|(known, _)| *known);
                if Some(generation) >= known {
                    self.contacts = Some((generation, addresses.clone()));
                }
                return Some(generation) > known;
            }
        }
        true
    }

    /// Starts and ends the processes whose time has come. They get `grace` to stop when asked.
    pub(crate) fn check_timers(&mut self, grace: Duration) {
        if !self.slots.iter().any(Slot::is_busy) {
            self.end(None);
        }
        // A job that cannot lose a rank ends by its victims, unless none is left to do that.
        let only_frozen = self.slots.iter().all(|slot| slot.rank.is_frozen() || !slot.rank.is_running());
        for slot in &mut self.slots {
            if let Some(since) = self.ending_since {
                let rank = &mut slot.rank;
                let spared = self.blamed.contains(&rank.ending.rank) && rank.is_running() && !rank.is_frozen();
                if clock::since(since) >= if spared { CULPRIT_WAIT } else { VICTIM_WAIT } {
                    rank.ask_to_stop(Signal::TERM);
                }
            } else if self.finished && slot.is_outside() {
                slot.rank.ask_to_stop(Signal::TERM);
            } else if !self.finished && (self.job.options.survives() || only_frozen) {
                slot.remove_if_given_up();
                self.past.extend(slot.replace(self.run, self.contacts.as_ref().map(|(_, addresses)| &**addresses)));
            }
            slot.rank.kill_after(grace);
        }
        self.past.drain(..self.past.len().saturating_sub(MAX_PAST));
    }

    /// Sends away the processes that wait to become members, and starts no more.
    pub(crate) fn finish(&mut self) {
        self.finished = true;
    }

    /// Has all ranks end soon, the `culprit` last.
    pub(crate) fn end(&mut self, culprit: Option<u32>) {
        self.ending_since.get_or_insert_with(clock::now);
        self.blamed.extend(culprit);
    }

    /// Passes on a signal that ends the job.
    pub(crate) fn stop(&mut self, signal: Signal) {
        self.end(None);
        self.slots.iter_mut().for_each(|slot| slot.rank.ask_to_stop(signal));
    }

    pub(crate) fn forward(&self, signal: Signal) {
        self.slots.iter().for_each(|slot| slot.rank.signal(signal));
    }

    /// Freezes the ranks and the launcher, and returns once that has been woken.
    pub(crate) fn suspend(&self) {
        self.slots.iter().for_each(|slot| slot.rank.signal_group(Signal::STOP));
        let _ = kill_process(getpid(), Signal::STOP);
        self.slots.iter().for_each(|slot| slot.rank.signal_group(Signal::CONT));
    }

    pub(crate) fn is_ending(&self) -> bool {
        self.ending_since.is_some()
    }

    /// Whether even ranks that use all of their grace period would have ended by now.
    pub(crate) fn is_overdue(&self) -> bool {
        self.ending_since.is_some_and(|since| clock::since(since) > self.job.options.grace_period + VICTIM_WAIT)
    }

    /// Whether all processes have ended, and none is to come.
    pub(crate) fn is_gone(&mut self) -> bool {
        // No short cut: each rank has to notice that its group is empty.
        self.slots.iter_mut().fold(true, |all, slot| slot.rank.is_gone() & !slot.is_busy() & all)
    }

    /// To be called once all are gone. Tells whether all that they wrote has been passed on.
    pub(crate) fn is_drained(&mut self) -> bool {
        self.slots.iter_mut().fold(true, |all, slot| slot.rank.output.drained() & all)
    }

    pub(crate) fn exits(&self) -> Vec<RankExit> {
        self.past.iter().cloned().chain(self.slots.iter().filter_map(Slot::ending)).collect()
    }
}
