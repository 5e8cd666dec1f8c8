//! Listeners, and the callers who have not yet proved themselves and said what they want.
//!
//! Health checks, port scans and silent connections end here. Nothing waits for them.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use dist_core::error::{SECRET_CURES, StartError};
use dist_core::log::warn;
use dist_core::process::clock;
use serde::de::DeserializeOwned;
use socket2::Socket;

use crate::address;
use crate::job_key::JobKey;
use crate::message_socket::MessageSocket;
use crate::messages::{FirstMessage, Hello};
use crate::poll::{PollSet, Ready};
use crate::proof::Role;
use crate::secret::Secret;

/// How long a caller may take. A rank that is dropped calls again.
pub(crate) const CALLER_TIMEOUT: Duration = Duration::from_secs(60);

/// How many callers may wait beside one for each rank. Beyond that, the oldest is dropped.
const SPARE_CALLERS: usize = 64;

/// How long a master waits on after it has refused a host for its key file. That may be a stranger, which must not end
/// a start-up whose ranks are on their way.
const OTHER_KEY_GRACE: Duration = Duration::from_secs(10);

pub(crate) struct Listener {
    listeners: Vec<Socket>,
    key: JobKey,
    /// Where processes of this user and host get the key.
    key_socket: Option<Socket>,
    /// The host that callers know a master as.
    master: Option<String>,
    /// What to do about a caller that has another secret.
    cure: String,
    /// Oldest first, each with its deadline.
    callers: VecDeque<(MessageSocket, Instant)>,
    room: usize,
    /// A listener that cannot accept stays readable, so it is left alone for a moment.
    paused_until: Option<Instant>,
    /// The other host whose key file differs, and when a caller last came from any host.
    other_key: Option<(IpAddr, Instant)>,
    warned_of_secret: bool,
    warned_of_files: bool,
}

impl Listener {
    /// The listeners must be non-blocking.
    pub(crate) fn new(listeners: Vec<Socket>, key: JobKey, ranks: usize) -> Self {
        Self {
            key_socket: key.listen(listeners.iter().find_map(address::local_end).map_or(0, |end| end.port())),
            master: None,
            cure: format!("if it is a rank of this job, {SECRET_CURES}"),
            listeners,
            key,
            callers: VecDeque::new(),
            room: ranks + SPARE_CALLERS,
            paused_until: None,
            other_key: None,
            warned_of_secret: false,
            warned_of_files: false,
        }
    }

    /// Makes it that of a master, which callers know as `host`.
    pub(crate) fn for_master(self, host: Option<&str>, secret: &Secret) -> Self {
        let cure = secret.obstacle().map_or(self.cure, |obstacle| obstacle.to_string());
        Self { master: host.map(str::to_owned), cure, ..self }
    }

    pub(crate) fn listeners(&mut self) -> &mut Vec<Socket> {
        &mut self.listeners
    }

    pub(crate) fn register<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        match self.paused_until {
            Some(moment) => poll_set.until(moment),
            None => self.listeners.iter().chain(&self.key_socket).for_each(|listener| poll_set.readable(listener)),
        }
        for (connection, deadline) in &self.callers {
            connection.register(poll_set);
            poll_set.until(*deadline);
        }
    }

    /// The callers that have now proved themselves, each with its first message.
    pub(crate) fn admit<M: DeserializeOwned>(&mut self, ready: &Ready) -> Vec<(MessageSocket, M)> {
        let now = clock::now();
        let mut admitted = Vec::new();
        for (mut connection, deadline) in std::mem::take(&mut self.callers) {
            match if ready.has(&connection) { connection.receive() } else { Ok(None) } {
                Ok(Some(message)) => {
                    self.other_key = self
                        .other_key
                        .map(|(host, _)| (host, now))
                        .filter(|&(host, _)| Some(host) != peer_ip(&connection));
                    admitted.push((connection, message));
                }
                Ok(None) if now < deadline => self.callers.push_back((connection, deadline)),
                Err(error) if error.kind() == ErrorKind::PermissionDenied => self.refuse_secret(&connection, now),
                Ok(None) | Err(_) => {}
            }
        }
        self.paused_until = self.paused_until.filter(|&moment| now < moment);
        for listener in 0..=self.listeners.len() {
            if self.listener(listener).is_some_and(|listener| ready.has(listener)) {
                self.accept(listener, now);
            }
        }
        admitted
    }

    /// Like [`admit`](Self::admit), at the master's port, where no link opens.
    pub(crate) fn admit_hellos(&mut self, ready: &Ready) -> Vec<(MessageSocket, Hello)> {
        let hello =
            |(connection, first)| if let FirstMessage::Hello(hello) = first { Some((connection, hello)) } else { None };
        self.admit(ready).into_iter().filter_map(hello).collect()
    }

    /// The key's socket comes after the others.
    fn listener(&self, index: usize) -> Option<&Socket> {
        self.listeners.get(index).or(self.key_socket.as_ref())
    }

    fn accept(&mut self, listener: usize, now: Instant) {
        dist_core::process::fill_standard_descriptors();
        // A few at a time, so that a flood cannot push out a caller before it has had its turns.
        for _ in 0..SPARE_CALLERS / 8 {
            let Some(accepted) = self.listener(listener).map(Socket::accept) else { return };
            match accepted {
                Ok((socket, _)) if listener == self.listeners.len() => self.key.give(&socket),
                Ok((socket, _)) => {
                    let connection =
                        MessageSocket::open(socket, Role::Acceptor, Some(&self.key), self.master.as_deref());
                    let Ok(connection) = connection else { continue };
                    if self.callers.len() == self.room {
                        self.callers.pop_front();
                    }
                    self.callers.push_back((connection, now + CALLER_TIMEOUT));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::ConnectionAborted) => {}
                Err(error) => {
                    if self.callers.pop_front().is_none() && !std::mem::replace(&mut self.warned_of_files, true) {
                        warn(&format!("cannot accept a connection, and will keep trying: {error}"));
                    }
                    self.paused_until = Some(now + Duration::from_millis(10));
                    return;
                }
            }
        }
    }

    fn refuse_secret(&mut self, connection: &MessageSocket, now: Instant) {
        let from = peer_ip(connection);
        // This user's processes on this host are given the key, so one that lacks it is not of this job.
        let own = address::local_end(connection.socket()).map(|end| end.ip().to_canonical());
        if let Some(host) = from.filter(|&ip| self.key.is_for_user && !ip.is_loopback() && Some(ip) != own) {
            self.other_key = Some((host, now));
        }
        if !std::mem::replace(&mut self.warned_of_secret, true) {
            let from = from.map_or("this host".to_owned(), |ip| ip.to_string());
            warn(&format!("refused a connection from {from} that has another secret; {}", self.cure));
        }
    }

    /// For a master that still lacks callers. Fails if a host was refused for its key file, and nobody has come since.
    pub(crate) fn check_keys(&self) -> Result<(), StartError> {
        match self.other_key {
            Some((host, since)) if clock::since(since) >= OTHER_KEY_GRACE => {
                Err(StartError::HostRefused { address: host.to_string(), cure: self.cure.clone() })
            }
            _ => Ok(()),
        }
    }
}

fn peer_ip(connection: &MessageSocket) -> Option<IpAddr> {
    Some(connection.socket().peer_addr().ok()?.as_socket()?.ip().to_canonical())
}
