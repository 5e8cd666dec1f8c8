//! Plans that take `log2 n` steps by doubling the distance at each.
//!
//! Recursive doubling on six ranks, where `01` is `x0 op x1`:
//!
//! ```text
//! rank            0       1       2       3       4       5
//! pair off        01      .       23      .       4       5       down to a power of two
//! distance 1      0123    .       0123    .       45      45
//! distance 2      012345  .       012345  .       012345  012345
//! hand back               012345          012345
//! ```
//!
//! Partners put the lower ranks' operand on the left, so all ranks compute the same expression. A rank sends the buffer
//! `log2 n` times, unrounded, and needs one slot of scratch.

use super::Place::{Input, Output};
use super::Source::{Local, Peer, PeerPartial};
use super::subset::Subset;
use super::tree::Node;
use super::{ACCUMULATOR, Outcome, Place, Plan, Shares, Span, Steps, wrap};

/// Folds the piece that each rank of `subset` has at `held` into `into`, on all of them.
fn double<S: Steps>(steps: &mut S, subset: &Subset<'_>, mut held: Place, into: Place, len: usize) -> Outcome<S> {
    if subset.count == 1 {
        return if held == into { Ok(()) } else { steps.set(into, Local(held), len) };
    }
    let active = 1 << subset.count.ilog2();
    let pairs = subset.count - active;
    let neighbour = (subset.index < 2 * pairs).then(|| subset.rank(subset.index ^ 1));
    if let Some(neighbour) = neighbour {
        if subset.index % 2 == 1 {
            steps.send_partial(neighbour, held, len)?;
            return steps.set(into, if into.is_partial() { PeerPartial(neighbour) } else { Peer(neighbour) }, len);
        }
        steps.fold(ACCUMULATOR, Local(held), PeerPartial(neighbour), len)?;
        held = ACCUMULATOR;
    }
    let local_rank = if neighbour.is_some() { subset.index / 2 } else { subset.index - pairs };
    for distance in distances(active) {
        let other = local_rank ^ distance;
        let partner = subset.rank(other + other.min(pairs));
        steps.send_partial(partner, held, len)?;
        let next = if 2 * distance == active { into } else { ACCUMULATOR };
        if local_rank < other {
            steps.fold(next, Local(held), PeerPartial(partner), len)?;
        } else {
            steps.fold(next, PeerPartial(partner), Local(held), len)?;
        }
        held = next;
    }
    match neighbour {
        Some(neighbour) if into.is_partial() => steps.send_partial(neighbour, into, len),
        Some(neighbour) => steps.send(neighbour, into, len),
        None => Ok(()),
    }
}

/// 1, 2, 4 and so on, below `count`.
pub(super) fn distances(count: usize) -> impl Iterator<Item = usize> {
    (0..count.next_power_of_two().trailing_zeros()).map(|bit| 1 << bit)
}

impl Plan<'_> {
    pub(super) fn doubling_allreduce<S: Steps>(&self, steps: &mut S, len: usize) -> Outcome<S> {
        let subset = self.everyone(0);
        self.pieces(len).try_for_each(|Span { at, len }| double(steps, &subset, Output(at), Output(at), len))
    }

    /// Up a binomial tree in each host, recursive doubling among the hosts' leaders, and down again.
    pub(super) fn two_level_tree_allreduce<S: Steps>(&self, steps: &mut S, len: usize) -> Outcome<S> {
        let (host, leaders) = self.host_and_leaders(0);
        let node = Node::binomial(host);
        self.pieces(len).try_for_each(|piece| {
            let held = node.reduce(steps, piece, ACCUMULATOR)?;
            if let Some(leaders) = &leaders {
                double(steps, leaders, held, Output(piece.at), piece.len)?;
            }
            node.broadcast(steps, piece)
        })
    }

    /// Every rank folds the whole buffer, and keeps its share.
    pub(super) fn doubling_reduce_scatter<S: Steps>(&self, steps: &mut S, shares: Shares<'_>) -> Outcome<S> {
        let (subset, mine) = (self.everyone(0), shares.of(self.rank));
        self.pieces(shares.start(self.ranks)).try_for_each(|Span { at, len }| {
            double(steps, &subset, Input(at), ACCUMULATOR, len)?;
            let (start, end) = (at.max(mine.at), (at + len).min(mine.at + mine.len));
            if start >= end {
                return Ok(());
            }
            steps.set(Output(start - mine.at), Local(ACCUMULATOR.after(start - at)), end - start)
        })
    }

    /// All-gather by Bruck's method. A rank holds the shares from its own onward, and doubles them at each step with
    /// those of the rank `distance` ahead. It sends no more bytes than the direct plan, and needs no scratch.
    pub(super) fn disseminate<S: Steps>(&self, steps: &mut S, shares: Shares<'_>, in_place: bool) -> Outcome<S> {
        let (mine, ranks) = (shares.of(self.rank), self.ranks);
        if !in_place {
            self.pieces(mine.len)
                .try_for_each(|Span { at, len }| steps.set(Output(mine.at + at), Local(Input(at)), len))?;
        }
        for distance in distances(ranks) {
            let (to, from) = (wrap(self.rank + ranks - distance, ranks), wrap(self.rank + distance, ranks));
            let count = distance.min(ranks - distance);
            // The shares of `count` ranks, in two spans if they run past the end of the buffer.
            let spans = |first: usize| {
                let end = first + count;
                [Some(shares.between(first, end.min(ranks))), (end > ranks).then(|| shares.between(0, end - ranks))]
            };
            let pieces = |first| {
                let pieces_of = move |span| (0..).map_while(move |round| self.piece_of(span, round));
                spans(first).into_iter().flatten().flat_map(pieces_of)
            };
            let (mut outgoing, mut incoming) = (pieces(self.rank).fuse(), pieces(from).fuse());
            loop {
                let (given, taken) = (outgoing.next(), incoming.next());
                if let Some(Span { at, len }) = given {
                    steps.send(to, Output(at), len)?;
                }
                match taken {
                    Some(Span { at, len }) => steps.set(Output(at), Peer(from), len)?,
                    None if given.is_none() => break,
                    None => {}
                }
            }
        }
        Ok(())
    }
}
