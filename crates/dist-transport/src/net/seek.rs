//! Trying, until the deadline, to be let in by a master that may not have started yet.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::line::{Line, start_connecting};
use super::messages::{Entry, Join, Knock, ToJoiner, ToMember, VERSION};
use super::proof::{Key, Role};
use super::pulse::{WARN_AFTER, patience, pause_after};
use super::store::Store;
use super::venue::Venue;
use super::watch::Watch;
use super::{StartError, address, system};
use crate::config::Config;
use crate::error::{Result, TransportError};
use crate::log::warn;
use crate::wire::Wire;

/// How long one connection may take. The kernel's own tries grow minutes apart, so a new one is sooner.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// How long a name's addresses are used before it is looked up again.
const NAME_LIFETIME: Duration = Duration::from_secs(1);

/// The least time that a try gets, so that the last one before the deadline still fails for the real reason.
const LEAST_TRY: Duration = Duration::from_millis(500);

/// Why a try failed.
pub(super) enum Miss {
    Again(String),
    Final(TransportError),
}

impl From<io::Error> for Miss {
    fn from(error: io::Error) -> Self {
        Self::Again(error.to_string())
    }
}

/// The line to a master that has let this rank in.
pub(super) fn find_master(config: &Config, started: Instant, join: Join) -> Result<Line> {
    let mut seeker = Seeker::new(config, started);
    let mut ticket = None;
    seeker.persist(|seeker| {
        let socket = match seeker.venue.clone() {
            Venue::Port { host, port } => seeker.connect(&host, port)?,
            Venue::Store { host, port } => {
                let port = seeker.ask_store(&host, port, &mut ticket)?;
                seeker.connect(&host, port)?
            }
            Venue::Local { name } => {
                match system::local_address(&name).and_then(|address| start_connecting(&address)) {
                    Err(error) if !matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::WouldBlock) => {
                        return Err(Miss::Final(seeker.venue.cannot("connect to", error)));
                    }
                    socket => socket?,
                }
            }
        };
        seeker.knock(socket, join.clone())
    })
}

/// Rank 0's connection to torchrun's store.
pub(super) fn find_store(config: &Config, started: Instant, host: &str, port: u16) -> Result<Store> {
    Seeker::new(config, started).persist(|seeker| seeker.open_store(host, port))
}

/// Tries once whether the master's address leads to another rank 0 of this job. One on this host would hold the port.
pub(super) fn find_rival(config: &Config, started: Instant, join: Join) -> Option<StartError> {
    let mut seeker = Seeker::new(config, started);
    let Venue::Port { host, port } = seeker.venue.clone() else { return None };
    match seeker.connect(&host, port).and_then(|socket| seeker.knock(socket, join)) {
        Err(Miss::Final(TransportError::Start(error @ StartError::DuplicateRank { .. }))) => Some(error),
        _ => None,
    }
}

/// Knocks once, as a process that wants to join. A rank that is frozen does not hold it up for long.
pub(super) fn call(config: &Config, socket: Socket, join: Join) -> Result<(Line, ToJoiner), Miss> {
    let seeker = Seeker { deadline: Instant::now() + CONNECT_TIMEOUT, ..Seeker::new(config, Instant::now()) };
    let mut line = seeker.knock(socket, join)?;
    let answer = seeker.wait_for(&mut line, Line::receive)?;
    Ok((line, answer))
}

struct Seeker<'a> {
    config: &'a Config,
    venue: Venue,
    started: Instant,
    /// When the current try must end.
    deadline: Instant,
    /// The master's addresses or why it has none, and when they were looked up.
    resolved: Option<(Result<Vec<SocketAddr>, String>, Instant)>,
}

impl<'a> Seeker<'a> {
    fn new(config: &'a Config, started: Instant) -> Self {
        Self { config, venue: Venue::of(config), started, deadline: started + config.timeout, resolved: None }
    }

    fn persist<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Result<T, Miss>) -> Result<T> {
        let mut warned = false;
        loop {
            self.deadline = self.deadline.max(Instant::now() + LEAST_TRY);
            let reason = match attempt(self) {
                Ok(found) => return Ok(found),
                Err(Miss::Final(error)) => return Err(error),
                Err(Miss::Again(reason)) => reason,
            };
            let (venue, waited) = (&self.venue, self.started.elapsed());
            if waited >= WARN_AFTER && !std::mem::replace(&mut warned, true) {
                warn(&format!("start-up has waited {} s for rank 0 at {venue}: {reason}", waited.as_secs()));
            }
            std::thread::sleep(pause_after(waited).min(self.config.timeout.saturating_sub(waited)));
            if self.started.elapsed() >= self.config.timeout {
                let call = format!("start-up at {venue} ({reason})");
                return Err(TransportError::Timeout { call, waited: self.config.timeout, late: vec![0] });
            }
        }
    }

    fn connect(&mut self, host: &str, port: u16) -> Result<Socket, Miss> {
        self.resolved.take_if(|(_, when)| when.elapsed() >= NAME_LIFETIME);
        let (addresses, _) = self.resolved.get_or_insert_with(|| {
            (address::resolve(host, port, self.deadline).map_err(|error| error.to_string()), Instant::now())
        });
        let addresses = addresses.as_mut().map_err(|reason| Miss::Again(reason.clone()))?;
        addresses.iter_mut().for_each(|address| address.set_port(port));
        Ok(address::connect_any(addresses, self.deadline.min(Instant::now() + CONNECT_TIMEOUT))?)
    }

    fn open_store(&mut self, host: &str, port: u16) -> Result<Store, Miss> {
        let timeout = patience(self.config).min(self.config.timeout);
        let run_id = self.config.run_id.as_deref().unwrap_or_default();
        Store::over(self.connect(host, port)?, run_id, timeout).map_err(|error| match error.kind() {
            ErrorKind::InvalidData | ErrorKind::TimedOut => {
                self.not_a_master(format!("{error}, though TORCHELASTIC_USE_AGENT_STORE says that torchrun is there"))
            }
            _ => error.into(),
        })
    }

    /// The port of a master that is alive. `held` keeps the connection and the ticket from one try to the next.
    fn ask_store(&mut self, host: &str, port: u16, held: &mut Option<(Store, u64)>) -> Result<u16, Miss> {
        let (mut store, ticket) = match held.take() {
            Some(held) => held,
            None => {
                let mut store = self.open_store(host, port)?;
                let ticket = store.draw_ticket()?;
                (store, ticket)
            }
        };
        store.master_port(ticket)?.ok_or_else(|| {
            *held = Some((store, ticket));
            Miss::Again("torchrun's store has not heard from it".to_owned())
        })
    }

    fn knock(&self, socket: Socket, mut join: Join) -> Result<Line, Miss> {
        if let Some((Ok(master), _)) = self.resolved.as_ref().filter(|_| join.addresses.is_empty()) {
            join.addresses = address::candidates(&socket, master);
        }
        let line = Line::open(socket, &Key::new(self.config.secret.as_deref()), Role::Dialler);
        let mut line = line.map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => self.not_a_master(error.to_string()),
            _ => error.into(),
        })?;
        self.wait_for(&mut line, |line| Ok(line.proven()?.then_some(())))?;

        let rank = if self.config.join.is_empty() { self.config.rank } else { Knock::JOINER };
        let mut knock =
            Knock { version: VERSION.to_owned(), rank, run_id: self.config.run_id.clone(), join: Vec::new() };
        Join { waited: self.started.elapsed(), ..join }.put(&mut knock.join);
        line.send(&knock);
        match self.wait_for(&mut line, Line::receive)? {
            ToMember::Alive {} => Ok(line),
            ToMember::Failed { failure } => Err(Miss::Final(failure.into())),
            ToMember::Taken { holder, failure } if self.is_alive(&holder, &line) => Err(Miss::Final(failure.into())),
            _ => Err(Miss::Again("rank 0 of an earlier job is still there".to_owned())),
        }
    }

    fn wait_for<T>(&self, line: &mut Line, step: impl Fn(&mut Line) -> io::Result<Option<T>>) -> Result<T, Miss> {
        let patience = patience(self.config);
        let limit = Instant::now() + patience;
        loop {
            match step(line) {
                Ok(Some(done)) => return Ok(done),
                Ok(None) if Instant::now() >= limit => {
                    return Err(self.not_a_master(format!("it said nothing for {patience:.1?}, or rank 0 is frozen")));
                }
                Ok(None) if Instant::now() >= self.deadline => {
                    return Err(Miss::Again("it does not answer".to_owned()));
                }
                Ok(None) => {}
                Err(error) if error.kind() == ErrorKind::InvalidData => {
                    return Err(self.not_a_master(error.to_string()));
                }
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    let error = StartError::WrongSecret { rank: self.config.rank, address: self.venue.to_string() };
                    return Err(Miss::Final(error.into()));
                }
                // A proxy accepts and hangs up while nothing is behind it.
                Err(error) => return Err(error.into()),
            }
            let mut watch = Watch::default();
            line.watch(&mut watch);
            watch.until(limit.min(self.deadline));
            watch.wait();
        }
    }

    /// Whether the rank of a running job still listens. If not, that job is ending, and this one may be the next.
    fn is_alive(&self, holder: &Entry, line: &Line) -> bool {
        let scope = address::local_end(line.socket()).map_or(0, address::scope_of);
        let address = address::scoped(holder.ip, holder.port, scope).as_socket();
        address::connect_any(address.as_slice(), self.deadline.min(Instant::now() + CONNECT_TIMEOUT)).is_ok()
    }

    fn not_a_master(&self, reason: String) -> Miss {
        Miss::Final(StartError::NotAMaster { address: self.venue.to_string(), reason }.into())
    }
}
