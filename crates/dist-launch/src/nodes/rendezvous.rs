//! How the launchers find each other, prove the secret and number their ranks.

use std::collections::BTreeMap;
use std::io::{self, BufReader};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dist_core::config::{DEFAULT_PORT, is_loopback};
use dist_core::error::SECRET_CURES;
use dist_core::process::clock;
use dist_rendezvous::handshake::{self, Secret, Stream, Verifier};
use dist_transport::Config;
use parking_lot::Mutex;

use super::link::{self, Link};
use crate::console::say;
use crate::environment::{NodeAssignment, job_id};
use crate::error::{Context, Error, Result};
use crate::event::{self, Event, Events, NewConnection};
use crate::job_result::runs;
use crate::messages::{Hello, Message, Place};
use crate::options::{MAX_RANKS, Options};

const DEFAULT_HOST: &str = "127.0.0.1";
/// For one try at connecting, and for each step of a greeting.
const STEP_TIMEOUT: Duration = Duration::from_secs(5);
/// Greetings in progress at once. A launcher that is turned away tries again.
const MAX_GREETINGS: usize = 256;
const POLL: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_millis(200);
/// When to first tell the user what is being waited for. Each reminder comes four times as late.
const FIRST_REMINDER: Duration = Duration::from_secs(1);

struct NodeRendezvous<'a> {
    events: &'a Events,
    hello: Hello,
    host: String,
    port: u16,
    settings: &'a Config,
    secret: Secret,
    start: Instant,
    reminder: Duration,
}

pub(super) fn connect(options: &Options, settings: &Config, events: &Events) -> Result<(Vec<Link>, NodeAssignment)> {
    let hello = Hello {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        node: options.node_rank,
        nodes: options.nnodes,
        ranks: options.nproc_per_node,
        max_restarts: options.max_restarts,
        min_ranks: options.min_ranks.unwrap_or(0),
        elastic: options.elastic,
    };
    let host = options.master_addr.clone().unwrap_or_else(|| DEFAULT_HOST.to_owned());
    let rendezvous = NodeRendezvous {
        events,
        hello,
        secret: Secret::load(settings.secret.as_deref(), is_loopback(&host))?,
        host,
        port: options.master_port.unwrap_or(DEFAULT_PORT),
        settings,
        start: clock::now(),
        reminder: FIRST_REMINDER,
    };
    if options.node_rank == 0 { rendezvous.lead() } else { rendezvous.join() }
}

impl NodeRendezvous<'_> {
    fn lead(mut self) -> Result<(Vec<Link>, NodeAssignment)> {
        let mut joined = BTreeMap::new();
        if let Err(error) = self.gather(&mut joined) {
            joined.values().for_each(|(link, _)| link.send(&Message::quit(0, &error)));
            return Err(error);
        }
        let own_host = joined.values().find_map(|(link, _)| link.ends()[0]);
        let (mut places, job_id) = (vec![Place { ranks: 0..self.hello.ranks, host: own_host }], job_id()?);
        for (link, ranks) in joined.values() {
            let first = places[places.len() - 1].ranks.end;
            places.push(Place { ranks: first..first + ranks, host: link.ends()[1].or(own_host) });
        }
        let start = Message::Start { places: places.clone(), job_id: job_id.clone() };
        joined.values().for_each(|(link, _)| link.send(&start));
        Ok((joined.into_values().map(|(link, _)| link).collect(), self.assignment(places, job_id)?))
    }

    /// Listens until `joined` has the link and rank count of every other node.
    fn gather(&mut self, joined: &mut BTreeMap<u32, (Link, u32)>) -> Result<()> {
        let listeners = handshake::listen(&self.host, self.port).doing(format!("listen on port {}", self.port))?;
        let verifier = Arc::new(
            Verifier::new(&self.secret, self.settings.encrypt, &self.host, self.port).doing("get random bytes")?,
        );
        while joined.len() + 1 < self.hello.nodes as usize {
            verifier.give_key();
            for listener in &listeners {
                for (stream, from) in std::iter::from_fn(|| listener.accept().ok()).take(MAX_GREETINGS) {
                    self.greet(stream, from, verifier.clone())?;
                }
            }
            let nodes = self.hello.nodes;
            match self.next_event(|| format!("node {}", runs((1..nodes).filter(|node| !joined.contains_key(node)))))? {
                Some(Event::Connected(Ok(NewConnection(stream, hello)))) => {
                    if let Some(reason) = refusal(&self.hello, &hello, joined.contains_key(&hello.node)) {
                        let _ = link::write(stream, &Message::Quit { reason: reason.clone() });
                        return Err(Error::Nodes(reason));
                    }
                    joined.insert(hello.node, (self.open(stream, hello.node)?, hello.ranks));
                }
                // It may come again.
                Some(Event::NodeLost { node, .. }) => drop(joined.remove(&node)),
                _ => {}
            }
        }
        Ok(())
    }

    /// Has a thread hear out a new connection, so that a silent one delays nobody.
    fn greet(&self, stream: TcpStream, from: SocketAddr, verifier: Arc<Verifier>) -> Result<()> {
        if Arc::strong_count(&verifier) > MAX_GREETINGS {
            return Ok(());
        }
        let (cure, events) = (self.cure(), self.events.sender());
        let handle = move || -> io::Result<NewConnection> {
            link::set_timeouts(&stream, STEP_TIMEOUT)?;
            let stream = verifier.verify(stream)?;
            // Only heartbeats can follow the hello for now, so the buffer takes nothing that matters with it.
            let hello = link::read(&mut BufReader::new(stream.clone()))?;
            Ok(NewConnection(stream, hello))
        };
        event::spawn(move || {
            match handle() {
                Ok(connection) => drop(events.send(Event::Connected(Ok(connection)))),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    say(format_args!("refused a connection from {}: {error}; {cure}", from.ip()));
                }
                // Health checks and port scans end here.
                Err(_) => {}
            }
        })
        .map(drop)
    }

    fn join(mut self) -> Result<(Vec<Link>, NodeAssignment)> {
        let master = format!("node 0 at {} port {}", self.host, self.port);
        let obstacle = self.keep_dialling()?;
        let mut link = None;
        loop {
            let reached = link.is_some();
            let awaited =
                || if reached { "the other nodes".to_owned() } else { format!("{master} ({})", obstacle.lock()) };
            match self.next_event(awaited)? {
                Some(Event::Connected(connection)) => link = Some(self.open(connection?.0, 0)?),
                Some(Event::Message { message: Message::Start { places, job_id }, .. }) => {
                    return Ok((link.into_iter().collect(), self.assignment(places, job_id)?));
                }
                Some(Event::Message { message: Message::Quit { reason }, .. }) => return Err(Error::Nodes(reason)),
                Some(Event::NodeLost { reason, .. }) => {
                    return Err(Error::Nodes(format!("the launcher of node 0 was lost: {reason}")));
                }
                _ => {}
            }
        }
    }

    /// Has a thread try to reach node 0, since no signal can cut a name lookup short. Gives its latest obstacle.
    fn keep_dialling(&self) -> Result<Arc<Mutex<String>>> {
        let obstacle = Arc::new(Mutex::new("no answer yet".to_owned()));
        let (latest, events, encrypt) = (Arc::downgrade(&obstacle), self.events.sender(), self.settings.encrypt);
        let (host, port, secret, hello, cure) =
            (self.host.clone(), self.port, self.secret.clone(), self.hello.clone(), self.cure());
        event::spawn(move || {
            let connection = loop {
                match dial(&host, port, &secret, encrypt, &hello) {
                    Ok(stream) => break Ok(NewConnection(stream, hello)),
                    Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                        break Err(Error::Nodes(format!("cannot join node 0: {error}; {cure}")));
                    }
                    Err(error) => match latest.upgrade() {
                        Some(latest) => *latest.lock() = link::explain(&error, STEP_TIMEOUT),
                        None => return,
                    },
                }
                std::thread::sleep(RETRY);
            };
            let _ = events.send(Event::Connected(connection));
        })?;
        Ok(obstacle)
    }

    /// Waits briefly for an event. Fails on a signal or at the deadline, and now and then says what is `awaited`.
    fn next_event(&mut self, awaited: impl Fn() -> String) -> Result<Option<Event>> {
        if clock::since(self.start) > self.settings.timeout {
            return Err(Error::Nodes(format!(
                "waited {:?} (DIST_TIMEOUT) in vain for {}",
                self.settings.timeout,
                awaited()
            )));
        }
        if clock::since(self.start) > self.reminder {
            self.reminder *= 4;
            let doubt = "; only this host reaches the master's address, so give nodes on several hosts --master-addr";
            say(format_args!("waiting for {}{}", awaited(), if is_loopback(&self.host) { doubt } else { "" }));
        }
        match self.events.next(POLL) {
            Some(Event::Stop(signal)) => Err(Error::Interrupted(signal)),
            event => Ok(event),
        }
    }

    /// What to do about a launcher that has another secret.
    fn cure(&self) -> String {
        self.secret.obstacle().map_or_else(|| SECRET_CURES.to_owned(), |obstacle| obstacle.to_string())
    }

    fn open(&self, stream: Stream, node: u32) -> Result<Link> {
        Link::open(stream, node, self.settings.heartbeat_timeout, self.events.sender())
    }

    fn assignment(self, places: Vec<Place>, job_id: String) -> Result<NodeAssignment> {
        let own_and_last = places.get(self.hello.node as usize).zip(places.last());
        let (own, last) = own_and_last.ok_or_else(|| Error::Nodes("node 0 has given this node no ranks".to_owned()))?;
        let (first_rank, world_size) = (own.ranks.start, last.ranks.end);
        Ok(NodeAssignment { first_rank, world_size, places, master_addr: self.host, master_port: self.port, job_id })
    }
}

fn dial(host: &str, port: u16, secret: &Secret, encrypt: Option<bool>, hello: &Hello) -> io::Result<Stream> {
    let stream = handshake::connect(host, port, STEP_TIMEOUT)?;
    link::set_timeouts(&stream, STEP_TIMEOUT)?;
    let mut stream = handshake::prove(stream, secret, encrypt, host)?;
    link::write(&mut stream, hello)?;
    Ok(stream)
}

/// Why `theirs` cannot be part of the job that node 0 was started for, if so.
fn refusal(ours: &Hello, theirs: &Hello, taken: bool) -> Option<String> {
    let node = theirs.node;
    let differ = |what: &str, ours: &dyn ToString, theirs: &dyn ToString| {
        let (ours, theirs) = (ours.to_string(), theirs.to_string());
        (ours != theirs).then(|| format!("node {node} has {what} {theirs}, but node 0 has {what} {ours}"))
    };
    differ("distrun", &ours.version, &theirs.version)
        .or_else(|| differ("--nnodes", &ours.nodes, &theirs.nodes))
        .or_else(|| differ("--max-restarts", &ours.max_restarts, &theirs.max_restarts))
        .or_else(|| differ("--elastic", &ours.elastic, &theirs.elastic))
        .or_else(|| differ("--min-ranks", &ours.min_ranks, &theirs.min_ranks))
        .or_else(|| taken.then(|| format!("two launchers have --node-rank {node}")))
        .or_else(|| {
            let sane = (1..ours.nodes).contains(&node) && (1..=MAX_RANKS).contains(&theirs.ranks);
            (!sane).then(|| format!("a launcher claims to be node {node} with {} ranks", theirs.ranks))
        })
}
