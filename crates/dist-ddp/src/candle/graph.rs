//! What a `Ddp` shares with its units and its backward passes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use candle_core::{Tensor, TensorId};
use candle_nn::{Init, VarMap};
use parking_lot::Mutex;

use super::device::TensorBuffer;
use super::live_calls::LiveCalls;
use crate::Replica;
use crate::layout::Position;
use crate::model::{Role, Spec, members_of_units};

/// No lock is held while candle computes.
pub(super) struct Graph {
    pub(super) replica: Mutex<Replica<TensorBuffer>>,
    pub(super) specs: Vec<Spec>,
    /// The variables that every rank keeps whole, by parameter index, and the other way round.
    pub(super) wholes: Vec<Option<Tensor>>,
    pub(super) index_of: HashMap<TensorId, usize>,
    pub(super) frozen: Arc<HashSet<TensorId>>,
    /// This rank's shares of the other trained parameters.
    pub(super) shares: Mutex<HashMap<TensorId, usize>>,
    /// Each unit's parameters, and whether any of them must be gathered.
    pub(super) units: Vec<(Vec<usize>, bool)>,
    /// Each unit's stage.
    pub(super) stages: Vec<usize>,
    pub(super) position: Position,
    /// Variables that are in this step's losses and not in the model, each as an error would name it.
    pub(super) strangers: Mutex<HashMap<TensorId, String>>,
    /// Where the model's variables came from, for the names of those that were added later.
    pub(super) varmap: Option<VarMap>,
    /// How the model has asked for each tensor to be drawn, by name.
    pub(super) inits: HashMap<String, Init>,
    /// Whether a backward pass has met what no numerical check can judge.
    pub(super) is_nonsmooth: AtomicBool,
    /// Whether gradients may overflow.
    pub(super) has_f16: AtomicBool,
    /// The steps in which fused norms have been looked for.
    pub(super) searched_steps: Mutex<Vec<u64>>,
    pub(super) live_calls: LiveCalls,
}

impl Graph {
    pub(super) fn new(mut replica: Replica<TensorBuffer>, wholes: Vec<Option<Tensor>>, stages: Vec<usize>) -> Self {
        replica.verifier.distrust_optimizer(replica.options.check_gradients);
        let specs = replica.model.specs.to_vec();
        let mut members = members_of_units(&specs);
        members.resize(stages.len(), Vec::new());
        let is_sharded = |members: &[usize]| members.iter().any(|&index| !specs[index].resident);
        let frozen = specs.iter().zip(&wholes).filter(|(spec, _)| spec.role == Role::Frozen);
        Self {
            frozen: Arc::new(frozen.flat_map(|(_, whole)| whole).map(Tensor::id).collect()),
            position: replica.model.position,
            stages,
            has_f16: replica.model.trains_f16().into(),
            replica: Mutex::new(replica),
            units: members.into_iter().map(|members| (members.clone(), is_sharded(&members))).collect(),
            index_of: wholes.iter().enumerate().filter_map(|(index, it)| Some((it.as_ref()?.id(), index))).collect(),
            shares: Mutex::default(),
            strangers: Mutex::default(),
            varmap: None,
            inits: HashMap::new(),
            is_nonsmooth: AtomicBool::new(false),
            searched_steps: Mutex::default(),
            live_calls: LiveCalls::default(),
            specs,
            wholes,
        }
    }

    pub(super) fn stage_count(&self) -> usize {
        self.stages.iter().max().map_or(1, |last| last + 1)
    }

    pub(super) fn is_sharded(&self, unit: usize) -> bool {
        self.units[unit].1
    }

    pub(super) fn is_trained(&self, index: usize) -> bool {
        self.specs[index].role == Role::Trained
    }

    pub(super) fn trained_in(&self, unit: usize) -> impl Iterator<Item = usize> {
        self.units[unit].0.iter().copied().filter(|&index| self.is_trained(index))
    }
}
