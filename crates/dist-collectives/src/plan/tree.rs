//! Reduce and broadcast along a tree, a piece at a time.
//!
//! ```text
//! binomial:  0 -+- 1         chain:  0 - 1 - 2 - 3 - 4 - 5
//!               +- 2 - 3
//!               +- 4 - 5
//! ```
//!
//! A binomial tree takes `log2 n` steps. A chain takes `n - 1` to fill, but no rank sends the buffer more than once.
//! Two-level plans join the hosts' leaders in one of these, above a binomial tree in each host. A rank folds its own
//! piece and then its children's, nearest first, in one slot of scratch; partial results travel unrounded.

use super::Place::Output;
use super::Source::{Local, Peer, PeerPartial};
use super::subset::Subset;
use super::{ACCUMULATOR, Outcome, Place, Plan, Span, Steps};
use crate::Algorithm;

/// This rank's place in the tree of one subset.
#[derive(Clone, Copy)]
struct Level<'a> {
    subset: Subset<'a>,
    is_chain: bool,
}

impl Level<'_> {
    fn parent(&self) -> Option<usize> {
        let index = self.subset.index;
        (index > 0).then(|| self.subset.rank(if self.is_chain { index - 1 } else { index & (index - 1) }))
    }

    /// Nearest first.
    fn children(self) -> impl DoubleEndedIterator<Item = usize> {
        let Subset { index, count, .. } = self.subset;
        let most = if self.is_chain { 1 } else { index.trailing_zeros() };
        let present = (count - index).next_power_of_two().trailing_zeros();
        (0..most.min(present)).map(move |bit| self.subset.rank(index + (1 << bit)))
    }
}

/// This rank's place in a tree of one or two levels.
#[derive(Clone, Copy)]
pub(super) struct Node<'a> {
    lower: Level<'a>,
    upper: Option<Level<'a>>,
}

impl<'a> Node<'a> {
    pub(super) fn binomial(subset: Subset<'a>) -> Self {
        Self { lower: Level { subset, is_chain: false }, upper: None }
    }

    fn parent(&self) -> Option<usize> {
        self.upper.unwrap_or(self.lower).parent()
    }

    fn children(&self) -> impl DoubleEndedIterator<Item = usize> {
        self.lower.children().chain(self.upper.into_iter().flat_map(Level::children))
    }

    /// Folds a piece of the output toward the root, which leaves it in `into`. Returns where this rank's result lies.
    pub(super) fn reduce<S: Steps>(&self, steps: &mut S, piece: Span, into: Place) -> Result<Place, S::Error> {
        let parent = self.parent();
        let mut held = Output(piece.at);
        let mut children = self.children().peekable();
        while let Some(child) = children.next() {
            let next = if parent.is_none() && children.peek().is_none() { into } else { ACCUMULATOR };
            steps.fold(next, Local(held), PeerPartial(child), piece.len)?;
            held = next;
        }
        if let Some(parent) = parent {
            steps.send_partial(parent, held, piece.len)?;
        }
        Ok(held)
    }

    pub(super) fn broadcast<S: Steps>(&self, steps: &mut S, Span { at, len }: Span) -> Outcome<S> {
        if let Some(parent) = self.parent() {
            steps.set(Output(at), Peer(parent), len)?;
        }
        self.children().rev().try_for_each(|child| steps.send(child, Output(at), len))
    }
}

impl<'a> Plan<'a> {
    fn node(&self, root: usize) -> Node<'a> {
        let is_chain = matches!(self.algorithm, Algorithm::Chain | Algorithm::TwoLevel);
        if matches!(self.algorithm, Algorithm::Tree | Algorithm::Chain) {
            return Node { lower: Level { subset: self.everyone(root), is_chain }, upper: None };
        }
        let (host, leaders) = self.host_and_leaders(root);
        Node { upper: leaders.map(|subset| Level { subset, is_chain }), ..Node::binomial(host) }
    }

    pub(super) fn tree_reduce<S: Steps>(&self, steps: &mut S, len: usize, root: usize) -> Outcome<S> {
        let node = self.node(root);
        self.pieces(len).try_for_each(|piece| node.reduce(steps, piece, Output(piece.at)).map(drop))
    }

    pub(super) fn tree_broadcast<S: Steps>(&self, steps: &mut S, len: usize, root: usize) -> Outcome<S> {
        let node = self.node(root);
        self.pieces(len).try_for_each(|piece| node.broadcast(steps, piece))
    }

    pub(super) fn tree_allreduce<S: Steps>(&self, steps: &mut S, len: usize) -> Outcome<S> {
        let node = self.node(0);
        self.pieces(len).try_for_each(|piece| {
            node.reduce(steps, piece, Output(piece.at))?;
            node.broadcast(steps, piece)
        })
    }
}
