//! Softmax.

use candle_core::{D, Result, Tensor};

use crate::autograd::{Gradient, Output, unary_function};
use crate::kernel::{in_rows, vector, vectorized};
use crate::storage::{Locked, have_kernels, plain, tensor_like};

/// The softmax along the last dimension.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    if !have_kernels([xs]) || xs.elem_count() == 0 {
        return candle_nn::ops::softmax(xs, D::Minus1);
    }
    let (width, mut out) = (xs.dim(D::Minus1)?, Locked::new(&plain(xs)?)?.floats().into_owned());
    in_rows(&mut out, width, |_, out| {
        vectorized(
            #[inline(always)]
            || {
                for row in out.chunks_exact_mut(width) {
                    vector::softmax(row, 1.0);
                }
            },
        )
    });
    unary_function(&[xs], Output::Owned(tensor_like(out, xs)?), move |Gradient { output, gradient }| {
        let (weights, mut of_x) = (Locked::new(&output)?, Locked::new(&plain(&gradient)?)?.floats().into_owned());
        let weights = weights.floats();
        in_rows(&mut of_x, width, |first, out| {
            vectorized(
                #[inline(always)]
                || {
                    for (out, weights) in out.chunks_exact_mut(width).zip(weights[first * width..].chunks_exact(width))
                    {
                        vector::softmax_backward(out, weights, 1.0);
                    }
                },
            )
        });
        Ok(vec![Some(tensor_like(of_x, &output)?)])
    })
}
