//! AdamW, with the arithmetic of `torch.optim.AdamW`.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW};

use super::{Resumable, Rule, Slots};
use crate::host::arithmetic::Float;

/// A replacement for candle's `AdamW` that can be saved and resumed. It works without `Ddp` too.
///
/// It updates in place, in one pass, and keeps `f32` master weights and moments for half-precision variables.
#[derive(Debug)]
pub struct AdamW {
    params: ParamsAdamW,
    slots: Slots,
}

impl AdamW {
    /// Turns weight decay off for some of its variables, typically biases and norms.
    pub fn without_decay(mut self, vars: &[Var]) -> Result<Self> {
        self.slots.exempt_from_decay(vars)?;
        Ok(self)
    }
}

impl Rule for ParamsAdamW {
    fn update<F: Float>(&self, step: u64, decays: bool, weights: &mut [F], gradient: &[F], mut moments: Vec<&mut [F]>) {
        let [means, squares] = &mut moments[..] else { unreachable!("AdamW has two moments") };
        let unbias = |beta: f64| (1.0 - beta.powf(step as f64)).recip();
        let keep = F::round_from(if decays { 1.0 - self.lr * self.weight_decay } else { 1.0 });
        let [beta1, beta2, eps] = [self.beta1, self.beta2, self.eps].map(F::round_from);
        let [new1, new2] = [1.0 - self.beta1, 1.0 - self.beta2].map(F::round_from);
        let [rate, root_scale] = [self.lr * unbias(self.beta1), unbias(self.beta2).sqrt()].map(F::round_from);
        for (((weight, &g), mean), square) in weights.iter_mut().zip(gradient).zip(&mut **means).zip(&mut **squares) {
            *mean = beta1 * *mean + new1 * g;
            *square = beta2 * *square + new2 * g * g;
            *weight = keep * *weight - rate * *mean / (square.sqrt() * root_scale + eps);
        }
    }
}

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    fn new(vars: Vec<Var>, params: ParamsAdamW) -> Result<Self> {
        Ok(Self { params, slots: Slots::new(vars, &["exp_avg", "exp_avg_sq"])? })
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        Ok(self.slots.step(&self.params, gradients)?)
    }

    fn learning_rate(&self) -> f64 {
        self.params.lr
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.params.lr = lr;
    }
}

impl Resumable for AdamW {
    fn tensors(&self, var: &Var) -> Vec<(&'static str, Tensor)> {
        self.slots.tensors(var)
    }

    fn steps(&self, var: &Var) -> u64 {
        self.slots.steps(var)
    }

    fn set_steps(&mut self, var: &Var, steps: u64) {
        self.slots.set_steps(var, steps);
    }
}
