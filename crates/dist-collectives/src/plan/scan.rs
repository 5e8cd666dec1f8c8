//! Prefix reductions.
//!
//! The chain passes each piece's running result from rank to rank: `n - 1` steps to fill, the buffer sent once, in rank
//! order. Recursive doubling takes `log2 n` steps, and sends the buffer at each. Running results travel unrounded, and
//! take up to two slots of scratch.

use super::Place::{Output, Partial};
use super::Source::{Local, PeerPartial};
use super::doubling::distances;
use super::{ACCUMULATOR, Outcome, Plan, Span, Steps};

impl Plan<'_> {
    pub(super) fn chain_scan<S: Steps>(&self, steps: &mut S, len: usize, exclusive: bool) -> Outcome<S> {
        let next = Some(self.rank + 1).filter(|&next| next < self.ranks);
        self.pieces(len).try_for_each(|Span { at, len }| {
            let mine = Output(at);
            match (self.rank.checked_sub(1).map(PeerPartial), next) {
                (None, None) => Ok(()),
                (None, Some(next)) => steps.send_partial(next, mine, len),
                (Some(before), None) if exclusive => steps.set(mine, before, len),
                (Some(before), None) => steps.fold(mine, before, Local(mine), len),
                (Some(before), Some(next)) if exclusive => {
                    let kept = Partial(self.piece);
                    steps.set(kept, before, len)?;
                    steps.fold(ACCUMULATOR, Local(kept), Local(mine), len)?;
                    steps.send_partial(next, ACCUMULATOR, len)?;
                    steps.set(mine, Local(kept), len)
                }
                (Some(before), Some(next)) => {
                    steps.fold(ACCUMULATOR, before, Local(mine), len)?;
                    steps.send_partial(next, ACCUMULATOR, len)?;
                    steps.set(mine, Local(ACCUMULATOR), len)
                }
            }
        })
    }

    /// An exclusive scan first moves every value up one rank, and is then an inclusive scan without rank 0.
    pub(super) fn doubling_scan<S: Steps>(&self, steps: &mut S, len: usize, exclusive: bool) -> Outcome<S> {
        let (rank, first) = (self.rank, usize::from(exclusive));
        self.pieces(len).try_for_each(|Span { at, len }| {
            let mut held = Output(at);
            if exclusive {
                if rank + 1 < self.ranks {
                    steps.send_partial(rank + 1, held, len)?;
                }
                if rank == 0 {
                    return Ok(());
                }
                held = ACCUMULATOR;
                steps.set(held, PeerPartial(rank - 1), len)?;
            }
            for distance in distances(self.ranks) {
                if rank + distance < self.ranks {
                    steps.send_partial(rank + distance, held, len)?;
                }
                if rank >= first + distance {
                    steps.fold(ACCUMULATOR, PeerPartial(rank - distance), Local(held), len)?;
                    held = ACCUMULATOR;
                }
            }
            if held.is_partial() { steps.set(Output(at), Local(held), len) } else { Ok(()) }
        })
    }
}
