//! From a method's arguments to calls that are safe to give NCCL.

#![allow(unsafe_code)]

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};
use dist_collectives::{CollectiveError, Element, ReduceOp};
use dist_transport::TransportError;

use super::NcclCommunicator;
use crate::call::{Call, Kind, reduction_code, type_code};
use crate::lease::Lease;
use crate::{NcclError, Result};

/// A call with the buffers that it uses. Only this module makes one, and each call lies within its leases.
pub(super) struct Request<'a> {
    call: Call,
    leases: [Option<Lease<'a>>; 2],
}

impl<'a> Request<'a> {
    pub(super) fn barrier() -> Self {
        Self { call: Call::new(Kind::Barrier), leases: [None, None] }
    }

    fn within(call: Call, data: Lease<'a>) -> Self {
        Self { call: Call { input: data.address, output: data.address, ..call }, leases: [Some(data), None] }
    }

    fn between(call: Call, input: Lease<'a>, output: Lease<'a>) -> Self {
        let call = Call { input: input.address, output: output.address, ..call };
        Self { call, leases: [Some(input), Some(output)] }
    }
}

/// Requests that run as one group.
#[derive(Default)]
pub(super) struct Requests<'a> {
    calls: Vec<Call>,
    leases: Vec<Lease<'a>>,
}

impl<'a> Requests<'a> {
    pub(super) fn push(&mut self, request: Request<'a>) {
        self.calls.push(request.call);
        self.leases.extend(request.leases.into_iter().flatten());
    }
}

impl NcclCommunicator {
    pub(super) fn launch(&self, request: Request<'_>) -> Result<()> {
        // SAFETY: the call lies within its leases, which are on this GPU and this stream, and end after this.
        unsafe { self.launch_calls(&[request.call]) }
    }

    pub(super) fn launch_all(&self, requests: &Requests<'_>) -> Result<()> {
        // SAFETY: as in `launch`.
        unsafe { self.launch_calls(&requests.calls) }
    }

    /// # Safety
    ///
    /// As for `Session::launch` on this communicator's stream.
    unsafe fn launch_calls(&self, calls: &[Call]) -> Result<()> {
        let Some(stand_in) = &self.stand_in else {
            // SAFETY: the caller vouches for it.
            return unsafe { self.session.launch(calls, &self.stream) };
        };
        stand_in.join(&self.stream)?;
        // SAFETY: the stream passes this point only after its stand-in has.
        let launched = unsafe { self.session.launch(calls, stand_in) };
        launched.and(self.stream.join(stand_in).map_err(NcclError::from))
    }

    pub(super) fn collective(&self, request: Result<Request<'_>>) -> Result<()> {
        self.launch(request.inspect_err(|_| self.session.refuse())?)
    }

    pub(super) fn request_allreduce<'a, T: Element>(
        &'a self,
        data: &'a mut impl DevicePtrMut<T>,
        op: ReduceOp,
    ) -> Result<Request<'a>> {
        let call = Call { op: self.reduction(op)?, ..self.call::<T>(Kind::Allreduce, data.len())? };
        Ok(Request::within(call, self.write(call, data)?))
    }

    pub(super) fn request_reduce<'a, T: Element>(
        &'a self,
        data: &'a mut impl DevicePtrMut<T>,
        op: ReduceOp,
        root: usize,
    ) -> Result<Request<'a>> {
        let call =
            Call { op: self.reduction(op)?, rank: self.member(root)?, ..self.call::<T>(Kind::Reduce, data.len())? };
        Ok(Request::within(call, self.write(call, data)?))
    }

    pub(super) fn request_broadcast<'a, T: Element>(
        &'a self,
        data: &'a mut impl DevicePtrMut<T>,
        root: usize,
    ) -> Result<Request<'a>> {
        let call = Call { rank: self.member(root)?, ..self.call::<T>(Kind::Broadcast, data.len())? };
        Ok(Request::within(call, self.write(call, data)?))
    }

    pub(super) fn request_all_gather<'a, T: Element>(
        &'a self,
        part: &'a impl DevicePtr<T>,
        whole: &'a mut impl DevicePtrMut<T>,
    ) -> Result<Request<'a>> {
        let call = self.call_on_shares::<T>(Kind::AllGather, whole.len(), part.len())?;
        Ok(Request::between(call, self.read(call, part)?, self.write(call, whole)?))
    }

    pub(super) fn request_all_gather_in_place<'a, T: Element>(
        &'a self,
        whole: &'a mut impl DevicePtrMut<T>,
    ) -> Result<Request<'a>> {
        let call = self.call_on_shares::<T>(Kind::AllGather, whole.len(), whole.len() / self.world_size())?;
        let mut request = Request::within(call, self.write(call, whole)?);
        request.call.input += (self.rank() * call.count * size_of::<T>()) as u64;
        Ok(request)
    }

    pub(super) fn request_reduce_scatter<'a, T: Element>(
        &'a self,
        whole: &'a impl DevicePtr<T>,
        part: &'a mut impl DevicePtrMut<T>,
        op: ReduceOp,
    ) -> Result<Request<'a>> {
        let call = self.call_on_shares::<T>(Kind::ReduceScatter, whole.len(), part.len())?;
        let call = Call { op: self.reduction(op)?, ..call };
        Ok(Request::between(call, self.read(call, whole)?, self.write(call, part)?))
    }

    pub(super) fn request_send<'a, T: Element>(
        &'a self,
        data: &'a impl DevicePtr<T>,
        to: usize,
    ) -> Result<Request<'a>> {
        let call = Call { rank: self.peer(to)?, ..self.call::<T>(Kind::Send, data.len())? };
        Ok(Request::within(call, self.read(call, data)?))
    }

    pub(super) fn request_recv<'a, T: Element>(
        &'a self,
        data: &'a mut impl DevicePtrMut<T>,
        from: usize,
    ) -> Result<Request<'a>> {
        let call = Call { rank: self.peer(from)?, ..self.call::<T>(Kind::Recv, data.len())? };
        Ok(Request::within(call, self.write(call, data)?))
    }

    /// Adds a send and a receive for each rank, this one included. Without counts, the shares are even.
    pub(super) fn request_all_to_all<'a, T: Element>(
        &'a self,
        send: &'a impl DevicePtr<T>,
        recv: &'a mut impl DevicePtrMut<T>,
        counts: Option<[&[usize]; 2]>,
        requests: &mut Requests<'a>,
    ) -> Result<()> {
        let call = match counts {
            None => self.call_on_shares::<T>(Kind::AllToAll, recv.len(), send.len() / self.world_size())?,
            Some(_) => self.call::<T>(Kind::AllToAllUneven, 0)?,
        };
        let even = vec![call.count; self.world_size()];
        let [send_counts, recv_counts] = counts.unwrap_or([&even; 2]);
        for (name, counts, len) in [("send", send_counts, send.len()), ("recv", recv_counts, recv.len())] {
            let sum = counts.iter().try_fold(0usize, |sum, &count| sum.checked_add(count));
            if counts.len() != self.world_size() || sum != Some(len) {
                let reason = format!("`{name}` has {len} elements, not {} shares of {counts:?}", self.world_size());
                return Err(self.invalid(call.kind.name(), reason));
            }
        }
        if let (sent, received) = (send_counts[self.rank()], recv_counts[self.rank()])
            && sent != received
        {
            return Err(
                self.invalid(call.kind.name(), format!("it sends itself {sent} elements, but receives {received}"))
            );
        }
        let request = Request::between(call, self.read(call, send)?, self.write(call, recv)?);
        let Call { mut input, mut output, .. } = request.call;
        requests.push(request);
        for (rank, (&sent, &received)) in send_counts.iter().zip(recv_counts).enumerate() {
            let transfer = Call { rank, input, output, implied: counts.is_none() || rank == self.rank(), ..call };
            requests.calls.push(Call { kind: Kind::Send, count: sent, ..transfer });
            requests.calls.push(Call { kind: Kind::Recv, count: received, ..transfer });
            input += (sent * size_of::<T>()) as u64;
            output += (received * size_of::<T>()) as u64;
        }
        Ok(())
    }

    fn call<T: Element>(&self, kind: Kind, count: usize) -> Result<Call> {
        let element =
            type_code(T::TYPE).ok_or_else(|| self.invalid(kind.name(), format!("NCCL has no {}", T::TYPE)))?;
        Ok(Call { element, count, ..Call::new(kind) })
    }

    fn call_on_shares<T: Element>(&self, kind: Kind, whole: usize, share: usize) -> Result<Call> {
        if share.checked_mul(self.world_size()) != Some(whole) {
            let reason = format!("{whole} elements are not {} shares of {share}", self.world_size());
            return Err(self.invalid(kind.name(), reason));
        }
        self.call::<T>(kind, share)
    }

    fn read<'a, T>(&'a self, call: Call, buffer: &'a impl DevicePtr<T>) -> Result<Lease<'a>> {
        self.check_gpu(call.kind.name(), buffer.stream())?;
        Ok(Lease::read(buffer, &self.stream)?)
    }

    fn write<'a, T>(&'a self, call: Call, buffer: &'a mut impl DevicePtrMut<T>) -> Result<Lease<'a>> {
        self.check_gpu(call.kind.name(), buffer.stream())?;
        Ok(Lease::write(buffer, &self.stream)?)
    }

    pub(super) fn check_gpu(&self, operation: &'static str, stream: &CudaStream) -> Result<()> {
        let (theirs, ours) = (stream.context(), self.stream.context());
        if theirs == ours {
            return Ok(());
        }
        let reason = format!("its context on GPU {} is not NCCL's on GPU {}", theirs.ordinal(), ours.ordinal());
        Err(self.invalid(operation, reason))
    }

    fn reduction(&self, op: ReduceOp) -> Result<i32> {
        reduction_code(op).ok_or_else(|| NcclError::UnsupportedReduction { rank: self.job_rank(), op })
    }

    fn member(&self, rank: usize) -> Result<usize> {
        let world_size = self.world_size();
        if rank < world_size { Ok(rank) } else { Err(TransportError::InvalidRank { rank, world_size }.into()) }
    }

    fn peer(&self, rank: usize) -> Result<usize> {
        if rank == self.rank() { Err(TransportError::SelfSend { rank }.into()) } else { self.member(rank) }
    }

    fn invalid(&self, operation: &'static str, reason: String) -> NcclError {
        CollectiveError::InvalidArgument { rank: self.job_rank(), operation, reason }.into()
    }

    fn job_rank(&self) -> usize {
        self.host.backend().group().job_rank(self.rank())
    }
}
