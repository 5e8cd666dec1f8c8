//! Linear layers whose outputs or inputs are split. One of each, in that order, takes one allreduce in each direction.

use std::ops::Range;

use candle_core::{Module, Result, Tensor};
use dist_ddp::candle::Split;
use dist_nn::{Linear, VarBuilder, linear_b};

use crate::TensorGroup;

/// A linear layer from a whole tensor to a split one: each rank has some of its outputs.
///
/// It has the tensors of `dist::nn::Linear`, a LoRA adapter too. All sizes are those of the whole layer.
#[derive(Clone, Debug)]
pub struct ColumnLinear {
    pub(crate) group: TensorGroup,
    pub(crate) layer: Linear,
}

impl ColumnLinear {
    /// One of which this rank has its [`share`](TensorGroup::share) of the outputs.
    pub fn new(group: &TensorGroup, inputs: usize, outputs: usize, bias: bool, vb: VarBuilder) -> Result<Self> {
        Self::with_ranges(group, (inputs, outputs), bias, vb, group.shares(outputs))
    }

    pub(crate) fn with_ranges(
        group: &TensorGroup,
        (inputs, outputs): (usize, usize),
        bias: bool,
        vb: VarBuilder,
        ranges: Vec<Range<usize>>,
    ) -> Result<Self> {
        let vb = group.cut(vb, |name, shape| match name {
            "lora_A.weight" => Some(group.everywhere(shape)),
            _ => Some(Split::new(0, ranges.clone())),
        });
        Ok(Self { group: group.clone(), layer: linear_b(inputs, outputs, bias, vb)? })
    }

    /// Runs several layers on one input, such as those of queries, keys and values, with one allreduce for all.
    #[track_caller]
    pub fn forward_together<const N: usize>(layers: [&Self; N], whole: &Tensor) -> Result<[Tensor; N]> {
        let input = match layers.first() {
            Some(first) => first.group.copy(whole)?,
            None => whole.clone(),
        };
        let outputs = layers.iter().map(|it| it.layer.forward(&input)).collect::<Result<Vec<_>>>()?;
        Ok(outputs.try_into().expect("there is one for each layer"))
    }
}

impl Module for ColumnLinear {
    #[track_caller]
    fn forward(&self, whole: &Tensor) -> Result<Tensor> {
        self.layer.forward(&self.group.copy(whole)?)
    }
}

/// A linear layer from a split tensor to a whole one: each rank has some of its inputs.
///
/// It has the tensors of `dist::nn::Linear`, a LoRA adapter too. All sizes are those of the whole layer.
#[derive(Clone, Debug)]
pub struct RowLinear {
    layer: Linear,
    sum: Sum,
}

/// What makes the whole result of the ranks' terms.
#[derive(Clone, Debug)]
struct Sum {
    group: TensorGroup,
    bias: Option<Tensor>,
}

impl Sum {
    #[track_caller]
    fn of(&self, term: &Tensor) -> Result<Tensor> {
        let sum = self.group.allreduce(term)?;
        let add = |bias: &Tensor| {
            sum.broadcast_add(&if dist_nn::autograd::is_recording() { bias.clone() } else { bias.detach() })
        };
        self.bias.as_ref().map_or(Ok(sum.clone()), add)
    }
}

impl RowLinear {
    /// One of which this rank has its [`share`](TensorGroup::share) of the inputs.
    pub fn new(group: &TensorGroup, inputs: usize, outputs: usize, bias: bool, vb: VarBuilder) -> Result<Self> {
        Self::with_ranges(group, (inputs, outputs), bias, vb, group.shares(inputs))
    }

    pub(crate) fn with_ranges(
        group: &TensorGroup,
        (inputs, outputs): (usize, usize),
        bias: bool,
        vb: VarBuilder,
        ranges: Vec<Range<usize>>,
    ) -> Result<Self> {
        let vb = group.cut(vb, |name, shape| match name {
            "bias" => None,
            "lora_B.weight" => Some(group.everywhere(shape)),
            _ => Some(Split::new(1, ranges.clone())),
        });
        let layer = linear_b(inputs, outputs, bias, vb)?;
        let (layer, bias) = if group.size() == 1 { (layer, None) } else { layer.without_bias() };
        Ok(Self { layer, sum: Sum { group: group.clone(), bias } })
    }
}

impl Module for RowLinear {
    #[track_caller]
    fn forward(&self, part: &Tensor) -> Result<Tensor> {
        self.sum.of(&self.layer.forward(part)?)
    }
}

/// `dist::nn::SwiGlu` of split layers, from a whole tensor to a whole one.
#[derive(Clone, Debug)]
pub struct SwiGlu {
    block: dist_nn::SwiGlu,
    sum: Sum,
}

impl SwiGlu {
    /// The block of these three layers.
    pub fn new(gate: ColumnLinear, up: ColumnLinear, down: RowLinear) -> Self {
        Self { block: dist_nn::SwiGlu::new(gate.layer, up.layer, down.layer), sum: down.sum }
    }
}

impl Module for SwiGlu {
    #[track_caller]
    fn forward(&self, whole: &Tensor) -> Result<Tensor> {
        self.sum.of(&self.block.forward(&self.sum.group.copy(whole)?)?)
    }
}
