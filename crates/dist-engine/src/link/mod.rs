//! One carrier shared by many threads: who holds it, and who is woken when it moves.
//!
//! Nothing here blocks, except for the link's lock, which is held for one piece at a time.

pub(crate) mod flow;
pub(crate) mod matching;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Wake, Waker};
use std::time::Duration;

use self::flow::Flow;
use self::matching::{Offer, Received, Sent, Sink, State};
use crate::backoff::Effort;
use crate::carrier::pipe::Readiness;
use crate::carrier::{Broken, Carrier, Lender};
use crate::event_count::EventCount;
use crate::ids::ClosedChannels;
use crate::lock::{Lock, LockGuard};
use crate::wait_graph::LinkState;

/// How long the background work waits for the lock, under which a user's reduction may run for any time.
const LOCK_TIME: Duration = Duration::from_millis(1);
/// The most frames that it parks before its other duties get a turn.
const FRAMES_A_TURN: usize = 256;

pub(crate) enum Condition {
    /// A carrier has been asked for.
    Opening,
    /// It works, or nobody has needed it.
    Open,
    /// The peer has left, and all that it sent has come.
    Ended,
    Broken(Broken),
}

pub(crate) struct Link {
    state: Lock<State>,
    link_waker: Arc<LinkWaker>,
    /// `link_waker` as a waker.
    waker: Waker,
}

/// Wakes whoever waits for a link.
struct LinkWaker {
    /// Where the threads that wait on this lane sleep.
    signal: Arc<EventCount>,
    /// Gets `service` called in the background.
    monitor: Waker,
    needs_monitor: AtomicBool,
}

impl Wake for LinkWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.signal.notify();
        if self.needs_monitor.load(SeqCst) {
            self.monitor.wake_by_ref();
        }
    }
}

impl Link {
    pub(crate) fn new(
        signal: Arc<EventCount>,
        monitor: Waker,
        closed_channels: Arc<ClosedChannels>,
        frees_buffers: bool,
    ) -> Self {
        let link_waker = Arc::new(LinkWaker { signal, monitor, needs_monitor: false.into() });
        Self {
            state: Lock::new(State { frees_buffers, closed_channels, ..State::default() }),
            waker: Arc::clone(&link_waker).into(),
            link_waker,
        }
    }

    /// Gives `true` to the one caller that should ask for a carrier.
    pub(crate) fn claim_request(&self) -> bool {
        let mut state = self.state.lock();
        state.carrier.is_none() && state.broken.is_none() && !std::mem::replace(&mut state.requested, true)
    }

    pub(crate) fn attach(&self, carrier: Result<Carrier, Broken>) {
        let mut state = self.state.lock();
        match carrier {
            _ if state.broken.is_some() => {}
            Ok(Carrier::Stream(stream)) if state.frees_buffers => {
                _ = state.carrier.get_or_insert(Carrier::Stream(stream.freeing_buffers()))
            }
            Ok(carrier) => drop(state.carrier.get_or_insert(carrier)),
            Err(broken) => state.broken = Some(broken),
        }
        drop(state);
        self.link_waker.signal.notify();
        self.link_waker.monitor.wake_by_ref();
    }

    #[inline]
    pub(crate) fn try_send(&self, offer: Offer<'_>, effort: Effort) -> Sent {
        let state = &mut *self.state.lock();
        let mut sent = self.or_break(state, Sent::NotYet, |state| state.send(offer));
        if matches!(sent, Sent::NoRoom | Sent::NotYet) {
            sent = self.send_harder(state, offer, effort);
        }
        sent
    }

    /// Reads the link for the credit or the blocks that the send lacked, and tries again.
    #[inline(never)]
    fn send_harder(&self, state: &mut State, offer: Offer<'_>, effort: Effort) -> Sent {
        // A thread that sends and receives in turn will take its own pieces sooner than they could be parked.
        self.park_until(state, (effort == Effort::Poll).then_some(offer.channel));
        let sent = self.or_break(state, Sent::NotYet, |state| state.send(offer));
        if effort == Effort::Arm && matches!(sent, Sent::NoRoom | Sent::NotYet) {
            self.arm(state, sent == Sent::NoRoom);
        }
        sent
    }

    /// Finishes a send that gave `Unflushed`.
    pub(crate) fn try_flush(&self, effort: Effort) -> bool {
        let state = &mut *self.state.lock();
        let flushed = state.carrier.as_mut().is_none_or(Carrier::flush);
        if !flushed && effort > Effort::Poll {
            self.park_until(state, None);
        }
        if !flushed && effort == Effort::Arm {
            self.arm(state, true);
        }
        flushed
    }

    /// Gives whether the lender's loans are over. Once the peer is late, those that it has not claimed are copied.
    pub(crate) fn try_settle(&self, lender: Lender, effort: Effort) -> bool {
        let state = &mut *self.state.lock();
        let settle = |state: &mut State| {
            state.carrier.as_mut().map_or(Ok(true), |carrier| carrier.settle(lender, effort > Effort::Poll))
        };
        let is_settled = self.or_break(state, false, settle);
        if is_settled || effort != Effort::Arm {
            return is_settled;
        }
        self.park_until(state, None);
        self.arm(state, true);
        // Only from here on does the peer ring when a loan ends.
        self.or_break(state, false, settle)
    }

    /// Ends the lender's loans at once.
    pub(crate) fn revoke(&self, lender: Lender) {
        self.state.lock().carrier.iter_mut().for_each(|carrier| carrier.revoke(lender));
    }

    /// Why this rank cannot read the peer's plain buffers, if they share memory and it cannot.
    pub(crate) fn obstacle(&self) -> Option<String> {
        let Some(Carrier::Shared(shared)) = &self.state.lock().carrier else { return None };
        shared.obstacle()
    }

    #[inline]
    pub(crate) fn try_recv(&self, channel: u64, sink: &mut impl Sink, effort: Effort) -> Received {
        let state = &mut *self.state.lock();
        let mut parked_some = false;
        let received = self.or_break(state, Received::NotYet, |state| state.recv(channel, sink, &mut parked_some));
        if received == Received::Taken || parked_some {
            self.progressed(state);
        }
        if state.owes_credit {
            self.return_credit(state);
        }
        if received == Received::NotYet && effort == Effort::Arm {
            // What another transfer has yet to receive would keep the carrier ready, and this thread awake.
            self.park_until(state, None);
            if state.flows.get(&channel).is_some_and(|flow| flow.first_parked().is_some()) {
                self.link_waker.signal.notify();
            }
            self.arm(state, false);
        }
        received
    }

    /// For a receive that has stalled. Gives `false` if it is the one that watches the carrier. Any other sleeps here until
    /// a piece is parked for it, so that a piece wakes two threads and not all.
    pub(crate) fn sleep_unless_watching(&self, channel: u64, at_most: Duration) -> bool {
        let mut state = self.state.lock();
        if *state.watcher.get_or_insert(channel) == channel {
            return false;
        }
        if state.flows.get(&channel).and_then(Flow::first_parked).is_none() {
            state.sleepers.insert(channel, std::thread::current());
            drop(state);
            std::thread::park_timeout(at_most);
            self.state.lock().sleepers.remove(&channel);
        }
        true
    }

    /// Ends a stalled receive. Unless a third watches, one of the sleepers does from now on.
    pub(crate) fn stop_watching(&self, channel: u64) {
        let mut state = self.state.lock();
        if state.watcher.is_none_or(|watcher| watcher == channel) {
            state.watcher = None;
            state.sleepers.values().next().inspect(|sleeper| sleeper.unpark());
        }
    }

    /// Has `service` called in the background.
    pub(crate) fn wake_monitor(&self) {
        self.link_waker.monitor.wake_by_ref();
    }

    /// Does what no caller is there to do: empties the carrier, and writes what is owed. Gives `None` if a caller holds
    /// the link for too long.
    pub(crate) fn service(&self, peer_left: bool) -> Option<Condition> {
        let state = &mut *self.lock_briefly()?;
        if peer_left && !std::mem::replace(&mut state.peer_left, true) {
            self.link_waker.signal.notify();
        }
        self.park_a_turn(state);
        self.or_break(state, (), State::send_credit);
        let is_flushed = self.or_break(state, true, State::flush);
        let wants_room = (state.owes_credit || !is_flushed) && !state.peer_left;
        let needs_monitor = state.broken.is_none() && (wants_room || state.peer_left && !state.has_ended());
        self.link_waker.needs_monitor.store(needs_monitor, SeqCst);
        match (needs_monitor, state.is_full(), &mut state.carrier) {
            (true, true, Some(carrier)) => carrier.wake_when(Readiness::Writable, &self.waker),
            (true, ..) => self.arm(state, wants_room),
            (false, ..) => {}
        }
        Some(match &state.broken {
            _ if state.has_ended() => Condition::Ended,
            Some(broken) => Condition::Broken(broken.clone()),
            None if state.requested && state.carrier.is_none() => Condition::Opening,
            None => Condition::Open,
        })
    }

    /// For the search for deadlocks. It reads what has come, so that only what is still on its way is missing.
    pub(crate) fn state(&self, peer: usize) -> LinkState {
        let Some(state) = &mut self.lock_briefly() else {
            return LinkState { peer, is_busy: true, ..LinkState::default() };
        };
        self.park_a_turn(state);
        let [sent, consumed] = state.carrier.as_ref().map_or([0; 2], Carrier::frames);
        let is_busy = state.owes_credit || state.broken.is_some() || state.requested && state.carrier.is_none();
        LinkState { peer, sent, consumed, is_busy, is_full: state.is_full() }
    }

    fn lock_briefly(&self) -> Option<LockGuard<'_, State>> {
        self.state.try_lock_for(LOCK_TIME)
    }

    fn park_a_turn(&self, state: &mut State) {
        let consumed = |state: &State| state.carrier.as_ref().map_or(0, |carrier| carrier.frames()[1]);
        let before = consumed(state);
        self.park(state, None, if state.is_full() { 0 } else { FRAMES_A_TURN });
        if consumed(state).wrapping_sub(before) as usize == FRAMES_A_TURN {
            self.wake_monitor();
        }
    }

    /// Starts to close this side. Gives whether anything has been sent on it.
    pub(crate) fn close(&self) -> bool {
        let mut state = self.state.lock();
        state.closing = true;
        self.wake_monitor();
        state.bytes_sent > 0 || state.carrier.as_ref().is_some_and(|carrier| carrier.frames()[0] > 0)
    }

    /// Gives up the carrier, with its descriptors and memory, after parking what has arrived. Gives `false`, and has
    /// the monitor woken, if a caller holds the link for too long or has yet to revoke its loans.
    pub(crate) fn retire(&self) -> bool {
        let is_free = |state: &LockGuard<'_, State>| !state.carrier.as_ref().is_some_and(Carrier::has_open_loans);
        let Some(mut state) = self.lock_briefly().filter(is_free) else {
            self.wake_monitor();
            return false;
        };
        self.park_until(&mut state, None);
        let end = if state.has_ended() { Broken::Ended } else { Broken::Closed };
        state.broken.get_or_insert(end);
        let carrier = state.carrier.take();
        drop(state);
        drop(carrier);
        true
    }

    /// Whether every piece that will ever come on `channel` has been received, given that the peer has left or, if
    /// `total` is given, has closed the channel after sending that much.
    pub(crate) fn is_spent(&self, channel: u64, total: Option<u32>) -> bool {
        let state = &mut *self.state.lock();
        self.park_until(state, None);
        let flow = state.flows.get(&channel);
        // A send that raced with the close may have gone beyond the total.
        let has_all = |total| flow.map_or(0, Flow::credit).wrapping_sub(total) as i32 >= 0;
        total.is_some_and(has_all) || state.has_ended() && flow.and_then(Flow::first_parked).is_none()
    }

    /// Drops what a closed channel holds, and gives the cost of all that it sent.
    pub(crate) fn forget(&self, channel: u64) -> u32 {
        let state = &mut *self.state.lock();
        let flow = state.flows.remove(&channel).unwrap_or_default();
        state.parked -= flow.parked_memory();
        flow.sent()
    }

    /// The payload sent, received, and received by reference so far.
    pub(crate) fn traffic(&self) -> [u64; 3] {
        let state = self.state.lock();
        [state.bytes_sent, state.bytes_received, state.bytes_by_reference]
    }

    /// Counts answers that were written over a loan, and so were in no frame.
    pub(crate) fn count_answers(&self, sent: usize, received: usize) {
        let state = &mut *self.state.lock();
        state.bytes_sent += sent as u64;
        state.bytes_received += received as u64;
        state.bytes_by_reference += received as u64;
    }

    #[inline]
    fn or_break<T>(&self, state: &mut State, otherwise: T, act: impl FnOnce(&mut State) -> Result<T, Broken>) -> T {
        act(state).unwrap_or_else(|broken| {
            state.broken = Some(broken);
            self.link_waker.signal.notify();
            self.wake_monitor();
            otherwise
        })
    }

    /// Parks what has arrived, up to the first piece on channel `stop`.
    fn park_until(&self, state: &mut State, stop: Option<u64>) {
        self.park(state, stop, usize::MAX);
    }

    fn park(&self, state: &mut State, stop: Option<u64>, most: usize) {
        let mut parked_some = false;
        self.or_break(state, None, |state| state.advance_to(stop, most, &mut parked_some));
        if parked_some {
            self.progressed(state);
        }
    }

    #[cold]
    fn return_credit(&self, state: &mut State) {
        self.or_break(state, (), State::send_credit);
        if state.owes_credit && !self.link_waker.needs_monitor.load(SeqCst) {
            self.wake_monitor();
        }
    }

    #[inline]
    fn progressed(&self, state: &mut State) {
        if state.watched {
            state.watched = false;
            self.link_waker.signal.notify();
        }
    }

    fn arm(&self, state: &mut State, for_room: bool) {
        state.watched = true;
        if let (Some(carrier), None) = (&mut state.carrier, &state.broken) {
            carrier.wake_when(Readiness::Readable, &self.waker);
            if for_room {
                carrier.wake_when(Readiness::Writable, &self.waker);
            }
        }
    }
}
