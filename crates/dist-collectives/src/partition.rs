//! The one rule by which rows, batches, parameters and checkpoints are cut among ranks.

use std::ops::Range;

/// The part of `0..len` that falls to `rank` of `ranks`.
///
/// The shares follow each other in rank order, and the first `len % ranks` are one longer than the rest.
///
/// ```
/// assert_eq!([0, 1, 2, 3].map(|rank| dist_collectives::share(10, rank, 4)), [0..3, 3..6, 6..8, 8..10]);
/// ```
///
/// # Panics
///
/// If `rank` is not below `ranks`.
pub fn share(len: usize, rank: usize, ranks: usize) -> Range<usize> {
    assert!(rank < ranks, "there is no rank {rank} among {ranks}");
    let start = |rank: usize| rank * (len / ranks) + rank.min(len % ranks);
    start(rank)..start(rank + 1)
}

#[cfg(test)]
mod tests {
    use super::share;

    #[test]
    fn shares_tile_the_range_and_differ_by_at_most_one() {
        for len in (0..40).chain([usize::MAX]) {
            for ranks in 1..10 {
                let mut end = 0;
                for range in (0..ranks).map(|rank| share(len, rank, ranks)) {
                    assert_eq!(range.start, end);
                    assert!((len / ranks..=len.div_ceil(ranks)).contains(&range.len()));
                    end = range.end;
                }
                assert_eq!(end, len);
            }
        }
    }
}
