//! A language model's last layer and its loss as one operation, which holds the logits of only a few tokens at a time.
//!
//! The loss is one number, so its gradients are known but for a factor as soon as the logits are. They are computed
//! then, which spares the backward pass the largest product of the model.

use candle_core::{D, DType, Module, Result, Tensor, bail};
use parking_lot::Mutex;

use super::linear::{Gradients, Linear, Weights};
use crate::autograd::{Gradient, Output, needs_gradient, unary_function};
use crate::kernel::{Matrix, in_rows, vector, vectorized};
use crate::storage::{Locked, plain, tensor, tensor_like};

/// The target of a token that counts for nothing, such as padding or a part of the prompt.
pub const IGNORED: u32 = u32::MAX;

/// The most logits that are held at a time, unless 64 tokens have more.
const MOST_LOGITS: usize = 1 << 24;

/// The mean cross entropy of the logits `head(hidden)` for `targets`, over the tokens whose target is not [`IGNORED`].
///
/// `targets` are `u32`, in the shape of `hidden` without its last dimension. The result is an `f32`, unless `hidden` is
/// `f64`, and NaN if no token counts. Within [`no_grad`](crate::no_grad) it takes a third of the time.
pub fn linear_cross_entropy(hidden: &Tensor, head: &Linear, targets: &Tensor) -> Result<Tensor> {
    linear_cross_entropy_of_part(hidden, head, targets, None)
}

/// Some of the classes, where others have the layer's other rows.
pub struct Classes {
    /// The first that this layer has.
    pub first: usize,
    /// How many there are in all.
    pub total: usize,
    /// How many the largest part has.
    pub most: usize,
    /// See [`Combine`].
    pub combine: Box<Combine>,
}

/// Is given for each token the logarithm of the sum of this part's exponentials, and the target's logit or else 0.
/// Replaces them by those over all parts.
pub type Combine = dyn Fn(&mut [[f32; 2]]) -> Result<()> + Send + Sync;

/// The same for a `head` that has a kernel, and only a `part` of the classes. The input gets that part's term of its gradient.
pub fn linear_cross_entropy_of_part(
    hidden: &Tensor,
    head: &Linear,
    targets: &Tensor,
    part: Option<Classes>,
) -> Result<Tensor> {
    let (shape, width) = (head.result_shape(hidden.dims())?, hidden.dim(D::Minus1)?);
    let (own_classes, tokens) = (shape[shape.len() - 1], &shape[..shape.len() - 1]);
    let classes = part.as_ref().map_or(own_classes, |part| part.total);
    if targets.dims() != tokens {
        bail!("targets of shape {:?} do not fit the tokens {tokens:?}", targets.dims())
    }
    let all: Vec<u32> = targets.flatten_all()?.to_vec1()?;
    let counted: Vec<_> =
        all.iter().enumerate().filter(|(_, target)| **target != IGNORED).map(|(at, it)| (at, *it as usize)).collect();
    if let Some((token, target)) = counted.iter().find(|(_, target)| *target >= classes) {
        bail!("token {token} has the target {target}, but there are only {classes} classes")
    }
    if counted.is_empty() {
        let wide = if hidden.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        return Tensor::new(f32::NAN, hidden.device())?.to_dtype(wide);
    }
    if !head.has_kernel(hidden) {
        return with_tensors(&hidden.reshape((all.len(), width))?, head, &counted);
    }

    let inputs = Linear::operands(hidden, &[head]);
    let (x, weights, has_input) = (plain(hidden)?, Weights::new(head)?, needs_gradient(hidden));
    let loss = Loss { x, weights, counted, classes: own_classes, part, has_input };
    let (value, gradients) = loss.compute(inputs.iter().any(needs_gradient))?;
    let first = Mutex::new(Some(gradients));
    unary_function(
        &inputs,
        Output::Owned(tensor(vec![value], (), DType::F32)?),
        move |Gradient { gradient, .. }| {
            // The first backward pass gives them away.
            let (mut of_x, mut sums) = first.lock().take().map_or_else(|| loss.compute(true).map(|(_, it)| it), Ok)?;
            let factor = gradient.to_scalar::<f32>()?;
            if factor != 1.0 {
                of_x.iter_mut().flatten().for_each(|value| *value *= factor);
                sums.scale(factor);
            }
            let of_x = of_x.map(|values| tensor_like(values, &loss.x)).transpose()?;
            Ok([of_x].into_iter().chain(loss.weights.deliver(sums)?).collect())
        },
    )
}

struct Loss {
    x: Tensor,
    weights: Weights,
    /// Each token that counts, with its target.
    counted: Vec<(usize, usize)>,
    classes: usize,
    part: Option<Classes>,
    has_input: bool,
}

/// Those of the input, if it needs one, and of the layer.
type AllGradients = (Option<Vec<f32>>, Gradients);

impl Loss {
    fn compute(&self, with_gradients: bool) -> Result<(f32, AllGradients)> {
        let (Self { x, weights, counted, .. }, classes) = (self, self.classes);
        let (input, width) = (Locked::new(x)?, x.dim(D::Minus1)?);
        let (mut of_x, mut sums) = (self.has_input.then(|| vec![0.0; x.elem_count()]), Gradients::default());
        let (share, mut total) = (1.0 / counted.len() as f32, 0.0);
        let chunks =
            counted.len().div_ceil((MOST_LOGITS / self.part.as_ref().map_or(classes, |part| part.most)).max(64));
        for chunk in counted.chunks(counted.len().div_ceil(chunks)) {
            let mut rows = vec![0.0; chunk.len() * width];
            for ((token, _), row) in chunk.iter().zip(rows.chunks_mut(width.max(1))) {
                input.matrix().read_row(*token, row);
            }
            let rows = Matrix::new(&rows, chunk.len(), width);
            let (mut logits, low) = weights.forward(rows)?;
            total += to_gradients(&mut logits, (classes, self.part.as_ref()), chunk, share)?;
            if with_gradients {
                let (mut of_rows, of_y) = (Vec::new(), (&logits[..], Matrix::new(&logits, chunk.len(), classes)));
                weights.backward(rows, &low, of_y, of_x.is_some().then_some(&mut of_rows), &mut sums)?;
                for ((token, _), row) in chunk.iter().zip(of_rows.chunks(width.max(1))) {
                    of_x.iter_mut().for_each(|of_x| of_x[token * width..][..width].copy_from_slice(row));
                }
            }
        }
        Ok(((total / counted.len() as f64) as f32, (of_x, sums)))
    }
}

/// Replaces the logits of `tokens`, each of which has a `share` in the loss, by their gradients. Gives the losses' sum.
fn to_gradients(
    logits: &mut [f32],
    (classes, part): (usize, Option<&Classes>),
    tokens: &[(usize, usize)],
    share: f32,
) -> Result<f64> {
    let place =
        |token: usize| tokens[token].1.checked_sub(part.map_or(0, |part| part.first)).filter(|at| *at < classes);
    let own = in_rows(logits, classes, |first, logits| {
        vectorized(
            #[inline(always)]
            || {
                let mut found = Vec::new();
                for (token, logits) in (first..).zip(logits.chunks_exact_mut(classes)) {
                    let target = place(token).map_or(0.0, |at| logits[at]);
                    found.push([vector::softmax(logits, share), target]);
                }
                found
            },
        )
    });
    let (own, mut all) = (own.concat(), own.concat());
    if let Some(part) = part {
        (part.combine)(&mut all)?;
        in_rows(logits, classes, |first, logits| {
            for (token, logits) in (first..).zip(logits.chunks_exact_mut(classes)) {
                let factor = vector::exp(own[token][0] - all[token][0]);
                logits.iter_mut().for_each(|it| *it *= factor);
            }
        });
    }
    (0..tokens.len()).filter_map(|token| Some(token * classes + place(token)?)).for_each(|at| logits[at] -= share);
    Ok(all.iter().map(|[sum, target]| f64::from(sum - target)).sum())
}

/// `counted` has each token that counts, with its target.
fn with_tensors(hidden: &Tensor, head: &Linear, counted: &[(usize, usize)]) -> Result<Tensor> {
    let column =
        |of: fn(&(usize, usize)) -> usize| Tensor::from_iter(counted.iter().map(|it| of(it) as u32), hidden.device());
    let logits = head.forward(&hidden.index_select(&column(|it| it.0)?, 0)?)?;
    let wide = if logits.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    candle_nn::loss::cross_entropy(&logits.to_dtype(wide)?, &column(|it| it.1)?)
}
