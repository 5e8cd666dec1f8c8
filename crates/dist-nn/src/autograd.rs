//! Operations with a backward pass of their own and any number of inputs and results, on any device.
//!
//! candle's custom operations take three tensors at most, and give one. So a [`function`] is a chain of them, whose
//! links are single numbers, and the gradients go from link to link beside candle.

use std::borrow::Borrow;
use std::cell::Cell;
use std::sync::Arc;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, DType, InplaceOp1, Layout, MetalStorage, Result, Shape, Tensor, bail,
};
use parking_lot::Mutex;

thread_local! {
    static IS_RECORDING: Cell<bool> = const { Cell::new(true) };
}

/// Runs `work` with no graph for this crate's operations and for `dist`'s units, as an evaluation needs.
///
/// Their results then keep no activations alive. It holds for the calling thread.
pub fn no_grad<R>(work: impl FnOnce() -> R) -> R {
    recording(false, work)
}

/// Runs `work` with a graph, even within [`no_grad`].
#[doc(hidden)]
pub fn with_grad<R>(work: impl FnOnce() -> R) -> R {
    recording(true, work)
}

fn recording<R>(is_recording: bool, work: impl FnOnce() -> R) -> R {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_RECORDING.set(self.0);
        }
    }
    let _restore = Restore(IS_RECORDING.replace(is_recording));
    work()
}

/// `false` within [`no_grad`].
#[doc(hidden)]
pub fn is_recording() -> bool {
    IS_RECORDING.get()
}

/// Whether an operation on `tensor` must be ready to give its gradient.
#[doc(hidden)]
pub fn needs_gradient(tensor: &Tensor) -> bool {
    is_recording() && tensor.track_op() && tensor.dtype().is_float()
}

/// A result that a [`function`] has computed.
#[derive(Debug)]
pub enum Output {
    /// A new tensor that has its memory to itself, and is never used again. The graph takes that memory.
    Owned(Tensor),
    /// Any other, which is copied.
    Shared(Tensor),
}

/// What the backward pass has found for one result.
#[derive(Clone, Debug)]
pub struct Gradient {
    /// The result itself.
    pub output: Tensor,
    /// The loss's gradient with respect to it.
    pub gradient: Tensor,
}

type Backward = dyn Fn(Vec<Option<Gradient>>) -> Result<Vec<Option<Tensor>>> + Send + Sync;

/// Puts `outputs` into the graph, as computed from `inputs`.
///
/// Each backward pass calls `backward` once, with the gradient of each result that the loss depends on, and takes
/// from it one for each input. `None` is zero. candle visits what leads to an earlier input later.
pub fn function(
    inputs: &[impl Borrow<Tensor>],
    outputs: Vec<Output>,
    backward: impl Fn(Vec<Option<Gradient>>) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
) -> Result<Vec<Tensor>> {
    let tracked: Vec<_> =
        inputs.iter().map(Borrow::borrow).enumerate().filter(|(_, input)| needs_gradient(input)).collect();
    let Some((&(first, start), rest)) = tracked.split_first() else {
        return Ok(outputs.iter().map(|output| output.values().detach()).collect());
    };
    let shared = Arc::new(Shared {
        backward: Box::new(backward),
        of_outputs: Mutex::new(vec![None; outputs.len()]),
        of_inputs: Mutex::default(),
    });
    let node = |role, values| Node { shared: shared.clone(), role, values: Mutex::new(values) };
    // A lone result is itself the end of the chain.
    let is_lone = outputs.len() == 1
        && outputs[0].values().dtype().is_float()
        && outputs[0].values().device().same_device(start.device());
    let mut outputs = outputs.into_iter();
    let mut link = |inputs, is_end| {
        node(Role::Link { inputs, is_end, is_lone }, (is_end && is_lone).then(|| outputs.next()).flatten())
    };
    let mut end = if rest.is_empty() { start.apply_op1(link((Some(first), None), true))? } else { (*start).clone() };
    for (at, &(index, input)) in rest.iter().enumerate() {
        let link = link(((at == 0).then_some(first), Some(index)), at + 1 == rest.len());
        end = end.apply_op2(&input.to_device(start.device())?, link)?;
    }
    if is_lone {
        return Ok(vec![end]);
    }
    let result = |(index, output): (usize, Output)| match output.values().dtype().is_float() {
        true => end.to_device(output.values().device())?.apply_op1(node(Role::Result(index), Some(output))),
        false => Ok(output.values().detach()),
    };
    outputs.enumerate().map(result).collect()
}

/// A [`function`] with one result. `backward` is given its gradient.
pub fn unary_function(
    inputs: &[impl Borrow<Tensor>],
    output: Output,
    backward: impl Fn(Gradient) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
) -> Result<Tensor> {
    let backward = move |mut gradients: Vec<Option<_>>| gradients.pop().flatten().map_or(Ok(Vec::new()), &backward);
    Ok(function(inputs, vec![output], backward)?.remove(0))
}

impl Output {
    fn values(&self) -> &Tensor {
        let (Self::Owned(values) | Self::Shared(values)) = self;
        values
    }
}

struct Shared {
    backward: Box<Backward>,
    /// The gradients that are on their way from one node to the next.
    of_outputs: Mutex<Vec<Option<Gradient>>>,
    of_inputs: Mutex<Vec<Option<Tensor>>>,
}

#[derive(Clone, Copy)]
enum Role {
    /// With the places of its operands among the inputs. An operand that has none is the link before it.
    Link {
        inputs: (Option<usize>, Option<usize>),
        is_end: bool,
        is_lone: bool,
    },
    Result(usize),
}

struct Node {
    shared: Arc<Shared>,
    role: Role,
    /// Until candle has asked for them. A link that has none is a single zero.
    values: Mutex<Option<Output>>,
}

impl Node {
    /// Its values, in the form of `like`.
    fn storage<S: BackendStorage<Device: BackendDevice<Storage = S>>>(
        &self,
        like: &S,
        taken: impl FnOnce(Take) -> Option<S>,
    ) -> Result<(S, Shape)> {
        let values = match self.values.lock().take() {
            None => return Ok((like.device().zeros_impl(&().into(), DType::F32)?, ().into())),
            Some(Output::Owned(values)) if values.is_contiguous() && values.layout().start_offset() == 0 => values,
            Some(other) => other.values().detach().force_contiguous()?,
        };
        let take = Take::default();
        values.inplace_op1(&take)?;
        let Some(storage) = taken(take) else { bail!("a function's result is not on the device of its inputs") };
        Ok((storage, values.shape().clone()))
    }

    fn backward(
        &self,
        operands: (&Tensor, Option<&Tensor>),
        output: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let Shared { backward, of_outputs, of_inputs } = &*self.shared;
        let own = || Some(Gradient { output: output.detach(), gradient: gradient.clone() });
        let (inputs, is_end, is_lone) = match self.role {
            Role::Link { inputs, is_end, is_lone } => (inputs, is_end, is_lone),
            Role::Result(index) => {
                of_outputs.lock()[index] = own();
                return Ok((Some(operands.0.zeros_like()?), None));
            }
        };
        if is_end {
            let gradients =
                if is_lone { vec![own()] } else { of_outputs.lock().iter_mut().map(Option::take).collect() };
            *of_inputs.lock() = backward(gradients)?;
        }
        let of =
            |index: Option<usize>, operand: &Tensor| match index.and_then(|at| of_inputs.lock().get_mut(at)?.take()) {
                Some(gradient) => gradient.to_device(operand.device()).map(Some),
                // candle panics if any other tensor that it tracks gets no gradient.
                None => (!operand.is_variable()).then(|| operand.zeros_like()).transpose(),
            };
        Ok((of(inputs.0, operands.0)?, operands.1.map(|operand| of(inputs.1, operand)).transpose()?.flatten()))
    }
}

impl CustomOp1 for Node {
    fn name(&self) -> &'static str {
        "dist-function"
    }

    fn cpu_fwd(&self, like: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        self.storage(like, |taken| taken.cpu.take())
    }

    fn cuda_fwd(&self, like: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        self.storage(like, |taken| taken.cuda.take())
    }

    fn metal_fwd(&self, like: &MetalStorage, _: &Layout) -> Result<(MetalStorage, Shape)> {
        self.storage(like, |taken| taken.metal.take())
    }

    fn bwd(&self, operand: &Tensor, output: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        Ok(self.backward((operand, None), output, gradient)?.0)
    }
}

impl CustomOp2 for Node {
    fn name(&self) -> &'static str {
        "dist-function"
    }

    fn cpu_fwd(&self, like: &CpuStorage, layout: &Layout, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        CustomOp1::cpu_fwd(self, like, layout)
    }

    fn cuda_fwd(
        &self,
        like: &CudaStorage,
        layout: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        CustomOp1::cuda_fwd(self, like, layout)
    }

    fn metal_fwd(
        &self,
        like: &MetalStorage,
        layout: &Layout,
        _: &MetalStorage,
        _: &Layout,
    ) -> Result<(MetalStorage, Shape)> {
        CustomOp1::metal_fwd(self, like, layout)
    }

    fn bwd(
        &self,
        left: &Tensor,
        right: &Tensor,
        output: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        self.backward((left, Some(right)), output, gradient)
    }
}

/// Takes a tensor's memory away from it.
#[derive(Default)]
struct Take {
    cpu: Cell<Option<CpuStorage>>,
    cuda: Cell<Option<CudaStorage>>,
    metal: Cell<Option<MetalStorage>>,
}

fn take<S: BackendStorage<Device: BackendDevice<Storage = S>>>(storage: &mut S, into: &Cell<Option<S>>) -> Result<()> {
    let nothing = storage.device().zeros_impl(&().into(), DType::F32)?;
    into.set(Some(std::mem::replace(storage, nothing)));
    Ok(())
}

impl InplaceOp1 for Take {
    fn name(&self) -> &'static str {
        "dist-take"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        take(storage, &self.cpu)
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
        take(storage, &self.cuda)
    }

    fn metal_fwd(&self, storage: &mut MetalStorage, _: &Layout) -> Result<()> {
        take(storage, &self.metal)
    }
}
