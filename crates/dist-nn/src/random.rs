//! The random numbers of dropout, which follow from a seed, so that a forward pass can be run again.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};

thread_local! {
    /// Whether training chooses this thread's streams.
    static IS_LED: Cell<bool> = const { Cell::new(false) };
    static GENERATOR: Cell<Generator> = Cell::new(Generator { seed: 0, stream: RandomState::new().hash_one(()), draws: 0 });
}

/// Has the calling thread's dropout follow from `seed`.
///
/// A `Ddp` derives other masks from it for each rank and step, and from 0 if this is never called. So a resumed run
/// repeats the unbroken one.
pub fn set_seed(seed: u64) {
    GENERATOR.set(Generator { seed, stream: if IS_LED.get() { GENERATOR.get().stream } else { 0 }, draws: 0 });
}

/// The state of a thread's dropout.
#[derive(Clone, Copy, Debug)]
pub struct Generator {
    seed: u64,
    stream: u64,
    draws: u64,
}

impl Generator {
    /// The calling thread's.
    pub fn current() -> Self {
        GENERATOR.get()
    }

    /// Runs `work` from this state, and then goes on where the thread was.
    pub fn replay<R>(self, work: impl FnOnce() -> R) -> R {
        let (now, outcome) = (GENERATOR.replace(self), work());
        GENERATOR.set(now);
        outcome
    }

    /// Turns the calling thread to the start of another of its seed's streams.
    pub fn begin_stream(stream: u64) {
        IS_LED.set(true);
        GENERATOR.set(Self { stream, draws: 0, ..GENERATOR.get() });
    }

    /// Runs `work` with masks that differ for each `branch`, and goes on alike for all.
    pub fn branch<R>(branch: u64, work: impl FnOnce() -> R) -> R {
        Self { stream: mix(Self::next_key() ^ branch), draws: 0, ..GENERATOR.get() }.replay(work)
    }

    /// The key of the next mask from this state.
    pub fn key(self) -> u64 {
        mix(mix(mix(self.seed) ^ self.stream) ^ self.draws)
    }

    /// Draws the key of the calling thread's next mask.
    pub(crate) fn next_key() -> u64 {
        let now = GENERATOR.get();
        GENERATOR.set(Self { draws: now.draws + 1, ..now });
        now.key()
    }
}

/// SplitMix64's output for the state before `state`.
#[inline(always)]
pub(crate) fn mix(state: u64) -> u64 {
    let bits = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}
