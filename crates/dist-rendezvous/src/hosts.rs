//! From what each rank found by trying the others to the job's topology.

use std::collections::HashMap;

use dist_core::error::StartError;
use dist_core::topology::Topology;

use crate::messages::{Neighbours, RankAddress};

pub(crate) fn topology(entries: &[RankAddress], found: &[Neighbours], oversubscribed: Vec<bool>) -> Topology {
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
    Topology::new(hosts, shared, oversubscribed)
}

/// Fails unless all `ranks` share memory.
pub(crate) fn require_shared_memory(
    topology: &Topology,
    ranks: &[usize],
    found: &[Neighbours],
) -> Result<(), StartError> {
    let Some(&rank) = ranks.iter().find(|&&rank| topology.shared[rank] != Some(ranks[0])) else { return Ok(()) };
    let reason =
        found[rank].obstacle.clone().unwrap_or_else(|| format!("it is on another host than rank {}", ranks[0]));
    Err(StartError::NoSharedMemory { rank, reason })
}
