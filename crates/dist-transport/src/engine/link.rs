//! One carrier shared by many threads: who holds it, and who is woken when it moves.
//!
//! Nothing here blocks, except for the link's lock, which is held for one piece at a time.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Wake, Waker};

use parking_lot::Mutex;

use super::backoff::Effort;
use super::flow::Flow;
use super::matching::{Received, Sent, Sink, State, Turn};
use super::signal::Signal;
use crate::carrier::pipe::Readiness;
use crate::carrier::{Broken, Carrier};

pub(crate) struct Link {
    state: Mutex<State>,
    bell: Arc<Bell>,
    /// `bell` as a waker.
    waker: Waker,
}

/// Wakes whoever waits for a link.
struct Bell {
    /// Where the threads that wait on this lane sleep.
    signal: Arc<Signal>,
    /// Gets `tend` called in the background.
    caretaker: Waker,
    needs_care: AtomicBool,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.signal.notify();
        if self.needs_care.load(SeqCst) {
            self.caretaker.wake_by_ref();
        }
    }
}

impl Link {
    pub(crate) fn new(signal: Arc<Signal>, caretaker: Waker, is_frugal: bool) -> Self {
        let bell = Arc::new(Bell { signal, caretaker, needs_care: false.into() });
        Self { state: Mutex::new(State { is_frugal, ..State::default() }), waker: Arc::clone(&bell).into(), bell }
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
            Ok(Carrier::Stream(stream)) if state.is_frugal => {
                _ = state.carrier.get_or_insert(Carrier::Stream(stream.frugal()))
            }
            Ok(carrier) => drop(state.carrier.get_or_insert(carrier)),
            Err(broken) => state.broken = Some(broken),
        }
        drop(state);
        self.bell.signal.notify();
        self.bell.caretaker.wake_by_ref();
    }

    #[inline]
    pub(crate) fn try_send(&self, turn: Turn, tag: u64, parts: &[&[u8]], len: u32, effort: Effort) -> Sent {
        let state = &mut *self.state.lock();
        let mut sent = self.or_break(state, Sent::NotYet, |state| state.send(turn, tag, parts, len));
        if matches!(sent, Sent::NoRoom | Sent::NotYet) {
            sent = self.send_harder(state, turn, tag, parts, len, effort);
        }
        if matches!(sent, Sent::Whole | Sent::Unflushed) && turn.transfer != 0 {
            self.progressed(state);
        }
        sent
    }

    /// Reads the link for the credit or the blocks that the send lacked, and tries again.
    #[inline(never)]
    fn send_harder(&self, state: &mut State, turn: Turn, tag: u64, parts: &[&[u8]], len: u32, effort: Effort) -> Sent {
        // A thread that sends and receives in turn will take its own pieces sooner than they could be parked.
        self.park_until(state, (effort == Effort::Poll).then_some(turn.channel));
        let sent = self.or_break(state, Sent::NotYet, |state| state.send(turn, tag, parts, len));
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

    #[inline]
    pub(crate) fn try_recv(&self, turn: Turn, sink: &mut impl Sink, effort: Effort) -> Received {
        let state = &mut *self.state.lock();
        let mut parked_some = false;
        let received = self.or_break(state, Received::NotYet, |state| state.recv(turn, sink, &mut parked_some));
        if received == Received::Taken || parked_some {
            self.progressed(state);
        }
        if state.in_debt {
            self.settle_debt(state);
        }
        if received == Received::NotYet && effort == Effort::Arm {
            // What another transfer has yet to receive would keep the carrier ready, and this thread awake.
            self.park_until(state, None);
            if state.flows.get(&turn.channel).is_some_and(|flow| flow.first_parked().is_some() && flow.is_turn_of(turn))
            {
                self.bell.signal.notify();
            }
            self.arm(state, false);
        }
        received
    }

    /// Has `tend` called in the background.
    pub(crate) fn call_caretaker(&self) {
        self.bell.caretaker.wake_by_ref();
    }

    /// Does what no caller is there to do: empties the carrier, and writes what is owed. Gives why the link is
    /// broken, if it is.
    pub(crate) fn tend(&self) -> Option<Broken> {
        let state = &mut *self.state.lock();
        self.park_until(state, None);
        self.or_break(state, (), State::pay_credit);
        let flushed = state.carrier.as_mut().is_none_or(Carrier::flush);
        if let Some(carrier) = state.carrier.as_mut().filter(|_| flushed && state.closing) {
            carrier.close();
        }
        let ended = state.has_ended();
        let wants_room = (state.in_debt || !flushed) && !state.peer_left;
        let needs_care = state.broken.is_none() && (wants_room || state.peer_left && !ended);
        self.bell.needs_care.store(needs_care, SeqCst);
        if needs_care {
            self.arm(state, wants_room);
        }
        state.broken.clone()
    }

    /// Whether nothing more can arrive.
    pub(crate) fn has_ended(&self) -> bool {
        self.state.lock().has_ended()
    }

    /// Starts to close this side. Gives whether the peer has a carrier to read to its end.
    pub(crate) fn close(&self) -> bool {
        let mut state = self.state.lock();
        state.closing = true;
        state.carrier.is_some()
    }

    /// Gives up the carrier, with its descriptors and memory, after parking what has arrived.
    pub(crate) fn retire(&self) {
        let mut state = self.state.lock();
        self.park_until(&mut state, None);
        state.broken.get_or_insert(Broken::Closed);
        let carrier = state.carrier.take();
        drop(state);
        drop(carrier);
    }

    pub(crate) fn note_peer_left(&self) {
        self.state.lock().peer_left = true;
        self.call_caretaker();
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
        state.parked -= flow.parked_cost();
        flow.sent()
    }

    /// The payload sent and received so far.
    pub(crate) fn traffic(&self) -> (u64, u64) {
        let state = self.state.lock();
        (state.bytes_sent, state.bytes_received)
    }

    #[inline]
    fn or_break<T>(&self, state: &mut State, otherwise: T, act: impl FnOnce(&mut State) -> Result<T, Broken>) -> T {
        act(state).unwrap_or_else(|broken| {
            state.broken = Some(broken);
            self.bell.signal.notify();
            self.call_caretaker();
            otherwise
        })
    }

    /// Parks what has arrived, up to the first piece on channel `stop`.
    fn park_until(&self, state: &mut State, stop: Option<u64>) {
        let mut parked_some = false;
        self.or_break(state, None, |state| state.advance_to(stop, &mut parked_some));
        if parked_some {
            self.progressed(state);
        }
    }

    #[cold]
    fn settle_debt(&self, state: &mut State) {
        self.or_break(state, (), State::pay_credit);
        if state.in_debt && !self.bell.needs_care.load(SeqCst) {
            self.call_caretaker();
        }
    }

    #[inline]
    fn progressed(&self, state: &mut State) {
        if state.watched {
            state.watched = false;
            self.bell.signal.notify();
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
