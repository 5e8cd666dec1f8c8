//! Frames whose payload is still in the sender's own buffer.
//!
//! Such a *loan* takes a slot and a block as any frame does, but the block is left empty and the slot holds a
//! reference. So the sender can always make an ordinary frame of it after all, and no wait depends on the way that a
//! piece travels. The slot's state says whose move it is:
//!
//! ```text
//!         receiver          receiver
//! LENT ------------> CLAIMED --------> RELEASED     the payload was used
//!   |                 |   '----------> REVOKED      by a sender whose call has failed; what was read is worthless
//!   |     receiver    v
//!   |       REFUSED, DECLINED                       the receiver cannot reach the buffer: ever, or this once
//!   v     sender      |
//! STAGING <-----------'
//!   '---------------> STAGED                        the payload is in the block
//! ```

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use super::super::region::{AtomicU64, Place};
use super::super::{Broken, Header};
use super::{Mark, Ring, WANTS_FRAME, WANTS_ROOM, skew_for};

pub(super) const STAGED: u32 = 0;
const LENT: u32 = 1;
const CLAIMED: u32 = 2;
const RELEASED: u32 = 3;
const REVOKED: u32 = 4;
pub(super) const REFUSED: u32 = 5;
pub(super) const DECLINED: u32 = 6;
pub(super) const STAGING: u32 = 7;

/// Where a payload lies, in the words of the layer above.
pub(in crate::carrier) type Reference = [u64; 4];

/// The sender's handle on a loan.
#[derive(Clone, Copy)]
pub(in crate::carrier) struct Ticket(Mark);

impl Ticket {
    /// Its place among the large blocks. No two open loans have the same.
    pub(in crate::carrier) fn index(self, ring: &Ring) -> usize {
        usize::from(self.0.block) - ring.layout.small_blocks
    }
}

/// A loan as its sender sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::carrier) enum Status {
    Unclaimed,
    Refused,
    Declined,
    InUse,
    /// The receiver has no more need of the buffer.
    Over,
}

/// What a receiver gets for its claim.
pub(in crate::carrier) enum Claim {
    Granted(Reference),
    /// The sender is staging the payload, so the frame must be peeked again.
    Lost,
    /// An earlier claim ended in a panic, and the payload is gone.
    Spent,
}

/// The state is the high half of a slot's last word.
fn change(word: &AtomicU64, from: u32, to: u32) -> bool {
    let with = |state: u32, word: u64| u64::from(state) << 32 | u64::from(word as u32);
    word.fetch_update(AcqRel, Acquire, |word| (word == with(from, word)).then(|| with(to, word))).is_ok()
}

/// The sender's moves.
impl Ring {
    /// Like `send`, for a payload at `address` that needs a large block.
    pub(in crate::carrier) fn send_loan(
        &mut self,
        header: Header,
        address: usize,
        reference: Reference,
    ) -> Result<Option<(Ticket, bool)>, Broken> {
        if !self.has_slot()? {
            return Ok(None);
        }
        let Some(block) = self.take_block(1)? else { return Ok(None) };
        let place = Place::Inline { side: self.side, slot: self.slot_of(self.sent) };
        // SAFETY: the peer has consumed this slot, and `publish` hands it over.
        unsafe { self.region.write(place, &[reference.map(u64::to_ne_bytes).as_flattened()]) };
        let mark = self.next_mark(header, block, skew_for(address));
        Ok(Some((Ticket(mark), self.publish(header, mark, LENT))))
    }

    pub(in crate::carrier) fn status(&self, ticket: Ticket) -> Status {
        match self.state_of(ticket).map(|word| (word.load(Acquire) >> 32) as u32) {
            Some(LENT) => Status::Unclaimed,
            Some(REFUSED) => Status::Refused,
            Some(DECLINED) => Status::Declined,
            Some(CLAIMED) => Status::InUse,
            _ => Status::Over,
        }
    }

    /// Ends a loan by copying its payload. Gives whether to ring, or `None` if it is in use or over.
    pub(in crate::carrier) fn stage(&mut self, ticket: Ticket, payload: &[u8]) -> Option<bool> {
        self.state_of(ticket)
            .filter(|word| [LENT, REFUSED, DECLINED].into_iter().any(|from| change(word, from, STAGING)))?;
        // SAFETY: the receiver leaves the block alone until it sees the next state.
        unsafe { self.region.write(self.place(self.side, ticket.0), &[payload]) };
        self.state_of(ticket)?.fetch_and(u32::MAX.into(), Release);
        Some(self.peer_sleeps_for(WANTS_FRAME))
    }

    /// Ends a loan that is in use, without waiting for its receiver. Gives `false` if it is in another state.
    pub(in crate::carrier) fn revoke(&mut self, ticket: Ticket) -> bool {
        self.state_of(ticket).is_some_and(|word| change(word, CLAIMED, REVOKED))
    }

    /// Takes note of the room that the peer has made, so that only later changes count for `may_be`.
    pub(in crate::carrier) fn collect_room(&mut self) -> Result<(), Broken> {
        self.has_slot().and_then(|_| self.collect_returned())
    }

    /// `None` once the slot holds a later frame.
    fn state_of(&self, ticket: Ticket) -> Option<&AtomicU64> {
        let before = ticket.0.number.wrapping_sub(1);
        let is_current = self.sent.wrapping_sub(before) as usize <= self.layout.slots;
        is_current.then(|| &self.region.slot_words(self.side, self.slot_of(before))[3])
    }
}

/// The receiver's moves, for the frame that `peek` has just given.
impl Ring {
    #[inline]
    pub(in crate::carrier) fn is_loan(&self) -> bool {
        self.next_is_loan
    }

    pub(in crate::carrier) fn claim(&mut self) -> Claim {
        let word = self.next_state();
        if !change(word, LENT, CLAIMED) {
            return if matches!((word.load(Acquire) >> 32) as u32, STAGING | STAGED) {
                Claim::Lost
            } else {
                Claim::Spent
            };
        }
        // The next frame is likely another loan, whose slot has to be claimed too.
        self.region.prefetch(1 - self.side, self.slot_of(self.consumed.wrapping_add(1)), false);
        let (place, mut reference) = (Place::Inline { side: 1 - self.side, slot: self.next_slot() }, [0; 4]);
        let read = |bytes: &mut [u8]| reference = std::array::from_fn(|at| u64::from_ne_bytes(bytes.as_chunks().0[at]));
        // SAFETY: the peer handed the slot over with the mark that `peek` saw.
        unsafe { self.region.lend(place, size_of::<Reference>(), read) };
        Claim::Granted(reference)
    }

    /// Lends the empty block of a claimed loan, as room for a copy of the payload.
    pub(in crate::carrier) fn with_block<R>(&mut self, work: impl FnOnce(&mut [u8]) -> R) -> R {
        let mark = self.next.expect("a loan is claimed after it is peeked");
        // SAFETY: `peek` has checked that the block is the sender's to give, and it stages no loan that is claimed.
        unsafe { self.region.lend(self.place(1 - self.side, mark), mark.len as usize, work) }
    }

    /// Gives up a claim, and leaves it to the sender to stage the payload. Gives whether to ring, or `None` if the
    /// loan has been revoked.
    pub(in crate::carrier) fn refuse(&mut self, is_for_ever: bool) -> Option<bool> {
        change(self.next_state(), CLAIMED, if is_for_ever { REFUSED } else { DECLINED })
            .then(|| self.peer_sleeps_for(WANTS_ROOM))
    }

    /// Ends a claim and consumes the frame. Gives whether the loan stood until now, and whether to ring.
    pub(in crate::carrier) fn release(&mut self) -> Result<(bool, bool), Broken> {
        let mark = self.next.take().expect("a loan is released once, after it is peeked");
        let has_stood = change(self.next_state(), CLAIMED, RELEASED);
        self.consume(mark.block)?;
        Ok((has_stood, self.peer_sleeps_for(WANTS_ROOM)))
    }

    fn next_state(&self) -> &AtomicU64 {
        &self.region.slot_words(1 - self.side, self.next_slot())[3]
    }
}
