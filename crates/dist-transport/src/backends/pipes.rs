//! A backend over a user's own transport.

use std::io;

use dist_core::config::Config;
use dist_core::error::Result;
use dist_engine::carrier::pipe::Pipe;
use dist_engine::{Endpoint, Group, PIPES};

use super::blocking::{self, BlockingTransport};
use crate::backend::Backend;

/// A backend over byte pipes that the program supplies, for a network that is neither TCP nor shared memory.
///
/// It has all the behaviour of the built-in ones. Of the [`Config`], it uses the rank, the world size, the timeouts,
/// `reproducible` and `timeline`. Finding and authenticating the peers is the transport's own business, and each rank
/// counts as a host of its own. Survivors can regroup, but no process can join.
/// `examples/own_transport.rs` is a complete one.
#[derive(Debug)]
pub struct PipeBackend(Group);

impl PipeBackend {
    /// How many pipes there are between two ranks. Heartbeats, bulk data and RPC each have one, so that they never
    /// queue behind each other.
    pub const PIPES: usize = PIPES;

    /// Calls `open(peer, index)` for each other rank and each index below [`PIPES`](Self::PIPES), in rising order.
    /// That pipe must lead to the one that the peer got for this rank and the same index.
    ///
    /// Heartbeats start as this returns, so all ranks must get here within the heartbeat timeout of each other.
    pub fn new<P: Pipe>(config: Config, open: impl FnMut(usize, usize) -> io::Result<P>) -> Result<Self> {
        Endpoint::over_pipes(config, open).map(Group::world).map(Self)
    }

    /// Makes the pipes out of a transport that has only a blocking send and receive, with two threads for each peer.
    pub fn from_blocking(config: Config, transport: impl BlockingTransport) -> Result<Self> {
        Self::new(config, blocking::pipes(transport))
    }
}

impl Backend for PipeBackend {
    fn group(&self) -> &Group {
        &self.0
    }
}
