//! The facts about a job's layout on which all its ranks agree.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use serde::{Deserialize, Serialize};

use crate::membership::View;

/// Each list has an item for each job rank that has been given.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Topology {
    /// Random, and so the job's own.
    pub job_id: u64,
    /// Ranks with the same number here are on one machine and in one network namespace, whatever the transport.
    pub hosts: Vec<usize>,
    /// Ranks with the same number here use shared memory.
    pub shared: Vec<Option<usize>>,
    /// The rank's machine has more ranks than cores for them.
    pub oversubscribed: Vec<bool>,
    /// The rank's number among those of its host.
    pub local_slots: Vec<usize>,
    /// The most bytes in a piece. It stays as it was at the start.
    pub max_piece: usize,
}

impl Topology {
    pub fn new(hosts: Vec<usize>, shared: Vec<Option<usize>>, oversubscribed: Vec<bool>) -> Self {
        let max_piece = max_piece(places(shared.iter().flatten()).max().map_or(0, |last| last + 1));
        Self {
            job_id: RandomState::new().hash_one(()),
            local_slots: places(hosts.iter()).collect(),
            hosts,
            shared,
            oversubscribed,
            max_piece,
        }
    }

    /// Each rank on a host of its own, with cores to spare.
    pub fn apart(ranks: usize) -> Self {
        Self::new((0..ranks).collect(), vec![None; ranks], vec![false; ranks])
    }

    /// Adds the joiners of the next generation. Each takes the lowest free slot of its host, and so a free GPU.
    pub fn with(&self, view: &View) -> Self {
        let mut topology = self.clone();
        for (rank, joiner) in view.joiner_ranks() {
            let neighbours = view.ranks.iter().filter(|&&other| other < rank && topology.hosts[other] == joiner.host);
            let taken: HashSet<usize> = neighbours.map(|&other| topology.local_slots[other]).collect();
            topology.local_slots.push((0..taken.len()).find(|slot| !taken.contains(slot)).unwrap_or(taken.len()));
            topology.hosts.push(joiner.host);
            topology.shared.push(joiner.shared);
            topology.oversubscribed.push(joiner.oversubscribed);
        }
        topology
    }

    /// Whether a topology that came over the network is one of this many ranks.
    pub fn fits(&self, ranks: usize) -> bool {
        [self.hosts.len(), self.shared.len(), self.oversubscribed.len(), self.local_slots.len()] == [ranks; 4]
            && self.max_piece.is_power_of_two()
            && (16 << 10..=256 << 10).contains(&self.max_piece)
    }
}

/// A link's shared memory holds 16 pieces, so they shrink as more ranks are `sharing` memory on a host.
pub fn max_piece(sharing: usize) -> usize {
    match sharing {
        0..=1 => 256 << 10,
        2..=4 => 128 << 10,
        5..=8 => 64 << 10,
        9..=16 => 32 << 10,
        _ => 16 << 10,
    }
}

/// How much memory two ranks share for one link. The engine's `Layout` divides it up.
pub fn link_bytes(max_piece: usize) -> usize {
    (324 << 10) + 16 * max_piece
}

/// For each label, how often it came before.
fn places<'a>(labels: impl Iterator<Item = &'a usize>) -> impl Iterator<Item = usize> {
    let mut counts = HashMap::new();
    labels.map(move |label| *counts.entry(label).and_modify(|count| *count += 1).or_insert(0))
}
