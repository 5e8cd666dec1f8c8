//! What a `Ddp` and its model's units have in common.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use burn::module::{Module, ParamId};
use burn::tensor::{Device, Tensor};
use parking_lot::Mutex;

use super::memory::{Storage, TensorBuffer, element_type, into_tensor};
use super::walk::{self, AnyParam, Field};
use crate::model::{Role, Spec, members_of_units};
use crate::{DdpError, Replica, Result};

pub(super) struct Graph {
    pub(super) replica: Mutex<Replica<TensorBuffer>>,
    /// This and the next two go by parameter index.
    pub(super) specs: Arc<[Spec]>,
    pub(super) ids: Vec<ParamId>,
    pub(super) wholes: Vec<Option<Storage>>,
    /// The paths of the units, and their parameters.
    pub(super) units: Vec<String>,
    pub(super) members: Vec<Vec<usize>>,
    pub(super) device: Device,
    pub(super) recomputes: bool,
    /// How often the weights may have changed.
    pub(super) version: AtomicU64,
    /// The calls of its units that wait for a backward pass, on any thread.
    pub(super) pending_calls: AtomicUsize,
    /// By any of a parameter's paths.
    index_of: HashMap<String, usize>,
}

/// What a unit knows of its model.
#[derive(Clone, Debug)]
pub(super) struct Link {
    pub(super) graph: Weak<Graph>,
    pub(super) version: u64,
}

impl Graph {
    pub(super) fn new(replica: Replica<TensorBuffer>, ids: Vec<ParamId>, units: Vec<String>, device: Device) -> Self {
        let specs = replica.model.specs.clone();
        let paths = |(index, spec): (usize, &Spec)| Vec::from_iter(spec.names().map(|name| (name.to_owned(), index)));
        Self {
            wholes: replica.model.wholes.iter().map(|whole| Some(whole.as_ref()?.parts().0.clone())).collect(),
            members: members_of_units(&specs),
            recomputes: replica.options.recomputes(),
            index_of: specs.iter().enumerate().flat_map(paths).collect(),
            replica: Mutex::new(replica),
            version: AtomicU64::new(0),
            pending_calls: AtomicUsize::new(0),
            specs,
            ids,
            units,
            device,
        }
    }

    pub(super) fn link(self: &Arc<Self>) -> Link {
        Link { graph: Arc::downgrade(self), version: self.version.load(Ordering::Relaxed) }
    }

    pub(super) fn index_of(&self, field: &Field) -> Result<usize> {
        self.index_of.get(&field.path).copied().ok_or_else(|| another_module(&field.path))
    }

    /// Fails unless `module` has this model's parameters, and the sharded ones in their units.
    pub(super) fn check<M: Module>(&self, module: &M) -> Result<()> {
        let (mut fields, version) = (0, Some(self.version.load(Ordering::Relaxed)));
        walk::visit(module, "", |field, param| {
            let (index, tensor) = (self.index_of(field)?, param.tensor());
            let spec = &self.specs[index];
            fields += 1;
            if field.version != version.filter(|_| field.version.is_some() || !spec.resident) {
                return Err(DdpError::invalid(format!(
                    "`{}` is no longer a part of the sharded model: load, freeze or move a module before Ddp::new, and \
                     train no older copy of it",
                    field.path
                )));
            }
            let fits = tensor.shape() == spec.shape && element_type(tensor.dtype())? == spec.element_type;
            if fits { Ok(()) } else { Err(another_module(&field.path)) }
        })?;
        if fields == self.index_of.len() { Ok(()) } else { Err(another_module("a parameter")) }
    }

    pub(super) fn is_trained(&self, index: usize) -> bool {
        self.specs[index].role == Role::Trained
    }

    pub(super) fn is_sharded(&self, unit: usize) -> bool {
        self.members[unit].iter().any(|&index| !self.specs[index].resident)
    }

    /// A copy of a unit's module with its weights. It starts to gather those of the unit `next`.
    ///
    /// `adapt` gets each parameter but the buffers.
    pub(super) fn gather<M: Module>(
        &self,
        mut module: M,
        (unit, next): (usize, Option<usize>),
        mut adapt: impl FnMut(usize, Box<dyn AnyParam>) -> Box<dyn AnyParam>,
    ) -> Result<M> {
        let gathered = self.gather_weights(unit, next)?;
        walk::map(&mut module, (&self.units[unit], None), |field, param| {
            let index = self.index_of(field)?;
            let param = gathered.get(&index).map_or_else(|| param.boxed(), |flat| with_values(param, flat));
            Ok((self.specs[index].role != Role::Buffer).then(|| adapt(index, param)))
        })?;
        Ok(module)
    }

    /// A unit's sharded weights, flat and by parameter index.
    pub(super) fn gather_weights(&self, unit: usize, next: Option<usize>) -> Result<HashMap<usize, Tensor<1>>> {
        if !self.is_sharded(unit) {
            return Ok(HashMap::new());
        }
        let buffers = self.replica.lock().reducer.gather(unit, next.filter(|&next| self.is_sharded(next)))?;
        buffers.into_iter().map(|(index, buffer)| Ok((index, into_tensor(&buffer, &self.device)?))).collect()
    }
}

pub(super) fn with_values(param: &dyn AnyParam, flat: &Tensor<1>) -> Box<dyn AnyParam> {
    let like = param.tensor();
    param.with(like.like(flat.clone().to_device(&like.device().inner())))
}

fn another_module(what: &str) -> DdpError {
    DdpError::invalid(format!("this is not the module that Ddp::new was given: `{what}` differs"))
}
