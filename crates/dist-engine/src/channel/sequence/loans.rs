//! A collective call's pieces that travel by reference.
#![allow(unsafe_code)]

use std::ops::Range;

use dist_core::error::Result;

use super::super::Channel;
use super::super::wait::Blocked;
use super::Call;
use crate::backoff::Effort;
use crate::carrier::{Loan, Outgoing};

impl Call<'_> {
    /// Like [`send`](Self::send), but leaves the piece where it is if the receiver can read it there.
    ///
    /// With `writable_within`, the addresses of the buffer around the piece, the receiver may get it as
    /// [`Writable`](crate::Payload::Writable). It then [confirms](Self::confirm_answer) its answer.
    ///
    /// # Safety
    /// The piece stays borrowed, and `writable_within` uniquely, until [`settle`](Self::settle) has succeeded or
    /// [`revoke`](Self::revoke) has been called. This process does not change the piece before that, unless it has
    /// heard from the receiver since that took it.
    pub unsafe fn lend(&mut self, to: usize, piece: *const [u8], writable_within: Option<Range<usize>>) -> Result<()> {
        let peer = self.sequence.channel.members.peer(to)?;
        if !self.sequence.borrowers.contains(&peer) {
            self.sequence.borrowers.push(peer);
        }
        // SAFETY: the caller's promise is passed on.
        let loan = unsafe { Loan::new(piece, (self.sequence.channel.id, 0), writable_within) };
        self.send_to_peer(peer, Outgoing::Loan(&loan))
    }

    /// Tells a lender that the `len` bytes of its writable loan now hold the answer.
    pub fn confirm_answer(&mut self, to: usize, len: usize) -> Result<()> {
        self.send(to, &[])?;
        self.count_answers(to, len, 0)
    }

    /// Receives the answer to a writable loan. `take` gets its `len` bytes, unless they are in place already.
    pub fn recv_answer(&mut self, from: usize, len: usize, mut take: impl FnMut(&[u8])) -> Result<()> {
        let mut is_in_place = false;
        self.recv_with_dyn(from, len, true, &mut |bytes| match bytes.len() == len {
            true => take(&bytes),
            false => is_in_place = true,
        })?;
        if is_in_place { self.count_answers(from, 0, len) } else { Ok(()) }
    }

    fn count_answers(&self, rank: usize, sent: usize, received: usize) -> Result<()> {
        let channel = &self.sequence.channel;
        channel.endpoint.link(channel.members.peer(rank)?, channel.lane).count_answers(sent, received);
        Ok(())
    }

    /// Ends the loans. It waits only for a receiver that is reading, and copies what one is late for.
    #[inline]
    pub fn settle(&mut self) -> Result<()> {
        while let Some(&peer) = self.sequence.borrowers.last() {
            self.settle_with(peer)?;
            self.sequence.borrowers.pop();
        }
        Ok(())
    }

    fn settle_with(&mut self, peer: usize) -> Result<()> {
        let attempt = |channel: &Channel, effort| {
            channel.endpoint.link(peer, channel.lane).try_settle((channel.id, 0), effort).then_some(())
        };
        match attempt(&self.sequence.channel, Effort::Poll) {
            Some(()) => Ok(()),
            None => self.wait(Blocked { peer, sending: true, is_one_of_many: false }, attempt),
        }
    }

    /// Ends the loans of a call that has failed, at once. No peer can use or change their memory afterwards.
    #[inline]
    pub fn revoke(&mut self) {
        let channel = &self.sequence.channel;
        while let Some(peer) = self.sequence.borrowers.pop() {
            channel.endpoint.link(peer, channel.lane).revoke((channel.id, 0));
        }
    }
}

/// A stalled call may be waiting for a rank that has refused a loan, and one that sleeps would not see that in time.
#[cold]
pub(super) fn stage_while_waiting(channel: &Channel, borrowers: &[usize], effort: Effort) {
    let effort = if effort == Effort::Arm { effort } else { Effort::Poll };
    borrowers
        .iter()
        .for_each(|&peer| _ = channel.endpoint.link(peer, channel.lane).try_settle((channel.id, 0), effort));
}
