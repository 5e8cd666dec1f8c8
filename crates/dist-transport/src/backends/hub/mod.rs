//! The simulator's network, which connects endpoints in one process.

mod faults;
mod lobby;
mod port;

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

pub(crate) use faults::{Fault, Kind, Script};
use lobby::Lobby;
use parking_lot::{Mutex, RwLock};
use port::Port;

use crate::agreement::View;
use crate::config::{Config, Transport};
use crate::engine::{Endpoint, Group, Lane, Patience};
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
    /// Links by their lower rank, higher rank and lane.
    opened: Mutex<HashSet<(usize, usize, Lane)>>,
    /// The sides of each partition so far.
    partitions: RwLock<Vec<Vec<usize>>>,
    script: Script,
    lobby: Lobby,
}

#[derive(Default)]
struct Rank {
    endpoint: OnceLock<Weak<Endpoint>>,
    /// The first rank whose host and side of a partition it shares.
    beside: AtomicUsize,
    pieces: AtomicU64,
    has_crashed: AtomicBool,
    has_stopped: AtomicBool,
}

impl Hub {
    /// Makes the job's first ranks.
    pub(crate) fn start(config: &Config, hosts: Option<&[usize]>, script: Script) -> Result<(Arc<Self>, Vec<Group>)> {
        let config = Config { rank: 0, report_fd: None, ..config.clone() };
        config.validate_local()?;
        let ranks = config.world_size;
        let hosts = hosts.map_or_else(|| vec![0; ranks], <[usize]>::to_vec);
        let (count, opened, partitions, lobby) = Default::default();
        let hub = Arc::new(Self { config, hosts, ranks: Table::new(ranks), count, opened, partitions, script, lobby });
        let shared = (0..ranks).map(|rank| hub.shared(rank)).collect();
        let roster = Arc::new(Roster::new(hub.hosts.clone(), shared, vec![false; ranks]));
        let view = Arc::new(View::first(ranks));
        let groups = (0..ranks).map(|rank| hub.add(rank, rank, &view, &roster)).collect::<Result<_>>()?;
        Ok((hub, groups))
    }

    fn shared(&self, first_rank: usize) -> Option<usize> {
        (self.config.transport != Transport::Tcp).then_some(self.hosts[first_rank])
    }

    fn add(self: &Arc<Self>, rank: usize, beside: usize, view: &Arc<View>, roster: &Arc<Roster>) -> Result<Group> {
        let config = Config { rank, world_size: view.next_rank, ..self.config.clone() };
        let port = Box::new(Port { hub: Arc::clone(self), rank });
        let endpoint =
            Arc::new(Endpoint::new(config, Arc::clone(roster), Arc::clone(view), Patience::SIMULATED, port)?);
        self.ranks[rank].beside.store(beside, SeqCst);
        self.ranks[rank].endpoint.get_or_init(|| Arc::downgrade(&endpoint));
        self.count.fetch_max(rank + 1, SeqCst);
        Ok(Group::world(endpoint))
    }

    fn endpoint(&self, rank: usize) -> Option<Arc<Endpoint>> {
        self.ranks[rank].endpoint.get()?.upgrade().filter(|_| !self.ranks[rank].has_stopped.load(SeqCst))
    }

    fn endpoints(&self) -> impl Iterator<Item = (usize, Arc<Endpoint>)> {
        (0..self.count.load(SeqCst)).filter_map(|rank| Some((rank, self.endpoint(rank)?)))
    }

    /// How many ranks there have been.
    pub(crate) fn count(&self) -> usize {
        self.count.load(SeqCst)
    }

    fn beside(&self, rank: usize) -> usize {
        self.ranks[rank].beside.load(SeqCst)
    }
}
