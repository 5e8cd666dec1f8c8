//! Burn's tensors as the core's buffers.
//!
//! Burn does not lend a tensor's memory, but it gives it up: on a CPU, the bytes of a tensor that nothing else holds move
//! out and back in without a copy. From any other device they are copied, once the core asks for them.

use std::sync::Arc;

use burn::tensor::{DType, Device, Tensor, TensorData};
use dist_collectives::ElementType;
use parking_lot::RwLock;

use crate::buffer::with_float;
use crate::{DdpError, HostBuffer, Memory, Result};

pub(super) type TensorBuffer = HostBuffer<Storage>;

/// The elements of one tensor, wherever they are.
#[derive(Clone, Default)]
pub(super) struct Storage(Arc<RwLock<Place>>);

#[derive(Default)]
enum Place {
    /// Between calls, a weight that is kept whole is only in the user's module.
    #[default]
    Module,
    Device(Tensor<1>),
    Host(TensorData),
}

impl Storage {
    /// `flat` is not on an autodiff device.
    pub(super) fn put(&self, flat: Tensor<1>) {
        *self.0.write() = Place::Device(flat);
    }

    pub(super) fn clear(&self) {
        *self.0.write() = Place::Module;
    }

    /// Moves the elements out.
    pub(super) fn take(&self, device: &Device) -> Result<Tensor<1>> {
        match std::mem::take(&mut *self.0.write()) {
            Place::Module => Err(in_module()),
            Place::Device(flat) => Ok(flat),
            Place::Host(data) => {
                let dtype = data.dtype();
                Ok(Tensor::from_data(data, (&device.clone().inner(), dtype)))
            }
        }
    }

    fn move_to_host(&self) -> Result<()> {
        if matches!(*self.0.read_recursive(), Place::Device(_)) {
            let mut place = self.0.write();
            *place = match std::mem::take(&mut *place) {
                Place::Device(flat) => Place::Host(aligned(flat.try_into_data().map_err(framework)?)?),
                other => other,
            };
        }
        Ok(())
    }
}

impl Memory for Storage {
    fn zeros(element_type: ElementType, shape: &[usize]) -> Result<Self> {
        Ok(Self(Arc::new(RwLock::new(Place::Host(zeros(element_type, shape.iter().product())?)))))
    }

    fn read<R>(&self, look: impl FnOnce(&[u8]) -> R) -> Result<R> {
        self.move_to_host()?;
        let Place::Host(data) = &*self.0.read_recursive() else { return Err(in_module()) };
        Ok(look(if data.num_elements() == 0 { bytemuck::cast_slice::<u64, _>(&[]) } else { data.as_bytes() }))
    }

    fn write<R>(&self, change: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
        self.move_to_host()?;
        let Place::Host(data) = &mut *self.0.write() else { return Err(in_module()) };
        if data.num_elements() == 0 {
            return Ok(change(bytemuck::cast_slice_mut::<u64, _>(&mut [])));
        }
        Ok(TensorData::with_bytes_mut([data], |mut bytes| change(&mut bytes[0][..])))
    }
}

/// `flat` is not on an autodiff device.
pub(super) fn buffer_of(flat: Tensor<1>) -> Result<TensorBuffer> {
    let (storage, of, [len]) = (Storage::default(), element_type(flat.dtype())?, flat.dims());
    storage.put(flat);
    Ok(HostBuffer::new(storage, of, len))
}

/// The elements of a buffer that is needed no more.
pub(super) fn into_tensor(buffer: &TensorBuffer, device: &Device) -> Result<Tensor<1>> {
    let (storage, range) = buffer.parts();
    let all = storage.take(device)?;
    Ok(if range.len() == all.dims()[0] { all } else { all.slice(range) })
}

pub(super) fn element_type(dtype: DType) -> Result<ElementType> {
    match dtype {
        DType::F16 => Ok(ElementType::F16),
        DType::BF16 => Ok(ElementType::BF16),
        DType::F32 => Ok(ElementType::F32),
        DType::F64 => Ok(ElementType::F64),
        _ => Err(DdpError::invalid(format!("{dtype:?} tensors are not supported"))),
    }
}

fn zeros(element_type: ElementType, len: usize) -> Result<TensorData> {
    with_float!(element_type, T => Ok(TensorData::new(vec![T::default(); len], [len])))
}

/// A backend's copy is a `Vec<u8>`, which an allocator may place anywhere.
fn aligned(data: TensorData) -> Result<TensorData> {
    let of = element_type(data.dtype())?;
    if data.as_bytes().as_ptr().addr().is_multiple_of(of.size()) {
        return Ok(data);
    }
    let mut copy = zeros(of, data.num_elements())?;
    TensorData::with_bytes_mut([&mut copy], |mut bytes| bytes[0].copy_from_slice(data.as_bytes()));
    Ok(copy)
}

fn in_module() -> DdpError {
    DdpError::invalid("a weight was lost when its device failed")
}

pub(super) fn framework(error: impl std::error::Error + Send + Sync + 'static) -> DdpError {
    DdpError::Framework(Box::new(error))
}
