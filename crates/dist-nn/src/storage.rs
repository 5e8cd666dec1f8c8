//! Between candle's tensors and the kernels' slices.

use std::borrow::Cow;

use candle_core::{CpuStorage, DType, Device, Result, Shape, Storage, StorageRef, Tensor, bail};

use crate::kernel::{Floats, Matrix};

/// Whether the kernels take all of these tensors.
pub(crate) fn have_kernels<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> bool {
    tensors.into_iter().all(|it| it.device().is_cpu() && matches!(it.dtype(), DType::F32 | DType::BF16 | DType::F16))
}

/// The same values, in order and outside any graph.
pub(crate) fn plain(tensor: &Tensor) -> Result<Tensor> {
    tensor.detach().contiguous()
}

/// A new tensor, rounded to `dtype`.
pub(crate) fn tensor(values: Vec<f32>, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
    Tensor::from_vec(values, shape.into(), &Device::Cpu)?.to_dtype(dtype)
}

pub(crate) fn tensor_like(values: Vec<f32>, like: &Tensor) -> Result<Tensor> {
    tensor(values, like.shape(), like.dtype())
}

/// A tensor's elements, for as long as it is locked.
pub(crate) struct Locked<'a> {
    storage: StorageRef<'a>,
    tensor: &'a Tensor,
}

impl<'a> Locked<'a> {
    /// `tensor` must be contiguous, unless it has two dimensions and is only used as a [`matrix`](Self::matrix).
    pub(crate) fn new(tensor: &'a Tensor) -> Result<Self> {
        if !have_kernels([tensor]) || !(tensor.is_contiguous() || tensor.rank() == 2) {
            bail!("no kernel takes this {:?} tensor of shape {:?}", tensor.dtype(), tensor.dims())
        }
        Ok(Self { storage: tensor.storage_and_layout().0, tensor })
    }

    fn elements(&self) -> Floats<'_> {
        let all = match &*self.storage {
            Storage::Cpu(CpuStorage::F32(values)) => Floats::F32(values),
            Storage::Cpu(CpuStorage::BF16(values)) => Floats::BF16(values),
            Storage::Cpu(CpuStorage::F16(values)) => Floats::F16(values),
            _ => unreachable!("its type has been checked"),
        };
        all.skip(self.tensor.layout().start_offset())
    }

    /// Its elements as `f32`, without a copy if they are.
    pub(crate) fn floats(&self) -> Cow<'_, [f32]> {
        match self.elements() {
            Floats::F32(values) => Cow::Borrowed(&values[..self.tensor.elem_count()]),
            narrow => {
                let mut wide = vec![0.0; self.tensor.elem_count()];
                narrow.widen(0, &mut wide);
                Cow::Owned(wide)
            }
        }
    }

    /// It as one row for each place in all but its last dimension.
    pub(crate) fn matrix(&self) -> Matrix<'_> {
        let (columns, others) = self.tensor.dims().split_last().map_or((1, &[][..]), |(last, others)| (*last, others));
        let strides = if let [rows, columns] = *self.tensor.stride() { (rows, columns) } else { (columns, 1) };
        Matrix { values: self.elements(), size: (others.iter().product(), columns), strides }
    }
}
