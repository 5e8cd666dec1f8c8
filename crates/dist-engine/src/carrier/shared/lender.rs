//! The sender's side of loans: which are open, and ending them.

use std::ops::Range;
use std::os::fd::AsFd;

use dist_core::ipc;
use dist_core::process::process_token;

use super::super::ring::{Status, Ticket};
use super::super::{Broken, Header};
use super::{SharedMemory, Source};
use crate::arena::ALWAYS_COPIED;

/// Whose loans are ended together: a channel, and a transfer on it.
pub(crate) type Lender = (u64, usize);

/// A piece that may travel by reference.
pub(crate) struct Loan {
    addresses: Range<usize>,
    lender: Lender,
    /// The buffer around the piece, if the receiver may write its answer over the piece.
    writable_within: Option<Range<usize>>,
}

impl Loan {
    /// # Safety
    /// The piece stays borrowed until the `lender`'s loans on the link are settled or revoked, and this process leaves
    /// it unchanged until then, or until the receiver has taken it. `writable_within` is borrowed uniquely as long.
    pub(crate) unsafe fn new(piece: *const [u8], lender: Lender, writable_within: Option<Range<usize>>) -> Self {
        let start = piece.expose_provenance();
        Self { addresses: start..start + piece.len(), lender, writable_within }
    }

    pub(crate) fn len(&self) -> usize {
        self.addresses.len()
    }

    pub(in crate::carrier) fn bytes(&self) -> &[u8] {
        // SAFETY: as promised to `new`. A receiver writes only to a loan that it has claimed, and those are not read.
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.addresses.start), self.len()) }
    }
}

pub(super) struct OpenLoan {
    loan: Loan,
    ticket: Ticket,
    source: Source,
}

/// What the peer has refused once, and so is not offered again.
#[derive(Default)]
pub(super) struct Refused {
    arena: bool,
    process: bool,
}

impl SharedMemory {
    /// Like `send`, but by reference if the peer may be able to follow one.
    pub(in crate::carrier) fn send_loan(&mut self, header: Header, loan: &Loan) -> Result<bool, Broken> {
        let Some(source) = self.source_of(loan) else { return self.send(header, &[loan.bytes()]) };
        let Some((ticket, ring)) = self.ring.send_loan(header, loan.addresses.start, source.encode(header))? else {
            return Ok(false);
        };
        self.ring_if(ring);
        // The loan that had this block before is over, or the block would not have come back.
        let loan = Loan { addresses: loan.addresses.clone(), lender: loan.lender, writable_within: None };
        self.open_loans[ticket.index(&self.ring)] = Some(OpenLoan { loan, ticket, source });
        Ok(true)
    }

    fn source_of(&mut self, loan: &Loan) -> Option<Source> {
        if loan.len() <= ALWAYS_COPIED {
            return None;
        }
        match self.arena.find(loan.addresses.clone()).filter(|_| self.shares_arena()) {
            Some(found) => {
                // Whole pages may have to be taken back, so none may hold anything but the call's own buffer.
                let covers = |buffer: &Range<usize>| buffer.start <= found.pages.start && found.pages.end <= buffer.end;
                Some(Source::Arena {
                    offset: found.offset,
                    is_writable: loan.writable_within.as_ref().is_some_and(covers),
                })
            }
            None if self.refused.process => None,
            None => Some(Source::Process { address: loan.addresses.start as u64, token: process_token() }),
        }
    }

    /// Passes the arena's descriptor, the first time.
    fn shares_arena(&mut self) -> bool {
        if let (false, Some(file)) = (self.has_sent_arena, self.arena.file()) {
            self.has_sent_arena = ipc::send_with_descriptor(self.doorbell.socket().as_fd(), &[0], file.as_fd()).is_ok();
        }
        self.has_sent_arena && !self.refused.arena
    }

    /// Stages the lender's refused loans, and with `recalls` its unclaimed ones. Gives whether none is open any more.
    pub(in crate::carrier) fn settle(&mut self, lender: Lender, recalls: bool) -> Result<bool, Broken> {
        let mut is_settled = true;
        for index in 0..self.open_loans.len() {
            let Some(open) = self.open_loans[index].take_if(|open| open.loan.lender == lender) else { continue };
            if !self.try_end(&open, recalls) {
                (self.open_loans[index], is_settled) = (Some(open), false);
            }
        }
        if recalls {
            self.ring.collect_room()?;
        }
        Ok(is_settled)
    }

    /// Whether some lender has yet to end a loan.
    pub(in crate::carrier) fn has_open_loans(&self) -> bool {
        self.open_loans.iter().any(Option::is_some)
    }

    /// Ends the lender's loans at once, whatever the peer is doing with them.
    pub(in crate::carrier) fn revoke(&mut self, lender: Lender) {
        let mut written = Vec::new();
        for index in 0..self.open_loans.len() {
            let Some(open) = self.open_loans[index].take_if(|open| open.loan.lender == lender) else { continue };
            // A claim can be made and given up in between, but then the loan is refused or over. A peer that garbles
            // the state gets no more tries.
            let is_over = self.try_end(&open, true) || !self.ring.revoke(open.ticket) && self.try_end(&open, true);
            if !is_over && matches!(open.source, Source::Arena { is_writable: true, .. }) {
                written.push(open.loan.addresses);
            }
        }
        // SAFETY: `source_of` found each in the arena, on pages that belong to the failed call alone.
        written.into_iter().for_each(|addresses| unsafe { self.arena.detach(addresses) });
    }

    fn try_end(&mut self, open: &OpenLoan, recalls: bool) -> bool {
        match (self.ring.status(open.ticket), open.source) {
            (Status::Over, _) => return true,
            (Status::InUse, _) => return false,
            (Status::Unclaimed, _) if !recalls => return false,
            (Status::Unclaimed | Status::Declined, _) => {}
            (Status::Refused, Source::Arena { .. }) => self.refused.arena = true,
            (Status::Refused, Source::Process { .. }) => self.refused.process = true,
        }
        self.ring.stage(open.ticket, open.loan.bytes()).map(|ring| self.ring_if(ring)).is_some()
    }
}
