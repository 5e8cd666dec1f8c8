//! Collectives on tensors, and their backward passes.
//!
//! Every rank's loss may depend on every rank's input. So an input's gradient is the sum of what all ranks' results pass
//! back to it, which is again a collective: the *adjoint*.

use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::{DType, Tensor};
use dist_collectives::{Communicator, ReduceOp, bf16, f16, share};
use dist_engine::CallSite;
use dist_nn::autograd::{Gradient, Output, needs_gradient, unary_function, with_grad};

use super::backward::{Anchor, Meaning, Pass};
use crate::agree::check_equal;
use crate::random::derive;
use crate::{DdpError, Result, context};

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

/// A [`Communicator`]'s collectives on tensors. Each gives a new tensor.
///
/// Gradients flow back through all of them, where the reduction is a sum or a mean. That too is collective: if one rank's
/// loss depends on a result, every rank's must, and all must compute their losses in the same order.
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
    #[track_caller]
    fn allreduce_tensor(&self, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
        record(self, ["allreduce_tensor", "the backward pass of allreduce_tensor"], tensor, tensor.dims(), |_| {
            Operation::Allreduce(op)
        })
    }

    #[track_caller]
    fn broadcast_tensor(&self, tensor: &Tensor, root: usize) -> Result<Tensor> {
        record(self, ["broadcast_tensor", "the backward pass of broadcast_tensor"], tensor, tensor.dims(), |_| {
            Operation::Broadcast(root)
        })
    }

    #[track_caller]
    fn all_gather_tensor(&self, tensor: &Tensor) -> Result<Tensor> {
        record(
            self,
            ["all_gather_tensor", "the backward pass of all_gather_tensor"],
            tensor,
            split_rows(tensor).1,
            Operation::AllGather,
        )
    }

    #[track_caller]
    fn reduce_scatter_tensor(&self, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
        let shares = |ranks| (0..ranks).map(|rank| share(split_rows(tensor).0, rank, ranks).len()).collect();
        record(
            self,
            ["reduce_scatter_tensor", "the backward pass of reduce_scatter_tensor"],
            tensor,
            tensor.dims(),
            |rows| Operation::ReduceScatter(shares(rows.len()), op),
        )
    }
}

/// Those that take a list have each rank's number of rows in it.
#[derive(Clone)]
enum Operation {
    Allreduce(ReduceOp),
    Broadcast(usize),
    /// The sum on this rank, and zeros on the others.
    SumTo(usize),
    AllGather(Vec<usize>),
    ReduceScatter(Vec<usize>, ReduceOp),
}

impl Operation {
    fn run(&self, comm: &Communicator, tensor: &Tensor) -> Result<Tensor> {
        let row_shape = split_rows(tensor).1;
        let with_rows = |rows: usize| [&[rows], row_shape].concat();
        with_elements!(tensor, mut values => {
            let mut result = Vec::new();
            let (result, shape) = match self {
                Self::Allreduce(op) => comm.allreduce(&mut values, *op).map(|()| (values, tensor.dims().to_vec()))?,
                Self::Broadcast(root) => comm.broadcast(&mut values, *root).map(|()| (values, tensor.dims().to_vec()))?,
                Self::SumTo(root) => {
                    comm.reduce(&mut values, ReduceOp::Sum, *root)?;
                    result.resize(values.len(), Default::default());
                    (if comm.rank() == *root { values } else { result }, tensor.dims().to_vec())
                }
                Self::AllGather(rows) => {
                    comm.all_gather_uneven(&values, &mut result)?;
                    (result, with_rows(rows.iter().sum()))
                }
                Self::ReduceScatter(rows, op) => {
                    let counts: Vec<_> = rows.iter().map(|rows| rows * row_shape.iter().product::<usize>()).collect();
                    result.resize(counts[comm.rank()], Default::default());
                    comm.reduce_scatter_uneven(&values, &counts, &mut result, *op)?;
                    (result, with_rows(rows[comm.rank()]))
                }
            };
            Ok(Tensor::from_vec(result, shape, tensor.device())?)
        })
    }

    /// The operation that gives the input's gradient from the result's, and what to divide that by.
    fn adjoint(&self) -> Result<(Self, usize)> {
        match self.clone() {
            same @ Self::Allreduce(ReduceOp::Sum | ReduceOp::Mean) => Ok((same, 1)),
            Self::Broadcast(root) => Ok((Self::SumTo(root), 1)),
            Self::SumTo(root) => Ok((Self::Broadcast(root), 1)),
            Self::AllGather(rows) => Ok((Self::ReduceScatter(rows, ReduceOp::Sum), 1)),
            Self::ReduceScatter(rows, ReduceOp::Sum) => Ok((Self::AllGather(rows), 1)),
            Self::ReduceScatter(rows, ReduceOp::Mean) => Ok((Self::AllGather(rows.clone()), rows.len())),
            Self::Allreduce(op) | Self::ReduceScatter(_, op) => Err(DdpError::invalid(format!(
                "the loss depends on a reduction of tensors by {op}, which has no gradient: detach its input, or use \
                 all_gather_tensor and reduce the result"
            ))),
        }
    }
}

/// A scalar counts as one row.
fn split_rows(tensor: &Tensor) -> (usize, &[usize]) {
    tensor.dims().split_first().map_or((1, &[]), |(rows, row_shape)| (*rows, row_shape))
}

/// The ranks that `comm` stands for, unless some of them can take part in no forward pass. Collective.
pub(super) fn training_ranks(comm: &Communicator) -> Result<Communicator> {
    let mut any_joined = false;
    context::for_each_model(comm, |_, model| any_joined |= model.active.is_some());
    if any_joined {
        return Err(DdpError::invalid(
            "a rank in `join` cannot take part in SyncBatchNorm or a collective on tensors: give all ranks equally \
             many batches",
        ));
    }
    let comm = context::current(comm);
    context::serve(&comm).map(|()| comm)
}

/// Runs an operation, which is given each rank's number of rows, and puts it into the graph if any rank's input is in one.
///
/// The collectives compare only lengths, which would let a 2 by 3 tensor meet a 3 by 2 one. So ranks compare `shape`.
#[track_caller]
fn record(
    comm: &Communicator,
    [name, backward_name]: [&'static str; 2],
    input: &Tensor,
    shape: &[usize],
    operation: impl FnOnce(Vec<usize>) -> Operation,
) -> Result<Tensor> {
    static SERIAL: AtomicU64 = AtomicU64::new(0);
    let (_call, site) = (CallSite::enter(name), CallSite::new(backward_name));
    let (comm, is_tracked) = (training_ranks(comm)?, needs_gradient(input));
    let digest = shape.iter().fold(0, |digest, len| derive(digest, *len as u64));
    let own = [digest, split_rows(input).0 as u64, is_tracked.into(), SERIAL.fetch_add(1, Ordering::Relaxed)];
    let mut all = vec![[0; 4]; comm.world_size()];
    comm.all_gather(&own, all.as_flattened_mut())?;
    if all.iter().any(|[digest, ..]| *digest != all[0][0]) {
        check_equal("a tensor's shape", comm.all_gather_values(&format!("{shape:?}"))?.into_iter().enumerate())?;
    }
    let operation = operation(all.iter().map(|[_, rows, ..]| *rows as usize).collect());
    let result = operation.run(&comm, &input.detach())?;
    if all.iter().all(|[_, _, is_tracked, _]| *is_tracked == 0) {
        return Ok(result);
    }
    let anchor = Anchor::new(input.device(), Meaning::Collective)?;
    let (operands, shape) = ([input.clone(), anchor.0.clone()], input.shape().clone());
    let recorded = Recorded { comm, operation, serial: all[0][3], site, _anchor: anchor };
    let backward = move |Gradient { gradient, .. }| Ok(vec![Some(recorded.backward(&gradient)?.reshape(&shape)?)]);
    Ok(with_grad(|| unary_function(&operands, Output::Owned(result), backward))?)
}

/// A collective in a graph. Its anchor has the backward pass reach it also on a rank whose own input is in none.
struct Recorded {
    comm: Communicator,
    operation: Operation,
    /// The same on all ranks.
    serial: u64,
    /// The forward call, whose line says more than that of the step.
    site: CallSite,
    _anchor: Anchor,
}

impl Recorded {
    fn backward(&self, gradient: &Tensor) -> Result<Tensor> {
        let _step = CallSite::clear();
        let _call = self.site.resume();
        let (comm, pass) = (&self.comm, Pass::current());
        let (adjoint, divisor) = self.operation.adjoint()?;
        let own = pass.as_ref().map_or(1.0, |pass| pass.factor());
        let mut all = vec![[0; 2]; comm.world_size()];
        comm.all_gather(&[self.serial, own.to_bits()], all.as_flattened_mut())?;
        if let Some(rank) = all.iter().position(|[serial, _]| *serial != all[0][0]) {
            return Err(DdpError::invalid(format!(
                "the backward passes of rank 0 and rank {rank} have come to different collectives on tensors: use \
                 their results in the same order on all ranks"
            )));
        }

        // Each rank's gradients have a scale of their own, so they travel in the largest.
        let largest = all.iter().map(|[_, factor]| f64::from_bits(*factor)).fold(0.0, f64::max);
        let wide = if gradient.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let times = |tensor: Tensor, factor: f64| match factor == 1.0 || factor.is_nan() || tensor.elem_count() == 0 {
            true => Ok(tensor),
            false => tensor * factor,
        };
        let sum = adjoint.run(comm, &times(gradient.to_dtype(wide)?, own / largest)?)?;
        let own = pass.map_or(1.0, |pass| pass.join_collective(comm, largest));
        Ok(times(sum, largest / own / divisor as f64)?.to_dtype(gradient.dtype())?)
    }
}
