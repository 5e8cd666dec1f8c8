//! The optimizers' arithmetic in candle's operations, for variables that are not on the CPU.

use candle_core::{DType, Result, Tensor};
use candle_nn::ParamsAdamW;

use super::{ParamsSgd, Slot};
use crate::candle::device::assign;

pub(super) trait TensorRule {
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

impl TensorRule for ParamsAdamW {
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

impl Slot {
    pub(super) fn step_with_tensors(&mut self, rule: &impl TensorRule, gradient: &Tensor) -> Result<()> {
        self.steps += 1;
        if self.var.elem_count() == 0 {
            return Ok(());
        }
        let (weights, master) = (self.var.as_detached_tensor(), self.master.as_ref().map(|m| m.parts().0.detach()));
        let exact = match &master {
            // A weight that is not its master's rounding has been set by something else.
            Some(master) => {
                master.to_dtype(weights.dtype())?.eq(&weights)?.where_cond(master, &weights.to_dtype(DType::F32)?)?
            }
            None => weights.clone(),
        };
        let moments: Vec<_> = self.moments.iter().map(|(_, moment)| moment.parts().0.detach()).collect();
        let updated =
            rule.updated(self.steps, self.decays, &exact, &gradient.detach().to_dtype(exact.dtype())?, &moments)?;
        master.iter().chain([&weights]).try_for_each(|target| assign(target, &updated))
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Var};

    use super::super::{Rule, Slots};
    use super::*;

    /// Steps two equal variables, one by each path.
    fn compare(rule: &impl Rule) {
        let numbers = |seed: f64| Tensor::arange(0f32, 6.0, &Device::Cpu)?.affine(1.7, seed)?.sin()?.reshape((2, 3));
        for (dtype, decays) in [(DType::F32, true), (DType::F64, false), (DType::BF16, true)] {
            let states = [false, true].map(|with_tensors| {
                let var = Var::from_tensor(&numbers(0.5).unwrap().to_dtype(dtype).unwrap()).unwrap();
                let mut slots = Slots::new(vec![var.clone()], rule.moments()).unwrap();
                let slot = slots.0.get_mut(&var.id()).unwrap();
                slot.decays = decays;
                for step in 1..6 {
                    let gradient = numbers(step.into()).unwrap().to_dtype(dtype).unwrap();
                    match with_tensors {
                        true => slot.step_with_tensors(rule, &gradient).unwrap(),
                        false => slot.step(rule, &gradient).unwrap(),
                    }
                }
                let all = slots.tensors(&var).into_iter().map(|(_, tensor)| tensor).chain([var.as_detached_tensor()]);
                Tensor::stack(&all.map(|tensor| tensor.to_dtype(DType::F64).unwrap()).collect::<Vec<_>>(), 0).unwrap()
            });
            let worst =
                (&states[0] - &states[1]).unwrap().abs().unwrap().max_all().unwrap().to_scalar::<f64>().unwrap();
            assert!(worst < 1e-6, "{dtype:?}: {worst}");
        }
    }

    #[test]
    fn adam_w_steps_as_on_the_host() {
        compare(&ParamsAdamW { lr: 0.1, weight_decay: 0.2, ..Default::default() });
    }

    #[test]
    fn sgd_steps_as_on_the_host() {
        let plain = ParamsSgd { lr: 0.1, weight_decay: 0.2, ..Default::default() };
        compare(&plain);
        compare(&ParamsSgd { momentum: 0.9, ..plain });
        compare(&ParamsSgd { momentum: 0.9, nesterov: true, ..plain });
    }
}
