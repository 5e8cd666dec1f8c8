//! Finding that no simulated rank can ever go on.

use std::sync::Arc;
use std::thread::ThreadId;
use std::time::Instant;

use crate::engine::{Endpoint, Stuck};

/// Looks at the ranks again and again. A deadlock is the same stuck state in two looks, with every sleeping call
/// having probed its peer in between, since a probe may still turn up a mismatch.
pub(super) struct Detector {
    endpoints: Vec<Arc<Endpoint>>,
    state: Vec<Stuck>,
    since: Instant,
}

impl Detector {
    pub(super) fn new(endpoints: Vec<Arc<Endpoint>>) -> Self {
        Self { endpoints, state: Vec::new(), since: Instant::now() }
    }

    /// `mains` has each rank's thread, or `None` if it has ended. Gives the first stuck rank and who waits for whom.
    pub(super) fn look(&mut self, mains: &[Option<ThreadId>]) -> Option<(usize, String)> {
        let looks = self.endpoints.iter().zip(mains).map(|(endpoint, &main)| endpoint.stuck(main, self.since));
        let (state, probed): (Vec<Stuck>, Vec<bool>) = looks.collect::<Option<_>>().unwrap_or_default();
        if state.is_empty() || state != self.state {
            (self.state, self.since) = (state, Instant::now());
            return None;
        }
        let first = state.iter().position(|rank| !rank.waits.is_empty()).filter(|_| !probed.contains(&false))?;
        let lines = state.iter().enumerate().flat_map(|(rank, stuck)| {
            stuck.waits.iter().map(move |(call, peer)| format!("\n  rank {rank} waits for rank {peer} in {call}"))
        });
        Some((first, lines.collect()))
    }

    pub(super) fn endpoint(&self, rank: usize) -> &Endpoint {
        &self.endpoints[rank]
    }
}
