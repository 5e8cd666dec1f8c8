//! Carriers move frames between two ranks without ever blocking, and know nothing of what the frames mean.

pub mod pipe;
pub mod reactor;
mod region;
mod ring;
mod shared;
pub(crate) mod socket;
mod stream;

use std::io;
use std::ops::Deref;
use std::task::Waker;

use pipe::Readiness;
pub use region::Layout;
pub use shared::SharedMemory;
pub(crate) use shared::{Lender, Loan};
pub use stream::Stream;

/// The most slices that one frame can be gathered from.
pub const MAX_PARTS: usize = 64;

/// What travels in front of every payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Header {
    pub channel: u64,
    pub tag: u64,
    pub credit: u32,
    pub len: u32,
}

/// Why a carrier is of no more use.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Broken {
    /// The peer could not be reached.
    #[error("{0}")]
    Unopened(String),
    /// This rank lacks what a link needs, such as memory or a descriptor.
    #[error("{0}")]
    Unusable(String),
    #[error("its connection closed")]
    Closed,
    #[error("its connection failed ({0})")]
    Io(io::ErrorKind),
    #[error("it broke the protocol ({0})")]
    Garbled(&'static str),
    /// No fault: the peer's last frame has come.
    #[error("it has left")]
    Ended,
}

/// A payload to be sent.
#[derive(Clone, Copy)]
pub(crate) enum Outgoing<'a> {
    /// These slices, end to end.
    Parts(&'a [&'a [u8]]),
    /// The same, where the block of the frame with this number has been overwritten with them.
    Answer(&'a [&'a [u8]], u32),
    Loan(&'a Loan),
}

impl Outgoing<'_> {
    #[inline]
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Parts(parts) | Self::Answer(parts, _) => parts.iter().map(|part| part.len()).sum(),
            Self::Loan(loan) => loan.len(),
        }
    }
}

/// A payload where it has arrived, or where its sender has it.
pub enum Payload<'a> {
    ReadOnly(&'a [u8]),
    /// In a block of shared memory that came with the frame of this number, and that can take an answer back.
    InBlock(&'a mut [u8], u32),
    /// In the sender's buffer, which is where it wants the answer.
    Writable(&'a mut [u8]),
}

impl Deref for Payload<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::ReadOnly(bytes) => bytes,
            Self::InBlock(bytes, _) | Self::Writable(bytes) => bytes,
        }
    }
}

/// What came of an attempt to consume a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delivery {
    Whole,
    /// Whole, and from the sender's own buffer.
    ByReference,
    /// The frame stays, and no closure has been called.
    NotYet,
    /// The frame is gone, and whatever was read of it is worthless. Its sender's call has failed.
    Revoked,
}

impl Delivery {
    #[inline]
    fn whole_if(is_whole: bool) -> Self {
        if is_whole { Self::Whole } else { Self::NotYet }
    }
}

pub enum Carrier {
    Shared(SharedMemory),
    Stream(Stream),
}

impl Carrier {
    /// Takes the whole frame, or gives `false` and takes nothing. The payload has `header.len` bytes.
    #[inline(always)]
    pub(crate) fn send(&mut self, header: Header, payload: Outgoing<'_>) -> Result<bool, Broken> {
        match (self, payload) {
            (Self::Shared(shared), Outgoing::Parts(parts)) => shared.send(header, parts),
            (Self::Shared(shared), Outgoing::Answer(parts, frame)) => shared.send_back(header, frame, parts),
            (Self::Shared(shared), Outgoing::Loan(loan)) => shared.send_loan(header, loan),
            (Self::Stream(stream), Outgoing::Parts(parts) | Outgoing::Answer(parts, _)) => {
                Ok(stream.send(header, parts))
            }
            (Self::Stream(stream), Outgoing::Loan(loan)) => Ok(stream.send(header, &[loan.bytes()])),
        }
    }

    /// Gives whether all of the lender's loans are over. With `recalls`, those that nobody has claimed are copied.
    pub(crate) fn settle(&mut self, lender: Lender, recalls: bool) -> Result<bool, Broken> {
        match self {
            Self::Shared(shared) => shared.settle(lender, recalls),
            Self::Stream(_) => Ok(true),
        }
    }

    /// Whether some lender has yet to end a loan.
    pub(crate) fn has_open_loans(&self) -> bool {
        matches!(self, Self::Shared(shared) if shared.has_open_loans())
    }

    /// Ends the lender's loans without waiting for the peer.
    pub(crate) fn revoke(&mut self, lender: Lender) {
        if let Self::Shared(shared) = self {
            shared.revoke(lender);
        }
    }

    /// Writes what `send` took but could not write; `true` once nothing is left.
    #[inline]
    pub(crate) fn flush(&mut self) -> bool {
        match self {
            Self::Shared(_) => true,
            Self::Stream(stream) => stream.flush(),
        }
    }

    /// The header of the next frame, whose payload may still be on its way.
    #[inline(always)]
    pub(crate) fn peek(&mut self) -> Result<Option<Header>, Broken> {
        match self {
            Self::Shared(shared) => shared.peek(),
            Self::Stream(stream) => stream.peek(),
        }
    }

    /// Lends the payload of the peeked frame to `take` and consumes it, if all of it is here.
    #[inline(always)]
    pub(crate) fn lend(&mut self, header: Header, take: impl FnOnce(Payload<'_>)) -> Result<Delivery, Broken> {
        match self {
            Self::Shared(shared) => shared.lend(header, take),
            Self::Stream(stream) => stream.lend(header, |bytes| take(Payload::ReadOnly(bytes))).map(Delivery::whole_if),
        }
    }

    /// Like `lend` with a copy into `dst`, which can spare a buffer in between. May write to `dst` and still not
    /// deliver.
    #[inline(always)]
    pub(crate) fn copy_to(&mut self, header: Header, dst: &mut [u8]) -> Result<Delivery, Broken> {
        match self {
            Self::Shared(shared) => shared.copy_to(header, dst),
            Self::Stream(stream) => stream.copy_to(dst).map(Delivery::whole_if),
        }
    }

    /// Wakes `waker` once the carrier may be ready, which can be at once.
    pub(crate) fn wake_when(&mut self, ready: Readiness, waker: &Waker) {
        match self {
            Self::Shared(shared) => shared.wake_when(ready, waker),
            Self::Stream(stream) => stream.pipe().wake_when(ready, waker),
        }
    }

    /// Whether frames can be on their way after the peer has said goodbye. Such a carrier needs a last frame.
    pub(crate) fn has_transit(&self) -> bool {
        matches!(self, Self::Stream(_))
    }

    /// How many frames have been sent, and how many consumed. The counts wrap.
    pub(crate) fn frames(&self) -> [u32; 2] {
        match self {
            Self::Shared(shared) => shared.frames(),
            Self::Stream(stream) => stream.frames(),
        }
    }

    /// Ends the stream.
    pub(crate) fn close(&mut self) {
        if let Self::Stream(stream) = self {
            stream.pipe().close();
        }
    }
}
