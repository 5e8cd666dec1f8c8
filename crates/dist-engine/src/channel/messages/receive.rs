//! Receives. A message goes to the oldest receive that asks for its sender and its tag.
//!
//! Nothing is read from a rank unless a receive is waiting for it, so credit holds a fast sender back. A message that
//! lies before the one that a receive wants is copied to the heap.
#![allow(unsafe_code)]

use dist_core::error::{Result, TransportError};

use super::incoming::{Destination, Incoming, Target};
use super::state::{Peer, Stage, State};
use super::transfer::{Buffer, Envelope, Label, Wish};
use super::unmatched::{Message, cost};
use crate::backoff::Effort;
use crate::carrier::Payload;
use crate::channel::Channel;
use crate::copy::copy;
use crate::failure::Failure;
use crate::link::matching::{Received, Sink};

/// The most memory that a channel's unmatched messages may take.
const MOST_UNMATCHED: usize = 1 << 30;

/// The expected label, and where that piece goes. With `None`, it only finds out what the next piece is.
struct Piece<'a>(Option<u64>, &'a mut [u8]);

impl Sink for Piece<'_> {
    #[inline]
    fn accepts(&self, label: u64, len: usize) -> bool {
        Some(label) == self.0 && len == self.1.len()
    }

    #[inline]
    fn take(&mut self, _: u64, bytes: Payload<'_>) {
        copy(&bytes, self.1);
    }

    #[inline]
    fn buffer(&mut self) -> Option<&mut [u8]> {
        Some(self.1)
    }
}

impl State {
    /// Takes the expected message straight from the link if nothing is before it, which needs no slot.
    #[inline]
    pub(super) fn receive_now(&mut self, channel: &Channel, wish: &Wish, polls: u32) -> Option<Envelope> {
        let (Buffer::Recv(buffer), Some(rank), Some(tag)) = (wish.buffer, wish.rank, wish.tag) else { return None };
        let (kind, len, max_piece) = (wish.kind, buffer.len(), channel.endpoint.max_piece);
        let is_behind = |it: &Peer| it.incoming.is_some() || !it.unmatched.is_empty();
        if self.open > 0 || len > max_piece || self.known_peer(rank).is_some_and(is_behind) {
            return None;
        }
        let link = channel.endpoint.existing_link(channel.members.job_ranks()[rank], channel.lane)?;
        // SAFETY: the caller has the transfer, which borrows the buffer.
        let mut piece = Piece(Some(Label::next(tag, kind, len, max_piece).0), unsafe { &mut *buffer });
        for _ in 0..polls {
            match link.try_recv(channel.id, &mut piece, Effort::Poll) {
                Received::Taken => return Some(Envelope { rank, tag, kind, len }),
                Received::NotYet => std::hint::spin_loop(),
                Received::Other { .. } => break,
            }
        }
        None
    }

    pub(super) fn post_receive(&mut self, channel: &Channel, slot: usize) {
        if let Some(rank) = self.slots[slot].wish.rank {
            self.peer(rank).receives.push_back(slot);
            self.activate(rank);
            return self.look_at_unmatched(channel, slot, rank);
        }
        self.from_any.push_back(slot);
        // The ranks take turns, whether their messages are on the heap or still in their links.
        let (first, ranks) = (self.next_source, channel.members.job_ranks().len());
        for rank in (first..ranks).chain(0..first) {
            if self.known_peer(rank).is_some() && !channel.endpoint.is_lost(channel.members.job_ranks()[rank]) {
                self.look_at_unmatched(channel, slot, rank);
            }
            if !self.has_begun(slot) {
                self.receive_from(channel, rank, Effort::Poll);
            }
            if self.has_begun(slot) {
                return;
            }
        }
    }

    /// Gives a new receive the oldest message of `rank` that was passed over, if there is one for it.
    #[inline]
    fn look_at_unmatched(&mut self, channel: &Channel, slot: usize, rank: usize) {
        let tag = self.slots[slot].wish.tag;
        let peer = self.peer(rank);
        if let Some(envelope) = peer.unmatched.first(tag) {
            let Some(Destination(buffer)) = self.offer(channel, slot, envelope) else { return };
            let message = self.peer(rank).unmatched.take(envelope.tag).expect("it has just been found");
            // SAFETY: the receive is not done, so its buffer is valid.
            unsafe { &mut *buffer }.copy_from_slice(&message.bytes);
            self.unmatched_cost -= cost(envelope.len);
            return self.finish(slot, Ok(envelope));
        }
        let is_for_it = |it: &&Incoming| it.slot().is_none() && tag.is_none_or(|tag| tag == it.envelope.tag);
        let Some(envelope) = peer.incoming.as_ref().filter(is_for_it).map(|incoming| incoming.envelope) else { return };
        let Some(buffer) = self.offer(channel, slot, envelope) else { return };
        let Some(Incoming { moved, target, .. }) = &mut self.peer(rank).incoming else { return };
        if let Target::Heap(bytes) = std::mem::replace(target, Target::Slot(slot, buffer)) {
            // SAFETY: as above.
            unsafe { (&mut *buffer.0)[..*moved].copy_from_slice(&bytes[..*moved]) };
            self.unmatched_cost -= cost(envelope.len);
        }
    }

    /// Has a queued receive take a message, and gives its buffer. Or else ends it, and the message stays queued.
    fn offer(&mut self, channel: &Channel, slot: usize, envelope: Envelope) -> Option<Destination> {
        self.unqueue(slot);
        let (wish, Envelope { rank, kind, len, .. }) = (self.slots[slot].wish, envelope);
        let buffer = match wish.buffer {
            Buffer::Probe | Buffer::Send(_) => {
                self.finish(slot, Ok(envelope));
                return None;
            }
            _ if kind != wish.kind => Err(TransportError::TypeMismatch { rank, expected: wish.kind, actual: kind }),
            Buffer::Recv(buffer) if buffer.len() == len => Ok(buffer),
            Buffer::Recv(buffer) => Err(TransportError::SizeMismatch { rank, expected: buffer.len(), actual: len }),
            // SAFETY: the receive is not done, so its buffer is valid.
            Buffer::Resized(mut buffer) => match unsafe { buffer.as_mut() }.resize(len) {
                Some(buffer) if buffer.len() == len => Ok(std::ptr::from_mut(buffer)),
                _ => Err(no_memory(channel, len)),
            },
        };
        match buffer {
            Ok(buffer) => {
                if wish.rank.is_none() {
                    self.next_source = (rank + 1) % channel.members.job_ranks().len();
                    self.activate(rank);
                }
                (self.slots[slot].stage, self.slots[slot].wish.rank) = (Stage::Moving, Some(rank));
                Some(Destination(buffer))
            }
            Err(error) => {
                // The later receives of its batch would each take the message that was meant for the one before.
                let (batch, mut later) = (self.slots[slot].batch, self.peer(rank).receives.clone());
                later.retain(|&other| self.slots[other].batch == batch);
                later.into_iter().for_each(|other| self.fail(channel, other, error.clone()));
                self.finish(slot, Err(Box::new(error)));
                None
            }
        }
    }

    /// The oldest receive that asks for `rank` and, if one is given, for `tag`.
    #[inline]
    fn oldest_for(&self, rank: usize, tag: Option<u32>) -> Option<usize> {
        let asks = |slot: &&usize| tag.zip(self.slots[**slot].wish.tag).is_none_or(|(own, wanted)| own == wanted);
        let named = self.known_peer(rank).and_then(|peer| peer.receives.iter().find(asks));
        named.into_iter().chain(self.from_any.iter().find(asks)).copied().min_by_key(|&slot| self.slots[slot].serial)
    }

    /// Finds a message its place. `None` if no receive waits any more, so that it can stay where it is.
    fn place(&mut self, channel: &Channel, envelope: Envelope) -> Option<Target> {
        while let Some(slot) = self.oldest_for(envelope.rank, Some(envelope.tag)) {
            if let Some(buffer) = self.offer(channel, slot, envelope) {
                return Some(Target::Slot(slot, buffer));
            }
        }
        let waiting = self.oldest_for(envelope.rank, None).filter(|_| envelope.rank != channel.members.rank)?;
        self.room_for(channel, envelope).map_err(|error| self.fail(channel, waiting, error)).ok().map(|mut bytes| {
            bytes.resize(envelope.len, 0);
            Target::Heap(bytes)
        })
    }

    fn room_for(&mut self, channel: &Channel, Envelope { rank, tag, len, .. }: Envelope) -> Result<Vec<u8>> {
        if cost(len) > MOST_UNMATCHED - self.unmatched_cost {
            let what = format!(
                "cannot keep more than {} GiB of messages that no receive has asked for, such as one from rank {rank} \
                 with the tag {tag}",
                MOST_UNMATCHED >> 30
            );
            return Err(TransportError::MessageLimit { rank: channel.endpoint.rank(), what });
        }
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len).map_err(|_| no_memory(channel, len))?;
        self.unmatched_cost += cost(len);
        Ok(bytes)
    }

    /// Takes a message that this rank sends to itself.
    pub(super) fn deliver(&mut self, channel: &Channel, envelope: Envelope, data: &[u8]) -> Result<()> {
        if let Some(Target::Slot(slot, Destination(buffer))) = self.place(channel, envelope) {
            // SAFETY: the receive is not done, so its buffer is valid, and it is unique.
            unsafe { &mut *buffer }.copy_from_slice(data);
            self.finish(slot, Ok(envelope));
            return Ok(());
        }
        let mut bytes = self.room_for(channel, envelope)?;
        bytes.extend_from_slice(data);
        self.peer(envelope.rank).unmatched.push(Message { envelope, bytes });
        Ok(())
    }

    /// Reads what has come from a rank for as long as a receive waits for it, up to one piece of a long message.
    #[inline]
    pub(super) fn receive_from(&mut self, channel: &Channel, rank: usize, effort: Effort) {
        let (peer, max_piece) = (channel.members.job_ranks()[rank], channel.endpoint.max_piece);
        if rank == channel.members.rank || channel.endpoint.is_lost(peer) {
            return;
        }
        loop {
            let waiting = self.oldest_for(rank, None);
            if let Some(incoming) = self.known_peer(rank).and_then(|peer| peer.incoming.as_ref()) {
                if incoming.slot().or(waiting).is_none() || !self.read_piece(channel, rank, effort) {
                    return;
                }
                continue;
            }
            let Some(slot) = waiting else { return };
            // Mostly the next message is what the oldest receive expects, and is one piece.
            let wish = self.slots[slot].wish;
            let mut piece = match (wish.buffer, wish.tag) {
                (Buffer::Recv(buffer), Some(tag)) if buffer.len() <= max_piece => {
                    // SAFETY: the receive is not done, so its buffer is valid.
                    Piece(Some(Label::next(tag, wish.kind, buffer.len(), max_piece).0), unsafe { &mut *buffer })
                }
                _ => Piece(None, &mut []),
            };
            match channel.try_recv(peer, &mut piece, effort) {
                Received::NotYet => return,
                Received::Taken => {
                    self.unqueue(slot);
                    if wish.rank.is_none() {
                        self.next_source = (rank + 1) % channel.members.job_ranks().len();
                    }
                    self.finish(
                        slot,
                        Ok(Envelope { rank, tag: wish.tag.unwrap_or(0), kind: wish.kind, len: wish.len() }),
                    );
                }
                Received::Other { tag: label, len } => {
                    let Label { tag, kind, further } = Label::decode(label);
                    let envelope =
                        Envelope { rank, tag, kind, len: further.saturating_mul(max_piece).saturating_add(len) };
                    if let Some(target) = self.place(channel, envelope) {
                        self.peer(rank).incoming = Some(Incoming { envelope, moved: 0, target });
                        self.moves += 1;
                    }
                }
            }
        }
    }

    /// Reads the next piece of the incoming message, and tells whether that was its last.
    fn read_piece(&mut self, channel: &Channel, rank: usize, effort: Effort) -> bool {
        let peer = channel.members.job_ranks()[rank];
        let Some(Incoming { envelope, moved, target }) = &mut self.peer(rank).incoming else { return false };
        let (label, len) = Label::next(envelope.tag, envelope.kind, envelope.len - *moved, channel.endpoint.max_piece);
        let buffer = match target {
            // SAFETY: a receive that ends takes its incoming message with it, so its buffer is valid.
            Target::Slot(_, Destination(buffer)) => unsafe { &mut **buffer },
            Target::Heap(bytes) => bytes,
        };
        match channel.try_recv(peer, &mut Piece(Some(label), &mut buffer[*moved..][..len]), effort) {
            Received::Taken => *moved += len,
            Received::NotYet => return false,
            Received::Other { .. } => {
                channel.endpoint.declare(Failure::lost(peer, "it sent a broken message"));
                return false;
            }
        }
        self.moves += 1;
        match self.peer(rank).incoming.take_if(|incoming| incoming.moved == incoming.envelope.len) {
            None => return false,
            Some(Incoming { envelope, target: Target::Slot(slot, _), .. }) => self.finish(slot, Ok(envelope)),
            Some(Incoming { envelope, target: Target::Heap(bytes), .. }) => {
                self.peer(rank).unmatched.push(Message { envelope, bytes })
            }
        }
        true
    }
}

fn no_memory(channel: &Channel, len: usize) -> TransportError {
    let what = format!("has no memory for a message of {len} bytes");
    TransportError::MessageLimit { rank: channel.endpoint.rank(), what }
}
