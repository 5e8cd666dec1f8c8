//! Whether a job that may lose ranks can go on, has finished or has failed. No I/O.
//!
//! Each node fills a fixed list of slots, and tells node 0 what becomes of them. A node that has lost node 0 decides
//! by its own.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::job_result::StopCause;

/// The state of a slot.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct SlotReport {
    pub(crate) node: u32,
    /// The rank that it had at the start.
    pub(crate) slot: u32,
    /// The last job rank that it had.
    pub(crate) rank: u32,
    pub(crate) state: SlotState,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum SlotState {
    /// A member, or a program that has not called the library.
    Working,
    /// It waits for the first ranks to meet.
    Starting,
    /// A replacement is on its way.
    Joining,
    /// It exited with 0, having last voted for this generation.
    Finished { voted: u64 },
    /// It ended in any other way. Unless it had `met` the others, that was before or during start-up.
    Lost { voted: u64, culprit: Option<u32>, met: bool, replaced: bool },
    /// No replacement is to come.
    Empty,
}

#[derive(Debug, PartialEq)]
pub(crate) enum JobStatus {
    Running,
    /// All members have finished, and whoever still waits to become one can be sent away.
    Finished,
    Failed(StopCause),
}

#[derive(Default)]
pub(crate) struct JobState {
    world_size: usize,
    min_ranks: usize,
    slots: BTreeMap<u32, SlotReport>,
    /// The ranks that the others have regrouped without.
    out: BTreeSet<u32>,
    /// The lost ranks that nobody has yet regrouped without or outlived, with their last votes.
    unsurvived: BTreeMap<u32, u64>,
    /// The latest lost rank, and whom it blamed.
    last_loss: Option<(u32, Option<u32>)>,
    lost_in_start_up: bool,
    /// A node has been lost. Its ranks may still be members, so only the ranks themselves can count.
    has_lost_node: bool,
    /// How many ranks the lost nodes began with.
    out_of_sight: usize,
    /// Those may have started without this side, and have a quorum.
    cannot_start: bool,
}

impl JobState {
    pub(crate) fn new(world_size: u32, min_ranks: u32) -> Self {
        Self { world_size: world_size as usize, min_ranks: min_ranks as usize, ..Self::default() }
    }

    pub(crate) fn update(&mut self, report: SlotReport) {
        // It takes a regroup to get a new rank.
        if self.slots.get(&report.slot).is_some_and(|before| before.rank != report.rank) {
            self.unsurvived.clear();
        }
        let counts = !self.out.contains(&report.rank);
        match report.state {
            // A rank that left on purpose in an earlier generation does not speak for the later ones.
            SlotState::Finished { voted } if counts => self.unsurvived.retain(|_, theirs| *theirs > voted),
            SlotState::Lost { voted, culprit, met, .. } => {
                self.unsurvived.extend(counts.then_some((report.rank, voted)));
                self.last_loss = Some((report.rank, culprit));
                self.lost_in_start_up |= !met;
            }
            _ => {}
        }
        if (report.slot as usize) < self.world_size {
            self.slots.insert(report.slot, report);
        }
    }

    /// Tells whether that is events.
    pub(crate) fn mark_excluded(&mut self, rank: u32) -> bool {
        self.unsurvived.remove(&rank);
        self.out.insert(rank)
    }

    /// Tells whether the job, unless it has started, may start without the node's `ranks`. Only node 0 can say so.
    pub(crate) fn lose_node(&mut self, node: u32, ranks: usize) -> bool {
        self.slots.retain(|_, report| report.node != node || matches!(report.state, SlotState::Finished { .. }));
        (self.has_lost_node, self.out_of_sight) = (true, self.out_of_sight + ranks);
        // A slot that has not been heard of yet has only just been filled.
        let has_ended = |state| !matches!(state, SlotState::Working | SlotState::Starting);
        let running = (self.world_size - self.count(|state, _| has_ended(state))).saturating_sub(self.out_of_sight);
        let has_lowest = !self.slots.get(&0).is_some_and(|report| has_ended(report.state));
        self.cannot_start |= node == 0 || running + usize::from(has_lowest) <= self.out_of_sight;
        !self.cannot_start
    }

    /// The members have finished, so the replacements that made up the minimum are no longer needed.
    pub(crate) fn drop_minimum(&mut self) {
        self.min_ranks = 0;
    }

    /// Whether any member is known to be running.
    pub(crate) fn has_members(&self) -> bool {
        self.count(|state, out| matches!(state, SlotState::Working | SlotState::Starting) && !out) > 0
    }

    pub(crate) fn status(&self) -> JobStatus {
        use SlotState::*;
        let finished = self.count(|state, out| matches!(state, Finished { .. }) && !out);
        // A rank that is out but alive may rejoin.
        let alive = self.count(|state, _| matches!(state, Working | Starting | Joining | Lost { replaced: true, .. }));
        let (left, min_ranks) = (finished + alive, self.min_ranks);

        if self.cannot_start && self.count(|state, _| state == Starting) > 0 {
            self.failure("the job had not started yet, and cannot without node 0 or without a quorum".to_owned())
        } else if self.slots.len() < self.world_size && !self.has_lost_node {
            JobStatus::Running
        } else if left < min_ranks && !self.has_lost_node {
            self.failure(format!("too few ranks were left: {left}, with --min-ranks {min_ranks}"))
        } else if self.has_members() {
            JobStatus::Running
        } else if finished > 0 && self.unsurvived.is_empty() {
            JobStatus::Finished
        } else if !self.has_lost_node {
            self.failure("no rank carried on to the end after that".to_owned())
        } else if alive > 0 {
            JobStatus::Running
        } else {
            self.failure(
                "no rank in sight carried on to the end; on a node that was lost, the job may go on".to_owned(),
            )
        }
    }

    /// Counts slots by their state, and by whether their rank is out.
    fn count(&self, matches: impl Fn(SlotState, bool) -> bool) -> usize {
        self.slots.values().filter(|report| matches(report.state, self.out.contains(&report.rank))).count()
    }

    fn failure(&self, mut reason: String) -> JobStatus {
        let (rank, culprit) = self.last_loss.map_or((None, None), |(rank, culprit)| (Some(rank), culprit));
        if culprit.is_some() && self.out.is_empty() && !self.lost_in_start_up {
            reason.push_str("\n  the survivors formed no new group: that takes a call of `regroup`, and a quorum");
        }
        JobStatus::Failed(StopCause::Failed { rank, culprit, reason: Some(reason) })
    }
}

#[cfg(test)]
mod tests {
    use super::SlotState::*;
    use super::*;

    const DONE: SlotState = Finished { voted: 1 };
    const LOST: SlotState = Lost { voted: 1, culprit: None, met: true, replaced: false };
    const REPLACED: SlotState = Lost { voted: 1, culprit: None, met: true, replaced: true };

    /// Four ranks, two on each node, after these changes.
    fn after(min_ranks: u32, changes: &[(u32, SlotState)]) -> JobState {
        let mut job_state = JobState::new(4, min_ranks);
        for (slot, state) in (0..4).map(|slot| (slot, Working)).chain(changes.iter().copied()) {
            job_state.update(SlotReport { node: slot / 2, slot, rank: slot, state });
        }
        job_state
    }

    #[track_caller]
    fn fails(job_state: &JobState, words: &str) {
        let status = job_state.status();
        assert!(
            matches!(&status, JobStatus::Failed(StopCause::Failed { reason: Some(why), .. }) if why.contains(words))
        );
    }

    #[test]
    fn a_job_goes_on_down_to_its_minimum_and_counts_on_replacements() {
        assert_eq!(after(2, &[(0, LOST), (3, LOST)]).status(), JobStatus::Running);
        fails(&after(3, &[(0, LOST), (3, LOST)]), "left: 2, with --min-ranks 3");
        assert_eq!(after(4, &[(0, REPLACED), (0, Joining)]).status(), JobStatus::Running);
        fails(&after(4, &[(0, REPLACED), (0, Joining), (0, Empty)]), "left: 3");
    }

    #[test]
    fn replacements_neither_hold_up_a_finished_job_nor_save_one_without_members() {
        assert_eq!(after(1, &[(0, REPLACED), (1, DONE), (2, DONE), (3, DONE)]).status(), JobStatus::Finished);
        fails(&after(1, &[0, 1, 2, 3].map(|slot| (slot, REPLACED))), "no rank carried on");
    }

    #[test]
    fn a_loss_after_the_others_ended_fails_the_job_unless_they_had_regrouped() {
        let mut job_state = after(1, &[(1, DONE), (2, DONE), (3, DONE), (0, LOST)]);
        fails(&job_state, "no rank carried on");
        job_state.mark_excluded(0);
        assert_eq!(job_state.status(), JobStatus::Finished);
    }

    #[test]
    fn a_replacement_that_never_voted_can_finish_the_job() {
        let mut job_state = after(1, &[(0, LOST), (1, REPLACED)]);
        job_state.lose_node(1, 2);
        job_state.update(SlotReport { node: 0, slot: 1, rank: 4, state: Finished { voted: 0 } });
        assert_eq!(job_state.status(), JobStatus::Finished);
    }

    #[test]
    fn a_rank_that_left_long_ago_or_is_out_does_not_make_the_job_succeed() {
        fails(&after(1, &[(0, LOST), (1, LOST), (2, LOST), (3, Finished { voted: 0 })]), "no rank carried on");
        let mut job_state = after(1, &[(0, LOST), (1, LOST), (2, LOST)]);
        job_state.mark_excluded(3);
        job_state.update(SlotReport { node: 1, slot: 3, rank: 3, state: DONE });
        fails(&job_state, "too few");
    }

    #[test]
    fn a_job_starts_without_a_lost_rank_and_with_a_quorum_without_a_lost_node() {
        let early = Lost { voted: 0, culprit: None, met: false, replaced: false };
        assert_eq!(after(3, &[(2, early), (0, Starting)]).status(), JobStatus::Running);
        fails(&after(4, &[(2, early), (0, Starting)]), "too few");
        for (first, lost_node, may_start) in [(Starting, 1, true), (early, 1, false), (Starting, 0, false)] {
            let mut job_state = after(1, &[(0, first), (1, Starting), (2, Starting)]);
            assert_eq!(job_state.lose_node(lost_node, 2), may_start);
            assert_eq!(job_state.status() == JobStatus::Running, may_start);
        }
    }

    #[test]
    fn with_a_node_lost_a_replacement_may_still_find_the_job() {
        let mut job_state = after(4, &[(0, LOST), (1, REPLACED)]);
        job_state.lose_node(1, 2);
        assert_eq!(job_state.status(), JobStatus::Running);
        job_state.update(SlotReport { node: 0, slot: 1, rank: 1, state: Empty });
        fails(&job_state, "the job may go on");
    }
}
