//! One local rank, and the processes that fill it in turn.

use std::time::{Duration, Instant};

use dist_core::process::clock;
use rustix::process::Signal;

use crate::environment::Run;
use crate::error::Result;
use crate::job::Job;
use crate::job_state::{SlotReport, SlotState};
use crate::rank::Rank;
use crate::rank_exit::{Exit, RankExit};

/// A replacement that has been a member for this long is no longer one that keeps crashing.
const STABLE_AFTER: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Which lost processes get a replacement.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Replacing {
    None,
    /// No member is in sight, so a replacement that cannot join shows that the job is gone.
    Members,
    All,
}

pub(crate) struct Slot<'job> {
    job: &'job Job<'job>,
    local_rank: u32,
    /// The latest process, running or not.
    pub(crate) rank: Rank<'job>,
    /// It is a replacement that has not been admitted.
    joining: bool,
    member_since: Option<Instant>,
    /// Since when the others have gone on without it.
    out_since: Option<Instant>,
    /// Others have blamed it while it was frozen, and it has not woken since.
    holds_up: bool,
    /// What became of it, once it has ended.
    final_state: Option<SlotState>,
    /// When to start its replacement.
    due: Option<Instant>,
    /// Replacements since a process last ran for `STABLE_AFTER`.
    streak: u32,
    told: Option<SlotReport>,
}

impl<'job> Slot<'job> {
    pub(crate) fn start(job: &'job Job, run: &Run, local_rank: u32) -> Result<Self> {
        Ok(Self::holding(job, local_rank, Rank::start(job, run, local_rank, None)?))
    }

    fn holding(job: &'job Job, local_rank: u32, rank: Rank<'job>) -> Self {
        let (member_since, out_since, final_state, due, told) = (None, None, None, None, None);
        Self {
            job,
            local_rank,
            rank,
            joining: false,
            member_since,
            out_since,
            holds_up: false,
            final_state,
            due,
            streak: 0,
            told,
        }
    }

    /// Whether a process runs here, or will.
    pub(crate) fn is_busy(&self) -> bool {
        self.final_state.is_none() || self.due.is_some()
    }

    /// Whether it runs, but as no member.
    pub(crate) fn is_outside(&self) -> bool {
        self.rank.is_running() && (self.joining || self.out_since.is_some())
    }

    pub(crate) fn has_rank(&self, rank: u32) -> bool {
        !self.joining && self.rank.ending.rank == rank
    }

    pub(crate) fn blame(&mut self) {
        self.holds_up = self.rank.is_frozen();
    }

    pub(crate) fn mark_excluded(&mut self) {
        self.out_since.get_or_insert_with(clock::now);
    }

    /// Kills a frozen rank that the others have given up on, so that its exit is certain and its port is free. A live
    /// one that is out gets as long to rejoin as the library would wait, unless it has missed that the job started.
    pub(crate) fn remove_if_given_up(&mut self) {
        self.holds_up &= self.rank.is_frozen();
        let is_starting = || self.rank.is_to_start() && self.rank.reports.lock().starting;
        let is_overdue = self.out_since.is_some_and(|since| clock::since(since) > self.job.timeout || is_starting());
        if self.rank.is_frozen() && (self.holds_up || self.out_since.is_some()) {
            self.rank.kill_frozen();
        } else if self.rank.is_running() && is_overdue {
            self.rank.ask_to_stop(Signal::TERM);
        }
    }

    /// Follows the process's reports and its end. Gives the slot's state if that has changed.
    pub(crate) fn update(&mut self, replacing: Replacing, going_on: bool) -> Option<SlotReport> {
        let reports = self.rank.reports.clone();
        let (starting, member, voted) = {
            let reports = reports.lock();
            (reports.starting, reports.rank, reports.voted)
        };
        if let Some(rank) = member.filter(|&rank| self.member_since.is_none() || rank != self.rank.ending.rank) {
            self.admit(rank);
        }
        if self.final_state.is_none() && !self.rank.is_running() {
            self.final_state = Some(self.settle(voted, replacing, going_on));
        }
        if replacing == Replacing::None {
            self.due = None;
        }
        let state = self.final_state.unwrap_or(match (self.joining, starting && member.is_none()) {
            (true, _) => SlotState::Joining,
            (false, true) => SlotState::Starting,
            (false, false) => SlotState::Working,
        });
        let (node, slot) = (self.job.options.node_rank, self.job.environment.rank(self.local_rank));
        let report = SlotReport { node, slot, rank: self.rank.ending.rank, state };
        (self.told.replace(report) != Some(report)).then_some(report)
    }

    fn admit(&mut self, rank: u32) {
        let RankExit { rank: former, pid, .. } = self.rank.ending;
        if self.joining {
            self.job.logger.say(format_args!("rank {rank} (process {pid}) has joined in place of rank {former}"));
        } else if rank != former {
            self.job.logger.say(format_args!("rank {former} (process {pid}) has joined again, as rank {rank}"));
            self.out_since = None;
        }
        self.rank.ending.rank = rank;
        (self.joining, self.member_since) = (false, Some(clock::now()));
    }

    /// Decides what follows the process's end. The job is `going_on` if it is meant to survive that.
    fn settle(&mut self, voted: u64, replacing: Replacing, going_on: bool) -> SlotState {
        self.rank.ending.dispensable = going_on || self.out_since.is_some();
        if self.rank.ending.succeeded() {
            return if self.joining { SlotState::Empty } else { SlotState::Finished { voted } };
        }
        if self.member_since.is_some_and(|since| clock::since(since) > STABLE_AFTER) {
            self.streak = 0;
        }
        let wanted = replacing == Replacing::All || replacing == Replacing::Members && !self.joining;
        let next = if wanted { self.schedule() } else { String::new() };
        if going_on {
            // Its children would keep its memory and its sockets.
            self.rank.ask_to_stop(Signal::TERM);
            self.announce(&next);
        }
        let (culprit, replaced) = (self.rank.ending.culprit(), self.due.is_some());
        match (self.joining, replaced) {
            (true, true) => SlotState::Joining,
            (true, false) => SlotState::Empty,
            (false, _) => SlotState::Lost { voted, culprit, met: self.member_since.is_some(), replaced },
        }
    }

    fn announce(&self, next: &str) {
        let ending @ RankExit { rank, pid, .. } = &self.rank.ending;
        let self_explained = self.job.options.quiet && matches!(ending.failure(), Some(Exit::Code(_)));
        let sent_away = self.joining && ending.intervention.is_some();
        if !(self_explained || sent_away) {
            let role = if self.joining { "the replacement for " } else { "" };
            self.job.logger.say(format_args!("{role}rank {rank} (process {pid}) {ending}{next}"));
        }
    }

    /// Sets a time for the replacement, if there may be one. Gives the end of a sentence that says so.
    fn schedule(&mut self) -> String {
        if self.streak >= self.job.options.max_replacements {
            return format!("; no more replacements (--max-replacements {})", self.streak);
        }
        let pause = pause_after(self.streak);
        (self.due, self.streak) = (Some(clock::now() + pause), self.streak + 1);
        if pause.is_zero() { "; replacing it".to_owned() } else { format!("; replacing it in {pause:?}") }
    }

    /// Starts the replacement if it is due and nothing is left of the last process. Gives how that one ended.
    pub(crate) fn replace(&mut self, run: &Run, contacts: Option<&str>) -> Option<RankExit> {
        // Until the job has started, there is none to join.
        let has_started = contacts.is_some() || !self.rank.is_to_start();
        let ready = has_started && self.due.is_some_and(|due| due <= clock::now());
        if !(ready && self.rank.is_gone() && self.rank.output.drained()) {
            return None;
        }
        self.due = None;
        let former = self.rank.ending.rank;
        match Rank::start(self.job, run, self.local_rank, Some(contacts.unwrap_or_default())) {
            Ok(mut rank) => {
                rank.ending.rank = former;
                let next =
                    Self { joining: true, streak: self.streak, ..Self::holding(self.job, self.local_rank, rank) };
                std::mem::replace(self, next).ending()
            }
            Err(error) => {
                let next = self.schedule();
                self.job.logger.say(format_args!("the replacement for rank {former} failed: {error}{next}"));
                self.final_state = Some(if self.due.is_some() { SlotState::Joining } else { SlotState::Empty });
                None
            }
        }
    }

    /// How the process ended, if it ever had a rank.
    pub(crate) fn ending(&self) -> Option<RankExit> {
        (!self.joining).then(|| RankExit { last_lines: self.rank.output.last_lines(), ..self.rank.ending.clone() })
    }
}

/// The wait before a replacement that follows `streak` others.
fn pause_after(streak: u32) -> Duration {
    streak
        .checked_sub(1)
        .map_or(Duration::ZERO, |doublings| (FIRST_PAUSE * (1 << doublings.min(16))).min(LONGEST_PAUSE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_replacement_comes_at_once_and_the_pause_then_doubles_up_to_a_limit() {
        assert_eq!(
            [0, 1, 2, 9, 10, u32::MAX].map(|streak| pause_after(streak).as_millis()),
            [0, 100, 200, 25_600, 30_000, 30_000]
        );
    }
}
