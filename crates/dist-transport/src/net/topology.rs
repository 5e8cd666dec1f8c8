//! The facts about a job's layout on which all its ranks agree.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use serde::{Deserialize, Serialize};

use super::StartError;
use super::messages::{Neighbours, RankAddress};
use crate::agreement::View;

/// Each list has an item for each job rank that has been given.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Topology {
    /// Random, and so the job's own.
    pub(crate) job_id: u64,
    /// Ranks with the same number here are on one machine and in one network namespace, whatever the transport.
    pub(crate) hosts: Vec<usize>,
    /// Ranks with the same number here use shared memory.
    pub(crate) shared: Vec<Option<usize>>,
    /// The rank's machine has more ranks than cores for them.
    pub(crate) oversubscribed: Vec<bool>,
    /// The rank's number among those of its host.
    pub(crate) local_slots: Vec<usize>,
    /// The most bytes in a piece. It stays as it was at the start.
    pub(crate) max_piece: usize,
}

impl Topology {
    pub(crate) fn new(hosts: Vec<usize>, shared: Vec<Option<usize>>, oversubscribed: Vec<bool>) -> Self {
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
    pub(crate) fn apart(ranks: usize) -> Self {
        Self::new((0..ranks).collect(), vec![None; ranks], vec![false; ranks])
    }

    /// Adds the joiners of the next generation. Each takes the lowest free slot of its host, and so a free GPU.
    pub(crate) fn with(&self, view: &View) -> Self {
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

    pub(super) fn from_findings(entries: &[RankAddress], found: &[Neighbours], oversubscribed: Vec<bool>) -> Self {
        let mut hosts: Vec<usize> = Vec::new();
        let mut shared: Vec<Option<usize>> = Vec::new();
        // Ranks that listen on one address share a host too, which matters where Unix sockets cannot be had.
        let mut host_at = HashMap::new();
        let mut host_count = 0;
        for (rank, (entry, found)) in entries.iter().zip(found).enumerate() {
            let host = hosts.get(found.host).or(host_at.get(&entry.ip)).copied().unwrap_or(host_count);
            host_count = host_count.max(host + 1);
            host_at.insert(entry.ip, host);
            hosts.push(host);
            shared.push(found.shares_with.map(|lowest| shared.get(lowest).copied().flatten().unwrap_or(rank)));
        }
        Self::new(hosts, shared, oversubscribed)
    }

    /// Fails unless all ranks share memory.
    pub(super) fn require_shared_memory(&self, found: &[Neighbours]) -> Result<(), StartError> {
        let Some(rank) = self.shared.iter().position(|&group| group != Some(0)) else { return Ok(()) };
        let reason = found[rank].obstacle.clone().unwrap_or_else(|| "it is on another host than rank 0".to_owned());
        Err(StartError::NoSharedMemory { rank, reason })
    }

    /// Whether a topology that came over the network is one of this many ranks.
    pub(super) fn fits(&self, ranks: usize) -> bool {
        [self.hosts.len(), self.shared.len(), self.oversubscribed.len(), self.local_slots.len()] == [ranks; 4]
            && self.max_piece.is_power_of_two()
            && (16 << 10..=256 << 10).contains(&self.max_piece)
    }
}

/// A link's shared memory holds 16 pieces, so they shrink as more ranks are `sharing` memory on a host.
pub(super) fn max_piece(sharing: usize) -> usize {
    match sharing {
        0..=1 => 256 << 10,
        2..=4 => 128 << 10,
        5..=8 => 64 << 10,
        9..=16 => 32 << 10,
        _ => 16 << 10,
    }
}

/// For each label, how often it came before.
fn places<'a>(labels: impl Iterator<Item = &'a usize>) -> impl Iterator<Item = usize> {
    let mut counts = HashMap::new();
    labels.map(move |label| *counts.entry(label).and_modify(|count| *count += 1).or_insert(0))
}
