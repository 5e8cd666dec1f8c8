//! The ranks that share a layer, and their collectives with backward passes.
//!
//! All of them compute the same loss. A tensor is either *whole*, with the same values and the same gradient on each, or
//! *split*. Each collective goes from the one to the other, and its backward pass goes back.

use std::ops::Range;

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use dist_collectives::{CollectiveError, Communicator, ReduceOp, bf16, f16, share};
use dist_ddp::candle::{Split, TensorAxis, Units};
use dist_ddp::{DdpError, Memory};
use dist_engine::{CallSite, mix};
use dist_nn::autograd::{Gradient, Output, needs_gradient, unary_function};
use dist_nn::var_builder::SimpleBackend;
use dist_nn::{Generator, Init, VarBuilder};

/// The ranks that share a model's split layers. On one rank, every method gives its input back.
///
/// They run the same program on the same examples. The collectives compare their order and their shapes.
#[derive(Clone, Debug)]
pub struct TensorGroup(TensorAxis);

pub(crate) fn lift<T>(outcome: std::result::Result<T, CollectiveError>) -> Result<T> {
    Ok(outcome.map_err(DdpError::from)?)
}

pub(crate) fn digest(numbers: impl IntoIterator<Item = usize>) -> u64 {
    numbers.into_iter().fold(0, |digest, number| mix(digest, number as u64))
}

/// One collective, which its backward pass knows again.
#[derive(Clone)]
pub(crate) struct Call {
    pub(crate) comm: Communicator,
    serial: u64,
    site: CallSite,
}

impl Call {
    /// Fails unless all ranks are in this call with the same `digest`, which is of `what`.
    pub(crate) fn agree(&self, digest: u64, what: &str) -> Result<()> {
        let mut all = vec![[0; 2]; self.comm.world_size()];
        lift(self.comm.all_gather(&[self.serial, digest], all.as_flattened_mut()))?;
        let Some(other) = all.iter().position(|theirs| *theirs != all[0]) else { return Ok(()) };
        let ([first, other], CallSite { name, location }) =
            ([0, other].map(|at| self.comm.membership().ranks[at]), self.site);
        let what = if all.iter().all(|theirs| theirs[0] == all[0][0]) { what } else { "which split layer comes next" };
        let reason = format!(
            "in {name} at {location}, tensor ranks {first} and {other} differ in {what}: they must run the same program \
             on the same examples"
        );
        Err(DdpError::InvalidUse { reason }.into())
    }

    fn sum(&self, tensor: &Tensor) -> Result<Tensor> {
        let sum = tensor.detach().force_contiguous()?.to_device(&Device::Cpu)?;
        let (comm, op) = (&self.comm, ReduceOp::Sum);
        let reduce = |bytes: &mut [u8]| match sum.dtype() {
            DType::F32 => lift(comm.allreduce::<f32>(bytemuck::cast_slice_mut(bytes), op)),
            DType::F64 => lift(comm.allreduce::<f64>(bytemuck::cast_slice_mut(bytes), op)),
            DType::BF16 => lift(comm.allreduce::<bf16>(bytemuck::cast_slice_mut(bytes), op)),
            DType::F16 => lift(comm.allreduce::<f16>(bytemuck::cast_slice_mut(bytes), op)),
            other => bail!("tensor ranks add up floats, not {other:?}"),
        };
        sum.write(reduce)??;
        sum.to_device(tensor.device())
    }

    /// Sends each rank `counts` of the rows, and gives those that have come with their counts.
    fn exchange(&self, tensor: &Tensor, counts: &[usize]) -> Result<(Tensor, Vec<usize>)> {
        let (rows, mut arrived, mut bytes) = (on_host(tensor)?, vec![0u64; counts.len()], Vec::<u8>::new());
        lift(self.comm.all_to_all(&Vec::from_iter(counts.iter().map(|count| *count as u64)), &mut arrived))?;
        let row_bytes = rows.dims()[1..].iter().product::<usize>() * rows.dtype().size_in_bytes();
        let sizes = Vec::from_iter(counts.iter().map(|count| count * row_bytes));
        lift(rows.read(|own| self.comm.all_to_all_uneven(own, &sizes, &mut bytes))?)?;
        let arrived = Vec::from_iter(arrived.into_iter().map(|count| count as usize));
        Ok((from_rows(&bytes, arrived.iter().fold(0, |sum, count| count.saturating_add(sum)), tensor)?, arrived))
    }

    /// All ranks' tensors, joined along `dim`, and where this rank's lies in that.
    fn join(&self, tensor: &Tensor, dim: usize) -> Result<(Tensor, Range<usize>)> {
        let (rows, mut counts, mut bytes) =
            (tensor.transpose(0, dim)?, vec![0; self.comm.world_size()], Vec::<u8>::new());
        lift(self.comm.all_gather(&[rows.dim(0)? as u64], &mut counts))?;
        lift(on_host(&rows)?.read(|own| self.comm.all_gather_uneven(own, &mut bytes))?)?;
        let before =
            |rank: usize| counts[..rank].iter().fold(0, |sum: usize, count| sum.saturating_add(*count as usize));
        let joined = from_rows(&bytes, before(counts.len()), &rows)?.transpose(0, dim)?.contiguous()?;
        Ok((joined, before(self.comm.rank())..before(self.comm.rank() + 1)))
    }

    /// Puts `output` into the graph, with a backward pass that communicates.
    fn record(
        self,
        input: &Tensor,
        output: Output,
        backward: impl Fn(&Self, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        unary_function(&[input], output, move |Gradient { gradient, .. }| {
            let (_step, _call) = (CallSite::clear(), self.site.resume());
            self.agree(0, "")?;
            Ok(vec![Some(backward(&self, &gradient)?)])
        })
    }
}

fn on_host(tensor: &Tensor) -> Result<Tensor> {
    tensor.detach().contiguous()?.to_device(&Device::Cpu)
}

/// A tensor of so many `rows` like those of `like`.
fn from_rows(bytes: &[u8], rows: usize, like: &Tensor) -> Result<Tensor> {
    let shape = [&[rows], &like.dims()[1..]].concat();
    if shape.iter().try_fold(like.dtype().size_in_bytes(), |size, len| size.checked_mul(*len)) != Some(bytes.len()) {
        bail!("the other tensor ranks have sent {} bytes for a tensor of shape {shape:?}", bytes.len())
    }
    let tensor = Tensor::zeros(shape, like.dtype(), &Device::Cpu)?;
    tensor.write(|own| own.copy_from_slice(bytes))?;
    tensor.to_device(like.device())
}

impl TensorGroup {
    /// The tensor ranks of the model that `Ddp::build` is making. Under a `Trainer` it follows each regroup.
    pub fn of(units: &Units) -> Self {
        Self(units.tensor_axis())
    }

    /// All ranks of `comm`, for a model that no `Ddp` trains, as in serving. It does not communicate.
    pub fn new(comm: &Communicator) -> Self {
        Self(TensorAxis::new(comm))
    }

    /// This rank by itself, on which each layer is whole.
    pub fn alone() -> Self {
        Self(TensorAxis::alone())
    }

    /// This rank's number among them.
    pub fn rank(&self) -> usize {
        self.0.place().0
    }

    /// How many they are.
    pub fn size(&self) -> usize {
        self.0.place().1
    }

    /// This rank's part of `0..len`, as [`share`](dist_collectives::share) cuts it.
    pub fn share(&self, len: usize) -> Range<usize> {
        share(len, self.rank(), self.size())
    }

    pub(crate) fn shares(&self, len: usize) -> Vec<Range<usize>> {
        (0..self.size()).map(|rank| share(len, rank, self.size())).collect()
    }

    /// Begins a collective on `input`, whose dimension `uneven` may differ between the ranks. `None` on one rank.
    #[track_caller]
    pub(crate) fn begin(&self, name: &'static str, input: &Tensor, uneven: Option<usize>) -> Result<Option<Call>> {
        if self.size() == 1 {
            return Ok(None);
        }
        let (_call, (comm, serial)) = (CallSite::enter(name), self.0.next_call()?);
        let call = Call { comm, serial, site: CallSite::new(name) };
        let dims = (0..input.rank()).filter(|dim| Some(*dim) != uneven).map(|dim| input.dims()[dim]);
        let facts = dims.chain([input.dtype() as usize, needs_gradient(input).into()]);
        call.agree(digest(facts), "a tensor's shape or type, or whether it needs a gradient").map(|()| Some(call))
    }

    /// Lets each rank compute something else from a whole tensor. The backward pass adds up their gradients of it.
    #[track_caller]
    pub fn copy(&self, whole: &Tensor) -> Result<Tensor> {
        if !needs_gradient(whole) {
            return Ok(whole.clone());
        }
        let Some(call) = self.begin("TensorGroup::copy", whole, None)? else { return Ok(whole.clone()) };
        call.record(whole, Output::Shared(whole.clone()), Call::sum)
    }

    /// The sum of the ranks' terms, which is whole.
    #[track_caller]
    pub fn allreduce(&self, term: &Tensor) -> Result<Tensor> {
        let Some(call) = self.begin("TensorGroup::allreduce", term, None)? else { return Ok(term.clone()) };
        unary_function(&[term], Output::Owned(call.sum(term)?), |Gradient { gradient, .. }| Ok(vec![Some(gradient)]))
    }

    /// This rank's [`share`](Self::share) of dimension `dim` of a whole tensor.
    #[track_caller]
    pub fn split(&self, whole: &Tensor, dim: usize) -> Result<Tensor> {
        let own = self.share(whole.dim(dim)?);
        let Some(call) = self.begin("TensorGroup::split", whole, None)? else { return Ok(whole.clone()) };
        let part = Output::Shared(whole.detach().narrow(dim, own.start, own.len())?);
        call.record(whole, part, move |call, gradient| Ok(call.join(gradient, dim)?.0))
    }

    /// The ranks' parts, joined along `dim`, in which they may differ. The result is whole.
    #[track_caller]
    pub fn gather(&self, part: &Tensor, dim: usize) -> Result<Tensor> {
        let Some(call) = self.begin("TensorGroup::gather", part, Some(dim))? else { return Ok(part.clone()) };
        let (whole, own) = call.join(part, dim)?;
        unary_function(&[part], Output::Owned(whole), move |Gradient { gradient, .. }| {
            Ok(vec![Some(gradient.narrow(dim, own.start, own.len())?.contiguous()?)])
        })
    }

    /// Sends the first `counts[0]` rows of a split tensor to rank 0, and so on. Gives the rows that have come, and how
    /// many from each rank, which are the counts that send them back.
    #[track_caller]
    pub fn all_to_all(&self, rows: &Tensor, counts: &[usize]) -> Result<(Tensor, Vec<usize>)> {
        if counts.len() != self.size() || counts.iter().sum::<usize>() != rows.dim(0)? {
            bail!("{counts:?} do not deal out {} rows among {} tensor ranks", rows.dim(0)?, self.size())
        }
        let Some(call) = self.begin("TensorGroup::all_to_all", rows, Some(0))? else {
            return Ok((rows.clone(), counts.to_vec()));
        };
        let (arrived, counts) = call.exchange(rows, counts)?;
        let back = counts.clone();
        Ok((
            call.record(rows, Output::Owned(arrived), move |call, gradient| Ok(call.exchange(gradient, &back)?.0))?,
            counts,
        ))
    }

    /// Dropout of a split tensor, whose mask differs from rank to rank. That of `dist::nn` is the same on all.
    pub fn dropout(&self, part: &Tensor, probability: f32) -> Result<Tensor> {
        Generator::branch(self.rank() as u64, || dist_nn::ops::dropout(part, probability))
    }

    /// A `VarBuilder` that is asked for whole shapes, and gives this rank's [`share`](Self::share) of dimension `dim`.
    pub fn parts<'a>(&self, vb: VarBuilder<'a>, dim: usize) -> VarBuilder<'a> {
        let group = self.clone();
        self.cut(vb, move |_, shape| Some(Split::new(dim, group.shares(shape.get(dim).copied().unwrap_or(0)))))
    }

    /// A `VarBuilder` for whole weights that work on split tensors, such as a norm of each head. Each rank then has
    /// only a term of their gradient, and the step adds those up.
    pub fn summed<'a>(&self, vb: VarBuilder<'a>) -> VarBuilder<'a> {
        let group = self.clone();
        self.cut(vb, move |_, shape| Some(group.everywhere(shape)))
    }

    pub(crate) fn everywhere(&self, shape: &[usize]) -> Split {
        Split::new(0, vec![0..shape.first().copied().unwrap_or(0); self.size()])
    }

    /// A `VarBuilder` that gives this rank's part of each tensor for which `rule` has a split.
    pub(crate) fn cut<'a>(
        &self,
        vb: VarBuilder<'a>,
        rule: impl Fn(&str, &[usize]) -> Option<Split> + Send + Sync + 'a,
    ) -> VarBuilder<'a> {
        let (dtype, device) = (vb.dtype(), vb.device().clone());
        VarBuilder::from_backend(Box::new(Cut { axis: self.0.clone(), vb, rule }), dtype, device)
    }
}

struct Cut<'a, R> {
    axis: TensorAxis,
    vb: VarBuilder<'a>,
    rule: R,
}

impl<R: Fn(&str, &[usize]) -> Option<Split> + Send + Sync> SimpleBackend for Cut<'_, R> {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, _: &Device) -> Result<Tensor> {
        match (self.rule)(name, shape.dims()) {
            Some(split) => Ok(self.axis.get(&self.vb, (name, shape.dims()), (init, dtype), split)?),
            None => self.vb.get_with_hints_dtype(shape, name, init, dtype),
        }
    }

    /// Only an adapter's scale may be, which is whole.
    fn get_unchecked(&self, name: &str, dtype: DType, _: &Device) -> Result<Tensor> {
        if dist_nn::Lora::tensors_beside(name).is_none() {
            bail!("`{name}` cannot be split without its shape")
        }
        self.vb.get_unchecked_dtype(name, dtype)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.vb.contains_tensor(name)
    }
}
