//! The facts about a job's layout on which all its ranks agree.

use std::collections::HashMap;

use super::StartError;
use super::messages::{Entry, Neighbours};
use crate::wire::wire_struct;

/// Each list has an item for each rank.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Roster {
    /// The rank's machine and network namespace, numbered from 0 by first appearance, whatever the transport.
    pub(crate) hosts: Vec<usize>,
    /// Ranks with the same number here use shared memory.
    pub(crate) shared: Vec<Option<usize>>,
    /// The rank's machine has more ranks than cores for them.
    pub(crate) crowded: Vec<bool>,
}
wire_struct!(Roster { hosts, shared, crowded });

impl Roster {
    /// Each rank on a host of its own, with cores to spare.
    pub(crate) fn apart(ranks: usize) -> Self {
        Self { hosts: (0..ranks).collect(), shared: vec![None; ranks], crowded: vec![false; ranks] }
    }

    pub(super) fn new(entries: &[Entry], found: &[Neighbours], crowded: Vec<bool>) -> Self {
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
        Self { hosts, shared, crowded }
    }

    /// Fails unless all ranks share memory.
    pub(super) fn require_shared_memory(&self, found: &[Neighbours]) -> Result<(), StartError> {
        let Some(rank) = self.shared.iter().position(|&group| group != Some(0)) else { return Ok(()) };
        let reason = found[rank].obstacle.clone().unwrap_or_else(|| "it is on another host than rank 0".to_owned());
        Err(StartError::NoSharedMemory { rank, reason })
    }

    /// Whether a roster that came over the network is one of this many ranks.
    pub(super) fn fits(&self, ranks: usize) -> bool {
        let dense = self.hosts.iter().try_fold(0, |count, &host| (host <= count).then(|| count.max(host + 1)));
        dense.is_some() && [self.hosts.len(), self.shared.len(), self.crowded.len()] == [ranks; 3]
    }
}
