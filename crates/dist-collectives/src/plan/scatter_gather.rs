//! Allreduce as a direct reduce-scatter and a direct all-gather, a round at a time.
//!
//! ```text
//! tick           0    1    2    3    4
//! scatter        r0   r1   r2              send each owner its piece
//! fold, share         r0   r1   r2         fold the own piece in rank order, and send it to all
//! gather                   r0   r1   r2    take the other owners' results
//! ```
//!
//! A rank sends `2(n - 1)/n` of the buffer, the least possible, and needs one slot of scratch. With two ranks, an
//! owner folds and shares in one step, so that it can write its result into a buffer that it has mapped.

use super::Place::Output;
use super::Source::Peer;
use super::shares::BlockCyclic;
use super::{Outcome, Plan, Span, Steps};

impl Plan<'_> {
    pub(super) fn scatter_gather_allreduce<S: Steps>(&self, steps: &mut S, len: usize) -> Outcome<S> {
        let blocks = BlockCyclic::new(len, self.piece, self.ranks);
        let (depth, is_pair) = (self.depth.min(blocks.rounds), self.ranks == 2);
        for tick in 0..blocks.rounds + 2 * depth {
            let round = |stage: usize| tick.checked_sub(stage * depth).filter(|&round| round < blocks.rounds);
            if let Some(round) = round(0) {
                for owner in self.others() {
                    let Span { at, len } = blocks.piece(owner, round);
                    if is_pair { steps.send_for_answer(owner, at, len)? } else { steps.send(owner, Output(at), len)? }
                }
            }
            if let Some(round) = round(1) {
                let mine = blocks.piece(self.rank, round);
                if is_pair {
                    steps.answer(1 - self.rank, self.rank == 1, mine.at, mine.len)?;
                } else {
                    self.fold_in_place(steps, mine)?;
                    self.send_to_others(steps, mine)?;
                }
            }
            if let Some(round) = round(2) {
                for owner in self.others().rev() {
                    let Span { at, len } = blocks.piece(owner, round);
                    if is_pair {
                        steps.take_answer(owner, at, len)?
                    } else {
                        steps.set(Output(at), Peer(owner), len)?
                    }
                }
            }
        }
        Ok(())
    }
}
