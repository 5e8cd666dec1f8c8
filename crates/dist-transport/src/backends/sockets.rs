//! Ranks in separate processes: shared memory within a host, and TCP otherwise.

use std::io;
use std::sync::{Arc, Weak};

use dist_core::config::{Config, Transport};
use dist_core::distrun::{self, Report};
use dist_core::error::{Result, TransportError};
use dist_core::membership::{JoinRequest, View};
use dist_core::process::clock::TickerThread;
use dist_core::process::fill_standard_descriptors;
use dist_core::topology::Topology;
use dist_engine::carrier::reactor::{Reactor, ReactorThread};
use dist_engine::carrier::{Broken, Carrier, Layout, SharedMemory, Stream};
use dist_engine::{Endpoint, ExclusionAddress, Fabric, Failure, Group, Lane, LeaveGuard, MonitorHandle, Rejoin};
use dist_rendezvous::{CONTROL_LANE, ExitReports, JoinHandler, LinkService, LinkSocket, Rendezvous};

use super::exclusions::{self, ExclusionListener};
use super::resumable::TcpPipes;
use crate::backend::{Backend, JobBackend};

/// How many members' addresses a process is given for joining.
const CONTACTS: usize = 32;

/// Joins the job that `config` describes, once all of its ranks have come. They may start in any order. With
/// [`Config::join`], waits until a running job regroups and admits this process.
///
/// Ranks of one host talk over shared memory and the others over TCP, unless [`Config::transport`] says otherwise.
///
/// ```
/// let backend = dist_transport::connect(dist_transport::Config::from_env()?)?;
/// println!("rank {} of {}", backend.rank(), backend.world_size());
/// backend.barrier()?;
/// # Ok::<(), dist_transport::TransportError>(())
/// ```
pub fn connect(config: Config) -> Result<Arc<dyn Backend>> {
    join(config).map(JobBackend::shared)
}

/// A backend that uses TCP between all ranks. [`connect`] is faster within a host, and takes every setting.
#[derive(Debug)]
pub struct TcpBackend(Group);

impl TcpBackend {
    /// Joins a job whose rank 0 listens on `master_addr`, given as `host:port`. Ranks may start in any order.
    ///
    /// The `DIST_` variables for timeouts, the secret and the interface apply; a launcher's variables do not.
    pub fn new(rank: usize, world_size: usize, master_addr: &str) -> Result<Self> {
        let mut config = Config { rank, world_size, transport: Transport::Tcp, ..Config::settings_from_env()? };
        config.validate_local()?;
        if world_size > 1 {
            config.set_master(master_addr)?;
        }
        join(config).map(Self)
    }
}

impl Backend for TcpBackend {
    fn group(&self) -> &Group {
        &self.0
    }
}

fn join(config: Config) -> Result<Group> {
    let is_late = !config.join.is_empty();
    let group = Group::world(start(config)?);
    if is_late || !group.membership().left.is_empty() { group.await_min_ranks() } else { Ok(group) }
}

fn start(mut config: Config) -> Result<LeaveGuard> {
    config.validate()?;
    fill_standard_descriptors();
    if config.stays_alone() {
        return Endpoint::start(config, Topology::apart(1), View::first(1), |_, _| Ok(None));
    }
    if config.transport != Transport::Tcp && config.single_copy != Some(false) {
        // The first answer may take a fork, which is cheapest before the program has loaded its model.
        dist_core::ipc::survives_reading();
    }
    let _ticking = TickerThread::start().map_err(|error| TransportError::io("start a thread", error))?;
    let rendezvous = if !config.join.is_empty() {
        dist_rendezvous::join(&mut config)
    } else {
        Report::Starting.send(&config);
        dist_rendezvous::rendezvous(&config)
    };
    let Rendezvous { topology, view, control, link_service, mut exits } =
        rendezvous.inspect_err(|error| distrun::blame(&config, error))?;
    // A launcher that has not heard of this rank will not vouch for it, and need not hear of its votes.
    if !(Report::Member { rank: config.rank }).send(&config) {
        (config.exits_fd, exits) = (None, ExitReports::default());
    }
    if view.generation == 0 {
        (0..view.next_rank)
            .filter(|&rank| !view.contains(rank))
            .for_each(|rank| _ = Report::Out { rank }.send(&config));
    }
    let cannot_register = |error| TransportError::io("watch the job's sockets", error);
    let reactor = ReactorThread::start().map_err(cannot_register)?;
    let pipes = TcpPipes::new(reactor.reactor(), link_service.redialler(), config.heartbeat_timeout);
    Endpoint::start(config, topology, view, |endpoint, monitor| {
        for (peer, link) in control.into_iter().enumerate().filter_map(|(peer, link)| Some((peer, link?))) {
            monitor.attach(peer, pipes.open(peer, CONTROL_LANE, link).map_err(cannot_register)?);
        }
        Ok(Some(Box::new(Sockets::new(link_service, exits, reactor, pipes, endpoint, monitor))))
    })
}

struct Sockets {
    config: Config,
    link_service: LinkService,
    shared_bytes: usize,
    exits: ExitReports,
    exclusions: Option<ExclusionListener>,
    /// Where some of the members listen.
    contacts: Vec<String>,
    _reactor: ReactorThread,
}

impl Sockets {
    fn new(
        mut link_service: LinkService,
        exits: ExitReports,
        thread: ReactorThread,
        pipes: Arc<TcpPipes>,
        endpoint: &Arc<Endpoint>,
        monitor: &Arc<MonitorHandle>,
    ) -> Self {
        let (config, reactor) = (endpoint.config.clone(), Arc::clone(thread.reactor()));
        let (weak, monitor) = (Arc::downgrade(endpoint), Arc::downgrade(monitor));
        link_service.accept_joiners(&config, Box::new(Joins(Weak::clone(&weak))), endpoint.view());
        link_service.serve(Box::new(move |peer, number, connection| {
            let Some(connection) = pipes.resume(peer, number, connection) else { return };
            let (Some(endpoint), Some(monitor)) = (weak.upgrade(), monitor.upgrade()) else { return };
            if number == CONTROL_LANE {
                attach_control(&endpoint, &monitor, peer, connection, &pipes);
            } else if let Some(lane) = Lane::ALL.into_iter().find(|&lane| lane_number(lane) == number) {
                endpoint.attach(
                    peer,
                    lane,
                    link(connection, |link| carrier(&endpoint, (peer, number), link, &reactor, &pipes)),
                );
            }
        }));
        let shared_bytes = Layout::new(endpoint.max_piece()).bytes();
        let (exclusions, contacts) = (ExclusionListener::open().ok(), Vec::new());
        let mut sockets = Self { config, link_service, shared_bytes, exits, exclusions, contacts, _reactor: thread };
        sockets.choose_contacts(&endpoint.view());
        sockets
    }

    fn choose_contacts(&mut self, view: &View) {
        let spread = view.ranks.iter().step_by(view.ranks.len().div_ceil(CONTACTS));
        self.contacts = spread.map(|&rank| self.link_service.address(rank)).collect();
        Report::Contacts { addresses: self.contacts.join(",") }.send(&self.config);
    }
}

impl Fabric for Sockets {
    fn open(&self, peer: usize, lane: Lane) {
        self.link_service.request(peer, lane_number(lane), self.shared_bytes);
    }

    fn install(&mut self, view: &Arc<View>, topology: &Arc<Topology>) {
        self.link_service.install(&self.config, view, topology);
        self.choose_contacts(view);
        // Otherwise the launcher's pipe would fill up in a long job.
        self.exits.read();
    }

    fn has_ended_in(&mut self, peer: usize, generation: u64) -> bool {
        self.exits.has_ended_in(peer, generation)
    }

    fn has_ended_without_excluding(&mut self, peer: usize) -> bool {
        // In this order: until it has ended, it can still exclude.
        self.link_service.has_closed(peer)
            && self.exclusions.as_mut().is_some_and(|exclusions| exclusions.has_none_from(peer))
    }

    fn exclusion_address(&mut self, peer: usize) -> Option<ExclusionAddress> {
        self.exclusions.as_mut()?.address_for(peer).ok()
    }

    fn exclude(&self, address: &ExclusionAddress) -> io::Result<()> {
        exclusions::send(address)
    }

    fn contacts(&self) -> Vec<String> {
        self.contacts.clone()
    }

    fn rejoin(&self, config: &Config) -> Option<Rejoin> {
        let master = config.master_port.filter(|_| !config.torchrun_store);
        let master = master.map(|port| format!("[{}]:{port}", config.master_host()));
        let config = Config { join: self.contacts.iter().cloned().chain(master).collect(), ..config.clone() };
        Some(Box::new(|| start(config)))
    }

    fn stop_admitting(&mut self) {
        self.link_service.stop_admitting();
    }
}

struct Joins(Weak<Endpoint>);

impl JoinHandler for Joins {
    fn members(&self) -> Option<Vec<usize>> {
        let endpoint = self.0.upgrade().filter(|endpoint| !endpoint.is_lost(endpoint.rank()))?;
        Some(endpoint.view().ranks.iter().copied().filter(|&rank| endpoint.is_present(rank)).collect())
    }

    fn add_join_request(&self, join_request: JoinRequest) {
        self.0.upgrade().into_iter().for_each(|endpoint| endpoint.add_join_request(join_request.clone()));
    }

    fn remove_join_request(&self, token: [u8; 16]) {
        self.0.upgrade().into_iter().for_each(|endpoint| endpoint.remove_join_request(token));
    }
}

/// The control link between a member and a rank that has just joined.
fn attach_control(
    endpoint: &Endpoint,
    monitor: &MonitorHandle,
    peer: usize,
    link: Result<LinkSocket>,
    pipes: &Arc<TcpPipes>,
) {
    let own =
        |error: String| Failure::lost(endpoint.rank(), format!("it could not set up its link to rank {peer}: {error}"));
    let failure = match link {
        _ if !endpoint.is_present(peer) => return,
        Ok(LinkSocket::Tcp(link)) => match pipes.open(peer, CONTROL_LANE, link) {
            Ok(pipe) => return monitor.attach(peer, pipe),
            Err(error) => own(error.to_string()),
        },
        Ok(LinkSocket::Shared { .. }) => Failure::lost(peer, "its control link is not TCP"),
        // The other members see for themselves that it has ended, and may have its goodbye.
        Err(TransportError::ChannelClosed { .. }) => {
            return endpoint.record_failure(Failure::lost(peer, "it no longer listens"));
        }
        // A joiner that cannot reach a member puts itself out, not the member.
        Err(TransportError::NoConnection { reason, .. }) if peer < endpoint.rank() => own(reason),
        Err(TransportError::NoConnection { reason, .. }) => Failure::lost(peer, reason),
        Err(error) => own(error.to_string()),
    };
    endpoint.declare(failure);
}

fn link(link: Result<LinkSocket>, open: impl FnOnce(LinkSocket) -> io::Result<Carrier>) -> Result<Carrier, Broken> {
    match link {
        Ok(LinkSocket::Shared { memory, .. }) if !dist_core::ipc::cannot_shrink(&memory) => {
            Err(Broken::Garbled("its shared memory is not sealed"))
        }
        Ok(link) => open(link).map_err(|error| Broken::Unusable(error.to_string())),
        Err(error @ TransportError::Io { .. }) => Err(Broken::Unusable(error.to_string())),
        Err(TransportError::NoConnection { reason, .. }) => Err(Broken::Unopened(reason)),
        Err(error) => Err(Broken::Unopened(error.to_string())),
    }
}

/// The link service's lane 0 is the control lane.
fn lane_number(lane: Lane) -> u8 {
    lane as u8 + 1
}

fn carrier(
    endpoint: &Endpoint,
    (peer, lane): (usize, u8),
    connection: LinkSocket,
    reactor: &Arc<Reactor>,
    pipes: &Arc<TcpPipes>,
) -> io::Result<Carrier> {
    Ok(match connection {
        LinkSocket::Tcp(link) => Carrier::Stream(Stream::new(pipes.open(peer, lane, link)?, endpoint.max_piece())),
        LinkSocket::Shared { memory, doorbell } => {
            let (layout, side) = (Layout::new(endpoint.max_piece()), usize::from(endpoint.rank() > peer));
            // SAFETY: `link` has checked the seal. The memory was made for this link alone, and its other end has
            // proved to be a rank of this job and release, which is trusted as this process's own code is.
            #[allow(unsafe_code)]
            Carrier::Shared(unsafe { SharedMemory::new(&memory, layout, side, doorbell, reactor, &endpoint.arena)? })
        }
    })
}
