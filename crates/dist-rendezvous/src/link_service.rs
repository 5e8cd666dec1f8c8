//! The thread that opens links on first use, and receives new processes, once the job has met.

use std::collections::HashSet;
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use dist_core::config::Config;
use dist_core::error::{Result, TransportError};
use dist_core::membership::View;
use dist_core::topology::Topology;
use dist_core::wire;
use parking_lot::Mutex;
use socket2::SockRef;

use crate::address::start_connecting;
use crate::connector::{CONTROL_LANE, Connector, Outcome};
use crate::job_key::JobKey;
use crate::join_queue::{JoinHandler, JoinQueue};
use crate::master::Master;
use crate::messages::RankAddress;
use crate::poll::PollSet;
use crate::{LinkSocket, system};

/// Takes the peer, the lane, and the link.
type Deliver = Box<dyn Fn(usize, u8, Result<LinkSocket>) + Send + Sync>;

#[derive(Default)]
struct Requests {
    deliver: Option<Deliver>,
    join_queue: Option<JoinQueue>,
    /// Each with the entries of its joiners.
    generations: Vec<(Arc<View>, Arc<Topology>, Vec<RankAddress>)>,
    dials: Vec<(usize, u8, Option<usize>)>,
    asked: HashSet<(usize, u8)>,
    redials: Vec<(usize, u8, Instant)>,
}

/// Asks for new connections for resumable links, and for their further streams.
#[derive(Clone)]
pub struct Redialler(Weak<Mutex<Requests>>, Weak<UnixStream>);

impl Redialler {
    /// The link is then delivered once more, or an error. Gives `false` if the service has ended.
    pub fn redial(&self, peer: usize, lane: u8, deadline: Instant) -> bool {
        let Some((requests, wakeup)) = self.0.upgrade().zip(self.1.upgrade()) else { return false };
        requests.lock().redials.push((peer, lane, deadline));
        wake(&wakeup);
        true
    }
}

fn wake(wakeup: &UnixStream) {
    // If the socket is full, the thread has been woken already.
    let _ = SockRef::from(wakeup).send_with_flags(&[0], libc::MSG_NOSIGNAL);
}

/// Owns this rank's listeners. Dropping it waits for a delivery that is under way, and closes them.
pub struct LinkService {
    rank: usize,
    topology: Topology,
    entries: Vec<RankAddress>,
    key: JobKey,
    requests: Arc<Mutex<Requests>>,
    /// A byte wakes the thread, and the end of the stream ends it.
    wakeup: Arc<UnixStream>,
    thread: Option<JoinHandle<()>>,
    /// Rank 0 keeps the master's port, and after a regrouping, the lowest rank of each host.
    master: Option<Arc<Master>>,
}

impl LinkService {
    /// `early` holds the links that ranks which met sooner have opened already.
    pub(crate) fn start(
        rank: usize,
        topology: &Topology,
        connector: Connector,
        early: Vec<Outcome>,
        master: Option<Arc<Master>>,
    ) -> io::Result<Self> {
        let (entries, key) = (connector.directory.entries.clone(), connector.key.clone());
        let (wakeup, woken) = UnixStream::pair()?;
        wakeup.set_nonblocking(true)?;
        woken.set_nonblocking(true)?;
        let requests = Arc::<Mutex<Requests>>::default();
        let theirs = requests.clone();
        let thread = dist_core::process::spawn_service("dist-links", move || run(connector, early, &theirs, &woken))?;
        Ok(Self {
            rank,
            topology: topology.clone(),
            entries,
            key,
            requests,
            wakeup: wakeup.into(),
            thread: Some(thread),
            master,
        })
    }

    /// Gives `deliver` each link, on the link service's thread, beginning with those that are up already.
    ///
    /// Each peer and lane gets one link or one error, whichever side asked, and a resumable link more of either.
    /// A rank that was dialled has delivered the link before the dialler does. A dial to a frozen rank stays pending.
    pub fn serve(&self, deliver: Deliver) {
        self.requests.lock().deliver = Some(deliver);
        self.wake();
    }

    /// Lets new processes apply to `handler`.
    pub fn accept_joiners(&mut self, config: &Config, handler: Box<dyn JoinHandler>, view: Arc<View>) {
        self.take_over_port(config, &view);
        self.requests.lock().join_queue = Some(JoinQueue::new(config, handler, view, Arc::new(self.topology.clone())));
        self.wake();
    }

    /// Asks for a link to another rank, without waiting. Asking again does nothing. If the ranks share memory, the link
    /// has `shared_bytes` of it, zeroed and sealed against resizing.
    pub fn request(&self, peer: usize, lane: u8, shared_bytes: usize) {
        let mut requests = self.requests.lock();
        if requests.asked.insert((peer, lane)) {
            let shared = &self.topology.shared;
            let shares = shared[peer].is_some() && shared[peer] == shared[self.rank];
            requests.dials.push((peer, lane, shares.then_some(shared_bytes)));
            drop(requests);
            self.wake();
        }
    }

    pub fn redialler(&self) -> Redialler {
        Redialler(Arc::downgrade(&self.requests), Arc::downgrade(&self.wakeup))
    }

    /// Lets the joiners of the next generation in.
    pub fn install(&mut self, config: &Config, view: &Arc<View>, topology: &Arc<Topology>) {
        // A joiner whose address makes no sense cannot be reached, and so is lost.
        let entries = view
            .joiners
            .iter()
            .map(|joiner| wire::decode::<RankAddress>(&joiner.contact).unwrap_or(RankAddress::NOWHERE));
        let entries: Vec<_> = entries.collect();
        self.entries.extend_from_slice(&entries);
        if !entries.is_empty() {
            // This raises the soft limit. A link that then cannot be opened says so itself.
            let _ = super::limits::make_room(self.rank, view.ranks.len());
        }
        self.topology.clone_from(topology);
        self.requests.lock().generations.push((Arc::clone(view), Arc::clone(topology), entries));
        self.wake();
        self.take_over_port(config, view);
    }

    /// The master's port leads new processes to the job, so it must outlive rank 0.
    fn take_over_port(&mut self, config: &Config, view: &View) {
        let hosts = &self.topology.hosts;
        let is_lowest_here = view.ranks.iter().find(|&&rank| hosts[rank] == hosts[self.rank]) == Some(&self.rank);
        if view.generation > 0 && is_lowest_here && self.master.is_none() {
            self.master = Master::take_over(config, self.key.clone(), self.entries[self.rank].clone());
        }
    }

    /// Gives up the master's port, and sends away those that wait to join.
    pub fn stop_admitting(&mut self) {
        self.master = None;
        self.wake();
    }

    /// Where a rank listens, as `DIST_JOIN` takes it.
    pub fn address(&self, rank: usize) -> String {
        self.entries[rank].to_string()
    }

    /// Whether the kernel says that a rank of this host has closed its Unix socket, as it does only when it ends.
    pub fn has_closed(&self, peer: usize) -> bool {
        let is_here = self.topology.hosts[peer] == self.topology.hosts[self.rank];
        let address = self.entries[peer].local.filter(|_| is_here).and_then(|name| system::local_address(&name).ok());
        address.is_some_and(|to| start_connecting(&to).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused))
    }

    fn wake(&self) {
        wake(&self.wakeup);
    }
}

impl Drop for LinkService {
    fn drop(&mut self) {
        let _ = self.wakeup.shutdown(Shutdown::Write);
        // A delivery may drop the last handle to the engine, and with it this.
        if let Some(thread) = self.thread.take().filter(|thread| thread.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
    }
}

fn run(mut connector: Connector, mut held: Vec<Outcome>, requests: &Mutex<Requests>, mut wakeup: &UnixStream) {
    let (mut deliver, mut join_queue) = (None, None::<JoinQueue>);
    loop {
        let mut poll_set = PollSet::default();
        poll_set.readable(wakeup);
        // Until someone takes links, callers wait in the kernel's queue.
        if deliver.is_some() {
            connector.register(&mut poll_set);
            join_queue.iter().for_each(|join_queue| join_queue.register(&mut poll_set));
        }
        let ready = poll_set.wait();
        if ready.has(wakeup) {
            match wakeup.read(&mut [0; 256]) {
                Ok(1..) => {}
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Ok(0) | Err(_) => return,
            }
            let mut requests = requests.lock();
            deliver = requests.deliver.take().or(deliver);
            join_queue = requests.join_queue.take().or(join_queue);
            for (view, topology, entries) in requests.generations.drain(..) {
                connector.install(&view, entries);
                join_queue
                    .iter_mut()
                    .for_each(|join_queue| join_queue.install(Arc::clone(&view), Arc::clone(&topology)));
            }
            requests.dials.drain(..).for_each(|(peer, lane, shared_bytes)| connector.dial(peer, lane, shared_bytes));
            requests.redials.drain(..).for_each(|(peer, lane, deadline)| connector.redial(peer, lane, deadline));
        }
        let Some(deliver) = &deliver else { continue };
        let mut hand_over = |Outcome { peer, lane, link }| {
            deliver(peer, lane, link.map_err(|error| link_error(peer, lane, error)));
        };
        held.drain(..).for_each(&mut hand_over);
        connector.advance(&ready, &mut hand_over);
        join_queue.iter_mut().for_each(|join_queue| join_queue.advance(&mut connector, &ready, &mut hand_over));
    }
}

/// Running out of descriptors or memory is this rank's fault, and anything else the peer's or the network's.
fn link_error(peer: usize, lane: u8, error: std::io::Error) -> TransportError {
    match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS) => TransportError::io("open a link", error),
        Some(libc::ECONNREFUSED) if lane == CONTROL_LANE => TransportError::ChannelClosed { rank: peer },
        _ => TransportError::NoConnection { rank: peer, reason: error.to_string() },
    }
}
