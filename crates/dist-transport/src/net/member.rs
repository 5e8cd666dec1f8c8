//! A rank's side of start-up, from the moment that the master has let it in.

use std::cell::OnceCell;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::door::Door;
use super::job_key::JobKey;
use super::line::Line;
use super::master::Master;
use super::mesh::{Mesh, TRIAL_BYTES};
use super::messages::{Entry, Failure, Join, Setting, ToMaster, ToMember};
use super::operator::{Directory, Operator};
use super::pulse::{Pulse, patience};
use super::watch::Watch;
use super::{Meeting, Roster, Switchboard, Token, address, fresh_token, interface, limits, system};
use crate::agreement::View;
use crate::config::{Config, Transport};
use crate::error::{Result, TransportError};
use crate::log::{name_ranks, warn};
use crate::process::clock;

/// How long past its deadline a rank waits for the master to say who was late.
const GRACE: Duration = Duration::from_secs(1);

/// What this rank tells the master of itself, but for what only its connection can show.
pub(super) fn introduce(config: &Config) -> Result<Join> {
    thread_local!(static THREAD: OnceCell<Token> = const { OnceCell::new() });
    let token = fresh_token().map_err(|error| TransportError::io("get random bytes", error))?;
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let addresses = config.interface.as_deref().map(interface::addresses_of).transpose()?;
    Ok(Join {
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

/// The settings that must be the same on all ranks.
pub(super) fn settings(config: &Config) -> Vec<Setting> {
    let settings = [
        ("DIST_TRANSPORT", config.transport.to_string()),
        ("DIST_HEARTBEAT_TIMEOUT", config.heartbeat_timeout.as_secs_f64().to_string()),
        ("DIST_REPRODUCIBLE", u8::from(config.reproducible).to_string()),
        ("DIST_TIMELINE", if config.timeline.is_some() { "set" } else { "not set" }.to_owned()),
        ("DIST_MIN_RANKS", config.min_ranks.map_or("not set".to_owned(), |least| least.to_string())),
        ("DIST_ELASTIC", u8::from(config.elastic).to_string()),
    ];
    settings.map(|(name, value)| Setting { name: name.to_owned(), value }).into()
}

/// Opens a rank's listeners. Also gives the reason if shared memory cannot be had.
pub(super) fn listen(config: &Config, ip: IpAddr, scope: u32) -> io::Result<(Vec<Socket>, Entry, Option<String>)> {
    let tcp = address::listen_on(&address::scoped(ip, 0, scope))?;
    let port = address::local_end(&tcp).ok_or(io::ErrorKind::AddrNotAvailable)?.port();
    let name = fresh_token()?;
    let local = system::local_address(&name).and_then(|address| address::listen_on(&address));
    let wanted = config.transport != Transport::Tcp;
    let obstacle = match &local {
        _ if !wanted => None,
        Ok(_) => system::shared_memory(TRIAL_BYTES).err().map(|error| format!("making it failed: {error}")),
        Err(error) => Some(format!("opening a Unix socket failed: {error}")),
    };
    let entry = Entry { ip, port, local: local.is_ok().then_some(name), shares: wanted && obstacle.is_none() };
    Ok(([tcp].into_iter().chain(local).collect(), entry, obstacle))
}

/// Goes through the rounds that follow the join.
pub(super) fn attend(
    config: &Config,
    started: Instant,
    line: Line,
    key: JobKey,
    master: Option<Arc<Master>>,
) -> Result<Meeting> {
    let deadline = started + config.timeout + GRACE;
    let mut member = Member { config, line, deadline, pulse: Pulse::new(), heard: Duration::ZERO, told_failure: false };
    let (roster, mesh) = member.rounds(key)?;
    let Mesh { operator, control, early, .. } = mesh;
    let switchboard = Switchboard::start(config.rank, &roster, operator, early, master)
        .map_err(|error| TransportError::io("start the thread that opens links", error))?;
    Ok(Meeting { roster, view: View::first(config.world_size), control, switchboard })
}

struct Member<'a> {
    config: &'a Config,
    line: Line,
    deadline: Instant,
    pulse: Pulse,
    /// When the master last spoke, by the pulse.
    heard: Duration,
    told_failure: bool,
}

impl Member<'_> {
    fn rounds(&mut self, key: JobKey) -> Result<(Roster, Mesh), Failure> {
        let Config { rank, world_size, .. } = *self.config;

        let ToMember::Listen { ip, scope: masters_scope } = self.next()? else { return Err(out_of_turn()) };
        let scope = address::local_end(self.line.socket()).map(address::scope_of).filter(|&scope| scope != 0);
        let scope = scope.unwrap_or(masters_scope);
        let (listeners, entry, obstacle) = match listen(self.config, ip, scope) {
            Ok(listening) => listening,
            Err(error) => {
                return Err(self.give_up(Failure::Lost { rank, reason: format!("it cannot listen on {ip}: {error}") }));
            }
        };
        self.line.send(&ToMaster::Listening { entry });
        let door = Door::new(listeners, key.clone(), world_size);

        let ToMember::Directory { entries } = self.next()? else { return Err(out_of_turn()) };
        if entries.len() != world_size {
            return Err(out_of_turn());
        }
        limits::check_host(rank, &entries).map_err(|error| self.give_up(error.into()))?;
        let operator = Operator::new(rank, key, Directory { entries, scope }, door);
        let mut mesh = Mesh::start(rank, operator, obstacle);

        let ToMember::Met { roster } = self.link(&mut mesh)? else { return Err(out_of_turn()) };
        let found = mesh.finished().filter(|_| roster.fits(world_size)).ok_or_else(out_of_turn)?;
        let has_neighbours = roster.hosts.iter().filter(|&&host| host == roster.hosts[rank]).count() > 1;
        if let Some(obstacle) = found.obstacle.as_ref().filter(|_| has_neighbours) {
            warn(&format!("rank {rank} uses TCP within its host, as it cannot have shared memory: {obstacle}"));
        }
        Ok((roster, mesh))
    }

    /// Opens this rank's links, and serves the others' until the master speaks.
    fn link(&mut self, mesh: &mut Mesh) -> Result<ToMember, Failure> {
        // A little more than the master's patience, so that a frozen rank is called that, and not unreachable.
        let limit = patience(self.config) + Duration::from_secs(1);
        let mut progressed = self.pulse.now();
        let mut told_links = false;
        loop {
            let mut watch = self.watch();
            mesh.operator.watch(&mut watch);
            let ready = watch.wait();
            if let Some(message) = self.hear()? {
                return Ok(message);
            }
            match mesh.advance(&ready) {
                Ok(true) => progressed = self.pulse.now(),
                Ok(false) if self.pulse.now() - progressed <= limit => {}
                Ok(false) => mesh.stalled().into_iter().for_each(|failure| self.report(failure)),
                Err(failure) => self.report(failure),
            }
            if let Some(found) = mesh.finished().filter(|_| !told_links) {
                self.line.send(&ToMaster::Linked { neighbours: found.clone() });
                told_links = true;
            }
        }
    }

    /// Tells the master. Its answer is the job's first failure, which may be another.
    fn report(&mut self, failure: Failure) {
        if !std::mem::replace(&mut self.told_failure, true) {
            self.line.send(&ToMaster::Failed { failure });
        }
    }

    /// Reports a failure, and gives the job's first.
    fn give_up(&mut self, failure: Failure) -> Failure {
        self.report(failure);
        self.next().err().unwrap_or_else(out_of_turn)
    }

    /// Waits for the master to open the next round.
    fn next(&mut self) -> Result<ToMember, Failure> {
        loop {
            if let Some(message) = self.hear()? {
                return Ok(message);
            }
            self.watch().wait();
        }
    }

    fn watch(&self) -> Watch<'_> {
        let mut watch = Watch::default();
        self.line.watch(&mut watch);
        watch.until(self.pulse.next());
        watch
    }

    /// Reads what the master has said, and keeps up the pulse.
    fn hear(&mut self) -> Result<Option<ToMember>, Failure> {
        while let Some(message) = self.line.receive().map_err(|error| Failure::lost(0, &error))? {
            self.heard = self.pulse.now();
            match message {
                ToMember::Alive {} => {}
                ToMember::Waiting { waited, late } => {
                    warn(&format!("start-up has waited {} s for {}", waited.as_secs(), name_ranks(&late)));
                }
                ToMember::Failed { failure } => return Err(failure),
                message => return Ok(Some(message)),
            }
        }
        if self.pulse.beat() && self.line.flush() {
            self.line.send(&ToMaster::Alive {});
        }
        if self.pulse.now() - self.heard > patience(self.config) {
            return Err(Failure::silent(0, patience(self.config)));
        }
        if clock::now() >= self.deadline {
            return Err(Failure::Timeout { waited: self.config.timeout, late: vec![0] });
        }
        Ok(None)
    }
}

fn out_of_turn() -> Failure {
    Failure::out_of_turn(0)
}
