//! Attention heads, dealt out among the tensor ranks.

use std::ops::Range;

use candle_core::{Result, bail};
use dist_nn::{Attention, VarBuilder};

use crate::{ColumnLinear, RowLinear, TensorGroup};

/// Gives each rank its share of an attention layer's heads, and makes the layers for them.
///
/// No number need divide. A head of keys whose queries lie on several ranks is on each of them.
#[derive(Clone, Debug)]
pub struct Heads {
    group: TensorGroup,
    heads: usize,
    key_heads: usize,
    width: usize,
}

impl Heads {
    /// For a whole layer of `heads` heads of queries, and `key_heads` of keys and values, each `width` wide.
    pub fn new(group: &TensorGroup, heads: usize, key_heads: usize, width: usize) -> Result<Self> {
        if heads < group.size() {
            bail!("{heads} heads cannot be dealt out among {} tensor ranks: take at most {heads}", group.size())
        } else if !heads.is_multiple_of(key_heads) {
            bail!("{heads} heads of queries cannot share {key_heads} of keys")
        }
        Ok(Self { group: group.clone(), heads, key_heads, width })
    }

    /// This rank's heads of queries.
    pub fn own(&self) -> Range<usize> {
        self.group.share(self.heads)
    }

    /// Each rank's columns, in a layer of which one head serves `queries` heads of queries.
    fn columns(&self, queries: usize) -> Vec<Range<usize>> {
        let columns =
            |heads: Range<usize>| heads.start / queries * self.width..heads.end.div_ceil(queries) * self.width;
        self.group.shares(self.heads).into_iter().map(columns).collect()
    }

    /// The layer that gives this rank's queries.
    pub fn queries(&self, inputs: usize, bias: bool, vb: VarBuilder) -> Result<ColumnLinear> {
        ColumnLinear::with_ranges(&self.group, (inputs, self.heads * self.width), bias, vb, self.columns(1))
    }

    /// A layer that gives the keys, or the values, which those queries attend to.
    pub fn keys(&self, inputs: usize, bias: bool, vb: VarBuilder) -> Result<ColumnLinear> {
        let ranges = self.columns(self.heads / self.key_heads);
        ColumnLinear::with_ranges(&self.group, (inputs, self.key_heads * self.width), bias, vb, ranges)
    }

    /// The attention between the results of those layers.
    pub fn attention(&self) -> Attention {
        let size = self.heads / self.key_heads;
        Attention::new(self.width).part_of_groups(size, self.own().start % size)
    }

    /// The layer that makes a whole tensor of all ranks' mixed values.
    pub fn output(&self, outputs: usize, bias: bool, vb: VarBuilder) -> Result<RowLinear> {
        RowLinear::with_ranges(&self.group, (self.heads * self.width, outputs), bias, vb, self.columns(1))
    }
}
