//! One rank's part in training a model that is known only as named buffers.
//!
//! A [`Replica`] holds the parts and calls them in order: for its `set_up`, for a `step`, for a `checkpoint`, and for a `gradient_check`.

mod checkpoint;
#[cfg(feature = "candle")]
mod gradient_check;
pub(crate) mod members;
pub(crate) mod set_up;
mod step;

use std::sync::Arc;
use std::time::Duration;

use dist_collectives::{Collectives, Communicator};
use dist_engine::CallSite;

#[cfg(feature = "candle")]
pub(crate) use gradient_check::check_gradients;
use set_up::Start;
pub(crate) use step::Prepared;

use crate::announce::Call;
use crate::checkpoint::{Locks, Requested};
use crate::context::Context;
use crate::layout::Position;
use crate::model::{Groups, Loader, Model, Snapshot, Spec};
use crate::reduce::{LocalSgd, Reducer};
use crate::step::{Skips, Verifier};
use crate::{Buffer, DdpError, Options, Parameter, Result};

/// The framework-free core of training: one rank's replica, or shard, of a model.
///
/// The adapters for candle and Burn are built on it. Use it directly with gradients from anywhere else. Lists of
/// gradients are in the order of [`names`](Self::names).
///
/// ```
/// # fn run(comm: &dist_collectives::Communicator) -> dist_ddp::Result<()> {
/// use dist_ddp::{Buffer, HostBuffer, Options, Parameter, Replica};
///
/// let weights = HostBuffer::from(vec![1.0f32, 2.0]);
/// let mut replica = Replica::new(comm, vec![Parameter::new("w", &[2], weights)], Options::default())?;
///
/// let (examples, loss, gradient) = (16, 0.25, HostBuffer::from(vec![0.5f32, -0.5]));
/// gradient.scale(replica.loss_scale(examples))?;
/// replica.accumulate(vec![Some(gradient)], loss, examples)?;
/// replica.finish_step(0.1, |rate, updates| {
///     updates.iter().try_for_each(|update| update.values.add_scaled(-rate, &update.gradient))
/// })?;
/// # Ok(()) }
/// ```
pub struct Replica<B: Buffer> {
    /// All ranks, for the user's own calls.
    comm: Communicator,
    pub(crate) start: Start,
    pub(crate) options: Options,
    pub(crate) context: Arc<Context>,
    pub(crate) groups: Arc<Groups<B::Comm>>,
    pub(crate) model: Model<B>,
    pub(crate) reducer: Reducer<B>,
    pub(crate) local_sgd: Option<LocalSgd<B>>,
    /// The model's buffers before the step in progress.
    pub(crate) snapshot: Snapshot<B>,
    pub(crate) skips: Skips,
    pub(crate) verifier: Verifier,
    /// What the program has asked for when it resumed, or made its trainer.
    pub(crate) requested: Requested,
    /// Whether the ranks are known to save states of their own.
    states_differ: bool,
    /// Gives the frozen weights again, where a checkpoint has left them out.
    pub(crate) frozen_source: Option<Box<SharedLoader<B>>>,
    pub(crate) locks: Locks,
}

type SharedLoader<B> = dyn Fn(&Spec) -> Result<B> + Send + Sync;

/// Something that holds a replica, and lends it between two runs of the user's code.
pub(crate) trait HasReplica<B: Buffer> {
    fn with_replica<R>(&mut self, work: impl FnOnce(&mut Replica<B>) -> R) -> R;
}

/// The ranks that check a model together before [`Replica::build`]: all of `comm`, or each by itself if ranks may be lost.
#[cfg(any(feature = "candle", feature = "burn"))]
pub(crate) fn builders(comm: &Communicator, options: &Options) -> Result<Communicator> {
    Ok(if options.fault_tolerant && comm.world_size() > 1 { comm.sub_group(vec![comm.rank()])? } else { comm.clone() })
}

/// This rank's part of a model that is made on `comm`. A joiner is told by the other ranks. Collective.
#[cfg(feature = "candle")]
pub(crate) fn position(comm: &Communicator, options: &Options) -> Result<Position> {
    let (layout, membership) = (options.layout(), comm.membership());
    // A job that has lost or gained ranks may have some to spare.
    let has_changed = options.fault_tolerant && !(membership.left.is_empty() && membership.joined.is_empty());
    let ranks = if has_changed { layout.parts().max(1) } else { comm.world_size() };
    crate::agree::if_all_succeed(&builders(comm, options)?, layout.check(ranks))?;
    if options.fault_tolerant && members::is_joiner(comm) {
        return Ok(Position { layout, part: members::assign_parts(comm, layout, None)?[comm.rank()] });
    }
    Ok(Position { layout, part: comm.rank() % layout.parts() })
}

impl<B: Buffer> Replica<B> {
    /// Checks that all ranks have the same parameters and options, and gives them rank 0's values. Collective.
    #[track_caller]
    pub fn new(comm: &B::Comm, parameters: Vec<Parameter<B>>, options: Options) -> Result<Self> {
        let _call = CallSite::enter("Replica::new");
        Self::build(comm.host(), comm, parameters, (options, Position::default()), &|spec| {
            Err(DdpError::invalid(format!("parameter `{}` has no values", spec.name)))
        })
    }

    /// As [`new`](Self::new), where `among` joins the [`builders`] of `comm` on the model's device.
    pub(crate) fn build(
        comm: &Communicator,
        among: &B::Comm,
        parameters: Vec<Parameter<B>>,
        (options, position): (Options, Position),
        load: &Loader<B>,
    ) -> Result<Self> {
        if options.layout() != position.layout {
            return Err(DdpError::invalid("Options::tensor and Options::pipeline need a model that Ddp::build makes"));
        }
        let (job, (model, groups), start) = if options.fault_tolerant {
            set_up::distribute(comm, among, parameters, (&options, position), load)?
        } else {
            (comm.clone(), Model::distribute(among, parameters, (&options, position), Some(load))?, Start::default())
        };
        let (groups, context) =
            (Arc::new(groups), Context::new(comm, position.layout.parts(), !options.fault_tolerant));
        if job.membership().generation != comm.membership().generation {
            context.regroup(&job);
        }
        let whole_weights = model.all_trained().map(|(index, values)| (index, values.clone()));
        Ok(Self {
            comm: job,
            start,
            reducer: Reducer::new(&model, &groups, &options, &context, None)?,
            local_sgd: LocalSgd::new(&groups.world, options.hook, whole_weights)?,
            snapshot: Snapshot::new(&groups.world, &model)?,
            skips: Skips::default(),
            verifier: Verifier::default(),
            requested: Requested::default(),
            states_differ: false,
            frozen_source: None,
            locks: Locks::default(),
            options,
            context,
            groups,
            model,
        })
    }

    /// Trains with the ranks of `comm` from now on. Its shares must be those of its shard there. Collective.
    pub(crate) fn reconnect(&mut self, comm: &Communicator) -> Result<()> {
        self.comm = comm.clone();
        self.context.regroup(comm);
        let world = B::reconnect(&self.groups.world, comm)?;
        self.groups = Arc::new(Groups::new(&world, self.options.strategy, self.options.layout(), &self.model.specs)?);
        self.reducer = Reducer::new(&self.model, &self.groups, &self.options, &self.context, Some(&self.reducer))?;
        Ok(())
    }

    /// The parameters' names, sorted.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.model.specs.iter().map(|spec| spec.name.as_str())
    }

    /// The ranks that train, for calls of your own. Under a [`Trainer`](crate::Trainer) they change between steps.
    pub fn comm(&self) -> &Communicator {
        &self.comm
    }

    /// The steps since the start of training, skipped ones and those before a loaded checkpoint too.
    pub fn steps(&self) -> u64 {
        self.reducer.progress.steps
    }

    /// How long the calling thread has communicated or waited for other ranks. What overlap hid is not counted.
    pub fn communication_time(&self) -> Duration {
        self.reducer.communication_time()
    }

    /// Waits for all ranks, and meanwhile gives them this rank's shares of the units that they run. Collective.
    #[track_caller]
    pub fn barrier(&mut self) -> Result<()> {
        let _call = CallSite::enter("Replica::barrier");
        self.begin_call(Call::Barrier)
    }

    /// The mean over the ranks that train, while this one serves its shares. Collective.
    #[cfg(any(feature = "burn", feature = "candle"))]
    pub(crate) fn weighted_mean(&mut self, value: f64, weight: usize) -> Result<f64> {
        let announced = self.reducer.announce(Call::WeightedMean, [value.to_bits(), weight as u64])?;
        self.synchronize()?;
        Ok(crate::coordination::mean_of(announced.numbers.into_iter().flatten()))
    }

    /// Compares a checksum of each parameter among the ranks that keep a copy of it. Collective.
    #[track_caller]
    pub fn check_replicas(&mut self) -> Result<()> {
        let _call = CallSite::enter("Replica::check_replicas");
        self.begin_call(Call::CheckReplicas)?;
        self.model.check_replicas(&self.groups, |_| true)
    }

    /// Where weights are sharded, gives the other ranks this one's shares until `is_done`, or until the timeout.
    ///
    /// A rank that waits for another stage must: that stage may be waiting for a rank that needs those shares.
    #[cfg(feature = "candle")]
    pub(crate) fn serve_until(&mut self, is_done: &mut dyn FnMut() -> bool) -> Result<()> {
        use dist_core::process::clock;
        if !self.options.strategy.shards_weights() || self.model.shard.count == 1 {
            return Ok(());
        }
        let deadline = clock::after(self.comm.backend().group().config().timeout);
        loop {
            // The tensor ranks must take part in the same transfers, or one could wait in a layer for another.
            let own = u8::from(is_done() || clock::now() >= deadline);
            let agree = |tensor: &Communicator| tensor.allreduce_scalar(own, dist_collectives::ReduceOp::Min);
            if self.groups.tensor.as_ref().map_or(Ok(own), agree)? == 1 {
                return Ok(());
            }
            self.reducer.serve_once()?;
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// Waits until all ranks are in `call`, and all their transfers have ended well.
    pub(crate) fn begin_call(&mut self, call: Call) -> Result<()> {
        self.reducer.announce(call, [0; 2])?;
        self.synchronize()
    }

    pub(crate) fn synchronize(&mut self) -> Result<()> {
        self.reducer.communicate(|| self.groups.synchronize())
    }

    /// Refuses a call that would change or save the model behind a trainer's back.
    pub(crate) fn check_no_trainer(&self, call: &str) -> Result<()> {
        match self.options.fault_tolerant {
            true => {
                Err(DdpError::invalid(format!("`{call}` is not for a fault-tolerant model: its Trainer does that")))
            }
            false => Ok(()),
        }
    }
}

impl<B: Buffer> std::fmt::Debug for Replica<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Replica")
            .field("comm", &self.comm)
            .field("options", &self.options)
            .field("steps", &self.steps())
            .finish_non_exhaustive()
    }
}
