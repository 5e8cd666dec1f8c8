//! A new process's side of joining a running job.
//!
//! ```text
//! joiner                                   each member
//!   Hello: settings                   -->  checks them
//!                                     <--  Running: the members, and where they listen
//!   JoinRequest: where it listens       -->  once it has reached them all
//!                                     <--  Admitted: the new generation, when the ranks regroup
//!   opens a control link to every rank
//! ```
//!
//! So a process that cannot reach every member never disturbs the job.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dist_core::config::{Config, MAX_RANKS, Transport, split_address};
use dist_core::error::{Result, SECRET_CURES, StartError, TransportError};
use dist_core::log::warn;
use dist_core::membership::{JoinRequest, View};
use dist_core::process::clock;
use dist_core::wire;

use crate::address::start_connecting;
use crate::connector::{CONTROL_LANE, Connector, Directory};
use crate::heartbeat::{WARN_AFTER, pause_after};
use crate::job_key::JobKey;
use crate::listener::Listener;
use crate::master_client::{self, CONNECT_TIMEOUT, TryError};
use crate::message_socket::MessageSocket;
use crate::messages::{RankAddress, RankInfo, RunningJob, ToJoiner};
use crate::poll::PollSet;
use crate::secret::Secret;
use crate::{ExitReports, LinkService, Rendezvous, address, fresh_token, limits, master_address, member, system};

/// How long every address may refuse before the job counts as over. A survivor may be about to take the master's port.
const GONE_AFTER: Duration = Duration::from_secs(5);

/// Waits until the job admits this process, and sets its rank in `config`.
pub fn join(config: &mut Config) -> Result<Rendezvous> {
    config.validate()?;
    let (started, contacts) = (clock::now(), config.join.clone());
    let (join, secret) = (member::rank_info(config)?, master_address::secret_for(config)?);
    let warn_at = Some(started + WARN_AFTER);
    let mut joiner = Joiner { config, join, secret, key: None, contacts, started, answered: started, warn_at };
    loop {
        let reason = match joiner.try_once() {
            Ok(rendezvous) => return Ok(rendezvous),
            Err(TryError::Final(error)) => return Err(error),
            Err(TryError::Again(reason)) => reason,
        };
        let (waited, addresses) = (clock::since(started), joiner.config.join.join(", "));
        if waited >= joiner.config.timeout {
            let reason = format!("the job at {addresses} did not admit it within {waited:.1?}: {reason}");
            return Err(StartError::JoinRefused { reason }.into());
        } else if clock::since(joiner.answered) >= GONE_AFTER {
            return Err(StartError::JobGone { addresses }.into());
        }
        if joiner.warn_at.take_if(|moment| clock::now() >= *moment).is_some() {
            warn(&format!("a new process has waited {} s for the job at {addresses}: {reason}", waited.as_secs()));
        }
        std::thread::sleep(pause_after(waited).max(Duration::from_millis(5)));
    }
}

struct Joiner<'a> {
    config: &'a mut Config,
    join: RankInfo,
    secret: Secret,
    /// That of the job which answered last.
    key: Option<JobKey>,
    /// The addresses that it was given, and then those of the members that it last heard of.
    contacts: Vec<String>,
    started: Instant,
    /// When the job last seemed to be there.
    answered: Instant,
    /// When to say what it waits for, unless it has.
    warn_at: Option<Instant>,
}

impl Joiner<'_> {
    fn try_once(&mut self) -> Result<Rendezvous, TryError> {
        let (job, scope) = self.find_job()?;
        let listed = job.members.iter().map(|&rank| job.entries[rank].to_string());
        self.contacts = self.config.join.iter().cloned().chain(listed).collect();
        limits::make_room(self.config.rank, job.members.len() + 1).map_err(|error| TryError::Final(error.into()))?;
        let mut connections = Vec::new();
        for &rank in &job.members {
            let (connection, _) = self.call_member(&job.entries[rank], scope).map_err(|miss| match miss {
                TryError::Again(why) => {
                    TryError::Again(format!("cannot reach rank {rank} at {}: {why}", job.entries[rank]))
                }
                last => last,
            })?;
            connections.push((rank, connection));
        }
        let key = self.key.clone().ok_or_else(out_of_turn)?;
        let (listeners, entry, obstacle) = member::listen(self.config, self.own_address(&connections)?, scope)?;
        let join_request = self.join_request(&job, &entry)?;
        if self.config.transport == Transport::Shm && join_request.shared != job.topology.shared[job.members[0]] {
            let why = obstacle.unwrap_or_else(|| "it is on another host, or runs as another user".to_owned());
            return Err(refusal(format!("DIST_TRANSPORT is shm, but it cannot share memory with the job: {why}")));
        }
        connections.iter_mut().for_each(|(_, connection)| connection.send(&join_request));

        let (rank, job, view) = self.await_admission(&mut connections, &join_request)?;
        (self.config.rank, self.config.world_size) = (rank, view.next_rank);
        let listener = Listener::new(listeners, key.clone(), view.ranks.len());
        let mut connector = Connector::new(rank, key, Directory { entries: job.entries, scope }, listener);
        view.ranks.iter().filter(|&&peer| peer < rank).for_each(|&peer| connector.dial(peer, CONTROL_LANE, None));
        connector.held = connections.into_iter().filter(|(peer, _)| view.contains(*peer)).collect();
        let link_service = LinkService::start(rank, &job.topology, connector, Vec::new(), None);
        let link_service =
            link_service.map_err(|error| TryError::Final(TransportError::io("start a thread", error)))?;
        let (topology, view) = (Arc::unwrap_or_clone(job.topology), Arc::unwrap_or_clone(view));
        Ok(Rendezvous { topology, view, control: Vec::new(), link_service, exits: ExitReports::open(self.config) })
    }

    /// Asks the first contact that answers who is in the job. Also gives the interface of link-local addresses.
    fn find_job(&mut self) -> Result<(RunningJob, u32), TryError> {
        let mut last = TryError::Again("no address was given".to_owned());
        for contact in self.contacts.clone() {
            let (host, port) = split_address("DIST_JOIN", &contact).map_err(TryError::Final)?;
            let addresses = address::resolve(host, port, clock::now() + CONNECT_TIMEOUT);
            self.answered = if addresses.is_err() { clock::now() } else { self.answered };
            let found = addresses.map_err(TryError::from).and_then(|addresses| {
                let (connection, answer) = self.call(&addresses, Some(host))?;
                let scope = address::local_end(connection.socket()).map_or(0, address::scope_of);
                match answer {
                    ToJoiner::Running { job } if job.is_sound() => Ok((job, scope)),
                    ToJoiner::Elsewhere { entry } => Ok((self.call_member(&entry, scope)?.1, scope)),
                    _ => Err(out_of_turn()),
                }
            });
            match found {
                Err(again @ TryError::Again(_)) => last = again,
                settled => return settled,
            }
        }
        Err(last)
    }

    fn call_member(&mut self, entry: &RankAddress, scope: u32) -> Result<(MessageSocket, RunningJob), TryError> {
        match self.call(address::scoped(entry.ip, entry.port, scope).as_socket().as_slice(), None)? {
            (connection, ToJoiner::Running { job }) if job.is_sound() => Ok((connection, job)),
            _ => Err(out_of_turn()),
        }
    }

    fn call(&mut self, addresses: &[SocketAddr], host: Option<&str>) -> Result<(MessageSocket, ToJoiner), TryError> {
        let socket = address::connect_any(addresses, clock::now() + CONNECT_TIMEOUT);
        // A host that does not answer may be cut off for a while, and so may still have the job.
        let is_refused = socket.as_ref().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
        let call = |socket| {
            master_client::call(self.config, &self.secret, (socket, host), self.key.as_ref(), self.join.clone())
        };
        let answer = socket.map_err(TryError::from).and_then(call);
        match answer {
            // Another program may have been given the port of a rank that has ended.
            Err(TryError::Final(TransportError::Start(StartError::NotAMaster { reason, .. }))) => {
                Err(TryError::Again(reason))
            }
            Err(TryError::Final(TransportError::Start(StartError::WrongSecret { .. }))) => {
                Err(refusal(match self.secret {
                    Secret::KeyFile(_) => format!("its key file is not the job's; {SECRET_CURES}"),
                    _ => "its DIST_SECRET is not the job's".to_owned(),
                }))
            }
            answer => {
                self.answered = if is_refused { self.answered } else { clock::now() };
                let (connection, key, answer) = answer?;
                self.key = Some(key);
                Ok((connection, answer))
            }
        }
    }

    /// Where its connections to the members come from, unless an interface was named.
    fn own_address(&self, connections: &[(usize, MessageSocket)]) -> io::Result<IpAddr> {
        let mut ends = connections
            .iter()
            .filter_map(|(_, connection)| address::local_end(connection.socket()))
            .map(|end| end.ip());
        let used = ends.clone().find(|ip| !ip.is_loopback()).or(ends.next()).ok_or(ErrorKind::AddrNotAvailable)?;
        let named = self.join.addresses.iter().find(|ip| ip.is_ipv6() == used.is_ipv6() && !used.is_loopback());
        Ok(named.copied().unwrap_or(used))
    }

    fn join_request(&self, job: &RunningJob, entry: &RankAddress) -> io::Result<JoinRequest> {
        // Only a process of this host can reach a rank's Unix socket.
        let reach =
            |rank: usize| start_connecting(&system::local_address(job.entries[rank].local.as_ref()?).ok()?).ok();
        let reached: Vec<_> = job.members.iter().filter_map(|&rank| Some((rank, reach(rank)?))).collect();
        let at_same_address = job.entries.iter().position(|other| other.ip == entry.ip);
        let neighbour = reached.first().map(|(rank, _)| *rank).or(at_same_address);
        let is_usable = |(_, socket): &&(_, _)| system::check_same_user(socket).is_ok();
        let shared = reached.iter().filter(is_usable).find_map(|(rank, _)| job.topology.shared[*rank]);
        // Processes that come to a new host at once do not know of each other, yet must arrive at the same number.
        let label = |user| {
            MAX_RANKS + (BuildHasherDefault::<DefaultHasher>::default().hash_one((entry.ip, user)) as usize >> 1)
        };

        Ok(JoinRequest {
            token: fresh_token()?,
            host: neighbour.map_or(label(0), |rank| job.topology.hosts[rank]),
            shared: entry.shares.then(|| shared.unwrap_or(label(rustix::process::geteuid().as_raw()))),
            oversubscribed: neighbour.is_some_and(|rank| job.topology.oversubscribed[rank]),
            contact: wire::encode(entry),
        })
    }

    fn await_admission(
        &mut self,
        connections: &mut Vec<(usize, MessageSocket)>,
        join_request: &JoinRequest,
    ) -> Result<(usize, RunningJob, Arc<View>), TryError> {
        let deadline = self.started + self.config.timeout;
        while !connections.is_empty() {
            let mut poll_set = PollSet::default();
            connections.iter().for_each(|(_, connection)| connection.register(&mut poll_set));
            poll_set.until(self.warn_at.map_or(deadline, |moment| moment.min(deadline)));
            let ready = poll_set.wait();
            self.answered = clock::now();
            let mut answer = None;
            connections.retain_mut(|(_, connection)| {
                answer.is_some()
                    || !ready.has(connection)
                    || connection.receive().map(|message| answer = message).is_ok()
            });
            match answer {
                Some(ToJoiner::Admitted { job, view }) if job.is_sound() && view.is_sound() => {
                    let own = view.joiner_ranks().find(|(_, joiner)| *joiner == join_request).map(|(rank, _)| rank);
                    let rank = own.filter(|_| job.entries.len() == view.next_rank).ok_or_else(out_of_turn)?;
                    return Ok((rank, job, view));
                }
                Some(_) => return Err(out_of_turn()),
                None if clock::now() >= deadline => {
                    return Err(TryError::Again("its ranks did not regroup".to_owned()));
                }
                None => {}
            }
            if self.warn_at.take_if(|moment| clock::now() >= *moment).is_some() {
                warn(&format!("a new process has waited {WARN_AFTER:?} for the job's ranks to regroup and let it in"));
            }
        }
        Err(TryError::Again("its ranks have hung up".to_owned()))
    }
}

fn refusal(reason: String) -> TryError {
    TryError::Final(StartError::JoinRefused { reason }.into())
}

fn out_of_turn() -> TryError {
    TryError::Again("it sent a message that joining does not expect".to_owned())
}
