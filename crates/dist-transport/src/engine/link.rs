//! One carrier shared by many channels and threads: matching, credit, and parking what belongs to others.
//!
//! Nothing here blocks, except for the link's lock, which is held for one piece at a time.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Wake, Waker};

use parking_lot::Mutex;

use super::backoff::Effort;
use super::flow::{ByChannel, Flow};
use super::signal::Signal;
use crate::carrier::pipe::Readiness;
use crate::carrier::{Broken, Carrier, Header};

/// In place of a channel: a frame that only returns credit, to the channel in its tag.
const CREDIT_ONLY: u64 = 0;
/// The most channels that a peer can have pieces waiting on.
const MAX_CHANNELS: usize = 1 << 16;

/// Which channel a piece is on, and which transfer it is part of. Pieces of two transfers never interleave.
#[derive(Clone, Copy)]
pub(crate) struct Turn {
    pub channel: u64,
    /// Tells concurrent transfers apart; 0 for a piece that stands alone.
    pub transfer: usize,
    pub last: bool,
}

impl Turn {
    #[inline]
    pub(crate) fn single(channel: u64) -> Self {
        Self { channel, transfer: 0, last: true }
    }

    #[inline]
    fn holder_afterwards(self) -> usize {
        if self.last { 0 } else { self.transfer }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sent {
    Whole,
    /// The link has taken the piece, but must still be flushed.
    Unflushed,
    /// The carrier is full. The peer's engine can cure that without its program.
    NoRoom,
    /// There is no credit, or another transfer has the turn.
    NotYet,
    NoCarrier,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Received {
    Taken,
    NotYet,
    /// The next piece is not the expected one, and stays queued.
    Other {
        tag: u64,
        len: usize,
    },
}

/// Where a received piece goes.
pub(crate) trait Sink {
    fn accepts(&self, tag: u64, len: usize) -> bool;
    /// Called once at most.
    fn take(&mut self, tag: u64, bytes: &[u8]);
    /// A buffer that the carrier may fill in place of a call to `take`.
    fn buffer(&mut self) -> Option<&mut [u8]> {
        None
    }
}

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

#[derive(Default)]
struct State {
    carrier: Option<Carrier>,
    requested: bool,
    /// Once set, nothing more arrives.
    broken: Option<Broken>,
    flows: ByChannel<Flow>,
    /// A thread may be asleep for this link, so any progress must notify.
    watched: bool,
    /// Some flow's credit found no room.
    in_debt: bool,
    /// This side is leaving: the carrier closes once it is flushed.
    closing: bool,
    /// The peer has left: read until the carrier ends.
    peer_left: bool,
    bytes_sent: u64,
    bytes_received: u64,
}

impl Link {
    pub(crate) fn new(signal: Arc<Signal>, caretaker: Waker) -> Self {
        let bell = Arc::new(Bell { signal, caretaker, needs_care: false.into() });
        Self { state: Mutex::default(), waker: Arc::clone(&bell).into(), bell }
    }

    /// Gives `true` to the one caller that should ask for a carrier.
    pub(crate) fn claim_request(&self) -> bool {
        let mut state = self.state.lock();
        state.carrier.is_none() && !std::mem::replace(&mut state.requested, true)
    }

    pub(crate) fn attach(&self, carrier: Result<Carrier, Broken>) {
        let mut state = self.state.lock();
        match carrier {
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
        self.state.lock().flows.remove(&channel).map_or(0, |flow| flow.sent())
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

impl Flow {
    #[inline]
    fn is_turn_of(&self, turn: Turn) -> bool {
        self.receiver == 0 || self.receiver == turn.transfer
    }
}

impl State {
    #[inline]
    fn send(&mut self, turn: Turn, tag: u64, parts: &[&[u8]], len: u32) -> Result<Sent, Broken> {
        let (Some(carrier), None) = (&mut self.carrier, &self.broken) else { return Ok(Sent::NoCarrier) };
        let flow = self.flows.entry(turn.channel).or_default();
        if !flow.has_credit(len) || flow.sender != 0 && flow.sender != turn.transfer {
            return Ok(Sent::NotYet);
        }
        if !carrier.send(Header { channel: turn.channel, tag, credit: flow.credit(), len }, parts)? {
            return Ok(Sent::NoRoom);
        }
        flow.note_sent(len);
        flow.sender = turn.holder_afterwards();
        self.bytes_sent += u64::from(len);
        Ok(if carrier.flush() { Sent::Whole } else { Sent::Unflushed })
    }

    #[inline]
    fn recv(&mut self, turn: Turn, sink: &mut impl Sink, parked_some: &mut bool) -> Result<Received, Broken> {
        loop {
            let flow = self.flows.entry(turn.channel).or_default();
            if !flow.is_turn_of(turn) {
                return Ok(Received::NotYet);
            }
            let len = if let Some((tag, len)) = flow.first_parked() {
                if !sink.accepts(tag, len as usize) {
                    return Ok(Received::Other { tag, len: len as usize });
                }
                flow.unpark(|bytes| sink.take(tag, bytes));
                len
            } else {
                let (Some(carrier), None) = (&mut self.carrier, &self.broken) else { return Ok(Received::NotYet) };
                let Some(header) = carrier.peek()? else { return Ok(Received::NotYet) };
                if header.channel != turn.channel {
                    match self.advance_to(Some(turn.channel), parked_some)? {
                        Some(_) => continue,
                        None => return Ok(Received::NotYet),
                    }
                }
                if !sink.accepts(header.tag, header.len as usize) {
                    return Ok(Received::Other { tag: header.tag, len: header.len as usize });
                }
                let taken = match sink.buffer() {
                    Some(buffer) => carrier.copy_to(buffer)?,
                    None => carrier.lend(header, |bytes| sink.take(header.tag, bytes))?,
                };
                if !taken {
                    return Ok(Received::NotYet);
                }
                flow.grant(header.credit);
                flow.note_received(header.len);
                header.len
            };
            flow.receiver = turn.holder_afterwards();
            self.in_debt |= flow.owes_credit();
            self.bytes_received += u64::from(len);
            return Ok(Received::Taken);
        }
    }

    /// Parks frames until the carrier is empty or the next one is on channel `stop`, whose header it then gives.
    fn advance_to(&mut self, stop: Option<u64>, parked_some: &mut bool) -> Result<Option<Header>, Broken> {
        let (Some(carrier), None) = (&mut self.carrier, &self.broken) else { return Ok(None) };
        while let Some(header) = carrier.peek()? {
            let id = if header.channel == CREDIT_ONLY { header.tag } else { header.channel };
            if let Some(flow) = self.flows.get_mut(&id) {
                flow.grant(header.credit);
            } else if self.flows.len() >= MAX_CHANNELS {
                return Err(Broken::Garbled("it sent on too many channels"));
            }
            let whole = if Some(header.channel) == stop {
                return Ok(Some(header));
            } else if header.channel == CREDIT_ONLY {
                carrier.lend(header, |_| ())?
            } else {
                let flow = self.flows.entry(id).or_default();
                flow.check_room(header)?;
                carrier.lend(header, |bytes| flow.park(header.tag, bytes))?
            };
            if !whole {
                break;
            }
            *parked_some = true;
        }
        Ok(None)
    }

    fn pay_credit(&mut self) -> Result<(), Broken> {
        // Bytes sent to a peer that has left could reset its socket, and cut off what it sent last.
        let (Some(carrier), None, true) = (&mut self.carrier, &self.broken, self.in_debt && !self.peer_left) else {
            self.in_debt = false;
            return Ok(());
        };
        for (&channel, flow) in self.flows.iter_mut().filter(|(_, flow)| flow.owes_credit()) {
            if !carrier.send(Header { channel: CREDIT_ONLY, tag: channel, credit: flow.credit(), len: 0 }, &[])? {
                return Ok(());
            }
            flow.note_reported();
        }
        self.in_debt = !carrier.flush();
        Ok(())
    }

    fn has_ended(&self) -> bool {
        self.broken.is_some() || self.peer_left && self.carrier.as_ref().is_some_and(|carrier| !carrier.has_transit())
    }
}
