//! The memory of candle's tensors, without a copy.

use std::cell::Cell;

use candle_core::{CpuStorage, DType, Device, InplaceOp1, Layout, Storage, Tensor, Var};
use dist_collectives::ElementType;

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
