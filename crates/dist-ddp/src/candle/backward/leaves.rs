//! Where a unit's own graph begins.
//!
//! Its input and its gathered weights are custom operations on one small variable, an *anchor*. So a backward pass ends
//! at them and leaves their gradients here, whether it is the unit's own or one that has come in through a tensor that
//! escaped from the unit. And the anchor in a loss's graph shows that this has happened.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Weak};

use candle_core::{CpuStorage, CudaStorage, CustomOp1, DType, Device, Layout, Result, Shape, Tensor, TensorId, Var};
use parking_lot::Mutex;

use crate::candle::device::Output;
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

/// A variable that only makes candle visit a custom operation. That operation keeps this alive.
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

/// The leaves of one run of a unit.
pub(in crate::candle) struct Leaves {
    pub(in crate::candle) graph: Arc<Graph>,
    pub(in crate::candle) unit: usize,
    pub(in crate::candle) prefix: String,
    /// Later runs have higher ones.
    pub(in crate::candle) serial: u64,
    /// Whether a backward pass has made this run.
    pub(in crate::candle) is_repeat: bool,
    /// The input in the caller's graph, if it needs a gradient.
    pub(in crate::candle) input: Option<Tensor>,
    pub(in crate::candle) anchor: Anchor,
    /// By parameter index, or `None` for the input.
    gradients: Mutex<HashMap<Option<usize>, Tensor>>,
}

impl Leaves {
    pub(in crate::candle) fn new(
        graph: &Arc<Graph>,
        (unit, prefix): (usize, &str),
        input: &Tensor,
        is_repeat: bool,
    ) -> Result<Arc<Self>> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let leaves = Arc::new(Self {
            graph: graph.clone(),
            unit,
            prefix: prefix.to_owned(),
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            is_repeat,
            input: (input.track_op() && input.dtype().is_float()).then(|| input.clone()),
            anchor: Anchor::new(input.device(), Meaning::Run(Weak::new()))?,
            gradients: Mutex::default(),
        });
        ANCHORS.lock().insert(leaves.anchor.0.id(), Meaning::Run(Arc::downgrade(&leaves)));
        Ok(leaves)
    }

    /// The leaf for a parameter or, with `None`, for the input.
    pub(in crate::candle) fn leaf(self: &Arc<Self>, index: Option<usize>, values: Output) -> Result<Tensor> {
        self.anchor.0.to_device(values.device())?.apply_op1(Leaf { leaves: self.clone(), index, values })
    }

    /// The trained parameters that are leaves, and no variables.
    pub(in crate::candle) fn gathered(&self) -> impl Iterator<Item = usize> {
        self.graph.trained_in(self.unit).filter(|&index| !self.graph.specs[index].resident)
    }

    /// Takes out all that has reached a leaf since the last time.
    pub(in crate::candle) fn take_gradient(&self, index: Option<usize>) -> Option<Tensor> {
        self.gradients.lock().remove(&index)
    }

    /// The same for the input. candle panics if an operand that it tracks gets no gradient.
    pub(in crate::candle) fn take_input_gradient(&self) -> Result<Option<Tensor>> {
        self.input.as_ref().map(|input| self.take_gradient(None).map_or_else(|| input.zeros_like(), Ok)).transpose()
    }
}

struct Leaf {
    leaves: Arc<Leaves>,
    index: Option<usize>,
    values: Output,
}

impl CustomOp1 for Leaf {
    fn name(&self) -> &'static str {
        "dist-leaf"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        self.values.cpu()
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        self.values.cuda()
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        let sum = self.leaves.take_gradient(self.index).map_or(Ok(gradient.clone()), |earlier| earlier + gradient)?;
        self.leaves.gradients.lock().insert(self.index, sum.detach());
        Ok(None)
    }
}
