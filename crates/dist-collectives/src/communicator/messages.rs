//! Typed messages between two ranks. They have a channel of their own, outside the order of collective calls.

use std::fmt;

use dist_engine::Transfer;
use dist_transport::TransportError;

use super::Communicator;
use crate::{CollectiveError, Element, ElementType, Result};

impl Communicator {
    /// Sends `data` to rank `to`. A small message returns at once, and a large one waits for its receiver. Messages
    /// between two ranks keep their order. Any thread may send and receive, also during a collective call.
    #[track_caller]
    pub fn send<T: Element>(&self, data: &[T], to: usize) -> Result<()> {
        self.exchange(&mut [outgoing(data, to)])
    }

    /// Receives the next message of rank `from`. One of another type or length is an error, and stays queued.
    #[track_caller]
    pub fn recv<T: Element>(&self, data: &mut [T], from: usize) -> Result<()> {
        self.exchange(&mut [incoming(data, from)])
    }

    /// Like [`recv`](Self::recv), but resizes `data` to the message's length.
    #[track_caller]
    pub fn recv_uneven<T: Element>(&self, data: &mut Vec<T>, from: usize) -> Result<()> {
        // A message that does not fit stays queued, but another thread may take it before the next attempt.
        loop {
            match self.recv(data, from) {
                Err(CollectiveError::Transport(TransportError::SizeMismatch { actual, .. }))
                    if actual % size_of::<T>() == 0 =>
                {
                    self.resize(data, (actual / size_of::<T>()) as u128)?;
                }
                result => return result,
            }
        }
    }

    /// Sends and receives at once, so that ranks in a ring cannot block each other. If both peers are this rank, as in
    /// a ring of one, it copies.
    #[track_caller]
    pub fn sendrecv<T: Element>(&self, send: &[T], to: usize, recv: &mut [T], from: usize) -> Result<()> {
        if to != self.rank() || from != self.rank() {
            return self.exchange(&mut [outgoing(send, to), incoming(recv, from)]);
        }
        let (expected, actual) = (size_of_val(recv), size_of_val(send));
        if expected != actual {
            return Err(TransportError::SizeMismatch { rank: from, expected, actual }.into());
        }
        recv.copy_from_slice(send);
        Ok(())
    }

    /// Starts a list of sends and receives that progress together.
    pub fn batch(&self) -> Batch<'_> {
        Batch { communicator: self, transfers: Vec::new() }
    }

    #[track_caller]
    fn exchange(&self, transfers: &mut [Transfer<'_>]) -> Result<()> {
        let element = |kind: u8| ElementType::ALL.get(usize::from(kind)).copied();
        self.shared.messages.exchange(transfers, self.settings.timeout).map_err(|error| {
            if let TransportError::TypeMismatch { rank, expected, actual } = error
                && let (Some(expected), Some(actual)) = (element(expected), element(actual))
            {
                return CollectiveError::TypeMismatch { rank, expected, actual };
            }
            error.into()
        })
    }
}

fn outgoing<T: Element>(data: &[T], to: usize) -> Transfer<'_> {
    Transfer::send(to, bytemuck::cast_slice(data)).kind(T::TYPE as u8)
}

fn incoming<T: Element>(data: &mut [T], from: usize) -> Transfer<'_> {
    Transfer::recv(from, bytemuck::cast_slice_mut(data)).kind(T::TYPE as u8)
}

/// Sends and receives that progress together, so that their order cannot block two ranks. Those with the same peer and
/// direction keep their order.
///
/// A peer may be `None`, as at the edge of a grid. That transfer is left out, and its buffer is untouched.
#[must_use = "nothing is sent or received before `run`"]
pub struct Batch<'a> {
    communicator: &'a Communicator,
    transfers: Vec<Transfer<'a>>,
}

impl<'a> Batch<'a> {
    /// Adds a [`send`](Communicator::send).
    pub fn send<T: Element>(mut self, data: &'a [T], to: impl Into<Option<usize>>) -> Self {
        self.transfers.extend(to.into().map(|to| outgoing(data, to)));
        self
    }

    /// Adds a [`recv`](Communicator::recv).
    pub fn recv<T: Element>(mut self, data: &'a mut [T], from: impl Into<Option<usize>>) -> Self {
        self.transfers.extend(from.into().map(|from| incoming(data, from)));
        self
    }

    /// Returns when all are done.
    #[track_caller]
    pub fn run(mut self) -> Result<()> {
        self.communicator.exchange(&mut self.transfers)
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("transfers", &self.transfers.len()).finish_non_exhaustive()
    }
}
