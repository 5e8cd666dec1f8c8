//! SwiGLU: a gate through SiLU, times a value.

use candle_core::{D, Module, Result, Tensor, bail};

use super::linear::{Gradients, Linear, Weights};
use crate::autograd::{Gradient, Output, needs_gradient, unary_function};
use crate::kernel::vector::sigmoid;
use crate::kernel::{Matrix, in_rows, parallel, vectorized};
use crate::storage::{Locked, have_kernels, plain, tensor, tensor_like};

#[inline(always)]
fn forward(out: &mut [f32], gate: &[f32], up: &[f32]) {
    out.iter_mut().zip(gate).zip(up).for_each(|((out, gate), up)| *out = gate * sigmoid(*gate) * up);
}

/// `of_up` comes with the result's gradient.
#[inline(always)]
fn backward(of_gate: &mut [f32], of_up: &mut [f32], gate: &[f32], up: &[f32]) {
    for ((of_gate, of_up), (gate, up)) in of_gate.iter_mut().zip(of_up).zip(gate.iter().zip(up)) {
        let sigmoid = sigmoid(*gate);
        *of_gate = *of_up * up * sigmoid * (1.0 + gate * (1.0 - sigmoid));
        *of_up *= gate * sigmoid;
    }
}

/// The SiLU of the first half of the last dimension, times the second half.
pub fn swiglu(xs: &Tensor) -> Result<Tensor> {
    let (width, mut shape) = (xs.dim(D::Minus1)?, xs.dims().to_vec());
    if !have_kernels([xs]) || xs.elem_count() == 0 || !width.is_multiple_of(2) {
        return candle_nn::ops::swiglu(xs);
    }
    let (x, half, mut out) = (plain(xs)?, width / 2, vec![0.0; xs.elem_count() / 2]);
    {
        let locked = Locked::new(&x)?;
        let x = locked.floats();
        in_rows(&mut out, half, |first, out| {
            vectorized(
                #[inline(always)]
                || {
                    for (out, x) in out.chunks_exact_mut(half).zip(x[first * width..].chunks_exact(width)) {
                        forward(out, &x[..half], &x[half..]);
                    }
                },
            )
        });
    }
    shape[xs.rank() - 1] = half;
    unary_function(&[xs], Output::Owned(tensor(out, shape, xs.dtype())?), move |Gradient { gradient, .. }| {
        let (gradient, mut of_x) = (plain(&gradient)?, vec![0.0; x.elem_count()]);
        let (values, gradient) = (Locked::new(&x)?, Locked::new(&gradient)?);
        let (values, gradient) = (values.floats(), gradient.floats());
        in_rows(&mut of_x, width, |first, out| {
            vectorized(
                #[inline(always)]
                || {
                    for (row, out) in (first..).zip(out.chunks_exact_mut(width)) {
                        let ((of_gate, of_up), (gate, up)) =
                            (out.split_at_mut(half), values[row * width..][..width].split_at(half));
                        of_up.copy_from_slice(&gradient[row * half..][..half]);
                        backward(of_gate, of_up, gate, up);
                    }
                },
            )
        });
        Ok(vec![Some(tensor_like(of_x, &x)?)])
    })
}

/// The feed-forward block of Llama and its kin, `down(silu(gate(x)) * up(x))`, as one operation.
///
/// Of its five wide activations it keeps two for the backward pass.
#[derive(Clone, Debug)]
pub struct SwiGlu {
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl SwiGlu {
    /// The block of these three layers.
    pub fn new(gate: Linear, up: Linear, down: Linear) -> Self {
        Self { gate, up, down }
    }
}

fn hidden(gate: &[f32], up: &[f32]) -> Vec<f32> {
    let mut out = vec![0.0; gate.len()];
    in_rows(&mut out, 1, |first, out| {
        vectorized(
            #[inline(always)]
            || forward(out, &gate[first..], &up[first..]),
        )
    });
    out
}

impl Module for SwiGlu {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let layers = [&self.gate, &self.up, &self.down];
        if !layers.iter().all(|layer| layer.has_kernel(xs)) || xs.elem_count() == 0 {
            return (xs.apply(&self.gate)?.silu()? * xs.apply(&self.up)?)?.apply(&self.down);
        }
        let wide_shape = self.gate.result_shape(xs.dims())?;
        if self.up.result_shape(xs.dims())? != wide_shape {
            bail!(
                "the gate has weights of shape {:?}, and the value {:?}",
                self.gate.weight().dims(),
                self.up.weight().dims()
            )
        }
        let (shape, x) = (self.down.result_shape(&wide_shape)?, plain(xs)?);
        let [gate, up, down] = layers.map(Weights::new);
        let (weights, input) = ([gate?, up?, down?], Locked::new(&x)?);
        let (rows, wide) = (input.matrix().size.0, wide_shape[wide_shape.len() - 1]);
        let ((gate, gate_low), (up, up_low)) =
            (weights[0].forward(input.matrix())?, weights[1].forward(input.matrix())?);
        let (out, down_low) = weights[2].forward(Matrix::new(&hidden(&gate, &up), rows, wide))?;
        drop(input);

        let kept = [tensor(gate, &wide_shape[..], xs.dtype())?, tensor(up, wide_shape, xs.dtype())?];
        let (inputs, has_input) = (Linear::operands(xs, &layers), needs_gradient(xs));
        unary_function(&inputs, Output::Owned(tensor(out, shape, xs.dtype())?), move |Gradient { gradient, .. }| {
            let (gradient, mut sums) = (plain(&gradient)?, <[Gradients; 3]>::default());
            let (gate, up, locked, input) =
                (Locked::new(&kept[0])?, Locked::new(&kept[1])?, Locked::new(&gradient)?, Locked::new(&x)?);
            let (gate, up, of_y, mut of_up) = (gate.floats(), up.floats(), locked.floats(), Vec::new());
            let mut of_gate = if weights[2].needs_input() { hidden(&gate, &up) } else { vec![0.0; gate.len()] };
            let of_y = (&of_y[..], Matrix::new(&of_y, rows, locked.matrix().size.1));
            weights[2].backward(Matrix::new(&of_gate, rows, wide), &down_low, of_y, Some(&mut of_up), &mut sums[2])?;
            const RUN: usize = 1 << 15;
            parallel(of_gate.chunks_mut(RUN).zip(of_up.chunks_mut(RUN)).enumerate(), |(run, (of_gate, of_up))| {
                vectorized(
                    #[inline(always)]
                    || backward(of_gate, of_up, &gate[run * RUN..], &up[run * RUN..]),
                );
            });
            let mut of_x = has_input.then(Vec::new);
            for (at, (of_y, low)) in [(&of_gate, &gate_low), (&of_up, &up_low)].into_iter().enumerate() {
                weights[at].backward(
                    input.matrix(),
                    low,
                    (of_y, Matrix::new(of_y, rows, wide)),
                    of_x.as_mut(),
                    &mut sums[at],
                )?;
            }
            let mut all = vec![of_x.map(|values| tensor_like(values, &x)).transpose()?];
            weights.iter().zip(sums).try_for_each(|(layer, sums)| layer.deliver(sums).map(|it| all.extend(it)))?;
            Ok(all)
        })
    }
}
