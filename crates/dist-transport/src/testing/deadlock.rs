//! Finding that no simulated rank can ever go on.

use std::sync::Arc;
use std::time::Instant;

use dist_core::process::ThreadNumber;
use dist_engine::{Endpoint, Stuck};

/// Looks at the ranks again and again. A deadlock is the same stuck state in two looks, with every sleeping call
/// having probed its peer in between, since a probe may still turn up a mismatch.
pub(super) struct Detector {
    /// Each with its thread, until that has ended.
    ranks: Vec<(Arc<Endpoint>, Option<ThreadNumber>)>,
    state: Vec<Stuck>,
    since: Instant,
}

impl Detector {
    pub(super) fn new() -> Self {
        Self { ranks: Vec::new(), state: Vec::new(), since: Instant::now() }
    }

    /// Watches a rank that runs on `thread`.
    pub(super) fn add(&mut self, endpoint: Arc<Endpoint>, thread: ThreadNumber) {
        self.ranks.push((endpoint, Some(thread)));
        self.ranks.sort_by_key(|(endpoint, _)| endpoint.rank());
    }

    pub(super) fn note_end(&mut self, thread: ThreadNumber) {
        self.ranks.iter_mut().for_each(|(_, main)| *main = main.filter(|&main| main != thread));
    }

    /// Gives the first stuck rank and who waits for whom.
    pub(super) fn look(&mut self) -> Option<(&Endpoint, String)> {
        let looks = self.ranks.iter().map(|(endpoint, main)| endpoint.stuck(*main, self.since));
        let (state, probed): (Vec<Stuck>, Vec<bool>) = looks.collect::<Option<_>>().unwrap_or_default();
        if state.is_empty() || state != self.state {
            (self.state, self.since) = (state, Instant::now());
            return None;
        }
        let first = state.iter().position(|rank| !rank.waits.is_empty()).filter(|_| !probed.contains(&false))?;
        let lines = state.iter().zip(&self.ranks).flat_map(|(stuck, (endpoint, _))| {
            let rank = endpoint.rank();
            stuck.waits.iter().map(move |(call, peer)| format!("\n  rank {rank} waits for rank {peer} in {call}"))
        });
        Some((&self.ranks[first].0, lines.collect()))
    }
}
