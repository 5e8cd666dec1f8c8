//! How the ranks of one copy of a model divide it, and which elements of a tensor each of them has.
//!
//! A copy has `tensor * pipeline` consecutive ranks, and each has another *part* of the model. Neighbouring ranks share
//! a layer, since they communicate most.

use std::ops::Range;

use serde::{Deserialize, Serialize};

#[cfg(feature = "candle")]
use crate::{DdpError, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub(crate) tensor: usize,
    pub(crate) pipeline: usize,
}

impl Default for Layout {
    fn default() -> Self {
        Self { tensor: 1, pipeline: 1 }
    }
}

impl Layout {
    /// The ranks of one copy.
    pub(crate) fn parts(self) -> usize {
        self.tensor.saturating_mul(self.pipeline)
    }

    pub(crate) fn is_split(self) -> bool {
        self.parts() > 1
    }

    #[cfg(feature = "candle")]
    pub(crate) fn check(self, ranks: usize) -> Result<()> {
        let Self { tensor, pipeline } = self;
        if self.parts() == 0 {
            return Err(DdpError::invalid("Options::tensor and Options::pipeline must be at least 1"));
        } else if ranks.is_multiple_of(self.parts()) {
            return Ok(());
        }
        let divisors = |of: usize| (1..=of).filter(move |n| of.is_multiple_of(*n));
        let all = divisors(ranks).flat_map(|t| divisors(ranks / t).map(move |p| (t, p)));
        let nearest =
            all.min_by_key(|&(t, p)| (t.abs_diff(tensor).saturating_add(p.abs_diff(pipeline)), ranks / t / p));
        let (t, p) = nearest.unwrap_or((1, 1));
        Err(DdpError::invalid(format!(
            "tensor {tensor} and pipeline {pipeline} need a multiple of {} ranks, not {ranks}, on which the nearest \
             layout is tensor {t} and pipeline {p}",
            self.parts()
        )))
    }
}

/// A rank's part of the model. It keeps that for as long as it lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Position {
    pub(crate) layout: Layout,
    pub(crate) part: usize,
}

impl Position {
    pub(crate) fn tensor_rank(self) -> usize {
        self.part % self.layout.tensor
    }

    pub(crate) fn pipeline_rank(self) -> usize {
        self.part / self.layout.tensor
    }
}

/// How the tensor ranks divide a parameter. Where their ranges overlap, each has only a term of the gradient.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "candle"), expect(unreachable_pub, reason = "only the adapter for candle exports it"))]
pub struct Split {
    pub(crate) dim: usize,
    pub(crate) ranges: Vec<Range<usize>>,
}

#[cfg(feature = "candle")]
impl Split {
    /// Each rank has one of the `ranges` of dimension `dim`.
    pub fn new(dim: usize, ranges: Vec<Range<usize>>) -> Self {
        Self { dim, ranges }
    }

    /// Fails unless the ranges rise, and cover the dimension. Only those of the first may overlap.
    pub(crate) fn check(&self, name: &str, shape: &[usize], ranks: usize) -> Result<()> {
        let Self { dim, ranges } = self;
        let follows = |pair: &[Range<usize>]| {
            (pair[0].start..=pair[0].end).contains(&pair[1].start) && pair[0].end <= pair[1].end
        };
        let covers =
            ranges.first().is_some_and(|first| first.start == 0) && ranges.last().map(|it| &it.end) == shape.get(*dim);
        let is_sound =
            covers && ranges.len() == ranks && ranges.windows(2).all(follows) && (*dim == 0 || !self.overlaps());
        if !is_sound || ranges.iter().any(Range::is_empty) {
            return Err(DdpError::invalid(format!(
                "`{name}` has the shape {shape:?}, whose dimension {dim} cannot be divided among {ranks} tensor ranks as \
                 {ranges:?}: each needs a part, so take fewer"
            )));
        }
        Ok(())
    }
}

impl Split {
    pub(crate) fn overlaps(&self) -> bool {
        self.ranges.windows(2).any(|pair| pair[1].start < pair[0].end)
    }

    pub(crate) fn region(&self, whole: &[usize], rank: usize) -> Region {
        let (mut offset, mut shape) = (vec![0; whole.len()], whole.to_vec());
        (offset[self.dim], shape[self.dim]) = (self.ranges[rank].start, self.ranges[rank].len());
        Region { offset, shape }
    }
}

/// A box within a tensor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Region {
    pub(crate) offset: Vec<usize>,
    pub(crate) shape: Vec<usize>,
}

impl Region {
    pub(crate) fn all(shape: &[usize]) -> Self {
        Self { offset: vec![0; shape.len()], shape: shape.to_vec() }
    }

    /// Whether it lies within `whole`, and has at least `len` elements.
    pub(crate) fn fits(&self, whole: &[usize], len: usize) -> bool {
        let is_inside = |dim: usize| self.offset[dim].checked_add(self.shape[dim]).is_some_and(|end| end <= whole[dim]);
        let has_dims = self.offset.len() == whole.len() && self.shape.len() == whole.len();
        let size = self.shape.iter().try_fold(1usize, |size, len| size.checked_mul(*len));
        has_dims && (0..whole.len()).all(is_inside) && size.is_some_and(|size| len <= size)
    }

    /// Cuts some of its flattened `elements` into runs, each with the place where it starts in the flattened `whole`.
    pub(crate) fn runs<'a>(
        &'a self,
        whole: &'a [usize],
        elements: Range<usize>,
    ) -> impl Iterator<Item = (usize, Range<usize>)> + 'a {
        let last_cut = (0..whole.len()).rfind(|&dim| self.shape[dim] != whole[dim]).unwrap_or(0);
        let (run, mut next) = (self.shape[last_cut..].iter().product::<usize>(), elements.start);
        std::iter::from_fn(move || {
            let start = Some(next).filter(|next| *next < elements.end)?;
            next = elements.end.min((start / run + 1) * run);
            let (mut rest, mut stride, mut place) = (start, 1, 0);
            for dim in (0..whole.len()).rev() {
                place += (self.offset[dim] + rest % self.shape[dim]) * stride;
                (rest, stride) = (rest / self.shape[dim], stride * whole[dim]);
            }
            Some((place, start..next))
        })
    }
}

/// What two ranges have in common. If that is nothing, it still lies within the first.
pub(crate) fn overlap(range: &Range<usize>, other: &Range<usize>) -> Range<usize> {
    let start = other.start.clamp(range.start, range.end);
    start..other.end.clamp(start, range.end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_as_long_as_the_whole_allows() {
        let runs = |offset: [usize; 3], shape: [usize; 3], elements| {
            Region { offset: offset.into(), shape: shape.into() }.runs(&[3, 4, 5], elements).collect::<Vec<_>>()
        };
        assert_eq!(runs([1, 0, 0], [2, 4, 5], 3..40), [(23, 3..40)]);
        assert_eq!(runs([0, 1, 0], [3, 2, 5], 4..22), [(9, 4..10), (25, 10..20), (45, 20..22)]);
        assert_eq!(runs([2, 2, 3], [1, 2, 2], 0..4), [(53, 0..2), (58, 2..4)]);
        assert_eq!(Vec::from_iter(Region::all(&[]).runs(&[], 0..1)), [(0, 0..1)]);
    }

    #[test]
    #[cfg(feature = "candle")]
    fn a_layout_that_does_not_divide_the_ranks_names_the_nearest_that_does() {
        let error = Layout { tensor: 2, pipeline: 3 }.check(4).unwrap_err().to_string();
        assert!(error.contains("multiple of 6 ranks, not 4") && error.ends_with("tensor 2 and pipeline 2"), "{error}");
    }
}
