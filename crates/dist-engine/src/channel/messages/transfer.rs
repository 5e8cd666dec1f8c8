//! What a caller asks for, what it gets back, and what each piece says of its message.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;

use bytemuck::Pod;

/// The most pieces that can follow a message's first.
pub(super) const MOST_FURTHER: usize = (1 << 24) - 1;

/// A piece's tag. The first piece is the short one, so it tells the length of the whole message.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Label {
    pub tag: u32,
    pub kind: u8,
    /// How many full pieces follow this one.
    pub further: usize,
}

impl Label {
    /// That of the next piece, and the piece's length, while `left` bytes of a message remain.
    #[inline]
    pub(super) fn next(tag: u32, kind: u8, left: usize, max_piece: usize) -> (u64, usize) {
        let further = left.saturating_sub(1) >> max_piece.trailing_zeros();
        (u64::from(tag) | u64::from(kind) << 32 | (further as u64) << 40, left - further * max_piece)
    }

    #[inline]
    pub(super) fn decode(bits: u64) -> Self {
        Self { tag: bits as u32, kind: (bits >> 32) as u8, further: (bits >> 40) as usize }
    }
}

/// A message without its contents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    /// The other end, numbered as in the group.
    pub rank: usize,
    pub tag: u32,
    pub kind: u8,
    /// In bytes.
    pub len: usize,
}

/// A buffer that takes the length of the message.
pub trait Resize: Send {
    /// `None` if it cannot have so many bytes.
    fn resize(&mut self, bytes: usize) -> Option<&mut [u8]>;
}

impl<T: Pod + Send> Resize for Vec<T> {
    fn resize(&mut self, bytes: usize) -> Option<&mut [u8]> {
        let len = bytes / size_of::<T>();
        self.try_reserve(len.saturating_sub(self.len())).ok()?;
        self.resize(len, T::zeroed());
        Some(bytemuck::cast_slice_mut(self))
    }
}

#[derive(Clone, Copy)]
pub(super) enum Buffer {
    Send(*const [u8]),
    Recv(*mut [u8]),
    Resized(NonNull<dyn Resize>),
    /// It only looks at the message.
    Probe,
}

// SAFETY: each variant stands for a reference that may be sent.
unsafe impl Send for Buffer {}

/// A [`Transfer`] without its lifetime.
#[derive(Clone, Copy)]
pub(super) struct Wish {
    pub buffer: Buffer,
    /// `None` stands for any.
    pub rank: Option<usize>,
    pub tag: Option<u32>,
    pub kind: u8,
}

impl Wish {
    pub(super) fn is_send(&self) -> bool {
        matches!(self.buffer, Buffer::Send(_))
    }

    pub(super) fn len(&self) -> usize {
        match self.buffer {
            Buffer::Send(data) => data.len(),
            Buffer::Recv(data) => data.len(),
            Buffer::Resized(_) | Buffer::Probe => 0,
        }
    }
}

/// One send, receive or probe.
pub struct Transfer<'a> {
    pub(super) wish: Wish,
    /// Its place among the channel's transfers, while it has one.
    pub(super) slot: Option<usize>,
    pub(super) envelope: Envelope,
    borrows: PhantomData<&'a mut [u8]>,
}

impl<'a> Transfer<'a> {
    /// Sends `data` as one message.
    #[inline]
    pub fn send(to: usize, data: &'a [u8]) -> Self {
        Self::new(Some(to), Buffer::Send(data))
    }

    /// Receives a message of the length of `dst`, from any rank if `from` is `None`.
    #[inline]
    pub fn recv(from: impl Into<Option<usize>>, dst: &'a mut [u8]) -> Self {
        Self::new(from.into(), Buffer::Recv(dst))
    }

    /// Receives a message of any length.
    pub fn recv_resized(from: Option<usize>, dst: &'a mut (dyn Resize + 'static)) -> Self {
        Self::new(from, Buffer::Resized(NonNull::from(dst)))
    }

    /// Waits for a message, and leaves it queued.
    pub fn probe(from: Option<usize>) -> Self {
        Self::new(from, Buffer::Probe)
    }

    /// Sets the kind of the message's elements, which both ends must agree on.
    #[inline]
    #[must_use]
    pub fn kind(self, kind: u8) -> Self {
        Self { wish: Wish { kind, ..self.wish }, ..self }
    }

    /// Sets the tag, which is otherwise 0. A receive with `None` takes any.
    #[inline]
    #[must_use]
    pub fn tag(self, tag: Option<u32>) -> Self {
        Self { wish: Wish { tag, ..self.wish }, ..self }
    }

    /// That of the message, once the transfer has succeeded.
    #[inline]
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }

    #[inline]
    fn new(rank: Option<usize>, buffer: Buffer) -> Self {
        let wish = Wish { buffer, rank, tag: Some(0), kind: 0 };
        Self { wish, slot: None, envelope: Envelope::default(), borrows: PhantomData }
    }
}
