//! A linear layer, with or without a LoRA adapter.

mod kernel;

use candle_core::{D, Module, Result, Tensor, bail};
use candle_nn::VarBuilder;
pub(crate) use kernel::{Gradients, Weights};

use crate::autograd::{Gradient, Output, needs_gradient, unary_function};
use crate::kernel::Matrix;
use crate::lora::Adapter;
use crate::storage::{Locked, have_kernels, plain, tensor, tensor_like};
use crate::weight::Weight;

/// `candle_nn::Linear`, faster, also in `bf16`, and with no gradients for tensors that are in no graph.
///
/// So a frozen layer's backward pass takes half the time. One that is made from a [`Lora`](crate::Lora)'s `VarBuilder`
/// has an adapter.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
    adapter: Option<Adapter>,
}

/// A linear layer with the tensors `weight` and `bias`.
pub fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, true, vb)
}

/// A linear layer with only the tensor `weight`.
pub fn linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, false, vb)
}

/// A linear layer with or without a `bias`.
pub fn linear_b(in_dim: usize, out_dim: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    let base = candle_nn::linear_b(in_dim, out_dim, bias, vb.clone())?;
    Ok(Linear {
        adapter: Adapter::find(in_dim, out_dim, &vb)?,
        ..Linear::new(base.weight().clone(), base.bias().cloned())
    })
}

impl Linear {
    /// A layer whose `weight` has a row for each output.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { weight, bias, adapter: None }
    }

    /// Its matrix, without the adapter.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// What it adds.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// The layer without its bias, and that.
    #[doc(hidden)]
    pub fn without_bias(mut self) -> (Self, Option<Tensor>) {
        let bias = self.bias.take();
        (self, bias)
    }

    /// All that may be trained, in the order of [`Gradients`].
    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.weight].into_iter().chain(&self.bias).chain(self.adapter.iter().flat_map(|it| [&it.a, &it.b]))
    }

    /// The inputs of an operation that takes `xs` through `layers`.
    pub(crate) fn operands(xs: &Tensor, layers: &[&Self]) -> Vec<Tensor> {
        [xs.clone()].into_iter().chain(layers.iter().flat_map(|layer| layer.tensors()).map(Weight::operand)).collect()
    }

    /// The shape of its result, if `xs` fits.
    pub(crate) fn result_shape(&self, xs: &[usize]) -> Result<Vec<usize>> {
        let (outputs, inputs) = self.weight.dims2()?;
        match xs.split_last() {
            Some((&last, others)) if last == inputs && self.bias.iter().all(|bias| bias.dims() == [outputs]) => {
                Ok([others, &[outputs]].concat())
            }
            _ => bail!("a linear layer with weights of shape {:?} does not fit {xs:?} or its bias", self.weight.dims()),
        }
    }

    #[doc(hidden)]
    pub fn has_kernel(&self, xs: &Tensor) -> bool {
        have_kernels(self.tensors().chain([xs])) && self.weight.rank() == 2 && self.bias.iter().all(|it| it.rank() == 1)
    }

    fn with_tensors(&self, xs: &Tensor) -> Result<Tensor> {
        let base = candle_nn::Linear::new(self.weight.clone(), self.bias.clone()).forward(xs)?;
        let Some(Adapter { a, b, scale }) = &self.adapter else { return Ok(base) };
        let through =
            |x: Tensor, matrix: &Tensor| candle_nn::Linear::new(matrix.to_dtype(x.dtype())?, None).forward(&x);
        let wide = if xs.dtype().size_in_bytes() < 4 { a.dtype() } else { xs.dtype() };
        let low = through(xs.to_dtype(wide)?, a)?.broadcast_mul(&scale.detach().to_dtype(wide)?)?;
        base + through(low, b)?.to_dtype(xs.dtype())?
    }
}

impl Module for Linear {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        if !self.has_kernel(xs) {
            return self.with_tensors(xs);
        }
        let (shape, x, weights) = (self.result_shape(xs.dims())?, plain(xs)?, Weights::new(self)?);
        let (out, low) = weights.forward(Locked::new(&x)?.matrix())?;
        let (inputs, has_input) = (Self::operands(xs, &[self]), needs_gradient(xs));
        unary_function(&inputs, Output::Owned(tensor(out, shape, xs.dtype())?), move |Gradient { gradient, .. }| {
            let (gradient, mut of_weights) = (plain(&gradient)?, Gradients::default());
            let (locked, outputs) = (Locked::new(&gradient)?, gradient.dim(D::Minus1)?);
            let (gradient, input) = (locked.floats(), Locked::new(&x)?);
            let mut of_x = has_input.then(Vec::new);
            let of_y = (&gradient[..], Matrix::new(&gradient, input.matrix().size.0, outputs));
            weights.backward(input.matrix(), &low, of_y, of_x.as_mut(), &mut of_weights)?;
            let of_x = of_x.map(|values| tensor_like(values, &x)).transpose()?;
            Ok([of_x].into_iter().chain(weights.deliver(of_weights)?).collect())
        })
    }
}
