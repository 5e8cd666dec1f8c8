//! What a rank's threads share with its background work (`watch`): the control pipes, the fabric, and a list of chores.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Wake, Waker};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::backoff::Patience;
use super::control::Control;
use super::endpoint::{Endpoint, Lane};
use super::fabric::Fabric;
use super::group::Group;
use super::notice::Notice;
use super::signal::Signal;
use super::watch::Watch;
use crate::agreement::View;
use crate::carrier::pipe::Pipe;
use crate::config::Config;
use crate::error::{Result, TransportError};
use crate::net::Roster;
use crate::process::clock::{TICK, Ticker};
use crate::process::{at_exit, spawn_service};
use crate::table::Table;

pub(crate) struct Monitor {
    pub(super) controls: Table<Mutex<Control>>,
    /// There is none over a user's pipes, nor after the rank has left.
    pub(super) fabric: Mutex<Option<Box<dyn Fabric>>>,
    chores: Arc<Chores>,
    /// Whether there is a `Watch`, and the signal of its end.
    pub(super) is_watched: AtomicBool,
    pub(super) watch_ended: Signal,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// Something that needs a look.
#[derive(Clone, Copy)]
pub(super) enum Chore {
    Control {
        peer: usize,
    },
    Link {
        peer: usize,
        lane: Lane,
    },
    /// A generation has been installed.
    Generation,
    /// A regrouping lacks its quorum.
    AskForExits,
    /// The rank has said goodbye or, without `linger`, has panicked.
    Stop {
        linger: bool,
    },
}

struct Chores {
    list: Mutex<Vec<Chore>>,
    /// Rises once the list has been taken, and before its chores are done.
    round: AtomicU64,
    /// Gets `Watch::poll` called.
    driver: Waker,
}

impl Chores {
    fn add(&self, chore: Chore) {
        self.list.lock().push(chore);
        self.driver.wake_by_ref();
    }
}

struct ChoreWaker {
    chores: Arc<Chores>,
    chore: Chore,
    /// The `round` in which it was last listed. Once in a round is enough, which bounds the list.
    listed_in: AtomicU64,
}

impl Wake for ChoreWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let round = self.chores.round.load(SeqCst);
        if self.listed_in.swap(round, SeqCst) != round {
            self.chores.add(self.chore);
        }
    }
}

impl Monitor {
    /// `driver` is woken whenever the rank's `Watch` should be polled.
    pub(crate) fn new(ranks: usize, driver: Waker) -> Arc<Self> {
        let chores = Arc::new(Chores { list: Mutex::default(), round: 1.into(), driver });
        let (fabric, is_watched, watch_ended, thread) = Default::default();
        Arc::new(Self { controls: Table::new(ranks), fabric, chores, is_watched, watch_ended, thread })
    }

    /// Starts a real rank as a member of `view`. `connect` attaches the pipes and links that there are so far.
    pub(crate) fn start(
        config: Config,
        roster: Roster,
        view: View,
        connect: impl FnOnce(&Arc<Endpoint>, &Arc<Self>) -> Result<Option<Box<dyn Fabric>>>,
    ) -> Result<Group> {
        let signal = Arc::new(Signal::default());
        let monitor = Self::new(view.next_rank, Arc::clone(&signal).into());
        let patience = if roster.crowded[config.rank] { Patience::CROWDED } else { Patience::SPACIOUS };
        let endpoint = Endpoint::new(config, Arc::new(roster), Arc::new(view), patience, Arc::clone(&monitor))?;
        connect(&endpoint, &monitor)?.into_iter().for_each(|fabric| monitor.set_fabric(fabric));
        let group = Group::world(Arc::clone(&endpoint));
        if group.size() > 1 {
            let (watch, ticker) = (Watch::new(Arc::clone(&endpoint), Instant::now()), Ticker::new());
            let thread = spawn_service("dist-monitor", move || drive(watch, &signal, &ticker));
            *monitor.thread.lock() = Some(thread.map_err(|error| TransportError::io("start a thread", error))?);
            at_exit(&endpoint);
            endpoint.await_shun_addresses();
        }
        Ok(group)
    }

    pub(crate) fn set_fabric(&self, fabric: Box<dyn Fabric>) {
        *self.fabric.lock() = Some(fabric);
    }

    pub(super) fn with_fabric<T>(&self, action: impl FnOnce(&mut dyn Fabric) -> T) -> Option<T> {
        self.fabric.lock().as_mut().map(|fabric| action(&mut **fabric))
    }

    pub(crate) fn attach(&self, peer: usize, pipe: Box<dyn Pipe>) {
        self.controls[peer].lock().attach(pipe, self.waker(Chore::Control { peer }));
    }

    /// Gets a notice to the peer's `Endpoint::hear`, in order.
    pub(super) fn tell(&self, peer: usize, notice: &Notice) {
        self.controls[peer].lock().send(notice);
    }

    pub(super) fn add_chore(&self, chore: Chore) {
        // In a world of one nobody would take it.
        if self.is_watched.load(SeqCst) {
            self.chores.add(chore);
        }
    }

    pub(super) fn waker(&self, chore: Chore) -> Waker {
        Arc::new(ChoreWaker { chores: Arc::clone(&self.chores), chore, listed_in: 0.into() }).into()
    }

    /// `spare` is an empty list, whose room the next chores use.
    pub(super) fn take_chores(&self, spare: &mut Vec<Chore>) {
        std::mem::swap(&mut *self.chores.list.lock(), spare);
        self.chores.round.fetch_add(1, SeqCst);
    }

    /// Stops all background work; if `linger`, only once the peers have what was sent or are given up. This rank knows
    /// of the job ranks below `ranks`.
    pub(super) fn stop(&self, linger: bool, ranks: usize) {
        self.add_chore(Chore::Stop { linger });
        // The watch keeps the deadline.
        self.watch_ended.wait_for(Duration::MAX, || !self.is_watched.load(SeqCst));
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
        (0..ranks).for_each(|peer| self.controls[peer].lock().close());
        let fabric = self.fabric.lock().take();
        drop(fabric);
    }
}

/// The thread of a real rank.
fn drive(mut watch: Watch, signal: &Signal, ticker: &Ticker) {
    let mut listener = signal.listen();
    while let Some(wake) = watch.poll(Instant::now()) {
        listener.sleep(Some(wake.min(Instant::now() + TICK)));
        ticker.tick();
    }
}
