//! AdamW, with the arithmetic of `torch.optim.AdamW`.

use candle_nn::ParamsAdamW;

use super::Rule;
use crate::host::arithmetic::Float;

impl Rule for ParamsAdamW {
    fn moments(&self) -> &'static [&'static str] {
        &["exp_avg", "exp_avg_sq"]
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
