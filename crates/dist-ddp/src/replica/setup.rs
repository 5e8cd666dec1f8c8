//! From each rank's own model to one that all ranks share.

use std::sync::Arc;

use dist_collectives::{Collectives, Communicator};

use super::background::Background;
use super::backward::Accumulator;
use super::exchange::Exchange;
use super::model::{buckets, check_same_everywhere};
use super::shards::Shards;
use super::{Parameter, Replica, Role, Spec, gradient_type};
use crate::agree::if_all_succeed;
use crate::buffer::{broadcast, converted};
use crate::hooks::{Averager, LocalSteps};
use crate::seat::Seat;
use crate::trainer::is_joiner;
use crate::{Buffer, DdpError, Options, Result, Strategy};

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
    pub fn new(comm: &B::Comm, parameters: Vec<Parameter<B>>, options: Options) -> Result<Self> {
        let builders = builders(comm.host(), &options)?;
        let alone = (builders.world_size() < comm.host().world_size()).then(|| B::reconnect(comm, &builders));
        Self::with_link(comm.host(), alone.transpose()?.as_ref().unwrap_or(comm), parameters, options)
    }

    /// As [`new`](Self::new), where `link` joins the [`builders`] of `comm`.
    pub(crate) fn with_link(
        comm: &Communicator,
        link: &B::Comm,
        parameters: Vec<Parameter<B>>,
        options: Options,
    ) -> Result<Self> {
        Self::with_loader(comm, link, parameters, options, |spec| {
            Err(DdpError::invalid(format!("parameter `{}` has no values", spec.name)))
        })
    }

    /// The same, but rank 0 gets the parameters that have no values from `load`, one at a time.
    pub(crate) fn with_loader(
        comm: &Communicator,
        link: &B::Comm,
        mut parameters: Vec<Parameter<B>>,
        options: Options,
        load: impl Fn(&Spec) -> Result<B>,
    ) -> Result<Self> {
        let world = Arc::new(link.duplicate().map_err(Into::into)?);
        let (rank, ranks) = (world.host().rank(), world.host().world_size());

        parameters.sort_by(|a, b| a.spec.name.cmp(&b.spec.name));
        let with_role = |Parameter { spec, values }| (Spec { role: spec.role_under(&options), ..spec }, values);
        let (specs, wholes): (Vec<_>, Vec<_>) = parameters.into_iter().map(with_role).unzip();
        check_same_everywhere(world.host(), &specs, &options)?;
        if_all_succeed(world.host(), check(world.host(), &specs, &wholes, &options))?;
        let specs: Arc<[Spec]> = specs.into();

        let (seat, sharded) = (Seat::new(options.strategy, rank, ranks), options.strategy != Strategy::NoShard);
        let mut shares = Vec::new();
        for (spec, whole) in specs.iter().zip(&wholes) {
            let needed = !spec.resident || (sharded && spec.role == Role::Trained);
            if options.fault_tolerant && is_joiner(comm) {
                shares.push(needed.then(|| B::zeros(&world, spec.element_type, &[0])).transpose()?);
                continue;
            }
            let whole = match whole {
                Some(whole) => whole.clone(),
                None => {
                    let fresh = if rank == 0 { load(spec) } else { B::zeros(&world, spec.element_type, &spec.shape) };
                    if_all_succeed(world.host(), fresh)?
                }
            };
            broadcast(&*world, &whole, 0)?;
            let own = whole.slice(seat.share(spec.len()));
            shares.push(needed.then(|| converted(&*world, &own, spec.element_type)).transpose()?);
        }

        let trained = || (0..specs.len()).filter(|&index| specs[index].role == Role::Trained);
        let buckets: Arc<[_]> = buckets(&specs, trained(), gradient_type, options.bucket_bytes).into();
        let whole_weights = trained().filter_map(|index| Some((index, wholes[index].clone()?)));
        let local_steps = LocalSteps::new(&*world, options.hook, whole_weights)?;
        let unconnected = Exchange {
            specs: specs.clone(),
            buckets: buckets.clone(),
            shards: None,
            averager: None,
            world: world.clone(),
            means: Vec::new(),
        };
        let mut replica = Self {
            comm: comm.clone(),
            groups: Vec::new(),
            exchange: Background::new(world.host(), unconnected),
            current: Accumulator::new(specs.len()),
            prefetch: None,
            steps: 0,
            expected_weight: ranks as u64,
            wholes_are_stale: false,
            world,
            options,
            specs,
            buckets,
            seat,
            wholes,
            shares,
            local_steps,
        };
        replica.connect(link)?;
        Ok(replica)
    }

    /// Trains with the ranks of `comm` from now on. Its shares must be those of its seat there. Collective.
    pub(crate) fn reconnect(&mut self, comm: &Communicator) -> Result<()> {
        let link = B::reconnect(&self.world, comm)?;
        (self.comm, self.world) = (comm.clone(), Arc::new(link.duplicate().map_err(Into::into)?));
        self.connect(&link)
    }

    /// Makes the exchange, and with it what a hook remembers, anew.
    fn connect(&mut self, link: &B::Comm) -> Result<()> {
        let (rank, ranks, group_size) = (self.host().rank(), self.host().world_size(), self.seat.group_size);
        // The ranks of `color`, on a channel of their own.
        let split = |color, size| match size == ranks {
            true => link.duplicate().map_err(Into::into),
            false => self.world.split(color, rank).map_err(Into::into),
        };
        let sharded = self.options.strategy != Strategy::NoShard;
        let group = sharded.then(|| split(rank / group_size, group_size)).transpose()?;
        let across_groups = split(self.seat.position, ranks / group_size)?;
        self.groups = group.iter().chain([&across_groups, &*self.world]).map(|comm| comm.host().clone()).collect();

        let (specs, buckets) = (self.specs.clone(), self.buckets.clone());
        let shards =
            |group| Shards::new(group, specs.clone(), self.shares.clone(), buckets.clone(), self.options.bucket_bytes);
        let exchange = Exchange {
            shards: group.map(shards),
            averager: self.local_steps.is_none().then(|| Averager::new(across_groups, self.options.hook)),
            world: self.world.clone(),
            means: vec![None; specs.len()],
            specs,
            buckets,
        };
        let blocked = self.exchange.blocked;
        self.exchange = Background::new(self.world.host(), exchange);
        self.exchange.blocked = blocked;
        Ok(())
    }
}

fn check<B: Buffer>(comm: &Communicator, specs: &[Spec], values: &[Option<B>], options: &Options) -> Result<()> {
    if let Some(twins) = specs.windows(2).find(|pair| pair[0].name == pair[1].name) {
        return Err(DdpError::invalid(format!("two parameters have the name `{}`", twins[0].name)));
    }
    for (Spec { name, shape, .. }, values) in specs.iter().zip(values) {
        if let Some(len) = values.as_ref().map(B::len).filter(|len| *len != shape.iter().product::<usize>()) {
            return Err(DdpError::invalid(format!("parameter `{name}` has the shape {shape:?}, but {len} values")));
        }
    }
    options.check(comm.world_size(), &specs.iter().flat_map(Spec::names).collect::<Vec<_>>())?;
    if !specs.iter().any(|spec| spec.role == Role::Trained) {
        return Err(DdpError::invalid("the model has no trainable parameter: build it before distributing it"));
    }
    Ok(())
}
