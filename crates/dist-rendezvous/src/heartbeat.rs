//! The clock by which the master and its members show that they are alive, until the engine's heartbeats take over.

use std::time::{Duration, Instant};

use dist_core::config::Config;
use dist_core::process::clock;

const BEAT: Duration = Duration::from_millis(250);

/// Many processes that start at once can starve each other, so start-up is never less patient than this.
const LEAST_TIMEOUT: Duration = Duration::from_secs(5);

/// After this long, start-up says whom it is waiting for.
pub(crate) const WARN_AFTER: Duration = Duration::from_secs(10);

/// How long start-up bears with silence.
pub(crate) fn silence_limit(config: &Config) -> Duration {
    config.heartbeat_timeout.max(LEAST_TIMEOUT)
}

/// Counts beats. Silence is measured in them, so a thread that was busy or starved blames nobody.
pub(crate) struct Heartbeat {
    next: Instant,
    beats: u64,
}

impl Heartbeat {
    pub(crate) fn new() -> Self {
        Self { next: clock::now() + BEAT, beats: 0 }
    }

    pub(crate) fn next(&self) -> Instant {
        self.next
    }

    /// Counts a beat if one is due.
    pub(crate) fn beat(&mut self) -> bool {
        let now = clock::now();
        let due = now >= self.next;
        if due {
            self.next = if now < self.next + BEAT { self.next + BEAT } else { now + BEAT };
            self.beats += 1;
        }
        due
    }

    /// The time that this thread has been awake for, in whole beats.
    pub(crate) fn now(&self) -> Duration {
        Duration::from_millis(self.beats * BEAT.as_millis() as u64)
    }
}

/// How long to sleep before the next try: a small share of the time waited, so it adds little however long that is.
pub(crate) fn pause_after(waited: Duration) -> Duration {
    (waited / 16).clamp(Duration::from_micros(200), Duration::from_millis(200))
}
