//! Where a unit's own graph begins.
//!
//! Its inputs and its gathered weights are functions of one small variable, an *anchor*. So a backward pass ends at them
//! and leaves their gradients here, whether it is the unit's own or one that has come in through a tensor that escaped
//! from the unit. And the anchor in a loss's graph shows that this has happened.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Weak};

use candle_core::{DType, Device, Result, Tensor, TensorId, Var};
use dist_nn::Manager;
use dist_nn::autograd::{Gradient, Output, needs_gradient, unary_function};
use parking_lot::Mutex;

use crate::candle::graph::Graph;

static ANCHORS: LazyLock<Mutex<HashMap<TensorId, Meaning>>> = LazyLock::new(Mutex::default);

/// What an anchor stands for.
#[derive(Clone)]
pub(in crate::candle) enum Meaning {
    /// A call of a unit of this model, in its caller's graph.
    Call(Weak<Graph>, usize),
    Run(Weak<Leaves>),
    Collective,
}

impl Meaning {
    pub(in crate::candle) fn of(tensor: &Tensor) -> Option<Self> {
        tensor.is_variable().then(|| ANCHORS.lock().get(&tensor.id()).cloned()).flatten()
    }
}

/// A variable that only makes candle visit a function. That function keeps this alive.
pub(in crate::candle) struct Anchor(pub(in crate::candle) Tensor);

impl Anchor {
    pub(in crate::candle) fn new(device: &Device, meaning: Meaning) -> Result<Self> {
        let anchor = Self(Var::zeros((), DType::F32, device)?.into_inner());
        ANCHORS.lock().insert(anchor.0.id(), meaning);
        Ok(anchor)
    }
}

impl Drop for Anchor {
    fn drop(&mut self) {
        ANCHORS.lock().remove(&self.0.id());
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::candle) enum Leaf {
    Parameter(usize),
    Input(usize),
}

/// The leaves of one run of a unit.
pub(in crate::candle) struct Leaves {
    pub(in crate::candle) graph: Arc<Graph>,
    pub(in crate::candle) unit: usize,
    pub(in crate::candle) prefix: String,
    /// Later runs have higher ones.
    pub(in crate::candle) serial: u64,
    /// Whether a backward pass has made this run.
    pub(in crate::candle) is_repeat: bool,
    /// The places of the inputs that need a gradient.
    pub(in crate::candle) tracked: Vec<usize>,
    /// The call owns them. Their graph holds earlier calls' closures, and so the cell that holds what has escaped from here.
    inputs: Weak<[Tensor]>,
    pub(in crate::candle) anchor: Anchor,
    /// The weights that no rank keeps whole, while a pass needs them.
    gathered: Mutex<HashMap<usize, Tensor>>,
    gradients: Mutex<HashMap<Leaf, Tensor>>,
}

impl Leaves {
    pub(in crate::candle) fn new(
        graph: &Arc<Graph>,
        (unit, prefix, device): (usize, &str, &Device),
        inputs: &Arc<[Tensor]>,
        is_repeat: bool,
    ) -> Result<Arc<Self>> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let leaves = Arc::new(Self {
            graph: graph.clone(),
            unit,
            prefix: prefix.to_owned(),
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            is_repeat,
            tracked: (0..inputs.len()).filter(|&place| needs_gradient(&inputs[place])).collect(),
            inputs: Arc::downgrade(inputs),
            anchor: Anchor::new(device, Meaning::Run(Weak::new()))?,
            gathered: Mutex::default(),
            gradients: Mutex::default(),
        });
        ANCHORS.lock().insert(leaves.anchor.0.id(), Meaning::Run(Arc::downgrade(&leaves)));
        Ok(leaves)
    }

    /// The inputs that need a gradient, each with its place, unless they are gone.
    pub(super) fn inputs(&self) -> Option<Vec<(usize, Tensor)>> {
        let inputs = self.inputs.upgrade();
        self.tracked.iter().map(|&place| Some((place, inputs.as_ref()?[place].clone()))).collect()
    }

    /// A tensor with these `values`, whose gradients come here.
    pub(in crate::candle) fn leaf(self: &Arc<Self>, leaf: Leaf, values: Output) -> Result<Tensor> {
        let leaves = self.clone();
        unary_function(&[&self.anchor.0], values, move |Gradient { gradient, .. }| {
            leaves.add(leaf, gradient).map(|()| Vec::new())
        })
    }

    /// The weights that no rank keeps whole, as new tensors. It starts to gather those of the unit `next`.
    pub(in crate::candle) fn gather(&self, next: Option<usize>) -> Result<Vec<(usize, Tensor)>> {
        if !self.graph.is_sharded(self.unit) {
            return Ok(Vec::new());
        }
        let gathered = self.graph.replica.lock().reducer.gather(self.unit, next)?;
        Ok(gathered.iter().map(|(index, buffer)| (*index, buffer.parts().0.clone())).collect())
    }

    /// Keeps `weights`, and no others, for the operations that ask for their values.
    pub(in crate::candle) fn hold(&self, weights: &[(usize, Tensor)]) {
        *self.gathered.lock() = weights.iter().map(|(index, weight)| (*index, weight.detach())).collect();
    }

    pub(in crate::candle) fn add(&self, leaf: Leaf, gradient: Tensor) -> Result<()> {
        let sum = match self.take_gradient(leaf) {
            Some(earlier) if earlier.dtype() == gradient.dtype() => (earlier + gradient)?,
            Some(earlier) => (earlier.to_dtype(DType::F32)? + gradient.to_dtype(DType::F32)?)?,
            None => gradient,
        };
        self.gradients.lock().insert(leaf, sum.detach());
        Ok(())
    }

    /// Takes out all that has reached a leaf since the last time.
    pub(in crate::candle) fn take_gradient(&self, leaf: Leaf) -> Option<Tensor> {
        self.gradients.lock().remove(&leaf)
    }

    /// The same for all leaves.
    pub(in crate::candle) fn take_gradients(&self) -> HashMap<Leaf, Tensor> {
        std::mem::take(&mut self.gradients.lock())
    }
}

impl Manager for Leaves {
    fn anchor(&self) -> &Tensor {
        &self.anchor.0
    }

    fn values(&self, index: usize) -> Result<Tensor> {
        if let Some(whole) = &self.graph.wholes[index] {
            return Ok(whole.detach());
        }
        // A backward pass that has come in through an escaped tensor gives no notice.
        if self.gathered.lock().is_empty() {
            self.hold(&self.gather(None)?);
        }
        Ok(self.gathered.lock()[&index].clone())
    }

    fn add_gradient(&self, index: usize, gradient: Tensor) -> Result<()> {
        self.add(Leaf::Parameter(index), gradient)
    }
}
