//! The trait that training code is written against.

use crate::{CollectiveError, Communicator, Element, ReduceOp};

/// Whole collectives on one kind of memory.
///
/// [`Communicator`] implements it on slices. A library for a device replaces whole collectives, not the moving of
/// bytes, so code that is generic over this trait runs on either. Each method is the `Communicator`'s of that name.
///
/// Only this workspace implements the trait, which may gain methods.
#[allow(missing_docs, reason = "each method is documented on `Communicator`")]
pub trait Collectives: Sized + Send + Sync + 'static {
    /// Elements that a call reads.
    type Buffer<'a, T: Element>;
    /// Elements that a call writes.
    type BufferMut<'a, T: Element>;
    /// Why a call failed.
    type Error: std::error::Error + From<CollectiveError> + Send + Sync + 'static;

    /// The same ranks on host memory, for barriers, names, counts and flags.
    fn host(&self) -> &Communicator;

    /// Waits until all calls so far have ended well. On a device, results are not to be trusted before that.
    fn synchronize(&self) -> Result<(), Self::Error>;

    fn duplicate(&self) -> Result<Self, Self::Error>;

    #[track_caller]
    fn split(&self, color: usize, key: usize) -> Result<Self, Self::Error>;

    #[track_caller]
    fn allreduce<T: Element>(&self, data: Self::BufferMut<'_, T>, op: ReduceOp) -> Result<(), Self::Error>;

    #[track_caller]
    fn allreduce_many<T: Element>(
        &self,
        buffers: &mut [Self::BufferMut<'_, T>],
        op: ReduceOp,
    ) -> Result<(), Self::Error>;

    #[track_caller]
    fn broadcast<T: Element>(&self, data: Self::BufferMut<'_, T>, root: usize) -> Result<(), Self::Error>;

    #[track_caller]
    fn all_gather<T: Element>(
        &self,
        part: Self::Buffer<'_, T>,
        whole: Self::BufferMut<'_, T>,
    ) -> Result<(), Self::Error>;

    #[track_caller]
    fn reduce_scatter<T: Element>(
        &self,
        whole: Self::Buffer<'_, T>,
        part: Self::BufferMut<'_, T>,
        op: ReduceOp,
    ) -> Result<(), Self::Error>;

    #[track_caller]
    fn all_to_all<T: Element>(
        &self,
        send: Self::Buffer<'_, T>,
        recv: Self::BufferMut<'_, T>,
    ) -> Result<(), Self::Error>;
}

impl Collectives for Communicator {
    type Buffer<'a, T: Element> = &'a [T];
    type BufferMut<'a, T: Element> = &'a mut [T];
    type Error = CollectiveError;

    fn host(&self) -> &Communicator {
        self
    }

    /// These calls block, so they have ended already.
    fn synchronize(&self) -> crate::Result<()> {
        Ok(())
    }

    fn duplicate(&self) -> crate::Result<Self> {
        Ok(self.duplicate())
    }

    fn split(&self, color: usize, key: usize) -> crate::Result<Self> {
        self.split(color, key)
    }

    fn allreduce<T: Element>(&self, data: &mut [T], op: ReduceOp) -> crate::Result<()> {
        self.allreduce(data, op)
    }

    fn allreduce_many<T: Element>(&self, buffers: &mut [&mut [T]], op: ReduceOp) -> crate::Result<()> {
        self.allreduce_many(buffers, op)
    }

    fn broadcast<T: Element>(&self, data: &mut [T], root: usize) -> crate::Result<()> {
        self.broadcast(data, root)
    }

    fn all_gather<T: Element>(&self, part: &[T], whole: &mut [T]) -> crate::Result<()> {
        self.all_gather(part, whole)
    }

    fn reduce_scatter<T: Element>(&self, whole: &[T], part: &mut [T], op: ReduceOp) -> crate::Result<()> {
        self.reduce_scatter(whole, part, op)
    }

    fn all_to_all<T: Element>(&self, send: &[T], recv: &mut [T]) -> crate::Result<()> {
        self.all_to_all(send, recv)
    }
}
