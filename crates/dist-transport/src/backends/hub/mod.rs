//! The simulator's network and hosts, which connect endpoints in one process.
//!
//! Each rank has the engine's own `Watch`, which finds out from its pipes and its clock what has happened. Only what
//! lies beneath that is simulated: connections, the kernel's word on processes, start-up, and time.

mod connection;
mod faults;
mod lobby;
mod port;
mod scheduler;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

pub use connection::Connection;
use connection::{Key, Queues};
use faults::Faults;
pub(crate) use faults::{Fault, Kind, Script};
use lobby::Lobby;
use parking_lot::Mutex;
use port::Port;
use scheduler::Scheduler;

use crate::agreement::View;
use crate::config::{Config, Transport};
use crate::engine::{Endpoint, Group, Monitor, Patience};
use crate::error::Result;
use crate::net::Roster;
use crate::table::Table;

pub(crate) struct Hub {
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
    script: Script,
    faults: Mutex<Faults>,
    scheduler: Arc<Scheduler>,
    lobby: Lobby,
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
    shunned_by: Mutex<Vec<usize>>,
}

impl Hub {
    /// Makes the job's first ranks.
    pub(crate) fn start(config: &Config, hosts: Option<&[usize]>, script: Script) -> Result<(Arc<Self>, Vec<Group>)> {
        let config = Config { rank: 0, report_fd: None, exits_fd: None, ..config.clone() };
        config.validate_local()?;
        let count = config.world_size;
        let hosts = hosts.map_or_else(|| vec![0; count], <[usize]>::to_vec);
        let (half_open, opened, faults, scheduler, lobby) = Default::default();
        let (ranks, count) = (Table::new(count), count.into());
        let hub = Arc::new(Self { config, hosts, ranks, count, half_open, opened, script, faults, scheduler, lobby });
        let ranks = hub.count();
        let shared = (0..ranks).map(|rank| hub.shared(rank)).collect();
        let roster = Arc::new(Roster::new(hub.hosts.clone(), shared, vec![false; ranks]));
        let view = Arc::new(View::first(ranks));
        let groups: Vec<_> = (0..ranks).map(|rank| hub.add(rank, rank, &view, &roster)).collect::<Result<_>>()?;
        groups.iter().for_each(|group| group.endpoint().await_shun_addresses());
        (0..ranks).for_each(|rank| hub.ranks[rank].has_started.store(true, SeqCst));
        Ok((hub, groups))
    }

    fn shared(&self, first_rank: usize) -> Option<usize> {
        (self.config.transport != Transport::Tcp).then_some(self.hosts[first_rank])
    }

    fn add(self: &Arc<Self>, rank: usize, beside: usize, view: &Arc<View>, roster: &Arc<Roster>) -> Result<Group> {
        let config = Config { rank, world_size: view.next_rank, ..self.config.clone() };
        let monitor = Monitor::new(view.next_rank, self.scheduler.waker(rank));
        let endpoint = Endpoint::new(config, Arc::clone(roster), Arc::clone(view), Patience::SIMULATED, monitor)?;
        endpoint.monitor.set_fabric(Box::new(Port { hub: Arc::clone(self), rank }));
        self.ranks[rank].beside.store(beside, SeqCst);
        self.ranks[rank].endpoint.get_or_init(|| Arc::downgrade(&endpoint));
        self.count.fetch_max(rank + 1, SeqCst);
        for &peer in view.ranks.iter().filter(|&&peer| peer != rank) {
            endpoint.monitor.attach(peer, self.pipe(rank, peer, Connection::Control));
        }
        let group = Group::world(Arc::clone(&endpoint));
        self.watch(endpoint)?;
        Ok(group)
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
