//! Typed messages between two ranks. They have a channel of their own, outside the order of collective calls.

use std::fmt;

use dist_engine::Transfer;

use super::Communicator;
use super::envelope::{Source, Status, Tag, typed};
use crate::{Element, Result};

impl Communicator {
    /// Sends `data` to rank `to`, with the tag 0. A small message returns at once, and a large one waits for its
    /// receiver. Any thread may send and receive, also during a collective call, and a rank may send to itself.
    #[track_caller]
    pub fn send<T: Element>(&self, data: &[T], to: usize) -> Result<()> {
        self.send_tagged(data, to, 0)
    }

    /// Receives the next message of rank `from` with the tag 0. One of another type or length is an error, and stays
    /// queued.
    #[track_caller]
    pub fn recv<T: Element>(&self, data: &mut [T], from: usize) -> Result<()> {
        self.transfer(incoming(data, from.into(), 0.into())).map(drop)
    }

    /// Like [`recv`](Self::recv), but resizes `data` to the message's length.
    #[track_caller]
    pub fn recv_uneven<T: Element>(&self, data: &mut Vec<T>, from: usize) -> Result<()> {
        self.recv_uneven_tagged(data, from, 0).map(drop)
    }

    /// Like [`send`](Self::send), with a tag. Messages of one sender and one tag are received in the order of their sends.
    #[track_caller]
    pub fn send_tagged<T: Element>(&self, data: &[T], to: usize, tag: u32) -> Result<()> {
        self.transfer(outgoing(data, to, tag)).map(drop)
    }

    /// Like [`recv`](Self::recv), with a tag. The sender and the tag may each be [`Any`](crate::Any).
    ///
    /// Of several senders, each gets its turn. A receive from any rank fails once for each rank that is lost.
    #[track_caller]
    pub fn recv_tagged<T: Element>(
        &self,
        data: &mut [T],
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Status> {
        self.transfer(incoming(data, from.into(), tag.into()))
    }

    /// Like [`recv_tagged`](Self::recv_tagged), but resizes `data` to the message's length.
    #[track_caller]
    pub fn recv_uneven_tagged<T: Element>(
        &self,
        data: &mut Vec<T>,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Status> {
        self.transfer(incoming_uneven(data, from.into(), tag.into()))
    }

    /// Waits for a message that [`recv_tagged`](Self::recv_tagged) would take, describes it, and leaves it queued.
    #[track_caller]
    pub fn probe(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Status> {
        self.transfer(Transfer::probe(from.into().0).tag(tag.into().0))
    }

    /// Like [`probe`](Self::probe), but gives `None` in place of waiting.
    pub fn try_probe(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Option<Status>> {
        let found = self.shared.messages.try_probe(Transfer::probe(from.into().0).tag(tag.into().0));
        Ok(found.map_err(typed)?.map(Status::new))
    }

    /// Sends and receives at once, so that ranks in a ring cannot block each other.
    #[track_caller]
    pub fn sendrecv<T: Element>(&self, send: &[T], to: usize, recv: &mut [T], from: usize) -> Result<()> {
        let transfers = &mut [incoming(recv, from.into(), 0.into()), outgoing(send, to, 0)];
        self.shared.messages.exchange(transfers, self.settings.timeout).map_err(typed)
    }

    /// Starts a list of sends and receives that progress together.
    pub fn batch(&self) -> Batch<'_> {
        Batch { communicator: self, transfers: Vec::new(), tag: 0 }
    }

    #[inline]
    #[track_caller]
    fn transfer(&self, transfer: Transfer<'_>) -> Result<Status> {
        let mut transfers = [transfer];
        self.shared.messages.exchange(&mut transfers, self.settings.timeout).map_err(typed)?;
        Ok(Status::new(transfers[0].envelope()))
    }
}

pub(super) fn outgoing<T: Element>(data: &[T], to: usize, tag: u32) -> Transfer<'_> {
    Transfer::send(to, bytemuck::cast_slice(data)).kind(T::TYPE as u8).tag(Some(tag))
}

pub(super) fn incoming<T: Element>(data: &mut [T], from: Source, tag: Tag) -> Transfer<'_> {
    Transfer::recv(from.0, bytemuck::cast_slice_mut(data)).kind(T::TYPE as u8).tag(tag.0)
}

pub(super) fn incoming_uneven<T: Element>(data: &mut Vec<T>, from: Source, tag: Tag) -> Transfer<'_> {
    Transfer::recv_resized(from.0, data).kind(T::TYPE as u8).tag(tag.0)
}

/// Sends and receives that progress together, so that their order cannot block two ranks. Those with the same peer,
/// direction and tag keep their order.
///
/// A peer may be `None`, as at the edge of a grid. That transfer is left out, and its buffer is untouched.
#[must_use = "nothing is sent or received before `run`"]
pub struct Batch<'a> {
    communicator: &'a Communicator,
    transfers: Vec<Transfer<'a>>,
    tag: u32,
}

impl<'a> Batch<'a> {
    /// Adds a [`send`](Communicator::send).
    pub fn send<T: Element>(mut self, data: &'a [T], to: impl Into<Option<usize>>) -> Self {
        self.transfers.extend(to.into().map(|to| outgoing(data, to, self.tag)));
        self
    }

    /// Adds a [`recv`](Communicator::recv).
    pub fn recv<T: Element>(mut self, data: &'a mut [T], from: impl Into<Option<usize>>) -> Self {
        self.transfers.extend(from.into().map(|from| incoming(data, from.into(), self.tag.into())));
        self
    }

    /// Gives the sends and receives that are added from now on this tag. It begins as 0.
    pub fn tag(self, tag: u32) -> Self {
        Self { tag, ..self }
    }

    /// Returns when all are done.
    #[track_caller]
    pub fn run(mut self) -> Result<()> {
        let Communicator { shared, settings } = self.communicator;
        shared.messages.exchange(&mut self.transfers, settings.timeout).map_err(typed)
    }

    /// Begins all, runs `work` while they move, and returns its result when all are done.
    #[track_caller]
    pub fn run_during<R>(mut self, work: impl FnOnce() -> R) -> Result<R> {
        let Communicator { shared, settings } = self.communicator;
        let result =
            shared.messages.exchange_during(&mut self.transfers, settings.timeout, Some(work)).map_err(typed)?;
        Ok(result.expect("there was work"))
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("transfers", &self.transfers.len()).finish_non_exhaustive()
    }
}
