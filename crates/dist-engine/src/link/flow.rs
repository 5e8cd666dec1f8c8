//! One channel's share of one link: its credit, and the pieces that arrived before they were asked for.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasherDefault, Hasher};

use crate::carrier::{Broken, Header};
use crate::copy::append;

/// The cost of the pieces that any channel may have sent to one rank and that rank not yet have received.
pub(crate) const WINDOW: u32 = 2 << 20;
/// The widest window, which covers a round trip of 130 ms at 1 Gbit/s.
pub(crate) const MAX_WINDOW: u32 = 16 << 20;
/// What the wide windows of one channel add up to, and so what a late receiver may have to park.
const ALL_WINDOWS: usize = 64 << 20;
/// A receiver returns credit this much at a time, so a sender can count on the rest of its window.
const CREDIT_STEP: u32 = WINDOW / 4;
/// What a flow with parked pieces counts as beside their bytes, and what each of them does.
const FLOW_BYTES: usize = 4096;
const PIECE_BYTES: usize = size_of::<(u64, u32)>();

/// A piece costs its length, however small, so that what a user may send ahead is a number of bytes.
#[inline]
pub(crate) fn cost(len: u32) -> u32 {
    len.max(1)
}

/// The window of collective calls in a group of `ranks`. It knows nothing of the network, so neither do deadlocks.
pub(crate) fn wide_window(ranks: usize) -> u32 {
    (ALL_WINDOWS / (ranks.max(2) - 1)).clamp(WINDOW as usize, MAX_WINDOW as usize) as u32
}

/// A collective call's send never waits for the receiver's program while, counting it, at most this many bytes to that
/// rank are unreceived on the channel. That is never less than `IN_FLIGHT` pieces.
pub fn bytes_in_flight(ranks: usize) -> usize {
    (wide_window(ranks) - CREDIT_STEP) as usize
}

/// The window for a message's piece of `len` bytes, which follows `moved` others. It grows to `wide` only once the
/// receiver has taken some of this very message, so a message that nobody receives never gets further than [`WINDOW`].
#[inline]
pub(crate) fn message_window(moved: usize, len: usize, wide: u32) -> u32 {
    (moved + len).saturating_sub(1).min(wide as usize).max(WINDOW as usize) as u32
}

/// Counters are running totals of cost, and wrap.
#[derive(Default)]
pub(crate) struct Flow {
    sent: u32,
    /// What the peer is known to have received.
    granted: u32,
    arrived: u32,
    received: u32,
    /// What the peer has been told of `received`.
    reported: u32,
    /// The tag and length of each parked piece. Their bytes are `parked_bytes[parked_start..]`.
    parked: VecDeque<(u64, u32)>,
    parked_bytes: Vec<u8>,
    parked_start: usize,
    /// A piece was revoked, so none that follow it count.
    pub is_cut_off: bool,
}

impl Flow {
    #[inline]
    pub(crate) fn has_credit(&self, len: u32, window: u32) -> bool {
        self.sent.wrapping_sub(self.granted) + cost(len) <= window
    }

    /// The credit to put in the next header.
    #[inline]
    pub(crate) fn credit(&self) -> u32 {
        self.received
    }

    #[inline]
    pub(crate) fn note_sent(&mut self, len: u32) {
        self.sent = self.sent.wrapping_add(cost(len));
        self.note_reported();
    }

    #[inline]
    pub(crate) fn note_reported(&mut self) {
        self.reported = self.received;
    }

    #[inline]
    pub(crate) fn owes_credit(&self) -> bool {
        self.received.wrapping_sub(self.reported) >= CREDIT_STEP
    }

    /// Ignores credit for more than was sent, which comes from a broken peer.
    #[inline]
    pub(crate) fn grant(&mut self, credit: u32) {
        if self.sent.wrapping_sub(credit) <= self.sent.wrapping_sub(self.granted) {
            self.granted = credit;
        }
    }

    /// Counts a piece that went straight from the carrier to its receiver.
    #[inline]
    pub(crate) fn note_received(&mut self, len: u32) {
        self.received = self.received.wrapping_add(cost(len));
        self.arrived = self.received;
    }

    pub(crate) fn check_room(&self, header: Header) -> Result<(), Broken> {
        if self.arrived.wrapping_sub(self.received) + cost(header.len) > MAX_WINDOW {
            return Err(Broken::Garbled("it sent more than its credit"));
        }
        Ok(())
    }

    pub(crate) fn park(&mut self, tag: u64, bytes: &[u8]) {
        let lacks_room = self.parked_bytes.capacity() - self.parked_bytes.len() < bytes.len();
        if lacks_room && self.parked_start >= self.parked_bytes.len() / 2 {
            self.parked_bytes.drain(..self.parked_start);
            self.parked_start = 0;
        }
        append(&mut self.parked_bytes, bytes);
        self.parked.push_back((tag, bytes.len() as u32));
        self.arrived = self.arrived.wrapping_add(cost(bytes.len() as u32));
    }

    /// Drops the piece that was parked last.
    pub(crate) fn unpark_last(&mut self) {
        let len = self.parked.pop_back().map_or(0, |(_, len)| len);
        self.parked_bytes.truncate(self.parked_bytes.len() - len as usize);
    }

    /// About how much memory the parked pieces take.
    pub(crate) fn parked_memory(&self) -> usize {
        match self.parked.len() {
            0 => 0,
            pieces => FLOW_BYTES + pieces * PIECE_BYTES + self.parked_bytes.len() - self.parked_start,
        }
    }

    /// The tag and length of the first parked piece.
    #[inline]
    pub(crate) fn first_parked(&self) -> Option<(u64, u32)> {
        self.parked.front().copied()
    }

    /// With `frees_buffers`, the last piece takes the buffer with it. So it does if only a wide window needs that much.
    pub(crate) fn unpark(&mut self, frees_buffers: bool, take: impl FnOnce(&[u8])) {
        let Some((_, len)) = self.first_parked() else { return };
        take(&self.parked_bytes[self.parked_start..][..len as usize]);
        self.parked.pop_front();
        self.parked_start += len as usize;
        self.received = self.received.wrapping_add(cost(len));
        if self.parked.is_empty() {
            self.parked_bytes.clear();
            self.parked_start = 0;
            if frees_buffers || self.parked_bytes.capacity() > 2 * WINDOW as usize {
                (self.parked, self.parked_bytes) = Default::default();
            }
        }
    }

    pub(crate) fn sent(&self) -> u32 {
        self.sent
    }
}

/// A map keyed by channel. Ids are hashes already, so they are not hashed again.
pub(crate) type ByChannel<T> = HashMap<u64, T, BuildHasherDefault<Unhashed>>;

#[derive(Default)]
pub(crate) struct Unhashed(u64);

impl Hasher for Unhashed {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().fold(self.0, |hash, &byte| hash.rotate_left(8) ^ u64::from(byte));
    }

    #[inline]
    fn write_u64(&mut self, id: u64) {
        self.0 = id;
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PIECE: u32 = 256 << 10;

    /// How far a long message gets if its receiver takes `taken` bytes, of which `before` are an earlier message's.
    fn reach(before: u32, taken: u32) -> u32 {
        let (mut flow, mut moved) = (Flow::default(), 0);
        flow.note_sent(before);
        while flow.has_credit(PIECE, message_window(moved as usize, PIECE as usize, MAX_WINDOW)) {
            flow.note_sent(PIECE);
            flow.grant(taken.min(flow.sent()));
            moved += PIECE;
        }
        moved
    }

    #[test]
    fn a_message_gets_the_wide_window_only_once_it_is_being_received() {
        assert_eq!(reach(PIECE, 0), WINDOW - PIECE);
        assert_eq!(reach(PIECE, PIECE), WINDOW);
        assert_eq!(reach(PIECE, 2 * PIECE), PIECE + MAX_WINDOW);
    }
}
