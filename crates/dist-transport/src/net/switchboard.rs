//! The thread that opens links on first use, once the job has met.

use std::collections::HashSet;
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use socket2::SockRef;

use super::master::Master;
use super::operator::{Operator, Outcome};
use super::watch::Watch;
use super::{Connection, Roster};
use crate::error::{Result, TransportError};

/// Takes the peer, the lane, and the link.
type Deliver = Box<dyn Fn(usize, u8, Result<Connection>) + Send + Sync>;

#[derive(Default)]
struct Orders {
    deliver: Option<Deliver>,
    dials: Vec<(usize, u8, Option<usize>)>,
    asked: HashSet<(usize, u8)>,
}

/// Owns this rank's listeners. Dropping it waits for a delivery that is under way, and closes them.
pub(crate) struct Switchboard {
    /// For each rank, whether this one shares memory with it.
    shares_with: Vec<bool>,
    orders: Arc<Mutex<Orders>>,
    /// A byte wakes the thread, and the end of the stream ends it.
    bell: UnixStream,
    thread: Option<JoinHandle<()>>,
    /// Rank 0 keeps the master's port, to tell a rank that comes twice.
    _master: Option<Arc<Master>>,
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
        let shares_with = roster.shared.iter().map(|&group| group.is_some() && group == roster.shared[rank]).collect();
        let (bell, ringing) = UnixStream::pair()?;
        bell.set_nonblocking(true)?;
        ringing.set_nonblocking(true)?;
        let orders = Arc::<Mutex<Orders>>::default();
        let theirs = orders.clone();
        let thread = thread::Builder::new().name("dist-links".into());
        let thread = thread.spawn(move || run(operator, early, &theirs, &ringing))?;
        Ok(Self { shares_with, orders, bell, thread: Some(thread), _master: master })
    }

    /// Gives `deliver` each link, on the switchboard's thread, beginning with those that are up already.
    ///
    /// Each peer and lane gets one link or one error, whichever side asked. A rank that was dialled has delivered the
    /// link before the dialler does. A dial to a frozen rank stays pending.
    pub(crate) fn serve(&self, deliver: Deliver) {
        self.orders.lock().deliver = Some(deliver);
        self.ring();
    }

    /// Asks for a link to another rank, without waiting. Asking again does nothing. If the ranks share memory, the link
    /// has `shared_bytes` of it, zeroed and sealed against resizing.
    pub(crate) fn request(&self, peer: usize, lane: u8, shared_bytes: usize) {
        let mut orders = self.orders.lock();
        if orders.asked.insert((peer, lane)) {
            orders.dials.push((peer, lane, self.shares_with[peer].then_some(shared_bytes)));
            drop(orders);
            self.ring();
        }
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
    let mut deliver = None;
    loop {
        let mut watch = Watch::default();
        watch.readable(bell);
        // Until someone takes links, callers wait in the kernel's queue.
        if deliver.is_some() {
            operator.watch(&mut watch);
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
            orders.dials.drain(..).for_each(|(peer, lane, shared_bytes)| operator.dial(peer, lane, shared_bytes));
        }
        let Some(deliver) = &deliver else { continue };
        let mut hand_over = |Outcome { peer, lane, link }| {
            deliver(peer, lane, link.map_err(|error| link_error(peer, error)));
        };
        held.drain(..).for_each(&mut hand_over);
        operator.advance(&ready, &mut hand_over);
    }
}

/// Running out of descriptors or memory is this rank's fault, and anything else the peer's or the network's.
fn link_error(peer: usize, error: std::io::Error) -> TransportError {
    match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS) => TransportError::io("open a link", error),
        _ => TransportError::NoConnection { rank: peer, reason: error.to_string() },
    }
}
