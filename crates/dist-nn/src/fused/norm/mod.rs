//! RMS norm and layer norm.

pub(crate) mod layers;

use candle_core::{D, DType, Result, Tensor, bail};

use crate::autograd::{Gradient, Output, needs_gradient, unary_function};
use crate::kernel::{in_rows, vector, vectorized};
use crate::storage::{Locked, have_kernels, plain, tensor_like};

/// Divides `xs` by the root of its mean square along the last dimension, and multiplies it by `alpha`.
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    Norm { removes_mean: false, eps }.apply(xs, alpha, None)
}

/// Gives `xs` a mean of 0 and a variance of 1 along the last dimension, multiplies it by `alpha` and adds `beta`.
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    Norm { removes_mean: true, eps }.apply(xs, alpha, Some(beta))
}

#[derive(Clone, Copy)]
struct Norm {
    removes_mean: bool,
    eps: f32,
}

impl Norm {
    fn apply(self, xs: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let (width, inputs) = (xs.dim(D::Minus1)?, [xs, weight].into_iter().chain(bias).collect::<Vec<_>>());
        if let Some(wrong) = inputs[1..].iter().find(|it| it.dims() != [width]) {
            bail!("a norm over the last dimension of {:?} cannot have weights of shape {:?}", xs.dims(), wrong.dims())
        }
        if !have_kernels(inputs.iter().copied()) || xs.elem_count() == 0 {
            return self.with_tensors(xs, weight, bias);
        }
        let (x, weight, bias) = (plain(xs)?, plain(weight)?, bias.map(plain).transpose()?);
        let mut out = vec![0.0; x.elem_count()];
        {
            let (x, weight, bias) =
                (Locked::new(&x)?, Locked::new(&weight)?, bias.as_ref().map(Locked::new).transpose()?);
            let (x, weight, bias) = (x.floats(), weight.floats(), bias.as_ref().map(Locked::floats));
            in_rows(&mut out, width, |first, out| {
                vectorized(
                    #[inline(always)]
                    || {
                        for (out, x) in out.chunks_exact_mut(width).zip(x[first * width..].chunks_exact(width)) {
                            let (mean, scale) = self.statistics(x);
                            out.iter_mut()
                                .zip(x)
                                .zip(&*weight)
                                .for_each(|((out, x), weight)| *out = (x - mean) * scale * weight);
                            if let Some(bias) = &bias {
                                vector::add(out, bias);
                            }
                        }
                    },
                )
            });
        }
        let trains = inputs[1..].iter().any(|it| needs_gradient(it));
        unary_function(&inputs, Output::Owned(tensor_like(out, &x)?), move |Gradient { gradient, .. }| {
            let (of_x, of_weight, of_bias) = self.backward(&x, &weight, &plain(&gradient)?, trains)?;
            let own =
                |values, like: Option<&Tensor>| like.filter(|_| trains).map(|it| tensor_like(values, it)).transpose();
            Ok(vec![Some(tensor_like(of_x, &x)?), own(of_weight, Some(&weight))?, own(of_bias, bias.as_ref())?])
        })
    }

    /// What a row is shifted by, and then multiplied by.
    #[inline(always)]
    fn statistics(self, x: &[f32]) -> (f32, f32) {
        let mean = if self.removes_mean { vector::sum(x) / x.len() as f32 } else { 0.0 };
        let variance = vector::sum_of(x, x, |x, _| (x - mean) * (x - mean)) / x.len() as f32;
        (mean, (variance + self.eps).sqrt().recip())
    }

    fn backward(
        self,
        x: &Tensor,
        weight: &Tensor,
        gradient: &Tensor,
        trains: bool,
    ) -> Result<(Vec<f32>, Vec<f32>, Vec<f32>)> {
        let (x, weight, gradient) = (Locked::new(x)?, Locked::new(weight)?, Locked::new(gradient)?);
        let (x, weight, gradient) = (x.floats(), weight.floats(), gradient.floats());
        let (width, mut of_x) = (weight.len(), vec![0.0; x.len()]);
        let parts = in_rows(&mut of_x, width, |first, out| {
            vectorized(
                #[inline(always)]
                || {
                    let (mut of_weight, mut of_bias) = (vec![0.0; width], vec![0.0; width]);
                    let rows =
                        x[first * width..].chunks_exact(width).zip(gradient[first * width..].chunks_exact(width));
                    for (out, (x, gradient)) in out.chunks_exact_mut(width).zip(rows) {
                        let (mean, scale) = self.statistics(x);
                        out.iter_mut()
                            .zip(gradient)
                            .zip(&*weight)
                            .for_each(|((out, gradient), weight)| *out = gradient * weight);
                        let along = vector::sum_of(out, x, |out, x| out * (x - mean)) * scale * scale / width as f32;
                        let shift = if self.removes_mean { vector::sum(out) / width as f32 } else { 0.0 };
                        out.iter_mut().zip(x).for_each(|(out, x)| *out = scale * (*out - shift - (x - mean) * along));
                        if trains {
                            of_weight
                                .iter_mut()
                                .zip(gradient)
                                .zip(x)
                                .for_each(|((sum, g), x)| *sum += g * (x - mean) * scale);
                            vector::add(&mut of_bias, gradient);
                        }
                    }
                    (of_weight, of_bias)
                },
            )
        });
        let (mut of_weight, mut of_bias) = (vec![0.0; width], vec![0.0; width]);
        for part in parts {
            vector::add(&mut of_weight, &part.0);
            vector::add(&mut of_bias, &part.1);
        }
        Ok((of_x, of_weight, of_bias))
    }

    fn with_tensors(self, xs: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let wide = if xs.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let x = xs.to_dtype(wide)?;
        let x = if self.removes_mean { x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)? } else { x };
        let spread = (x.sqr()?.mean_keepdim(D::Minus1)? + f64::from(self.eps))?.sqrt()?;
        let scaled = x.broadcast_div(&spread)?.broadcast_mul(&weight.to_dtype(wide)?)?;
        bias.map_or(Ok(scaled.clone()), |bias| scaled.broadcast_add(&bias.to_dtype(wide)?))?.to_dtype(xs.dtype())
    }
}
