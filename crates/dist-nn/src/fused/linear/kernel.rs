//! A linear layer's two passes on slices, which the operations that contain one share.

use candle_core::{Result, Tensor};

use super::Linear;
use crate::kernel::{Matrix, Product, in_rows, matmul, vector, vectorized};
use crate::lora::Adapter;
use crate::storage::Locked;
use crate::weight::Weight;

/// A layer's tensors, as its backward pass holds them.
pub(crate) struct Weights {
    weight: Weight,
    bias: Option<Weight>,
    /// With what their product is multiplied by.
    adapter: Option<([Weight; 2], f32)>,
}

/// Sums of gradients. One that is empty has had no term yet.
#[derive(Default)]
pub(crate) struct Gradients {
    weight: Vec<f32>,
    bias: Vec<f32>,
    adapter: [Vec<f32>; 2],
}

impl Gradients {
    pub(crate) fn scale(&mut self, factor: f32) {
        let all = [&mut self.weight, &mut self.bias].into_iter().chain(&mut self.adapter);
        all.flatten().for_each(|value| *value *= factor);
    }
}

fn add_to(sum: &mut Vec<f32>, product: Product) {
    if sum.is_empty() { *sum = product.to_vec() } else { matmul(sum, product.added(true)) }
}

impl Weights {
    pub(crate) fn new(layer: &Linear) -> Result<Self> {
        let scale = layer.adapter.as_ref().map(Adapter::factor).transpose()?;
        Ok(Self {
            weight: Weight::new(&layer.weight),
            bias: layer.bias.as_ref().map(Weight::new),
            adapter: layer.adapter.as_ref().map(|it| [&it.a, &it.b].map(Weight::new)).zip(scale),
        })
    }

    /// Whether the backward pass reads the layer's input.
    pub(crate) fn needs_input(&self) -> bool {
        self.weight.is_trained() || self.adapter.as_ref().is_some_and(|([a, _], _)| a.is_trained())
    }

    /// The result, and what has gone through the adapter's first matrix.
    pub(crate) fn forward(&self, x: Matrix) -> Result<(Vec<f32>, Vec<f32>)> {
        let (mut out, mut low) =
            (Product::of(x, Locked::new(&self.weight.values()?)?.matrix().t()).to_vec(), Vec::new());
        if let Some(([a, b], scale)) = &self.adapter {
            let (a, b) = (a.values()?, b.values()?);
            let (a, b) = (Locked::new(&a)?, Locked::new(&b)?);
            low = Product::of(x, a.matrix().t()).times(*scale).to_vec();
            matmul(&mut out, Product::of(Matrix::new(&low, x.size.0, a.matrix().size.0), b.matrix().t()).added(true));
        }
        if let Some(bias) = self.bias.as_ref().filter(|_| !out.is_empty()) {
            let bias = bias.values()?;
            let bias = Locked::new(&bias)?;
            let bias = bias.floats();
            in_rows(&mut out, bias.len(), |_, out| {
                vectorized(
                    #[inline(always)]
                    || {
                        out.chunks_exact_mut(bias.len()).for_each(|row| vector::add(row, &bias));
                    },
                )
            });
        }
        Ok((out, low))
    }

    /// Adds to the gradients of the input, if it needs one, and of what is trained.
    pub(crate) fn backward(
        &self,
        x: Matrix,
        low: &[f32],
        (values, of_y): (&[f32], Matrix),
        mut of_x: Option<&mut Vec<f32>>,
        sums: &mut Gradients,
    ) -> Result<()> {
        if let Some(of_x) = &mut of_x {
            add_to(of_x, Product::of(of_y, Locked::new(&self.weight.values()?)?.matrix()));
        }
        if self.weight.is_trained() {
            add_to(&mut sums.weight, Product::of(of_y.t(), x));
        }
        if self.bias.as_ref().is_some_and(Weight::is_trained) {
            sums.bias.resize(of_y.size.1, 0.0);
            vectorized(
                #[inline(always)]
                || values.chunks_exact(of_y.size.1.max(1)).for_each(|row| vector::add(&mut sums.bias, row)),
            );
        }
        if let Some(([a, b], scale)) = &self.adapter {
            let (rows, rank) = (of_y.size.0, a.dims()[0]);
            let of_low = Product::of(of_y, Locked::new(&b.values()?)?.matrix()).times(*scale).to_vec();
            let of_low = Matrix::new(&of_low, rows, rank);
            if let Some(of_x) = of_x {
                add_to(of_x, Product::of(of_low, Locked::new(&a.values()?)?.matrix()));
            }
            if a.is_trained() {
                add_to(&mut sums.adapter[0], Product::of(of_low.t(), x));
            }
            if b.is_trained() {
                add_to(&mut sums.adapter[1], Product::of(of_y.t(), Matrix::new(low, rows, rank)));
            }
        }
        Ok(())
    }

    /// Hands the gradients on, and gives one for each of [`Linear::operands`].
    pub(crate) fn deliver(&self, Gradients { weight, bias, adapter }: Gradients) -> Result<Vec<Option<Tensor>>> {
        let of_adapter = self.adapter.iter().flat_map(|(matrices, _)| matrices).zip(adapter);
        let all = [(&self.weight, weight)].into_iter().chain(self.bias.iter().zip([bias])).chain(of_adapter);
        all.map(|(weight, sum)| weight.gradient(sum)).collect()
    }
}
