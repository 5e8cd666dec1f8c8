//! Where the master listens.

use std::fmt;
use std::io::{self, ErrorKind};
use std::sync::Once;
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};
use socket2::Socket;

use super::pulse::pause_after;
use super::{StartError, Token, address, system};
use crate::config::{Config, invalid};
use crate::error::{Result, TransportError};
use crate::log::warn;

/// How long a port may stay taken before that is an error. Its last owner may be just ending.
const PORT_GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, PartialEq)]
pub(super) enum Venue {
    /// The port that the job was given.
    Port { host: String, port: u16 },
    /// A free port on the host of torchrun's store, which has the given one and passes on the master's.
    Store { host: String, port: u16 },
    /// A Unix socket named after the user and the run, for a job on one host that was given no port.
    Local { name: Token },
}

impl Venue {
    pub(super) fn of(config: &Config) -> Self {
        let host = config.master_host();
        let is_loopback = host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
        let host = if config.single_host && !is_loopback { "localhost" } else { host }.to_owned();
        match config.master_port {
            Some(port) if config.torchrun_store => Self::Store { host, port },
            Some(port) => Self::Port { host, port },
            None => {
                let user = rustix::process::geteuid().as_raw().to_le_bytes();
                let digest =
                    Sha256::new().chain_update(user).chain_update(config.run_id.as_deref().unwrap_or("")).finalize();
                Self::Local { name: std::array::from_fn(|index| digest[index]) }
            }
        }
    }

    /// Opens the master's listeners.
    pub(super) fn listen(&self) -> Result<Vec<Socket>> {
        let started = Instant::now();
        loop {
            match self.try_listen() {
                Ok(listeners) => return Ok(listeners),
                Err(error) if error.kind() != ErrorKind::AddrInUse => return Err(self.cannot("listen on", error)),
                Err(_) if started.elapsed() < PORT_GRACE => std::thread::sleep(pause_after(started.elapsed())),
                Err(_) => return Err(StartError::PortTaken { address: self.to_string() }.into()),
            }
        }
    }

    fn try_listen(&self) -> io::Result<Vec<Socket>> {
        let tcp = |host, port| Ok(address::listen(host, port)?.into_iter().map(Socket::from).collect());
        match self {
            Self::Port { host, port } => tcp(host, *port),
            Self::Store { host, .. } => tcp(host, 0),
            Self::Local { name } => Ok(vec![address::listen_on(&system::local_address(name)?)?]),
        }
    }

    /// The error for a call that the system refused for good.
    pub(super) fn cannot(&self, verb: &str, error: io::Error) -> TransportError {
        match self {
            Self::Local { .. } => invalid("MASTER_PORT", format!("is needed here: cannot {verb} {self}: {error}")),
            _ => TransportError::io(format!("{verb} {self}"), error),
        }
    }
}

impl fmt::Display for Venue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port { host, port } | Self::Store { host, port } => f.write_str(&address::display(host, *port)),
            Self::Local { .. } => f.write_str("this run's Unix socket"),
        }
    }
}

/// Whether other hosts could reach this listener.
pub(super) fn is_exposed(listener: &Socket) -> bool {
    address::local_end(listener).is_some_and(|end| !end.ip().is_loopback())
}

/// Says, once in a process, that the job listens beyond loopback without a secret, if it has none.
pub(super) fn warn_of_exposure(config: &Config) {
    static WARNED: Once = Once::new();
    if config.secret.is_none() {
        WARNED.call_once(|| {
            warn("listening beyond loopback without a secret, so anyone who reaches this job can join it; set DIST_SECRET");
        });
    }
}
