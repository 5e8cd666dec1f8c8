//! Sending what an agent has accepted before its links close, also when the process exits without dropping it.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, Once, Weak};
use std::time::{Duration, Instant};

use dist_transport::engine::{name_ranks, warn};

use super::Core;
use super::slow::FIRST_WARNING;
use crate::options::deadline_after;

/// How long a stopping agent waits for running handlers, and for a link that nothing of value is left on.
pub(super) const STOP_PATIENCE: Duration = Duration::from_secs(1);

static AGENTS: Mutex<Vec<Weak<Core>>> = Mutex::new(Vec::new());

impl Core {
    /// Sends what is left, for at most `limit`, and tells the peers that nothing more will come.
    pub(super) fn close_links(&self, limit: Duration) {
        let one_way = self.state.lock().take_one_way_calls();
        let (started, mut warn_at) = (Instant::now(), Some(Instant::now() + FIRST_WARNING));
        let mut moved = started;
        loop {
            // A peer that has been heard from has an agent, which takes its replies as fast as the link allows.
            let patience =
                |peer| if self.links.has_heard(peer) { self.group.config().heartbeat_timeout } else { STOP_PATIENCE };
            let due = |peer| one_way.get(&peer).map_or(started, |calls| calls.deadline).max(moved + patience(peer));
            let until = self.links.backlogged().map(due).max().map(|due| due.min(deadline_after(started, limit)));
            let Some(until) = until.filter(|&until| Instant::now() < until) else { break };
            if warn_at.take_if(|moment| Instant::now() >= *moment).is_some() {
                let peers = Vec::from_iter(self.links.backlogged().map(|peer| self.group.job_rank(peer)));
                let (own, peers) = (self.group.job_rank(self.group.rank()), name_ranks(&peers));
                warn(&format!("rank {own} waits to stop its RPC agent until {peers} has taken what was sent"));
            }
            if self.links.drain(warn_at.map_or(until, |moment| moment.min(until))) {
                moved = Instant::now();
            }
        }
        self.links.close();
        for (&peer, calls) in one_way.iter().filter(|&(&peer, _)| self.links.has_dropped(peer)) {
            let (count, peer) = (calls.count, self.group.job_rank(peer));
            warn(&format!("the RPC agent has stopped, and up to {count} one-way calls did not reach rank {peer}"));
        }
    }

    /// Has `process::exit`, or the end of a `main` that keeps the agent in a static, send what is left.
    pub(super) fn close_at_exit(self: &Arc<Self>) {
        static HOOK: Once = Once::new();
        // Hooks run in the reverse order of this call, so this one runs before the transport says goodbye.
        // SAFETY: the hook takes no arguments, and the C library forgets it if this library is unloaded.
        HOOK.call_once(|| _ = unsafe { libc::atexit(close_all) });
        if let Ok(mut agents) = AGENTS.lock() {
            agents.retain(|agent| agent.strong_count() > 0);
            agents.push(Arc::downgrade(self));
        }
    }
}

extern "C" fn close_all() {
    let agents = AGENTS.try_lock().map(|mut agents| std::mem::take(&mut *agents)).unwrap_or_default();
    for core in agents.iter().filter_map(Weak::upgrade).filter(|core| !core.is_forked() && core.links.has_backlog()) {
        // This thread's locals are gone by now, and locks need them, so a fresh thread does the work.
        let _ = std::thread::Builder::new().spawn(move || core.close_links(Duration::MAX)).map(|thread| thread.join());
    }
}
