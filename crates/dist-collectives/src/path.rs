//! How a call's bytes move within a host. Each rank chooses for itself, and no choice changes a result.

use std::sync::Arc;

use dist_engine::{Arena, Group, Tuner};

use crate::Operation;
use crate::memory::Buffers;

/// Below this many bytes, a loan's acknowledgement takes longer than the copy that it saves.
const LEAST_LENT: usize = 16 << 10;
/// Below this many bytes, an output fits in any processor's cache.
const LEAST_STREAMED: usize = 4 << 20;

#[derive(Clone, Copy, Default)]
pub(crate) struct Path {
    /// Pieces travel by reference where they can.
    pub(crate) lends: bool,
    /// The output is written around the cache.
    pub(crate) bypasses_cache: bool,
}

/// Chooses the paths of one communicator's calls.
pub(crate) struct Paths {
    tuner: Tuner,
    arena: Arc<Arena>,
    single_copy: Option<bool>,
    /// The fewest bytes for which there is a choice.
    least_bytes: usize,
}

impl Paths {
    pub(crate) fn new(group: &Group) -> Self {
        Self {
            tuner: Tuner::default(),
            arena: Arc::clone(&group.endpoint().arena),
            single_copy: group.config().single_copy,
            least_bytes: if group.shares_memory() { LEAST_LENT } else { usize::MAX },
        }
    }

    #[inline]
    pub(crate) fn choose(&mut self, operation: Operation, buffers: &Buffers<'_>) -> Path {
        let bytes = buffers.bytes();
        if bytes < self.least_bytes { Path::default() } else { self.tune(operation, bytes, buffers.source()) }
    }

    fn tune(&mut self, operation: Operation, bytes: usize, source: usize) -> Path {
        use Operation::*;
        let is_shared = self.arena.contains(source);
        // The others read their output, so it is in the cache by the time it is written.
        let only_writes = matches!(operation, Broadcast | AllGather | Gather | Scatter | ReduceScatter | AllToAll);
        let ways = if self.single_copy.is_some() { 1 } else { 2 };
        let options = if only_writes && bytes >= LEAST_STREAMED { 2 * ways } else { ways };
        let option = self.tuner.choose(2 * operation as u8 + u8::from(is_shared), bytes, options);
        // Reading through the kernel is seldom the faster way, and reading a mapped buffer mostly is.
        Path {
            lends: self.single_copy.unwrap_or(is_shared == option.is_multiple_of(2)),
            bypasses_cache: option >= ways,
        }
    }

    /// Is called when the plan has been run.
    #[inline]
    pub(crate) fn end(&mut self) {
        self.tuner.end();
    }
}
