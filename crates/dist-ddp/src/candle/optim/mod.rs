//! Optimizers whose state a checkpoint can reach, which that of candle's own cannot.

mod adam_w;
mod sgd;
mod tensors;

use std::collections::HashMap;

use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::backprop::GradStore;
use candle_core::{Tensor, TensorId, Var};
use candle_nn::Optimizer;
use dist_collectives::{Element, ElementType};
pub use sgd::ParamsSgd;

use super::device::TensorBuffer;
use super::memory::{buffer_of, dtype};
use crate::buffer::with_float;
use crate::host::arithmetic::Float;
use crate::replica::gradient_type;
use crate::{Buffer, DdpError, HostBuffer, Result};

/// An optimizer whose state a checkpoint and a [`Trainer`](super::Trainer) can reach.
pub trait Resumable {
    /// What it keeps for `var`: named, contiguous tensors with one element for each of `var`'s.
    ///
    /// They must exist before the first step, because loading writes into them.
    fn tensors(&self, var: &Var) -> Vec<(&'static str, Tensor)>;
    /// How often it has updated `var`.
    fn steps(&self, var: &Var) -> u64;
    /// Restores that count.
    fn set_steps(&mut self, var: &Var, steps: u64);
    /// Turns from each variable whose id is a key to that key's value, with the same settings and fresh tensors.
    ///
    /// A trainer calls it when this rank's shares change, and then fills the tensors.
    fn replace_vars(&mut self, _successors: &HashMap<TensorId, Var>) -> candle_core::Result<()> {
        Err(DdpError::invalid("under sharding, a Trainer needs an optimizer that has Resumable::replace_vars").into())
    }
}

/// candle's SGD has no state.
impl Resumable for candle_nn::SGD {
    fn tensors(&self, _: &Var) -> Vec<(&'static str, Tensor)> {
        Vec::new()
    }

    fn steps(&self, _: &Var) -> u64 {
        0
    }

    fn set_steps(&mut self, _: &Var, _: u64) {}

    fn replace_vars(&mut self, successors: &HashMap<TensorId, Var>) -> candle_core::Result<()> {
        let old = std::mem::replace(self, Self::empty(self.learning_rate())?);
        old.into_inner().iter().for_each(|var| self.push(successors.get(&var.id()).unwrap_or(var)));
        Ok(())
    }
}

/// Defines an optimizer from its settings, which are a [`Rule`] and have a learning rate `lr`.
macro_rules! optimizer {
    ($(#[$doc:meta])* $name:ident($params:ty)) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name {
            params: $params,
            slots: Slots,
        }

        impl $name {
            /// Turns weight decay off for some of its variables, typically biases and norms.
            pub fn without_decay(mut self, vars: &[Var]) -> candle_core::Result<Self> {
                self.slots.exempt_from_decay(vars)?;
                Ok(self)
            }
        }

        impl Optimizer for $name {
            type Config = $params;

            fn new(vars: Vec<Var>, params: $params) -> candle_core::Result<Self> {
                Ok(Self { slots: Slots::new(vars, params.moments())?, params })
            }

            fn step(&mut self, gradients: &GradStore) -> candle_core::Result<()> {
                Ok(self.slots.step(&self.params, gradients)?)
            }

            fn learning_rate(&self) -> f64 {
                self.params.lr
            }

            fn set_learning_rate(&mut self, lr: f64) {
                self.params.lr = lr;
            }
        }

        impl Resumable for $name {
            fn tensors(&self, var: &Var) -> Vec<(&'static str, Tensor)> {
                self.slots.tensors(var)
            }

            fn steps(&self, var: &Var) -> u64 {
                self.slots.0.get(&var.id()).map_or(0, |slot| slot.steps)
            }

            fn set_steps(&mut self, var: &Var, steps: u64) {
                self.slots.0.entry(var.id()).and_modify(|slot| slot.steps = steps);
            }

            fn replace_vars(&mut self, successors: &HashMap<TensorId, Var>) -> candle_core::Result<()> {
                Ok(self.slots.replace(successors, self.params.moments())?)
            }
        }
    };
}

optimizer! {
    /// A replacement for candle's `AdamW` that can be saved and resumed. It works without `Ddp` too.
    ///
    /// It updates in place, in one pass, and keeps `f32` master weights and moments for half-precision variables.
    AdamW(candle_nn::ParamsAdamW)
}

optimizer! {
    /// SGD with momentum and weight decay, which can be saved and resumed. It works without `Ddp` too.
    ///
    /// It keeps `f32` master weights and velocities for half-precision variables.
    Sgd(ParamsSgd)
}

/// An optimizer's arithmetic.
trait Rule: tensors::TensorRule {
    /// The names of what it keeps for each weight.
    fn moments(&self) -> &'static [&'static str];
    /// `step` counts this parameter's updates from 1.
    fn update<F: Float>(&self, step: u64, decays: bool, weights: &mut [F], gradient: &[F], moments: Vec<&mut [F]>);
}

/// What an optimizer keeps for its variables.
#[derive(Debug)]
struct Slots(HashMap<TensorId, Slot>);

#[derive(Debug)]
struct Slot {
    var: Var,
    steps: u64,
    decays: bool,
    moments: Vec<(&'static str, TensorBuffer)>,
    /// A half-precision variable in `f32`, where updates that are too small to change it still add up.
    master: Option<TensorBuffer>,
}

impl Slots {
    fn new(vars: Vec<Var>, moment_names: &[&'static str]) -> Result<Self> {
        let slot = |var: Var| Ok((var.id(), Slot::new(var, moment_names)?));
        vars.into_iter().filter(|var| var.dtype().is_float()).map(slot).collect::<Result<_>>().map(Self)
    }

    fn replace(&mut self, successors: &HashMap<TensorId, Var>, moment_names: &[&'static str]) -> Result<()> {
        for (old, new) in successors {
            if let Some(decays) = self.0.remove(old).map(|slot| slot.decays) {
                self.0.insert(new.id(), Slot { decays, ..Slot::new(new.clone(), moment_names)? });
            }
        }
        Ok(())
    }

    fn exempt_from_decay(&mut self, vars: &[Var]) -> Result<()> {
        vars.iter().try_for_each(|var| {
            let slot = self.0.get_mut(&var.id()).map(|slot| slot.decays = false);
            slot.ok_or_else(|| DdpError::invalid("a variable to exempt from decay is not one of the optimizer's"))
        })
    }

    fn step(&mut self, rule: &impl Rule, gradients: &GradStore) -> Result<()> {
        let mut slots = self.0.values_mut();
        slots.try_for_each(|slot| gradients.get(&slot.var).map_or(Ok(()), |gradient| slot.step(rule, gradient)))
    }

    fn tensors(&self, var: &Var) -> Vec<(&'static str, Tensor)> {
        let Some(Slot { moments, master, .. }) = self.0.get(&var.id()) else { return Vec::new() };
        let all = moments.iter().cloned().chain(master.clone().map(|master| ("master", master)));
        all.map(|(name, buffer)| (name, buffer.parts().0.detach())).collect()
    }
}

impl Slot {
    fn new(var: Var, moment_names: &[&'static str]) -> Result<Self> {
        let own_type = buffer_of(&var)?.element_type();
        let zeros = || buffer_of(Var::zeros(var.shape(), dtype(gradient_type(own_type))?, var.device())?.as_tensor());
        let moments = moment_names.iter().map(|&name| Ok((name, zeros()?))).collect::<Result<_>>()?;
        let master = (own_type != gradient_type(own_type)).then(zeros).transpose()?;
        Ok(Self { var, steps: 0, decays: true, moments, master })
    }

    fn step(&mut self, rule: &impl Rule, gradient: &Tensor) -> Result<()> {
        if gradient.shape() != self.var.shape() {
            let reason = format!("a gradient of shape {:?} for a variable of {:?}", gradient.dims(), self.var.dims());
            return Err(DdpError::invalid(reason));
        }
        if !self.var.device().is_cpu() {
            return Ok(self.step_with_tensors(rule, gradient)?);
        }
        let weights = buffer_of(&self.var)?;
        if let Some(master) = &self.master {
            follow(master, &weights)?;
        }
        let exact = self.master.as_ref().unwrap_or(&weights);
        let gradient = buffer_of(&gradient.detach().to_dtype(exact.parts().0.dtype())?.contiguous()?)?;
        match exact.element_type() {
            ElementType::F64 => self.update::<f64>(rule, exact, &gradient)?,
            _ => self.update::<f32>(rule, exact, &gradient)?,
        }
        self.steps += 1;
        self.master.as_ref().map_or(Ok(()), |master| weights.copy_from(master))
    }

    fn update<F: Float + Element>(
        &self,
        rule: &impl Rule,
        weights: &TensorBuffer,
        gradient: &TensorBuffer,
    ) -> Result<()> {
        let buffers: Vec<_> =
            [weights].into_iter().chain(self.moments.iter().map(|(_, m)| m)).map(|b| b.0.clone()).collect();
        HostBuffer::lend::<F>(&buffers, |mut lent| {
            let weights = lent.remove(0);
            gradient.read(|bytes| rule.update(self.steps + 1, self.decays, weights, cast_slice(bytes), lent))
        })
    }
}

/// Takes over each weight that is not its master's rounding: at the first step, and whenever something else set it.
fn follow(master: &TensorBuffer, weights: &TensorBuffer) -> Result<()> {
    with_float!(weights.element_type(), T => weights.read(|weights| master.write(|master| {
        for (master, weight) in cast_slice_mut::<_, f32>(master).iter_mut().zip(cast_slice::<_, T>(weights)) {
            if T::round_from(master.widen()) != *weight {
                *master = f32::round_from(weight.widen());
            }
        }
    }))?)
}
