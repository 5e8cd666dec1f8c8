//! From two searches of who waits for whom to a cycle, and to whether it can never end. Pure functions.
//!
//! A wait is *stuck* if its peer waits too and nothing is on its way between them, so a slow network is never a
//! deadlock. A cycle of waits that were stuck in both searches is printed. It is *proved* if every wait of every
//! asked rank is such a wait and was tried again between the searches, and no other thread of those ranks can wake.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde::{Deserialize, Serialize};

/// The most waits in the text of a cycle.
const MAX_LINES: usize = 16;

/// Answers by rank.
pub(crate) type WaitGraph = BTreeMap<usize, RankState>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RankState {
    pub waits: Vec<WaitState>,
    /// Sorted by peer.
    pub links: Vec<LinkState>,
    /// Counts of the lane's signal: the one before which no wait was last tried, and the one that this answer left.
    pub tried_at: u64,
    pub woken_at: u64,
    /// Set if no other thread can wake by itself. It stays the same only while none of them runs.
    pub threads: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct WaitState {
    /// Any progress starts a wait with another id.
    pub id: u64,
    pub peer: usize,
    pub call: String,
    /// It looks like a thread that waits for messages beside the rank's work.
    pub is_listener: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct LinkState {
    pub peer: usize,
    /// Counts of frames.
    pub sent: u32,
    pub consumed: u32,
    /// The link is opening, owes credit, or could not be looked at.
    pub is_busy: bool,
    /// No more is read until the program receives.
    pub is_full: bool,
}

pub(crate) struct Cycle {
    /// Those of the cycle in its order, from the lowest.
    pub ranks: Vec<usize>,
    /// A line for each of them.
    pub cycle: String,
    pub is_proved: bool,
}

/// Both ends of the link that a wait is for, if the wait is stuck.
fn stuck(search: &WaitGraph, rank: usize, wait: &WaitState) -> Option<[LinkState; 2]> {
    let end = |rank, peer| {
        let RankState { links, .. } = search.get(&rank).filter(|state| !state.waits.is_empty())?;
        Some(links.binary_search_by_key(&peer, |link| link.peer).map_or_else(|_| LinkState::default(), |at| links[at]))
    };
    let (ours, theirs) = (end(rank, wait.peer)?, end(wait.peer, rank)?);
    let has_all_come = theirs.sent == ours.consumed && (ours.sent == theirs.consumed || theirs.is_full);
    (has_all_come && !ours.is_busy && !theirs.is_busy).then_some([ours, theirs])
}

/// A cycle of the waits that `counts`, from its lowest rank.
fn find_cycle(search: &WaitGraph, counts: impl Fn(usize, &WaitState) -> bool) -> Option<Vec<(usize, &WaitState)>> {
    let mut waits: BTreeMap<usize, Vec<&WaitState>> = BTreeMap::new();
    for (&rank, state) in search {
        waits.insert(rank, state.waits.iter().filter(|wait| counts(rank, wait)).collect());
    }
    // Follows waits, and takes out each rank that turns out to be a dead end.
    let mut path: Vec<(usize, &WaitState)> = Vec::new();
    loop {
        let rank = path.last().map(|(_, wait)| wait.peer).or(waits.keys().next().copied())?;
        if let Some(start) = path.iter().position(|&(earlier, _)| earlier == rank) {
            let mut cycle = path.split_off(start);
            let lowest = (0..cycle.len()).min_by_key(|&index| cycle[index].0)?;
            cycle.rotate_left(lowest);
            return Some(cycle);
        }
        match waits[&rank].iter().find(|wait| waits.contains_key(&wait.peer)) {
            Some(wait) => path.push((rank, wait)),
            None => drop((waits.remove(&rank), path.pop())),
        }
    }
}

pub(crate) fn has_cycle(search: &WaitGraph) -> bool {
    find_cycle(search, |rank, wait| stuck(search, rank, wait).is_some()).is_some()
}

pub(crate) fn find_deadlock(earlier: &WaitGraph, later: &WaitGraph) -> Option<Cycle> {
    let has_lasted = |rank: usize, wait: &WaitState| {
        let was_there = earlier.get(&rank).is_some_and(|state| state.waits.contains(wait));
        was_there && stuck(later, rank, wait).is_some_and(|link| stuck(earlier, rank, wait) == Some(link))
    };
    let is_proved = later.iter().all(|(&rank, now)| {
        let Some(before) = earlier.get(&rank) else { return false };
        let is_at_rest =
            now.threads.is_some() && now.threads == before.threads && now.waits.len() == before.waits.len();
        is_at_rest && now.tried_at >= before.woken_at && now.waits.iter().all(|wait| has_lasted(rank, wait))
    });
    let waits = find_cycle(later, |rank, wait| has_lasted(rank, wait) && (is_proved || !wait.is_listener))?;
    let mut cycle = String::new();
    for (rank, WaitState { peer, call, .. }) in waits.iter().take(MAX_LINES) {
        let _ = write!(cycle, "\n  rank {rank} waits for rank {peer} in {call}");
    }
    if waits.len() > MAX_LINES {
        let _ = write!(cycle, "\n  and so on through {} more ranks", waits.len() - MAX_LINES);
    }
    Some(Cycle { ranks: waits.iter().map(|&(rank, _)| rank).collect(), cycle, is_proved })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each rank, whom it waits for.
    fn search(waits: &[&[usize]]) -> WaitGraph {
        let wait = |&peer: &usize| WaitState { id: 1, peer, call: "recv".to_owned(), is_listener: false };
        let state = |peers: &&[usize]| RankState {
            waits: peers.iter().map(wait).collect(),
            threads: Some(7),
            ..RankState::default()
        };
        waits.iter().map(state).enumerate().collect()
    }

    /// The result on a ring of ranks 1, 3 and 2, for which rank 0 waits, when rank 3 has changed by the later search.
    fn outcome(change: impl FnOnce(&mut RankState)) -> Option<(Vec<usize>, bool)> {
        let earlier = search(&[&[3], &[3], &[1], &[2]]);
        let mut later = earlier.clone();
        change(later.get_mut(&3).unwrap());
        find_deadlock(&earlier, &later).map(|outcome| (outcome.ranks, outcome.is_proved))
    }

    #[test]
    fn a_cycle_is_proved_only_if_no_thread_can_end_it() {
        assert_eq!(outcome(|_| ()), Some((vec![1, 3, 2], true)));
        assert_eq!(outcome(|state| state.threads = None), Some((vec![1, 3, 2], false)));
        assert_eq!(outcome(|state| state.threads = Some(8)), Some((vec![1, 3, 2], false)));
    }

    #[test]
    fn progress_and_frames_on_their_way_are_no_deadlock() {
        assert_eq!(outcome(|state| state.waits[0].id = 2), None);
        assert_eq!(outcome(|state| state.waits.clear()), None);
        assert_eq!(outcome(|state| state.links = vec![LinkState { peer: 1, sent: 1, ..LinkState::default() }]), None);
        assert_eq!(
            outcome(|state| state.links = vec![LinkState { peer: 2, is_busy: true, ..LinkState::default() }]),
            None
        );
    }

    #[test]
    fn a_wait_that_was_not_tried_again_proves_nothing() {
        let mut both = search(&[&[1], &[0]]);
        both.get_mut(&1).unwrap().woken_at = 1;
        assert!(!find_deadlock(&both, &both).unwrap().is_proved);
    }

    #[test]
    fn a_batch_that_also_waits_for_a_running_rank_may_go_on() {
        let both = search(&[&[2, 1], &[0], &[]]);
        let outcome = find_deadlock(&both, &both).unwrap();
        assert_eq!((outcome.ranks, outcome.is_proved), (vec![0, 1], false));
        assert!(!has_cycle(&search(&[&[1, 2], &[2], &[3], &[]])));
    }
}
