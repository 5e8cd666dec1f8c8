//! The collectives of training on GPU memory, through the host's.

use std::sync::Arc;

use cudarc::driver::CudaViewMut;
use dist_collectives::{Collectives, Communicator, Element, ReduceOp};
use dist_engine::Group;
use dist_transport::Backend;

use crate::staging::{Directions, in_one_piece, round_trip};
use crate::{NcclError, Result};

/// A host backend whose ranks have agreed to do without NCCL.
pub struct StagedBackend(pub(crate) Arc<dyn Backend>);

impl Backend for StagedBackend {
    fn group(&self) -> &Group {
        self.0.group()
    }
}

/// Each call returns once its result is on the GPU.
#[derive(Clone)]
pub struct StagedCommunicator(pub Communicator);

impl Collectives for StagedCommunicator {
    type Buffer<'a, T: Element> = CudaViewMut<'a, T>;
    type BufferMut<'a, T: Element> = CudaViewMut<'a, T>;
    type Error = NcclError;

    fn host(&self) -> &Communicator {
        &self.0
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn duplicate(&self) -> Result<Self> {
        Ok(Self(self.0.duplicate()))
    }

    fn split(&self, color: usize, key: usize) -> Result<Self> {
        Ok(Self(self.0.split(color, key)?))
    }

    fn allreduce<T: Element>(&self, mut data: CudaViewMut<'_, T>, op: ReduceOp) -> Result<()> {
        round_trip(&self.0, &mut data, Directions { down: true, up: true }, |piece| self.0.allreduce(piece, op))
    }

    fn allreduce_many<T: Element>(&self, buffers: &mut [CudaViewMut<'_, T>], op: ReduceOp) -> Result<()> {
        buffers.iter_mut().try_for_each(|data| self.allreduce(data.slice_mut(..), op))
    }

    fn broadcast<T: Element>(&self, mut data: CudaViewMut<'_, T>, root: usize) -> Result<()> {
        let is_root = self.0.rank() == root;
        round_trip(&self.0, &mut data, Directions { down: is_root, up: !is_root }, |piece| {
            self.0.broadcast(piece, root)
        })
    }

    fn all_gather<T: Element>(&self, mut part: CudaViewMut<'_, T>, mut whole: CudaViewMut<'_, T>) -> Result<()> {
        in_one_piece(&self.0, (&mut part, &mut whole), |part, whole| self.0.all_gather(part, whole))
    }

    fn reduce_scatter<T: Element>(
        &self,
        mut whole: CudaViewMut<'_, T>,
        mut part: CudaViewMut<'_, T>,
        op: ReduceOp,
    ) -> Result<()> {
        in_one_piece(&self.0, (&mut whole, &mut part), |whole, part| self.0.reduce_scatter(whole, part, op))
    }

    fn all_to_all<T: Element>(&self, mut send: CudaViewMut<'_, T>, mut recv: CudaViewMut<'_, T>) -> Result<()> {
        in_one_piece(&self.0, (&mut send, &mut recv), |send, recv| self.0.all_to_all(send, recv))
    }
}
