//! SGD with momentum, with the arithmetic of `torch.optim.SGD`.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use candle_nn::Optimizer;

use super::{Resumable, Rule, Slots};
use crate::host::arithmetic::Float;

/// The settings of [`Sgd`]. By default it is plain SGD at a learning rate of 0.001.
#[derive(Clone, Copy, Debug)]
pub struct ParamsSgd {
    /// The learning rate.
    pub lr: f64,
    /// How much of the last step's velocity stays.
    pub momentum: f64,
    /// Whether to use Nesterov's form of momentum.
    pub nesterov: bool,
    /// How much of each weight is added to its gradient.
    pub weight_decay: f64,
}

impl Default for ParamsSgd {
    fn default() -> Self {
        Self { lr: 0.001, momentum: 0.0, nesterov: false, weight_decay: 0.0 }
    }
}

/// SGD with momentum and weight decay, which can be saved and resumed. It works without `Ddp` too.
///
/// It keeps `f32` master weights and velocities for half-precision variables.
#[derive(Debug)]
pub struct Sgd {
    params: ParamsSgd,
    slots: Slots,
}

impl Sgd {
    /// Turns weight decay off for some of its variables, typically biases and norms.
    pub fn without_decay(mut self, vars: &[Var]) -> Result<Self> {
        self.slots.exempt_from_decay(vars)?;
        Ok(self)
    }
}

impl Rule for ParamsSgd {
    fn update<F: Float>(&self, _: u64, decays: bool, weights: &mut [F], gradient: &[F], mut moments: Vec<&mut [F]>) {
        let [lr, momentum] = [self.lr, self.momentum].map(F::round_from);
        let decay = F::round_from(if decays { self.weight_decay } else { 0.0 });
        let pairs = weights.iter_mut().zip(gradient);
        let Some(velocities) = moments.pop() else {
            return pairs.for_each(|(weight, &g)| *weight = *weight - lr * (g + decay * *weight));
        };
        for ((weight, &g), velocity) in pairs.zip(velocities) {
            let g = g + decay * *weight;
            *velocity = momentum * *velocity + g;
            *weight = *weight - lr * if self.nesterov { g + momentum * *velocity } else { *velocity };
        }
    }
}

impl Optimizer for Sgd {
    type Config = ParamsSgd;

    fn new(vars: Vec<Var>, params: ParamsSgd) -> Result<Self> {
        Ok(Self { params, slots: Slots::new(vars, if params.momentum == 0.0 { &[] } else { &["momentum"] })? })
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

impl Resumable for Sgd {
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
