//! Messages of any length between two ranks. A message is a run of pieces, each tagged with its whole length and kind.
#![allow(unsafe_code)]

use std::time::{Duration, SystemTime};

use dist_core::error::{Result, TransportError};
use parking_lot::Mutex;

use super::Channel;
use super::wait::{Blocked, Deadline, Wait};
use crate::backoff::Effort;
use crate::carrier::{Lender, Loan, Outgoing, Payload};
use crate::copy::copy;
use crate::failure::{Cause, Failure, Scope};
use crate::link::matching::{Received, Sent, Sink, Turn};
use crate::timeline::Event;
use crate::tuner::Tuner;

/// A tag's low bits are the length, and its high byte is the kind.
const KIND_SHIFT: u32 = 56;
/// Once a batch has met a message that does not fit, how long its other transfers may stall before they are given up.
/// The peer has likely met the same, and will not take what it is being sent.
const WIND_DOWN: Duration = Duration::from_secs(1);
/// The most bytes in a small message.
const SMALL: usize = 4096;
/// A message up to this size is always copied, so that its send waits for no receiver, not even one that is reading it.
const EAGER: usize = 1 << 20;

/// A channel for sends and receives, which any number of threads may use at once.
pub struct Messages(Channel, Mutex<Tuner>);

/// One send or receive of a batch.
pub struct Transfer<'a> {
    rank: usize,
    buffer: Buffer<'a>,
    kind: u8,
    /// `rank` as numbered in the job.
    peer: usize,
    /// The next transfer of the batch with the same peer and direction, which starts when this one ends.
    successor: Option<usize>,
    /// While this one is under way, the next that is too.
    next_active: Option<usize>,
    has_asked_to_drain: bool,
    /// The message travels by reference where it can.
    lends: bool,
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
        Self {
            rank,
            buffer,
            kind: 0,
            peer: 0,
            successor: None,
            next_active: None,
            has_asked_to_drain: false,
            lends: false,
            moved: 0,
            state: State::New,
        }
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

    fn lender(&self, channel: &Channel) -> Lender {
        (channel.id, std::ptr::from_ref(self).addr())
    }

    /// Moves one piece if it can, and gives whether anything changed.
    fn advance(&mut self, channel: &Channel, effort: Effort) -> bool {
        let (before, len) = ((self.state, self.moved), self.len());
        let range = self.moved..len.min(self.moved + channel.endpoint.max_piece);
        let lender @ (_, transfer) = self.lender(channel);
        let turn = Turn { channel: channel.id, transfer, last: range.end == len };
        let tag = len as u64 | u64::from(self.kind) << KIND_SHIFT;
        let next = if turn.last { State::Done } else { State::Moving };
        // Only the sender can help a receiver that has refused a loan.
        let try_settle = || channel.endpoint.link(self.peer, channel.lane).try_settle(lender, effort);
        let is_settled = !self.lends || self.state == State::Moving && effort == Effort::Poll || try_settle();
        let send = |piece: &[u8]| match self.lends {
            true => {
                // SAFETY: the transfer borrows the message, and `exchange` ends its loans before it returns.
                let loan = unsafe { Loan::new(piece, lender, None) };
                channel.try_send(self.peer, turn, tag, Outgoing::Loan(&loan), effort)
            }
            false => channel.try_send(self.peer, turn, tag, Outgoing::Parts(&[piece]), effort),
        };
        match &mut self.buffer {
            Buffer::Send(_) if self.state == State::Flushing => {
                let is_done = channel.try_flush(self.peer, effort) && is_settled;
                self.state = if is_done { State::Done } else { State::Flushing };
            }
            Buffer::Send(data) => match send(&data[range.clone()]) {
                Sent::Unflushed if turn.last => (self.state, self.moved) = (State::Flushing, len),
                Sent::Whole if turn.last && self.lends => (self.state, self.moved) = (State::Flushing, len),
                Sent::Whole | Sent::Unflushed => (self.state, self.moved) = (next, range.end),
                // The end of the piece before may be what the receiver needs before it can give credit.
                Sent::NotYet if self.state == State::Moving => drop(channel.try_flush(self.peer, effort)),
                // Few small messages fill a carrier, so a run of them would otherwise stop for a sleep again and again.
                Sent::NoRoom if effort == Effort::Drain && len <= SMALL && !self.has_asked_to_drain => {
                    self.has_asked_to_drain = true;
                    channel.ask_to_drain(self.peer);
                }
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

    fn is_half_done(&self) -> bool {
        self.state == State::Moving || self.state == State::Flushing && self.lends
    }

    fn check_fit(&self) -> Result<()> {
        let State::Refused(tag) = self.state else { return Ok(()) };
        let (rank, kind, actual) = (self.rank, (tag >> KIND_SHIFT) as u8, (tag & ((1 << KIND_SHIFT) - 1)) as usize);
        Err(if kind == self.kind {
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

    fn take(&mut self, _: u64, bytes: Payload<'_>) {
        copy(&bytes, self.1);
    }

    fn buffer(&mut self) -> Option<&mut [u8]> {
        Some(self.1)
    }
}

/// How far a batch has come. Each step looks only at the transfers that are under way.
#[derive(Default)]
struct Progress {
    first_active: Option<usize>,
    has_begun: bool,
    /// The first transfer that was refused. Those behind it are left out.
    refused: Option<usize>,
}

impl Progress {
    fn active<'t, 'a>(
        &self,
        transfers: &'t [Transfer<'a>],
    ) -> impl Iterator<Item = &'t Transfer<'a>> + Clone + use<'t, 'a> {
        let at = |index: Option<usize>| Some(&transfers[index?]);
        std::iter::successors(at(self.first_active), move |transfer| at(transfer.next_active))
    }

    /// Gives whether any transfer changed.
    fn advance(&mut self, transfers: &mut [Transfer<'_>], channel: &Channel, effort: Effort) -> bool {
        let (mut changed, mut previous, mut current) = (false, None::<usize>, self.first_active);
        while let Some(index) = current {
            changed |= transfers[index].advance(channel, effort);
            let Transfer { state, successor, next_active, .. } = transfers[index];
            current = next_active;
            match (state, successor) {
                (State::New | State::Moving | State::Flushing, _) => {
                    previous = Some(index);
                    continue;
                }
                (State::Done, Some(successor)) => {
                    (transfers[successor].next_active, current) = (current, Some(successor))
                }
                (State::Done, None) => {}
                (State::Refused(_), _) => self.refused = Some(self.refused.map_or(index, |first| first.min(index))),
            }
            *previous.map_or(&mut self.first_active, |previous| &mut transfers[previous].next_active) = current;
        }
        self.has_begun |= changed;
        changed
    }
}

impl Messages {
    #[inline]
    pub(crate) fn channel(&self) -> &Channel {
        &self.0
    }

    pub(crate) fn new(channel: Channel) -> Self {
        Self(channel, Mutex::default())
    }

    /// Moves all transfers forward together; those with the same peer and direction keep their order.
    ///
    /// A `timeout` that passes before any transfer has begun harms nothing. For a lone receive it bounds only the
    /// wait for the message's start. Any other timeout fails the group.
    #[track_caller]
    pub fn exchange(&self, transfers: &mut [Transfer<'_>], timeout: Option<Duration>) -> Result<()> {
        let channel = &self.0;
        channel.endpoint.check_process()?;
        let mut progress = self.prepare(transfers)?;
        let began = channel.endpoint.timeline.is_some().then(SystemTime::now);
        let mut deadline = Deadline::new(channel, timeout);
        let result = match transfers.iter().any(|transfer| transfer.is_send() && transfer.len() > EAGER) {
            true => self.drive_large(transfers, &mut progress, &mut deadline),
            false => self.drive(transfers, &mut progress, &mut deadline),
        };
        if let Some(began) = began {
            let sends = transfers.iter().filter(|transfer| transfer.is_send()).count();
            let name = if sends == 0 {
                "recv"
            } else if sends == transfers.len() {
                "send"
            } else {
                "sendrecv"
            };
            let (number, longest_wait) = (channel.call_log.calls(), deadline.longest_wait);
            channel.endpoint.add_event(&Event { name, number, channel: channel.id, began, longest_wait });
        }
        match &result {
            Ok(()) => channel.endpoint.note_success(),
            Err(error) if transfers.iter().any(Transfer::is_half_done) => self.break_off(error),
            Err(_) => {}
        }
        result
    }

    fn prepare(&self, transfers: &mut [Transfer<'_>]) -> Result<Progress> {
        let (channel, mut progress, mut last_active) = (&self.0, Progress::default(), None::<usize>);
        for index in 0..transfers.len() {
            let (earlier, [transfer, ..]) = transfers.split_at_mut(index) else { break };
            (transfer.peer, transfer.state, transfer.moved) = (channel.members.peer(transfer.rank)?, State::New, 0);
            (transfer.successor, transfer.next_active, transfer.has_asked_to_drain) = (None, None, false);
            transfer.lends = false;
            match earlier.iter_mut().rfind(|other| other.rank == transfer.rank && other.is_send() == transfer.is_send())
            {
                Some(predecessor) => predecessor.successor = Some(index),
                None => match last_active.replace(index) {
                    Some(last) => earlier[last].next_active = Some(index),
                    None => progress.first_active = Some(index),
                },
            }
        }
        channel.call_log.count_call();
        channel.check(0)?;
        match progress.active(transfers).find(|transfer| transfer.is_send() && channel.is_gone(transfer.peer, true)) {
            Some(transfer) => Err(channel.endpoint.fail(channel.why_gone(transfer.peer))),
            None => Ok(progress),
        }
    }

    /// Drives a batch whose large sends may be faster by reference.
    #[track_caller]
    fn drive_large(
        &self,
        transfers: &mut [Transfer<'_>],
        progress: &mut Progress,
        deadline: &mut Deadline,
    ) -> Result<()> {
        /// Ends the loans, also in a panic.
        struct Revoke<'t, 'a>(&'t Channel, &'t mut [Transfer<'a>]);
        impl Drop for Revoke<'_, '_> {
            fn drop(&mut self) {
                for transfer in self.1.iter().filter(|transfer| transfer.lends && transfer.state != State::Done) {
                    self.0.endpoint.link(transfer.peer, self.0.lane).revoke(transfer.lender(self.0));
                }
            }
        }
        let Self(channel, tuner) = self;
        let (endpoint, topology) = (&channel.endpoint, channel.endpoint.topology());
        let is_near =
            |peer: usize| endpoint.arena.is_enabled() && topology.shared[peer] == topology.shared[endpoint.rank()];
        let lendable = |transfer: &Transfer<'_>| match transfer.buffer {
            Buffer::Send(data) if data.len() > EAGER && is_near(transfer.peer) => Some(data.as_ptr().addr()),
            _ => None,
        };
        let Some(first) = transfers.iter().find_map(lendable) else { return self.drive(transfers, progress, deadline) };
        let (is_shared, bytes) = (endpoint.arena.contains(first), transfers.iter().map(Transfer::len).sum());
        // Only one thread's exchange is timed at a time.
        let mut tuner = tuner.try_lock();
        let option = tuner.as_mut().map_or(0, |tuner| tuner.choose(is_shared.into(), bytes, 2));
        let lends = endpoint.config.single_copy.unwrap_or(is_shared == (option == 0));
        transfers.iter_mut().for_each(|transfer| transfer.lends = lends && lendable(transfer).is_some());
        let guard = Revoke(channel, transfers);
        let result = self.drive(guard.1, progress, deadline);
        tuner.iter_mut().for_each(|tuner| tuner.end());
        result
    }

    #[track_caller]
    fn drive(&self, transfers: &mut [Transfer<'_>], progress: &mut Progress, deadline: &mut Deadline) -> Result<()> {
        let channel = &self.0;
        while progress.first_active.is_some() {
            let Progress { refused, has_begun, .. } = *progress;
            if refused.is_some() {
                *deadline = Deadline::new(channel, Some(WIND_DOWN));
            } else if has_begun && deadline.explicit && matches!(transfers, [only] if !only.is_send()) {
                *deadline = Deadline::new(channel, None);
            }
            let is_harmless = deadline.explicit && !has_begun;
            let mut wait = Wait::new(channel, 0, deadline);
            while !progress.advance(transfers, channel, wait.effort()) {
                let active = progress.active(transfers);
                // Receives first: a send waits only because its receiver waits for something.
                let blocked = active.clone().filter(|t| !t.is_send()).chain(active.filter(|t| t.is_send()));
                match (wait.pause(blocked.map(|t| Blocked { peer: t.peer, sending: t.is_send() })), refused) {
                    (Ok(true), _) => {}
                    (_, Some(refused)) => return transfers[refused].check_fit(),
                    (Ok(false), None) => return Err(if is_harmless { wait.timed_out() } else { wait.give_up() }),
                    (Err(error), None) => return Err(error),
                }
            }
        }
        progress.refused.map_or(Ok(()), |refused| transfers[refused].check_fit())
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
