//! Lets threads sleep until something may have changed, at almost no cost to those who change it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize, fence};
use std::task::Wake;
use std::time::{Duration, Instant};

use dist_core::process::clock;
use parking_lot::{Condvar, Mutex};

/// An event count. A thread listens, then looks at what it waits for, then sleeps; a `notify` after the `listen` ends
/// that sleep, so no change is missed.
#[derive(Default)]
pub(crate) struct EventCount {
    waiters: AtomicUsize,
    count: AtomicU64,
    lock: Mutex<()>,
    changed: Condvar,
}

pub(crate) struct Waiter<'a> {
    signal: &'a EventCount,
    seen: u64,
}

impl EventCount {
    pub(crate) fn listen(&self) -> Waiter<'_> {
        self.waiters.fetch_add(1, SeqCst);
        fence(SeqCst);
        Waiter { signal: self, seen: self.count() }
    }

    pub(crate) fn notify(&self) {
        fence(SeqCst);
        if self.waiters.load(SeqCst) > 0 {
            let guard = self.lock.lock();
            self.count.fetch_add(1, SeqCst);
            drop(guard);
            self.changed.notify_all();
        }
    }

    /// How many notifications have found a listener.
    pub(crate) fn count(&self) -> u64 {
        self.count.load(SeqCst)
    }

    /// Sleeps until `done`, which only changes before a `notify`, or for `timeout`. Gives the last answer of `done`.
    pub(crate) fn wait_for(&self, timeout: Duration, mut done: impl FnMut() -> bool) -> bool {
        let (mut waiter, deadline) = (self.listen(), clock::after(timeout));
        while !done() {
            if clock::now() >= deadline {
                return false;
            }
            waiter.sleep(Some(clock::wake_time(deadline)));
        }
        true
    }
}

impl Wake for EventCount {
    fn wake(self: Arc<Self>) {
        self.notify();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.notify();
    }
}

impl Waiter<'_> {
    /// Sleeps unless there has been a notification since the last sleep. Listens on afterwards.
    pub(crate) fn sleep(&mut self, until: Option<Instant>) {
        let mut guard = self.signal.lock.lock();
        if self.signal.count() == self.seen {
            match until {
                Some(until) => drop(self.signal.changed.wait_until(&mut guard, until)),
                None => self.signal.changed.wait(&mut guard),
            }
        }
        self.seen = self.signal.count();
    }

    pub(crate) fn seen(&self) -> u64 {
        self.seen
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.signal.waiters.fetch_sub(1, SeqCst);
    }
}
