//! How a thread waits: it spins, then yields, then sleeps.

use std::time::{Duration, Instant};

use super::signal::{Listener, Signal};

/// Polls before the clock is first read, and between readings.
const BURST: u32 = 32;
/// A wait this long is no longer the peer's next piece being on its way.
const STALLED: Duration = Duration::from_micros(50);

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
pub(crate) struct Patience {
    spin: Duration,
    sleep_after: Duration,
}

impl Patience {
    /// Every rank has a core. Sleeping costs two wake-ups, some tens of microseconds, so it comes late enough for
    /// that not to matter.
    pub(crate) const SPACIOUS: Self = Self { spin: STALLED, sleep_after: Duration::from_millis(2) };
    /// Ranks outnumber cores, so the awaited one may need this very core.
    pub(crate) const CROWDED: Self = Self { spin: Duration::ZERO, sleep_after: Duration::from_millis(2) };
    /// Simulated ranks are threads among those of other tests, and may be a thousand.
    pub(crate) const SIMULATED: Self = Self { spin: Duration::ZERO, sleep_after: Duration::from_micros(20) };

    /// For a thread that waits for work which may never come, and so should soon leave the core to others.
    pub(crate) fn for_idling(self) -> Self {
        Self { sleep_after: self.sleep_after.min(Duration::from_micros(300)), ..self }
    }
}

pub(crate) struct Backoff<'a> {
    signal: &'a Signal,
    patience: Patience,
    polls: u32,
    /// When the clock was first read, and when last.
    clock: Option<(Instant, Instant)>,
    effort: Effort,
    listener: Option<Listener<'a>>,
}

impl<'a> Backoff<'a> {
    #[inline]
    pub(crate) fn new(signal: &'a Signal, patience: Patience) -> Self {
        Self { signal, patience, polls: 0, clock: None, effort: Effort::Poll, listener: None }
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
        self.listener.as_ref().map(Listener::seen)
    }

    /// Lets a little time pass after a failed attempt; a sleep ends at `until` at the latest.
    #[inline]
    pub(crate) fn pause(&mut self, until: Option<Instant>) {
        self.polls = self.polls.wrapping_add(1);
        if self.effort == Effort::Poll && !self.polls.is_multiple_of(BURST) && !self.patience.spin.is_zero() {
            std::hint::spin_loop();
        } else {
            self.pause_longer(until);
        }
    }

    fn pause_longer(&mut self, until: Option<Instant>) {
        let waited = self.clock.map_or(Duration::ZERO, |(began, now)| now - began);
        if let Some(listener) = &mut self.listener {
            listener.sleep(until);
        } else if waited >= self.patience.sleep_after {
            // One more attempt comes first, so that nothing can arrive unnoticed before the sleep.
            self.listener = Some(self.signal.listen());
            self.effort = Effort::Arm;
        } else if waited >= self.patience.spin {
            if self.clock.is_none() {
                self.clock = Some((Instant::now(), Instant::now()));
            }
            std::thread::yield_now();
            if waited >= STALLED {
                self.effort = Effort::Drain;
            }
        }
        let now = Instant::now();
        self.clock = Some((self.clock.map_or(now, |(began, _)| began), now));
    }
}
