//! The trait that training code is written against.

use cudarc::driver::{CudaView, CudaViewMut};
use dist_collectives::{Collectives, Communicator, Element, ReduceOp};

use crate::{NcclCommunicator, NcclError, Result};

impl Collectives for NcclCommunicator {
    type Buffer<'a, T: Element> = CudaView<'a, T>;
    type BufferMut<'a, T: Element> = CudaViewMut<'a, T>;
    type Error = NcclError;

    fn host(&self) -> &Communicator {
        self.host()
    }

    fn synchronize(&self) -> Result<()> {
        self.synchronize()
    }

    fn duplicate(&self) -> Result<Self> {
        self.duplicate()
    }

    fn split(&self, color: usize, key: usize) -> Result<Self> {
        self.split(color, key)
    }

    fn allreduce<T: Element>(&self, mut data: CudaViewMut<'_, T>, op: ReduceOp) -> Result<()> {
        self.allreduce(&mut data, op)
    }

    fn allreduce_many<T: Element>(&self, buffers: &mut [CudaViewMut<'_, T>], op: ReduceOp) -> Result<()> {
        buffers.iter_mut().fold(self.batch(), |batch, data| batch.allreduce(data, op)).run()
    }

    fn broadcast<T: Element>(&self, mut data: CudaViewMut<'_, T>, root: usize) -> Result<()> {
        self.broadcast(&mut data, root)
    }

    fn all_gather<T: Element>(&self, part: CudaView<'_, T>, mut whole: CudaViewMut<'_, T>) -> Result<()> {
        self.all_gather(&part, &mut whole)
    }

    fn reduce_scatter<T: Element>(
        &self,
        whole: CudaView<'_, T>,
        mut part: CudaViewMut<'_, T>,
        op: ReduceOp,
    ) -> Result<()> {
        self.reduce_scatter(&whole, &mut part, op)
    }

    fn all_to_all<T: Element>(&self, send: CudaView<'_, T>, mut recv: CudaViewMut<'_, T>) -> Result<()> {
        self.all_to_all(&send, &mut recv)
    }
}
