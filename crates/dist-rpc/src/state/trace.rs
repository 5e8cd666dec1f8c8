//! Follows a slow call from rank to rank, to find out what it waits for.
//!
//! The caller asks its callee. If the handler there waits for a call of its own, the callee passes the question on to
//! that call's callee, and so on. Each rank on the way tells the caller the chain so far, since the next may be frozen.

use std::time::Instant;

use super::State;
use crate::link::wire::{Chain, ChainEnd, MAX_HOPS, Note, Trace};

impl State {
    /// Answers, and passes on, a question about the call `trace.id` of the rank `from`.
    pub(super) fn follow(&mut self, from: usize, mut trace: Trace, now: Instant) {
        if trace.origin >= self.gone.len() {
            return;
        }
        let has_started = !self.server.queued(from).any(|request| request.id == trace.id);
        // A handler may also wait for a lock that another thread holds across a call. That is a guess, so it ends
        // where the chain has been before.
        let may_guess = !trace.has_been_at(self.rank);
        let next = self.calls.awaited(now, trace.least_age, (from, trace.id));
        let next = next.filter(|(_, hop)| has_started && trace.hops.len() < MAX_HOPS && (hop.by_handler || may_guess));
        let end = match (&next, has_started) {
            (Some(_), _) => ChainEnd::Silent,
            (None, true) => ChainEnd::Started,
            (None, false) => ChainEnd::Queued,
        };
        trace.hops.extend(next.iter().map(|(_, hop)| hop.clone()));
        self.effects
            .note(trace.origin, Note::Traced { call: trace.call, chain: Chain { hops: trace.hops.clone(), end } });
        if let Some((id, hop)) = next {
            self.effects.note(hop.callee, Note::Trace(Trace { id, ..trace }));
        }
    }
}

impl Trace {
    fn has_been_at(&self, rank: usize) -> bool {
        self.origin == rank || self.hops.iter().any(|hop| hop.caller == rank)
    }
}
