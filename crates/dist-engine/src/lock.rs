//! A mutex that a plain store releases.
//!
//! A small collective takes three locks, and with an ordinary mutex their atomic releases are a sixth of its time. Here
//! nobody has to be woken: those that must wait queue on an ordinary mutex, and the first of them polls.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use parking_lot::lock_api::{self, GuardNoSend, RawMutex, RawMutexTimed};

/// The first in the queue spins, then yields, and from then on sleeps for a part of the time that it has waited.
const SPIN: Duration = Duration::from_micros(2);
const YIELD: Duration = Duration::from_micros(200);
const LONGEST_SLEEP: Duration = Duration::from_millis(10);

pub type Lock<T> = lock_api::Mutex<RawLock, T>;
pub type LockGuard<'a, T> = lock_api::MutexGuard<'a, RawLock, T>;

pub struct RawLock {
    is_held: AtomicBool,
    waiting: AtomicU32,
    queue: parking_lot::Mutex<()>,
}

impl RawLock {
    #[inline]
    fn take_unless_awaited(&self) -> bool {
        self.waiting.load(Relaxed) == 0 && self.try_lock()
    }

    #[cold]
    fn wait(&self, deadline: Option<Instant>) -> bool {
        self.waiting.fetch_add(1, Relaxed);
        let first = deadline.map_or_else(|| Some(self.queue.lock()), |deadline| self.queue.try_lock_until(deadline));
        let is_taken = first.is_some() && self.poll(deadline);
        self.waiting.fetch_sub(1, Relaxed);
        is_taken
    }

    fn poll(&self, deadline: Option<Instant>) -> bool {
        let start = Instant::now();
        while self.is_held.load(Relaxed) || !self.try_lock() {
            let now = Instant::now();
            match now - start {
                _ if deadline.is_some_and(|deadline| now >= deadline) => return false,
                waited if waited < SPIN => std::hint::spin_loop(),
                waited if waited < YIELD => std::thread::yield_now(),
                waited => std::thread::sleep(LONGEST_SLEEP.min(waited / 4)),
            }
        }
        true
    }
}

// SAFETY: the lock is held by whoever has swapped `is_held` from false, which acquires what the last holder released.
unsafe impl RawMutex for RawLock {
    const INIT: Self =
        Self { is_held: AtomicBool::new(false), waiting: AtomicU32::new(0), queue: parking_lot::Mutex::new(()) };
    type GuardMarker = GuardNoSend;

    #[inline]
    fn lock(&self) {
        if !self.take_unless_awaited() {
            self.wait(None);
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        !self.is_held.swap(true, Acquire)
    }

    #[inline]
    unsafe fn unlock(&self) {
        self.is_held.store(false, Release);
    }

    /// The trait's own takes the lock for a moment, which would fail another thread's `try_lock`.
    fn is_locked(&self) -> bool {
        self.is_held.load(Relaxed)
    }
}

// SAFETY: these give `true` only after `try_lock` has.
unsafe impl RawMutexTimed for RawLock {
    type Duration = Duration;
    type Instant = Instant;

    fn try_lock_for(&self, timeout: Duration) -> bool {
        self.take_unless_awaited() || self.wait(Some(Instant::now() + timeout))
    }

    fn try_lock_until(&self, deadline: Instant) -> bool {
        self.take_unless_awaited() || self.wait(Some(deadline))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_excludes_and_a_timed_wait_ends() {
        let lock = Lock::new(0);
        let add = || {
            let mut count = lock.lock();
            let before = *count;
            if before % 1000 == 0 {
                std::thread::sleep(2 * YIELD);
            }
            *count = std::hint::black_box(before) + 1;
        };
        std::thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(|| (0..5000).for_each(|_| add()))));
        let held = lock.lock();
        assert_eq!(*held, 40_000);
        assert!(lock.try_lock_for(Duration::from_millis(2)).is_none());
        drop(held);
        assert!(lock.try_lock_for(Duration::ZERO).is_some());
    }
}
