//! Sending what an agent has accepted before its links close, also when the process exits without dropping it.

use std::time::Duration;

use dist_core::log::{name_ranks, warn};
use dist_core::process::{AtExit, clock};

use super::Core;
use super::slow::FIRST_WARNING;
use crate::options::deadline_after;

/// How long a stopping agent waits for running handlers, and for a link that nothing of value is left on.
pub(super) const STOP_TIMEOUT: Duration = Duration::from_secs(1);

impl Core {
    /// Sends what is left, for at most `limit`, and tells the peers that nothing more will come.
    pub(super) fn close_links(&self, limit: Duration) {
        let one_way = self.state.lock().take_one_way_calls();
        let (started, mut warn_at) = (clock::now(), Some(clock::now() + FIRST_WARNING));
        let mut moved = started;
        loop {
            // A peer that has been heard from has an agent, which takes its replies as fast as the link allows.
            let max_wait =
                |peer| if self.links.has_heard(peer) { self.group.config().heartbeat_timeout } else { STOP_TIMEOUT };
            let due = |peer| one_way.get(&peer).map_or(started, |calls| calls.deadline).max(moved + max_wait(peer));
            let until = self.links.backlogged().map(due).max().map(|due| due.min(deadline_after(started, limit)));
            let Some(until) = until.filter(|&until| clock::now() < until) else { break };
            if warn_at.take_if(|moment| clock::now() >= *moment).is_some() {
                let peers = Vec::from_iter(self.links.backlogged().map(|peer| self.job_rank(peer)));
                let (own, peers) = (self.job_rank(self.rank()), name_ranks(&peers));
                warn(&format!("rank {own} waits to stop its RPC agent until {peers} has taken what was sent"));
            }
            if self.links.drain(warn_at.map_or(until, |moment| moment.min(until))) {
                moved = clock::now();
            }
        }
        self.links.close();
        for (&peer, calls) in one_way.iter().filter(|&(&peer, _)| self.links.has_dropped(peer)) {
            let (count, peer) = (calls.count, self.job_rank(peer));
            warn(&format!("the RPC agent has stopped, and up to {count} one-way calls did not reach rank {peer}"));
        }
    }
}

impl AtExit for Core {
    fn at_exit(&self, _: bool) -> bool {
        if self.links.has_backlog() {
            self.close_links(Duration::MAX);
        }
        true
    }
}
