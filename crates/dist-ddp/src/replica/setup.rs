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
use crate::{Buffer, DdpError, Options, Result, Strategy, share};

impl<B: Buffer> Replica<B> {
    /// Checks that all ranks have the same parameters and options, and gives them rank 0's values. Collective.
    pub fn new(comm: &B::Comm, parameters: Vec<Parameter<B>>, options: Options) -> Result<Self> {
        Self::with_loader(comm, parameters, options, |spec| {
            Err(DdpError::invalid(format!("parameter `{}` has no values", spec.name)))
        })
    }

    /// As [`new`](Self::new), but rank 0 gets the parameters that have no values from `load`, one at a time.
    pub(crate) fn with_loader(
        comm: &B::Comm,
        mut parameters: Vec<Parameter<B>>,
        options: Options,
        load: impl Fn(&Spec) -> Result<B>,
    ) -> Result<Self> {
        let duplicate = || comm.duplicate().map_err(Into::<DdpError>::into);
        let world = Arc::new(duplicate()?);
        let (rank, ranks) = (world.host().rank(), world.host().world_size());

        parameters.sort_by(|a, b| a.spec.name.cmp(&b.spec.name));
        let with_role = |Parameter { spec, values }| (Spec { role: spec.role_under(&options), ..spec }, values);
        let (specs, wholes): (Vec<_>, Vec<_>) = parameters.into_iter().map(with_role).unzip();
        check_same_everywhere(world.host(), &specs, &options)?;
        if_all_succeed(world.host(), check(world.host(), &specs, &wholes, &options))?;
        let specs: Arc<[Spec]> = specs.into();

        let group_size = match options.strategy {
            Strategy::NoShard => 1,
            Strategy::ShardGradOp | Strategy::FullShard => ranks,
            Strategy::HybridShard { group_size } => group_size,
        };
        let sharded = options.strategy != Strategy::NoShard;
        let mut shares = Vec::new();
        for (spec, whole) in specs.iter().zip(&wholes) {
            let whole = match whole {
                Some(whole) => whole.clone(),
                None => {
                    let fresh = if rank == 0 { load(spec) } else { B::zeros(&world, spec.element_type, &spec.shape) };
                    if_all_succeed(world.host(), fresh)?
                }
            };
            broadcast(&*world, &whole, 0)?;
            let own = whole.slice(share(spec.len(), rank % group_size, group_size));
            let needed = !spec.resident || (sharded && spec.role == Role::Trained);
            shares.push(needed.then(|| converted(&*world, &own, spec.element_type)).transpose()?);
        }

        let trained = || (0..specs.len()).filter(|&index| specs[index].role == Role::Trained);
        let buckets: Arc<[_]> = buckets(&specs, trained(), gradient_type, options.bucket_bytes).into();
        let whole_weights = trained().filter_map(|index| Some((index, wholes[index].clone()?)));
        let local_steps = LocalSteps::new(&*world, options.hook, whole_weights)?;

        // The ranks of `color`, on a channel of their own.
        let split =
            |color, size| if size == ranks { duplicate() } else { world.split(color, rank).map_err(Into::into) };
        let group = sharded.then(|| split(rank / group_size, group_size)).transpose()?;
        let across_groups = split(rank % group_size, ranks / group_size)?;
        let shards =
            group.map(|group| Shards::new(group, specs.clone(), shares.clone(), buckets.clone(), options.bucket_bytes));
        let exchange = Exchange {
            specs: specs.clone(),
            buckets: buckets.clone(),
            shards,
            averager: local_steps.is_none().then(|| Averager::new(across_groups, options.hook)),
            world: world.clone(),
            means: vec![None; specs.len()],
        };
        Ok(Self {
            exchange: Background::new(world.host(), exchange),
            current: Accumulator::new(specs.len()),
            prefetch: None,
            steps: 0,
            expected_weight: ranks as u64,
            world,
            options,
            specs,
            buckets,
            group_size,
            wholes,
            shares,
            local_steps,
        })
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
