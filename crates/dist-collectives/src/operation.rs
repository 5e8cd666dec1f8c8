//! The operations, and the algorithms that each can run.

use std::fmt;

/// A collective operation. Its uneven, in-place and many-buffer forms count as the operation itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is the method of the same name")]
pub enum Operation {
    Allreduce,
    Reduce,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    ReduceScatter,
    AllToAll,
    Scan,
    ExclusiveScan,
    Barrier,
}

impl Operation {
    /// Every operation.
    pub const ALL: &[Self] = &[
        Self::Allreduce,
        Self::Reduce,
        Self::Broadcast,
        Self::AllGather,
        Self::Gather,
        Self::Scatter,
        Self::ReduceScatter,
        Self::AllToAll,
        Self::Scan,
        Self::ExclusiveScan,
        Self::Barrier,
    ];

    /// The algorithms that can run this operation.
    pub fn algorithms(self) -> &'static [Algorithm] {
        use Algorithm::*;
        match self {
            Self::Allreduce => &[Direct, Star, Tree, RecursiveDoubling, ScatterGather, TwoLevel, TwoLevelTree],
            Self::Reduce | Self::Broadcast => &[Direct, Tree, Chain, TwoLevel, TwoLevelTree],
            Self::AllGather => &[Direct, Dissemination, TwoLevel],
            Self::ReduceScatter => &[Direct, RecursiveDoubling, TwoLevel],
            Self::Gather | Self::Scatter | Self::AllToAll => &[Direct],
            Self::Scan | Self::ExclusiveScan => &[Chain, RecursiveDoubling],
            Self::Barrier => &[Dissemination],
        }
    }

    /// Whether `algorithm` combines values only as `((x0 op x1) op x2) ...`, or not at all.
    pub(crate) fn keeps_rank_order(self, algorithm: Algorithm) -> bool {
        match self {
            Self::Allreduce | Self::Reduce | Self::ReduceScatter => {
                matches!(algorithm, Algorithm::Direct | Algorithm::Star | Algorithm::ScatterGather)
            }
            Self::Scan | Self::ExclusiveScan => algorithm == Algorithm::Chain,
            _ => true,
        }
    }

    /// Whether a rank that completes the operation has heard from every rank, and so knows that all made this call.
    pub(crate) fn is_confirmed(self) -> bool {
        matches!(self, Self::Allreduce | Self::AllGather | Self::ReduceScatter | Self::AllToAll | Self::Barrier)
    }

    pub(crate) fn has_root(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Allreduce => "allreduce",
            Self::Reduce => "reduce",
            Self::Broadcast => "broadcast",
            Self::AllGather => "all_gather",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::Scan => "scan",
            Self::ExclusiveScan => "exclusive_scan",
            Self::Barrier => "barrier",
        })
    }
}

/// A way to run an operation. [`Operation::algorithms`] says which go together.
///
/// It prints and parses in lower case with hyphens, as `scatter-gather`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Each rank sends straight to every rank that needs its data.
    Direct,
    /// Rank 0 folds everything and sends the result back: the fewest messages.
    Star,
    /// A binomial tree.
    Tree,
    /// Each rank passes pieces on to the next.
    Chain,
    /// Ranks swap partial results at distances 1, 2, 4 and so on.
    RecursiveDoubling,
    /// Each rank passes all that it has to the rank 1, 2, 4 and so on places away.
    Dissemination,
    /// Each rank folds one share and sends the result to all: the fewest bytes.
    ScatterGather,
    /// Within each host, then between hosts, with the fewest bytes between hosts.
    TwoLevel,
    /// Within each host, then between hosts, in a logarithmic number of steps.
    TwoLevelTree,
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: &[Self] = &[
        Self::Direct,
        Self::Star,
        Self::Tree,
        Self::Chain,
        Self::RecursiveDoubling,
        Self::Dissemination,
        Self::ScatterGather,
        Self::TwoLevel,
        Self::TwoLevelTree,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Star => "star",
            Self::Tree => "tree",
            Self::Chain => "chain",
            Self::RecursiveDoubling => "recursive-doubling",
            Self::Dissemination => "dissemination",
            Self::ScatterGather => "scatter-gather",
            Self::TwoLevel => "two-level",
            Self::TwoLevelTree => "two-level-tree",
        }
    }

    /// The names of `algorithms`, for a message.
    pub(crate) fn list(algorithms: &[Self]) -> String {
        algorithms.iter().map(|algorithm| algorithm.name()).collect::<Vec<_>>().join(", ")
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
