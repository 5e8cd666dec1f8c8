//! candle's CUDA tensors as NCCL's buffers, without a copy.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::Range;

use candle_core::cuda_backend::CudaStorageSlice;
use candle_core::{CpuStorage, CudaStorage, Device, InplaceOp1, Layout};
use dist_collectives::{Communicator, Element};
use dist_engine::CallSite;
use dist_nccl::cudarc::driver::CudaViewMut;
use dist_nccl::{NcclError, gpu_ordinal, training_backend};

use super::comm::{Exclusive, Shared, misplaced};
use super::{DeviceSeed, TensorBuffer};
use crate::agree::if_all_succeed;
use crate::{DdpError, Result};

/// Gives this rank its GPU as a candle device, and the communicator to train on it with. Collective.
///
/// The communicator has the ranks of `comm`, and carries host memory as that does. A [`Ddp`](crate::candle::Ddp) made
/// from it sends the tensors of that device through NCCL. Where that does not start on every rank, or is older than
/// 2.27, they go through host memory, with a warning; or with `DIST_NCCL=1`, this fails. NCCL cannot encrypt, so a job
/// of several hosts takes it only with `DIST_ENCRYPT=0` or `DIST_NCCL=1`.
///
/// Each rank's device draws other random numbers.
#[track_caller]
pub fn cuda(comm: &Communicator) -> Result<(Device, Communicator)> {
    let _call = CallSite::enter("cuda");
    let own = || {
        // Unlike `Device::new_cuda`, this has a stream that is the same on every thread.
        let device = Device::new_cuda_with_stream(gpu_ordinal(&**comm.backend())?)?;
        DeviceSeed::default().turn(&device, comm.job_rank() as u64)?;
        // A stream of its own lets NCCL work while candle computes. In candle's context, cudarc orders the two.
        let stream = device.as_cuda_device()?.cuda_stream().context().new_stream().map_err(NcclError::from)?;
        Ok((device, stream))
    };
    let (device, stream) = if_all_succeed(comm, own())?;
    Ok((device, Communicator::new(training_backend(comm.backend(), stream)?)))
}

/// Evaluates `$body` with `$slice` as the `CudaSlice` in a `CudaStorageSlice`.
macro_rules! with_slice {
    ($storage:expr, $slice:ident => $body:expr) => {
        with_slice!($storage, $slice => $body, U8 U32 I32 I64 F16 BF16 F32 F64)
    };
    ($storage:expr, $slice:ident => $body:expr, $($variant:ident)*) => {
        match $storage {
            $(CudaStorageSlice::$variant($slice) => $body,)*
            _ => None,
        }
        .ok_or_else(|| DdpError::invalid("a buffer does not lie within a tensor of a supported type"))
    };
}

/// Where `buffer` lies in its tensor's storage, in elements of `T`, which is its own type or `u8`.
fn place<T>(buffer: &TensorBuffer, layout: &Layout) -> Range<usize> {
    let (tensor, range) = buffer.parts();
    let in_t = |index: usize| (layout.start_offset() + index) * tensor.dtype().size_in_bytes() / size_of::<T>();
    in_t(range.start)..in_t(range.end)
}

type Borrower<'a, T> = dyn FnMut(Vec<Exclusive<'_, T>>) -> Result<()> + 'a;

/// Memory is lent only inside a closure, so holding several buffers at once takes a nested call for each.
pub(super) fn lend<T: Element>(
    rest: &[TensorBuffer],
    lent: Vec<Exclusive<'_, T>>,
    call: &mut Borrower<T>,
) -> Result<()> {
    let Some((next, rest)) = rest.split_first() else { return call(lent) };
    with_view_mut(next, |view| {
        let mut lent = lent;
        lent.push(Exclusive::Gpu(view));
        lend(rest, lent, call)
    })
}

pub(super) fn lend_pair<T: Element>(
    input: &TensorBuffer,
    output: &TensorBuffer,
    call: impl for<'a> FnOnce(Shared<'a, T>, Exclusive<'a, T>) -> Result<()>,
) -> Result<()> {
    with_view_mut(input, |input| with_view_mut(output, |output| call(Shared::Gpu(input), Exclusive::Gpu(output))))
}

fn with_view_mut<T: Element>(buffer: &TensorBuffer, work: impl FnOnce(CudaViewMut<'_, T>) -> Result<()>) -> Result<()> {
    let lend = |storage: &mut CudaStorage, layout: &Layout| {
        let Range { start, end } = place::<T>(buffer, layout);
        // SAFETY: any bytes are an `Element` and an element of the tensor's own type, an allocation is aligned for all of
        // those, and `transmute_mut` checks the length.
        let mut whole: CudaViewMut<T> = with_slice!(&mut storage.slice, slice => unsafe { slice.transmute_mut(end) })?;
        work(whole.slice_mut(start..))
    };
    Ok(buffer.parts().0.inplace_op1(&Borrow(Cell::new(Some(lend))))?)
}

/// An operation in place is candle's only way to a tensor's mutable storage.
struct Borrow<F>(Cell<Option<F>>);

impl<F: FnOnce(&mut CudaStorage, &Layout) -> Result<()>> InplaceOp1 for Borrow<F> {
    fn name(&self) -> &'static str {
        "dist-borrow"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        Err(misplaced().into())
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, layout: &Layout) -> candle_core::Result<()> {
        let lend = self.0.take().ok_or_else(|| DdpError::invalid("candle ran an operation in place twice"))?;
        Ok(lend(storage, layout)?)
    }
}
