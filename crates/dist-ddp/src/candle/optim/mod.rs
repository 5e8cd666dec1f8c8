//! Optimizers whose state a checkpoint can reach, which that of candle's own cannot.

mod registry;
mod slot;
mod tensors;

use std::collections::HashMap;

use candle_core::backprop::GradStore;
use candle_core::{Tensor, TensorId, Var};
use candle_nn::{Optimizer, ParamsAdamW};
pub(super) use registry::Entry;
use slot::Slots;

use crate::DdpError;
use crate::optim::{AdamWRule, ParamsSgd, Rule};

/// An optimizer whose state a checkpoint and a [`Trainer`](super::Trainer) can reach.
pub trait Resumable {
    /// What it keeps for `var`: named, contiguous tensors with one element for each of `var`'s, or of this rank's share.
    ///
    /// They must exist before the first step, because loading writes into them.
    fn tensors(&self, var: &Var) -> Vec<(&'static str, Tensor)>;
    /// How often it has updated `var`.
    fn steps(&self, var: &Var) -> u64;
    /// Restores that count.
    fn set_steps(&mut self, var: &Var, steps: u64);
    /// What decides how it updates `var`, but for the learning rate. A trainer compares that between ranks.
    fn settings(&self, _var: &Var) -> Vec<(&'static str, f64)> {
        Vec::new()
    }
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

/// Defines an optimizer from its settings, and how they become a [`Rule`] with a learning rate `lr`.
macro_rules! optimizer {
    ($(#[$doc:meta])* $name:ident($params:ty => $rule:ty, $convert:expr)) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name {
            rule: $rule,
            slots: Slots,
        }

        impl $name {
            /// Turns weight decay off for some of its variables, typically biases and norms.
            pub fn without_decay(mut self, vars: &[Var]) -> candle_core::Result<Self> {
                self.slots.change(vars, |slot| slot.decays = false)?;
                Ok(self)
            }

            /// Gives some of its variables `factor` times the learning rate, whatever that is set to.
            pub fn with_rate_factor(mut self, vars: &[Var], factor: f64) -> candle_core::Result<Self> {
                if !(factor >= 0.0 && factor.is_finite()) {
                    return Err(DdpError::invalid(format!("a learning rate's factor cannot be {factor}")).into());
                }
                self.slots.change(vars, |slot| slot.rate = factor)?;
                Ok(self)
            }
        }

        impl Optimizer for $name {
            type Config = $params;

            fn new(vars: Vec<Var>, params: $params) -> candle_core::Result<Self> {
                let rule = $convert(params);
                Ok(Self { slots: Slots::new(vars, &rule)?, rule })
            }

            fn step(&mut self, gradients: &GradStore) -> candle_core::Result<()> {
                Ok(self.slots.step(&self.rule, gradients)?)
            }

            fn learning_rate(&self) -> f64 {
                self.rule.lr
            }

            fn set_learning_rate(&mut self, lr: f64) {
                self.rule.lr = lr;
            }
        }

        impl Resumable for $name {
            fn tensors(&self, var: &Var) -> Vec<(&'static str, Tensor)> {
                self.slots.get(var).map(|slot| slot.state.tensors()).unwrap_or_default()
            }

            fn steps(&self, var: &Var) -> u64 {
                self.slots.get(var).map_or(0, |slot| slot.state.steps())
            }

            fn set_steps(&mut self, var: &Var, steps: u64) {
                self.slots.get(var).into_iter().for_each(|slot| slot.state.set_steps(steps));
            }

            fn settings(&self, var: &Var) -> Vec<(&'static str, f64)> {
                let own = |slot: &slot::Slot| vec![("decays", u8::from(slot.decays).into()), ("rate factor", slot.rate)];
                self.slots.get(var).map(|slot| [self.rule.settings(), own(slot)].concat()).unwrap_or_default()
            }

            fn replace_vars(&mut self, successors: &HashMap<TensorId, Var>) -> candle_core::Result<()> {
                Ok(self.slots.replace(successors, &self.rule)?)
            }
        }
    };
}

optimizer! {
    /// A replacement for candle's `AdamW` that can be saved and resumed. It works without `Ddp` too.
    ///
    /// It updates in place, in one pass, and keeps `f32` master weights and moments for half-precision variables.
    AdamW(ParamsAdamW => AdamWRule, |ParamsAdamW { lr, beta1, beta2, eps, weight_decay }| AdamWRule { lr, beta1, beta2, eps, weight_decay })
}

optimizer! {
    /// SGD with momentum and weight decay, which can be saved and resumed. It works without `Ddp` too.
    ///
    /// It keeps `f32` master weights and velocities for half-precision variables.
    Sgd(ParamsSgd => ParamsSgd, std::convert::identity)
}
