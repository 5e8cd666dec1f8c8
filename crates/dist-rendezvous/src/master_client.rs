//! Trying, until the deadline, to be let in by a master that may not have started yet.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use dist_core::config::{Config, invalid};
use dist_core::error::{Result, StartError, TransportError};
use dist_core::log::warn;
use dist_core::process::clock;
use dist_core::wire;
use socket2::Socket;

use crate::address::start_connecting;
use crate::attempt::Attempt;
use crate::heartbeat::{WARN_AFTER, pause_after, silence_limit};
use crate::job_key::JobKey;
use crate::master_address::MasterAddress;
use crate::message_socket::MessageSocket;
use crate::messages::{FirstMessage, Hello, RankAddress, RankInfo, ToJoiner, ToMember, version};
use crate::poll::PollSet;
use crate::proof::{Role, acceptors_end};
use crate::secret::Secret;
use crate::store::Store;
use crate::{address, system};

/// How long one connection may take. The kernel's own tries grow minutes apart, so a new one is sooner.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// How long a name's addresses are used before it is looked up again.
const NAME_LIFETIME: Duration = Duration::from_secs(1);

/// The least time that a try gets, so that the last one before the deadline still fails for the real reason.
const LEAST_TRY: Duration = Duration::from_millis(500);

/// How long torchrun's store may refuse. It listens before torchrun starts any rank.
const STORE_GRACE: Duration = Duration::from_secs(5);

/// Why a try failed.
pub(crate) enum TryError {
    Again(String),
    Final(TransportError),
}

impl From<io::Error> for TryError {
    fn from(error: io::Error) -> Self {
        Self::Again(error.to_string())
    }
}

/// The connection to a master that has let this rank in, and its job's key.
pub(crate) fn find_master(attempt: &Attempt, secret: &Secret, join: RankInfo) -> Result<(MessageSocket, JobKey)> {
    let mut client =
        MasterClient { master: attempt.master, ..MasterClient::new(&attempt.config, secret, attempt.started) };
    let mut ticket = None;
    client.retry(|client| {
        if attempt.master_is_absent() {
            let reason = "it ended before the job had started".to_owned();
            return Err(TryError::Final(TransportError::RankLost { rank: attempt.master, reason }));
        }
        let socket = match client.master_address.clone() {
            MasterAddress::Port { host, port } => client.connect(&host, port)?,
            MasterAddress::Store { host, port, .. } => {
                let port = client.ask_store(&host, port, &mut ticket)?;
                client.connect(&host, port)?
            }
            MasterAddress::Local { name } => {
                match system::local_address(&name).and_then(|address| start_connecting(&address)) {
                    Err(error) if !matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::WouldBlock) => {
                        return Err(TryError::Final(client.master_address.cannot("connect to", error)));
                    }
                    socket => socket?,
                }
            }
        };
        client.greet(socket, client.master_address.host(), None, join.clone())
    })
}

/// Rank 0's connection to torchrun's store.
pub(crate) fn find_store(config: &Config, secret: &Secret, started: Instant, host: &str, port: u16) -> Result<Store> {
    MasterClient::new(config, secret, started).retry(|client| client.open_store(host, port))
}

/// Tries once whether the master's address leads to another rank 0 of this job. One on this host would hold the port.
pub(crate) fn find_duplicate(config: &Config, secret: &Secret, started: Instant, join: RankInfo) -> Option<StartError> {
    let mut client = MasterClient::new(config, secret, started);
    let MasterAddress::Port { host, port } = client.master_address.clone() else { return None };
    match client
        .connect(&host, port)
        .map_err(TryError::from)
        .and_then(|socket| client.greet(socket, Some(&host), None, join))
    {
        Err(TryError::Final(TransportError::Start(error @ StartError::DuplicateRank { .. }))) => Some(error),
        _ => None,
    }
}

/// Sends one `Hello` at `host`, as a process that wants to join, and may have the job's key from an earlier call. A
/// rank that is frozen does not hold it up for long.
pub(crate) fn call(
    config: &Config,
    secret: &Secret,
    (socket, host): (Socket, Option<&str>),
    key: Option<&JobKey>,
    join: RankInfo,
) -> Result<(MessageSocket, JobKey, ToJoiner), TryError> {
    let client =
        MasterClient { deadline: clock::now() + CONNECT_TIMEOUT, ..MasterClient::new(config, secret, clock::now()) };
    let (mut connection, key) = client.greet(socket, host, key, join)?;
    let answer = client.wait_for(&mut connection, MessageSocket::receive)?;
    Ok((connection, key, answer))
}

struct MasterClient<'a> {
    config: &'a Config,
    secret: &'a Secret,
    master_address: MasterAddress,
    /// The rank that runs the master.
    master: usize,
    started: Instant,
    /// When the current try must end.
    deadline: Instant,
    /// The master's addresses or why it has none, and when they were looked up.
    resolved: Option<(Result<Vec<SocketAddr>, String>, Instant)>,
    has_warned: Cell<bool>,
}

impl<'a> MasterClient<'a> {
    fn new(config: &'a Config, secret: &'a Secret, started: Instant) -> Self {
        let (master_address, deadline) = (MasterAddress::of(config), started + config.timeout);
        Self {
            config,
            secret,
            master_address,
            master: 0,
            started,
            deadline,
            resolved: None,
            has_warned: Cell::new(false),
        }
    }

    /// Says what is being waited for, once that has taken long.
    fn warn_if_slow(&self, reason: &str) {
        let (master_address, waited) = (&self.master_address, clock::since(self.started));
        if waited >= WARN_AFTER && !self.has_warned.replace(true) {
            let is_doubtful = master_address.is_on_loopback() && !self.config.single_host;
            let doubt = if is_doubtful { "; if rank 0 is on another host, MASTER_ADDR must name that" } else { "" };
            warn(&format!(
                "start-up has waited {} s for rank {} at {master_address}: {reason}{doubt}",
                waited.as_secs(),
                self.master
            ));
        }
    }

    fn retry<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Result<T, TryError>) -> Result<T> {
        loop {
            self.deadline = self.deadline.max(clock::now() + LEAST_TRY);
            let reason = match attempt(self) {
                Ok(found) => return Ok(found),
                Err(TryError::Final(error)) => return Err(error),
                Err(TryError::Again(reason)) => reason,
            };
            let (master_address, waited) = (&self.master_address, clock::since(self.started));
            self.warn_if_slow(&reason);
            std::thread::sleep(pause_after(waited).min(self.config.timeout.saturating_sub(waited)));
            if clock::since(self.started) >= self.config.timeout {
                let call = format!("start-up at {master_address} ({reason})");
                return Err(TransportError::Timeout { call, waited: self.config.timeout, late: vec![self.master] });
            }
        }
    }

    fn connect(&mut self, host: &str, port: u16) -> io::Result<Socket> {
        self.resolved.take_if(|(_, when)| clock::since(*when) >= NAME_LIFETIME);
        let (addresses, _) = self.resolved.get_or_insert_with(|| {
            (address::resolve(host, port, self.deadline).map_err(|error| error.to_string()), clock::now())
        });
        let addresses = addresses.as_mut().map_err(|reason| io::Error::other(reason.clone()))?;
        addresses.iter_mut().for_each(|address| address.set_port(port));
        address::connect_any(addresses, self.deadline.min(clock::now() + CONNECT_TIMEOUT))
    }

    fn open_store(&mut self, host: &str, port: u16) -> Result<Store, TryError> {
        let timeout = silence_limit(self.config).min(self.config.timeout);
        let run_id = self.config.run_id.as_deref().unwrap_or_default();
        let socket = self.connect(host, port).map_err(|error| match error.kind() {
            ErrorKind::ConnectionRefused if clock::since(self.started) >= STORE_GRACE => {
                let cure = "give torchrun a --master-addr, or on its first node a --local-addr, that all nodes reach";
                TryError::Final(invalid(
                    "MASTER_ADDR",
                    format!("torchrun's store is not at {}: {error}; {cure}", self.master_address),
                ))
            }
            _ => error.into(),
        })?;
        Store::over(socket, run_id, timeout).map_err(|error| match error.kind() {
            ErrorKind::InvalidData | ErrorKind::TimedOut => {
                self.not_a_master(format!("{error}, though TORCHELASTIC_USE_AGENT_STORE says that torchrun is there"))
            }
            _ => error.into(),
        })
    }

    /// The port of a master that is alive. `held` keeps the connection and the ticket from one try to the next.
    fn ask_store(&mut self, host: &str, port: u16, held: &mut Option<(Store, u64)>) -> Result<u16, TryError> {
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
            TryError::Again("torchrun's store has not heard from it".to_owned())
        })
    }

    fn greet(
        &self,
        socket: Socket,
        host: Option<&str>,
        key: Option<&JobKey>,
        mut join: RankInfo,
    ) -> Result<(MessageSocket, JobKey), TryError> {
        if let Some((Ok(master), _)) = self.resolved.as_ref().filter(|_| join.addresses.is_empty()) {
            join.addresses = address::candidates(&socket, master);
        }
        let port = acceptors_end(&socket, Role::Dialler)?.map_or(0, |end| end.port());
        let mut connection =
            MessageSocket::open(socket, Role::Dialler, None, host).map_err(|error| match error.kind() {
                ErrorKind::PermissionDenied => self.not_a_master(error.to_string()),
                _ => error.into(),
            })?;
        let job = self.wait_for(&mut connection, |connection| connection.proven().map(|_| connection.job()))?;
        let key =
            key.filter(|key| key.job == job).cloned().map_or_else(|| JobKey::obtain(self.secret, job, port), Ok)?;
        let key = key.encrypting(self.config.encrypt);
        connection.set_key(&key);
        self.wait_for(&mut connection, |connection| Ok(connection.proven()?.then_some(())))?;

        let rank = if self.config.join.is_empty() { self.config.rank } else { Hello::JOINER };
        let join = wire::encode(&RankInfo { waited: clock::since(self.started), ..join });
        connection.send(&FirstMessage::Hello(Hello {
            version: version(),
            rank,
            run_id: self.config.run_id.clone(),
            join,
        }));
        match self.wait_for(&mut connection, MessageSocket::receive)? {
            ToMember::Alive => Ok((connection, key)),
            ToMember::Failed { failure } => Err(TryError::Final(failure.into())),
            ToMember::Taken { holder, failure } if self.is_alive(&holder, &connection) => {
                Err(TryError::Final(failure.into()))
            }
            _ => Err(TryError::Again("rank 0 of an earlier job is still there".to_owned())),
        }
    }

    fn wait_for<T>(
        &self,
        connection: &mut MessageSocket,
        step: impl Fn(&mut MessageSocket) -> io::Result<Option<T>>,
    ) -> Result<T, TryError> {
        let max_wait = silence_limit(self.config);
        let limit = clock::now() + max_wait;
        loop {
            match step(connection) {
                Ok(Some(done)) => return Ok(done),
                Ok(None) if clock::now() >= limit => {
                    let reason = format!("it said nothing for {max_wait:.1?}, or rank {} is frozen", self.master);
                    return Err(self.not_a_master(reason));
                }
                Ok(None) if clock::now() >= self.deadline => {
                    return Err(TryError::Again("it does not answer".to_owned()));
                }
                Ok(None) => self.warn_if_slow("it does not answer"),
                Err(error) if error.kind() == ErrorKind::InvalidData => {
                    return Err(self.not_a_master(error.to_string()));
                }
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    let error =
                        StartError::WrongSecret { rank: self.config.rank, address: self.master_address.to_string() };
                    return Err(TryError::Final(self.secret.obstacle().unwrap_or(error.into())));
                }
                // A proxy accepts and hangs up while nothing is behind it.
                Err(error) => return Err(error.into()),
            }
            let mut poll_set = PollSet::default();
            connection.register(&mut poll_set);
            poll_set.until(limit.min(self.deadline).min(clock::now() + WARN_AFTER / 10));
            poll_set.wait();
        }
    }

    /// Whether the rank of a running job still listens. If not, that job is ending, and this one may be the next.
    fn is_alive(&self, holder: &RankAddress, connection: &MessageSocket) -> bool {
        let scope = address::local_end(connection.socket()).map_or(0, address::scope_of);
        let address = address::scoped(holder.ip, holder.port, scope).as_socket();
        address::connect_any(address.as_slice(), self.deadline.min(clock::now() + CONNECT_TIMEOUT)).is_ok()
    }

    fn not_a_master(&self, reason: String) -> TryError {
        TryError::Final(StartError::NotAMaster { address: self.master_address.to_string(), reason }.into())
    }
}
