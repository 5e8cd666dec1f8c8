//! A channel of collective calls, which all members make in the same order.
//!
//! Each call's signature is hashed into a running stamp, and every piece carries the stamp. So no rank ever takes a
//! piece from one whose calls, this or any earlier, differ from its own. If ranks disagree so much that no piece
//! arrives, a stalled call finds out by probing its peer.

mod loans;
mod stall;

use std::iter::once;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use dist_core::error::{Result, TransportError};

use self::stall::Stall;
use super::Channel;
use super::wait::{Blocked, Deadline, Wait};
use crate::backoff::Effort;
use crate::call_log::{MAX_UNCONFIRMED, Signature};
use crate::carrier::{Outgoing, Payload};
use crate::control::message::ControlMessage;
use crate::copy::copy;
use crate::creation::{CreationOrder, Origin};
use crate::failure::{Cause, Scope};
use crate::link::matching::{Received, Sent, Sink};
use crate::mix;
use crate::timeline::Event;
use crate::turns::{Place, Ticket};

/// A send never waits for the receiver's program while, counting it, at most this many pieces to that rank are
/// unreceived on the channel.
pub const IN_FLIGHT: usize = 4;

/// How long a rank that got a wrong piece waits to hear what the sender's calls were.
const TAIL_TIME: Duration = Duration::from_secs(5);

/// A channel of collective calls.
pub struct Sequence {
    channel: Channel,
    /// The rest is about the current or last call. Kept here, it makes a `Call` small enough to stay in registers.
    number: u64,
    stamp: u64,
    deadline: Deadline,
    /// Set if the job writes a timeline.
    began: Option<SystemTime>,
    /// The peers, numbered as in the job, with which loans may be open.
    borrowers: Vec<usize>,
    place: Place,
}

impl Sequence {
    pub(crate) fn new(channel: Channel) -> Self {
        Self {
            deadline: Deadline::new(&channel, None),
            channel,
            number: 0,
            stamp: 0,
            began: None,
            borrowers: Vec::new(),
            place: Place::Outside,
        }
    }

    /// The same on all members, and different for each sequence.
    pub fn id(&self) -> u64 {
        self.channel.id
    }

    /// Numbers the things that are made from this sequence.
    pub fn children(&self) -> Children {
        let order = CreationOrder::new(Arc::clone(&self.channel.endpoint), self.id());
        Children { order, channel: self.id(), has_peers: self.channel.members.job_ranks().len() > 1 }
    }

    /// Starts the next call. Without a timeout, the job's applies.
    #[inline(always)]
    #[track_caller]
    pub fn begin(&mut self, signature: Signature, timeout: Option<Duration>) -> Result<Call<'_>> {
        self.channel.endpoint.check_process()?;
        self.count(signature);
        self.channel.check(self.number)?;
        self.deadline = Deadline::new(&self.channel, timeout);
        if self.channel.endpoint.timeline.is_some() || tracing::level_enabled!(tracing::Level::TRACE) {
            self.note_beginning();
        }
        if self.channel.endpoint.turns.are_in_use() && timeout.is_none() {
            self.channel.endpoint.turns.wait(Ticket::new(self.channel.id, self.number), &mut self.place);
        }
        Ok(Call { sequence: self, done: false })
    }

    /// Counts a call that was refused for its arguments, so that a rank which did not refuse it gets a mismatch.
    pub fn refuse(&mut self) {
        self.count(Signature::REFUSED);
    }

    #[inline]
    fn count(&mut self, signature: Signature) {
        self.number += 1;
        self.stamp = signature.0.into_iter().fold(self.stamp, mix);
        self.channel.call_log.push(self.number, signature, self.stamp);
    }

    #[cold]
    fn note_beginning(&mut self) {
        let Channel { endpoint, call_log, .. } = &self.channel;
        tracing::trace!(target: "dist", rank = endpoint.rank(), "{}", call_log.describe_call(self.number));
        self.began = endpoint.timeline.is_some().then(SystemTime::now);
    }
}

/// See [`Sequence::children`].
pub struct Children {
    order: CreationOrder,
    channel: u64,
    has_peers: bool,
}

impl Children {
    /// Names the next thing. Each `kind` is counted apart. If `is_checked`, threads whose order is uncertain fail the
    /// job.
    pub fn next(&self, kind: u64, is_checked: bool) -> Origin {
        Origin { family: mix(self.channel, kind), number: self.order.next(kind, is_checked && self.has_peers) }
    }
}

/// One collective call. Its methods block and move one piece each; ranks are numbered within the group.
///
/// Dropping it unfinished fails this and all later calls of the sequence, on every rank.
pub struct Call<'a> {
    sequence: &'a mut Sequence,
    done: bool,
}

/// Takes a piece with the expected stamp and length into a buffer or a closure.
struct Piece<'a, F> {
    stamp: u64,
    len: usize,
    /// An empty piece may come in its place.
    may_be_empty: bool,
    buffer: Option<&'a mut [u8]>,
    take: Option<F>,
}

impl<F: FnOnce(Payload<'_>)> Sink for Piece<'_, F> {
    #[inline]
    fn accepts(&self, tag: u64, len: usize) -> bool {
        tag == self.stamp && (len == self.len || len == 0 && self.may_be_empty)
    }

    #[inline]
    fn take(&mut self, _: u64, bytes: Payload<'_>) {
        match (&mut self.buffer, self.take.take()) {
            (Some(buffer), _) => copy(&bytes, buffer),
            (None, take) => take.map_or((), |take| take(bytes)),
        }
    }

    #[inline]
    fn buffer(&mut self) -> Option<&mut [u8]> {
        self.buffer.as_deref_mut()
    }
}

impl Call<'_> {
    /// Sends the concatenation of at most [`MAX_PARTS`](super::MAX_PARTS) slices as one piece.
    pub fn send(&mut self, to: usize, parts: &[&[u8]]) -> Result<()> {
        self.send_to_peer(self.sequence.channel.members.peer(to)?, Outgoing::Parts(parts))
    }

    /// Like `send`, for bytes that have also been written over the [`InBlock`](Payload::InBlock) payload of `frame`.
    pub fn send_back(&mut self, to: usize, frame: u32, parts: &[&[u8]]) -> Result<()> {
        self.send_to_peer(self.sequence.channel.members.peer(to)?, Outgoing::Answer(parts, frame))
    }

    #[inline(always)]
    fn send_to_peer(&mut self, peer: usize, payload: Outgoing<'_>) -> Result<()> {
        let stamp = self.sequence.stamp;
        let attempt = |channel: &Channel, effort| channel.try_send(peer, stamp, payload, channel.wide_window, effort);
        let mut sent = attempt(&self.sequence.channel, Effort::Poll);
        if sent == Sent::Whole {
            return Ok(());
        }
        self.wait(Blocked { peer, sending: true, is_one_of_many: false }, |channel, effort| {
            if sent != Sent::Unflushed {
                sent = attempt(channel, effort);
            }
            (sent == Sent::Whole || sent == Sent::Unflushed && channel.try_flush(peer, effort)).then_some(())
        })
    }

    /// Receives a piece of the length of `dst`.
    pub fn recv_into(&mut self, from: usize, dst: &mut [u8]) -> Result<()> {
        let (stamp, len) = (self.sequence.stamp, dst.len());
        self.recv(from, Piece::<fn(Payload<'_>)> { stamp, len, may_be_empty: false, buffer: Some(dst), take: None })
    }

    /// Lends a piece of `len` bytes, at any alignment, to `take`, which must not call the engine. If this fails, what
    /// `take` has seen is worthless.
    #[inline]
    pub fn recv_with(&mut self, from: usize, len: usize, take: impl FnOnce(Payload<'_>)) -> Result<()> {
        // One copy of the receiving code serves every closure.
        let mut take = Some(take);
        self.recv_with_dyn(from, len, false, &mut |bytes| take.take().map_or((), |take| take(bytes)))
    }

    fn recv_with_dyn(
        &mut self,
        from: usize,
        len: usize,
        may_be_empty: bool,
        take: &mut dyn FnMut(Payload<'_>),
    ) -> Result<()> {
        self.recv(from, Piece { stamp: self.sequence.stamp, len, may_be_empty, buffer: None, take: Some(take) })
    }

    #[inline]
    fn recv<F: FnOnce(Payload<'_>)>(&mut self, from: usize, mut piece: Piece<'_, F>) -> Result<()> {
        let peer = self.sequence.channel.members.peer(from)?;
        let mut attempt = |channel: &Channel, effort| {
            Some(channel.try_recv(peer, &mut piece, effort)).filter(|received| *received != Received::NotYet)
        };
        let received = match attempt(&self.sequence.channel, Effort::Poll) {
            Some(received) => received,
            None => self.wait(Blocked { peer, sending: false, is_one_of_many: false }, attempt)?,
        };
        match received {
            Received::Other { len, .. } => Err(self.wrong_piece(peer, piece.len, len)),
            _ => Ok(()),
        }
    }

    /// Goes on after a first attempt has failed.
    #[inline]
    fn wait<T>(&mut self, blocked: Blocked, mut attempt: impl FnMut(&Channel, Effort) -> Option<T>) -> Result<T> {
        let Sequence { channel, number, deadline, borrowers, place, .. } = &mut *self.sequence;
        let (mut wait, mut stall) = (Wait::new(channel, *number, deadline), None);
        loop {
            if wait.effort() > Effort::Poll {
                loans::stage_while_waiting(channel, borrowers, wait.effort());
                let stall = stall.get_or_insert_with(|| Stall::new(channel, *number, blocked));
                if stall.give_way(&wait, place) {
                    drop(wait);
                    wait = Wait::new(channel, *number, deadline);
                }
            }
            if let Some(done) = attempt(channel, wait.effort()) {
                stall.into_iter().for_each(|stall| stall.end(place));
                return Ok(done);
            }
            if !wait.pause(once(blocked))? {
                return Err(wait.give_up());
            }
        }
    }

    /// Returns once every member has come this far: in round k, each tells the rank 2^k after it.
    pub fn barrier(&mut self) -> Result<()> {
        let members = &self.sequence.channel.members;
        let (rank, size) = (members.rank, members.job_ranks().len());
        let wrap = |rank: usize| if rank >= size { rank - size } else { rank };
        let mut distance = 1;
        while distance < size {
            self.send(wrap(rank + distance), &[])?;
            self.recv_into(wrap(rank + size - distance), &mut [])?;
            distance *= 2;
        }
        Ok(())
    }

    /// Ends a call in which every rank has heard from every other, directly or not. That proves that all agree so far.
    #[inline]
    pub fn finish(mut self) {
        self.sequence.channel.call_log.confirm(self.sequence.number);
        self.end();
    }

    /// Ends any other call. A long run of them is broken by a barrier, so that no rank gets ahead of its record.
    #[inline]
    pub fn finish_unconfirmed(mut self) -> Result<()> {
        if self.sequence.number - self.sequence.channel.call_log.confirmed() >= MAX_UNCONFIRMED {
            self.barrier()?;
            self.sequence.channel.call_log.confirm(self.sequence.number);
        }
        self.end();
        Ok(())
    }

    #[inline]
    fn end(&mut self) {
        self.done = true;
        self.sequence.channel.endpoint.note_success();
    }

    #[cold]
    fn wrong_piece(&self, peer: usize, expected: usize, actual: usize) -> TransportError {
        let Sequence { ref channel, number, stamp, .. } = *self.sequence;
        let endpoint = &channel.endpoint;
        endpoint.send_control(peer, &ControlMessage::Probe { channel: channel.id, number, stamp, insist: true });
        endpoint.signal(channel.lane).wait_for(TAIL_TIME, || {
            channel.known_cause(number).is_some()
                || !endpoint.is_present(peer)
                || channel.call_log.peer_tail(peer).is_some()
        });
        endpoint.fail(channel.find_mismatch(number, peer).unwrap_or_else(|| {
            let call = format!("a call that sent a piece of {actual} bytes");
            let other_call = format!("{}, which expected {expected}", channel.call_log.describe_call(number));
            let cause = Cause::Mismatch { number, rank: peer, call, other_rank: endpoint.rank(), other_call };
            channel.declare(number, Scope::Calls { channel: channel.id, from: number }, cause)
        }))
    }

    #[cold]
    fn end_slowly(&self) {
        let Sequence { ref channel, number, .. } = *self.sequence;
        if !self.done && !channel.must_fail(number) {
            let what = if std::thread::panicking() { "panicked" } else { "gave up" };
            let reason = format!("it {what} in the middle of {}", channel.call_log.describe_call(number));
            let cause = Cause::Lost { rank: channel.endpoint.rank(), reason };
            channel.declare(number, Scope::Calls { channel: channel.id, from: number }, cause);
        }
        if let (Some(began), Some((signature, _))) = (self.sequence.began, channel.call_log.entry(number)) {
            let (name, longest_wait) = (&channel.call_log.describe(signature), self.sequence.deadline.longest_wait);
            channel.endpoint.add_event(&Event { name, number, channel: channel.id, began, longest_wait });
        }
    }
}

impl Drop for Call<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.sequence.place != Place::Outside {
            self.sequence.channel.endpoint.turns.leave(&mut self.sequence.place);
        }
        if !self.done || self.sequence.began.is_some() {
            self.end_slowly();
        }
    }
}
