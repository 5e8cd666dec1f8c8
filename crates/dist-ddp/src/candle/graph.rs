//! Backward passes, and the way of their gradients to the core.

use std::collections::{HashMap, VecDeque};

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, CudaStorage, CustomOp1, DType, Layout, Shape, Tensor, TensorId};
use parking_lot::Mutex;

use super::device::TensorBuffer;
use super::memory::buffer_of;
use crate::replica::{Role, Spec};
use crate::{DdpError, Replica, Result};

/// What a `Ddp` shares with its units. No lock is held while candle computes.
pub(super) struct Graph {
    pub(super) replica: Mutex<Replica<TensorBuffer>>,
    pub(super) specs: Vec<Spec>,
    /// The variables that every rank keeps whole, by parameter index.
    pub(super) wholes: Vec<Option<Tensor>>,
    /// Each unit's parameters.
    pub(super) units: Vec<Vec<usize>>,
    /// The unit of each call whose result is alive, by the variable that stands for the call in the caller's graph.
    pub(super) calls: Mutex<HashMap<TensorId, usize>>,
    /// The units that the backward pass has yet to reach, in order.
    upcoming: Mutex<VecDeque<usize>>,
}

impl Graph {
    pub(super) fn new(replica: Replica<TensorBuffer>, wholes: Vec<Option<Tensor>>, unit_count: usize) -> Self {
        let specs = replica.specs().to_vec();
        let members = |unit| (0..specs.len()).filter(|&index| specs[index].units.contains(&unit)).collect();
        let units = (0..unit_count).map(members).collect();
        Self { replica: Mutex::new(replica), specs, wholes, units, calls: Mutex::default(), upcoming: Mutex::default() }
    }

    /// Adds the gradients of `loss` to the step in progress.
    pub(super) fn backward(&self, loss: &Tensor, weight: usize, last: bool) -> Result<()> {
        if loss.elem_count() != 1 {
            return Err(DdpError::invalid(format!("the loss must be one number, not of shape {:?}", loss.dims())));
        }
        let value = loss.detach().to_dtype(DType::F64)?.sum_all()?.to_scalar()?;

        // The graph tells beforehand which gradients will come, so that a bucket can leave with its last one.
        let variables: Vec<_> = loss.sorted_nodes().into_iter().filter(|n| n.is_variable()).map(Tensor::id).collect();
        let upcoming: VecDeque<_> = variables.iter().filter_map(|id| self.calls.lock().get(id).copied()).collect();
        let variables: std::collections::HashSet<_> = variables.into_iter().collect();
        let wholes = self.wholes.iter().enumerate().filter_map(|(index, whole)| Some((index, whole.clone()?)));
        let direct: Vec<_> = wholes.filter(|(_, whole)| variables.contains(&whole.id())).collect();
        let mut awaited = vec![0; self.specs.len()];
        let in_units = upcoming.iter().flat_map(|&unit| &self.units[unit]);
        in_units.chain(direct.iter().map(|(index, _)| index)).for_each(|&index| awaited[index] += 1);
        *self.upcoming.lock() = upcoming;

        let scale = self.replica.lock().loss_scale(weight);
        let seed = loss.ones_like()?.affine(scale, 0.0)?;
        self.replica.lock().begin_backward(value, weight, awaited, last)?;
        self.deliver(&direct, &mut backward_from(loss, &seed)?)?;
        self.replica.lock().end_backward()
    }

    /// Moves the gradients of `weights`, each given with its parameter's index, out of `gradients`.
    pub(super) fn deliver(&self, weights: &[(usize, Tensor)], gradients: &mut GradStore) -> Result<()> {
        let mut take = |(index, weight): &(usize, Tensor)| {
            let gradient = gradients.remove(weight).filter(|_| self.specs[*index].role == Role::Trained);
            // Detached, it no longer keeps alive the tensors that it was computed from.
            Ok((*index, gradient.map(|gradient| buffer_of(&gradient.contiguous()?.detach())).transpose()?))
        };
        let taken = weights.iter().map(&mut take).collect::<Result<Vec<_>>>()?;
        self.replica.lock().deliver(taken.into_iter())
    }

    /// Notes that the backward pass has reached its next unit, and tells which one it will have to gather after that.
    pub(super) fn advance(&self) -> Option<usize> {
        let mut upcoming = self.upcoming.lock();
        upcoming.pop_front();
        upcoming.iter().copied().find(|&unit| self.is_sharded(unit))
    }

    /// Whether `unit` has parameters that must be gathered.
    pub(super) fn is_sharded(&self, unit: usize) -> bool {
        self.units[unit].iter().any(|&index| !self.specs[index].resident)
    }
}

/// A backward pass from `output`, whose own gradient is `gradient` in place of candle's ones.
pub(super) fn backward_from(output: &Tensor, gradient: &Tensor) -> candle_core::Result<GradStore> {
    output.apply_op1(Seed(gradient.clone()))?.backward()
}

struct Seed(Tensor);

impl CustomOp1 for Seed {
    fn name(&self) -> &'static str {
        "dist-seed"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        Ok((CpuStorage::F32(vec![0.0]), ().into()))
    }

    fn cuda_fwd(&self, storage: &CudaStorage, _: &Layout) -> candle_core::Result<(CudaStorage, Shape)> {
        Ok((storage.device().zeros_impl(&().into(), DType::F32)?, ().into()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> candle_core::Result<Option<Tensor>> {
        Ok(Some(self.0.clone()))
    }
}
