//! The optimizers' arithmetic in candle's operations, for variables that are not on the CPU.

use candle_core::{Result, Tensor};

use crate::candle::device::assign;
use crate::optim::{AdamWRule, ParamsSgd, Rule};

pub(super) trait TensorRule: Rule {
    /// As `Rule::update`, but gives the new weights. It changes the moments in place.
    fn updated(
        &self,
        step: u64,
        decays: bool,
        weights: &Tensor,
        gradient: &Tensor,
        moments: &[Tensor],
    ) -> Result<Tensor>;
}

impl TensorRule for AdamWRule {
    fn updated(&self, step: u64, decays: bool, weights: &Tensor, g: &Tensor, moments: &[Tensor]) -> Result<Tensor> {
        let [mean, square] = moments else { unreachable!("AdamW has two moments") };
        let unbias = |beta: f64| (1.0 - beta.powf(step as f64)).recip();
        let keep = if decays { 1.0 - self.lr * self.weight_decay } else { 1.0 };
        assign(mean, &((mean * self.beta1)? + (g * (1.0 - self.beta1))?)?)?;
        assign(square, &((square * self.beta2)? + ((g * (1.0 - self.beta2))? * g)?)?)?;
        let spread = square.sqrt()?.affine(unbias(self.beta2).sqrt(), self.eps)?;
        (weights * keep)? - ((mean * (self.lr * unbias(self.beta1)))? / spread)?
    }
}

impl TensorRule for ParamsSgd {
    fn updated(&self, _: u64, decays: bool, weights: &Tensor, g: &Tensor, moments: &[Tensor]) -> Result<Tensor> {
        let mut g = if decays && self.weight_decay != 0.0 { (g + (weights * self.weight_decay)?)? } else { g.clone() };
        if let [velocity] = moments {
            assign(velocity, &((velocity * self.momentum)? + &g)?)?;
            g = if self.nesterov { (g + (velocity * self.momentum)?)? } else { velocity.clone() };
        }
        weights - (g * self.lr)?
    }
}
