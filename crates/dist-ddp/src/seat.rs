//! A rank's place among those that share a copy of the model.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Strategy, share};

/// Which share of each sharded tensor a rank has. Without sharding, it is the only one of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Seat {
    pub(crate) position: usize,
    /// How many consecutive ranks share one copy.
    pub(crate) group_size: usize,
}

impl Seat {
    pub(crate) fn new(strategy: Strategy, rank: usize, ranks: usize) -> Self {
        let group_size = strategy.group_size(ranks);
        Self { position: rank % group_size, group_size }
    }

    pub(crate) fn share(self, len: usize) -> Range<usize> {
        share(len, self.position, self.group_size)
    }

    /// All seats of a group like this one's.
    pub(crate) fn group(self) -> impl Iterator<Item = Self> {
        (0..self.group_size).map(move |position| Self { position, ..self })
    }
}
