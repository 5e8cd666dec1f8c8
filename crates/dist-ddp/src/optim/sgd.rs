//! SGD with momentum, with the arithmetic of `torch.optim.SGD`.

use super::rule::Rule;
use crate::buffer::arithmetic::Float;

/// The settings of [`Sgd`](crate::candle::Sgd). By default it is plain SGD at a learning rate of 0.001.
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

impl Rule for ParamsSgd {
    fn moments(&self) -> &'static [&'static str] {
        if self.momentum == 0.0 { &[] } else { &["momentum"] }
    }

    fn settings(&self) -> Vec<(&'static str, f64)> {
        vec![
            ("momentum", self.momentum),
            ("nesterov", u8::from(self.nesterov).into()),
            ("weight_decay", self.weight_decay),
        ]
    }

    fn times(&self, factor: f64) -> Self {
        Self { lr: self.lr * factor, ..*self }
    }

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
