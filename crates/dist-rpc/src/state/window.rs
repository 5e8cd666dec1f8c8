//! Flood control: how much one rank has unanswered at another.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::Unsent;
use crate::RpcOptions;
use crate::link::wire::MAX_INLINE;

/// Calls that follow each other this closely, unanswered, are a burst.
const BURST_GAP: Duration = Duration::from_micros(25);
/// A burst's first calls leave at once, and later ones in batches.
const BURST_HEAD: usize = 2;
const BURST_BATCH: usize = 16;

pub(super) struct Window {
    max_calls: usize,
    max_bytes: usize,
    calls: usize,
    bytes: usize,
    /// A call larger than the whole window is counted apart, so that it holds up only its like.
    oversized: bool,
    /// The length of the latest burst, and when it last grew.
    burst: Option<(usize, Instant)>,
    pub(super) waiters: Vec<Waker>,
    /// The calls of futures that wait for room. Each is dropped with its future.
    pub(super) unsent: VecDeque<Unsent>,
}

impl Window {
    pub(super) fn new(options: &RpcOptions) -> Self {
        let (max_calls, max_bytes) = (options.window_calls, options.window_bytes);
        Self {
            max_calls,
            max_bytes,
            calls: 0,
            bytes: 0,
            oversized: false,
            burst: None,
            waiters: Vec::new(),
            unsent: VecDeque::new(),
        }
    }

    /// Counts a call in, if there is room. The last one in may overshoot, or smaller ones could starve it.
    pub(super) fn enter(&mut self, bytes: usize) -> bool {
        if self.calls == self.max_calls {
            return false;
        }
        match bytes {
            ..=MAX_INLINE => {}
            _ if bytes > self.max_bytes && !self.oversized => self.oversized = true,
            _ if bytes <= self.max_bytes && self.bytes < self.max_bytes => self.bytes += bytes,
            _ => return false,
        }
        self.calls += 1;
        true
    }

    /// Whether the call that has just entered should wait for the next ones, to share a system call with them.
    pub(super) fn joins_batch(&mut self, now: Instant) -> bool {
        let burst = self.burst.filter(|&(_, grown)| self.calls > 1 && now.duration_since(grown) < BURST_GAP);
        let len = burst.map_or(0, |(len, _)| len) + 1;
        self.burst = Some((len, now));
        len > BURST_HEAD && !len.is_multiple_of(BURST_BATCH)
    }

    pub(super) fn leave(&mut self, bytes: usize) {
        self.calls -= 1;
        match bytes {
            ..=MAX_INLINE => {}
            _ if bytes > self.max_bytes => self.oversized = false,
            _ => self.bytes -= bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_middle_of_a_burst_is_batched() {
        let (mut window, now) = (Window::new(&RpcOptions::default()), Instant::now());
        let mut leaves_at_once = |now| window.enter(0) && !window.joins_batch(now);
        assert!((1..=40).filter(|_| leaves_at_once(now)).eq([1, 2, 16, 32]));
        assert!(leaves_at_once(now + BURST_GAP));
    }

    #[test]
    fn each_size_of_call_is_held_back_only_by_its_like() {
        let mut window = Window::new(&RpcOptions::default().window_calls(5).window_bytes(100_000));
        assert!(window.enter(1 << 30));
        assert!(!window.enter(100_001));
        assert!(window.enter(60_000) && window.enter(60_000));
        assert!(!window.enter(10_000));
        assert!(window.enter(64) && window.enter(MAX_INLINE));
        assert!(!window.enter(0), "five calls are out");
        window.leave(1 << 30);
        window.leave(60_000);
        assert!(window.enter(100_001) && window.enter(10_000));
    }
}
