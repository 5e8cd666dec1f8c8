//! From a method's arguments to calls that are safe to give NCCL.

#![allow(unsafe_code)]

use std::any;

use cudarc::driver::{CudaStream, DevicePtrMut};
use dist_collectives::{CollectiveError, ReduceOp};
use dist_transport::TransportError;

use super::NcclCommunicator;
use crate::call::{Call, Kind, reduction_code};
use crate::element::{is_float8, is_one_byte, type_code, type_name};
use crate::lease::Lease;
use crate::library::name_version;
use crate::{NcclError, Result, sys};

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
        // SAFETY: the call lies within its leases, which are on this GPU and this stream, and end after this. Like
        // cudarc's own copies, this trusts a `DevicePtrMut` to give the address of its `len` elements.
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
        self.stream_order.order(&self.stream, stand_in)?;
        // SAFETY: the stream passes this point only after its stand-in has.
        let launched = unsafe { self.session.launch(calls, stand_in) };
        launched.and(self.stream_order.order(stand_in, &self.stream).map_err(NcclError::from))
    }

    pub(super) fn collective(&self, request: Result<Request<'_>>) -> Result<()> {
        self.launch(request.inspect_err(|_| self.session.refuse())?)
    }

    pub(super) fn request_allreduce<'a, T: 'static>(
        &'a self,
        data: &'a mut impl DevicePtrMut<T>,
        op: ReduceOp,
    ) -> Result<Request<'a>> {
        let call = self.reducing(self.call::<T>(Kind::Allreduce, data.len())?, op)?;
        Ok(Request::within(call, self.lease(call, data)?))
    }

    pub(super) fn request_reduce<'a, T: 'static>(
        &'a self,
        data: &'a mut impl DevicePtrMut<T>,
        op: ReduceOp,
        root: usize,
    ) -> Result<Request<'a>> {
        let call = self.reducing(Call { rank: self.member(root)?, ..self.call::<T>(Kind::Reduce, data.len())? }, op)?;
        Ok(Request::within(call, self.lease(call, data)?))
    }

    pub(super) fn request_broadcast<'a, T: 'static>(
        &'a self,
        data: &'a mut impl DevicePtrMut<T>,
        root: usize,
    ) -> Result<Request<'a>> {
        let call = Call { rank: self.member(root)?, ..self.call::<T>(Kind::Broadcast, data.len())? };
        Ok(Request::within(call, self.lease(call, data)?))
    }

    pub(super) fn request_all_gather<'a, T: 'static>(
        &'a self,
        part: &'a mut impl DevicePtrMut<T>,
        whole: &'a mut impl DevicePtrMut<T>,
    ) -> Result<Request<'a>> {
        let call = self.call_on_shares::<T>(Kind::AllGather, whole.len(), part.len())?;
        Ok(Request::between(call, self.lease(call, part)?, self.lease(call, whole)?))
    }

    pub(super) fn request_all_gather_in_place<'a, T: 'static>(
        &'a self,
        whole: &'a mut impl DevicePtrMut<T>,
        counts: &[usize],
        requests: &mut Requests<'a>,
    ) -> Result<()> {
        self.check_counts("all_gather_in_place", "whole", whole.len(), counts)?;
        let call = self.call::<T>(Kind::AllGather, counts[0])?;
        let lease = self.lease(call, whole)?;
        let mut address = lease.address;
        requests.leases.push(lease);
        if counts.iter().all(|&count| count == call.count) {
            let input = address + (self.rank() * call.count * size_of::<T>()) as u64;
            requests.calls.push(Call { input, output: address, ..call });
            return Ok(());
        }
        for (rank, &count) in counts.iter().enumerate() {
            requests.calls.push(Call { kind: Kind::Broadcast, count, rank, input: address, output: address, ..call });
            address += (count * size_of::<T>()) as u64;
        }
        Ok(())
    }

    pub(super) fn request_reduce_scatter<'a, T: 'static>(
        &'a self,
        whole: &'a mut impl DevicePtrMut<T>,
        part: &'a mut impl DevicePtrMut<T>,
        op: ReduceOp,
    ) -> Result<Request<'a>> {
        let call = self.call_on_shares::<T>(Kind::ReduceScatter, whole.len(), part.len())?;
        let call = self.reducing(call, op)?;
        Ok(Request::between(call, self.lease(call, whole)?, self.lease(call, part)?))
    }

    pub(super) fn request_send<'a, T: 'static>(
        &'a self,
        data: &'a mut impl DevicePtrMut<T>,
        to: usize,
    ) -> Result<Request<'a>> {
        let call = Call { rank: self.peer(to)?, ..self.call::<T>(Kind::Send, data.len())? };
        Ok(Request::within(call, self.lease(call, data)?))
    }

    pub(super) fn request_recv<'a, T: 'static>(
        &'a self,
        data: &'a mut impl DevicePtrMut<T>,
        from: usize,
    ) -> Result<Request<'a>> {
        let call = Call { rank: self.peer(from)?, ..self.call::<T>(Kind::Recv, data.len())? };
        Ok(Request::within(call, self.lease(call, data)?))
    }

    /// Adds a send and a receive for each rank, this one included. Without counts, the shares are even.
    pub(super) fn request_all_to_all<'a, T: 'static>(
        &'a self,
        send: &'a mut impl DevicePtrMut<T>,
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
        self.check_counts(call.kind.name(), "send", send.len(), send_counts)?;
        self.check_counts(call.kind.name(), "recv", recv.len(), recv_counts)?;
        if let (sent, received) = (send_counts[self.rank()], recv_counts[self.rank()])
            && sent != received
        {
            return Err(
                self.invalid(call.kind.name(), format!("it sends itself {sent} elements, but receives {received}"))
            );
        }
        let request = Request::between(call, self.lease(call, send)?, self.lease(call, recv)?);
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

    fn call<T: 'static>(&self, kind: Kind, count: usize) -> Result<Call> {
        let unknown = || self.invalid(kind.name(), format!("NCCL has no {}", any::type_name::<T>()));
        let element = type_code::<T>().ok_or_else(unknown)?;
        Ok(Call { element, count, ..Call::new(kind) })
    }

    fn call_on_shares<T: 'static>(&self, kind: Kind, whole: usize, share: usize) -> Result<Call> {
        if share.checked_mul(self.world_size()) != Some(whole) {
            let reason = format!("{whole} elements are not {} shares of {share}", self.world_size());
            return Err(self.invalid(kind.name(), reason));
        }
        self.call::<T>(kind, share)
    }

    fn check_counts(&self, operation: &'static str, buffer: &str, len: usize, counts: &[usize]) -> Result<()> {
        let sum = counts.iter().try_fold(0usize, |sum, &count| sum.checked_add(count));
        if counts.len() == self.world_size() && sum == Some(len) {
            return Ok(());
        }
        let reason = format!("`{buffer}` has {len} elements, not {} shares of {counts:?}", self.world_size());
        Err(self.invalid(operation, reason))
    }

    fn lease<'a, T>(&'a self, call: Call, buffer: &'a mut impl DevicePtrMut<T>) -> Result<Lease<'a>> {
        self.check_gpu(call.kind.name(), buffer.stream())?;
        Ok(Lease::new(buffer, &self.stream, &self.stream_order)?)
    }

    pub(super) fn check_gpu(&self, operation: &'static str, stream: &CudaStream) -> Result<()> {
        let (theirs, ours) = (stream.context(), self.stream.context());
        if theirs == ours {
            return Ok(());
        }
        let reason = format!("its context on GPU {} is not NCCL's on GPU {}", theirs.ordinal(), ours.ordinal());
        Err(self.invalid(operation, reason))
    }

    /// All ranks give the same answer, since they have one version of NCCL and know each other's GPUs.
    fn reducing(&self, call: Call, op: ReduceOp) -> Result<Call> {
        let (version, (capability, owner)) = (self.library.version, self.session.oldest_gpu);
        let reason = match reduction_code(op) {
            None => "NCCL has no such reduction".to_owned(),
            Some(_) if is_float8(call.element) && version < sys::FLOAT8_VERSION => {
                let [found, needed] = [version, sys::FLOAT8_VERSION].map(name_version);
                format!("that needs NCCL {needed} or later, and this is {found}")
            }
            Some(_) if is_float8(call.element) && capability < 9 => {
                format!(
                    "that needs GPUs of compute capability 9.0 or later, and rank {owner} has one of {capability}.x"
                )
            }
            // NCCL scales a lone rank's floats with a kernel that it lacks for those of 8 bits.
            Some(sys::ncclAvg) if self.world_size() == 1 => return Ok(Call { op: sys::ncclSum, ..call }),
            // It would round 1/n and each term to 8 bits, and let a sum of integers wrap before it divides.
            Some(sys::ncclAvg) if is_one_byte(call.element) => {
                "NCCL would compute it in 8 bits, and be far off: convert to a wider type first".to_owned()
            }
            Some(op) => return Ok(Call { op, ..call }),
        };
        Err(NcclError::UnsupportedReduction { rank: self.job_rank(), element: type_name(call.element), op, reason })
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
