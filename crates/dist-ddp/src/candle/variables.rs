//! Between the core's buffers and the variables that a candle optimizer holds.
//!
//! Wherever a rank keeps a weight whole, the optimizer holds the model's own variable, so that the two cannot differ.
//! Under sharding it then gets a gradient for only this rank's share, and the other ranks' shares replace the rest.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, TensorId, Var};
use parking_lot::Mutex;

use super::device::{DeviceComm, TensorBuffer, buffer_of, tensor_of};
use super::graph::Graph;
use super::optim::{Entry, Resumable};
use crate::agree::Settings;
use crate::buffer::checksum;
use crate::error::list;
use crate::model::Model;
use crate::optim::Optimizer;
use crate::{Buffer, DdpError, OptimizerState, Result, Update};

pub(super) struct Variables {
    graph: Arc<Graph>,
    /// By parameter index.
    trained: BTreeMap<usize, Trained>,
    replaced: Arc<[Replaced]>,
}

/// A variable that only gave a sharded weight its first values.
pub(super) struct Replaced {
    id: TensorId,
    name: String,
    /// With their checksum, until the first step.
    values: Mutex<Option<(TensorBuffer, u32)>>,
}

impl Replaced {
    pub(super) fn new(variable: &Tensor, name: &str) -> Result<Self> {
        let values = buffer_of(variable)?;
        Ok(Self {
            id: variable.id(),
            name: name.to_owned(),
            values: Mutex::new(Some((values.clone(), checksum(&values)?))),
        })
    }

    /// Fails if the program has written to it. From now on, reading it is no quiet mistake either.
    fn retire(&self) -> Result<()> {
        let Some((values, first)) = self.values.lock().take() else { return Ok(()) };
        if checksum(&values)? != first {
            return Err(DdpError::invalid(format!(
                "`{}` has been written to in a VarMap that the sharded or split model no longer reads: load the weights before \
                 Ddp::build, or give it the file as its source",
                self.name
            )));
        }
        values.scale(f64::NAN)
    }
}

struct Trained {
    var: Var,
    /// The elements that this rank updates, if the variable is whole and the model sharded.
    share: Option<Arc<Range<usize>>>,
    entry: Arc<Entry>,
}

impl Trained {
    fn elements(&self) -> Range<usize> {
        self.share.as_deref().cloned().unwrap_or(0..self.var.elem_count())
    }

    /// The elements that this rank updates, of the variable or of a tensor that an optimizer keeps for it.
    fn own_part(&self, tensor: &Tensor) -> Result<TensorBuffer> {
        let all = buffer_of(tensor)?;
        Ok(if all.len() == self.var.elem_count() { all.slice(self.elements()) } else { all })
    }

    /// The gradient in the form that the optimizer takes. candle's own cannot take an empty one.
    fn gradient(&self, name: &str, gradient: &TensorBuffer) -> Result<Option<Tensor>> {
        let (own, len) = (self.elements(), self.var.elem_count());
        match self.entry.state().map(|state| state.elements.clone()) {
            Some(held) if held == own => {
                return Ok(Some(if own.len() == len {
                    tensor_of(gradient, self.var.shape())?
                } else {
                    gradient.flat()?
                }));
            }
            Some(held) if held.len() < len => {
                return Err(DdpError::invalid(format!(
                    "the optimizer was made for another Ddp, which gave it another share of `{name}`: make it again"
                )));
            }
            _ if own.is_empty() => return Ok(None),
            _ => {}
        }
        let gradient = gradient.flat()?.to_dtype(self.var.dtype())?;
        Ok(Some(gradient.pad_with_zeros(0, own.start, len - own.end)?.reshape(self.var.shape())?))
    }

    fn state(
        &self,
        index: usize,
        steps: u64,
        tensors: Vec<(&'static str, Tensor)>,
    ) -> Result<OptimizerState<TensorBuffer>> {
        let buffers = tensors.into_iter().map(|(kind, tensor)| Ok((kind, self.own_part(&tensor)?)));
        Ok(OptimizerState { index, steps, buffers: buffers.collect::<Result<_>>()? })
    }
}

impl Variables {
    pub(super) fn new(graph: &Arc<Graph>, model: &Model<TensorBuffer>, replaced: Arc<[Replaced]>) -> Result<Self> {
        let mut trained = BTreeMap::new();
        for (index, values) in model.all_trained() {
            let whole = graph.wholes[index].as_ref();
            let var = Var::from_tensor(whole.unwrap_or(values.parts().0))?;
            // A joiner's shares are empty until it has a shard.
            let start = model.shard.share(var.elem_count()).start;
            let share = whole.and(model.shares[index].as_ref()).map(|own| Arc::new(start..start + own.len()));
            let entry = Entry::of(&var);
            entry.set_share(share.as_ref());
            trained.insert(index, Trained { var, share, entry });
        }
        let shares = trained.iter().filter(|(index, _)| graph.wholes[**index].is_none());
        *graph.shares.lock() = shares.map(|(index, it)| (it.var.id(), *index)).collect();
        Ok(Self { graph: graph.clone(), trained, replaced })
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (usize, &Var)> {
        self.trained.iter().map(|(index, it)| (*index, &it.var))
    }

    pub(super) fn get(&self, index: usize) -> &Var {
        &self.trained[&index].var
    }

    pub(super) fn apply(
        &self,
        optimizer: &mut impl candle_nn::Optimizer,
        updates: Vec<Update<TensorBuffer>>,
    ) -> Result<()> {
        self.replaced.iter().try_for_each(Replaced::retire)?;
        let mut gradients = GradStore::default();
        for Update { index, gradient, .. } in &updates {
            let trained = &self.trained[index];
            if let Some(gradient) = trained.gradient(&self.graph.specs[*index].name, gradient)? {
                gradients.insert(&trained.var, gradient);
            }
        }
        // An optimizer that holds a variable which is not ours would find no gradient, and leave it untrained in silence.
        // It finds one that it cannot use instead.
        let unusable = Tensor::zeros([0; 7].as_slice(), DType::U8, &Device::Cpu)?;
        let strangers = std::mem::take(&mut *self.graph.strangers.lock());
        let mut others: Vec<_> = strangers.iter().chain(self.replaced.iter().map(|it| (&it.id, &it.name))).collect();
        others.iter().for_each(|(id, _)| drop(gradients.insert_id(**id, unusable.clone())));
        optimizer.step(&gradients).map_err(|error| {
            if !error.to_string().contains(&format!("{:?}", unusable.dims())) {
                return DdpError::from(error);
            }
            others.sort_by_key(|(_, name)| *name);
            DdpError::invalid(format!(
                "the optimizer holds a variable that Ddp does not train (among {}): put all that is trained into the \
                 model before making Ddp, and make the optimizer from Ddp::parameters",
                list(others.iter().map(|(_, name)| name))
            ))
        })?;
        let mut shares =
            updates.iter().map(|it| (&self.trained[&it.index], &it.values)).filter(|(it, _)| it.share.is_some());
        shares.try_for_each(|(trained, values)| values.copy_from(&trained.own_part(&trained.var)?))
    }

    pub(super) fn states(&self, optimizer: &impl Resumable) -> Result<Vec<OptimizerState<TensorBuffer>>> {
        self.trained
            .iter()
            .map(|(&index, it)| it.state(index, optimizer.steps(&it.var), optimizer.tensors(&it.var)))
            .collect()
    }

    /// The [`states`](Self::states) of an optimizer that is one of ours, or has none.
    pub(super) fn known_states(&self) -> Result<Vec<OptimizerState<TensorBuffer>>> {
        let state = |(&index, it): (&usize, &Trained)| {
            let (steps, tensors) = it.entry.state().map(|state| (state.steps(), state.tensors())).unwrap_or_default();
            it.state(index, steps, tensors)
        };
        self.trained.iter().map(state).collect()
    }
}

impl<O: candle_nn::Optimizer + Resumable> Optimizer<TensorBuffer> for (&mut Variables, &mut O) {
    fn learning_rate(&self) -> Option<f64> {
        Some(self.1.learning_rate())
    }

    fn set_learning_rate(&mut self, learning_rate: f64) {
        self.1.set_learning_rate(learning_rate);
    }

    fn settings(&self, model: &Model<TensorBuffer>) -> Settings {
        let of = |(index, var): (usize, &Var)| {
            let name = &model.specs[index].name;
            self.1
                .settings(var)
                .into_iter()
                .map(move |(what, value)| (format!("the optimizer's `{what}` for `{name}`"), value.to_string()))
        };
        self.0.all().flat_map(of).collect()
    }

    fn apply(&mut self, updates: Vec<Update<TensorBuffer>>) -> Result<()> {
        self.0.apply(self.1, updates)
    }

    fn states(&self) -> Result<Vec<OptimizerState<TensorBuffer>>> {
        self.0.states(self.1)
    }

    fn set_steps(&mut self, index: usize, steps: u64) {
        self.1.set_steps(self.0.get(index), steps);
    }

    fn follow(&mut self, _: &DeviceComm, model: &Model<TensorBuffer>) -> Result<()> {
        let new = Variables::new(&self.0.graph, model, self.0.replaced.clone())?;
        let old = std::mem::replace(self.0, new);
        self.1.replace_vars(&old.all().map(|(index, var)| (var.id(), self.0.get(index).clone())).collect())?;
        // A program that has kept a share must not go on reading it as if it were still trained.
        let mut left = old.all().filter(|(index, var)| var.id() != self.0.get(*index).id());
        left.try_for_each(|(_, var)| buffer_of(var)?.scale(f64::NAN))
    }
}
