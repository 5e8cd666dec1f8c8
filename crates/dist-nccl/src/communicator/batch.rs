//! Calls that NCCL runs as one group.

use std::marker::PhantomData;

use cudarc::driver::DevicePtrMut;
use dist_collectives::ReduceOp;

use super::NcclCommunicator;
use super::request::{Request, Requests};
use crate::{NcclElement, Result};

/// Calls that all progress together, made by [`NcclCommunicator::batch`]. Each is the communicator's of that name.
///
/// All ranks must put the same collectives in a batch. If one call's arguments are refused, none is made.
#[must_use = "a batch does nothing until it is run"]
pub struct NcclBatch<'a> {
    comm: &'a NcclCommunicator,
    requests: Result<Requests<'a>>,
    is_collective: bool,
    /// Its buffers are already ordered on a stream, which may be this thread's own.
    _not_send: PhantomData<*const ()>,
}

#[allow(missing_docs, reason = "each method is documented on `NcclCommunicator`")]
impl<'a> NcclBatch<'a> {
    pub(super) fn new(comm: &'a NcclCommunicator) -> Self {
        Self { comm, requests: Ok(Requests::default()), is_collective: false, _not_send: PhantomData }
    }

    pub fn allreduce<T: NcclElement>(self, data: &'a mut impl DevicePtrMut<T>, op: ReduceOp) -> Self {
        self.collective().add(|comm| comm.request_allreduce(data, op))
    }

    pub fn reduce<T: NcclElement>(self, data: &'a mut impl DevicePtrMut<T>, op: ReduceOp, root: usize) -> Self {
        self.collective().add(|comm| comm.request_reduce(data, op, root))
    }

    pub fn broadcast<T: NcclElement>(self, data: &'a mut impl DevicePtrMut<T>, root: usize) -> Self {
        self.collective().add(|comm| comm.request_broadcast(data, root))
    }

    pub fn all_gather<T: NcclElement>(
        self,
        part: &'a mut impl DevicePtrMut<T>,
        whole: &'a mut impl DevicePtrMut<T>,
    ) -> Self {
        self.collective().add(|comm| comm.request_all_gather(part, whole))
    }

    pub fn all_gather_in_place<T: NcclElement>(self, whole: &'a mut impl DevicePtrMut<T>, counts: &[usize]) -> Self {
        self.collective().extend(|comm, requests| comm.request_all_gather_in_place(whole, counts, requests))
    }

    pub fn reduce_scatter<T: NcclElement>(
        self,
        whole: &'a mut impl DevicePtrMut<T>,
        part: &'a mut impl DevicePtrMut<T>,
        op: ReduceOp,
    ) -> Self {
        self.collective().add(|comm| comm.request_reduce_scatter(whole, part, op))
    }

    pub fn all_to_all<T: NcclElement>(
        self,
        send: &'a mut impl DevicePtrMut<T>,
        recv: &'a mut impl DevicePtrMut<T>,
    ) -> Self {
        self.collective().extend(|comm, requests| comm.request_all_to_all(send, recv, None, requests))
    }

    pub fn all_to_all_uneven<T: NcclElement>(
        self,
        send: &'a mut impl DevicePtrMut<T>,
        send_counts: &[usize],
        recv: &'a mut impl DevicePtrMut<T>,
        recv_counts: &[usize],
    ) -> Self {
        let counts = Some([send_counts, recv_counts]);
        self.collective().extend(|comm, requests| comm.request_all_to_all(send, recv, counts, requests))
    }

    pub fn send<T: NcclElement>(self, data: &'a mut impl DevicePtrMut<T>, to: usize) -> Self {
        self.add(|comm| comm.request_send(data, to))
    }

    pub fn recv<T: NcclElement>(self, data: &'a mut impl DevicePtrMut<T>, from: usize) -> Self {
        self.add(|comm| comm.request_recv(data, from))
    }

    /// Puts the calls on the stream.
    pub fn run(self) -> Result<()> {
        if self.requests.is_err() && self.is_collective {
            self.comm.session.refuse();
        }
        self.comm.launch_all(&self.requests?)
    }

    pub(super) fn collective(self) -> Self {
        Self { is_collective: true, ..self }
    }

    pub(super) fn add(self, request: impl FnOnce(&'a NcclCommunicator) -> Result<Request<'a>>) -> Self {
        self.extend(|comm, requests| request(comm).map(|request| requests.push(request)))
    }

    pub(super) fn extend(self, add: impl FnOnce(&'a NcclCommunicator, &mut Requests<'a>) -> Result<()>) -> Self {
        let requests = self.requests.and_then(|mut requests| add(self.comm, &mut requests).map(|()| requests));
        Self { requests, ..self }
    }
}
