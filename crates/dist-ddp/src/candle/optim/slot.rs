//! What our optimizers keep for each variable.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, TensorId, Var};

use super::registry::{Entry, State};
use super::tensors::TensorRule;
use crate::candle::device::{TensorBuffer, assign, buffer_of, dtype};
use crate::optim::Moments;
use crate::{Buffer, DdpError, Result};

#[derive(Debug)]
pub(super) struct Slots(HashMap<TensorId, Slot>);

#[derive(Debug)]
pub(super) struct Slot {
    var: Var,
    pub(super) decays: bool,
    /// What the learning rate is multiplied by.
    pub(super) rate: f64,
    pub(super) state: Arc<State>,
    _entry: Arc<Entry>,
}

impl Slots {
    pub(super) fn new(vars: Vec<Var>, rule: &impl TensorRule) -> Result<Self> {
        let slot = |var: Var| Ok((var.id(), Slot::new(var, rule)?));
        vars.into_iter().filter(|var| var.dtype().is_float()).map(slot).collect::<Result<_>>().map(Self)
    }

    pub(super) fn get(&self, var: &Var) -> Option<&Slot> {
        self.0.get(&var.id())
    }

    pub(super) fn replace(&mut self, successors: &HashMap<TensorId, Var>, rule: &impl TensorRule) -> Result<()> {
        for (old, new) in successors {
            if let Some((decays, rate)) = self.0.remove(old).map(|slot| (slot.decays, slot.rate)) {
                self.0.insert(new.id(), Slot { decays, rate, ..Slot::new(new.clone(), rule)? });
            }
        }
        Ok(())
    }

    pub(super) fn change(&mut self, vars: &[Var], change: impl Fn(&mut Slot)) -> Result<()> {
        vars.iter().try_for_each(|var| {
            let slot = self.0.get_mut(&var.id()).map(&change);
            slot.ok_or_else(|| DdpError::invalid("a variable of this group is not one of the optimizer's"))
        })
    }

    /// Changes nothing unless all gradients fit.
    pub(super) fn step(&mut self, rule: &impl TensorRule, gradients: &GradStore) -> Result<()> {
        let due: Vec<_> = self.0.values().filter_map(|slot| Some((slot, gradients.get(&slot.var)?))).collect();
        let fits = |(slot, gradient): &&(&Slot, &Tensor)| {
            gradient.shape() == slot.var.shape() || gradient.dims() == [slot.state.elements.len()]
        };
        if let Some((slot, gradient)) = due.iter().find(|it| !fits(it)) {
            let reason = format!("a gradient of shape {:?} for a variable of {:?}", gradient.dims(), slot.var.dims());
            return Err(DdpError::invalid(reason));
        }
        due.into_iter()
            .try_for_each(|(slot, gradient)| slot.step(&rule.times(slot.rate), gradient, !slot.var.device().is_cpu()))
    }
}

impl Slot {
    /// Where a `Ddp` has this rank update only a share of `var`, it keeps state for only that.
    fn new(var: Var, rule: &impl TensorRule) -> Result<Self> {
        let entry = Entry::of(&var);
        let share = entry.share();
        let shape = share.as_ref().map_or(var.shape().clone(), |share| share.len().into());
        let zeros = |of| buffer_of(Var::zeros(&shape, dtype(of)?, var.device())?.as_tensor());
        let moments = Moments::new(rule, buffer_of(&var)?.element_type(), zeros)?;
        let state = entry.keep(share.unwrap_or(0..var.elem_count()), moments);
        Ok(Self { var, decays: true, rate: 1.0, state, _entry: entry })
    }

    /// `gradient` is that of the variable, or of the elements that it has state for.
    fn step(&self, rule: &impl TensorRule, gradient: &Tensor, with_tensors: bool) -> Result<()> {
        let State { elements, moments: Moments { moments, master }, .. } = &*self.state;
        let (step, weights) = (self.state.steps() + 1, buffer_of(&self.var)?.slice(elements.clone()));
        self.state.set_steps(step);
        if elements.is_empty() {
            return Ok(());
        }
        let start = if gradient.elem_count() == elements.len() { 0 } else { elements.start };
        let wide = master.as_ref().unwrap_or(&weights).parts().0.dtype();
        let gradient =
            gradient.detach().flatten_all()?.narrow(0, start, elements.len())?.to_dtype(wide)?.contiguous()?;
        if !with_tensors {
            let on_host = |buffer: &TensorBuffer| buffer.0.clone();
            let moments = moments.iter().map(|(name, moment)| (*name, on_host(moment))).collect();
            let state = Moments { moments, master: master.as_ref().map(on_host) };
            return state.update(rule, (step, self.decays), &weights.0, &buffer_of(&gradient)?.0);
        }
        let (weights, master) = (weights.flat()?, master.as_ref().map(TensorBuffer::flat).transpose()?);
        let exact = match &master {
            // A weight that is not its master's rounding has been set by something else.
            Some(master) => {
                master.to_dtype(weights.dtype())?.eq(&weights)?.where_cond(master, &weights.to_dtype(DType::F32)?)?
            }
            None => weights.clone(),
        };
        let moments = moments.iter().map(|(_, moment)| moment.flat()).collect::<Result<Vec<_>>>()?;
        let updated = rule.updated(step, self.decays, &exact, &gradient, &moments)?;
        Ok(master.iter().chain([&weights]).try_for_each(|target| assign(target, &updated))?)
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;
    use crate::optim::{AdamWRule, ParamsSgd};

    /// Steps two equal variables, one by each path.
    fn compare(rule: &impl TensorRule) {
        let numbers = |seed: f64| Tensor::arange(0f32, 6.0, &Device::Cpu)?.affine(1.7, seed)?.sin()?.reshape((2, 3));
        for (dtype, decays) in [(DType::F32, true), (DType::F64, false), (DType::BF16, true)] {
            let states = [false, true].map(|with_tensors| {
                let var = Var::from_tensor(&numbers(0.5).unwrap().to_dtype(dtype).unwrap()).unwrap();
                let mut slots = Slots::new(vec![var.clone()], rule).unwrap();
                let slot = slots.0.get_mut(&var.id()).unwrap();
                slot.decays = decays;
                for step in 1..6 {
                    let gradient = numbers(step.into()).unwrap().to_dtype(dtype).unwrap();
                    slot.step(rule, &gradient, with_tensors).unwrap();
                }
                let all = slot.state.tensors().into_iter().map(|(_, tensor)| tensor).chain([var.as_detached_tensor()]);
                Tensor::stack(&all.map(|tensor| tensor.to_dtype(DType::F64).unwrap()).collect::<Vec<_>>(), 0).unwrap()
            });
            let worst =
                (&states[0] - &states[1]).unwrap().abs().unwrap().max_all().unwrap().to_scalar::<f64>().unwrap();
            assert!(worst < 1e-6, "{dtype:?}: {worst}");
        }
    }

    #[test]
    fn adam_w_steps_as_on_the_host() {
        compare(&AdamWRule { lr: 0.1, beta1: 0.9, beta2: 0.999, eps: 1e-8, weight_decay: 0.2 });
    }

    #[test]
    fn sgd_steps_as_on_the_host() {
        let plain = ParamsSgd { lr: 0.1, weight_decay: 0.2, ..Default::default() };
        compare(&plain);
        compare(&ParamsSgd { momentum: 0.9, ..plain });
        compare(&ParamsSgd { momentum: 0.9, nesterov: true, ..plain });
    }
}
