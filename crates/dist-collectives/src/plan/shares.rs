//! How a buffer is divided among ranks.

/// A run of elements in a buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Span {
    pub(super) at: usize,
    pub(super) len: usize,
}

/// One share for each rank, back to back in rank order.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Shares<'a> {
    /// Each has this length.
    Even(usize),
    /// Where each starts, and then where the last ends.
    Uneven(&'a [usize]),
}

impl Shares<'_> {
    #[inline]
    pub(super) fn start(self, rank: usize) -> usize {
        match self {
            Self::Even(len) => rank * len,
            Self::Uneven(starts) => starts[rank],
        }
    }

    /// The shares of the ranks from `first` up to `end`.
    #[inline]
    pub(super) fn between(self, first: usize, end: usize) -> Span {
        let at = self.start(first);
        Span { at, len: self.start(end) - at }
    }

    #[inline]
    pub(super) fn of(self, rank: usize) -> Span {
        self.between(rank, rank + 1)
    }

    #[inline]
    pub(super) fn longest(self) -> usize {
        match self {
            Self::Even(len) => len,
            Self::Uneven(starts) => starts.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0),
        }
    }
}

/// A buffer divided among its owners a piece at a time, so that each round works on one stretch of memory. The last
/// round's pieces are shorter, and as even as they can be.
#[derive(Clone, Copy)]
pub(super) struct BlockCyclic {
    len: usize,
    piece: usize,
    owners: usize,
    last_piece: usize,
    pub(super) rounds: usize,
}

impl BlockCyclic {
    pub(super) fn new(len: usize, piece: usize, owners: usize) -> Self {
        let full_rounds = len.saturating_sub(1) / (piece * owners);
        let last_piece = (len - full_rounds * piece * owners).div_ceil(owners);
        Self { len, piece, owners, last_piece, rounds: full_rounds + 1 }
    }

    pub(super) fn piece(&self, owner: usize, round: usize) -> Span {
        let len = if round + 1 == self.rounds { self.last_piece } else { self.piece };
        let at = (round * self.piece * self.owners + owner * len).min(self.len);
        Span { at, len: len.min(self.len - at) }
    }
}
