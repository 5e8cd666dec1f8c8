//! One micro-batch in one stage: a graph that begins at what has arrived, and ends at what leaves.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{DType, Device, Result, Tensor, bail};
use dist_ddp::candle::GraphAnchor;
use dist_nn::autograd::{Gradient, Output, needs_gradient, unary_function};

/// What the latest backward pass has found. One that overflows `f16` is repeated from a smaller `seed`.
struct Found {
    seed: f64,
    gradients: Vec<Option<Tensor>>,
}

pub(super) struct Activations {
    /// Those that need a gradient.
    inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    found: Arc<Mutex<Found>>,
    anchor: Arc<GraphAnchor>,
}

fn lock(found: &Mutex<Found>) -> MutexGuard<'_, Found> {
    found.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Activations {
    /// Runs a stage on tensors, each with whether it needs a gradient.
    pub(super) fn forward(
        arrived: Vec<(Tensor, bool)>,
        device: &Device,
        stage: impl FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>>,
    ) -> Result<Self> {
        let found = Arc::new(Mutex::new(Found { seed: 1.0, gradients: vec![None; arrived.len()] }));
        let mut own =
            Self { inputs: Vec::new(), outputs: Vec::new(), found, anchor: Arc::new(GraphAnchor::new(device)?) };
        let mut inputs = Vec::new();
        for (values, is_tracked) in arrived {
            let (found, place) = (own.found.clone(), own.inputs.len());
            let keep = move |Gradient { gradient, .. }| {
                lock(&found).gradients[place] = Some(gradient.detach());
                Ok(Vec::new())
            };
            inputs.push(if is_tracked {
                unary_function(&[own.anchor.tensor()], Output::Shared(values), keep)?
            } else {
                values
            });
            own.inputs.extend(inputs.last().filter(|_| is_tracked).map(Tensor::detach));
        }
        Ok(Self { outputs: stage(inputs)?, ..own })
    }

    /// What goes to the next stage.
    pub(super) fn leaving(&self) -> Vec<(Tensor, bool)> {
        self.outputs.iter().map(|output| (output.detach(), needs_gradient(output))).collect()
    }

    /// The loss, which is the last stage's only output.
    pub(super) fn loss(&self) -> Result<&Tensor> {
        match &self.outputs[..] {
            [loss] if loss.elem_count() == 1 => Ok(loss),
            all => bail!(
                "the last stage must give only the loss, not tensors of the shapes {:?}",
                Vec::from_iter(all.iter().map(Tensor::dims))
            ),
        }
    }

    /// A number to take for the loss. Without the outputs' `gradients` it is the loss, and with them 0.
    pub(super) fn root(&self, gradients: Option<Vec<Tensor>>) -> Result<Tensor> {
        let (value, gradients) = match gradients {
            Some(gradients) => (Tensor::zeros((), DType::F32, self.anchor.tensor().device())?, gradients),
            None => (
                self.loss()?.detach(),
                Vec::from_iter(needs_gradient(self.loss()?).then(|| self.outputs[0].ones_like()).transpose()?),
            ),
        };
        let (tracked, found) =
            (Vec::from_iter(self.outputs.iter().filter(|it| needs_gradient(it))), self.found.clone());
        if !tracked.iter().map(|it| (it.shape(), it.dtype())).eq(gradients.iter().map(|it| (it.shape(), it.dtype()))) {
            bail!("the gradients from the next stage do not fit this one's outputs")
        }
        unary_function(&tracked, Output::Shared(value), move |Gradient { gradient, .. }| {
            let seed = gradient.to_dtype(DType::F64)?.sum_all()?.to_scalar::<f64>()?;
            let count = lock(&found).gradients.len();
            *lock(&found) = Found { seed, gradients: vec![None; count] };
            gradients.iter().map(|it| if seed == 1.0 { Ok(it.clone()) } else { it * seed }.map(Some)).collect()
        })
    }

    /// What goes to the stage before, after the backward pass.
    pub(super) fn gradients(self) -> Result<Vec<(Tensor, bool)>> {
        let Found { seed, gradients } = &*lock(&self.found);
        let of = |(input, gradient): (&Tensor, &Option<Tensor>)| match gradient {
            Some(gradient) if *seed == 1.0 => Ok(gradient.clone()),
            Some(gradient) => (gradient.to_dtype(DType::F32)? / *seed)?.to_dtype(input.dtype()),
            None => input.zeros_like(),
        };
        self.inputs.iter().zip(gradients).map(|pair| Ok((of(pair)?, false))).collect()
    }
}
