//! Optimizers whose state a checkpoint can reach, which that of candle's own cannot.

mod adam_w;
mod sgd;
mod tensors;

use std::collections::HashMap;

pub use adam_w::AdamW;
use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::backprop::GradStore;
use candle_core::{Tensor, TensorId, Var};
use dist_collectives::{Element, ElementType};
pub use sgd::{ParamsSgd, Sgd};

use super::device::TensorBuffer;
use super::memory::{buffer_of, dtype};
use crate::buffer::with_float;
use crate::host::arithmetic::Float;
use crate::replica::gradient_type;
use crate::{Buffer, DdpError, HostBuffer, Result};

/// An optimizer whose state [`Ddp::save`](super::Ddp::save) and [`Ddp::load`](super::Ddp::load) can reach.
pub trait Resumable {
    /// What it keeps for `var`: named, contiguous tensors with one element for each of `var`'s.
    ///
    /// They must exist before the first step, because loading writes into them.
    fn tensors(&self, var: &Var) -> Vec<(&'static str, Tensor)>;
    /// How often it has updated `var`.
    fn steps(&self, var: &Var) -> u64;
    /// Restores that count.
    fn set_steps(&mut self, var: &Var, steps: u64);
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
}

/// An optimizer's arithmetic.
trait Rule: tensors::TensorRule {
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
        let slot = |var: Var| {
            let own_type = buffer_of(&var)?.element_type();
            let zeros =
                || buffer_of(Var::zeros(var.shape(), dtype(gradient_type(own_type))?, var.device())?.as_tensor());
            let moments = moment_names.iter().map(|&name| Ok((name, zeros()?))).collect::<Result<_>>()?;
            let master = (own_type != gradient_type(own_type)).then(zeros).transpose()?;
            Ok((var.id(), Slot { var, steps: 0, decays: true, moments, master }))
        };
        vars.into_iter().filter(|var| var.dtype().is_float()).map(slot).collect::<Result<_>>().map(Self)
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

    fn steps(&self, var: &Var) -> u64 {
        self.0.get(&var.id()).map_or(0, |slot| slot.steps)
    }

    fn set_steps(&mut self, var: &Var, steps: u64) {
        self.0.entry(var.id()).and_modify(|slot| slot.steps = steps);
    }
}

impl Slot {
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
