//! A new process's side of joining a running job.
//!
//! ```text
//! joiner                                   each member
//!   Knock: settings                   -->  checks them
//!                                     <--  Running: the members, and where they listen
//!   Applicant: where it listens       -->  once it has reached them all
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

use super::address::start_connecting;
use super::door::Door;
use super::error::SECRET_CURES;
use super::job_key::JobKey;
use super::line::Line;
use super::messages::{Entry, Job, Join, ToJoiner};
use super::operator::{CONTROL_LANE, Directory, Operator};
use super::pulse::{WARN_AFTER, pause_after};
use super::secret::Secret;
use super::seek::{self, CONNECT_TIMEOUT, Miss};
use super::watch::Watch;
use super::{Meeting, StartError, Switchboard, address, fresh_token, limits, member, system, venue};
use crate::agreement::{Applicant, View};
use crate::config::{Config, MAX_RANKS, Transport, split_address};
use crate::error::{Result, TransportError};
use crate::log::warn;
use crate::process::clock;
use crate::wire::Wire;

/// How long every address may refuse before the job counts as over. A survivor may be about to take the master's port.
const GONE_AFTER: Duration = Duration::from_secs(5);

/// Waits until the job admits this process, and sets its rank in `config`.
pub(crate) fn join(config: &mut Config) -> Result<Meeting> {
    config.validate()?;
    let (started, contacts) = (clock::now(), config.join.clone());
    let (join, secret) = (member::introduce(config)?, venue::secret_for(config)?);
    let warn_at = Some(started + WARN_AFTER);
    let mut joiner = Joiner { config, join, secret, key: None, contacts, started, answered: started, warn_at };
    loop {
        let reason = match joiner.try_once() {
            Ok(meeting) => return Ok(meeting),
            Err(Miss::Final(error)) => return Err(error),
            Err(Miss::Again(reason)) => reason,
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
    join: Join,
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
    fn try_once(&mut self) -> Result<Meeting, Miss> {
        let (job, scope) = self.find_job()?;
        let listed = job.members.iter().map(|&rank| job.entries[rank].to_string());
        self.contacts = self.config.join.iter().cloned().chain(listed).collect();
        limits::make_room(self.config.rank, job.members.len() + 1).map_err(|error| Miss::Final(error.into()))?;
        let mut lines = Vec::new();
        for &rank in &job.members {
            let (line, _) = self.call_member(&job.entries[rank], scope).map_err(|miss| match miss {
                Miss::Again(why) => Miss::Again(format!("cannot reach rank {rank} at {}: {why}", job.entries[rank])),
                last => last,
            })?;
            lines.push((rank, line));
        }
        let key = self.key.clone().ok_or_else(out_of_turn)?;
        let (listeners, entry, obstacle) = member::listen(self.config, self.own_address(&lines)?, scope)?;
        let applicant = self.application(&job, &entry)?;
        if self.config.transport == Transport::Shm && applicant.shared != job.roster.shared[job.members[0]] {
            let why = obstacle.unwrap_or_else(|| "it is on another host, or runs as another user".to_owned());
            return Err(refusal(format!("DIST_TRANSPORT is shm, but it cannot share memory with the job: {why}")));
        }
        lines.iter_mut().for_each(|(_, line)| line.send(&applicant));

        let (rank, job, view) = self.await_admission(&mut lines, &applicant)?;
        (self.config.rank, self.config.world_size) = (rank, view.next_rank);
        let door = Door::new(listeners, key.clone(), view.ranks.len());
        let mut operator = Operator::new(rank, key, Directory { entries: job.entries, scope }, door);
        view.ranks.iter().filter(|&&peer| peer < rank).for_each(|&peer| operator.dial(peer, CONTROL_LANE, None));
        operator.held = lines.into_iter().filter(|(peer, _)| view.contains(*peer)).collect();
        let switchboard = Switchboard::start(rank, &job.roster, operator, Vec::new(), None);
        let switchboard = switchboard.map_err(|error| Miss::Final(TransportError::io("start a thread", error)))?;
        let (roster, view) = (Arc::unwrap_or_clone(job.roster), Arc::unwrap_or_clone(view));
        Ok(Meeting { roster, view, control: Vec::new(), switchboard })
    }

    /// Asks the first contact that answers who is in the job. Also gives the interface of link-local addresses.
    fn find_job(&mut self) -> Result<(Job, u32), Miss> {
        let mut last = Miss::Again("no address was given".to_owned());
        for contact in self.contacts.clone() {
            let (host, port) = split_address("DIST_JOIN", &contact).map_err(Miss::Final)?;
            let addresses = address::resolve(host, port, clock::now() + CONNECT_TIMEOUT);
            self.answered = if addresses.is_err() { clock::now() } else { self.answered };
            let found = addresses.map_err(Miss::from).and_then(|addresses| {
                let (line, answer) = self.call(&addresses, Some(host))?;
                let scope = address::local_end(line.socket()).map_or(0, address::scope_of);
                match answer {
                    ToJoiner::Running { job } if job.is_sound() => Ok((job, scope)),
                    ToJoiner::Elsewhere { entry } => Ok((self.call_member(&entry, scope)?.1, scope)),
                    _ => Err(out_of_turn()),
                }
            });
            match found {
                Err(again @ Miss::Again(_)) => last = again,
                settled => return settled,
            }
        }
        Err(last)
    }

    fn call_member(&mut self, entry: &Entry, scope: u32) -> Result<(Line, Job), Miss> {
        match self.call(address::scoped(entry.ip, entry.port, scope).as_socket().as_slice(), None)? {
            (line, ToJoiner::Running { job }) if job.is_sound() => Ok((line, job)),
            _ => Err(out_of_turn()),
        }
    }

    fn call(&mut self, addresses: &[SocketAddr], host: Option<&str>) -> Result<(Line, ToJoiner), Miss> {
        let socket = address::connect_any(addresses, clock::now() + CONNECT_TIMEOUT);
        // A host that does not answer may be cut off for a while, and so may still have the job.
        let is_refused = socket.as_ref().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
        let call = |socket| seek::call(self.config, &self.secret, (socket, host), self.key.as_ref(), self.join.clone());
        let answer = socket.map_err(Miss::from).and_then(call);
        match answer {
            // Another program may have been given the port of a rank that has ended.
            Err(Miss::Final(TransportError::Start(StartError::NotAMaster { reason, .. }))) => Err(Miss::Again(reason)),
            Err(Miss::Final(TransportError::Start(StartError::WrongSecret { .. }))) => {
                Err(refusal(match self.secret {
                    Secret::KeyFile(_) => format!("its key file is not the job's; {SECRET_CURES}"),
                    _ => "its DIST_SECRET is not the job's".to_owned(),
                }))
            }
            answer => {
                self.answered = if is_refused { self.answered } else { clock::now() };
                let (line, key, answer) = answer?;
                self.key = Some(key);
                Ok((line, answer))
            }
        }
    }

    /// Where its connections to the members come from, unless an interface was named.
    fn own_address(&self, lines: &[(usize, Line)]) -> io::Result<IpAddr> {
        let mut ends = lines.iter().filter_map(|(_, line)| address::local_end(line.socket())).map(|end| end.ip());
        let used = ends.clone().find(|ip| !ip.is_loopback()).or(ends.next()).ok_or(ErrorKind::AddrNotAvailable)?;
        let named = self.join.addresses.iter().find(|ip| ip.is_ipv6() == used.is_ipv6() && !used.is_loopback());
        Ok(named.copied().unwrap_or(used))
    }

    fn application(&self, job: &Job, entry: &Entry) -> io::Result<Applicant> {
        // Only a process of this host can reach a rank's Unix socket.
        let reach =
            |rank: usize| start_connecting(&system::local_address(job.entries[rank].local.as_ref()?).ok()?).ok();
        let reached: Vec<_> = job.members.iter().filter_map(|&rank| Some((rank, reach(rank)?))).collect();
        let at_same_address = job.entries.iter().position(|other| other.ip == entry.ip);
        let neighbour = reached.first().map(|(rank, _)| *rank).or(at_same_address);
        let is_usable = |(_, socket): &&(_, _)| system::check_same_user(socket).is_ok();
        let shared = reached.iter().filter(is_usable).find_map(|(rank, _)| job.roster.shared[*rank]);
        // Processes that come to a new host at once do not know of each other, yet must arrive at the same number.
        let label = |user| {
            MAX_RANKS + (BuildHasherDefault::<DefaultHasher>::default().hash_one((entry.ip, user)) as usize >> 1)
        };
        let mut contact = Vec::new();
        entry.put(&mut contact);
        Ok(Applicant {
            token: fresh_token()?,
            host: neighbour.map_or(label(0), |rank| job.roster.hosts[rank]),
            shared: entry.shares.then(|| shared.unwrap_or(label(rustix::process::geteuid().as_raw()))),
            crowded: neighbour.is_some_and(|rank| job.roster.crowded[rank]),
            contact,
        })
    }

    fn await_admission(
        &mut self,
        lines: &mut Vec<(usize, Line)>,
        applicant: &Applicant,
    ) -> Result<(usize, Job, Arc<View>), Miss> {
        let deadline = self.started + self.config.timeout;
        while !lines.is_empty() {
            let mut watch = Watch::default();
            lines.iter().for_each(|(_, line)| line.watch(&mut watch));
            watch.until(self.warn_at.map_or(deadline, |moment| moment.min(deadline)));
            let ready = watch.wait();
            self.answered = clock::now();
            let mut answer = None;
            lines.retain_mut(|(_, line)| {
                answer.is_some() || !ready.has(line) || line.receive().map(|message| answer = message).is_ok()
            });
            match answer {
                Some(ToJoiner::Admitted { job, view }) if job.is_sound() && view.is_sound() => {
                    let own = view.arrivals().find(|(_, newcomer)| *newcomer == applicant).map(|(rank, _)| rank);
                    let rank = own.filter(|_| job.entries.len() == view.next_rank).ok_or_else(out_of_turn)?;
                    return Ok((rank, job, view));
                }
                Some(_) => return Err(out_of_turn()),
                None if clock::now() >= deadline => return Err(Miss::Again("its ranks did not regroup".to_owned())),
                None => {}
            }
            if self.warn_at.take_if(|moment| clock::now() >= *moment).is_some() {
                warn(&format!("a new process has waited {WARN_AFTER:?} for the job's ranks to regroup and let it in"));
            }
        }
        Err(Miss::Again("its ranks have hung up".to_owned()))
    }
}

fn refusal(reason: String) -> Miss {
    Miss::Final(StartError::JoinRefused { reason }.into())
}

fn out_of_turn() -> Miss {
    Miss::Again("it sent a message that joining does not expect".to_owned())
}
