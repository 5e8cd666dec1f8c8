//! Performs a plan's steps.

use dist_engine::Call;
use dist_transport::TransportError;

use crate::memory::{Elements, Memory};
use crate::plan::{Outcome, Place, Source, Steps};

/// Joins a call on the engine to the memory that it works on.
pub(crate) struct Executor<'a, 'call> {
    pub(crate) call: &'a mut Call<'call>,
    pub(crate) memory: Memory<'a>,
}

impl Executor<'_, '_> {
    /// Calls `step` with the elements of `source`, which a peer's piece lends from where it arrived.
    #[inline(always)]
    fn with(&mut self, source: Source, len: usize, step: impl FnOnce(&mut Memory<'_>, Elements<'_>)) -> Outcome<Self> {
        let (from, is_partial) = match source {
            Source::Local(place) => {
                step(&mut self.memory, Elements::At(place));
                return Ok(());
            }
            Source::Peer(from) => (from, false),
            Source::PeerPartial(from) => (from, true),
        };
        let memory = &mut self.memory;
        self.call.recv_with(from, memory.bytes(len, is_partial), |bytes| {
            step(memory, Elements::Arrived { bytes, is_partial })
        })
    }
}

impl Steps for Executor<'_, '_> {
    type Error = TransportError;

    #[inline]
    fn send(&mut self, to: usize, from: Place, len: usize) -> Outcome<Self> {
        self.memory.lend(from, len, false, |parts| self.call.send(to, parts))
    }

    #[inline]
    fn send_partial(&mut self, to: usize, from: Place, len: usize) -> Outcome<Self> {
        self.memory.lend(from, len, true, |parts| self.call.send(to, parts))
    }

    #[inline]
    fn set(&mut self, into: Place, from: Source, len: usize) -> Outcome<Self> {
        if let Source::Peer(peer) | Source::PeerPartial(peer) = from
            && let Some(bytes) = self.memory.landing(into, len, from == Source::PeerPartial(peer))
        {
            return self.call.recv_into(peer, bytes);
        }
        self.with(from, len, |memory, from| memory.set(into, from, len))
    }

    #[inline]
    fn fold(&mut self, into: Place, left: Source, right: Source, len: usize) -> Outcome<Self> {
        match (left, right) {
            (Source::Local(left), _) => {
                self.with(right, len, |memory, right| memory.fold(into, Elements::At(left), right, len))
            }
            (_, Source::Local(right)) => {
                self.with(left, len, |memory, left| memory.fold(into, left, Elements::At(right), len))
            }
            _ => unreachable!("a fold has at most one peer"),
        }
    }
}
