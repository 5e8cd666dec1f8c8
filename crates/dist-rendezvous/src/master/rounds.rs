//! The master's side of the three rounds.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dist_core::config::{Config, Transport};
use dist_core::error::StartError;
use dist_core::log::warn;
use dist_core::process::clock;
use dist_core::topology::Topology;

use super::duplicate_check::DuplicateCheck;
use super::registry::{Refusal, Registry};
use crate::attempt::Attempt;
use crate::exits::ExitReports;
use crate::heartbeat::{Heartbeat, WARN_AFTER, pause_after, silence_limit};
use crate::listener::Listener;
use crate::master_address::MasterAddress;
use crate::message_socket::{MessageSocket, frame};
use crate::messages::{Neighbours, RankAddress, RankInfo, StartFailure, ToMaster, ToMember};
use crate::poll::{PollSet, Ready};
use crate::secret::Secret;
use crate::store::Store;
use crate::{address, cores, hosts, master_address};

/// How long the master stays after ranks disagreed, so that those still starting hear why and do not wait in vain.
const LINGER: Duration = Duration::from_secs(2);

struct Registered {
    connection: MessageSocket,
    /// When the rank last spoke, in heartbeats.
    heard: Duration,
    /// What it has said in this round.
    answer: Option<ToMaster>,
    /// When its start-up began, until it has been told whom it waits for.
    unwarned_since: Option<Instant>,
}

pub(super) struct Rounds {
    config: Config,
    exits: ExitReports,
    started: Instant,
    /// Until the first round is over, the ranks that have yet to come and are not absent.
    awaited: BTreeSet<usize>,
    listener: Listener,
    /// torchrun's store and the port to announce there, until all have joined.
    store: Option<(Store, u16)>,
    registry: Registry,
    ranks: BTreeMap<usize, Registered>,
    heartbeat: Heartbeat,
    duplicate_check: DuplicateCheck,
    /// The earliest deadline of any rank, and that rank's timeout.
    deadline: (Instant, Duration),
    /// How many processes of this job have come, whether or not they were registered.
    arrivals: usize,
    warned_of_other_job: bool,
}

impl Rounds {
    pub(super) fn new(
        Attempt { config, exits, started, .. }: Attempt,
        secret: Secret,
        listener: Listener,
        store: Option<(Store, u16)>,
        connection: MessageSocket,
        join: RankInfo,
    ) -> Self {
        Self {
            registry: Registry::new(&config, join),
            ranks: BTreeMap::from([(
                config.rank,
                Registered { connection, heard: Duration::ZERO, answer: None, unwarned_since: Some(started) },
            )]),
            heartbeat: Heartbeat::new(),
            duplicate_check: DuplicateCheck::new(secret),
            deadline: (started + config.timeout, config.timeout),
            arrivals: 1,
            warned_of_other_job: false,
            awaited: (config.rank + 1..config.world_size).collect(),
            config,
            exits,
            started,
            listener,
            store,
        }
    }

    /// Gathers the ranks and tells them the outcome. If the job has met, gives what is needed to serve the port.
    pub(super) fn run(mut self) -> Option<(Listener, Registry)> {
        match self.rounds() {
            Ok(topology) => {
                self.conclude(&ToMember::Done { topology });
                Some((self.listener, self.registry))
            }
            Err(failure) => {
                let message = ToMember::Failed { failure: failure.clone() };
                self.conclude(&message);
                if let StartFailure::Start { error } = failure {
                    self.linger(&error, &message);
                }
                None
            }
        }
    }

    fn rounds(&mut self) -> Result<Topology, StartFailure> {
        while self.awaits_any() {
            self.listener.check_keys()?;
            self.turn()?;
        }
        self.store = None;
        self.assign_addresses();

        let entries =
            self.collect(|answer| if let ToMaster::Listening { entry } = answer { Some(entry) } else { None })?;
        let entries = self.by_rank(entries, |_| RankAddress::NOWHERE);
        self.registry.entries.clone_from(&entries);
        self.tell_all(&ToMember::Directory { entries });

        let found =
            self.collect(|answer| if let ToMaster::Linked { neighbours } = answer { Some(neighbours) } else { None })?;
        let cores: Vec<_> = self.registry.joins.values().map(|join| &join.cores).collect();
        let found = self.by_rank(found, |rank| Neighbours { host: rank, shares_with: None, obstacle: None });
        let topology =
            hosts::topology(&self.registry.entries, &found, self.by_rank(cores::oversubscribed(&cores), |_| false));
        if self.config.transport == Transport::Shm {
            hosts::require_shared_memory(&topology, &Vec::from_iter(self.ranks.keys().copied()), &found)?;
        }
        Ok(topology)
    }

    fn awaits_any(&mut self) -> bool {
        self.exits.absent().iter().for_each(|rank| _ = self.awaited.remove(rank));
        !self.awaited.is_empty()
    }

    /// Makes a list by job rank of one with an item for each rank that has come.
    fn by_rank<T>(&self, items: Vec<T>, for_absent: impl Fn(usize) -> T) -> Vec<T> {
        let mut items: BTreeMap<_, _> = self.ranks.keys().copied().zip(items).collect();
        (0..self.config.world_size).map(|rank| items.remove(&rank).unwrap_or_else(|| for_absent(rank))).collect()
    }

    fn assign_addresses(&mut self) {
        let ends = self.ranks.values().filter_map(|registered| address::local_end(registered.connection.socket()));
        let (inside, outside): (Vec<SocketAddr>, Vec<_>) = ends.partition(|end| end.ip().is_loopback());
        let mut reached: Vec<IpAddr> = outside.iter().map(SocketAddr::ip).collect();
        let awaits_joiners = self.ranks.len() == 1 || self.ranks.len() < self.config.world_size;
        if reached.is_empty() && awaits_joiners {
            // No other host has come yet, but one may.
            reached = MasterAddress::of(&self.config).own_addresses();
        }
        let loopback = address::LOOPBACK[usize::from(inside.first().is_some_and(SocketAddr::is_ipv6))];
        let candidates: Vec<_> = self.registry.joins.values().map(|join| join.addresses.as_slice()).collect();
        let ips = address::assign(&candidates, &reached, loopback);

        let is_needlessly_exposed =
            ips.iter().all(IpAddr::is_loopback) && self.listener.listeners().iter().any(master_address::is_exposed);
        if let Some(&end) = inside.first().filter(|_| is_needlessly_exposed) {
            // The job turns out to be on one host, so the master leaves the network too.
            self.listener.listeners().clear();
            self.listener.listeners().extend(address::listen_on(&end.into()));
        }
        let scope = outside.iter().map(|&end| address::scope_of(end)).max().unwrap_or(0);
        for (registered, ip) in self.ranks.values_mut().zip(ips) {
            registered.connection.send(&ToMember::Listen { ip, scope });
        }
    }

    /// Waits for every rank's answer in this round.
    fn collect<T>(&mut self, expected: impl Fn(ToMaster) -> Option<T>) -> Result<Vec<T>, StartFailure> {
        while self.ranks.values().any(|registered| registered.answer.is_none()) {
            self.turn()?;
        }
        let answers =
            self.ranks.iter_mut().map(|(&rank, registered)| (rank, registered.answer.take().and_then(&expected)));
        answers.map(|(rank, answer)| answer.ok_or_else(|| StartFailure::out_of_turn(rank))).collect()
    }

    /// Sleeps until something happens, and deals with it.
    fn turn(&mut self) -> Result<(), StartFailure> {
        self.publish()?;
        let mut poll_set = PollSet::default();
        self.listener.register(&mut poll_set);
        self.ranks.values().for_each(|registered| registered.connection.register(&mut poll_set));
        poll_set.until(self.heartbeat.next().min(self.deadline.0));
        if self.store.is_some() {
            poll_set.until(clock::now() + pause_after(clock::since(self.started)));
        }
        let ready = poll_set.wait();
        self.hear(&ready)?;
        self.admit(&ready)?;
        self.check_timers()
    }

    fn publish(&mut self) -> Result<(), StartFailure> {
        let Some((store, port)) = &mut self.store else { return Ok(()) };
        store
            .publish(*port)
            .map_err(|error| StartFailure::Lost { rank: 0, reason: format!("torchrun's store failed: {error}") })
    }

    fn hear(&mut self, ready: &Ready) -> Result<(), StartFailure> {
        for (&rank, registered) in self.ranks.iter_mut().filter(|(_, registered)| ready.has(&registered.connection)) {
            while let Some(message) =
                registered.connection.receive().map_err(|error| StartFailure::lost(rank, &error))?
            {
                registered.heard = self.heartbeat.now();
                match message {
                    ToMaster::Alive => {}
                    ToMaster::Failed { failure } => return Err(failure),
                    answer if registered.answer.is_none() => registered.answer = Some(answer),
                    _ => return Err(StartFailure::out_of_turn(rank)),
                }
            }
        }
        Ok(())
    }

    fn admit(&mut self, ready: &Ready) -> Result<(), StartFailure> {
        let mut mismatch: Option<StartFailure> = None;
        for (mut connection, hello) in self.listener.admit_hellos(ready) {
            match self.registry.check(&hello) {
                // The job starts without it.
                Ok(_) if !self.awaited.remove(&hello.rank) => {}
                Ok(join) => self.register(hello.rank, connection, join),
                Err(Refusal::Ignored) => {}
                Err(Refusal::OtherJob(error)) => {
                    if !std::mem::replace(&mut self.warned_of_other_job, true) {
                        warn(&format!("refused a connection: {error}"));
                    }
                    connection.send(&ToMember::Failed { failure: error.into() });
                }
                Err(Refusal::Mismatch(error)) => {
                    self.arrivals += 1;
                    connection.send(&ToMember::Failed { failure: mismatch.get_or_insert(error.into()).clone() });
                }
            }
        }
        mismatch.map_or(Ok(()), Err)
    }

    fn register(&mut self, rank: usize, mut connection: MessageSocket, join: RankInfo) {
        connection.send(&ToMember::Alive);
        let left = join.timeout.saturating_sub(join.waited).min(self.config.timeout);
        self.deadline = self.deadline.min((clock::now() + left, join.timeout));
        let unwarned_since = Some(clock::now().checked_sub(join.waited).unwrap_or(self.started));
        self.ranks.insert(rank, Registered { connection, heard: self.heartbeat.now(), answer: None, unwarned_since });
        self.registry.joins.insert(rank, join);
        self.arrivals += 1;
    }

    fn check_timers(&mut self) -> Result<(), StartFailure> {
        let (deadline, timeout) = self.deadline;
        if clock::now() >= deadline {
            let late = self.late();
            return if late.is_empty() { Ok(()) } else { Err(StartFailure::Timeout { waited: timeout, late }) };
        }
        if !self.heartbeat.beat() {
            return Ok(());
        }
        let max_wait = silence_limit(&self.config);
        for (&rank, registered) in &mut self.ranks {
            if self.heartbeat.now() - registered.heard > max_wait {
                return Err(StartFailure::silent(rank, max_wait));
            }
            if registered.connection.flush() {
                registered.connection.send(&ToMember::Alive);
            }
        }
        if self.ranks.len() == 1 {
            self.duplicate_check.check(&self.config, self.started, &self.registry.joins[&self.config.rank])?;
        }
        let late = self.late();
        for registered in self.ranks.values_mut().filter(|_| !late.is_empty()) {
            if let Some(since) = registered.unwarned_since.take_if(|since| clock::since(*since) >= WARN_AFTER) {
                registered.connection.send(&ToMember::Waiting { waited: clock::since(since), late: late.clone() });
            }
        }
        Ok(())
    }

    /// The ranks that hold up this round.
    fn late(&self) -> Vec<usize> {
        if !self.awaited.is_empty() {
            return self.awaited.iter().copied().collect();
        }
        // While links open, healthy ranks wait for a frozen one. Only that one has also fallen silent.
        let unanswered = self.ranks.keys().copied().filter(|rank| self.ranks[rank].answer.is_none());
        let is_silent = |rank: &usize| self.heartbeat.now() - self.ranks[rank].heard >= Duration::from_secs(1);
        let (silent, others): (Vec<_>, Vec<_>) = unanswered.partition(is_silent);
        if silent.is_empty() { others } else { silent }
    }

    fn tell_all(&mut self, message: &ToMember) {
        let frame = frame(message);
        self.ranks.values_mut().for_each(|registered| registered.connection.send_frame(Arc::clone(&frame)));
    }

    /// Sends the last message. This rank hears it last, since its process may end as soon as it has.
    fn conclude(&mut self, message: &ToMember) {
        let (frame, deadline) = (frame(message), clock::now() + silence_limit(&self.config));
        let mut others = self.ranks.split_off(&(self.config.rank + 1));
        for ranks in [&mut others, &mut self.ranks] {
            ranks.values_mut().for_each(|registered| registered.connection.send_frame(Arc::clone(&frame)));
            ranks.values_mut().for_each(|registered| registered.connection.drain(deadline));
        }
    }

    fn linger(&mut self, error: &StartError, message: &ToMember) {
        let claimed = if let StartError::WorldSizeMismatch { world_size, .. } = *error { world_size } else { 0 };
        let (since, expected) = (clock::now(), self.config.world_size.max(claimed));
        while self.arrivals < expected && clock::since(since) < LINGER && self.publish().is_ok() {
            let mut poll_set = PollSet::default();
            self.listener.register(&mut poll_set);
            poll_set.until(clock::now() + pause_after(clock::since(since)));
            let ready = poll_set.wait();
            for (mut connection, _) in self.listener.admit_hellos(&ready) {
                connection.send(message);
                self.arrivals += 1;
            }
        }
    }
}
