//! How a thread waits: it spins, then yields, then sleeps.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::event_count::{EventCount, Waiter};

/// Polls before the clock is first read, and between readings.
const BURST: u32 = 32;
/// A wait this long is no longer the peer's next piece being on its way.
const STALLED: Duration = Duration::from_micros(50);

/// A yield that takes this long has let another thread run.
const HANDED_OVER: Duration = Duration::from_micros(3);
/// The least time between two moves of a thread to another core.
const MOVE_GAP: Duration = Duration::from_millis(20);

thread_local! {
    /// How many yields in a row have let another thread run, and when this thread last moved.
    static SHARING: Cell<(u32, Option<Instant>)> = const { Cell::new((0, None)) };
}

/// How much an attempt that cannot succeed yet should do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Effort {
    /// Nothing.
    Poll,
    /// Park what the peer has sent, which costs a copy, in case that is what it or this side is held up by.
    Drain,
    /// Also arrange to be woken.
    Arm,
}

/// When a wait goes from one stage to the next.
#[derive(Clone, Copy, Debug)]
pub struct SpinPolicy {
    spin: Duration,
    sleep_after: Duration,
}

impl SpinPolicy {
    /// Every rank has a core. Sleeping costs two wake-ups, some tens of microseconds, so it comes late enough for
    /// that not to matter.
    pub(crate) const DEDICATED: Self = Self { spin: Duration::from_micros(8), sleep_after: Duration::from_millis(2) };
    /// Ranks outnumber cores, so the awaited one may need this very core.
    pub(crate) const OVERSUBSCRIBED: Self = Self { spin: Duration::ZERO, sleep_after: Duration::from_millis(2) };
    /// Simulated ranks are threads among those of other tests, and may be a thousand.
    pub const SIMULATED: Self = Self { spin: Duration::ZERO, sleep_after: Duration::from_micros(20) };

    pub(crate) fn spins(self) -> bool {
        !self.spin.is_zero()
    }

    /// For a thread that shares its core with the program's work.
    pub(crate) fn for_background(self) -> Self {
        Self { spin: Duration::ZERO, sleep_after: self.sleep_after.min(STALLED) }
    }

    /// For a thread that waits for work which may never come, and so should soon leave the core to others.
    pub(crate) fn for_idling(self) -> Self {
        Self { sleep_after: self.sleep_after.min(Duration::from_micros(300)), ..self }
    }
}

pub(crate) struct Backoff<'a> {
    signal: &'a EventCount,
    spin_policy: SpinPolicy,
    polls: u32,
    /// When the clock was first read, and when last.
    clock: Option<(Instant, Instant)>,
    effort: Effort,
    waiter: Option<Waiter<'a>>,
}

impl<'a> Backoff<'a> {
    #[inline]
    pub(crate) fn new(signal: &'a EventCount, spin_policy: SpinPolicy) -> Self {
        Self { signal, spin_policy, polls: 0, clock: None, effort: Effort::Poll, waiter: None }
    }

    #[inline]
    pub(crate) fn effort(&self) -> Effort {
        self.effort
    }

    /// When the wait began and the time now, once it has gone on long enough to read the clock.
    #[inline]
    pub(crate) fn clock(&self) -> Option<(Instant, Instant)> {
        self.clock
    }

    /// The signal's count if the next pause is a sleep.
    pub(crate) fn sleeps_at(&self) -> Option<u64> {
        self.waiter.as_ref().map(Waiter::seen)
    }

    /// Lets a little time pass after a failed attempt; a sleep ends at `until` at the latest.
    #[inline]
    pub(crate) fn pause(&mut self, until: Option<Instant>) {
        self.polls = self.polls.wrapping_add(1);
        if self.effort == Effort::Poll && !self.polls.is_multiple_of(BURST) && !self.spin_policy.spin.is_zero() {
            std::hint::spin_loop();
        } else {
            self.pause_longer(until);
        }
    }

    fn pause_longer(&mut self, until: Option<Instant>) {
        let waited = self.clock.map_or(Duration::ZERO, |(began, now)| now - began);
        if let Some(waiter) = &mut self.waiter {
            waiter.sleep(until);
        } else if waited >= self.spin_policy.sleep_after {
            // One more attempt comes first, so that nothing can arrive unnoticed before the sleep.
            self.waiter = Some(self.signal.listen());
            self.effort = Effort::Arm;
        } else if waited >= self.spin_policy.spin {
            let before = Instant::now();
            self.clock.get_or_insert((before, before));
            std::thread::yield_now();
            if !self.spin_policy.spin.is_zero() {
                leave_a_shared_core(before);
            }
            if waited >= STALLED {
                self.effort = Effort::Drain;
            }
        }
        let now = Instant::now();
        self.clock = Some((self.clock.map_or(now, |(began, _)| began), now));
    }
}

/// Two ranks that wake each other often land on one core, and the scheduler may leave them taking turns there for a
/// second while another core idles. So a thread that should have a core to itself, and keeps yielding it, moves.
fn leave_a_shared_core(yielded_at: Instant) {
    let (now, (in_a_row, moved_at)) = (Instant::now(), SHARING.get());
    let in_a_row = if now - yielded_at >= HANDED_OVER { in_a_row + 1 } else { 0 };
    // The clock's low bits are a coin, so that the two do not move together.
    let is_due = in_a_row >= 8 && (now - yielded_at).subsec_nanos().is_multiple_of(5);
    if is_due && moved_at.is_none_or(|moved_at| now - moved_at >= MOVE_GAP) {
        dist_core::process::change_core();
        SHARING.set((0, Some(now)));
    } else {
        SHARING.set((in_a_row.min(8), moved_at));
    }
}
