//! Tensors on any device as the core's buffers.
//!
//! On the CPU, everything is [`HostBuffer`]'s. On a GPU, arithmetic is made of candle's operations and collectives are
//! NCCL's, if it has started; only `read` and `write`, for checkpoints and checks, copy to the host.

mod arithmetic;
mod comm;
#[cfg(feature = "cuda")]
mod cuda;
mod memory;
mod seed;

use std::ops::Range;

pub(super) use arithmetic::{assign, differ};
use candle_core::{Device, Shape, Tensor, Var};
pub(super) use comm::DeviceComm;
use comm::{Exclusive, Shared};
#[cfg(feature = "cuda")]
pub use cuda::cuda;
use dist_collectives::{Collectives, Communicator, Element, ElementType};

pub(super) use memory::{dtype, element_type, fresh_variable};
pub(super) use seed::DeviceSeed;

use crate::buffer::Staging;
use crate::{Buffer, HostBuffer, Memory, Result};

#[derive(Clone, Debug)]
pub(super) struct TensorBuffer(pub(super) HostBuffer<Tensor>);

/// A buffer on the memory of `tensor`, which must be contiguous.
pub(super) fn buffer_of(tensor: &Tensor) -> Result<TensorBuffer> {
    memory::offsets(tensor.layout())?;
    Ok(TensorBuffer(HostBuffer::new(tensor.clone(), element_type(tensor.dtype())?, tensor.elem_count())))
}

/// A tensor on the memory of `buffer`, outside any graph.
pub(super) fn tensor_of(buffer: &TensorBuffer, shape: impl Into<Shape>) -> Result<Tensor> {
    let (memory, range) = buffer.parts();
    Ok(memory.detach().flatten_all()?.narrow(0, range.start, range.len())?.reshape(shape.into())?)
}

impl TensorBuffer {
    /// The tensor, and which of its elements this buffer covers.
    pub(super) fn parts(&self) -> (&Tensor, Range<usize>) {
        self.0.parts()
    }

    fn is_on_cpu(&self) -> bool {
        self.0.is_staged() || self.parts().0.device().is_cpu()
    }

    pub(super) fn flat(&self) -> Result<Tensor> {
        tensor_of(self, self.len())
    }

    /// A copy on the CPU. Of a view, candle would bring over all the memory behind it.
    fn fetch(&self) -> Result<Tensor> {
        match self.len() {
            0 => <Tensor as Memory>::zeros(self.element_type(), &[0]),
            _ => Ok(self.flat()?.force_contiguous()?.to_device(&Device::Cpu)?),
        }
    }
}

impl Buffer for TensorBuffer {
    type Comm = DeviceComm;

    fn reconnect(comm: &DeviceComm, host: &Communicator) -> Result<DeviceComm> {
        DeviceComm::start(host, &comm.device)
    }

    /// A variable, for the reason that `Memory::zeros` gives.
    fn zeros(comm: &DeviceComm, element_type: ElementType, shape: &[usize]) -> Result<Self> {
        let tensor = Var::zeros(shape, dtype(element_type)?, &comm.device)?.into_inner();
        Ok(Self(HostBuffer::new(tensor, element_type, shape.iter().product())))
    }

    fn staged(comm: &DeviceComm, staging: &Staging, element_type: ElementType, len: usize) -> Result<Option<Self>> {
        match comm.device.is_cpu() {
            true => Ok(HostBuffer::staged(comm.host(), staging, element_type, len)?.map(Self)),
            false => Ok(None),
        }
    }

    fn len(&self) -> usize {
        self.0.len()
    }

    fn element_type(&self) -> ElementType {
        self.0.element_type()
    }

    fn slice(&self, range: Range<usize>) -> Self {
        Self(self.0.slice(range))
    }

    fn copy_from(&self, source: &Self) -> Result<()> {
        if self.is_on_cpu() { self.0.copy_from(&source.0) } else { Ok(assign(&self.flat()?, &source.flat()?)?) }
    }

    fn add_scaled(&self, factor: f64, other: &Self) -> Result<()> {
        match self.is_on_cpu() {
            true => self.0.add_scaled(factor, &other.0),
            false => Ok(arithmetic::add_scaled(&self.flat()?, factor, &other.flat()?)?),
        }
    }

    fn scale(&self, factor: f64) -> Result<()> {
        if self.is_on_cpu() { self.0.scale(factor) } else { Ok(arithmetic::scale(&self.flat()?, factor)?) }
    }

    fn sum_of_squares(&self) -> Result<f64> {
        Self::total_of_squares(std::slice::from_ref(self))
    }

    fn total_of_squares(buffers: &[Self]) -> Result<f64> {
        match buffers.iter().all(Self::is_on_cpu) {
            true => buffers.iter().map(|buffer| buffer.0.sum_of_squares()).sum(),
            false => Ok(arithmetic::sum_of_squares(&buffers.iter().map(Self::flat).collect::<Result<Vec<_>>>()?)?),
        }
    }

    fn read<R>(&self, look: impl FnOnce(&[u8]) -> R) -> Result<R> {
        if self.is_on_cpu() { self.0.read(look) } else { self.fetch()?.read(look) }
    }

    fn write<R>(&self, change: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
        if self.is_on_cpu() {
            return self.0.write(change);
        }
        let (own, copy) = (self.flat()?, self.fetch()?);
        let outcome = copy.write(change)?;
        assign(&own, &copy.to_device(own.device())?)?;
        Ok(outcome)
    }

    fn lend<T: Element>(buffers: &[Self], mut call: impl FnMut(Vec<Exclusive<'_, T>>) -> Result<()>) -> Result<()> {
        #[cfg(feature = "cuda")]
        if !buffers.iter().all(Self::is_on_cpu) {
            return cuda::lend(buffers, Vec::new(), &mut call);
        }
        let buffers: Vec<_> = buffers.iter().map(|buffer| buffer.0.clone()).collect();
        HostBuffer::lend::<T>(&buffers, |lent| call(lent.into_iter().map(Exclusive::Host).collect()))
    }

    fn lend_pair<T: Element>(
        input: &Self,
        output: &Self,
        call: impl for<'a> FnOnce(Shared<'a, T>, Exclusive<'a, T>) -> Result<()>,
    ) -> Result<()> {
        #[cfg(feature = "cuda")]
        if !input.is_on_cpu() {
            return cuda::lend_pair(input, output, call);
        }
        HostBuffer::lend_pair::<T>(&input.0, &output.0, |input, output| {
            call(Shared::Host(input), Exclusive::Host(output))
        })
    }
}
