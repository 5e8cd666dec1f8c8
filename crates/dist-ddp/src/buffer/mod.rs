//! What the core needs of a framework's tensors, and the collectives on them.

pub(crate) mod arithmetic;
mod heap;
mod host;
mod staging;

use std::ops::Range;

use dist_collectives::{Collectives, Communicator, Element, ElementType, ReduceOp};
pub use heap::{Heap, Memory};
pub use host::HostBuffer;
pub(crate) use staging::Staging;

use crate::{DdpError, Result};

type Shared<'a, B, T> = <<B as Buffer>::Comm as Collectives>::Buffer<'a, T>;
type Exclusive<'a, B, T> = <<B as Buffer>::Comm as Collectives>::BufferMut<'a, T>;

/// A handle on a flat run of numbers, in memory that [`Buffer::Comm`] can send. Clones and slices share the memory.
///
/// [`HostBuffer`] implements it for the CPU, and only this crate may add others. Two buffers of one call never share
/// their memory, and those of an element-wise operation are equally long.
#[allow(clippy::len_without_is_empty)]
pub trait Buffer: Clone + Send + Sync + 'static {
    /// The collectives that work on this kind of memory.
    type Comm: Collectives<Error: Into<DdpError>>;

    /// Collectives on the same memory as those of `comm`, among the ranks of `host`. Collective on `host`.
    #[doc(hidden)]
    fn reconnect(comm: &Self::Comm, host: &Communicator) -> Result<Self::Comm>;

    /// Zeros where `comm` can reach them. The core ignores the shape, but a framework's tensor may want it.
    #[doc(hidden)]
    fn zeros(comm: &Self::Comm, element_type: ElementType, shape: &[usize]) -> Result<Self>;
    /// Elements of any value in `staging`, for a collective to send from, or `None` if they are better elsewhere.
    #[doc(hidden)]
    fn staged(comm: &Self::Comm, staging: &Staging, element_type: ElementType, len: usize) -> Result<Option<Self>>;
    /// The number of elements.
    fn len(&self) -> usize;
    /// The elements' type.
    fn element_type(&self) -> ElementType;
    /// Some of the elements, without a copy.
    fn slice(&self, range: Range<usize>) -> Self;

    /// Overwrites the elements. The types may differ if both are floats.
    fn copy_from(&self, source: &Self) -> Result<()>;
    /// Adds `factor * other`. The types are floats, and may differ.
    fn add_scaled(&self, factor: f64, other: &Self) -> Result<()>;
    /// Multiplies floats by `factor`.
    fn scale(&self, factor: f64) -> Result<()>;
    /// The square of the L2 norm of floats.
    fn sum_of_squares(&self) -> Result<f64>;

    /// The sum of the buffers' [`sum_of_squares`](Self::sum_of_squares), for which a device waits only once.
    #[doc(hidden)]
    fn total_of_squares(buffers: &[Self]) -> Result<f64> {
        buffers.iter().map(Self::sum_of_squares).sum()
    }

    /// Shows the elements' bytes in host memory, aligned for their type.
    fn read<R>(&self, look: impl FnOnce(&[u8]) -> R) -> Result<R>;
    /// Lets the elements' bytes be changed in host memory, aligned for their type.
    fn write<R>(&self, change: impl FnOnce(&mut [u8]) -> R) -> Result<R>;

    /// Lends buffers to a collective that works in place. `T` is their type, or `u8`.
    #[doc(hidden)]
    fn lend<T: Element>(buffers: &[Self], call: impl FnMut(Vec<Exclusive<'_, Self, T>>) -> Result<()>) -> Result<()>;
    /// Lends a collective its input and its output. `T` is their type, or `u8`.
    #[doc(hidden)]
    fn lend_pair<T: Element>(
        input: &Self,
        output: &Self,
        call: impl for<'a> FnOnce(Shared<'a, Self, T>, Exclusive<'a, Self, T>) -> Result<()>,
    ) -> Result<()>;
}

/// Evaluates `$body` with `$T` as the float type that `$element_type` names.
macro_rules! with_float {
    ($element_type:expr, $T:ident => $body:expr) => {
        $crate::buffer::with_float!($element_type, $T => $body,
            F16 dist_collectives::f16, BF16 dist_collectives::bf16, F32 f32, F64 f64)
    };
    ($element_type:expr, $T:ident => $body:expr, $($variant:ident $float:ty),*) => {
        match $element_type {
            $(dist_collectives::ElementType::$variant => {
                type $T = $float;
                $body
            })*
            other => Err($crate::DdpError::invalid(format!("expected floats, not {other}"))),
        }
    };
}
pub(crate) use with_float;

/// A new buffer with the elements of `source` as `element_type`.
pub(crate) fn converted<B: Buffer>(comm: &B::Comm, source: &B, element_type: ElementType) -> Result<B> {
    let copy = B::zeros(comm, element_type, &[source.len()])?;
    copy.copy_from(source)?;
    Ok(copy)
}

/// The type in which a parameter's gradients add up and travel: half precision would lose the small ones.
pub(crate) fn gradient_type(element_type: ElementType) -> ElementType {
    if element_type == ElementType::F64 { ElementType::F64 } else { ElementType::F32 }
}

pub(crate) fn is_finite<B: Buffer>(buffer: &B) -> Result<bool> {
    Ok(!buffer.element_type().is_float() || buffer.sum_of_squares()?.is_finite())
}

pub(crate) fn checksum<B: Buffer>(buffer: &B) -> Result<u32> {
    buffer.read(crc32fast::hash)
}

/// The elements of floats, on the host.
pub(crate) fn widened<B: Buffer>(buffer: &B) -> Result<Vec<f64>> {
    use arithmetic::Float;
    with_float!(buffer.element_type(), T => {
        buffer.read(|bytes| bytemuck::cast_slice::<_, T>(bytes).iter().map(|x| x.widen()).collect())
    })
}

/// Reduces buffers of one type in place, in one call.
pub(crate) fn allreduce<B: Buffer>(comm: &B::Comm, buffers: &[B], op: ReduceOp) -> Result<()> {
    let Some(first) = buffers.first() else { return Ok(()) };
    with_float!(first.element_type(), T => {
        B::lend::<T>(buffers, |mut lent| comm.allreduce_many::<T>(&mut lent, op).map_err(Into::into))
    })
}

pub(crate) fn reduce_scatter_mean<B: Buffer>(comm: &B::Comm, whole: &B, part: &B) -> Result<()> {
    with_float!(whole.element_type(), T => B::lend_pair::<T>(whole, part, |whole, part| {
        comm.reduce_scatter::<T>(whole, part, ReduceOp::Mean).map_err(Into::into)
    }))
}

pub(crate) fn all_gather<B: Buffer>(comm: &B::Comm, part: &B, whole: &B) -> Result<()> {
    B::lend_pair::<u8>(part, whole, |part, whole| comm.all_gather::<u8>(part, whole).map_err(Into::into))
}

pub(crate) fn broadcast<B: Buffer>(comm: &B::Comm, buffer: &B, root: usize) -> Result<()> {
    B::lend::<u8>(std::slice::from_ref(buffer), |lent| {
        lent.into_iter().try_for_each(|bytes| comm.broadcast::<u8>(bytes, root).map_err(Into::into))
    })
}
