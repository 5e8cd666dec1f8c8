//! Performs a plan's steps.
#![allow(unsafe_code)]

use dist_engine::{Call, Payload};
use dist_transport::TransportError;

use crate::memory::{Elements, Memory};
use crate::plan::{Outcome, Place, Plan, Source, Steps, Task};

/// Joins a call on the engine to the memory that it works on.
pub(crate) struct Executor<'a, 'call> {
    pub(crate) call: &'a mut Call<'call>,
    pub(crate) memory: Memory<'a>,
    /// Pieces travel by reference where they can.
    pub(crate) lends: bool,
}

/// Where an answer is, beside this rank's output.
enum Answer {
    Unwritten,
    InBlock(u32),
    InPlace,
}

impl Drop for Executor<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        self.call.revoke();
    }
}

impl Executor<'_, '_> {
    #[inline(always)]
    pub(crate) fn run(&mut self, plan: &Plan<'_>, task: &Task<'_>) -> Outcome<Self> {
        plan.run(task, self)?;
        self.call.settle()
    }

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
            step(memory, Elements::Arrived { bytes: &bytes, is_partial })
        })
    }

    fn lend(&mut self, to: usize, from: Place, len: usize, is_writable: bool) -> Outcome<Self> {
        let Some((piece, buffer)) = self.memory.lendable(from, len) else { return self.send_copy(to, from, len) };
        // SAFETY: `memory` borrows the buffers, the output uniquely, until the executor's drop revokes the loans. The
        // checker proves that no plan changes what it has sent before it has heard from the receiver.
        unsafe { self.call.lend(to, piece, is_writable.then_some(buffer)) }
    }
}

impl Steps for Executor<'_, '_> {
    type Error = TransportError;

    #[inline]
    fn send(&mut self, to: usize, from: Place, len: usize) -> Outcome<Self> {
        if self.lends { self.lend(to, from, len, false) } else { self.send_copy(to, from, len) }
    }

    #[inline]
    fn send_copy(&mut self, to: usize, from: Place, len: usize) -> Outcome<Self> {
        self.memory.with_parts(from, len, false, |parts| self.call.send(to, parts))
    }

    #[inline]
    fn send_partial(&mut self, to: usize, from: Place, len: usize) -> Outcome<Self> {
        self.memory.with_parts(from, len, true, |parts| self.call.send(to, parts))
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

    fn send_for_answer(&mut self, to: usize, at: usize, len: usize) -> Outcome<Self> {
        if self.lends {
            self.lend(to, Place::Output(at), len, true)
        } else {
            self.send_copy(to, Place::Output(at), len)
        }
    }

    fn answer(&mut self, peer: usize, is_left: bool, at: usize, len: usize) -> Outcome<Self> {
        let (memory, into, mut answer) = (&mut self.memory, Place::Output(at), Answer::Unwritten);
        let size = memory.bytes(len, false);
        self.call.recv_with(peer, size, |piece| match piece {
            Payload::ReadOnly(bytes) => {
                let (theirs, ours) = (Elements::Arrived { bytes, is_partial: false }, Elements::At(into));
                if is_left { memory.fold(into, theirs, ours, len) } else { memory.fold(into, ours, theirs, len) }
            }
            Payload::InBlock(bytes, frame) => {
                memory.fold_to_both(at, bytes, is_left);
                answer = Answer::InBlock(frame);
            }
            Payload::Writable(bytes) => {
                memory.fold_to_both(at, bytes, is_left);
                answer = Answer::InPlace;
            }
        })?;
        match answer {
            Answer::Unwritten => self.send(peer, into, len),
            Answer::InBlock(frame) => {
                self.memory.with_parts(into, len, false, |parts| self.call.send_back(peer, frame, parts))
            }
            Answer::InPlace => self.call.confirm_answer(peer, size),
        }
    }

    fn take_answer(&mut self, from: usize, at: usize, len: usize) -> Outcome<Self> {
        if !self.lends {
            return self.set(Place::Output(at), Source::Peer(from), len);
        }
        let memory = &mut self.memory;
        self.call.recv_answer(from, memory.bytes(len, false), |bytes| {
            memory.set(Place::Output(at), Elements::Arrived { bytes, is_partial: false }, len)
        })
    }
}
