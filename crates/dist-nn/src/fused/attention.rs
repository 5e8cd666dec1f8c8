//! Scaled dot-product attention.

use std::ops::Range;

use candle_core::{D, DType, Result, Tensor, bail};

use crate::autograd::{Gradient, Output, needs_gradient, unary_function};
use crate::kernel::attention::Problem;
use crate::storage::{Locked, have_kernels, plain, tensor, tensor_like};

/// Which keys each query attends to, and how. Its memory is linear in the number of tokens.
///
/// There may be fewer heads of keys and values than of queries, each for a group of those. There may be more keys than
/// queries, as with a cache: the last query is then at the last key. A query that sees no key gives zeros.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// let (queries, keys) = (Tensor::ones((2, 5, 4 * 8), DType::F32, &Device::Cpu)?, Tensor::ones((2, 5, 8), DType::F32, &Device::Cpu)?);
/// let mixed = dist_nn::Attention::new(8).causal(true).forward(&queries, &keys, &keys)?;
/// assert_eq!(mixed.dims(), [2, 5, 32]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Attention {
    head_width: usize,
    /// See [`Self::part_of_groups`].
    groups: Option<(usize, usize)>,
    scale: f32,
    is_causal: bool,
    window: Option<usize>,
    lengths: Option<Vec<usize>>,
    /// Added to the scores, to whose `(batch, heads, queries, keys)` it is broadcast.
    bias: Option<Tensor>,
    cap: Option<f32>,
}

/// `candle_nn::ops::sdpa`, with a backward pass and on any device. See [`Attention`].
///
/// The tensors are `(batch, heads, tokens, width)`. `mask` is added to the scores. A `softcapping` of 1 is none.
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    let (batch, heads, tokens, width) = q.dims4()?;
    let (bias, cap) = (mask.cloned(), (softcapping != 1.0).then_some(softcapping));
    let attention = Attention { scale, bias, cap, ..Attention::new(width).causal(do_causal) };
    let by_token = |it: &Tensor| it.transpose(1, 2)?.flatten_from(2);
    let mixed = attention.forward(&by_token(q)?, &by_token(k)?, &by_token(v)?)?;
    mixed.reshape((batch, tokens, heads, v.dim(3)?))?.transpose(1, 2)
}

impl Attention {
    /// Of every query to every key, with scores that are divided by the root of `head_width`.
    pub fn new(head_width: usize) -> Self {
        let scale = (head_width as f64).sqrt().recip() as f32;
        Self { head_width, groups: None, scale, is_causal: false, window: None, lengths: None, bias: None, cap: None }
    }

    /// Whether no query sees a later key.
    pub fn causal(self, is_causal: bool) -> Self {
        Self { is_causal, ..self }
    }

    /// Lets each query see only the last `keys` up to its own, that one included. It makes the attention causal.
    pub fn sliding_window(self, keys: usize) -> Self {
        Self { window: Some(keys), is_causal: true, ..self }
    }

    /// Hides the keys for which `mask`, of the shape `(batch, keys)`, is 0.
    pub fn padding(self, mask: &Tensor) -> Result<Self> {
        let ((batch, keys), is_kept) = (mask.dims2()?, mask.to_dtype(DType::F32)?.ne(0.0)?);
        let filled = |value: f32| Tensor::full(value, (batch, keys), mask.device());
        let bias = is_kept.where_cond(&filled(0.0)?, &filled(f32::NEG_INFINITY)?)?;
        Ok(Self { bias: Some(bias.reshape((batch, 1, 1, keys))?), ..self })
    }

    /// Takes a batch of one for sequences of these lengths, one after the other, each of which sees only itself.
    ///
    /// That spends no time on padding.
    pub fn packed(self, lengths: &[usize]) -> Self {
        Self { lengths: Some(lengths.to_vec()), ..self }
    }

    /// For some of a model's heads: `size` heads of queries share one of keys, and the first group lacks `missing`.
    #[doc(hidden)]
    pub fn part_of_groups(self, size: usize, missing: usize) -> Self {
        Self { groups: Some((size, missing)), ..self }
    }

    fn groups(&self, heads: usize, key_heads: usize) -> (usize, usize) {
        self.groups.unwrap_or((heads / key_heads.max(1), 0))
    }

    /// The mixed values. All tensors are `(batch, tokens, heads * width)`, as linear layers give and take them.
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let ((batch, queries, q_width), (_, keys, k_width), v_width) = (q.dims3()?, k.dims3()?, v.dims3()?.2);
        let (heads, key_heads) = (q_width / self.head_width.max(1), k_width / self.head_width.max(1));
        let are_whole = [q_width, k_width].iter().all(|width| *width > 0 && width.is_multiple_of(self.head_width));
        let groups @ (group, missing) = self.groups(heads, key_heads);
        let has_keys = group > 0 && (missing + heads).div_ceil(group) == key_heads;
        let are_grouped = are_whole && has_keys && v_width > 0 && v_width.is_multiple_of(key_heads);
        if !are_grouped || k.dims()[0] != batch || v.dims()[..2] != [batch, keys] {
            let (q, k, v, width) = (q.dims(), k.dims(), v.dims(), self.head_width);
            bail!("queries {q:?}, keys {k:?} and values {v:?} do not fit each other, with heads of {width}")
        }
        let sequences = self.sequences(batch, queries, keys)?;
        let has_kernel = have_kernels([q, k, v].into_iter().chain(&self.bias)) && !self.bias.iter().any(needs_gradient);
        if !has_kernel || self.cap.is_some() {
            return self.with_tensors([q, k, v], heads, &sequences);
        }

        // The bias is spread by its strides alone.
        let bias = self.bias.as_ref().map(plain).transpose()?;
        let strides = bias.as_ref().map(|it| it.broadcast_as((batch, heads, queries, keys))).transpose()?;
        let strides = strides.map_or([0; 4], |it| [0, 1, 2, 3].map(|axis| it.stride()[axis]));
        let (operands, own) = ([plain(q)?, plain(k)?, plain(v)?], self.clone());
        let solve = move |of_out: Option<&Tensor>| -> Result<Vec<Tensor>> {
            let ([q, k, v], bias) = (operands.each_ref().map(Locked::new), bias.as_ref().map(Locked::new).transpose()?);
            let (locked, bias) = ([q?, k?, v?], bias.as_ref().map(Locked::floats));
            let Attention { head_width, scale, is_causal, window, .. } = own;
            let (bias, sequences) = (bias.as_deref().map(|bias| (bias, strides)), &sequences[..]);
            let problem = Problem {
                operands: locked.each_ref().map(Locked::matrix),
                head_width,
                groups,
                scale,
                sequences,
                is_causal,
                window,
                bias,
            };
            let Some(of_out) = of_out else {
                return Ok(vec![tensor(
                    problem.forward(),
                    (batch, queries, heads * v_width / key_heads),
                    operands[0].dtype(),
                )?]);
            };
            let gradients = problem.backward(Locked::new(&plain(of_out)?)?.matrix());
            gradients.into_iter().zip(&operands).map(|(values, like)| tensor_like(values, like)).collect()
        };
        unary_function(&[q, k, v], Output::Owned(solve(None)?.remove(0)), move |Gradient { gradient, .. }| {
            Ok(solve(Some(&gradient))?.into_iter().map(Some).collect())
        })
    }

    /// Each sequence's queries and keys, among those of the whole batch.
    fn sequences(&self, batch: usize, queries: usize, keys: usize) -> Result<Vec<(Range<usize>, Range<usize>)>> {
        let Some(lengths) = &self.lengths else {
            return Ok((0..batch).map(|at| (at * queries..(at + 1) * queries, at * keys..(at + 1) * keys)).collect());
        };
        let total: usize = lengths.iter().sum();
        if (batch, queries, keys) != (1, total, total) || self.bias.is_some() {
            bail!(
                "packed sequences of {total} tokens need no padding, and a batch of 1, not {batch} of {queries} queries and {keys} keys"
            )
        }
        let ranges = lengths.iter().scan(0, |next, len| Some(std::mem::replace(next, *next + len)..*next));
        Ok(ranges.map(|range| (range.clone(), range)).collect())
    }

    /// Its memory grows with the square of a sequence's length.
    fn with_tensors(
        &self,
        [q, k, v]: [&Tensor; 3],
        heads: usize,
        sequences: &[(Range<usize>, Range<usize>)],
    ) -> Result<Tensor> {
        if self.lengths.is_some() && sequences.len() > 1 {
            let alone = Self { lengths: None, ..self.clone() };
            let one = |(tokens, _): &(Range<usize>, _)| {
                let [q, k, v] = [q, k, v].map(|it| it.narrow(1, tokens.start, tokens.len()));
                alone.with_tensors([&q?, &k?, &v?], heads, &[])
            };
            return Tensor::cat(
                &sequences.iter().filter(|it| !it.0.is_empty()).map(one).collect::<Result<Vec<_>>>()?,
                1,
            );
        }
        let ((batch, queries, _), keys, key_heads) = (q.dims3()?, k.dim(1)?, k.dim(2)? / self.head_width);
        let wide = if q.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let by_head = |it: &Tensor, own: usize, (group, missing): (usize, usize)| {
            let (tokens, width) = (it.dim(1)?, it.dim(2)? / own);
            let grouped = it.reshape((batch, tokens, own, 1, width))?.expand((batch, tokens, own, group, width))?;
            grouped
                .reshape((batch, tokens, own * group, width))?
                .narrow(2, missing, heads)?
                .transpose(1, 2)?
                .contiguous()
        };
        let groups = self.groups(heads, key_heads);
        let scores = (by_head(q, heads, (1, 0))?.matmul(&by_head(k, key_heads, groups)?.t()?)?.to_dtype(wide)?
            * f64::from(self.scale))?;
        let scores = self.cap.map(f64::from).map_or(Ok(scores.clone()), |cap| (scores / cap)?.tanh()? * cap)?;
        let hides = |query: usize, key: usize| {
            let (query, key) = (query + keys, key + queries);
            (self.is_causal && key > query) || self.window.is_some_and(|window| key + window <= query)
        };
        let mask = (0..queries * keys).map(|at| if hides(at / keys, at % keys) { f32::NEG_INFINITY } else { 0.0 });
        let mask = Tensor::from_vec(mask.collect(), (queries, keys), q.device())?.to_dtype(wide)?;
        let mask = self.bias.as_ref().map_or(Ok(mask.clone()), |bias| bias.to_dtype(wide)?.broadcast_add(&mask))?;
        let scores = scores.broadcast_add(&mask)?;
        let powers = scores.broadcast_sub(&scores.detach().max_keepdim(D::Minus1)?.maximum(f32::MIN)?)?.exp()?;
        // The sum is at least 1, unless no key is seen.
        let weights = powers.broadcast_div(&powers.sum_keepdim(D::Minus1)?.maximum(0.5)?)?.to_dtype(v.dtype())?;
        weights.matmul(&by_head(v, key_heads, groups)?)?.transpose(1, 2)?.flatten_from(2)
    }
}
