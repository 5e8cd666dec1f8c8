//! The time for which this process has run. Deadlines use it, since time spent suspended is not a peer's fault.
//!
//! No clock of the system stops with the process. So a thread ticks, and a long gap between two ticks is left out.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::fork::PerProcess;
use super::threads::spawn_service;

/// How often a [`Ticker`] must tick.
pub const TICK: Duration = Duration::from_millis(100);
/// The most nanoseconds of one gap that count.
const LONGEST_GAP: u64 = 2 * TICK.as_nanos() as u64;
/// Adding this to the clock cannot overflow.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(1_000_000_000);

static CLOCK: PerProcess<Clock> = PerProcess::new();

/// The numbers are nanoseconds.
struct Clock {
    origin: Instant,
    ticked_at: AtomicU64,
    suspended: AtomicU64,
    tickers: AtomicUsize,
    ticking: Mutex<()>,
}

impl Default for Clock {
    fn default() -> Self {
        let (ticked_at, suspended, tickers, ticking) = Default::default();
        Self { origin: Instant::now(), ticked_at, suspended, tickers, ticking }
    }
}

impl Clock {
    fn nanos(&self, moment: Instant) -> u64 {
        (moment - self.origin).as_nanos() as u64
    }

    #[cold]
    fn tick(&self) {
        let _ticking = self.ticking.lock();
        let now = self.nanos(Instant::now());
        if self.tickers.load(Relaxed) > 0 {
            self.suspended.fetch_add(now.saturating_sub(self.ticked_at.load(Relaxed) + LONGEST_GAP), Relaxed);
        }
        self.ticked_at.store(now, Release);
    }
}

/// How long the process has been suspended in all, as of the real moment `now`.
#[inline]
pub fn suspended(now: Instant) -> Duration {
    let clock = CLOCK.get();
    // This thread may have woken before the one that ticks.
    if clock.nanos(now) > clock.ticked_at.load(Acquire) + LONGEST_GAP {
        clock.tick();
    }
    Duration::from_nanos(clock.suspended.load(Relaxed))
}

/// Like `Instant::now`, but it stands still while the process is suspended.
#[inline]
pub fn now() -> Instant {
    let real = Instant::now();
    real - suspended(real)
}

/// The time since a moment of [`now`].
#[inline]
pub fn since(moment: Instant) -> Duration {
    now() - moment
}

/// Waits on `changed` until `done`, or for `timeout`. Gives the last answer of `done`.
pub fn wait_for<T>(
    changed: &Condvar,
    guard: &mut MutexGuard<'_, T>,
    timeout: Duration,
    mut done: impl FnMut(&mut T) -> bool,
) -> bool {
    let mut deadline = None;
    while !done(guard) {
        let deadline = *deadline.get_or_insert_with(|| after(timeout));
        if now() >= deadline {
            return false;
        }
        changed.wait_until(guard, wake_time(deadline));
    }
    true
}

/// The moment of [`now`] at which any timeout ends.
pub fn after(timeout: Duration) -> Instant {
    now() + timeout.min(LONGEST_TIMEOUT)
}

/// When to wake, by the system's clock, for a moment of [`now`]. It is too early if the process is suspended meanwhile.
#[inline]
pub fn wake_time(moment: Instant) -> Instant {
    moment + Duration::from_nanos(CLOCK.get().suspended.load(Relaxed))
}

/// The duty to tick. While nobody has it, all time counts.
pub struct Ticker(&'static Clock);

impl Ticker {
    pub fn start() -> Self {
        let clock = CLOCK.get();
        clock.tick();
        clock.tickers.fetch_add(1, Relaxed);
        Self(clock)
    }

    pub fn tick(&self) {
        self.0.tick();
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        self.0.tickers.fetch_sub(1, Relaxed);
    }
}

/// A thread that ticks until this is dropped, for start-up, when the rank has no thread that could.
pub struct TickerThread {
    _stop: mpsc::Sender<()>,
}

impl TickerThread {
    pub fn start() -> io::Result<Self> {
        let (ticker, (stop, stopped)) = (Ticker::start(), mpsc::channel());
        spawn_service("dist-clock", move || {
            while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                ticker.tick();
            }
        })?;
        Ok(Self { _stop: stop })
    }
}
