//! Ranks in one process: the real engine over pipes in memory, with faults on request.

use std::collections::HashSet;
use std::io::{self, IoSlice};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

use crate::backend::Backend;
use crate::carrier::pipe::{ByteQueue, Pipe, Readiness};
use crate::carrier::{Carrier, Stream};
use crate::config::{Config, Transport};
use crate::engine::{Endpoint, Fabric, Failure, Group, Lane, Notice, Patience, mix};
use crate::error::Result;
use crate::net::Roster;

/// A rank that lives in the same process as its peers, for tests. It runs the same engine as a real one, so it blocks
/// and fails in the same ways. [`Simulation`](crate::testing::Simulation) adds threads, faults and a deadlock check.
#[derive(Debug)]
pub struct SimulatedBackend(Group);

impl SimulatedBackend {
    /// Makes every rank of a group, in order. Give each a thread of its own.
    pub fn create_group(world_size: usize) -> Result<Vec<Self>> {
        Self::create(&Config { world_size, ..Config::default() }, None, Script::default())
    }

    pub(crate) fn create(config: &Config, hosts: Option<&[usize]>, script: Script) -> Result<Vec<Self>> {
        let config = Config { rank: 0, report_fd: None, ..config.clone() };
        config.validate_local()?;
        let hosts = hosts.map_or_else(|| vec![0; config.world_size], <[usize]>::to_vec);
        let shared = hosts.iter().map(|&host| (config.transport != Transport::Tcp).then_some(host)).collect();
        let roster = Arc::new(Roster { crowded: vec![false; hosts.len()], hosts, shared });
        let ranks = (0..config.world_size).map(|_| Rank::default()).collect();
        let hub = Arc::new(Hub { ranks, opened: Mutex::default(), cuts: RwLock::default(), script });
        let backend = |rank: usize| {
            let (config, port) = (Config { rank, ..config.clone() }, Port { hub: Arc::clone(&hub), rank });
            let endpoint = Arc::new(Endpoint::new(config, Arc::clone(&roster), Patience::SIMULATED, Box::new(port))?);
            hub.ranks[rank].endpoint.get_or_init(|| Arc::downgrade(&endpoint));
            Ok(Self(Group::world(endpoint)))
        };
        (0..config.world_size).map(backend).collect()
    }
}

impl Backend for SimulatedBackend {
    fn group(&self) -> &Group {
        &self.0
    }
}

/// What is to go wrong.
#[derive(Clone, Debug, Default)]
pub(crate) struct Script {
    pub seed: u64,
    pub max_delay: Duration,
    pub faults: Vec<Fault>,
}

/// Cuts `side` off from the other ranks, when its first rank is about to send piece number `piece`, from 0.
#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub side: Vec<usize>,
    pub piece: u64,
    pub is_crash: bool,
}

struct Hub {
    ranks: Vec<Rank>,
    /// Links by their lower rank, higher rank and lane.
    opened: Mutex<HashSet<(usize, usize, Lane)>>,
    /// The sides that have been cut off.
    cuts: RwLock<Vec<Vec<usize>>>,
    script: Script,
}

#[derive(Default)]
struct Rank {
    endpoint: OnceLock<Weak<Endpoint>>,
    pieces: AtomicU64,
    has_stopped: AtomicBool,
}

impl Hub {
    fn endpoint(&self, rank: usize) -> Option<Arc<Endpoint>> {
        self.ranks[rank].endpoint.get()?.upgrade().filter(|_| !self.ranks[rank].has_stopped.load(SeqCst))
    }

    fn is_cut(&self, a: usize, b: usize) -> bool {
        !self.script.faults.is_empty() && self.cuts.read().iter().any(|side| side.contains(&a) != side.contains(&b))
    }

    /// Plays the script for a rank's next piece.
    fn before_piece(&self, rank: usize) {
        let piece = self.ranks[rank].pieces.fetch_add(1, Relaxed);
        let luck = mix(mix(self.script.seed, rank as u64), piece);
        if luck.is_multiple_of(4) && !self.script.max_delay.is_zero() {
            std::thread::sleep(self.script.max_delay.mul_f64((luck >> 32) as f64 / f64::from(u32::MAX)));
        }
        let is_due = |fault: &&Fault| fault.side[0] == rank && fault.piece == piece;
        self.script.faults.iter().filter(is_due).for_each(|fault| self.strike(fault));
    }

    /// Each rank learns at once what heartbeats would have told it in time.
    fn strike(&self, fault: &Fault) {
        self.cuts.write().push(fault.side.clone());
        let reason = if fault.is_crash { "it crashed (simulated)" } else { "it was cut off (simulated)" };
        for (rank, endpoint) in (0..self.ranks.len()).filter_map(|rank| Some((rank, self.endpoint(rank)?))) {
            let is_across = |other: &usize| fault.side.contains(other) != fault.side.contains(&rank);
            let lost: Vec<usize> =
                if fault.is_crash { fault.side.clone() } else { (0..self.ranks.len()).filter(is_across).collect() };
            lost.into_iter().for_each(|lost| endpoint.record(Failure::lost(lost, reason)));
        }
    }
}

/// One rank's view of the hub.
struct Port {
    hub: Arc<Hub>,
    rank: usize,
}

impl Fabric for Port {
    fn open(&self, peer: usize, lane: Lane) {
        let mut opened = self.hub.opened.lock();
        if !opened.insert((self.rank.min(peer), self.rank.max(peer), lane)) {
            return;
        }
        let queues: [Arc<ByteQueue>; 2] = Default::default();
        // The peer's end first, so that it is there for whatever this end sends.
        for (end, (from, to)) in [(peer, self.rank), (self.rank, peer)].into_iter().enumerate() {
            let (outgoing, incoming) = (Arc::clone(&queues[end]), Arc::clone(&queues[1 - end]));
            let pipe = Box::new(SimulatedPipe { hub: Arc::clone(&self.hub), from, to, outgoing, incoming });
            if let Some(endpoint) = self.hub.endpoint(from) {
                endpoint.attach(to, lane, Ok(Carrier::Stream(Stream::new(pipe, endpoint.max_piece()))));
            }
        }
    }

    fn tell(&self, peer: usize, notice: &Notice) {
        if let Some(endpoint) = self.hub.endpoint(peer).filter(|_| !self.hub.is_cut(self.rank, peer)) {
            endpoint.hear(self.rank, notice.clone());
        }
    }

    /// These pipes are never full, so no link needs tending.
    fn caretaker(&self, _: usize, _: Lane) -> Waker {
        Waker::noop().clone()
    }

    fn stop(&self, _: bool) {
        self.hub.ranks[self.rank].has_stopped.store(true, SeqCst);
    }
}

struct SimulatedPipe {
    hub: Arc<Hub>,
    from: usize,
    to: usize,
    outgoing: Arc<ByteQueue>,
    incoming: Arc<ByteQueue>,
}

impl Pipe for SimulatedPipe {
    fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.hub.before_piece(self.from);
        if self.hub.is_cut(self.from, self.to) {
            return Ok(parts.iter().map(|part| part.len()).sum());
        }
        Ok(self.outgoing.push(parts))
    }

    fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.incoming.pop(buffer)
    }

    fn wake_when(&self, ready: Readiness, waker: &Waker) {
        match ready {
            Readiness::Readable => self.incoming.wake_when_readable(waker),
            Readiness::Writable => waker.wake_by_ref(),
        }
    }

    fn close(&self) {
        self.outgoing.close();
    }
}
