//! The parts of a Llama-family model, under the names that transformers gives their tensors.

mod config;
mod tensors;

use candle_core::{D, Device, Module, Result, Tensor};
pub(crate) use config::{Config, refuse_others, setting};
use dist::nn::rotary_emb::rope_thd;
use dist::nn::{Attention, Embedding, Linear, RmsNorm, SwiGlu, VarBuilder, linear_b, linear_no_bias, rms_norm};
pub(crate) use tensors::check_weights;

/// The layers that get adapters.
pub(crate) const LINEAR_LAYERS: [&str; 7] =
    ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];
const EMBEDDING: &str = "model.embed_tokens";

/// Where each token of a pass stands in its sequence.
#[derive(Clone)]
pub(crate) struct Positions {
    cos: Tensor,
    sin: Tensor,
}

impl Positions {
    pub(crate) fn new(config: &Config, positions: impl Iterator<Item = usize>) -> Result<Self> {
        let angles = positions.flat_map(|position| config.frequencies.iter().map(move |it| position as f32 * it));
        let angles = Tensor::from_iter(angles, &Device::Cpu)?.reshape(((), config.frequencies.len()))?;
        Ok(Self { cos: angles.cos()?, sin: angles.sin()? })
    }
}

/// A block's keys and values of the tokens so far.
pub(crate) type Cache = Option<(Tensor, Tensor)>;

/// Which tokens those of a pass attend to.
pub(crate) enum Context<'a> {
    /// The pass has whole sequences of these lengths, one after the other.
    Packed(&'a [usize]),
    Cached(&'a mut Cache),
}

/// All constructors take the `VarBuilder` of the whole model.
pub(crate) fn embedding(config: &Config, vb: VarBuilder) -> Result<Embedding> {
    dist::nn::embedding(config.vocabulary, config.width, vb.pp(EMBEDDING))
}

pub(crate) struct Block {
    norms: [RmsNorm; 2],
    query: Linear,
    key: Linear,
    value: Linear,
    head_norms: Option<[RmsNorm; 2]>,
    attention: Attention,
    output: Linear,
    mlp: SwiGlu,
}

impl Block {
    pub(crate) fn new(config: &Config, index: usize, vb: VarBuilder) -> Result<Self> {
        let (&Config { width, mlp_width, head_width, .. }, vb) = (config, vb.pp("model.layers").pp(index));
        let norm = |size, name| rms_norm(size, config.epsilon, vb.pp(name));
        let head_norms = || Ok([norm(head_width, "self_attn.q_norm")?, norm(head_width, "self_attn.k_norm")?]);
        let to_heads = |heads, name| linear_b(width, heads * head_width, config.has_query_bias, vb.pp(name));
        let mlp = |inputs, outputs, name| linear_b(inputs, outputs, config.has_mlp_bias, vb.pp("mlp").pp(name));
        let causal = Attention::new(head_width).causal(true);
        Ok(Self {
            norms: [norm(width, "input_layernorm")?, norm(width, "post_attention_layernorm")?],
            query: to_heads(config.heads, "self_attn.q_proj")?,
            key: to_heads(config.key_heads, "self_attn.k_proj")?,
            value: to_heads(config.key_heads, "self_attn.v_proj")?,
            head_norms: config.has_head_norms.then(|| -> Result<_> { head_norms() }).transpose()?,
            attention: config.windows[index].into_iter().fold(causal, Attention::sliding_window),
            output: linear_b(config.heads * head_width, width, config.has_output_bias, vb.pp("self_attn.o_proj"))?,
            mlp: SwiGlu::new(
                mlp(width, mlp_width, "gate_proj")?,
                mlp(width, mlp_width, "up_proj")?,
                mlp(mlp_width, width, "down_proj")?,
            ),
        })
    }

    /// `x` is `(1, tokens, width)`.
    pub(crate) fn forward(&self, x: &Tensor, Positions { cos, sin }: &Positions, context: Context) -> Result<Tensor> {
        let normed = self.norms[0].forward(x)?;
        let rotated = |layer: &Linear, which: usize| {
            let mut heads = layer.forward(&normed)?;
            if let Some(norm) = self.head_norms.as_ref().map(|norms| &norms[which]) {
                heads = heads.reshape(((), 2 * cos.dim(D::Minus1)?))?.apply(norm)?.reshape(heads.shape())?;
            }
            rope_thd(&heads, cos, sin)
        };
        let (query, mut key, mut value) =
            (rotated(&self.query, 0)?, rotated(&self.key, 1)?, self.value.forward(&normed)?);
        let mixed = match context {
            Context::Packed(lengths) => self.attention.clone().packed(lengths).forward(&query, &key, &value)?,
            Context::Cached(cache) => {
                if let Some((keys, values)) = cache.take() {
                    (key, value) = (Tensor::cat(&[keys, key], 1)?, Tensor::cat(&[values, value], 1)?);
                }
                let (keys, values) = cache.insert((key, value));
                self.attention.forward(&query, keys, values)?
            }
        };
        let x = (x + mixed.apply(&self.output)?)?;
        x.apply(&self.norms[1])?.apply(&self.mlp)? + x
    }
}

pub(crate) struct Head {
    pub(crate) norm: RmsNorm,
    pub(crate) output: Linear,
}

impl Head {
    pub(crate) fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            norm: rms_norm(config.width, config.epsilon, vb.pp("model.norm"))?,
            output: linear_no_bias(
                config.width,
                config.vocabulary,
                vb.pp(if config.is_tied { EMBEDDING } else { "lm_head" }),
            )?,
        })
    }
}
