//! A table with a row for each token.

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::VarBuilder;

use crate::autograd::{Gradient, Output, needs_gradient, unary_function};
use crate::kernel::vector;
use crate::storage::{Locked, have_kernels, plain};
use crate::weight::Weight;

/// `candle_nn::Embedding`, whose backward pass makes one table where candle's makes three, and adds up in `f32`.
#[derive(Clone, Debug)]
pub struct Embedding(candle_nn::Embedding);

/// An embedding with the tensor `weight`.
pub fn embedding(in_size: usize, out_size: usize, vb: VarBuilder) -> Result<Embedding> {
    candle_nn::embedding(in_size, out_size, vb).map(Embedding)
}

impl Embedding {
    /// One whose table has `hidden_size` columns.
    pub fn new(embeddings: Tensor, hidden_size: usize) -> Self {
        Self(candle_nn::Embedding::new(embeddings, hidden_size))
    }

    /// Its table.
    pub fn embeddings(&self) -> &Tensor {
        self.0.embeddings()
    }

    /// The length of a row.
    pub fn hidden_size(&self) -> usize {
        self.0.hidden_size()
    }
}

impl Module for Embedding {
    fn forward(&self, indexes: &Tensor) -> Result<Tensor> {
        let (table, width) = (self.embeddings(), self.hidden_size());
        if !have_kernels([table]) || !needs_gradient(table) || width == 0 {
            let table = if needs_gradient(table) { table.clone() } else { table.detach() };
            return candle_nn::Embedding::new(table, width).forward(indexes);
        }
        let rows = candle_nn::Embedding::new(table.detach(), width).forward(&indexes.detach())?;
        let (weight, tokens) = (Weight::new(table), indexes.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<i64>()?);
        unary_function(&[&Weight::operand(table)], Output::Owned(rows), move |Gradient { gradient, .. }| {
            let (gradient, mut sums) = (plain(&gradient)?, vec![0.0; weight.dims().iter().product()]);
            for (&token, row) in tokens.iter().zip(Locked::new(&gradient)?.floats().chunks_exact(width)) {
                // candle gives zeros for the largest index of a type.
                if let Some(sum) = sums.chunks_exact_mut(width).nth(token as usize) {
                    vector::add(sum, row);
                }
            }
            Ok(vec![weight.gradient(sums)?])
        })
    }
}
