//! Messages of any length between two ranks. A message is a run of pieces, each tagged with its whole length and kind.

use std::time::{Duration, SystemTime};

use super::backoff::Effort;
use super::channel::Channel;
use super::failure::{Cause, Failure, Scope};
use super::matching::{Received, Sent, Sink, Turn};
use super::timeline::Event;
use super::wait::{Blocked, Deadline, Wait};
use crate::copy::copy;
use crate::error::{Result, TransportError};

/// A tag's low bits are the length, and its high byte is the kind.
const KIND_SHIFT: u32 = 56;
/// Once a batch has met a message that does not fit, how long its other transfers may stall before they are given up.
/// The peer has likely met the same, and will not take what it is being sent.
const WIND_DOWN: Duration = Duration::from_secs(1);

/// A channel for sends and receives, which any number of threads may use at once.
pub struct Messages(Channel);

/// One send or receive of a batch.
pub struct Transfer<'a> {
    rank: usize,
    buffer: Buffer<'a>,
    kind: u8,
    /// `rank` as numbered in the job.
    peer: usize,
    /// The earlier transfer of the batch with the same peer and direction, which must end first.
    after: Option<usize>,
    moved: usize,
    state: State,
}

enum Buffer<'a> {
    Send(&'a [u8]),
    Recv(&'a mut [u8]),
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    New,
    Moving,
    Flushing,
    Done,
    /// The next message has this tag, and stays queued.
    Refused(u64),
    /// Behind a refused one.
    Skipped,
}

impl<'a> Transfer<'a> {
    /// Sends `data` as one message.
    pub fn send(to: usize, data: &'a [u8]) -> Self {
        Self::new(to, Buffer::Send(data))
    }

    /// Receives a message of the length of `dst`.
    pub fn recv(from: usize, dst: &'a mut [u8]) -> Self {
        Self::new(from, Buffer::Recv(dst))
    }

    /// Sets the kind of the message's elements, which both ends must agree on.
    #[must_use]
    pub fn kind(self, kind: u8) -> Self {
        Self { kind, ..self }
    }

    fn new(rank: usize, buffer: Buffer<'a>) -> Self {
        Self { rank, buffer, kind: 0, peer: 0, after: None, moved: 0, state: State::New }
    }

    fn len(&self) -> usize {
        match &self.buffer {
            Buffer::Send(data) => data.len(),
            Buffer::Recv(dst) => dst.len(),
        }
    }

    fn is_send(&self) -> bool {
        matches!(self.buffer, Buffer::Send(_))
    }

    fn is_pending(&self) -> bool {
        matches!(self.state, State::New | State::Moving | State::Flushing)
    }

    /// Moves one piece if it can, and gives whether anything changed.
    fn advance(&mut self, channel: &Channel, effort: Effort) -> bool {
        let (before, len) = ((self.state, self.moved), self.len());
        let range = self.moved..len.min(self.moved + channel.endpoint.max_piece);
        let turn = Turn { channel: channel.id, transfer: std::ptr::from_ref(self).addr(), last: range.end == len };
        let tag = len as u64 | u64::from(self.kind) << KIND_SHIFT;
        let next = if turn.last { State::Done } else { State::Moving };
        match &mut self.buffer {
            Buffer::Send(_) if self.state == State::Flushing => {
                self.state = if channel.try_flush(self.peer, effort) { State::Done } else { State::Flushing };
            }
            Buffer::Send(data) => match channel.try_send(self.peer, turn, tag, &[&data[range.clone()]], effort) {
                Sent::Unflushed if turn.last => (self.state, self.moved) = (State::Flushing, len),
                Sent::Whole | Sent::Unflushed => (self.state, self.moved) = (next, range.end),
                // The end of the piece before may be what the receiver needs before it can give credit.
                Sent::NotYet if self.state == State::Moving => drop(channel.try_flush(self.peer, effort)),
                Sent::NotYet | Sent::NoRoom | Sent::NoCarrier => {}
            },
            Buffer::Recv(dst) => {
                match channel.try_recv(self.peer, turn, &mut Part(tag, &mut dst[range.clone()]), effort) {
                    Received::Taken => (self.state, self.moved) = (next, range.end),
                    Received::Other { tag: other, .. } if self.state == State::New && other != tag => {
                        self.state = State::Refused(other);
                    }
                    Received::Other { .. } => {
                        channel.endpoint.declare(Failure::lost(self.peer, "it sent a broken message"))
                    }
                    Received::NotYet => {}
                }
            }
        }
        before != (self.state, self.moved)
    }

    fn refusal(&self) -> Option<TransportError> {
        let State::Refused(tag) = self.state else { return None };
        let (rank, kind, actual) = (self.rank, (tag >> KIND_SHIFT) as u8, (tag & ((1 << KIND_SHIFT) - 1)) as usize);
        Some(if kind == self.kind {
            TransportError::SizeMismatch { rank, expected: self.len(), actual }
        } else {
            TransportError::TypeMismatch { rank, expected: self.kind, actual: kind }
        })
    }
}

/// The expected tag, and where the next piece goes.
struct Part<'a>(u64, &'a mut [u8]);

impl Sink for Part<'_> {
    fn accepts(&self, tag: u64, len: usize) -> bool {
        tag == self.0 && len == self.1.len()
    }

    fn take(&mut self, _: u64, bytes: &[u8]) {
        copy(bytes, self.1);
    }

    fn buffer(&mut self) -> Option<&mut [u8]> {
        Some(self.1)
    }
}

impl Messages {
    #[inline]
    pub(super) fn channel(&self) -> &Channel {
        &self.0
    }

    pub(super) fn new(channel: Channel) -> Self {
        Self(channel)
    }

    /// Moves all transfers forward together; those with the same peer and direction keep their order.
    ///
    /// A `timeout` that passes before any transfer has begun harms nothing. For a lone receive it bounds only the
    /// wait for the message's start. Any other timeout fails the group.
    pub fn exchange(&self, transfers: &mut [Transfer<'_>], timeout: Option<Duration>) -> Result<()> {
        let channel = &self.0;
        channel.endpoint.check_process()?;
        self.prepare(transfers)?;
        let began = channel.endpoint.timeline.is_some().then(SystemTime::now);
        let mut deadline = Deadline::new(channel, timeout);
        let result = self.drive(transfers, &mut deadline);
        if let Some(began) = began {
            let sends = transfers.iter().filter(|transfer| transfer.is_send()).count();
            let name = if sends == 0 {
                "recv"
            } else if sends == transfers.len() {
                "send"
            } else {
                "sendrecv"
            };
            let (number, longest_wait) = (channel.record.calls(), deadline.longest_wait);
            channel.endpoint.add_event(&Event { name, number, channel: channel.id, began, longest_wait });
        }
        match &result {
            Ok(()) => channel.endpoint.note_success(),
            Err(error) if transfers.iter().any(|transfer| transfer.state == State::Moving) => self.break_off(error),
            Err(_) => {}
        }
        result
    }

    fn prepare(&self, transfers: &mut [Transfer<'_>]) -> Result<()> {
        let channel = &self.0;
        for index in 0..transfers.len() {
            let (rank, is_send) = (transfers[index].rank, transfers[index].is_send());
            let after = transfers[..index].iter().rposition(|other| other.rank == rank && other.is_send() == is_send);
            let transfer = &mut transfers[index];
            (transfer.peer, transfer.after) = (channel.members.peer(rank)?, after);
            (transfer.state, transfer.moved) = (State::New, 0);
        }
        channel.record.count_call();
        channel.check(0)?;
        match transfers.iter().find(|transfer| transfer.is_send() && channel.is_gone(transfer.peer, true)) {
            Some(transfer) => Err(channel.endpoint.fail(channel.why_gone(transfer.peer))),
            None => Ok(()),
        }
    }

    fn drive(&self, transfers: &mut [Transfer<'_>], deadline: &mut Deadline) -> Result<()> {
        let channel = &self.0;
        while transfers.iter().any(Transfer::is_pending) {
            let refusal = transfers.iter().find_map(Transfer::refusal);
            let has_begun = transfers.iter().any(|transfer| transfer.state != State::New);
            if refusal.is_some() {
                *deadline = Deadline::new(channel, Some(WIND_DOWN));
            } else if has_begun && deadline.explicit && matches!(transfers, [only] if !only.is_send()) {
                *deadline = Deadline::new(channel, None);
            }
            let is_harmless = deadline.explicit && !has_begun;
            let mut wait = Wait::new(channel, 0, deadline);
            while !self.advance_all(transfers, wait.effort()) {
                let pending = || transfers.iter().filter(|transfer| transfer.is_pending());
                // Receives first: a send waits only because its receiver waits for something.
                let blocked = pending().filter(|t| !t.is_send()).chain(pending().filter(|t| t.is_send()));
                match (wait.pause(blocked.map(|t| Blocked { peer: t.peer, sending: t.is_send() })), &refusal) {
                    (Ok(true), _) => {}
                    (_, Some(refusal)) => return Err(refusal.clone()),
                    (Ok(false), None) => return Err(if is_harmless { wait.timed_out() } else { wait.give_up() }),
                    (Err(error), None) => return Err(error),
                }
            }
        }
        transfers.iter().find_map(Transfer::refusal).map_or(Ok(()), Err)
    }

    /// Gives whether any transfer changed.
    fn advance_all(&self, transfers: &mut [Transfer<'_>], effort: Effort) -> bool {
        let mut changed = false;
        for index in 0..transfers.len() {
            let earlier = transfers[index].after.map_or(State::Done, |earlier| transfers[earlier].state);
            let transfer = &mut transfers[index];
            match earlier {
                _ if !transfer.is_pending() => {}
                State::Done => changed |= transfer.advance(&self.0, effort),
                State::Refused(_) | State::Skipped => (transfer.state, changed) = (State::Skipped, true),
                State::New | State::Moving | State::Flushing => {}
            }
        }
        changed
    }

    /// Half a message can be neither finished nor taken back, so the group is of no more use.
    #[cold]
    fn break_off(&self, error: &TransportError) {
        let channel = &self.0;
        let cause = match *error {
            TransportError::ChannelClosed { rank } => Cause::Left { rank },
            _ => Cause::Aborted { rank: channel.endpoint.rank(), reason: format!("it broke off a message: {error}") },
        };
        channel.declare(0, Scope::Group { group: channel.members.id }, cause);
    }
}
