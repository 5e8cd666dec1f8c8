//! The parts of a Llama-family model, under the names that transformers gives their tensors.

mod config;
mod tensors;

use candle_core::{D, Device, Module, Result, Tensor};
pub(crate) use config::{Config, refuse_others, setting};
use dist::nn::rotary_emb::rope_thd;
use dist::nn::{Attention, RmsNorm, VarBuilder, rms_norm};
use dist::parallel::{ColumnLinear, Heads, RowLinear, SwiGlu, TensorGroup, VocabularyEmbedding, VocabularyLinear};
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
    pub(crate) fn new(config: &Config, positions: impl Iterator<Item = usize>, device: &Device) -> Result<Self> {
        let angles = positions.flat_map(|position| config.frequencies.iter().map(move |it| position as f32 * it));
        // Also for a GPU, so that all devices train on the same numbers.
        let angles = Tensor::from_iter(angles, &Device::Cpu)?.reshape(((), config.frequencies.len()))?;
        Ok(Self { cos: angles.cos()?.to_device(device)?, sin: angles.sin()?.to_device(device)? })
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
pub(crate) fn embedding(config: &Config, group: &TensorGroup, vb: VarBuilder) -> Result<VocabularyEmbedding> {
    VocabularyEmbedding::new(group, config.vocabulary, config.width, vb.pp(EMBEDDING))
}

pub(crate) struct Block {
    norms: [RmsNorm; 2],
    query: ColumnLinear,
    key: ColumnLinear,
    value: ColumnLinear,
    head_norms: Option<[RmsNorm; 2]>,
    attention: Attention,
    output: RowLinear,
    mlp: SwiGlu,
}

impl Block {
    pub(crate) fn new(config: &Config, index: usize, group: &TensorGroup, vb: VarBuilder) -> Result<Self> {
        let (&Config { width, mlp_width, head_width, .. }, vb) = (config, vb.pp("model.layers").pp(index));
        let (heads, attention, mlp) =
            (Heads::new(group, config.heads, config.key_heads, head_width)?, vb.pp("self_attn"), vb.pp("mlp"));
        let norm = |name| rms_norm(width, config.epsilon, vb.pp(name));
        let head_norm = |name| rms_norm(head_width, config.epsilon, group.summed(attention.pp(name)));
        let widen = |name| ColumnLinear::new(group, width, mlp_width, config.has_mlp_bias, mlp.pp(name));
        Ok(Self {
            norms: [norm("input_layernorm")?, norm("post_attention_layernorm")?],
            query: heads.queries(width, config.has_query_bias, attention.pp("q_proj"))?,
            key: heads.keys(width, config.has_query_bias, attention.pp("k_proj"))?,
            value: heads.keys(width, config.has_query_bias, attention.pp("v_proj"))?,
            head_norms: if config.has_head_norms { Some([head_norm("q_norm")?, head_norm("k_norm")?]) } else { None },
            attention: config.windows[index]
                .into_iter()
                .fold(heads.attention().causal(true), Attention::sliding_window),
            output: heads.output(width, config.has_output_bias, attention.pp("o_proj"))?,
            mlp: SwiGlu::new(
                widen("gate_proj")?,
                widen("up_proj")?,
                RowLinear::new(group, mlp_width, width, config.has_mlp_bias, mlp.pp("down_proj"))?,
            ),
        })
    }

    /// `x` is `(1, tokens, width)`.
    pub(crate) fn forward(&self, x: &Tensor, Positions { cos, sin }: &Positions, context: Context) -> Result<Tensor> {
        let rotated = |mut heads: Tensor, which: usize| {
            if let Some(norm) = self.head_norms.as_ref().map(|norms| &norms[which]) {
                heads = heads.reshape(((), 2 * cos.dim(D::Minus1)?))?.apply(norm)?.reshape(heads.shape())?;
            }
            rope_thd(&heads, cos, sin)
        };
        let layers = [&self.query, &self.key, &self.value];
        let [query, key, mut value] = ColumnLinear::forward_together(layers, &self.norms[0].forward(x)?)?;
        let (query, mut key) = (rotated(query, 0)?, rotated(key, 1)?);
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
    pub(crate) output: VocabularyLinear,
}

impl Head {
    /// If it is tied, it takes the table of the `embedding` in place of reading another.
    pub(crate) fn new(
        config: &Config,
        group: &TensorGroup,
        vb: VarBuilder,
        embedding: Option<&VocabularyEmbedding>,
    ) -> Result<Self> {
        let name = if config.is_tied { EMBEDDING } else { "lm_head" };
        let read = || VocabularyLinear::new(group, config.width, config.vocabulary, false, vb.pp(name));
        Ok(Self {
            norm: rms_norm(config.width, config.epsilon, vb.pp("model.norm"))?,
            output: embedding.filter(|_| config.is_tied).map_or_else(read, |embedding| Ok(embedding.tied()))?,
        })
    }
}
