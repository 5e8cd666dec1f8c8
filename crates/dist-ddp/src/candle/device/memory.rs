//! The memory of candle's tensors, without a copy.

use std::cell::Cell;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{CpuStorage, CudaStorage, DType, Device, InplaceOp1, Layout, Shape, Storage, Tensor, Var, WithDType};
use dist_collectives::ElementType;
use parking_lot::Mutex;

use crate::{DdpError, Memory, Result};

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

pub(in crate::candle) fn element_type(dtype: DType) -> Result<ElementType> {
    let pair = TYPES.iter().find(|pair| pair.0 == dtype);
    pair.map(|pair| pair.1).ok_or_else(|| DdpError::invalid(format!("{} tensors are not supported", dtype.as_str())))
}

pub(in crate::candle) fn dtype(element_type: ElementType) -> Result<DType> {
    let pair = TYPES.iter().find(|pair| pair.1 == element_type);
    pair.map(|pair| pair.0).ok_or_else(|| DdpError::invalid(format!("candle has no {element_type} tensors")))
}

pub(in crate::candle) fn fresh_variable(tensor: &Tensor) -> candle_core::Result<Tensor> {
    Ok(Var::from_tensor(&tensor.detach())?.into_inner())
}

/// Values that a custom operation already has, in the form in which it must return them.
pub(in crate::candle) struct Output {
    /// Until candle has asked for them.
    values: Mutex<Option<Tensor>>,
    device: Device,
    takes_memory: bool,
}

impl Output {
    pub(in crate::candle) fn copying(values: &Tensor) -> Self {
        Self { values: Mutex::new(Some(values.detach())), device: values.device().clone(), takes_memory: false }
    }

    /// For a new tensor that has its memory to itself, and is never used again.
    pub(in crate::candle) fn taking(values: &Tensor) -> Self {
        Self { takes_memory: true, ..Self::copying(values) }
    }

    pub(in crate::candle) fn device(&self) -> &Device {
        &self.device
    }

    fn values(&self) -> Result<Tensor> {
        self.values.lock().take().ok_or_else(|| DdpError::invalid("candle applied an operation twice"))
    }

    pub(in crate::candle) fn cpu(&self) -> candle_core::Result<(CpuStorage, Shape)> {
        let (values, taken) = (self.values()?, Take::default());
        if self.takes_memory {
            values.inplace_op1(&taken)?;
        }
        let copy =
            |storage: &_, (start, end)| with_values!(storage, all => WithDType::to_cpu_storage(&all[start..end]));
        let storage = taken.cpu.take().map_or_else(|| with_storage(&values.contiguous()?, copy), Ok)?;
        Ok((storage, values.shape().clone()))
    }

    pub(in crate::candle) fn cuda(&self) -> candle_core::Result<(CudaStorage, Shape)> {
        let (values, taken) = (self.values()?, Take::default());
        if self.takes_memory {
            values.inplace_op1(&taken)?;
        }
        if let Some(storage) = taken.cuda.take() {
            return Ok((storage, values.shape().clone()));
        }
        let (storage, layout) = values.storage_and_layout();
        let Storage::Cuda(storage) = &*storage else {
            return Err(DdpError::invalid("a tensor has left its GPU").into());
        };
        let mut copy = storage.device().zeros_impl(values.shape(), values.dtype())?;
        storage.copy_strided_src(&mut copy, 0, layout)?;
        Ok((copy, values.shape().clone()))
    }
}

/// Takes a tensor's memory away from it.
#[derive(Default)]
struct Take {
    cpu: Cell<Option<CpuStorage>>,
    cuda: Cell<Option<CudaStorage>>,
}

impl InplaceOp1 for Take {
    fn name(&self) -> &'static str {
        "dist-take"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        self.cpu.set(Some(std::mem::replace(storage, CpuStorage::U8(Vec::new()))));
        Ok(())
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> candle_core::Result<()> {
        let nothing = storage.device().zeros_impl(&().into(), DType::U8)?;
        self.cuda.set(Some(std::mem::replace(storage, nothing)));
        Ok(())
    }
}

fn with_storage<R>(tensor: &Tensor, look: impl FnOnce(&CpuStorage, (usize, usize)) -> Result<R>) -> Result<R> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else {
        return Err(DdpError::invalid(format!("tensors must be on the CPU, not on {:?}", tensor.device().location())));
    };
    look(storage, offsets(layout)?)
}

pub(super) fn offsets(layout: &Layout) -> Result<(usize, usize)> {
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
