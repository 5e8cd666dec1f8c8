//! Calls on any of the host's `Element` types, and the trait that training code is written against.

use cudarc::driver::{CudaViewMut, DevicePtrMut};
use dist_collectives::{Collectives, Communicator, Element, ReduceOp};

use crate::{NcclCommunicator, NcclError, Result};

impl NcclCommunicator {
    pub(crate) fn allreduce_element<T: Element>(&self, data: &mut impl DevicePtrMut<T>, op: ReduceOp) -> Result<()> {
        self.collective(self.request_allreduce(data, op))
    }

    pub(crate) fn broadcast_element<T: Element>(&self, data: &mut impl DevicePtrMut<T>, root: usize) -> Result<()> {
        self.collective(self.request_broadcast(data, root))
    }
}

impl Collectives for NcclCommunicator {
    type Buffer<'a, T: Element> = CudaViewMut<'a, T>;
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
        self.allreduce_element(&mut data, op)
    }

    fn allreduce_many<T: Element>(&self, buffers: &mut [CudaViewMut<'_, T>], op: ReduceOp) -> Result<()> {
        let batch = self.batch().collective();
        buffers.iter_mut().fold(batch, |batch, data| batch.add(|comm| comm.request_allreduce(data, op))).run()
    }

    fn broadcast<T: Element>(&self, mut data: CudaViewMut<'_, T>, root: usize) -> Result<()> {
        self.broadcast_element(&mut data, root)
    }

    fn all_gather<T: Element>(&self, mut part: CudaViewMut<'_, T>, mut whole: CudaViewMut<'_, T>) -> Result<()> {
        self.collective(self.request_all_gather(&mut part, &mut whole))
    }

    fn reduce_scatter<T: Element>(
        &self,
        mut whole: CudaViewMut<'_, T>,
        mut part: CudaViewMut<'_, T>,
        op: ReduceOp,
    ) -> Result<()> {
        self.collective(self.request_reduce_scatter(&mut whole, &mut part, op))
    }

    fn all_to_all<T: Element>(&self, mut send: CudaViewMut<'_, T>, mut recv: CudaViewMut<'_, T>) -> Result<()> {
        let (batch, send, recv) = (self.batch().collective(), &mut send, &mut recv);
        batch.extend(|comm, requests| comm.request_all_to_all(send, recv, None, requests)).run()
    }
}
