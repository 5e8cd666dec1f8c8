//! What happens under a link's lock: matching frames to channels, credit, and parking what belongs to others.

use std::sync::Arc;

use super::flow::{ByChannel, Flow};
use crate::carrier::{Broken, Carrier, Delivery, Header, Outgoing, Payload};
use crate::ids::ClosedChannels;

/// In place of a channel: a frame that only returns credit, to the channel in its tag.
const CREDIT_ONLY: u64 = 0;
/// The last frame of a stream. Without it, a connection that was cut short could pass for one that has ended.
const END: Header = Header { channel: CREDIT_ONLY, tag: 0, credit: 0, len: 0 };
/// With this much memory parked the background work stops reading the link, and so the peer has to wait. A call reads
/// on, since what it waits for may lie behind.
const MAX_PARKED: usize = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sent {
    Whole,
    /// The link has taken the piece, but must still be flushed.
    Unflushed,
    /// The carrier is full. The peer's engine can cure that without its program.
    NoRoom,
    /// There is no credit.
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

/// A piece to be sent.
#[derive(Clone, Copy)]
pub(crate) struct Offer<'a> {
    pub channel: u64,
    pub tag: u64,
    pub payload: Outgoing<'a>,
    pub len: u32,
    /// How much may be unreceived on the channel, counting this piece.
    pub window: u32,
}

/// Where a received piece goes.
pub(crate) trait Sink {
    fn accepts(&self, tag: u64, len: usize) -> bool;
    /// Called once at most.
    fn take(&mut self, tag: u64, bytes: Payload<'_>);
    /// A buffer that the carrier may fill in place of a call to `take`.
    fn buffer(&mut self) -> Option<&mut [u8]> {
        None
    }
}

#[derive(Default)]
pub(crate) struct State {
    pub carrier: Option<Carrier>,
    pub requested: bool,
    /// Once set, nothing more arrives.
    pub broken: Option<Broken>,
    pub flows: ByChannel<Flow>,
    /// The memory that all flows have parked.
    pub parked: usize,
    pub closed_channels: Arc<ClosedChannels>,
    /// Buffers are given back as soon as they are empty.
    pub frees_buffers: bool,
    /// A thread may be asleep for this link, so any progress must notify.
    pub watched: bool,
    /// The channel whose stalled receive watches the carrier, and those that sleep until a piece is parked for them.
    pub watcher: Option<u64>,
    pub sleepers: ByChannel<std::thread::Thread>,
    /// Some flow's credit found no room.
    pub owes_credit: bool,
    /// This side is leaving, and sends no more pieces.
    pub closing: bool,
    pub has_sent_end: bool,
    /// The peer has left: read until the carrier ends.
    pub peer_left: bool,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub bytes_by_reference: u64,
}

impl State {
    #[inline]
    pub(crate) fn send(&mut self, Offer { channel, tag, payload, len, window }: Offer<'_>) -> Result<Sent, Broken> {
        let (Some(carrier), None, false) = (&mut self.carrier, &self.broken, self.closing) else {
            return Ok(Sent::NoCarrier);
        };
        let flow = self.flows.entry(channel).or_default();
        if !flow.has_credit(len, window) {
            return Ok(Sent::NotYet);
        }
        if !carrier.send(Header { channel, tag, credit: flow.credit(), len }, payload)? {
            return Ok(Sent::NoRoom);
        }
        flow.note_sent(len);
        self.bytes_sent += u64::from(len);
        Ok(if carrier.flush() { Sent::Whole } else { Sent::Unflushed })
    }

    #[inline]
    pub(crate) fn recv(
        &mut self,
        channel: u64,
        sink: &mut impl Sink,
        parked_some: &mut bool,
    ) -> Result<Received, Broken> {
        loop {
            let flow = self.flows.entry(channel).or_default();
            let len = if let Some((tag, len)) = flow.first_parked() {
                if !sink.accepts(tag, len as usize) {
                    return Ok(Received::Other { tag, len: len as usize });
                }
                let before = flow.parked_memory();
                flow.unpark(self.frees_buffers, |bytes| sink.take(tag, Payload::ReadOnly(bytes)));
                self.parked -= before - flow.parked_memory();
                len
            } else {
                let (Some(carrier), None, false) = (&mut self.carrier, &self.broken, flow.is_cut_off) else {
                    return Ok(Received::NotYet);
                };
                let Some(header) = carrier.peek()? else { return Ok(Received::NotYet) };
                if header.channel != channel {
                    match self.advance_to(Some(channel), usize::MAX, parked_some)? {
                        Some(_) => continue,
                        None => return Ok(Received::NotYet),
                    }
                }
                if !sink.accepts(header.tag, header.len as usize) {
                    return Ok(Received::Other { tag: header.tag, len: header.len as usize });
                }
                let delivery = match sink.buffer() {
                    Some(buffer) => carrier.copy_to(header, buffer)?,
                    None => carrier.lend(header, |bytes| sink.take(header.tag, bytes))?,
                };
                if matches!(delivery, Delivery::NotYet | Delivery::Revoked) {
                    // The sender has declared the failure for which it revoked, and that ends this wait.
                    flow.is_cut_off = delivery == Delivery::Revoked;
                    return Ok(Received::NotYet);
                }
                if delivery == Delivery::ByReference {
                    self.bytes_by_reference += u64::from(header.len);
                }
                flow.grant(header.credit);
                flow.note_received(header.len);
                header.len
            };
            self.owes_credit |= flow.owes_credit();
            self.bytes_received += u64::from(len);
            return Ok(Received::Taken);
        }
    }

    /// Parks up to `most` frames, until the carrier is empty or the next one is on channel `stop`, whose header it then
    /// gives. Those of closed channels are dropped.
    pub(crate) fn advance_to(
        &mut self,
        stop: Option<u64>,
        most: usize,
        parked_some: &mut bool,
    ) -> Result<Option<Header>, Broken> {
        let (Some(carrier), None) = (&mut self.carrier, &self.broken) else { return Ok(None) };
        for _ in 0..most {
            let Some(header) = carrier.peek()? else { break };
            let id = if header.channel == CREDIT_ONLY { header.tag } else { header.channel };
            let is_known = self.flows.get_mut(&id).map(|flow| flow.grant(header.credit)).is_some();
            let delivery = if Some(header.channel) == stop {
                return Ok(Some(header));
            } else if header == END {
                return Err(Broken::Ended);
            } else if header.channel == CREDIT_ONLY || !is_known && self.closed_channels.contains(id) {
                carrier.lend(header, |_| ())?
            } else {
                let flow = self.flows.entry(id).or_default();
                let before = flow.parked_memory();
                let delivery = park(carrier, header, flow);
                self.parked += flow.parked_memory() - before;
                self.sleepers.remove(&id).inspect(std::thread::Thread::unpark);
                delivery?
            };
            if delivery == Delivery::NotYet {
                break;
            }
            *parked_some = true;
        }
        Ok(None)
    }

    /// Whether the background work must not park more. A peer that has left has little more to come, and waits for it.
    pub(crate) fn is_full(&self) -> bool {
        self.parked >= MAX_PARKED && !self.peer_left
    }

    /// Writes what `send` left over and, if this side is leaving, the last frame. Gives whether nothing is left.
    pub(crate) fn flush(&mut self) -> Result<bool, Broken> {
        let Some(carrier) = &mut self.carrier else { return Ok(true) };
        let ends = self.closing && carrier.has_transit();
        if ends && !self.has_sent_end {
            self.has_sent_end = carrier.send(END, Outgoing::Parts(&[]))?;
        }
        let is_flushed = carrier.flush() && ends == self.has_sent_end;
        if is_flushed && ends {
            carrier.close();
        }
        Ok(is_flushed)
    }

    pub(crate) fn send_credit(&mut self) -> Result<(), Broken> {
        // Bytes sent to a peer that has left could reset its socket, and cut off what it sent last.
        let (Some(carrier), None, true) =
            (&mut self.carrier, &self.broken, self.owes_credit && !self.peer_left && !self.closing)
        else {
            self.owes_credit = false;
            return Ok(());
        };
        for (&channel, flow) in self.flows.iter_mut().filter(|(_, flow)| flow.owes_credit()) {
            let header = Header { channel: CREDIT_ONLY, tag: channel, credit: flow.credit(), len: 0 };
            if !carrier.send(header, Outgoing::Parts(&[]))? {
                return Ok(());
            }
            flow.note_reported();
        }
        self.owes_credit = !carrier.flush();
        Ok(())
    }

    /// Whether the peer has left, and all that it sent has come.
    pub(crate) fn has_ended(&self) -> bool {
        match &self.broken {
            Some(broken) => *broken == Broken::Ended,
            None => self.peer_left && self.carrier.as_ref().is_some_and(|carrier| !carrier.has_transit()),
        }
    }
}

fn park(carrier: &mut Carrier, header: Header, flow: &mut Flow) -> Result<Delivery, Broken> {
    if flow.is_cut_off {
        return carrier.lend(header, |_| ());
    }
    flow.check_room(header)?;
    let mut is_parked = false;
    let delivery = carrier.lend(header, |bytes| {
        flow.park(header.tag, &bytes);
        is_parked = true;
    });
    if is_parked && !matches!(delivery, Ok(Delivery::Whole | Delivery::ByReference)) {
        flow.unpark_last();
    }
    flow.is_cut_off = delivery == Ok(Delivery::Revoked);
    delivery
}
