//! Simulated time, and the one thread that polls every rank's `Monitor` by it.
//!
//! Time stands still while nothing is wrong. Otherwise it jumps from one timer to the next, once all that can be
//! delivered has been, with a short real pause before each jump for the ranks' own threads to act in.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use dist_core::error::{Result, TransportError};
use dist_core::process::spawn_service;
use dist_engine::{Endpoint, Monitor, longest_silence};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Network;

/// The real time between two jumps.
const PAUSE: Duration = Duration::from_micros(200);

pub(super) struct Scheduler {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    now: Instant,
    /// Heartbeats may find something out until then.
    troubled_until: Instant,
    /// The ranks to poll.
    ready: BTreeSet<usize>,
    /// Watches that the thread has yet to take.
    new: Vec<Monitor>,
    has_thread: bool,
    /// Nothing will happen until a rank's own thread does something.
    is_idle: bool,
}

impl Default for Scheduler {
    fn default() -> Self {
        let (now, (ready, new)) = (Instant::now(), Default::default());
        let state = State { now, troubled_until: now, ready, new, has_thread: false, is_idle: true };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }
}

struct RankWaker(Arc<Scheduler>, usize);

impl Wake for RankWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.wake(self.1);
    }
}

impl Scheduler {
    pub(super) fn now(&self) -> Instant {
        self.state.lock().now
    }

    pub(super) fn waker(self: &Arc<Self>, rank: usize) -> Waker {
        Arc::new(RankWaker(Arc::clone(self), rank)).into()
    }

    pub(super) fn wake(&self, rank: usize) {
        self.change(|state| _ = state.ready.insert(rank));
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        state.is_idle = false;
        drop(state);
        self.changed.notify_one();
    }
}

struct Scheduled {
    monitor: Monitor,
    due: Instant,
    failures_known: usize,
}

impl Network {
    /// Starts a rank's background work.
    pub(super) fn start_monitor(self: &Arc<Self>, endpoint: Arc<Endpoint>) -> Result<()> {
        let (rank, mut has_thread) = (endpoint.rank(), false);
        let monitor = Monitor::new(endpoint, self.scheduler.now());
        self.scheduler.change(|state| {
            state.new.push(monitor);
            state.ready.insert(rank);
            has_thread = std::mem::replace(&mut state.has_thread, true);
        });
        let network = Arc::clone(self);
        if !has_thread && let Err(error) = spawn_service("dist-simulator", move || network.schedule()) {
            // A rank that leaves waits for its watch to end.
            self.scheduler.change(|state| (state.new, state.has_thread) = (Vec::new(), false));
            return Err(TransportError::io("start a thread", error));
        }
        Ok(())
    }

    /// Something has happened that only a silence will show to the other ranks.
    pub(super) fn let_time_pass(&self) {
        let time = 2 * longest_silence(self.config.heartbeat_timeout);
        self.scheduler.change(|state| state.troubled_until = state.now + time);
    }

    /// Whether every control message has been heard, and no timer is running.
    pub(crate) fn is_idle(&self) -> bool {
        self.scheduler.state.lock().is_idle
    }

    fn schedule(&self) {
        let (mut monitors, mut jump_at) = (BTreeMap::new(), None);
        let mut state = self.scheduler.state.lock();
        loop {
            let now = state.now;
            for monitor in state.new.drain(..) {
                monitors.insert(monitor.endpoint().rank(), Scheduled { monitor, due: now, failures_known: 0 });
            }
            if monitors.is_empty() {
                state.has_thread = false;
                return;
            } else if !state.ready.is_empty() {
                let ready = std::mem::take(&mut state.ready);
                MutexGuard::unlocked(&mut state, || {
                    ready.into_iter().for_each(|rank| self.poll(&mut monitors, rank, now))
                });
                continue;
            }
            let faults = self.faults.lock();
            let running = || monitors.iter().filter(|(rank, _)| !faults.is_suspended(**rank)).map(|(_, one)| one);
            let is_needed = now < state.troubled_until
                || faults.next_end().is_some()
                || running().any(|one| one.monitor.has_deadline());
            let next = running().map(|one| one.due).chain(faults.next_end()).min().filter(|_| is_needed);
            drop(faults);
            let Some(next) = next else {
                (state.is_idle, jump_at) = (true, None);
                self.scheduler.changed.wait(&mut state);
                continue;
            };
            let moment = *jump_at.get_or_insert_with(|| Instant::now() + PAUSE);
            if Instant::now() < moment {
                self.scheduler.changed.wait_until(&mut state, moment);
                continue;
            }
            (state.now, jump_at) = (next.max(now), None);
            state.ready.extend(monitors.iter().filter(|(_, one)| one.due <= next).map(|(rank, _)| rank));
            MutexGuard::unlocked(&mut state, || self.end_faults(next));
        }
    }

    fn poll(&self, monitors: &mut BTreeMap<usize, Scheduled>, rank: usize, now: Instant) {
        let is_held = !self.has_ended(rank) && self.faults.lock().is_suspended(rank);
        let Some(one) = monitors.get_mut(&rank).filter(|_| !is_held) else { return };
        let due = if self.has_ended(rank) { None } else { one.monitor.poll(now) };
        let failures = one.monitor.endpoint().failures_known();
        if std::mem::replace(&mut one.failures_known, failures) != failures {
            self.let_time_pass();
        }
        match due {
            Some(due) => one.due = due,
            None => drop(monitors.remove(&rank)),
        }
    }
}
