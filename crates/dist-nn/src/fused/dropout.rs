//! Dropout whose mask is a function of a key, and so is never stored.

use candle_core::{ModuleT, Result, Tensor, bail};

use crate::autograd::{Gradient, Output, unary_function};
use crate::kernel::{in_rows, vectorized};
use crate::random::{Generator, mix};
use crate::storage::{Locked, have_kernels, plain, tensor_like};

/// Sets each element to zero with the probability `drop_p`, and scales the others up to make up for that.
///
/// The mask follows from [`set_seed`](crate::set_seed), and is the same on every device. A unit that runs again gets
/// the same one.
pub fn dropout(xs: &Tensor, drop_p: f32) -> Result<Tensor> {
    if !(0.0..1.0).contains(&drop_p) {
        bail!("the probability of dropout must be from 0 to below 1, not {drop_p}")
    }
    if drop_p == 0.0 {
        return Ok(xs.clone());
    }
    let (key, threshold) = (Generator::next_key(), (f64::from(drop_p) * 2f64.powi(64)) as u64);
    let masked = move |mut values: Vec<f32>| {
        in_rows(&mut values, 1, |first, out| {
            vectorized(
                #[inline(always)]
                || {
                    for (index, out) in (first as u64..).zip(out) {
                        *out = if mix(key.wrapping_add(index)) < threshold { 0.0 } else { *out / (1.0 - drop_p) };
                    }
                },
            )
        });
        values
    };
    if !have_kernels([xs]) {
        return xs
            * Tensor::from_vec(masked(vec![1.0; xs.elem_count()]), xs.shape(), xs.device())?.to_dtype(xs.dtype())?;
    }
    let apply = move |xs: &Tensor| tensor_like(masked(Locked::new(&plain(xs)?)?.floats().into_owned()), xs);
    unary_function(&[xs], Output::Owned(apply(xs)?), move |Gradient { gradient, .. }| Ok(vec![Some(apply(&gradient)?)]))
}

/// [`dropout`] as a layer.
#[derive(Clone, Debug)]
pub struct Dropout(f32);

impl Dropout {
    /// One that drops elements with the probability `drop_p`.
    pub fn new(drop_p: f32) -> Self {
        Self(drop_p)
    }

    /// Drops nothing unless `train` is set.
    pub fn forward(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        if train { dropout(xs, self.0) } else { Ok(xs.clone()) }
    }
}

impl ModuleT for Dropout {
    fn forward_t(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        self.forward(xs, train)
    }
}
