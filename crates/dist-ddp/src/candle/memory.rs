//! candle's tensors as the core's buffers, without a copy.

use std::cell::Cell;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{CpuStorage, CudaStorage, DType, Device, InplaceOp1, Layout, Shape, Storage, Tensor, Var, WithDType};
use dist_collectives::ElementType;

use super::device::TensorBuffer;
use crate::{DdpError, HostBuffer, Memory, Result};

/// The types that both candle and the collectives have.
const TYPES: [(DType, ElementType); 8] = [
    (DType::U8, ElementType::U8),
    (DType::U32, ElementType::U32),
    (DType::I32, ElementType::I32),
    (DType::I64, ElementType::I64),
    (DType::F16, ElementType::F16),
    (DType::BF16, ElementType::BF16),
    (DType::F32, ElementType::F32),
    (DType::F64, ElementType::F64),
];

/// Evaluates `$body` with `$values` as the `Vec` in a `CpuStorage`.
macro_rules! with_values {
    ($storage:expr, $values:ident => $body:expr) => {
        with_values!($storage, $values => $body, U8 U32 I32 I64 F16 BF16 F32 F64)
    };
    ($storage:expr, $values:ident => $body:expr, $($variant:ident)*) => {
        match $storage {
            $(CpuStorage::$variant($values) => Ok($body),)*
            _ => Err(DdpError::invalid("tensors of this type are not supported")),
        }
    };
}

pub(super) fn element_type(dtype: DType) -> Result<ElementType> {
    let pair = TYPES.iter().find(|pair| pair.0 == dtype);
    pair.map(|pair| pair.1).ok_or_else(|| DdpError::invalid(format!("{} tensors are not supported", dtype.as_str())))
}

pub(super) fn dtype(element_type: ElementType) -> Result<DType> {
    let pair = TYPES.iter().find(|pair| pair.1 == element_type);
    pair.map(|pair| pair.0).ok_or_else(|| DdpError::invalid(format!("candle has no {element_type} tensors")))
}

/// A buffer on the memory of `tensor`, which must be contiguous.
pub(super) fn buffer_of(tensor: &Tensor) -> Result<TensorBuffer> {
    offsets(tensor.layout())?;
    Ok(TensorBuffer(HostBuffer::new(tensor.clone(), element_type(tensor.dtype())?, tensor.elem_count())))
}

/// A tensor on the memory of `buffer`, outside any graph.
pub(super) fn tensor_of(buffer: &TensorBuffer, shape: impl Into<Shape>) -> Result<Tensor> {
    let (memory, range) = buffer.parts();
    Ok(memory.detach().flatten_all()?.narrow(0, range.start, range.len())?.reshape(shape.into())?)
}

/// A copy of the elements, in the form that a custom operation returns.
pub(super) fn to_storage(tensor: &Tensor) -> Result<(CpuStorage, Shape)> {
    let storage = with_storage(
        &tensor.contiguous()?,
        |storage, (start, end)| with_values!(storage, values => WithDType::to_cpu_storage(&values[start..end])),
    )?;
    Ok((storage, tensor.shape().clone()))
}

/// The same for a tensor on a GPU.
pub(super) fn to_cuda_storage(tensor: &Tensor) -> Result<(CudaStorage, Shape)> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else { return Err(DdpError::invalid("a tensor has left its GPU")) };
    let mut copy = storage.device().zeros_impl(tensor.shape(), tensor.dtype())?;
    storage.copy_strided_src(&mut copy, 0, layout)?;
    Ok((copy, tensor.shape().clone()))
}

fn with_storage<R>(tensor: &Tensor, look: impl FnOnce(&CpuStorage, (usize, usize)) -> Result<R>) -> Result<R> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else {
        return Err(DdpError::invalid(format!("tensors must be on the CPU, not on {:?}", tensor.device().location())));
    };
    look(storage, offsets(layout)?)
}

fn offsets(layout: &Layout) -> Result<(usize, usize)> {
    layout.contiguous_offsets().ok_or_else(|| DdpError::invalid("the tensor is not contiguous"))
}

impl Memory for Tensor {
    /// A variable, because candle can make a plain tensor of one without a copy, but not the other way round.
    fn zeros(element_type: ElementType, shape: &[usize]) -> Result<Self> {
        Ok(Var::zeros(shape, dtype(element_type)?, &Device::Cpu)?.into_inner())
    }

    fn read<R>(&self, look: impl FnOnce(&[u8]) -> R) -> Result<R> {
        with_storage(self, |storage, (start, end)| {
            with_values!(storage, values => bytemuck::cast_slice(&values[start..end])).map(look)
        })
    }

    fn write<R>(&self, change: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
        let mut outcome = None;
        self.inplace_op1(&Borrow(Cell::new(Some(|bytes: &mut [u8]| outcome = Some(change(bytes))))))?;
        outcome.ok_or_else(|| DdpError::invalid("candle did not run an operation in place"))
    }
}

/// An operation in place is candle's only way to a tensor's mutable elements.
struct Borrow<F>(Cell<Option<F>>);

impl<F: FnOnce(&mut [u8])> InplaceOp1 for Borrow<F> {
    fn name(&self) -> &'static str {
        "dist-borrow"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
        let (start, end) = offsets(layout)?;
        let bytes = with_values!(storage, values => bytemuck::cast_slice_mut(&mut values[start..end]))?;
        if let Some(change) = self.0.take() {
            change(bytes);
        }
        Ok(())
    }
}
