//! A message that has begun to arrive.
#![allow(unsafe_code)]

use super::transfer::Envelope;

/// The message whose pieces are being read.
pub(super) struct Incoming {
    pub envelope: Envelope,
    pub moved: usize,
    pub target: Target,
}

pub(super) enum Target {
    Slot(usize, Destination),
    Heap(Vec<u8>),
}

/// A receive's buffer, once it has the message's length.
#[derive(Clone, Copy)]
pub(super) struct Destination(pub *mut [u8]);

// SAFETY: it stands for a unique reference.
unsafe impl Send for Destination {}

impl Incoming {
    /// The receive that it goes to.
    pub(super) fn slot(&self) -> Option<usize> {
        if let Target::Slot(slot, _) = self.target { Some(slot) } else { None }
    }
}
