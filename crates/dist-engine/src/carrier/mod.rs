//! Carriers move frames between two ranks without ever blocking, and know nothing of what the frames mean.

pub mod pipe;
pub mod reactor;
mod region;
mod ring;
mod shared;
pub(crate) mod socket;
mod stream;

use std::io;
use std::task::Waker;

use crate::copy::copy;
use pipe::Readiness;
pub use region::Layout;
pub use shared::SharedMemory;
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

pub enum Carrier {
    Shared(SharedMemory),
    Stream(Stream),
}

impl Carrier {
    /// Takes the whole frame, or gives `false` and takes nothing. `parts` add up to `header.len`.
    #[inline]
    pub(crate) fn send(&mut self, header: Header, parts: &[&[u8]]) -> Result<bool, Broken> {
        match self {
            Self::Shared(shared) => shared.send(header, parts),
            Self::Stream(stream) => Ok(stream.send(header, parts)),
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
    #[inline]
    pub(crate) fn lend(&mut self, header: Header, take: impl FnOnce(&[u8])) -> Result<bool, Broken> {
        match self {
            Self::Shared(shared) => shared.lend(take).map(|()| true),
            Self::Stream(stream) => stream.lend(header, take),
        }
    }

    /// Like `lend` with a copy into `dst`, which a stream can do without its own buffer. May write to `dst` and still
    /// give `false`.
    #[inline]
    pub(crate) fn copy_to(&mut self, dst: &mut [u8]) -> Result<bool, Broken> {
        match self {
            Self::Shared(shared) => shared.lend(|bytes| copy(bytes, dst)).map(|()| true),
            Self::Stream(stream) => stream.copy_to(dst),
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
