//! Which ranks share a host.

/// The ranks of a group, host by host.
pub(crate) struct Layout {
    /// The ranks of each host, ascending.
    members: Vec<Vec<usize>>,
    /// Each rank's host, and its index among that host's members.
    local_ranks: Vec<(usize, usize)>,
    smallest_host: usize,
    largest_host: usize,
}

impl Layout {
    /// `hosts` holds each rank's host, numbered densely from 0.
    pub(crate) fn new(hosts: &[usize]) -> Self {
        let mut members = vec![Vec::new(); hosts.iter().max().map_or(0, |last| last + 1)];
        let mut local_ranks = Vec::with_capacity(hosts.len());
        for (rank, &host) in hosts.iter().enumerate() {
            local_ranks.push((host, members[host].len()));
            members[host].push(rank);
        }
        let sizes = members.iter().map(Vec::len);
        let (smallest_host, largest_host) = (sizes.clone().min().unwrap_or(0), sizes.max().unwrap_or(0));
        Self { members, local_ranks, smallest_host, largest_host }
    }

    pub(crate) fn hosts(&self) -> usize {
        self.members.len()
    }

    pub(crate) fn members(&self, host: usize) -> &[usize] {
        &self.members[host]
    }

    /// The host of `rank`, and its index among that host's members.
    pub(crate) fn local_rank(&self, rank: usize) -> (usize, usize) {
        self.local_ranks[rank]
    }

    pub(crate) fn smallest_host(&self) -> usize {
        self.smallest_host
    }

    pub(crate) fn largest_host(&self) -> usize {
        self.largest_host
    }
}
