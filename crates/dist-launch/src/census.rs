//! Whether a job that may lose ranks can go on, has finished or has failed. No I/O.
//!
//! Each node fills a fixed list of slots, and tells node 0 what becomes of them. A node that has lost node 0 judges
//! by its own.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::verdict::Alarm;

/// The state of a slot.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Seat {
    pub(crate) node: u32,
    /// The rank that it had at the start.
    pub(crate) slot: u32,
    /// The last job rank that it had.
    pub(crate) rank: u32,
    pub(crate) standing: Standing,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Standing {
    /// A member, or a program that has not called the library.
    Working,
    /// It waits for all of the first ranks to meet.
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
pub(crate) enum Outlook {
    Running,
    /// All members have finished, and whoever still waits to become one can be sent away.
    Finished,
    Failed(Alarm),
}

#[derive(Default)]
pub(crate) struct Census {
    world_size: usize,
    min_ranks: usize,
    seats: BTreeMap<u32, Seat>,
    /// The ranks that the others have regrouped without.
    out: BTreeSet<u32>,
    /// The lost ranks that nobody has yet regrouped without or outlived, with their last votes.
    unsurvived: BTreeMap<u32, u64>,
    /// The latest lost rank, and whom it blamed.
    last_loss: Option<(u32, Option<u32>)>,
    lost_in_start_up: bool,
    /// A node has been lost. Its ranks may still be members, so only the ranks themselves can count.
    blind: bool,
}

impl Census {
    pub(crate) fn new(world_size: u32, min_ranks: u32) -> Self {
        Self { world_size: world_size as usize, min_ranks: min_ranks as usize, ..Self::default() }
    }

    pub(crate) fn update(&mut self, seat: Seat) {
        // It takes a regroup to get a new rank.
        if self.seats.get(&seat.slot).is_some_and(|before| before.rank != seat.rank) {
            self.unsurvived.clear();
        }
        let counts = !self.out.contains(&seat.rank);
        match seat.standing {
            // A rank that left on purpose in an earlier generation does not speak for the later ones.
            Standing::Finished { voted } if counts => self.unsurvived.retain(|_, theirs| *theirs > voted),
            Standing::Lost { voted, culprit, met, .. } => {
                self.unsurvived.extend(counts.then_some((seat.rank, voted)));
                self.last_loss = Some((seat.rank, culprit));
                self.lost_in_start_up |= !met;
            }
            _ => {}
        }
        if (seat.slot as usize) < self.world_size {
            self.seats.insert(seat.slot, seat);
        }
    }

    /// Tells whether that is news.
    pub(crate) fn put_out(&mut self, rank: u32) -> bool {
        self.unsurvived.remove(&rank);
        self.out.insert(rank)
    }

    pub(crate) fn lose_node(&mut self, node: u32) {
        self.seats.retain(|_, seat| seat.node != node || matches!(seat.standing, Standing::Finished { .. }));
        self.blind = true;
    }

    /// The members have finished, so the replacements that made up the minimum are no longer needed.
    pub(crate) fn drop_minimum(&mut self) {
        self.min_ranks = 0;
    }

    /// Whether any member is known to be running.
    pub(crate) fn has_members(&self) -> bool {
        self.count(|standing, out| matches!(standing, Standing::Working | Standing::Starting) && !out) > 0
    }

    pub(crate) fn outlook(&self) -> Outlook {
        use Standing::*;
        let finished = self.count(|standing, out| matches!(standing, Finished { .. }) && !out);
        // A rank that is out but alive may rejoin.
        let alive =
            self.count(|standing, _| matches!(standing, Working | Starting | Joining | Lost { replaced: true, .. }));
        let (left, min_ranks) = (finished + alive, self.min_ranks);

        if (self.lost_in_start_up || self.blind) && self.count(|standing, _| standing == Starting) > 0 {
            self.failure("the job had not started yet, and can start only with all of its ranks".to_owned())
        } else if self.seats.len() < self.world_size && !self.blind {
            Outlook::Running
        } else if left < min_ranks && !self.blind {
            self.failure(format!("too few ranks were left: {left}, with --min-ranks {min_ranks}"))
        } else if self.has_members() {
            Outlook::Running
        } else if finished > 0 && self.unsurvived.is_empty() {
            Outlook::Finished
        } else if !self.blind {
            self.failure("no rank carried on to the end after that".to_owned())
        } else if alive > 0 {
            Outlook::Running
        } else {
            self.failure(
                "no rank in sight carried on to the end; on a node that was lost, the job may go on".to_owned(),
            )
        }
    }

    /// Counts seats by their standing, and by whether their rank is out.
    fn count(&self, matches: impl Fn(Standing, bool) -> bool) -> usize {
        self.seats.values().filter(|seat| matches(seat.standing, self.out.contains(&seat.rank))).count()
    }

    fn failure(&self, mut reason: String) -> Outlook {
        let (rank, culprit) = self.last_loss.map_or((None, None), |(rank, culprit)| (Some(rank), culprit));
        if culprit.is_some() && self.out.is_empty() && !self.lost_in_start_up {
            reason.push_str("\n  the survivors formed no new group: that takes a call of `regroup`, and a quorum");
        }
        Outlook::Failed(Alarm::Failed { rank, culprit, reason: Some(reason) })
    }
}

#[cfg(test)]
mod tests {
    use super::Standing::*;
    use super::*;

    const DONE: Standing = Finished { voted: 1 };
    const LOST: Standing = Lost { voted: 1, culprit: None, met: true, replaced: false };
    const REPLACED: Standing = Lost { voted: 1, culprit: None, met: true, replaced: true };

    /// Four ranks, two on each node, after these changes.
    fn after(min_ranks: u32, changes: &[(u32, Standing)]) -> Census {
        let mut census = Census::new(4, min_ranks);
        for (slot, standing) in (0..4).map(|slot| (slot, Working)).chain(changes.iter().copied()) {
            census.update(Seat { node: slot / 2, slot, rank: slot, standing });
        }
        census
    }

    #[track_caller]
    fn fails(census: &Census, words: &str) {
        let outlook = census.outlook();
        assert!(matches!(&outlook, Outlook::Failed(Alarm::Failed { reason: Some(why), .. }) if why.contains(words)));
    }

    #[test]
    fn a_job_goes_on_down_to_its_minimum_and_counts_on_replacements() {
        assert_eq!(after(2, &[(0, LOST), (3, LOST)]).outlook(), Outlook::Running);
        fails(&after(3, &[(0, LOST), (3, LOST)]), "left: 2, with --min-ranks 3");
        assert_eq!(after(4, &[(0, REPLACED), (0, Joining)]).outlook(), Outlook::Running);
        fails(&after(4, &[(0, REPLACED), (0, Joining), (0, Empty)]), "left: 3");
    }

    #[test]
    fn replacements_neither_hold_up_a_finished_job_nor_save_one_without_members() {
        assert_eq!(after(1, &[(0, REPLACED), (1, DONE), (2, DONE), (3, DONE)]).outlook(), Outlook::Finished);
        fails(&after(1, &[0, 1, 2, 3].map(|slot| (slot, REPLACED))), "no rank carried on");
    }

    #[test]
    fn a_loss_after_the_others_ended_fails_the_job_unless_they_had_regrouped() {
        let mut census = after(1, &[(1, DONE), (2, DONE), (3, DONE), (0, LOST)]);
        fails(&census, "no rank carried on");
        census.put_out(0);
        assert_eq!(census.outlook(), Outlook::Finished);
    }

    #[test]
    fn a_replacement_that_never_voted_can_finish_the_job() {
        let mut census = after(1, &[(0, LOST), (1, REPLACED)]);
        census.lose_node(1);
        census.update(Seat { node: 0, slot: 1, rank: 4, standing: Finished { voted: 0 } });
        assert_eq!(census.outlook(), Outlook::Finished);
    }

    #[test]
    fn a_rank_that_left_long_ago_or_is_out_does_not_make_the_job_succeed() {
        fails(&after(1, &[(0, LOST), (1, LOST), (2, LOST), (3, Finished { voted: 0 })]), "no rank carried on");
        let mut census = after(1, &[(0, LOST), (1, LOST), (2, LOST)]);
        census.put_out(3);
        census.update(Seat { node: 1, slot: 3, rank: 3, standing: DONE });
        fails(&census, "too few");
    }

    #[test]
    fn a_loss_before_the_ranks_have_met_fails_those_that_wait_to_meet() {
        let early = Lost { voted: 0, culprit: None, met: false, replaced: true };
        assert_eq!(after(1, &[(2, early)]).outlook(), Outlook::Running);
        fails(&after(1, &[(2, early), (0, Starting)]), "had not started");
        assert_eq!(after(1, &[(2, LOST), (0, Starting)]).outlook(), Outlook::Running);
    }

    #[test]
    fn with_a_node_lost_a_replacement_may_still_find_the_job() {
        let mut census = after(4, &[(0, LOST), (1, REPLACED)]);
        census.lose_node(1);
        assert_eq!(census.outlook(), Outlook::Running);
        census.update(Seat { node: 0, slot: 1, rank: 1, standing: Empty });
        fails(&census, "the job may go on");
    }
}
