//! AdamW, with the arithmetic of `torch.optim.AdamW`.

use super::rule::Rule;
use crate::buffer::arithmetic::Float;

#[derive(Clone, Copy, Debug)]
pub(crate) struct AdamWRule {
    pub(crate) lr: f64,
    pub(crate) beta1: f64,
    pub(crate) beta2: f64,
    pub(crate) eps: f64,
    pub(crate) weight_decay: f64,
}

impl Rule for AdamWRule {
    fn moments(&self) -> &'static [&'static str] {
        &["exp_avg", "exp_avg_sq"]
    }

    fn settings(&self) -> Vec<(&'static str, f64)> {
        vec![("beta1", self.beta1), ("beta2", self.beta2), ("eps", self.eps), ("weight_decay", self.weight_decay)]
    }

    fn times(&self, factor: f64) -> Self {
        Self { lr: self.lr * factor, ..*self }
    }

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
