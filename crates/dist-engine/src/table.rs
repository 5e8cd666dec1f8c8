//! A list by job rank that grows while other threads read it.

use std::ops::Index;
use std::sync::OnceLock;

use dist_core::config::MAX_RANKS;

/// The first chunk's length. Each later one is twice as long.
const CHUNK: usize = 16;

/// Has an item for every possible rank. Those of the job's first ranks are made at once and read as from a slice. The
/// others are made when first used.
pub struct Table<T> {
    first: Box<[T]>,
    later: [OnceLock<Box<[T]>>; (MAX_RANKS / CHUNK).ilog2() as usize + 1],
}

impl<T: Default> Table<T> {
    pub fn new(ranks: usize) -> Self {
        Self { first: defaults(ranks), later: Default::default() }
    }

    #[cold]
    fn later(&self, index: usize) -> &T {
        let chunk = (index / CHUNK + 1).ilog2() as usize;
        &self.later[chunk].get_or_init(|| defaults(CHUNK << chunk))[index + CHUNK - (CHUNK << chunk)]
    }
}

fn defaults<T: Default>(count: usize) -> Box<[T]> {
    (0..count).map(|_| T::default()).collect()
}

impl<T: Default> Index<usize> for Table<T> {
    type Output = T;

    #[inline]
    fn index(&self, rank: usize) -> &T {
        self.first.get(rank).unwrap_or_else(|| self.later(rank - self.first.len()))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn every_rank_has_an_item_of_its_own() {
        let table = Table::<Cell<usize>>::new(1);
        (0..MAX_RANKS).for_each(|rank| table[rank].set(rank));
        assert!((0..MAX_RANKS).all(|rank| table[rank].get() == rank));
    }
}
