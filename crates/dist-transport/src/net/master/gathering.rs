//! The master's side of the three rounds.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::guests::{Guests, Refusal};
use super::scout::Scout;
use crate::config::{Config, Transport};
use crate::log::warn;
use crate::net::door::Door;
use crate::net::line::{Line, frame};
use crate::net::messages::{Failure, Join, Knock, ToMaster, ToMember};
use crate::net::pulse::{Pulse, WARN_AFTER, patience, pause_after};
use crate::net::secret::Secret;
use crate::net::store::Store;
use crate::net::watch::{Ready, Watch};
use crate::net::{Roster, StartError, address, cores, venue};
use crate::process::clock;

/// How long the master stays after ranks disagreed, so that those still starting hear why and do not wait in vain.
const LINGER: Duration = Duration::from_secs(2);

struct Seat {
    line: Line,
    /// When the rank last spoke, by the pulse.
    heard: Duration,
    /// What it has said in this round.
    answer: Option<ToMaster>,
    /// When its start-up began, until it has been told whom it waits for.
    untold_since: Option<Instant>,
}

pub(super) struct Gathering {
    config: Config,
    started: Instant,
    door: Door,
    /// torchrun's store and the port to announce there, until all have joined.
    store: Option<(Store, u16)>,
    guests: Guests,
    seats: BTreeMap<usize, Seat>,
    pulse: Pulse,
    scout: Scout,
    /// The earliest deadline of any rank, and that rank's timeout.
    deadline: (Instant, Duration),
    /// How many processes of this job have come, whether or not they got a seat.
    arrivals: usize,
    warned_of_stranger: bool,
}

impl Gathering {
    pub(super) fn new(
        config: Config,
        secret: Secret,
        started: Instant,
        door: Door,
        store: Option<(Store, u16)>,
        line: Line,
        join: Join,
    ) -> Self {
        Self {
            guests: Guests::new(&config, join),
            seats: BTreeMap::from([(
                0,
                Seat { line, heard: Duration::ZERO, answer: None, untold_since: Some(started) },
            )]),
            pulse: Pulse::new(),
            scout: Scout::new(secret),
            deadline: (started + config.timeout, config.timeout),
            arrivals: 1,
            warned_of_stranger: false,
            config,
            started,
            door,
            store,
        }
    }

    /// Gathers the ranks and tells them the outcome. If the job has met, gives what is needed to mind the port.
    pub(super) fn run(mut self) -> Option<(Door, Guests)> {
        match self.rounds() {
            Ok(roster) => {
                self.conclude(&ToMember::Met { roster });
                Some((self.door, self.guests))
            }
            Err(failure) => {
                let message = ToMember::Failed { failure: failure.clone() };
                self.conclude(&message);
                if let Failure::Start { error } = failure {
                    self.linger(&error, &message);
                }
                None
            }
        }
    }

    fn rounds(&mut self) -> Result<Roster, Failure> {
        while self.seats.len() < self.config.world_size {
            self.door.check_keys()?;
            self.turn()?;
        }
        self.store = None;
        self.assign_addresses();

        let entries =
            self.collect(|answer| if let ToMaster::Listening { entry } = answer { Some(entry) } else { None })?;
        self.guests.entries.clone_from(&entries);
        self.tell_all(&ToMember::Directory { entries });

        let found =
            self.collect(|answer| if let ToMaster::Linked { neighbours } = answer { Some(neighbours) } else { None })?;
        let cores: Vec<_> = self.guests.joins.values().map(|join| &join.cores).collect();
        let roster = Roster::from_findings(&self.guests.entries, &found, cores::crowded(&cores));
        if self.config.transport == Transport::Shm {
            roster.require_shared_memory(&found)?;
        }
        Ok(roster)
    }

    fn assign_addresses(&mut self) {
        let ends = self.seats.values().filter_map(|seat| address::local_end(seat.line.socket()));
        let (inside, outside): (Vec<SocketAddr>, Vec<_>) = ends.partition(|end| end.ip().is_loopback());
        let reached: Vec<IpAddr> = outside.iter().map(SocketAddr::ip).collect();
        let loopback = address::LOOPBACK[usize::from(inside.first().is_some_and(SocketAddr::is_ipv6))];
        let candidates: Vec<_> = self.guests.joins.values().map(|join| join.addresses.as_slice()).collect();
        let ips = address::assign(&candidates, &reached, loopback);

        let is_needlessly_exposed =
            ips.iter().all(IpAddr::is_loopback) && self.door.listeners().iter().any(venue::is_exposed);
        if let Some(&end) = inside.first().filter(|_| is_needlessly_exposed) {
            // The job turns out to be on one host, so the master leaves the network too.
            self.door.listeners().clear();
            self.door.listeners().extend(address::listen_on(&end.into()));
        }
        let scope = outside.iter().map(|&end| address::scope_of(end)).max().unwrap_or(0);
        for (seat, ip) in self.seats.values_mut().zip(ips) {
            seat.line.send(&ToMember::Listen { ip, scope });
        }
    }

    /// Waits for every rank's answer in this round.
    fn collect<T>(&mut self, expected: impl Fn(ToMaster) -> Option<T>) -> Result<Vec<T>, Failure> {
        while self.seats.values().any(|seat| seat.answer.is_none()) {
            self.turn()?;
        }
        let answers = self.seats.iter_mut().map(|(&rank, seat)| (rank, seat.answer.take().and_then(&expected)));
        answers.map(|(rank, answer)| answer.ok_or_else(|| Failure::out_of_turn(rank))).collect()
    }

    /// Sleeps until something happens, and deals with it.
    fn turn(&mut self) -> Result<(), Failure> {
        self.publish()?;
        let mut watch = Watch::default();
        self.door.watch(&mut watch);
        self.seats.values().for_each(|seat| seat.line.watch(&mut watch));
        watch.until(self.pulse.next().min(self.deadline.0));
        if self.store.is_some() {
            watch.until(clock::now() + pause_after(clock::since(self.started)));
        }
        let ready = watch.wait();
        self.hear(&ready)?;
        self.admit(&ready)?;
        self.keep_time()
    }

    fn publish(&mut self) -> Result<(), Failure> {
        let Some((store, port)) = &mut self.store else { return Ok(()) };
        store
            .publish(*port)
            .map_err(|error| Failure::Lost { rank: 0, reason: format!("torchrun's store failed: {error}") })
    }

    fn hear(&mut self, ready: &Ready) -> Result<(), Failure> {
        for (&rank, seat) in self.seats.iter_mut().filter(|(_, seat)| ready.has(&seat.line)) {
            while let Some(message) = seat.line.receive().map_err(|error| Failure::lost(rank, &error))? {
                seat.heard = self.pulse.now();
                match message {
                    ToMaster::Alive {} => {}
                    ToMaster::Failed { failure } => return Err(failure),
                    answer if seat.answer.is_none() => seat.answer = Some(answer),
                    _ => return Err(Failure::out_of_turn(rank)),
                }
            }
        }
        Ok(())
    }

    fn admit(&mut self, ready: &Ready) -> Result<(), Failure> {
        let mut misfit: Option<Failure> = None;
        for (mut line, knock) in self.door.admit::<Knock>(ready) {
            match self.guests.check(&knock) {
                Ok(join) => self.seat(knock.rank, line, join),
                Err(Refusal::Ignored) => {}
                Err(Refusal::Stranger(error)) => {
                    if !std::mem::replace(&mut self.warned_of_stranger, true) {
                        warn(&format!("refused a connection: {error}"));
                    }
                    line.send(&ToMember::Failed { failure: error.into() });
                }
                Err(Refusal::Misfit(error)) => {
                    self.arrivals += 1;
                    line.send(&ToMember::Failed { failure: misfit.get_or_insert(error.into()).clone() });
                }
            }
        }
        misfit.map_or(Ok(()), Err)
    }

    fn seat(&mut self, rank: usize, mut line: Line, join: Join) {
        line.send(&ToMember::Alive {});
        let left = join.timeout.saturating_sub(join.waited).min(self.config.timeout);
        self.deadline = self.deadline.min((clock::now() + left, join.timeout));
        let untold_since = Some(clock::now().checked_sub(join.waited).unwrap_or(self.started));
        self.seats.insert(rank, Seat { line, heard: self.pulse.now(), answer: None, untold_since });
        self.guests.joins.insert(rank, join);
        self.arrivals += 1;
    }

    fn keep_time(&mut self) -> Result<(), Failure> {
        let (deadline, timeout) = self.deadline;
        if clock::now() >= deadline {
            let late = self.late();
            return if late.is_empty() { Ok(()) } else { Err(Failure::Timeout { waited: timeout, late }) };
        }
        if !self.pulse.beat() {
            return Ok(());
        }
        let patience = patience(&self.config);
        for (&rank, seat) in &mut self.seats {
            if self.pulse.now() - seat.heard > patience {
                return Err(Failure::silent(rank, patience));
            }
            if seat.line.flush() {
                seat.line.send(&ToMember::Alive {});
            }
        }
        if self.seats.len() == 1 {
            self.scout.check(&self.config, self.started, &self.guests.joins[&0])?;
        }
        let late = self.late();
        for seat in self.seats.values_mut().filter(|_| !late.is_empty()) {
            if let Some(since) = seat.untold_since.take_if(|since| clock::since(*since) >= WARN_AFTER) {
                seat.line.send(&ToMember::Waiting { waited: clock::since(since), late: late.clone() });
            }
        }
        Ok(())
    }

    /// The ranks that hold up this round.
    fn late(&self) -> Vec<usize> {
        let ranks = 0..self.config.world_size;
        if self.seats.len() < ranks.len() {
            return ranks.filter(|rank| !self.seats.contains_key(rank)).collect();
        }
        // While links open, healthy ranks wait for a frozen one. Only that one has also fallen silent.
        let unanswered = ranks.filter(|rank| self.seats[rank].answer.is_none());
        let is_silent = |rank: &usize| self.pulse.now() - self.seats[rank].heard >= Duration::from_secs(1);
        let (silent, others): (Vec<_>, Vec<_>) = unanswered.partition(is_silent);
        if silent.is_empty() { others } else { silent }
    }

    fn tell_all(&mut self, message: &ToMember) {
        let frame = frame(message);
        self.seats.values_mut().for_each(|seat| seat.line.send_frame(Arc::clone(&frame)));
    }

    /// Sends the last message. Rank 0 hears it last, since its process may end as soon as it has.
    fn conclude(&mut self, message: &ToMember) {
        let (frame, deadline) = (frame(message), clock::now() + patience(&self.config));
        let mut others = self.seats.split_off(&1);
        for seats in [&mut others, &mut self.seats] {
            seats.values_mut().for_each(|seat| seat.line.send_frame(Arc::clone(&frame)));
            seats.values_mut().for_each(|seat| seat.line.drain(deadline));
        }
    }

    fn linger(&mut self, error: &StartError, message: &ToMember) {
        let claimed = if let StartError::WorldSizeMismatch { world_size, .. } = *error { world_size } else { 0 };
        let (since, expected) = (clock::now(), self.config.world_size.max(claimed));
        while self.arrivals < expected && clock::since(since) < LINGER && self.publish().is_ok() {
            let mut watch = Watch::default();
            self.door.watch(&mut watch);
            watch.until(clock::now() + pause_after(clock::since(since)));
            let ready = watch.wait();
            for (mut line, _) in self.door.admit::<Knock>(&ready) {
                line.send(message);
                self.arrivals += 1;
            }
        }
    }
}
