//! Lets the collective calls of many threads run one after the other.
//!
//! Side by side they take each other's cores, and copy each other's pieces out of the way. So once more than a few are under
//! way, only the first in an order that all ranks share runs. That is never more than a hint: a call whose peers do not
//! come steps aside, and one that is passed over for long goes ahead.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// So many calls run side by side, as those of training in the background do.
const FEW: usize = 4;
/// A channel keeps its place in the order for this many calls, while its buffers are in the cache.
const RUN: u64 = 16;
/// A call that has waited this long for a peer steps aside.
pub(crate) const PATIENCE: Duration = Duration::from_micros(1000);
/// This often, the call that has queued longest goes ahead without the turn.
pub(crate) const BYPASS_GAP: Duration = Duration::from_millis(20);

/// Where a call comes in the order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64, u64);

impl Ticket {
    pub(crate) fn new(channel: u64, number: u64) -> Self {
        Self(number / RUN, channel)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    /// The call is not counted: it has not met any other.
    Outside,
    /// It runs beside a few others.
    Counted,
    Holder,
    /// It has gone ahead, and queues no more.
    Bypassing,
}

#[derive(Default)]
pub(crate) struct Turns {
    counted: AtomicUsize,
    /// How many calls have stepped aside.
    stalled: AtomicUsize,
    queue: Mutex<Queue>,
    /// Where the calls that have stepped aside wait while another has the turn.
    aside: Condvar,
}

#[derive(Default)]
struct Queue {
    waiting: BTreeMap<Ticket, (Instant, Arc<Condvar>)>,
    is_held: bool,
    bypassed_at: Option<Instant>,
}

impl Queue {
    fn wake_first(&self) {
        if let (Some((_, (_, first))), false) = (self.waiting.first_key_value(), self.is_held) {
            first.notify_one();
        }
    }
}

pub(crate) struct Aside<'a>(&'a Turns);

impl Drop for Aside<'_> {
    fn drop(&mut self) {
        self.0.stalled.fetch_sub(1, Relaxed);
    }
}

impl Turns {
    /// Whether any call is counted, so that a new one must be too.
    #[inline]
    pub(crate) fn are_in_use(&self) -> bool {
        self.counted.load(Relaxed) > 0 || self.stalled.load(Relaxed) > FEW
    }

    /// Counts a call, and returns once it may run. Gives whether it has had to queue.
    #[cold]
    pub(crate) fn wait(&self, ticket: Ticket, place: &mut Place) -> bool {
        if *place == Place::Outside {
            self.counted.fetch_add(1, Relaxed);
            *place = Place::Counted;
        }
        if *place == Place::Bypassing || *place == Place::Counted && !self.is_crowded() {
            return false;
        }
        let mut queue = self.queue.lock();
        let is_first = |queue: &Queue| queue.waiting.first_key_value().is_none_or(|(first, _)| ticket <= *first);
        if is_first(&queue) && (*place == Place::Holder || !queue.is_held) {
            (queue.is_held, *place) = (true, Place::Holder);
            return false;
        }
        let (since, woken) = (Instant::now(), Arc::new(Condvar::new()));
        queue.is_held &= *place != Place::Holder;
        queue.waiting.insert(ticket, (since, Arc::clone(&woken)));
        queue.wake_first();
        *place = loop {
            let has_timed_out = woken.wait_for(&mut queue, BYPASS_GAP).timed_out();
            if !queue.is_held && is_first(&queue) {
                queue.is_held = true;
                break Place::Holder;
            }
            let is_due = has_timed_out && queue.bypassed_at.is_none_or(|at| at.elapsed() >= BYPASS_GAP);
            if is_due && queue.waiting.values().all(|(other, _)| since <= *other) {
                queue.bypassed_at = Some(Instant::now());
                break Place::Bypassing;
            }
        };
        queue.waiting.remove(&ticket);
        true
    }

    /// Ends a call's turn, for as long as the result lives.
    pub(crate) fn step_aside(&self, place: &mut Place) -> Aside<'_> {
        self.leave(place);
        self.stalled.fetch_add(1, Relaxed);
        Aside(self)
    }

    pub(crate) fn is_crowded(&self) -> bool {
        self.counted.load(Relaxed) + self.stalled.load(Relaxed) > FEW
    }

    /// Keeps a call that has stepped aside from waking for each piece of the holder's.
    #[cold]
    pub(crate) fn stay_aside(&self) {
        let mut queue = self.queue.lock();
        if queue.is_held || !queue.waiting.is_empty() {
            self.aside.wait_for(&mut queue, BYPASS_GAP);
        }
    }

    /// The holder's peer may be in one of the calls that have stepped aside, so those look again.
    pub(crate) fn wake_those_aside(&self) {
        self.aside.notify_all();
    }

    #[cold]
    pub(crate) fn leave(&self, place: &mut Place) {
        let before = std::mem::replace(place, Place::Outside);
        self.counted.fetch_sub(usize::from(before != Place::Outside), Relaxed);
        if before == Place::Holder {
            let mut queue = self.queue.lock();
            queue.is_held = false;
            queue.wake_first();
            if queue.waiting.is_empty() {
                self.wake_those_aside();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn crowded() -> (Turns, Place) {
        let (turns, mut place) = (Turns::default(), Place::Outside);
        for channel in 0..=FEW as u64 {
            place = Place::Outside;
            assert!(!turns.wait(Ticket::new(channel, 1), &mut place));
        }
        assert!(place == Place::Holder);
        (turns, place)
    }

    #[test]
    fn a_holder_that_never_ends_holds_nobody_up_for_long() {
        let ((turns, _), mut place) = (crowded(), Place::Outside);
        assert!(turns.wait(Ticket::new(9, 1), &mut place) && place == Place::Bypassing);
    }

    #[test]
    fn queued_calls_run_in_the_order_of_their_tickets() {
        let ((turns, mut holder), order) = (crowded(), Mutex::new(Vec::new()));
        turns.queue.lock().bypassed_at = Some(Instant::now() + Duration::from_secs(600));
        std::thread::scope(|scope| {
            for (channel, number) in [(7, RUN), (9, 1), (8, 2)] {
                let (turns, order, mut place) = (&turns, &order, Place::Outside);
                scope.spawn(move || {
                    turns.wait(Ticket::new(channel, number), &mut place);
                    order.lock().push(channel);
                    turns.leave(&mut place);
                });
            }
            while turns.queue.lock().waiting.len() < 3 {
                std::thread::yield_now();
            }
            turns.leave(&mut holder);
        });
        assert_eq!(*order.lock(), [8, 9, 7]);
    }
}
