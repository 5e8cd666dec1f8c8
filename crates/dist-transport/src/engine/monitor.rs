//! The fabric of a real rank: a control pipe to each peer, and a background thread (`watch`) with its list of chores.
//!
//! On a control pipe, a notice is its length as a little-endian `u32` and then its bytes.

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Wake, Waker};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::backoff::Patience;
use super::endpoint::{Endpoint, Fabric, Lane};
use super::group::Group;
use super::notice::Notice;
use super::signal::Signal;
use super::watch::Watch;
use crate::carrier::pipe::{Pipe, Readiness, ready};
use crate::config::Config;
use crate::error::{Result, TransportError};
use crate::net::Roster;
use crate::wire::Wire;

/// The longest notice, and the most that is queued for a peer that does not read.
pub(super) const MAX_NOTICE: usize = 16 << 20;
/// The longest that a rank which leaves waits for its peers to read what it sent.
const LINGER: Duration = Duration::from_secs(2);

/// Opens links, and owns whatever threads they need. Dropped when the rank leaves.
pub(crate) trait Dialer: Send {
    fn open(&self, peer: usize, lane: Lane);
}

pub(crate) struct Monitor {
    pub(super) wires: Box<[Option<ControlPipe>]>,
    pub(super) chores: Arc<Chores>,
    dialer: Mutex<Option<Box<dyn Dialer>>>,
    thread: Mutex<Option<JoinHandle<()>>>,
    /// The thread ends at this time, or sooner if no peer is left to wait for.
    pub(super) stop_by: Mutex<Option<Instant>>,
}

pub(super) struct ControlPipe {
    pub pipe: Box<dyn Pipe>,
    pub unsent: Mutex<Vec<u8>>,
    pub waker: Waker,
}

/// The peers whose control pipe or links need a look.
pub(super) struct Chores {
    pub due: Box<[AtomicBool]>,
    pub signal: Signal,
}

struct Chore(Arc<Chores>, usize);

impl Wake for Chore {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.due[self.1].store(true, SeqCst);
        self.0.signal.notify();
    }
}

/// A peer has a chore for its control pipe and one for each lane.
pub(super) const CHORES_A_PEER: usize = 3;

impl Monitor {
    /// Starts a rank on its control pipes, one for each rank but itself. `dialer` may attach links from the start.
    pub(crate) fn start(
        config: Config,
        roster: Roster,
        control: Vec<Option<Box<dyn Pipe>>>,
        dialer: impl FnOnce(&Arc<Endpoint>) -> Option<Box<dyn Dialer>>,
    ) -> Result<Group> {
        let due = (0..control.len() * CHORES_A_PEER).map(|chore| AtomicBool::new(chore % CHORES_A_PEER == 0)).collect();
        let chores = Arc::new(Chores { due, signal: Signal::default() });
        let wires = control.into_iter().enumerate().map(|(peer, pipe)| {
            let waker = Arc::new(Chore(Arc::clone(&chores), peer * CHORES_A_PEER)).into();
            Some(ControlPipe { pipe: pipe?, unsent: Mutex::new(Vec::with_capacity(128)), waker })
        });
        let (dialer_slot, thread, stop_by) = Default::default();
        let monitor = Arc::new(Self { wires: wires.collect(), chores, dialer: dialer_slot, thread, stop_by });
        let patience = if roster.crowded[config.rank] { Patience::CROWDED } else { Patience::SPACIOUS };
        let endpoint = Arc::new(Endpoint::new(config, Arc::new(roster), patience, Box::new(Arc::clone(&monitor)))?);
        *monitor.dialer.lock() = dialer(&endpoint);
        let group = Group::world(Arc::clone(&endpoint));
        if group.size() > 1 {
            let watch = Watch::new(Arc::clone(&monitor), Arc::clone(&endpoint));
            let thread = thread::Builder::new().name("dist-monitor".into()).spawn(move || watch.run());
            *monitor.thread.lock() = Some(thread.map_err(|error| TransportError::io("start a thread", error))?);
            super::exit::leave_at_exit(&endpoint);
        }
        Ok(group)
    }
}

impl Fabric for Arc<Monitor> {
    fn open(&self, peer: usize, lane: Lane) {
        self.dialer.lock().iter().for_each(|dialer| dialer.open(peer, lane));
    }

    fn tell(&self, peer: usize, notice: &Notice) {
        let Some(wire) = &self.wires[peer] else { return };
        let mut unsent = wire.unsent.lock();
        // A peer that leaves this much unread is frozen, and will soon be lost.
        if unsent.len() < MAX_NOTICE {
            let start = unsent.len();
            unsent.extend([0; 4]);
            notice.put(&mut unsent);
            let len = (unsent.len() - start - 4) as u32;
            unsent[start..start + 4].copy_from_slice(&len.to_le_bytes());
            wire.flush(&mut unsent);
        }
    }

    fn caretaker(&self, peer: usize, lane: Lane) -> Waker {
        Arc::new(Chore(Arc::clone(&self.chores), peer * CHORES_A_PEER + 1 + lane as usize)).into()
    }

    fn stop(&self, linger: bool) {
        *self.stop_by.lock() = Some(Instant::now() + if linger { LINGER } else { Duration::ZERO });
        self.chores.signal.notify();
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
        self.wires.iter().flatten().for_each(|wire| wire.pipe.close());
        let dialer = self.dialer.lock().take();
        drop(dialer);
    }
}

impl ControlPipe {
    pub(super) fn flush(&self, unsent: &mut Vec<u8>) {
        while !unsent.is_empty() {
            match ready(self.pipe.try_write(&[IoSlice::new(unsent)])) {
                Ok(Some(count @ 1..)) => drop(unsent.drain(..count.min(unsent.len()))),
                Ok(_) => return self.pipe.wake_when(Readiness::Writable, &self.waker),
                // Reading meets the same failure, but only after the peer's last notices.
                Err(_) => unsent.clear(),
            }
        }
    }
}
