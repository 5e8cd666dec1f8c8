//! Collectives on device slices.

mod batch;
mod generic;
mod request;

use std::fmt;
use std::sync::Arc;

pub use batch::NcclBatch;
use cudarc::driver::{CudaStream, DevicePtrMut};
use dist_collectives::{Communicator, ReduceOp};

use crate::lease::StreamOrder;
use crate::library::Library;
use crate::session::Session;
use crate::{NcclElement, Result};

/// NCCL's collectives among the ranks of an [`NcclBackend`](crate::NcclBackend), on cudarc's slices and views.
///
/// A call puts its work on the communicator's [`stream`](Self::stream) and returns. The buffers may then be used or
/// dropped at once: whatever cudarc does with them is ordered after that work. cudarc promises that only of work which
/// writes a buffer, so inputs are borrowed mutably too. They are never changed.
///
/// Every rank must make the same calls in the same order, and that across all communicators of a GPU. Calls are
/// compared in the background, so a mismatch, a lost rank or an error of NCCL's is returned by a *later* call. It ends
/// the work on the stream, leaves unspecified bytes in the buffers, and fails the host's group too. So call
/// [`synchronize`](Self::synchronize) before a result leaves the GPU.
///
/// A clone is another handle on the same order of calls. Dropping the last one waits for the calls under way.
#[derive(Clone)]
pub struct NcclCommunicator {
    session: Arc<Session>,
    host: Communicator,
    library: &'static Library,
    stream: Arc<CudaStream>,
    stream_order: Arc<StreamOrder>,
    /// Takes the place of the per-thread stream, which is another one on the thread that NCCL launches from. Making it
    /// also turns on cudarc's events, which protect a buffer that moves to another thread.
    stand_in: Option<Arc<CudaStream>>,
}

impl NcclCommunicator {
    pub(crate) fn start(
        host: Communicator,
        library: &'static Library,
        stream: Arc<CudaStream>,
        parent: Option<&Session>,
    ) -> Result<Self> {
        let (stand_in, stream_order) = (stand_in_for(&stream)?, Arc::new(StreamOrder::new(stream.context())?));
        let session = Arc::new(Session::start(&host, library, stand_in.as_ref().unwrap_or(&stream), parent)?);
        Ok(Self { session, host, library, stream_order, stand_in, stream })
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.host.rank()
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.host.world_size()
    }

    /// The same ranks on host memory.
    pub fn host(&self) -> &Communicator {
        &self.host
    }

    /// The stream that calls are put on.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// A handle that puts its calls on another stream of the same GPU.
    pub fn with_stream(&self, stream: Arc<CudaStream>) -> Result<Self> {
        self.check_gpu("with_stream", &stream)?;
        Ok(Self { stand_in: stand_in_for(&stream)?, stream, ..self.clone() })
    }

    /// Replaces `data` with the element-wise reduction of all ranks'.
    pub fn allreduce<T: NcclElement>(&self, data: &mut impl DevicePtrMut<T>, op: ReduceOp) -> Result<()> {
        self.collective(self.request_allreduce(data, op))
    }

    /// Replaces `root`'s `data` with the element-wise reduction of all ranks'. The others' stays as it is.
    pub fn reduce<T: NcclElement>(&self, data: &mut impl DevicePtrMut<T>, op: ReduceOp, root: usize) -> Result<()> {
        self.collective(self.request_reduce(data, op, root))
    }

    /// Replaces `data` with `root`'s.
    pub fn broadcast<T: NcclElement>(&self, data: &mut impl DevicePtrMut<T>, root: usize) -> Result<()> {
        self.collective(self.request_broadcast(data, root))
    }

    /// Fills `whole` with every rank's `part`, in rank order.
    pub fn all_gather<T: NcclElement>(
        &self,
        part: &mut impl DevicePtrMut<T>,
        whole: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        self.collective(self.request_all_gather(part, whole))
    }

    /// An [`all_gather`](Self::all_gather) in which each rank's share already lies in its `whole`. `counts` holds every
    /// rank's length, and is the same on all. Unequal shares take a broadcast each, in one group.
    pub fn all_gather_in_place<T: NcclElement>(
        &self,
        whole: &mut impl DevicePtrMut<T>,
        counts: &[usize],
    ) -> Result<()> {
        self.batch().all_gather_in_place(whole, counts).run()
    }

    /// Fills `part` with this rank's share of the element-wise reduction of all ranks' `whole`.
    pub fn reduce_scatter<T: NcclElement>(
        &self,
        whole: &mut impl DevicePtrMut<T>,
        part: &mut impl DevicePtrMut<T>,
        op: ReduceOp,
    ) -> Result<()> {
        self.collective(self.request_reduce_scatter(whole, part, op))
    }

    /// Sends the r-th share of `send` to rank r, and fills the r-th share of `recv` from it.
    pub fn all_to_all<T: NcclElement>(
        &self,
        send: &mut impl DevicePtrMut<T>,
        recv: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        self.batch().all_to_all(send, recv).run()
    }

    /// As [`all_to_all`](Self::all_to_all), with each share's length given. A share may be empty.
    ///
    /// Ranks that do not know what they will receive can learn it from an `all_to_all` of the counts on the
    /// [`host`](Self::host).
    pub fn all_to_all_uneven<T: NcclElement>(
        &self,
        send: &mut impl DevicePtrMut<T>,
        send_counts: &[usize],
        recv: &mut impl DevicePtrMut<T>,
        recv_counts: &[usize],
    ) -> Result<()> {
        self.batch().all_to_all_uneven(send, send_counts, recv, recv_counts).run()
    }

    /// Sends `data` to a rank. The stream waits until that rank receives, so two ranks that both send need
    /// [`sendrecv`](Self::sendrecv) or a [`batch`](Self::batch).
    pub fn send<T: NcclElement>(&self, data: &mut impl DevicePtrMut<T>, to: usize) -> Result<()> {
        self.launch(self.request_send(data, to)?)
    }

    /// Fills `data` with what a rank sends next, which must have its type and length.
    pub fn recv<T: NcclElement>(&self, data: &mut impl DevicePtrMut<T>, from: usize) -> Result<()> {
        self.launch(self.request_recv(data, from)?)
    }

    /// Sends and receives at once, as a ring needs.
    pub fn sendrecv<T: NcclElement>(
        &self,
        send: &mut impl DevicePtrMut<T>,
        to: usize,
        recv: &mut impl DevicePtrMut<T>,
        from: usize,
    ) -> Result<()> {
        self.batch().send(send, to).recv(recv, from).run()
    }

    /// Starts a list of calls that NCCL runs as one group.
    pub fn batch(&self) -> NcclBatch<'_> {
        NcclBatch::new(self)
    }

    /// Waits until all calls so far have ended and are known to match the other ranks', and then for the stream.
    /// A send is compared by its receiver, so its sender learns of a mismatch only from a [`barrier`](Self::barrier).
    pub fn synchronize(&self) -> Result<()> {
        self.session.settle()?;
        Ok(self.stream.synchronize()?)
    }

    /// Returns once every rank has called it, and all their earlier calls have ended.
    pub fn barrier(&self) -> Result<()> {
        self.synchronize()?;
        self.launch(request::Request::barrier())?;
        self.session.settle()
    }

    /// A communicator of the same ranks and stream, with an order of calls of its own. Collective.
    ///
    /// Like any second communicator of a process, it needs NCCL 2.27.
    pub fn duplicate(&self) -> Result<Self> {
        self.barrier()?;
        Self::start(self.host.duplicate(), self.library, self.stream.clone(), Some(&self.session))
    }

    /// A communicator of the ranks that passed the same `color`, numbered by `key`, and then by rank. Collective.
    ///
    /// It outlives a failure of other ranks, but its own failure is this communicator's too. It needs NCCL 2.27.
    pub fn split(&self, color: usize, key: usize) -> Result<Self> {
        // Starting NCCL may wait for the whole GPU, so no call may be under way there that needs another rank.
        self.barrier()?;
        Self::start(self.host.split(color, key)?, self.library, self.stream.clone(), Some(&self.session))
    }
}

fn stand_in_for(stream: &CudaStream) -> Result<Option<Arc<CudaStream>>> {
    let context = stream.context();
    Ok((*stream == *context.per_thread_stream()).then(|| context.new_stream()).transpose()?)
}

impl fmt::Debug for NcclCommunicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NcclCommunicator")
            .field("rank", &self.rank())
            .field("world_size", &self.world_size())
            .field("gpu", &self.stream.context().ordinal())
            .finish_non_exhaustive()
    }
}
