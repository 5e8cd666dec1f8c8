//! SGD with momentum, with the arithmetic of `torch.optim.SGD`.

use super::rule::Rule;
use crate::buffer::arithmetic::Float;

/// The settings of [`Sgd`](crate::candle::Sgd). By default it is plain SGD at a learning rate of 0.001.
#[cfg(feature = "candle")]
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

#[cfg(feature = "candle")]
impl Default for ParamsSgd {
    fn default() -> Self {
        Self { lr: 0.001, momentum: 0.0, nesterov: false, weight_decay: 0.0 }
    }
}

#[cfg(feature = "candle")]
impl ParamsSgd {
    fn rule(&self) -> SgdRule {
        let Self { lr, momentum, nesterov, weight_decay } = *self;
        SgdRule { lr, momentum, dampening: 0.0, nesterov, weight_decay }
    }
}

#[cfg(feature = "candle")]
impl Rule for ParamsSgd {
    fn moments(&self) -> &'static [&'static str] {
        self.rule().moments()
    }

    fn settings(&self) -> Vec<(&'static str, f64)> {
        self.rule().settings()
    }

    fn times(&self, factor: f64) -> Self {
        Self { lr: self.lr * factor, ..*self }
    }

    fn update<F: Float>(&self, step: u64, decays: bool, weights: &mut [F], gradient: &[F], moments: Vec<&mut [F]>) {
        self.rule().update(step, decays, weights, gradient, moments);
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SgdRule {
    pub(crate) lr: f64,
    pub(crate) momentum: f64,
    /// How much of each gradient but the first is kept out of the velocity.
    pub(crate) dampening: f64,
    pub(crate) nesterov: bool,
    pub(crate) weight_decay: f64,
}

impl Rule for SgdRule {
    fn moments(&self) -> &'static [&'static str] {
        if self.momentum == 0.0 && self.dampening == 0.0 { &[] } else { &["momentum"] }
    }

    fn settings(&self) -> Vec<(&'static str, f64)> {
        let nesterov = u8::from(self.nesterov).into();
        let all = [("momentum", self.momentum), ("nesterov", nesterov), ("weight_decay", self.weight_decay)];
        all.into_iter().chain((self.dampening != 0.0).then_some(("dampening", self.dampening))).collect()
    }

    fn times(&self, factor: f64) -> Self {
        Self { lr: self.lr * factor, ..*self }
    }

    fn update<F: Float>(&self, step: u64, decays: bool, weights: &mut [F], gradient: &[F], mut moments: Vec<&mut [F]>) {
        let [lr, momentum] = [self.lr, self.momentum].map(F::round_from);
        let decay = F::round_from(if decays { self.weight_decay } else { 0.0 });
        let new = F::round_from(if step == 1 { 1.0 } else { 1.0 - self.dampening });
        let pairs = weights.iter_mut().zip(gradient);
        let Some(velocities) = moments.pop() else {
            return pairs.for_each(|(weight, &g)| *weight = *weight - lr * (g + decay * *weight));
        };
        for ((weight, &g), velocity) in pairs.zip(velocities) {
            let g = g + decay * *weight;
            *velocity = momentum * *velocity + new * g;
            *weight = *weight - lr * if self.nesterov { g + momentum * *velocity } else { *velocity };
        }
    }
}
