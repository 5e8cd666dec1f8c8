//! A ring with its doorbell: a Unix socket on which a byte wakes a sleeping peer.
#![allow(unsafe_code)]

mod borrower;
mod lender;
#[cfg(all(test, target_os = "linux", not(loom)))]
mod tests;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::Waker;

use dist_core::ipc;
use socket2::SockRef;

use self::borrower::{PeerArena, Target};
pub(crate) use self::lender::{Lender, Loan};
use self::lender::{OpenLoan, Refused};
use super::pipe::{Readiness, ready};
use super::reactor::{Reactor, Registered};
use super::region::{LARGE_BLOCKS, Layout, Region};
use super::ring::{Reference, Ring};
use super::{Broken, Delivery, Header, Payload};
use crate::arena::Arena;
use crate::copy::copy;
use crate::mix;

pub struct SharedMemory {
    ring: Ring,
    doorbell: Registered<UnixStream>,
    arena: Arc<Arena>,
    has_sent_arena: bool,
    /// By block.
    open_loans: Box<[Option<OpenLoan>; LARGE_BLOCKS]>,
    refused: Refused,
    peer_arena: PeerArena,
    /// `None` if this process's PID namespace does not show the peer.
    peer_process: Option<i32>,
}

/// Where a lent piece lies.
#[derive(Clone, Copy)]
enum Source {
    Arena {
        offset: u64,
        is_writable: bool,
    },
    /// Anywhere in the sender's process, which is the one that has this [token](dist_core::process::process_token).
    Process {
        address: u64,
        token: [u64; 2],
    },
}

impl Source {
    /// The first word has the kind in its low byte, and in the rest a hash of all that says what is lent.
    fn encode(self, header: Header) -> Reference {
        let [kind, rest @ ..] = match self {
            Self::Arena { offset, is_writable } => [is_writable.into(), offset, 0, 0],
            Self::Process { address, token } => [2, address, token[0], token[1]],
        };
        let hash = rest.into_iter().chain([header.len.into(), header.tag]).fold(kind, mix);
        [hash << 8 | kind, rest[0], rest[1], rest[2]]
    }

    fn decode(reference: Reference, header: Header) -> Result<Self, Broken> {
        let source = match reference {
            [first, address, token @ ..] if first as u8 == 2 => Self::Process { address, token },
            [first, offset, ..] => Self::Arena { offset, is_writable: first as u8 == 1 },
        };
        if source.encode(header) == reference { Ok(source) } else { Err(Broken::Garbled("a reference is damaged")) }
    }
}

impl SharedMemory {
    /// # Safety
    /// `memory` is new, cannot shrink, and is used only here and by the other end, which passes the same layout and the
    /// other `side` of 0 and 1.
    pub unsafe fn new(
        memory: &OwnedFd,
        layout: Layout,
        side: usize,
        doorbell: UnixStream,
        reactor: &Arc<Reactor>,
        arena: &Arc<Arena>,
    ) -> io::Result<Self> {
        // SAFETY: the caller's promise is passed on.
        let ring = unsafe { Ring::new(Region::map(memory, layout)?, layout, side) };
        let peer = ipc::peer_credentials(doorbell.as_fd()).ok();
        Ok(Self {
            ring,
            doorbell: reactor.register(doorbell)?,
            arena: Arc::clone(arena),
            has_sent_arena: false,
            open_loans: Box::default(),
            refused: Refused::default(),
            peer_arena: PeerArena::default(),
            peer_process: peer.and_then(|peer| peer.process),
        })
    }

    #[inline(always)]
    pub(super) fn send(&mut self, header: Header, parts: &[&[u8]]) -> Result<bool, Broken> {
        let sent = self.ring.send(header, parts)?;
        self.ring_if(sent == Some(true));
        Ok(sent.is_some())
    }

    pub(super) fn send_back(&mut self, header: Header, frame: u32, parts: &[&[u8]]) -> Result<bool, Broken> {
        let Some(ring) = self.ring.send_back(header, frame)? else { return self.send(header, parts) };
        self.ring_if(ring);
        Ok(true)
    }

    #[inline(always)]
    pub(super) fn peek(&mut self) -> Result<Option<Header>, Broken> {
        self.ring.peek()
    }

    #[inline(always)]
    pub(super) fn lend(&mut self, header: Header, take: impl FnOnce(Payload<'_>)) -> Result<Delivery, Broken> {
        if self.ring.is_loan() {
            let mut take = Some(take);
            let take = &mut |payload: Payload<'_>| take.take().map_or((), |take| take(payload));
            return self.borrow(header, Target::Closure(take));
        }
        let ring = self.ring.lend(take)?;
        self.ring_if(ring);
        Ok(Delivery::Whole)
    }

    #[inline(always)]
    pub(super) fn copy_to(&mut self, header: Header, dst: &mut [u8]) -> Result<Delivery, Broken> {
        if self.ring.is_loan() {
            return self.borrow(header, Target::Buffer(dst));
        }
        let ring = self.ring.lend(|bytes| copy(&bytes, dst))?;
        self.ring_if(ring);
        Ok(Delivery::Whole)
    }

    pub(super) fn wake_when(&mut self, readiness: Readiness, waker: &Waker) {
        let heard = self.hear_doorbell();
        self.ring.announce_sleep(readiness);
        // A ring that is taken off the socket here may have been meant for another thread, so it wakes too.
        if matches!(heard, Ok(Some(1..))) || self.ring.may_be(readiness) {
            waker.wake_by_ref();
        }
        // A closed doorbell stays readable for ever. The peer is gone then, and the control lane says how.
        if matches!(heard, Ok(None | Some(1..))) {
            self.doorbell.wake_when(Readiness::Readable, waker);
        }
    }

    pub(super) fn frames(&self) -> [u32; 2] {
        self.ring.frames()
    }

    fn hear_doorbell(&mut self) -> io::Result<Option<usize>> {
        let mut file = None;
        let heard = ready(ipc::receive_with_descriptor(self.doorbell.socket().as_fd(), &mut [0; 64], &mut file));
        // What is known of the first file would not hold for a second.
        self.peer_arena.file = self.peer_arena.file.take().or(file);
        heard
    }

    #[inline]
    fn ring_if(&self, is_asleep: bool) {
        if is_asleep {
            self.ring_doorbell();
        }
    }

    #[cold]
    fn ring_doorbell(&self) {
        // If this fails, the socket is full of unheard rings or the peer is gone.
        let _ = SockRef::from(self.doorbell.socket()).send_with_flags(&[0], libc::MSG_NOSIGNAL);
    }
}
