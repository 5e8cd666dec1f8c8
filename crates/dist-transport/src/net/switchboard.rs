//! The thread that opens links on first use, and receives new processes, once the job has met.

use std::collections::HashSet;
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use socket2::SockRef;

use super::address::start_connecting;
use super::job_key::JobKey;
use super::lobby::{Host, Lobby};
use super::master::Master;
use super::messages::Entry;
use super::operator::{CONTROL_LANE, Operator, Outcome};
use super::watch::Watch;
use super::{Connection, Roster, system};
use crate::agreement::View;
use crate::config::Config;
use crate::error::{Result, TransportError};
use crate::wire::Wire;

/// Takes the peer, the lane, and the link.
type Deliver = Box<dyn Fn(usize, u8, Result<Connection>) + Send + Sync>;

#[derive(Default)]
struct Orders {
    deliver: Option<Deliver>,
    lobby: Option<Lobby>,
    /// Each with the entries of its newcomers.
    generations: Vec<(Arc<View>, Arc<Roster>, Vec<Entry>)>,
    dials: Vec<(usize, u8, Option<usize>)>,
    asked: HashSet<(usize, u8)>,
}

/// Owns this rank's listeners. Dropping it waits for a delivery that is under way, and closes them.
pub(crate) struct Switchboard {
    rank: usize,
    roster: Roster,
    entries: Vec<Entry>,
    key: JobKey,
    orders: Arc<Mutex<Orders>>,
    /// A byte wakes the thread, and the end of the stream ends it.
    bell: UnixStream,
    thread: Option<JoinHandle<()>>,
    /// Rank 0 keeps the master's port, and after a regrouping, the lowest rank of each host.
    master: Option<Arc<Master>>,
}

impl Switchboard {
    /// `early` holds the links that ranks which met sooner have opened already.
    pub(super) fn start(
        rank: usize,
        roster: &Roster,
        operator: Operator,
        early: Vec<Outcome>,
        master: Option<Arc<Master>>,
    ) -> io::Result<Self> {
        let (entries, key) = (operator.directory.entries.clone(), operator.key.clone());
        let (bell, ringing) = UnixStream::pair()?;
        bell.set_nonblocking(true)?;
        ringing.set_nonblocking(true)?;
        let orders = Arc::<Mutex<Orders>>::default();
        let theirs = orders.clone();
        let thread = crate::process::spawn_service("dist-links", move || run(operator, early, &theirs, &ringing))?;
        Ok(Self { rank, roster: roster.clone(), entries, key, orders, bell, thread: Some(thread), master })
    }

    /// Gives `deliver` each link, on the switchboard's thread, beginning with those that are up already.
    ///
    /// Each peer and lane gets one link or one error, whichever side asked. A rank that was dialled has delivered the
    /// link before the dialler does. A dial to a frozen rank stays pending.
    pub(crate) fn serve(&self, deliver: Deliver) {
        self.orders.lock().deliver = Some(deliver);
        self.ring();
    }

    /// Lets new processes apply to `host`.
    pub(crate) fn open_lobby(&mut self, config: &Config, host: Box<dyn Host>, view: Arc<View>) {
        self.mind_port(config, &view);
        self.orders.lock().lobby = Some(Lobby::new(config, host, view, Arc::new(self.roster.clone())));
        self.ring();
    }

    /// Asks for a link to another rank, without waiting. Asking again does nothing. If the ranks share memory, the link
    /// has `shared_bytes` of it, zeroed and sealed against resizing.
    pub(crate) fn request(&self, peer: usize, lane: u8, shared_bytes: usize) {
        let mut orders = self.orders.lock();
        if orders.asked.insert((peer, lane)) {
            let shared = &self.roster.shared;
            let shares = shared[peer].is_some() && shared[peer] == shared[self.rank];
            orders.dials.push((peer, lane, shares.then_some(shared_bytes)));
            drop(orders);
            self.ring();
        }
    }

    /// Lets the newcomers of the next generation in.
    pub(crate) fn install(&mut self, config: &Config, view: &Arc<View>, roster: &Arc<Roster>) {
        // A newcomer whose address makes no sense cannot be reached, and so is lost.
        let entries = view.newcomers.iter().map(|newcomer| Entry::decode(&newcomer.contact).unwrap_or(Entry::NOWHERE));
        let entries: Vec<_> = entries.collect();
        self.entries.extend_from_slice(&entries);
        if !entries.is_empty() {
            // This raises the soft limit. A link that then cannot be opened says so itself.
            let _ = super::limits::make_room(self.rank, view.ranks.len());
        }
        self.roster.clone_from(roster);
        self.orders.lock().generations.push((Arc::clone(view), Arc::clone(roster), entries));
        self.ring();
        self.mind_port(config, view);
    }

    /// The master's port leads new processes to the job, so it must outlive rank 0.
    fn mind_port(&mut self, config: &Config, view: &View) {
        let hosts = &self.roster.hosts;
        let is_lowest_here = view.ranks.iter().find(|&&rank| hosts[rank] == hosts[self.rank]) == Some(&self.rank);
        if view.generation > 0 && is_lowest_here && self.master.is_none() {
            self.master = Master::take_over(config, self.key.clone(), self.entries[self.rank].clone());
        }
    }

    /// Gives up the master's port, and sends away those that wait to join.
    pub(crate) fn stand_down(&mut self) {
        self.master = None;
        self.ring();
    }

    /// Where a rank listens, as `DIST_JOIN` takes it.
    pub(crate) fn address(&self, rank: usize) -> String {
        self.entries[rank].to_string()
    }

    /// Whether the kernel says that a rank of this host has closed its Unix socket, as it does only when it ends.
    pub(crate) fn has_closed(&self, peer: usize) -> bool {
        let is_here = self.roster.hosts[peer] == self.roster.hosts[self.rank];
        let address = self.entries[peer].local.filter(|_| is_here).and_then(|name| system::local_address(&name).ok());
        address.is_some_and(|to| start_connecting(&to).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused))
    }

    fn ring(&self) {
        // If the socket is full, the thread has been woken already.
        let _ = SockRef::from(&self.bell).send_with_flags(&[0], libc::MSG_NOSIGNAL);
    }
}

impl Drop for Switchboard {
    fn drop(&mut self) {
        let _ = self.bell.shutdown(Shutdown::Write);
        // A delivery may drop the last handle to the engine, and with it this.
        if let Some(thread) = self.thread.take().filter(|thread| thread.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
    }
}

fn run(mut operator: Operator, mut held: Vec<Outcome>, orders: &Mutex<Orders>, mut bell: &UnixStream) {
    let (mut deliver, mut lobby) = (None, None::<Lobby>);
    loop {
        let mut watch = Watch::default();
        watch.readable(bell);
        // Until someone takes links, callers wait in the kernel's queue.
        if deliver.is_some() {
            operator.watch(&mut watch);
            lobby.iter().for_each(|lobby| lobby.watch(&mut watch));
        }
        let ready = watch.wait();
        if ready.has(bell) {
            match bell.read(&mut [0; 256]) {
                Ok(1..) => {}
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Ok(0) | Err(_) => return,
            }
            let mut orders = orders.lock();
            deliver = orders.deliver.take().or(deliver);
            lobby = orders.lobby.take().or(lobby);
            for (view, roster, entries) in orders.generations.drain(..) {
                operator.install(&view, entries);
                lobby.iter_mut().for_each(|lobby| lobby.install(Arc::clone(&view), Arc::clone(&roster)));
            }
            orders.dials.drain(..).for_each(|(peer, lane, shared_bytes)| operator.dial(peer, lane, shared_bytes));
        }
        let Some(deliver) = &deliver else { continue };
        let mut hand_over = |Outcome { peer, lane, link }| {
            deliver(peer, lane, link.map_err(|error| link_error(peer, lane, error)));
        };
        held.drain(..).for_each(&mut hand_over);
        operator.advance(&ready, &mut hand_over);
        lobby.iter_mut().for_each(|lobby| lobby.advance(&mut operator, &ready, &mut hand_over));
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
