//! Collectives on tensors.

use candle_core::{DType, Tensor};
use dist_collectives::{Communicator, ReduceOp, bf16, f16};

use crate::{DdpError, Result, share};

/// Evaluates `$body` with `$values` as a `Vec` of the elements of `$tensor`.
macro_rules! with_elements {
    ($tensor:expr, $values:pat => $body:expr) => {
        with_elements!($tensor, $values => $body,
            U8 u8, U32 u32, I32 i32, I64 i64, F16 f16, BF16 bf16, F32 f32, F64 f64)
    };
    ($tensor:expr, $values:pat => $body:expr, $($variant:ident $element:ty),*) => {
        match $tensor.dtype() {
            $(DType::$variant => {
                let $values = $tensor.flatten_all()?.to_vec1::<$element>()?;
                $body
            })*
            other => return Err(DdpError::invalid(format!("{} tensors are not supported", other.as_str()))),
        }
    };
}

/// A [`Communicator`]'s collectives on tensors. Each gives a new tensor, through which no gradient flows.
pub trait TensorCollectives {
    /// The element-wise reduction of all ranks' tensors.
    fn allreduce_tensor(&self, tensor: &Tensor, op: ReduceOp) -> Result<Tensor>;
    /// `root`'s tensor. The others pass one of the same shape and type.
    fn broadcast_tensor(&self, tensor: &Tensor, root: usize) -> Result<Tensor>;
    /// All ranks' tensors, joined along the first dimension, in which they may differ.
    fn all_gather_tensor(&self, tensor: &Tensor) -> Result<Tensor>;
    /// This rank's [`share`](dist_collectives::share) of the rows of the element-wise reduction.
    fn reduce_scatter_tensor(&self, tensor: &Tensor, op: ReduceOp) -> Result<Tensor>;
}

impl TensorCollectives for Communicator {
    fn allreduce_tensor(&self, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
        check_same_shape(self, tensor.dims())?;
        with_elements!(tensor, mut values => {
            self.allreduce(&mut values, op)?;
            Ok(Tensor::from_vec(values, tensor.shape(), tensor.device())?)
        })
    }

    fn broadcast_tensor(&self, tensor: &Tensor, root: usize) -> Result<Tensor> {
        check_same_shape(self, tensor.dims())?;
        with_elements!(tensor, mut values => {
            self.broadcast(&mut values, root)?;
            Ok(Tensor::from_vec(values, tensor.shape(), tensor.device())?)
        })
    }

    fn all_gather_tensor(&self, tensor: &Tensor) -> Result<Tensor> {
        let (rows, row_shape) = split_rows(tensor);
        check_same_shape(self, row_shape)?;
        let mut rows = [rows as u64];
        self.allreduce(&mut rows, ReduceOp::Sum)?;
        with_elements!(tensor, values => {
            let mut whole = Vec::new();
            self.all_gather_uneven(&values, &mut whole)?;
            Ok(Tensor::from_vec(whole, [&[rows[0] as usize], row_shape].concat(), tensor.device())?)
        })
    }

    fn reduce_scatter_tensor(&self, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
        check_same_shape(self, tensor.dims())?;
        let (rows, row_shape) = split_rows(tensor);
        let rows_of = |rank| share(rows, rank, self.world_size()).len();
        let row_len: usize = row_shape.iter().product();
        let counts: Vec<_> = (0..self.world_size()).map(|rank| rows_of(rank) * row_len).collect();
        with_elements!(tensor, values => {
            let mut part = vec![Default::default(); counts[self.rank()]];
            self.reduce_scatter_uneven(&values, &counts, &mut part, op)?;
            Ok(Tensor::from_vec(part, [&[rows_of(self.rank())], row_shape].concat(), tensor.device())?)
        })
    }
}

/// A scalar counts as one row.
fn split_rows(tensor: &Tensor) -> (usize, &[usize]) {
    tensor.dims().split_first().map_or((1, &[]), |(rows, row_shape)| (*rows, row_shape))
}

/// The collectives compare only lengths, which would let a 2 by 3 tensor meet a 3 by 2 one.
fn check_same_shape(comm: &Communicator, shape: &[usize]) -> Result<()> {
    let shapes = comm.all_gather_values(&format!("{shape:?}"))?;
    crate::agree::check_equal("a tensor's shape", shapes.into_iter().enumerate())
}
