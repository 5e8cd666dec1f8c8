//! Which part of the model a rank has, and the groups of ranks that follow from that.

use std::collections::BTreeSet;
use std::ops::Range;

use dist_collectives::{Collectives, Communicator, share};
use serde::{Deserialize, Serialize};

use super::spec::Spec;
use crate::layout::{Layout, Position};
use crate::{DdpError, Result, Strategy};

/// Which share of each sharded tensor a rank has. Without sharding, it is the only one of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Shard {
    pub(crate) index: usize,
    pub(crate) count: usize,
}

impl Shard {
    /// That of `rank`, among the `ranks` that have one part of the model. Consecutive ones share a copy of it.
    pub(crate) fn new(strategy: Strategy, rank: usize, ranks: usize) -> Self {
        let count = strategy.group_size(ranks);
        Self { index: rank % count, count }
    }

    pub(crate) fn share(self, len: usize) -> Range<usize> {
        share(len, self.index, self.count)
    }

    /// All shards of the copy that this one belongs to.
    pub(crate) fn all(self) -> impl Iterator<Item = Self> {
        (0..self.count).map(move |index| Self { index, ..self })
    }
}

/// The ranks that train a model, by what they have in common. Each group has a channel of its own.
///
/// What is done with gradients, norms and checkpoints follows from these groups, not from any rank's number.
pub(crate) struct Groups<C> {
    pub(crate) world: C,
    /// The ranks that have the same part of the model as this one, unless all have.
    data: Option<C>,
    /// The ranks of this copy that share this rank's layers, and those that hold the other stages, if there are any.
    pub(crate) tensor: Option<Communicator>,
    pub(crate) pipeline: Option<Communicator>,
    /// Counts the calls of split layers.
    #[cfg(feature = "candle")]
    pub(crate) tensor_calls: std::sync::atomic::AtomicU64,
    /// Each set of pipeline ranks that have a parameter in common, if this rank is in it.
    tied: Vec<(Vec<usize>, Communicator)>,
    /// The ranks that hold one copy of this rank's part between them, if it is sharded.
    pub(crate) shards: Option<C>,
    /// The ranks that hold the same shard as this one.
    pub(crate) replicas: C,
    /// All ranks, for checkpoints, which may be written while training goes on.
    pub(crate) checkpoints: Communicator,
}

impl<C: Collectives<Error: Into<DdpError>>> Groups<C> {
    /// Lays the ranks of `comm` out as [`Shard::new`] does. Collective.
    pub(crate) fn new(comm: &C, strategy: Strategy, layout: Layout, specs: &[Spec]) -> Result<Self> {
        let world = comm.duplicate().map_err(Into::into)?;
        let (host, parts) = (world.host(), layout.parts());
        let (rank, ranks) = (host.rank(), host.world_size());
        let (copy, position) = (rank / parts, Position { layout, part: rank % parts });
        let Shard { index, count } = Shard::new(strategy, copy, ranks / parts);
        let split = |color: usize, size| {
            let comm = if size == ranks { comm.duplicate() } else { world.split(color * parts + position.part, rank) };
            comm.map_err(Into::into)
        };
        let shards = (strategy != Strategy::NoShard).then(|| split(copy / count, count)).transpose()?;
        let replicas = split(index, ranks / parts / count)?;
        let data = layout.is_split().then(|| split(0, ranks / parts)).transpose()?;

        let axis = |size: usize, color: usize| (size > 1).then(|| host.split(copy * parts + color, rank)).transpose();
        let tensor = axis(layout.tensor, position.pipeline_rank())?;
        let pipeline = axis(layout.pipeline, position.tensor_rank())?;
        let mut tied = Vec::new();
        for holders in BTreeSet::from_iter(specs.iter().map(|spec| &spec.holders).filter(|holders| holders.len() > 1)) {
            let is_holder = holders.contains(&position.pipeline_rank());
            let comm = pipeline.as_ref().map(|pipeline| pipeline.split(is_holder.into(), rank)).transpose()?;
            tied.extend(comm.filter(|_| is_holder).map(|comm| (holders.clone(), comm)));
        }
        Ok(Self {
            checkpoints: host.duplicate().with_any_thread(true),
            #[cfg(feature = "candle")]
            tensor_calls: 0.into(),
            world,
            data,
            tensor,
            pipeline,
            tied,
            shards,
            replicas,
        })
    }

    /// The ranks that have the same part of the model as this one, and other examples.
    pub(crate) fn data(&self) -> &C {
        self.data.as_ref().unwrap_or(&self.world)
    }

    /// The pipeline ranks that have a parameter, if they are several.
    pub(crate) fn tied(&self, spec: &Spec) -> Option<&Communicator> {
        self.tied.iter().find(|(holders, _)| *holders == spec.holders).map(|(_, comm)| comm)
    }

    /// The groups through which this rank reaches the other parts of its copy.
    pub(crate) fn other_parts(&self) -> impl Iterator<Item = &Communicator> {
        self.tensor.iter().chain(&self.pipeline)
    }

    /// Every group, on host memory.
    pub(crate) fn hosts(&self) -> impl Iterator<Item = &Communicator> {
        self.all().map(C::host).chain(self.other_parts()).chain(self.tied.iter().map(|(_, comm)| comm))
    }

    /// All ranks, on host memory.
    pub(crate) fn host(&self) -> &Communicator {
        self.world.host()
    }

    fn all(&self) -> impl Iterator<Item = &C> {
        self.shards.iter().chain(&self.data).chain([&self.replicas, &self.world])
    }

    /// The ranks that have the same elements of a tensor as this one.
    pub(crate) fn holders(&self, sharded: bool) -> &Communicator {
        if sharded { self.replicas.host() } else { self.data().host() }
    }

    /// On a device, a call that fails spoils its buffers and only a later call says so. This is that call.
    pub(crate) fn synchronize(&self) -> Result<()> {
        self.all().try_for_each(|comm| comm.synchronize().map_err(Into::into))
    }
}
