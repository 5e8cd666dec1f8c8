//! Performs a plan's steps.
#![allow(unsafe_code)]

use dist_engine::{Call, Payload};
use dist_transport::TransportError;

use crate::memory::{Elements, Memory};
use crate::plan::{Outcome, Place, Plan, Source, Steps, Task};

/// An answer is written over a loan this many bytes at a time, while both are in the first-level cache.
const ANSWER_STEP: usize = 8 << 10;

/// Runs a plan. With `lends`, its pieces travel by reference where they can.
#[inline(always)]
pub(crate) fn execute(
    plan: &Plan<'_>,
    task: &Task<'_>,
    call: &mut Call<'_>,
    memory: Memory<'_>,
    lends: bool,
) -> Result<(), TransportError> {
    let mut executor = Executor { call, memory, lends };
    plan.run(task, &mut executor)?;
    executor.call.settle()
}

/// Joins a call on the engine to the memory that it works on.
struct Executor<'a, 'call> {
    call: &'a mut Call<'call>,
    memory: Memory<'a>,
    lends: bool,
}

impl Drop for Executor<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        self.call.revoke();
    }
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
        let (memory, mut is_answered) = (&mut self.memory, false);
        let size = memory.bytes(1, false);
        let fold = |memory: &mut Memory<'_>, into: Place, bytes: &[u8]| {
            let (theirs, ours) = (Elements::Arrived { bytes, is_partial: false }, Elements::At(into));
            let (left, right) = if is_left { (theirs, ours) } else { (ours, theirs) };
            memory.fold(into, left, right, bytes.len() / size);
        };
        self.call.recv_with(peer, len * size, |piece| match piece {
            Payload::ReadOnly(bytes) => fold(memory, Place::Output(at), bytes),
            Payload::Writable(bytes) => {
                for (number, bytes) in bytes.chunks_mut(ANSWER_STEP).enumerate() {
                    let into = Place::Output(at + number * ANSWER_STEP / size);
                    fold(memory, into, bytes);
                    memory.copy_out(into, bytes);
                }
                is_answered = true;
            }
        })?;
        if is_answered { self.call.confirm_answer(peer, len * size) } else { self.send(peer, Place::Output(at), len) }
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
