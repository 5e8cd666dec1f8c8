//! Starting a real rank, and the thread that does its background work.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use dist_core::config::Config;
use dist_core::error::{Result, TransportError};
use dist_core::membership::View;
use dist_core::process::clock::{TICK, Ticker};
use dist_core::process::{at_exit, spawn_service};
use dist_core::topology::Topology;

use super::Endpoint;
use super::fabric::Fabric;
use super::leaving::LeaveGuard;
use super::monitor::Monitor;
use super::monitor_handle::MonitorHandle;
use crate::backoff::SpinPolicy;
use crate::carrier::pipe::Pipe;
use crate::carrier::{Carrier, Stream};
use crate::event_count::EventCount;
use crate::lane::Lane;

impl Endpoint {
    /// Starts a real rank as a member of `view`. `connect` attaches the pipes and links that there are so far.
    pub fn start(
        config: Config,
        topology: Topology,
        view: View,
        connect: impl FnOnce(&Arc<Self>, &Arc<MonitorHandle>) -> Result<Option<Box<dyn Fabric>>>,
    ) -> Result<LeaveGuard> {
        let signal = Arc::new(EventCount::default());
        let monitor = MonitorHandle::new(view.next_rank, Arc::clone(&signal).into());
        let spin_policy =
            if topology.oversubscribed[config.rank] { SpinPolicy::OVERSUBSCRIBED } else { SpinPolicy::DEDICATED };
        let endpoint = Self::new(config, Arc::new(topology), Arc::new(view), spin_policy, Arc::clone(&monitor))?;
        let fabric = connect(&endpoint, &monitor)?;
        let may_have_peers = fabric.is_some() || endpoint.view().ranks.len() > 1;
        fabric.into_iter().for_each(|fabric| monitor.set_fabric(fabric));
        let leave_guard = LeaveGuard(Arc::clone(&endpoint));
        if may_have_peers {
            let (polled, ticker) = (Monitor::new(Arc::clone(&endpoint), Instant::now()), Ticker::start());
            let thread = spawn_service("dist-monitor", move || drive(polled, &signal, &ticker));
            *monitor.thread.lock() = Some(thread.map_err(|error| TransportError::io("start a thread", error))?);
            at_exit(&endpoint);
            endpoint.await_exclusion_addresses();
        }
        Ok(leave_guard)
    }

    /// Starts a rank with no fabric, whose connections are all that `open(peer, index)` gives.
    pub fn over_pipes<P: Pipe>(
        mut config: Config,
        mut open: impl FnMut(usize, usize) -> io::Result<P>,
    ) -> Result<LeaveGuard> {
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
        Self::start(config, topology, view, |endpoint, monitor| {
            control.into_iter().for_each(|(peer, pipe)| monitor.attach(peer, pipe));
            for (peer, lane, pipe) in data {
                endpoint.attach(peer, lane, Ok(Carrier::Stream(Stream::new(pipe, endpoint.max_piece()))));
            }
            endpoint.share_job_id();
            Ok(None)
        })
    }
}

/// The thread of a real rank.
fn drive(mut monitor: Monitor, signal: &EventCount, ticker: &Ticker) {
    let mut waiter = signal.listen();
    while let Some(wake) = monitor.poll(Instant::now()) {
        waiter.sleep(Some(wake.min(Instant::now() + TICK)));
        ticker.tick();
    }
}
