//! Which message a receive asks for, and which it got.

use dist_engine::Envelope;
use dist_transport::TransportError;

use crate::{CollectiveError, ElementType};

/// In place of a receive's sender or tag, takes any.
#[derive(Clone, Copy, Debug)]
pub struct Any;

/// The sender that a receive asks for: a rank, or [`Any`].
#[derive(Clone, Copy, Debug)]
pub struct Source(pub(super) Option<usize>);

/// The tag that a receive asks for: a `u32`, or [`Any`].
#[derive(Clone, Copy, Debug)]
pub struct Tag(pub(super) Option<u32>);

impl From<usize> for Source {
    fn from(rank: usize) -> Self {
        Self(Some(rank))
    }
}

impl From<Any> for Source {
    fn from(_: Any) -> Self {
        Self(None)
    }
}

impl From<u32> for Tag {
    fn from(tag: u32) -> Self {
        Self(Some(tag))
    }
}

impl From<Any> for Tag {
    fn from(_: Any) -> Self {
        Self(None)
    }
}

/// What is known of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The rank at its other end.
    pub rank: usize,
    /// The tag that it was sent with.
    pub tag: u32,
    /// The number of its elements.
    pub len: usize,
    /// Their type.
    pub element_type: ElementType,
}

fn element(kind: u8) -> Option<ElementType> {
    ElementType::ALL.get(usize::from(kind)).copied()
}

impl Status {
    #[inline]
    pub(super) fn new(Envelope { rank, tag, kind, len }: Envelope) -> Self {
        let element_type = element(kind).unwrap_or(ElementType::U8);
        Self { rank, tag, len: len >> element_type.size().trailing_zeros(), element_type }
    }
}

/// The error of a transfer, with its kinds as types.
#[cold]
pub(super) fn typed(error: TransportError) -> CollectiveError {
    if let TransportError::TypeMismatch { rank, expected, actual } = error
        && let (Some(expected), Some(actual)) = (element(expected), element(actual))
    {
        return CollectiveError::TypeMismatch { rank, expected, actual };
    }
    error.into()
}
