//! One rank's part in training a model that is known only as named buffers.
//!
//! A [`Replica`] holds the parts and calls them in order: for a `step`, for a `checkpoint`, and for a `gradient_check`.

mod checkpoint;
#[cfg(feature = "candle")]
mod gradient_check;
mod step;

use std::sync::Arc;
use std::time::Duration;

use dist_collectives::{Collectives, Communicator};
use dist_engine::CallSite;

#[cfg(feature = "candle")]
pub(crate) use gradient_check::check_gradients;
pub(crate) use step::Prepared;

use crate::announce::Call;
use crate::checkpoint::{Locks, Requested};
use crate::context::Context;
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

/// Whether this process has joined a running job, and `comm` is the group that admitted it.
pub(crate) fn is_joiner(comm: &Communicator) -> bool {
    comm.membership().joined.contains(&comm.job_rank())
}

/// The ranks that make a model together: all of `comm`, or a joiner by itself, whose peers are busy training.
pub(crate) fn builders(comm: &Communicator, options: &Options) -> Result<Communicator> {
    if options.fault_tolerant && !is_joiner(comm) && !comm.membership().joined.is_empty() {
        return Err(DdpError::invalid(
            "this group has admitted new ranks, which wait for a running Trainer: leave regrouping to the Trainer",
        ));
    }
    Ok(if options.fault_tolerant && is_joiner(comm) { comm.sub_group(vec![comm.rank()])? } else { comm.clone() })
}

impl<B: Buffer> Replica<B> {
    /// Checks that all ranks have the same parameters and options, and gives them rank 0's values. Collective.
    #[track_caller]
    pub fn new(comm: &B::Comm, parameters: Vec<Parameter<B>>, options: Options) -> Result<Self> {
        let _call = CallSite::enter("Replica::new");
        let builders = builders(comm.host(), &options)?;
        let alone = (builders.world_size() < comm.host().world_size()).then(|| B::reconnect(comm, &builders));
        Self::build(comm.host(), alone.transpose()?.as_ref().unwrap_or(comm), parameters, options, &|spec| {
            Err(DdpError::invalid(format!("parameter `{}` has no values", spec.name)))
        })
    }

    /// As [`new`](Self::new), where `among` joins the [`builders`] of `comm` on the model's device.
    pub(crate) fn build(
        comm: &Communicator,
        among: &B::Comm,
        parameters: Vec<Parameter<B>>,
        options: Options,
        load: &Loader<B>,
    ) -> Result<Self> {
        let has_values = !(options.fault_tolerant && is_joiner(comm));
        let model = Model::distribute(among, parameters, &options, has_values.then_some(load))?;
        let groups = Arc::new(Groups::new(among, options.strategy)?);
        let context = Context::new(comm, !options.fault_tolerant);
        let whole_weights = model.all_trained().map(|(index, values)| (index, values.clone()));
        Ok(Self {
            comm: comm.clone(),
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
        self.groups = Arc::new(Groups::new(&B::reconnect(&self.groups.world, comm)?, self.options.strategy)?);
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

    /// Compares a checksum of each parameter among the ranks that keep a copy of it. Collective.
    #[track_caller]
    pub fn check_replicas(&mut self) -> Result<()> {
        let _call = CallSite::enter("Replica::check_replicas");
        self.begin_call(Call::CheckReplicas)?;
        self.model.check_replicas(&self.groups, |_| true)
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
