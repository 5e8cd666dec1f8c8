//! Which part of the model a rank has, and the groups of ranks that follow from that.

use std::ops::Range;

use dist_collectives::{Collectives, Communicator, share};
use serde::{Deserialize, Serialize};

use crate::{DdpError, Result, Strategy};

/// Which share of each sharded tensor a rank has. Without sharding, it is the only one of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Shard {
    pub(crate) index: usize,
    pub(crate) count: usize,
}

impl Shard {
    /// That of `rank`, where consecutive ranks share one copy of the model.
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
    /// The ranks that hold one copy of the model between them, if it is sharded.
    pub(crate) shards: Option<C>,
    /// The ranks that hold the same shard as this one.
    pub(crate) replicas: C,
    /// All ranks, for checkpoints, which may be written while training goes on.
    pub(crate) checkpoints: Communicator,
}

impl<C: Collectives<Error: Into<DdpError>>> Groups<C> {
    /// Lays the ranks of `comm` out as [`Shard::new`] does. Collective.
    pub(crate) fn new(comm: &C, strategy: Strategy) -> Result<Self> {
        let world = comm.duplicate().map_err(Into::into)?;
        let (rank, ranks) = (world.host().rank(), world.host().world_size());
        let Shard { index, count } = Shard::new(strategy, rank, ranks);
        let split = |color, size| if size == ranks { comm.duplicate() } else { world.split(color, rank) };
        let shards = (strategy != Strategy::NoShard).then(|| split(rank / count, count));
        let shards = shards.transpose().map_err(Into::into)?;
        let replicas = split(index, ranks / count).map_err(Into::into)?;
        Ok(Self { checkpoints: world.host().duplicate().with_any_thread(true), world, shards, replicas })
    }

    /// All ranks, on host memory.
    pub(crate) fn host(&self) -> &Communicator {
        self.world.host()
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &C> {
        self.shards.iter().chain([&self.replicas, &self.world])
    }

    /// The ranks that have the same elements of a tensor as this one.
    pub(crate) fn holders(&self, sharded: bool) -> &Communicator {
        if sharded { self.replicas.host() } else { self.host() }
    }

    /// On a device, a call that fails spoils its buffers and only a later call says so. This is that call.
    pub(crate) fn synchronize(&self) -> Result<()> {
        self.all().try_for_each(|comm| comm.synchronize().map_err(Into::into))
    }
}
