//! The fabric of a real rank: a control pipe to each peer, and a background thread (`watch`) with its list of chores.
//!
//! On a control pipe, a notice is its length as a little-endian `u32` and then its bytes.

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Wake, Waker};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::backoff::Patience;
use super::endpoint::{Endpoint, Lane};
use super::fabric::{Application, Fabric};
use super::group::Group;
use super::notice::Notice;
use super::signal::Signal;
use super::watch::Watch;
use crate::agreement::View;
use crate::carrier::pipe::{Pipe, Readiness, ready};
use crate::config::Config;
use crate::error::{Result, TransportError};
use crate::net::Roster;
use crate::table::Table;
use crate::wire::Wire;

/// The longest notice, and the most that is queued for a peer that does not read.
pub(super) const MAX_NOTICE: usize = 16 << 20;
/// The longest that a rank which leaves waits for its peers to read what it sent.
const LINGER: Duration = Duration::from_secs(2);

/// Opens links, and owns whatever threads they need. Dropped when the rank leaves. The methods are [`Fabric`]'s.
pub(crate) trait Dialer: Send {
    fn open(&self, peer: usize, lane: Lane);
    fn install(&mut self, view: &Arc<View>, roster: &Arc<Roster>);
    fn has_exited(&mut self, peer: usize, is_drained: bool, generation: u64) -> bool;
    fn contacts(&self) -> Vec<String>;
    fn reapply(&self, config: &Config) -> Application;
    /// This rank is out, and must no longer speak for the job.
    fn stand_down(&mut self);
}

pub(crate) struct Monitor {
    pub(super) wires: Table<Mutex<Control>>,
    pub(super) chores: Arc<Chores>,
    pub(super) dialer: Mutex<Option<Box<dyn Dialer>>>,
    thread: Mutex<Option<JoinHandle<()>>>,
    /// The thread ends at this time, or sooner if no peer is left to wait for.
    pub(super) stop_by: Mutex<Option<Instant>>,
}

/// The control lane to one peer. Notices to a newcomer wait here until its pipe comes.
#[derive(Default)]
pub(super) struct Control {
    pub pipe: Option<(Box<dyn Pipe>, Waker)>,
    unsent: Vec<u8>,
}

/// What needs a look. A peer has a chore for its control pipe, and then one for each lane.
pub(super) struct Chores {
    pub due: Table<[AtomicBool; 1 + Lane::ALL.len()]>,
    pub signal: Signal,
}

struct Chore {
    chores: Arc<Chores>,
    peer: usize,
    index: usize,
}

impl Wake for Chore {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.chores.due[self.peer][self.index].store(true, SeqCst);
        self.chores.signal.notify();
    }
}

impl Monitor {
    /// Starts a rank as a member of `view`. `connect` attaches the pipes and links that there are so far.
    pub(crate) fn start(
        config: Config,
        roster: Roster,
        view: View,
        connect: impl FnOnce(&Arc<Endpoint>, &Arc<Self>) -> Result<Option<Box<dyn Dialer>>>,
    ) -> Result<Group> {
        let chores = Arc::new(Chores { due: Table::new(view.next_rank), signal: Signal::default() });
        let (dialer, thread, stop_by) = Default::default();
        let monitor = Arc::new(Self { wires: Table::new(view.next_rank), chores, dialer, thread, stop_by });
        let patience = if roster.crowded[config.rank] { Patience::CROWDED } else { Patience::SPACIOUS };
        let fabric = Box::new(Arc::clone(&monitor));
        let endpoint = Arc::new(Endpoint::new(config, Arc::new(roster), Arc::new(view), patience, fabric)?);
        let dialer = connect(&endpoint, &monitor)?;
        *monitor.dialer.lock() = dialer;
        let group = Group::world(Arc::clone(&endpoint));
        if group.size() > 1 {
            let watch = Watch::new(Arc::clone(&monitor), Arc::clone(&endpoint));
            let thread = crate::process::spawn_service("dist-monitor", move || watch.run());
            *monitor.thread.lock() = Some(thread.map_err(|error| TransportError::io("start a thread", error))?);
            super::exit::leave_at_exit(&endpoint);
        }
        Ok(group)
    }

    pub(crate) fn attach(&self, peer: usize, pipe: Box<dyn Pipe>) {
        let waker = self.chore(peer, 0);
        let mut control = self.wires[peer].lock();
        control.unsent.reserve(128);
        control.pipe = Some((pipe, waker.clone()));
        drop(control);
        waker.wake();
    }

    fn chore(&self, peer: usize, index: usize) -> Waker {
        Arc::new(Chore { chores: Arc::clone(&self.chores), peer, index }).into()
    }
}

impl Fabric for Arc<Monitor> {
    fn open(&self, peer: usize, lane: Lane) {
        self.dialer.lock().iter().for_each(|dialer| dialer.open(peer, lane));
    }

    fn tell(&self, peer: usize, notice: &Notice) {
        let control = &mut *self.wires[peer].lock();
        let unsent = &mut control.unsent;
        // A peer that leaves this much unread is frozen, and will soon be lost.
        if unsent.len() < MAX_NOTICE {
            let start = unsent.len();
            unsent.extend([0; 4]);
            notice.put(unsent);
            let len = (unsent.len() - start - 4) as u32;
            unsent[start..start + 4].copy_from_slice(&len.to_le_bytes());
            control.flush();
        }
    }

    fn caretaker(&self, peer: usize, lane: Lane) -> Waker {
        self.chore(peer, 1 + lane as usize)
    }

    fn install(&self, view: &Arc<View>, roster: &Arc<Roster>) {
        self.dialer.lock().iter_mut().for_each(|dialer| dialer.install(view, roster));
        self.chores.signal.notify();
    }

    fn has_exited(&self, peer: usize, is_drained: bool, generation: u64) -> bool {
        self.dialer.lock().as_mut().is_some_and(|dialer| dialer.has_exited(peer, is_drained, generation))
    }

    /// Enough for a launcher to kill a frozen rank and tell the other nodes.
    fn exit_news_time(&self) -> Duration {
        Duration::from_secs(3)
    }

    fn contacts(&self) -> Vec<String> {
        self.dialer.lock().as_ref().map(|dialer| dialer.contacts()).unwrap_or_default()
    }

    fn reapply(&self, config: &Config) -> Option<Application> {
        self.dialer.lock().as_ref().map(|dialer| dialer.reapply(config))
    }

    fn stop(&self, linger: bool, ranks: usize) {
        *self.stop_by.lock() = Some(Instant::now() + if linger { LINGER } else { Duration::ZERO });
        self.chores.signal.notify();
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
        (0..ranks).for_each(|peer| self.wires[peer].lock().close());
        let dialer = self.dialer.lock().take();
        drop(dialer);
    }
}

impl Control {
    pub(super) fn flush(&mut self) {
        let Self { pipe: Some((pipe, waker)), unsent } = self else { return };
        while !unsent.is_empty() {
            match ready(pipe.try_write(&[IoSlice::new(unsent)])) {
                Ok(Some(count @ 1..)) => drop(unsent.drain(..count.min(unsent.len()))),
                Ok(_) => return pipe.wake_when(Readiness::Writable, waker),
                // Reading meets the same failure, but only after the peer's last notices.
                Err(_) => unsent.clear(),
            }
        }
    }

    pub(super) fn close(&self) {
        self.pipe.iter().for_each(|(pipe, _)| pipe.close());
    }
}
