//! Direct plans: each rank sends straight to every rank that needs its data.
//!
//! One step of latency, but `n - 1` messages a rank. Reductions fold in rank order, in one slot of scratch, or in none
//! with two ranks. For every operation but allreduce and the rooted reduce and broadcast, these also move the fewest
//! bytes possible.

use super::Place::{Input, Output};
use super::Source::{Local, Peer};
use super::{Outcome, Plan, Shares, Span, Steps};

impl Plan<'_> {
    /// Every rank folds the whole buffer. With two ranks no plan moves fewer bytes.
    #[inline]
    pub(super) fn direct_allreduce<S: Steps>(&self, steps: &mut S, len: usize) -> Outcome<S> {
        let piece = |round| Span { at: round * self.piece, len: self.piece.min(len - round * self.piece) };
        self.pipeline(
            steps,
            self.rounds(len),
            |steps, round| {
                self.others().try_for_each(|to| steps.send_copy(to, Output(piece(round).at), piece(round).len))
            },
            |steps, round| self.fold_in_place(steps, piece(round)),
        )
    }

    /// A direct reduce to rank 0 and a direct broadcast back, piece by piece: `2(n - 1)` messages in all.
    pub(super) fn star_allreduce<S: Steps>(&self, steps: &mut S, len: usize) -> Outcome<S> {
        self.pieces(len).try_for_each(|piece| {
            self.reduce_piece(steps, piece, 0)?;
            self.broadcast_piece(steps, piece, 0)
        })
    }

    pub(super) fn direct_reduce<S: Steps>(&self, steps: &mut S, len: usize, root: usize) -> Outcome<S> {
        self.pieces(len).try_for_each(|piece| self.reduce_piece(steps, piece, root))
    }

    #[inline]
    pub(super) fn direct_broadcast<S: Steps>(&self, steps: &mut S, len: usize, root: usize) -> Outcome<S> {
        self.pieces(len).try_for_each(|piece| self.broadcast_piece(steps, piece, root))
    }

    pub(super) fn direct_all_gather<S: Steps>(&self, steps: &mut S, shares: Shares<'_>, in_place: bool) -> Outcome<S> {
        let give = |steps: &mut S, round| {
            let Some(Span { at, len }) = self.piece_of(shares.of(self.rank), round) else { return Ok(()) };
            let mine = if in_place { Output(at) } else { Input(round * self.piece) };
            self.others().try_for_each(|to| steps.send(to, mine, len))?;
            if in_place { Ok(()) } else { steps.set(Output(at), Local(mine), len) }
        };
        let take = |steps: &mut S, round| self.receive_shares(steps, shares, round);
        self.pipeline(steps, self.rounds(shares.longest()), give, take)
    }

    /// Off the root, only the rank's own share need be right in `shares`.
    pub(super) fn direct_gather<S: Steps>(&self, steps: &mut S, shares: Shares<'_>, root: usize) -> Outcome<S> {
        let mine = shares.of(self.rank);
        if self.rank != root {
            return self.pieces(mine.len).try_for_each(|Span { at, len }| steps.send(root, Input(at), len));
        }
        (0..self.rounds(shares.longest())).try_for_each(|round| {
            if let Some(Span { at, len }) = self.piece_of(mine, round) {
                steps.set(Output(at), Local(Input(at - mine.at)), len)?;
            }
            self.receive_shares(steps, shares, round)
        })
    }

    /// Off the root, only the rank's own share need be right in `shares`.
    pub(super) fn direct_scatter<S: Steps>(&self, steps: &mut S, shares: Shares<'_>, root: usize) -> Outcome<S> {
        let mine = shares.of(self.rank);
        if self.rank != root {
            return self.pieces(mine.len).try_for_each(|Span { at, len }| steps.set(Output(at), Peer(root), len));
        }
        (0..self.rounds(shares.longest())).try_for_each(|round| {
            self.send_shares(steps, shares, round)?;
            let Some(Span { at, len }) = self.piece_of(mine, round) else { return Ok(()) };
            steps.set(Output(at - mine.at), Local(Input(at)), len)
        })
    }

    pub(super) fn direct_reduce_scatter<S: Steps>(&self, steps: &mut S, shares: Shares<'_>) -> Outcome<S> {
        let take = |steps: &mut S, round| {
            let Some(Span { at, len }) = self.piece_of(shares.of(self.rank), round) else { return Ok(()) };
            self.fold_in_order(steps, 0..self.ranks, Input(at), Output(round * self.piece), len)
        };
        self.pipeline(steps, self.rounds(shares.longest()), |steps, round| self.send_shares(steps, shares, round), take)
    }

    pub(super) fn direct_all_to_all<S: Steps>(&self, steps: &mut S, send: Shares<'_>, recv: Shares<'_>) -> Outcome<S> {
        let give = |steps: &mut S, round| {
            self.send_shares(steps, send, round)?;
            let Some(Span { at, len }) = self.piece_of(send.of(self.rank), round) else { return Ok(()) };
            steps.set(Output(recv.start(self.rank) + round * self.piece), Local(Input(at)), len)
        };
        let take = |steps: &mut S, round| self.receive_shares(steps, recv, round);
        self.pipeline(steps, self.rounds(send.longest().max(recv.longest())), give, take)
    }

    #[inline]
    pub(super) fn send_to_others<S: Steps>(&self, steps: &mut S, Span { at, len }: Span) -> Outcome<S> {
        self.others().try_for_each(|to| steps.send(to, Output(at), len))
    }

    #[inline]
    pub(super) fn fold_in_place<S: Steps>(&self, steps: &mut S, Span { at, len }: Span) -> Outcome<S> {
        self.fold_in_order(steps, 0..self.ranks, Output(at), Output(at), len)
    }

    fn reduce_piece<S: Steps>(&self, steps: &mut S, piece: Span, root: usize) -> Outcome<S> {
        if self.rank == root { self.fold_in_place(steps, piece) } else { steps.send(root, Output(piece.at), piece.len) }
    }

    #[inline]
    fn broadcast_piece<S: Steps>(&self, steps: &mut S, piece: Span, root: usize) -> Outcome<S> {
        if self.rank == root {
            self.send_to_others(steps, piece)
        } else {
            steps.set(Output(piece.at), Peer(root), piece.len)
        }
    }

    /// Sends each other rank this round's piece of its share of the input.
    #[inline]
    fn send_shares<S: Steps>(&self, steps: &mut S, shares: Shares<'_>, round: usize) -> Outcome<S> {
        self.others().try_for_each(|to| match self.piece_of(shares.of(to), round) {
            Some(Span { at, len }) => steps.send(to, Input(at), len),
            None => Ok(()),
        })
    }

    /// Takes from each other rank this round's piece of its share of the output.
    #[inline]
    fn receive_shares<S: Steps>(&self, steps: &mut S, shares: Shares<'_>, round: usize) -> Outcome<S> {
        self.others().rev().try_for_each(|from| match self.piece_of(shares.of(from), round) {
            Some(Span { at, len }) => steps.set(Output(at), Peer(from), len),
            None => Ok(()),
        })
    }
}
