//! What happens under a link's lock: matching frames to channels, credit, and parking what belongs to others.

use super::flow::{ByChannel, Flow, PIECE_COST};
use crate::carrier::{Broken, Carrier, Header};

/// In place of a channel: a frame that only returns credit, to the channel in its tag.
const CREDIT_ONLY: u64 = 0;
/// The most channels that a peer can have pieces waiting on.
const MAX_CHANNELS: usize = 1 << 16;
/// The most that all of them together can have parked. To make the peer wait instead would tie channels to each other.
const MAX_PARKED: u32 = 256 << 20;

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

#[derive(Default)]
pub(super) struct State {
    pub carrier: Option<Carrier>,
    pub requested: bool,
    /// Once set, nothing more arrives.
    pub broken: Option<Broken>,
    pub flows: ByChannel<Flow>,
    /// The cost of what all flows have parked.
    pub parked: u32,
    /// Buffers are given back as soon as they are empty.
    pub is_frugal: bool,
    /// A thread may be asleep for this link, so any progress must notify.
    pub watched: bool,
    /// Some flow's credit found no room.
    pub in_debt: bool,
    /// This side is leaving: the carrier closes once it is flushed.
    pub closing: bool,
    /// The peer has left: read until the carrier ends.
    pub peer_left: bool,
    pub bytes_sent: u64,
    pub bytes_received: u64,
}

impl Flow {
    #[inline]
    pub(super) fn is_turn_of(&self, turn: Turn) -> bool {
        self.receiver == 0 || self.receiver == turn.transfer
    }
}

impl State {
    #[inline]
    pub(super) fn send(&mut self, turn: Turn, tag: u64, parts: &[&[u8]], len: u32) -> Result<Sent, Broken> {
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
    pub(super) fn recv(
        &mut self,
        turn: Turn,
        sink: &mut impl Sink,
        parked_some: &mut bool,
    ) -> Result<Received, Broken> {
        loop {
            let flow = self.flows.entry(turn.channel).or_default();
            if !flow.is_turn_of(turn) {
                return Ok(Received::NotYet);
            }
            let len = if let Some((tag, len)) = flow.first_parked() {
                if !sink.accepts(tag, len as usize) {
                    return Ok(Received::Other { tag, len: len as usize });
                }
                flow.unpark(self.is_frugal, |bytes| sink.take(tag, bytes));
                self.parked -= len + PIECE_COST;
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
    pub(super) fn advance_to(&mut self, stop: Option<u64>, parked_some: &mut bool) -> Result<Option<Header>, Broken> {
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
                let parked = self.parked + header.len + PIECE_COST;
                if parked > MAX_PARKED {
                    return Err(Broken::Flooded(MAX_PARKED >> 20));
                }
                carrier.lend(header, |bytes| {
                    flow.park(header.tag, bytes);
                    self.parked = parked;
                })?
            };
            if !whole {
                break;
            }
            *parked_some = true;
        }
        Ok(None)
    }

    pub(super) fn pay_credit(&mut self) -> Result<(), Broken> {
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

    pub(super) fn has_ended(&self) -> bool {
        self.broken.is_some() || self.peer_left && self.carrier.as_ref().is_some_and(|carrier| !carrier.has_transit())
    }
}
