//! What `dist-parallel` needs of a model's tensor ranks and pipeline ranks.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::LocalKey;

use candle_core::{DType, Device, Tensor};
use candle_nn::{Init, VarBuilder};
use dist_collectives::Communicator;

use super::backward::{Anchor, Batch, Meaning, backward};
use super::ddp::Ddp;
use super::unit::Shared;
use crate::layout::{Position, Split};
use crate::{DdpError, Result};

// A `VarBuilder` passes on only a name and a shape, through whatever the user has wrapped it in.
thread_local! {
    /// From a layer to the model that is being built: the whole shape of the tensor that it asks for, and its split.
    static PLACED: RefCell<Option<(Vec<usize>, Split)>> = const { RefCell::new(None) };
    /// From there to the source of the weights.
    static REQUESTED: RefCell<Option<(usize, Range<usize>)>> = const { RefCell::new(None) };
}

fn with<T, R>(key: &'static LocalKey<RefCell<Option<T>>>, value: Option<T>, work: impl FnOnce() -> R) -> R {
    struct Clear<T: 'static>(&'static LocalKey<RefCell<Option<T>>>);
    impl<T> Drop for Clear<T> {
        fn drop(&mut self) {
            self.0.take();
        }
    }
    let _clear = (key.set(value), Clear(key));
    work()
}

pub(super) fn take_placement() -> Option<(Vec<usize>, Split)> {
    PLACED.take()
}

/// For a source of weights: the dimension and the range that are all it need give of the tensor being asked for.
pub fn requested_part() -> Option<(usize, Range<usize>)> {
    REQUESTED.with_borrow(Clone::clone)
}

/// Asks `source` for a tensor of which only `part` is needed. Gives that, and what the source has given.
pub(super) fn read_part(
    source: &VarBuilder,
    (name, whole): (&str, &[usize]),
    (init, dtype): (Init, DType),
    part: Option<(usize, Range<usize>)>,
) -> candle_core::Result<(Tensor, Tensor)> {
    let given = with(&REQUESTED, part.clone(), || source.get_with_hints_dtype(whole, name, init, dtype))?;
    let own = match part.filter(|(dim, range)| given.dims() == whole && range.len() < whole[*dim]) {
        Some((dim, range)) => given.detach().narrow(dim, range.start, range.len())?.force_contiguous()?,
        None => given.clone(),
    };
    Ok((own, given))
}

/// The ranks that share a model's layers.
#[derive(Clone)]
pub struct TensorAxis {
    rank: usize,
    size: usize,
    ranks: Ranks,
}

#[derive(Clone)]
enum Ranks {
    /// They change when a trainer regroups.
    OfModel(Arc<Shared>),
    Fixed(Communicator, Arc<AtomicU64>),
}

impl TensorAxis {
    pub(super) fn of_model(position: Position, shared: Arc<Shared>) -> Self {
        Self { rank: position.tensor_rank(), size: position.layout.tensor, ranks: Ranks::OfModel(shared) }
    }

    /// This rank by itself.
    pub fn alone() -> Self {
        Self::of_model(Position::default(), Arc::default())
    }

    /// All ranks of `comm`, for a model that no `Ddp` trains.
    pub fn new(comm: &Communicator) -> Self {
        Self { rank: comm.rank(), size: comm.world_size(), ranks: Ranks::Fixed(comm.duplicate(), Arc::default()) }
    }

    /// This rank's number among them, and how many they are.
    pub fn place(&self) -> (usize, usize) {
        (self.rank, self.size)
    }

    /// Their communicator, if they are several, and a number that all of them get for this call alone.
    pub fn next_call(&self) -> Result<(Communicator, u64)> {
        let unready = || DdpError::invalid("a split layer cannot run before Ddp::build has returned");
        match &self.ranks {
            Ranks::Fixed(comm, calls) => Ok((comm.clone(), calls.fetch_add(1, Ordering::Relaxed))),
            Ranks::OfModel(shared) => {
                let groups = shared.graph.get().ok_or_else(unready)?.replica.lock().groups.clone();
                Ok((groups.tensor.clone().ok_or_else(unready)?, groups.tensor_calls.fetch_add(1, Ordering::Relaxed)))
            }
        }
    }

    /// This rank's part of the tensor `name`, which has the shape `whole`.
    pub fn get(
        &self,
        vb: &VarBuilder,
        (name, whole): (&str, &[usize]),
        hints: (Init, DType),
        split: Split,
    ) -> Result<Tensor> {
        split.check(&[vb.prefix().as_str(), name].join("."), whole, self.size)?;
        let (own, part) = (split.region(whole, self.rank).shape, (split.dim, split.ranges[self.rank].clone()));
        Ok(match self.ranks {
            _ if self.size == 1 => vb.get_with_hints_dtype(whole, name, hints.0, hints.1)?,
            Ranks::Fixed(..) => read_part(vb, (name, whole), hints, Some(part))?.0,
            Ranks::OfModel(_) => {
                with(&PLACED, Some((whole.to_vec(), split)), || vb.get_with_hints_dtype(own, name, hints.0, hints.1))?
            }
        })
    }
}

impl std::fmt::Debug for TensorAxis {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "tensor rank {} of {}", self.rank, self.size)
    }
}

/// A variable that makes a backward pass visit a function, and that is no stranger to the model.
pub struct GraphAnchor(Anchor);

impl GraphAnchor {
    /// A new one.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self(Anchor::new(device, Meaning::Collective)?))
    }

    /// The variable, which is that for as long as this lives.
    pub fn tensor(&self) -> &Tensor {
        &self.0.0
    }
}

#[doc(hidden)]
impl Ddp {
    /// The model's stages, its device, and the ranks that hold the stages if they are several.
    pub fn pipeline_axis(&self) -> (usize, Device, Option<Communicator>) {
        let groups = self.replica().groups.clone();
        (self.graph.stage_count(), groups.world.device().clone(), groups.pipeline.clone())
    }

    /// [`accumulate`](Self::accumulate) for one stage, whose micro-batch `counts` towards the step unless another has.
    pub fn accumulate_stage(&mut self, root: &Tensor, weight: usize, counts: bool) -> Result<()> {
        backward(&self.graph, root, weight, if counts { Batch::Further } else { Batch::Counted })
    }

    /// Where weights are sharded, gives the other replicas this rank's shares until `is_done`, or until the timeout.
    pub fn serve_until(&mut self, mut is_done: impl FnMut() -> bool) -> Result<()> {
        self.replica().serve_until(&mut is_done)
    }
}
