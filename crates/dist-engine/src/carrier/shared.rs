//! A ring with its doorbell: a Unix socket on which a byte wakes a sleeping peer.
#![allow(unsafe_code)]

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::Waker;

use socket2::SockRef;

use super::pipe::{Readiness, ready};
use super::reactor::{Reactor, Registered};
use super::region::{Layout, Region};
use super::ring::Ring;
use super::{Broken, Header};

pub struct SharedMemory {
    ring: Ring,
    doorbell: Registered<UnixStream>,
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
    ) -> io::Result<Self> {
        // SAFETY: the caller's promise is passed on.
        let ring = unsafe { Ring::new(Region::map(memory, layout)?, layout, side) };
        Ok(Self { ring, doorbell: reactor.register(doorbell)? })
    }

    #[inline]
    pub(super) fn send(&mut self, header: Header, parts: &[&[u8]]) -> Result<bool, Broken> {
        let sent = self.ring.send(header, parts)?;
        if sent == Some(true) {
            self.ring_doorbell();
        }
        Ok(sent.is_some())
    }

    #[inline(always)]
    pub(super) fn peek(&mut self) -> Result<Option<Header>, Broken> {
        self.ring.peek()
    }

    #[inline]
    pub(super) fn lend(&mut self, take: impl FnOnce(&[u8])) -> Result<(), Broken> {
        if self.ring.lend(take)? {
            self.ring_doorbell();
        }
        Ok(())
    }

    pub(super) fn wake_when(&mut self, readiness: Readiness, waker: &Waker) {
        let heard = ready(self.doorbell.socket().read(&mut [0; 64]));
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

    #[cold]
    fn ring_doorbell(&self) {
        // If this fails, the socket is full of unheard rings or the peer is gone.
        let _ = SockRef::from(self.doorbell.socket()).send_with_flags(&[0], libc::MSG_NOSIGNAL);
    }
}
