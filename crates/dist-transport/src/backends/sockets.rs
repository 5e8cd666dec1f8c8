//! Ranks in separate processes: shared memory within a host, and TCP otherwise.

use std::io;
use std::sync::Arc;

use crate::backend::Backend;
use crate::carrier::pipe::Pipe;
use crate::carrier::reactor::{Reactor, ReactorThread};
use crate::carrier::{Broken, Carrier, Layout, SharedMemory, Stream};
use crate::config::{Config, Transport};
use crate::engine::{Dialer, Endpoint, Group, Lane, Monitor};
use crate::error::{Result, TransportError};
use crate::launcher;
use crate::net::{self, Connection, Meeting, Roster, Switchboard};

/// Joins the job that `config` describes, once all of its ranks have come. They may start in any order.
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
    Ok(Arc::new(JobBackend(join(config)?)))
}

struct JobBackend(Group);

impl Backend for JobBackend {
    fn group(&self) -> &Group {
        &self.0
    }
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
    config.validate()?;
    if config.world_size == 1 {
        return Monitor::start(config, Roster::apart(1), vec![None], |_| None);
    }
    let Meeting { roster, control, switchboard } =
        net::meet(&config).inspect_err(|error| launcher::blame(&config, error))?;
    let cannot_watch = |error| TransportError::io("watch the job's sockets", error);
    let reactor = ReactorThread::start().map_err(cannot_watch)?;
    let as_pipe = |socket| Ok(Box::new(reactor.reactor().watch(socket)?) as Box<dyn Pipe>);
    let control: io::Result<_> = control.into_iter().map(|socket| socket.map(as_pipe).transpose()).collect();
    Monitor::start(config, roster, control.map_err(cannot_watch)?, |endpoint| {
        Some(Box::new(Sockets::new(switchboard, reactor, endpoint)))
    })
}

struct Sockets {
    switchboard: Switchboard,
    shared_bytes: usize,
    _reactor: ReactorThread,
}

impl Sockets {
    fn new(switchboard: Switchboard, thread: ReactorThread, endpoint: &Arc<Endpoint>) -> Self {
        let (reactor, weak) = (Arc::clone(thread.reactor()), Arc::downgrade(endpoint));
        switchboard.serve(Box::new(move |peer, number, connection| {
            let lane = Lane::ALL.into_iter().find(|&lane| lane_number(lane) == number);
            let (Some(endpoint), Some(lane)) = (weak.upgrade(), lane) else { return };
            let carrier = match connection {
                Ok(Connection::Shared { memory, .. }) if !net::cannot_shrink(&memory) => {
                    Err(Broken::Garbled("its shared memory is not sealed"))
                }
                Ok(connection) => {
                    carrier(&endpoint, peer, connection, &reactor).map_err(|error| Broken::Unusable(error.to_string()))
                }
                Err(error @ TransportError::Io { .. }) => Err(Broken::Unusable(error.to_string())),
                Err(TransportError::NoConnection { reason, .. }) => Err(Broken::Unopened(reason)),
                Err(error) => Err(Broken::Unopened(error.to_string())),
            };
            endpoint.attach(peer, lane, carrier);
        }));
        Self { switchboard, shared_bytes: Layout::new(endpoint.max_piece()).bytes(), _reactor: thread }
    }
}

impl Dialer for Sockets {
    fn open(&self, peer: usize, lane: Lane) {
        self.switchboard.request(peer, lane_number(lane), self.shared_bytes);
    }
}

/// The switchboard's lane 0 is the control lane.
fn lane_number(lane: Lane) -> u8 {
    lane as u8 + 1
}

fn carrier(endpoint: &Endpoint, peer: usize, connection: Connection, reactor: &Arc<Reactor>) -> io::Result<Carrier> {
    Ok(match connection {
        Connection::Tcp(socket) => Carrier::Stream(Stream::new(Box::new(reactor.watch(socket)?), endpoint.max_piece())),
        Connection::Shared { memory, doorbell } => {
            let (layout, side) = (Layout::new(endpoint.max_piece()), usize::from(endpoint.rank() > peer));
            Carrier::Shared(SharedMemory::new(&memory, layout, side, doorbell, reactor)?)
        }
    })
}
