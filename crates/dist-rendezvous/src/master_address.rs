//! Where the master listens.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use dist_core::config::{Config, invalid, is_loopback, join_address, parse_address};
use dist_core::error::{Result, StartError, TransportError};
use dist_core::process::clock;
use socket2::Socket;

use crate::heartbeat::pause_after;
use crate::secret::Secret;
use crate::{Token, address, digest_name, system};

/// How long a port may stay taken before that is an error. Its last owner may be just ending.
const PORT_GRACE: Duration = Duration::from_millis(500);

/// How long the master may look its own name up, in which it sends no heartbeat.
const LOOKUP_TIME: Duration = Duration::from_secs(3);

#[derive(Clone, PartialEq)]
pub(crate) enum MasterAddress {
    /// The port that the job was given.
    Port { host: String, port: u16 },
    /// A free port on the host of torchrun's store, which has the given one and passes on the master's. The store
    /// listens on every address, so each node may know that host by another, and some as `localhost`.
    Store { host: String, port: u16, has_other_nodes: bool },
    /// A Unix socket named after the user and the run, for a job on one host that was given no port.
    Local { name: Token },
}

impl MasterAddress {
    pub(crate) fn of(config: &Config) -> Self {
        let host = config.master_host();
        let host = if config.single_host && !is_loopback(host) { "localhost" } else { host }.to_owned();
        match config.master_port {
            Some(port) if config.torchrun_store => Self::Store { host, port, has_other_nodes: !config.single_host },
            Some(port) => Self::Port { host, port },
            None => {
                let user = rustix::process::geteuid().as_raw().to_le_bytes();
                Self::Local { name: digest_name(&[&user, config.run_id.as_deref().unwrap_or("").as_bytes()]) }
            }
        }
    }

    /// The host that ranks dial, unless they use a Unix socket.
    pub(crate) fn host(&self) -> Option<&str> {
        match self {
            Self::Port { host, .. } | Self::Store { host, .. } => Some(host),
            Self::Local { .. } => None,
        }
    }

    /// Whether only processes of its own host can reach the master.
    pub(crate) fn is_on_loopback(&self) -> bool {
        !matches!(self, Self::Store { has_other_nodes: true, .. }) && self.host().is_none_or(is_loopback)
    }

    /// Those of its addresses that are this host's, and that other hosts can reach.
    pub(crate) fn own_addresses(&self) -> Vec<IpAddr> {
        let addresses = self.host().and_then(|host| address::resolve(host, 0, clock::now() + LOOKUP_TIME).ok());
        let is_own = |address: &SocketAddr| UdpSocket::bind(address).is_ok();
        let own = addresses.into_iter().flatten().filter(|address| address::scope_of(*address) == 0).filter(is_own);
        own.map(|address| address.ip()).filter(|ip| !ip.is_loopback() && !ip.is_unspecified()).collect()
    }

    /// Opens the master's listeners.
    pub(crate) fn listen(&self) -> Result<Vec<Socket>> {
        let started = clock::now();
        loop {
            match self.try_listen() {
                Ok(listeners) => return Ok(listeners),
                Err(error) if error.kind() != ErrorKind::AddrInUse => return Err(self.cannot("listen on", error)),
                Err(_) if clock::since(started) < PORT_GRACE => std::thread::sleep(pause_after(clock::since(started))),
                Err(_) => return Err(StartError::PortTaken { address: self.to_string() }.into()),
            }
        }
    }

    fn try_listen(&self) -> io::Result<Vec<Socket>> {
        let tcp = |host, port| Ok(address::listen(host, port)?.into_iter().map(Socket::from).collect());
        match self {
            Self::Port { host, port } => tcp(host, *port),
            Self::Store { has_other_nodes: true, .. } => tcp("::", 0),
            Self::Store { host, .. } => tcp(host, 0),
            Self::Local { name } => Ok(vec![address::listen_on(&system::local_address(name)?)?]),
        }
    }

    /// The error for a call that the system refused for good.
    pub(crate) fn cannot(&self, verb: &str, error: io::Error) -> TransportError {
        match self {
            Self::Local { .. } => invalid("MASTER_PORT", format!("is needed here: cannot {verb} {self}: {error}")),
            _ => TransportError::io(format!("{verb} {self}"), error),
        }
    }
}

impl fmt::Display for MasterAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port { host, port } | Self::Store { host, port, .. } => f.write_str(&join_address(host, *port)),
            Self::Local { .. } => f.write_str("this run's Unix socket"),
        }
    }
}

/// Whether other hosts could reach this listener.
pub(crate) fn is_exposed(listener: &Socket) -> bool {
    address::local_end(listener).is_some_and(|end| !end.ip().is_loopback())
}

/// The secret of the job that `config` starts or joins.
pub(crate) fn secret_for(config: &Config) -> Result<Secret> {
    let is_here = |address: &String| parse_address(address).is_some_and(|(host, _)| is_loopback(host));
    let is_near = if config.join.is_empty() {
        MasterAddress::of(config).is_on_loopback()
    } else {
        config.join.iter().all(is_here)
    };
    Secret::load(config.secret.as_deref(), config.single_host || is_near)
}
