//! One rank's part in training a model that is known only as named buffers.
//!
//! A step has three phases, each with its file: `backward` adds up this rank's gradients and sends them off in
//! buckets, `exchange` averages them, and `step` weighs, clips and applies the means. `handover` moves the
//! model to other ranks.

mod background;
mod backward;
mod exchange;
mod handover;
mod model;
mod setup;
mod shards;
mod state;
mod step;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use background::{Background, Job};
use dist_collectives::{Collectives, Communicator, ElementType};
use exchange::Exchange;
pub(crate) use handover::{Progress, Shares};
use model::Bucket;
pub use model::Parameter;
pub(crate) use model::{Role, Spec, gradient_type};
#[cfg(feature = "candle")]
pub(crate) use setup::builders;
use shards::Gathered;
pub use state::OptimizerState;
pub(crate) use step::Prepared;
pub use step::{Step, Update};

use crate::hooks::LocalSteps;
use crate::seat::Seat;
use crate::{Buffer, DdpError, Options, Result, share};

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
    /// All ranks, for the caller's thread only.
    world: Arc<B::Comm>,
    /// A handle on each group that it communicates in.
    groups: Vec<Communicator>,
    options: Options,
    specs: Arc<[Spec]>,
    buckets: Arc<[Bucket]>,
    seat: Seat,
    /// The parameters that this rank keeps whole.
    wholes: Vec<Option<B>>,
    /// Its shares of those that are sharded.
    shares: Vec<Option<B>>,
    /// Whether the shares are newer than the whole copies of the same parameters.
    wholes_are_stale: bool,
    exchange: Background<Exchange<B>>,
    prefetch: Option<(usize, Job<Gathered<B>>)>,
    local_steps: Option<LocalSteps<B>>,
    current: backward::Accumulator<B>,
    steps: u64,
    /// The weight of the last step, over all ranks: the best guess at this one's.
    expected_weight: u64,
}

impl<B: Buffer> Replica<B> {
    /// The parameters' names, sorted.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.specs.iter().map(|spec| spec.name.as_str())
    }

    /// The ranks that train, for calls of your own. Under a [`Trainer`](crate::Trainer) they change between steps.
    pub fn comm(&self) -> &Communicator {
        &self.comm
    }

    /// The steps since the start of training, skipped ones and those before a loaded checkpoint too.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// How long the calling thread has communicated or waited for other ranks. What overlap hid is not counted.
    pub fn communication_time(&self) -> Duration {
        self.exchange.blocked
    }

    /// Waits for all ranks, and meanwhile gives them this rank's shares of the units that they run. Collective.
    pub fn barrier(&mut self) -> Result<()> {
        self.drop_prefetch()?;
        self.exchange.run(|exchange| exchange.shards.as_mut().map_or(Ok(()), |shards| shards.serve()))?;
        self.exchange.timed(|| self.world.host().barrier())?;
        self.synchronize()
    }

    /// On a device, a call that fails spoils its buffers and only a later call says so. This is that call.
    pub(crate) fn synchronize(&mut self) -> Result<()> {
        self.exchange.run(|exchange| exchange.synchronize())
    }

    /// Compares a checksum of each parameter among the ranks that keep a copy of it. Collective.
    pub fn check_replicas(&mut self) -> Result<()> {
        self.barrier()?;
        let checksum = |index: usize| {
            let values = self.wholes[index].as_ref().or(self.shares[index].as_ref());
            values.map_or(Ok(0), |values| values.read(crc32fast::hash))
        };
        let own = (0..self.specs.len()).map(checksum).collect::<Result<Vec<_>>>()?;
        let ranks = self.host().world_size();
        let mut all = vec![0; own.len() * ranks];
        self.host().all_gather(&own, &mut all)?;
        for (index, spec) in self.specs.iter().enumerate() {
            let stride = if spec.resident { 1 } else { self.seat.group_size };
            for first in 0..stride {
                let copies: Vec<_> = (first..ranks).step_by(stride).map(|r| (r, all[r * own.len() + index])).collect();
                if let Some(rank) = odd_one_out(&copies) {
                    return Err(DdpError::Diverged { rank, parameter: spec.name.clone() });
                }
            }
        }
        Ok(())
    }

    pub(crate) fn specs(&self) -> &[Spec] {
        &self.specs
    }

    pub(crate) fn options(&self) -> &Options {
        &self.options
    }

    pub(crate) fn seat(&self) -> Seat {
        self.seat
    }

    pub(crate) fn groups(&self) -> &[Communicator] {
        &self.groups
    }

    pub(crate) fn zeros(&self, element_type: ElementType, len: usize) -> Result<B> {
        B::zeros(&self.world, element_type, &[len])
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

    pub(crate) fn host(&self) -> &Communicator {
        self.world.host()
    }

    /// What this rank's optimizer works on: the parameter, or this rank's share of it. `None` unless it is trained.
    pub(crate) fn trained(&self, index: usize) -> Option<&B> {
        let values = self.shares[index].as_ref().or(self.wholes[index].as_ref());
        values.filter(|_| self.specs[index].role == Role::Trained)
    }

    /// The parameters of `unit` that no rank keeps whole. Starts to gather those of `next`.
    #[cfg_attr(not(feature = "candle"), expect(dead_code, reason = "only candle's models have units"))]
    pub(crate) fn gather(&mut self, unit: usize, next: Option<usize>) -> Result<Gathered<B>> {
        let gathered = match self.prefetch.take_if(|(fetched, _)| *fetched == unit) {
            Some((_, job)) => self.exchange.wait(job)?,
            None => {
                self.drop_prefetch()?;
                self.exchange.run(|exchange| exchange.shards()?.gather(unit))?
            }
        };
        if let Some(next) = next.filter(|_| self.options.overlap) {
            self.prefetch = Some((next, self.exchange.start(move |exchange| exchange.shards()?.gather(next))));
        }
        Ok(gathered)
    }

    fn drop_prefetch(&mut self) -> Result<()> {
        self.prefetch.take().map_or(Ok(()), |(_, job)| self.exchange.wait(job).map(drop))
    }

    /// Of `len` elements that are the same on several ranks, those that this rank checks or saves for them all.
    fn own_part(&self, len: usize, sharded: bool) -> Range<usize> {
        let stride = if sharded { self.seat.group_size } else { 1 };
        share(len, self.host().rank() / stride, self.host().world_size() / stride)
    }
}

/// The rank whose checksum the fewest others have, the highest in a tie, unless all have the same.
fn odd_one_out(copies: &[(usize, u32)]) -> Option<usize> {
    if copies.iter().all(|copy| copy.1 == copies[0].1) {
        return None;
    }
    let votes = |checksum| copies.iter().filter(|copy| copy.1 == checksum).count();
    copies.iter().rev().min_by_key(|copy| votes(copy.1)).map(|copy| copy.0)
}

impl<B: Buffer> std::fmt::Debug for Replica<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Replica")
            .field("comm", &self.comm)
            .field("options", &self.options)
            .field("steps", &self.steps)
            .finish_non_exhaustive()
    }
}
