//! A backend over a user's own transport.

use std::io;

use super::blocking::{self, BlockingTransport};
use crate::agreement::View;
use crate::backend::Backend;
use crate::carrier::pipe::Pipe;
use crate::carrier::{Carrier, Stream};
use crate::config::Config;
use crate::engine::{Group, Lane, MonitorHandle};
use crate::error::{Result, TransportError};
use crate::net::Topology;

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
    pub const PIPES: usize = 3;

    /// Calls `open(peer, index)` for each other rank and each index below [`PIPES`](Self::PIPES), in rising order.
    /// That pipe must lead to the one that the peer got for this rank and the same index.
    ///
    /// Heartbeats start as this returns, so all ranks must get here within the heartbeat timeout of each other.
    pub fn new<P: Pipe>(mut config: Config, mut open: impl FnMut(usize, usize) -> io::Result<P>) -> Result<Self> {
        config.validate_local()?;
        config.report_fd = None;
        let (mut control, mut data) = (Vec::new(), Vec::new());
        for peer in 0..config.world_size {
            let mut open = |index| match open(peer, index) {
                Ok(pipe) => Ok(Box::new(pipe) as Box<dyn Pipe>),
                Err(error) => Err(TransportError::NoConnection { rank: peer, reason: error.to_string() }),
            };
            if peer == config.rank {
                continue;
            }
            control.push((peer, open(0)?));
            for lane in Lane::ALL {
                data.push((peer, lane, open(1 + lane as usize)?));
            }
        }
        let (topology, view) = (Topology::apart(config.world_size), View::first(config.world_size));
        let group = MonitorHandle::start(config, topology, view, |endpoint, monitor| {
            control.into_iter().for_each(|(peer, pipe)| monitor.attach(peer, pipe));
            for (peer, lane, pipe) in data {
                endpoint.attach(peer, lane, Ok(Carrier::Stream(Stream::new(pipe, endpoint.max_piece()))));
            }
            endpoint.share_job_id();
            Ok(None)
        });
        group.map(Self)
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
