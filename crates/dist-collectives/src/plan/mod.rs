//! Algorithms, as plans: pure descriptions of one rank's steps.
//!
//! A plan hands its steps, in order, to a [`Steps`]. The executor performs them; the checker proves them. Plans know
//! neither bytes nor types: lengths and offsets count elements. A *piece* is the most that one step moves, a *share* is
//! the part of a buffer that belongs to one rank, and a *round* handles one piece of each share.

#[cfg(test)]
mod check;
#[cfg(test)]
mod cost;
mod direct;
mod doubling;
mod scan;
mod scatter_gather;
mod shares;
mod subset;
mod tree;
mod two_level;

pub(crate) use shares::Shares;
use shares::Span;

use dist_engine::IN_FLIGHT;

use crate::layout::Layout;
use crate::{Algorithm, Operation};

/// How many pieces of partial results a plan may hold at once.
pub(crate) const PARTIAL_SLOTS: usize = 3;

/// How many unreceived pieces a link must hold, or the plan could deadlock.
pub(crate) fn pieces_in_flight(algorithm: Algorithm, depth: usize) -> usize {
    // Scatter-gather has two streams on each link.
    IN_FLIGHT.max(if algorithm == Algorithm::ScatterGather { 2 * depth + 1 } else { depth + 1 })
}

/// Where a run of elements starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    /// In the buffer that the call only reads.
    Input(usize),
    /// In the buffer that the call writes, and reads too if it works in place.
    Output(usize),
    /// In scratch memory, where elements have the accumulator's type, which may be wider than the caller's.
    Partial(usize),
}

/// The first slot of partial results.
const ACCUMULATOR: Place = Place::Partial(0);

impl Place {
    pub(crate) fn is_partial(self) -> bool {
        matches!(self, Self::Partial(_))
    }

    pub(crate) fn after(self, elements: usize) -> Self {
        match self {
            Self::Input(at) => Self::Input(at + elements),
            Self::Output(at) => Self::Output(at + elements),
            Self::Partial(at) => Self::Partial(at + elements),
        }
    }
}

/// Where a step takes elements from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    Local(Place),
    /// The next piece from a rank, which that rank sent with [`Steps::send`].
    Peer(usize),
    /// The next piece from a rank, which that rank sent with [`Steps::send_partial`].
    PeerPartial(usize),
}

/// What a plan can ask for. Writing a fold or a partial result to the output *finishes* it: that is the one moment at
/// which it is rounded and, for a mean, divided.
pub(crate) trait Steps {
    type Error;

    /// Sends elements of the input or the output. The receiver may read them where they are, so the plan leaves them
    /// unchanged until it has heard from that rank that it has them.
    fn send(&mut self, to: usize, from: Place, len: usize) -> Outcome<Self>;

    /// Like `send`, for elements that may be changed at once.
    fn send_copy(&mut self, to: usize, from: Place, len: usize) -> Outcome<Self>;

    /// Sends elements in the accumulator's type.
    fn send_partial(&mut self, to: usize, from: Place, len: usize) -> Outcome<Self>;

    /// `into = from`.
    fn set(&mut self, into: Place, from: Source, len: usize) -> Outcome<Self>;

    /// `into = left op right`. At most one operand is a peer; `into` may be the place of the other.
    fn fold(&mut self, into: Place, left: Source, right: Source, len: usize) -> Outcome<Self>;

    /// Sends elements of the output to a rank that will [`answer`](Self::answer) them. These three steps mean what
    /// their bodies here say, but the answer may be written straight over the elements.
    fn send_for_answer(&mut self, to: usize, at: usize, len: usize) -> Outcome<Self> {
        self.send(to, Place::Output(at), len)
    }

    /// Folds a peer's piece into the output, as the left operand if `is_left`, and sends the result back.
    fn answer(&mut self, peer: usize, is_left: bool, at: usize, len: usize) -> Outcome<Self> {
        let (theirs, ours) = (Source::Peer(peer), Source::Local(Place::Output(at)));
        let (left, right) = if is_left { (theirs, ours) } else { (ours, theirs) };
        self.fold(Place::Output(at), left, right, len)?;
        self.send(peer, Place::Output(at), len)
    }

    /// Replaces the elements of a `send_for_answer` with the answer.
    fn take_answer(&mut self, from: usize, at: usize, len: usize) -> Outcome<Self> {
        self.set(Place::Output(at), Source::Peer(from), len)
    }
}

pub(crate) type Outcome<S> = Result<(), <S as Steps>::Error>;

/// An operation with its lengths. Those with a `len` work in place, in the output.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Task<'a> {
    Allreduce { len: usize },
    Reduce { len: usize, root: usize },
    Broadcast { len: usize, root: usize },
    AllGather { shares: Shares<'a>, in_place: bool },
    Gather { shares: Shares<'a>, root: usize },
    Scatter { shares: Shares<'a>, root: usize },
    ReduceScatter { shares: Shares<'a> },
    AllToAll { send: Shares<'a>, recv: Shares<'a> },
    Scan { len: usize, exclusive: bool },
}

impl Task<'_> {
    pub(crate) fn operation(&self) -> Operation {
        match self {
            Self::Allreduce { .. } => Operation::Allreduce,
            Self::Reduce { .. } => Operation::Reduce,
            Self::Broadcast { .. } => Operation::Broadcast,
            Self::AllGather { .. } => Operation::AllGather,
            Self::Gather { .. } => Operation::Gather,
            Self::Scatter { .. } => Operation::Scatter,
            Self::ReduceScatter { .. } => Operation::ReduceScatter,
            Self::AllToAll { .. } => Operation::AllToAll,
            Self::Scan { exclusive: false, .. } => Operation::Scan,
            Self::Scan { exclusive: true, .. } => Operation::ExclusiveScan,
        }
    }
}

/// One rank's view of an algorithm.
#[derive(Clone, Copy)]
pub(crate) struct Plan<'a> {
    pub(crate) algorithm: Algorithm,
    pub(crate) layout: &'a Layout,
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
    /// Elements in a piece: a power of two.
    pub(crate) piece: usize,
    /// How many rounds sends run ahead of receives. An algorithm may use fewer. See [`pieces_in_flight`].
    pub(crate) depth: usize,
}

impl Plan<'_> {
    /// Hands every step of `task` to `steps`. The algorithm must be one of [`Operation::algorithms`].
    #[inline]
    pub(crate) fn run<S: Steps>(&self, task: &Task<'_>, steps: &mut S) -> Outcome<S> {
        use Algorithm::*;
        match (*task, self.algorithm) {
            (Task::Allreduce { len }, Direct) => self.direct_allreduce(steps, len),
            (Task::Allreduce { len }, Star) => self.star_allreduce(steps, len),
            (Task::Allreduce { len }, Tree) => self.tree_allreduce(steps, len),
            (Task::Allreduce { len }, RecursiveDoubling) => self.doubling_allreduce(steps, len),
            (Task::Allreduce { len }, ScatterGather) => self.scatter_gather_allreduce(steps, len),
            (Task::Allreduce { len }, TwoLevel) => self.two_level_allreduce(steps, len),
            (Task::Allreduce { len }, TwoLevelTree) => self.two_level_tree_allreduce(steps, len),
            (Task::Reduce { len, root }, Direct) => self.direct_reduce(steps, len, root),
            (Task::Reduce { len, root }, _) => self.tree_reduce(steps, len, root),
            (Task::Broadcast { len, root }, Direct) => self.direct_broadcast(steps, len, root),
            (Task::Broadcast { len, root }, _) => self.tree_broadcast(steps, len, root),
            (Task::AllGather { shares, in_place }, Direct) => self.direct_all_gather(steps, shares, in_place),
            (Task::AllGather { shares, in_place }, Dissemination) => self.disseminate(steps, shares, in_place),
            (Task::AllGather { shares, in_place }, TwoLevel) => self.two_level_all_gather(steps, shares, in_place),
            (Task::Gather { shares, root }, Direct) => self.direct_gather(steps, shares, root),
            (Task::Scatter { shares, root }, Direct) => self.direct_scatter(steps, shares, root),
            (Task::ReduceScatter { shares }, Direct) => self.direct_reduce_scatter(steps, shares),
            (Task::ReduceScatter { shares }, RecursiveDoubling) => self.doubling_reduce_scatter(steps, shares),
            (Task::ReduceScatter { shares }, TwoLevel) => self.two_level_reduce_scatter(steps, shares),
            (Task::AllToAll { send, recv }, Direct) => self.direct_all_to_all(steps, send, recv),
            (Task::Scan { len, exclusive }, Chain) => self.chain_scan(steps, len, exclusive),
            (Task::Scan { len, exclusive }, RecursiveDoubling) => self.doubling_scan(steps, len, exclusive),
            (task, algorithm) => unreachable!("{} has no {algorithm} plan", task.operation()),
        }
    }

    /// The rounds that `len` elements take. An empty buffer takes one, so that its ranks still meet.
    #[inline]
    fn rounds(&self, len: usize) -> usize {
        (len.saturating_sub(1) >> self.piece.trailing_zeros()) + 1
    }

    /// The piece of `span` that belongs to `round`, if it lasts that long.
    #[inline]
    fn piece_of(&self, span: Span, round: usize) -> Option<Span> {
        let done = round * self.piece;
        (round == 0 || done < span.len).then(|| Span { at: span.at + done, len: self.piece.min(span.len - done) })
    }

    /// The pieces of a buffer of `len` elements.
    #[inline]
    fn pieces(&self, len: usize) -> impl Iterator<Item = Span> {
        (0..).map_while(move |round| self.piece_of(Span { at: 0, len }, round))
    }

    /// The other ranks, starting with the next, so that the ranks do not all send to the same one at once.
    #[inline]
    fn others(&self) -> impl DoubleEndedIterator<Item = usize> {
        (1..self.ranks).map(|distance| wrap(self.rank + distance, self.ranks))
    }

    /// Runs `give` and `take` for each round, with `give` up to `depth` rounds ahead.
    #[inline]
    fn pipeline<S: Steps>(
        &self,
        steps: &mut S,
        rounds: usize,
        give: impl Fn(&mut S, usize) -> Outcome<S>,
        take: impl Fn(&mut S, usize) -> Outcome<S>,
    ) -> Outcome<S> {
        let depth = self.depth.min(rounds - 1);
        for tick in 0..rounds + depth {
            if tick < rounds {
                give(steps, tick)?;
            }
            if tick >= depth {
                take(steps, tick - depth)?;
            }
        }
        Ok(())
    }

    /// Folds one piece from each of `ranks`, in their order. This rank's own lies at `mine`.
    #[inline]
    fn fold_in_order<S: Steps>(
        &self,
        steps: &mut S,
        mut ranks: impl ExactSizeIterator<Item = usize>,
        mine: Place,
        into: Place,
        len: usize,
    ) -> Outcome<S> {
        let source = |rank| if rank == self.rank { Source::Local(mine) } else { Source::Peer(rank) };
        let mut left = ranks.next().map_or(Source::Local(mine), source);
        if ranks.len() == 0 && into != mine {
            return steps.set(into, left, len);
        }
        while let Some(right) = ranks.next().map(source) {
            if let (Source::Peer(_), Source::Peer(_)) = (left, right) {
                steps.set(ACCUMULATOR, left, len)?;
                left = Source::Local(ACCUMULATOR);
            }
            steps.fold(if ranks.len() == 0 { into } else { ACCUMULATOR }, left, right, len)?;
            left = Source::Local(ACCUMULATOR);
        }
        Ok(())
    }
}

/// `index % count` for an index below twice the count, without a division.
#[inline]
fn wrap(index: usize, count: usize) -> usize {
    if index < count { index } else { index - count }
}
