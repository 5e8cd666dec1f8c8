//! A rank's side of start-up, from the moment that the master has let it in.

use std::cell::OnceCell;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dist_core::config::{Config, Transport};
use dist_core::error::{Result, TransportError};
use dist_core::log::{name_ranks, warn};
use dist_core::membership::View;
use dist_core::process::clock;
use dist_core::topology::Topology;
use socket2::Socket;

use crate::attempt::Attempt;
use crate::connector::{Connector, Directory};
use crate::control_links::{ControlLinks, TRIAL_BYTES};
use crate::heartbeat::{Heartbeat, silence_limit};
use crate::job_key::JobKey;
use crate::listener::Listener;
use crate::master::Master;
use crate::message_socket::MessageSocket;
use crate::messages::{RankAddress, RankInfo, StartFailure, ToMaster, ToMember, settings};
use crate::poll::PollSet;
use crate::{LinkService, Rendezvous, Token, address, fresh_token, interface, limits, system};

/// How long past its deadline a rank waits for the master to say who was late.
const GRACE: Duration = Duration::from_secs(1);

/// What this rank tells the master of itself, but for what only its connection can show.
pub(crate) fn rank_info(config: &Config) -> Result<RankInfo> {
    thread_local!(static THREAD: OnceCell<Token> = const { OnceCell::new() });
    let token = fresh_token().map_err(|error| TransportError::io("get random bytes", error))?;
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let addresses = config.interface.as_deref().map(interface::addresses_of).transpose()?;
    Ok(RankInfo {
        world_size: config.world_size,
        settings: settings(config),
        timeout: config.timeout,
        waited: Duration::ZERO,
        process: format!("process {} on {host}", std::process::id()),
        thread: THREAD.with(|thread| *thread.get_or_init(|| token)),
        addresses: addresses.filter(|_| !config.single_host).unwrap_or_default(),
        cores: system::cores(&host),
    })
}

/// Opens a rank's listeners. Also gives the reason if shared memory cannot be had.
pub(crate) fn listen(
    config: &Config,
    ip: IpAddr,
    scope: u32,
) -> io::Result<(Vec<Socket>, RankAddress, Option<String>)> {
    let tcp = address::listen_on(&address::scoped(ip, 0, scope))?;
    let port = address::local_end(&tcp).ok_or(io::ErrorKind::AddrNotAvailable)?.port();
    let name = fresh_token()?;
    let local = system::local_address(&name).and_then(|address| address::listen_on(&address));
    let wanted = config.transport != Transport::Tcp;
    let obstacle = match &local {
        _ if !wanted => None,
        Ok(_) => {
            dist_core::ipc::shared_memory(TRIAL_BYTES as u64).err().map(|error| format!("making it failed: {error}"))
        }
        Err(error) => Some(format!("opening a Unix socket failed: {error}")),
    };
    let entry = RankAddress { ip, port, local: local.is_ok().then_some(name), shares: wanted && obstacle.is_none() };
    Ok(([tcp].into_iter().chain(local).collect(), entry, obstacle))
}

/// Goes through the rounds that follow the join.
pub(crate) fn run_rounds(
    attempt: &Attempt,
    connection: MessageSocket,
    key: JobKey,
    master: Option<Arc<Master>>,
) -> Result<Rendezvous> {
    let config = &attempt.config;
    let deadline = attempt.started + config.timeout + GRACE;
    let mut member = Member {
        config,
        master: attempt.master,
        connection,
        deadline,
        heartbeat: Heartbeat::new(),
        heard: Duration::ZERO,
        told_failure: false,
    };
    let (topology, control_links) = member.rounds(key)?;
    let ControlLinks { connector, control, early, .. } = control_links;
    let mut view = View::first(config.world_size);
    view.ranks.retain(|&rank| !connector.directory.entries[rank].is_absent());
    let link_service = LinkService::start(config.rank, &topology, connector, early, master)
        .map_err(|error| TransportError::io("start the thread that opens links", error))?;
    Ok(Rendezvous { topology, view, control, link_service, exits: attempt.exits.clone() })
}

struct Member<'a> {
    config: &'a Config,
    /// The rank that runs the master.
    master: usize,
    connection: MessageSocket,
    deadline: Instant,
    heartbeat: Heartbeat,
    /// When the master last spoke, in heartbeats.
    heard: Duration,
    told_failure: bool,
}

impl Member<'_> {
    fn rounds(&mut self, key: JobKey) -> Result<(Topology, ControlLinks), StartFailure> {
        let Config { rank, world_size, .. } = *self.config;

        let ToMember::Listen { ip, scope: masters_scope } = self.next()? else { return Err(self.out_of_turn()) };
        let scope = address::local_end(self.connection.socket()).map(address::scope_of).filter(|&scope| scope != 0);
        let scope = scope.unwrap_or(masters_scope);
        let (listeners, entry, obstacle) = match listen(self.config, ip, scope) {
            Ok(listening) => listening,
            Err(error) => {
                return Err(
                    self.give_up(StartFailure::Lost { rank, reason: format!("it cannot listen on {ip}: {error}") })
                );
            }
        };
        self.connection.send(&ToMaster::Listening { entry });
        let listener = Listener::new(listeners, key.clone(), world_size);

        let ToMember::Directory { entries } = self.next()? else { return Err(self.out_of_turn()) };
        if entries.len() != world_size || entries[rank].is_absent() {
            return Err(self.out_of_turn());
        }
        limits::check_host(rank, &entries).map_err(|error| self.give_up(error.into()))?;
        let connector = Connector::new(rank, key, Directory { entries, scope }, listener);
        let mut control_links = ControlLinks::start(rank, connector, obstacle);

        let ToMember::Done { topology } = self.link(&mut control_links)? else { return Err(self.out_of_turn()) };
        let found = control_links.finished().filter(|_| topology.fits(world_size)).ok_or_else(|| self.out_of_turn())?;
        let has_neighbours = topology.hosts.iter().filter(|&&host| host == topology.hosts[rank]).count() > 1;
        if let Some(obstacle) = found.obstacle.as_ref().filter(|_| has_neighbours) {
            warn(&format!("rank {rank} uses TCP within its host, as it cannot have shared memory: {obstacle}"));
        }
        Ok((topology, control_links))
    }

    /// Opens this rank's links, and serves the others' until the master speaks.
    fn link(&mut self, control_links: &mut ControlLinks) -> Result<ToMember, StartFailure> {
        // A little more than the master allows, so that a frozen rank is called that, and not unreachable.
        let limit = silence_limit(self.config) + Duration::from_secs(1);
        let mut progressed = self.heartbeat.now();
        let mut told_links = false;
        loop {
            let mut poll_set = self.poll_set();
            control_links.connector.register(&mut poll_set);
            let ready = poll_set.wait();
            if let Some(message) = self.hear()? {
                return Ok(message);
            }
            match control_links.advance(&ready) {
                Ok(true) => progressed = self.heartbeat.now(),
                Ok(false) if self.heartbeat.now() - progressed <= limit => {}
                Ok(false) => control_links.stalled().into_iter().for_each(|failure| self.report(failure)),
                Err(failure) => self.report(failure),
            }
            if let Some(found) = control_links.finished().filter(|_| !told_links) {
                self.connection.send(&ToMaster::Linked { neighbours: found.clone() });
                told_links = true;
            }
        }
    }

    /// Tells the master. Its answer is the job's first failure, which may be another.
    fn report(&mut self, failure: StartFailure) {
        if !std::mem::replace(&mut self.told_failure, true) {
            self.connection.send(&ToMaster::Failed { failure });
        }
    }

    /// Reports a failure, and gives the job's first.
    fn give_up(&mut self, failure: StartFailure) -> StartFailure {
        self.report(failure);
        self.next().err().unwrap_or_else(|| self.out_of_turn())
    }

    /// Waits for the master to open the next round.
    fn next(&mut self) -> Result<ToMember, StartFailure> {
        loop {
            if let Some(message) = self.hear()? {
                return Ok(message);
            }
            self.poll_set().wait();
        }
    }

    fn poll_set(&self) -> PollSet<'_> {
        let mut poll_set = PollSet::default();
        self.connection.register(&mut poll_set);
        poll_set.until(self.heartbeat.next());
        poll_set
    }

    /// Reads what the master has said, and sends heartbeats.
    fn hear(&mut self) -> Result<Option<ToMember>, StartFailure> {
        while let Some(message) = self.connection.receive().map_err(|error| StartFailure::lost(self.master, &error))? {
            self.heard = self.heartbeat.now();
            match message {
                ToMember::Alive => {}
                ToMember::Waiting { waited, late } => {
                    warn(&format!("start-up has waited {} s for {}", waited.as_secs(), name_ranks(&late)));
                }
                ToMember::Failed { failure } => return Err(failure),
                message => return Ok(Some(message)),
            }
        }
        if self.heartbeat.beat() && self.connection.flush() {
            self.connection.send(&ToMaster::Alive);
        }
        if self.heartbeat.now() - self.heard > silence_limit(self.config) {
            return Err(StartFailure::silent(self.master, silence_limit(self.config)));
        }
        if clock::now() >= self.deadline {
            return Err(StartFailure::Timeout { waited: self.config.timeout, late: vec![self.master] });
        }
        Ok(None)
    }

    fn out_of_turn(&self) -> StartFailure {
        StartFailure::out_of_turn(self.master)
    }
}
