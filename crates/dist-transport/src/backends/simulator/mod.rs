//! The simulator's network and hosts, which connect endpoints in one process.
//!
//! Each rank has the engine's own `Monitor`, which finds out from its pipes and its clock what has happened. Only what
//! lies beneath that is simulated: connections, the kernel's word on processes, start-up, and time.

pub(crate) mod backend;
mod connection;
mod fabric;
mod faults;
mod join_queue;
mod scheduler;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use dist_core::config::{Config, Transport};
use dist_core::error::Result;
use dist_core::membership::View;
use dist_core::topology::Topology;
use dist_engine::{Endpoint, Group, LeaveGuard, MonitorHandle, SpinPolicy, Table};
use parking_lot::Mutex;

pub use connection::Connection;
use connection::{Key, Queues};
use fabric::SimulatedFabric;
use faults::Faults;
pub(crate) use faults::{Fault, FaultPlan, Kind};
use join_queue::JoinQueue;
use scheduler::Scheduler;

pub(crate) struct Network {
    config: Config,
    /// The host of each of the job's first ranks.
    hosts: Vec<usize>,
    /// By job rank, up to `count`.
    ranks: Table<Rank>,
    count: AtomicUsize,
    /// Connections of which only one end has been taken.
    half_open: Mutex<HashMap<Key, Arc<Queues>>>,
    /// The data links that have been asked for.
    opened: Mutex<HashSet<Key>>,
    plan: FaultPlan,
    faults: Mutex<Faults>,
    scheduler: Arc<Scheduler>,
    join_queue: JoinQueue,
}

#[derive(Default)]
struct Rank {
    endpoint: OnceLock<Weak<Endpoint>>,
    /// The first rank whose host and side of a partition it shares.
    beside: AtomicUsize,
    /// Its program has its first group, so its pieces count.
    has_started: AtomicBool,
    pieces: AtomicU64,
    /// Its process is gone, though its closure may run on.
    has_ended: AtomicBool,
    connections: Mutex<Vec<Arc<Queues>>>,
    excluded_by: Mutex<Vec<usize>>,
}

impl Network {
    /// Makes the job's first ranks.
    pub(crate) fn start(config: &Config, hosts: Option<&[usize]>, plan: FaultPlan) -> Result<(Arc<Self>, Vec<Group>)> {
        let config = Config { rank: 0, report_fd: None, exits_fd: None, ..config.clone() };
        config.validate_local()?;
        let count = config.world_size;
        let hosts = hosts.map_or_else(|| vec![0; count], <[usize]>::to_vec);
        let (half_open, opened, faults, scheduler, join_queue) = Default::default();
        let (ranks, count) = (Table::new(count), count.into());
        let network =
            Arc::new(Self { config, hosts, ranks, count, half_open, opened, plan, faults, scheduler, join_queue });
        let ranks = network.count();
        let shared = (0..ranks).map(|rank| network.shared(rank)).collect();
        let topology = Arc::new(Topology::new(network.hosts.clone(), shared, vec![false; ranks]));
        let view = Arc::new(View::first(ranks));
        let groups: Vec<_> = (0..ranks)
            .map(|rank| network.add(rank, rank, &view, &topology).map(Group::world))
            .collect::<Result<_>>()?;
        groups.iter().for_each(|group| group.endpoint().await_exclusion_addresses());
        (0..ranks).for_each(|rank| network.ranks[rank].has_started.store(true, SeqCst));
        Ok((network, groups))
    }

    fn shared(&self, first_rank: usize) -> Option<usize> {
        (self.config.transport != Transport::Tcp).then_some(self.hosts[first_rank])
    }

    fn add(
        self: &Arc<Self>,
        rank: usize,
        beside: usize,
        view: &Arc<View>,
        topology: &Arc<Topology>,
    ) -> Result<LeaveGuard> {
        let config = Config { rank, world_size: view.next_rank, ..self.config.clone() };
        let monitor = MonitorHandle::new(view.next_rank, self.scheduler.waker(rank));
        let endpoint = Endpoint::new(config, Arc::clone(topology), Arc::clone(view), SpinPolicy::SIMULATED, monitor)?;
        endpoint.monitor.set_fabric(Box::new(SimulatedFabric { network: Arc::clone(self), rank }));
        self.ranks[rank].beside.store(beside, SeqCst);
        self.ranks[rank].endpoint.get_or_init(|| Arc::downgrade(&endpoint));
        self.count.fetch_max(rank + 1, SeqCst);
        for &peer in view.ranks.iter().filter(|&&peer| peer != rank) {
            endpoint.monitor.attach(peer, self.pipe(rank, peer, Connection::Control));
        }
        let leave_guard = LeaveGuard(Arc::clone(&endpoint));
        self.start_monitor(endpoint)?;
        Ok(leave_guard)
    }

    fn has_ended(&self, rank: usize) -> bool {
        self.ranks[rank].has_ended.load(SeqCst)
    }

    fn endpoint(&self, rank: usize) -> Option<Arc<Endpoint>> {
        self.ranks[rank].endpoint.get()?.upgrade().filter(|_| !self.has_ended(rank))
    }

    fn endpoints(&self) -> impl Iterator<Item = (usize, Arc<Endpoint>)> {
        (0..self.count()).filter_map(|rank| Some((rank, self.endpoint(rank)?)))
    }

    /// How many ranks there have been.
    pub(crate) fn count(&self) -> usize {
        self.count.load(SeqCst)
    }

    fn beside(&self, rank: usize) -> usize {
        self.ranks[rank].beside.load(SeqCst)
    }
}
