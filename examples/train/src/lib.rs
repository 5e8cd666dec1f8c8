//! A transformer language model with the layout and the tensor names of GPT-2.
//!
//! It is ordinary candle code, but for the three calls of `units.wrap` in [`Gpt::new`]. They mark the parts that are
//! gathered, freed and reduced together.

use candle_core::{D, Device, Module, Result, Tensor};
use candle_nn::{Activation, Init, Linear, VarBuilder, ops};
use dist::ddp::candle::{Unit, Units};

const SMALL_RANDOM: Init = Init::Randn { mean: 0.0, stdev: 0.02 };

/// What tells one model of this layout from another.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// How many different tokens there are.
    pub vocabulary: usize,
    /// The most tokens that it reads at once.
    pub context: usize,
    /// The length of each token's vector.
    pub width: usize,
    /// The attention heads of a block.
    pub heads: usize,
    /// The number of blocks.
    pub blocks: usize,
    /// The non-linearity of the blocks' MLPs.
    pub activation: Activation,
}

/// Maps tokens of the shape `(batch, time)` to the logits of each one's successor.
pub struct Gpt {
    embedding: Unit<Embedding>,
    blocks: Vec<Unit<Block>>,
    head: Unit<Head>,
}

impl Gpt {
    /// Builds the model inside `Ddp::build`.
    pub fn new(config: Config, vb: VarBuilder, units: &Units) -> Result<Self> {
        let block = |index| units.wrap(vb.pp("h").pp(index), move |vb| Block::new(config, vb));
        Ok(Self {
            embedding: units.wrap(vb.clone(), move |vb| Embedding::new(config, vb))?,
            blocks: (0..config.blocks).map(block).collect::<Result<_>>()?,
            head: units.wrap(vb.clone(), move |vb| Head::new(config, vb))?,
        })
    }

    /// The mean cross entropy of predicting each token of `sequences` from those before it.
    pub fn loss(&self, sequences: &Tensor) -> Result<Tensor> {
        let time = sequences.dim(1)? - 1;
        let logits = self.forward(&sequences.narrow(1, 0, time)?)?;
        candle_nn::loss::cross_entropy(&logits.flatten_to(1)?, &sequences.narrow(1, 1, time)?.flatten_all()?)
    }
}

impl Module for Gpt {
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let x = tokens.apply(&self.embedding)?;
        self.blocks.iter().try_fold(x, |x, block| x.apply(block))?.apply(&self.head)
    }
}

struct Embedding {
    tokens: candle_nn::Embedding,
    positions: Tensor,
}

impl Embedding {
    fn new(config: Config, vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            tokens: candle_nn::Embedding::new(token_vectors(config, &vb)?, config.width),
            positions: vb.get_with_hints((config.context, config.width), "wpe.weight", SMALL_RANDOM)?,
        })
    }
}

impl Module for Embedding {
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        tokens.apply(&self.tokens)?.broadcast_add(&self.positions.narrow(0, 0, tokens.dim(1)?)?)
    }
}

struct Block {
    attention_norm: LayerNorm,
    query_key_value: Linear,
    attention_out: Linear,
    mlp_norm: LayerNorm,
    mlp_in: Linear,
    activation: Activation,
    mlp_out: Linear,
    heads: usize,
}

impl Block {
    fn new(Config { width, heads, activation, .. }: Config, vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            attention_norm: LayerNorm::new(width, vb.pp("ln_1"))?,
            query_key_value: linear(width, 3 * width, vb.pp("attn.c_attn"))?,
            attention_out: linear(width, width, vb.pp("attn.c_proj"))?,
            mlp_norm: LayerNorm::new(width, vb.pp("ln_2"))?,
            mlp_in: linear(width, 4 * width, vb.pp("mlp.c_fc"))?,
            activation,
            mlp_out: linear(4 * width, width, vb.pp("mlp.c_proj"))?,
            heads,
        })
    }

    fn attend(&self, x: &Tensor) -> Result<Tensor> {
        let (batch, time, width) = x.dims3()?;
        let head_width = width / self.heads;
        let all = x.apply(&self.query_key_value)?.reshape((batch, time, 3, self.heads, head_width))?;
        let all = all.permute((2, 0, 3, 1, 4))?.contiguous()?;
        let (query, key, value) = (all.get(0)?, all.get(1)?, all.get(2)?);

        let scores =
            (query / (head_width as f64).sqrt())?.matmul(&key.t()?)?.broadcast_add(&causal_mask(time, x.device())?)?;
        // Not `softmax_last_dim`, which passes no gradient on.
        let mixed = ops::softmax(&scores, D::Minus1)?.matmul(&value)?;
        mixed.transpose(1, 2)?.reshape((batch, time, width))?.apply(&self.attention_out)
    }
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = (x + self.attend(&x.apply(&self.attention_norm)?)?)?;
        &x + x.apply(&self.mlp_norm)?.apply(&self.mlp_in)?.apply(&self.activation)?.apply(&self.mlp_out)?
    }
}

struct Head {
    norm: LayerNorm,
    logits: Linear,
}

impl Head {
    fn new(config: Config, vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            norm: LayerNorm::new(config.width, vb.pp("ln_f"))?,
            logits: Linear::new(token_vectors(config, &vb)?, None),
        })
    }
}

impl Module for Head {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.apply(&self.norm)?.apply(&self.logits)
    }
}

/// candle's own `LayerNorm` passes no gradient on.
struct LayerNorm {
    weight: Tensor,
    bias: Tensor,
}

impl LayerNorm {
    fn new(width: usize, vb: VarBuilder) -> Result<Self> {
        Ok(Self { weight: vb.get_with_hints(width, "weight", Init::Const(1.0))?, bias: vb.get(width, "bias")? })
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::layer_norm_slow(x, &self.weight, &self.bias, 1e-5)
    }
}

/// The embedding and the head ask for the same name, which ties their weights.
fn token_vectors(config: Config, vb: &VarBuilder) -> Result<Tensor> {
    vb.get_with_hints((config.vocabulary, config.width), "wte.weight", SMALL_RANDOM)
}

/// GPT-2 stores its matrices with one row for each input.
fn linear(inputs: usize, outputs: usize, vb: VarBuilder) -> Result<Linear> {
    let weight = vb.get_with_hints((inputs, outputs), "weight", SMALL_RANDOM)?;
    Ok(Linear::new(weight.t()?, Some(vb.get(outputs, "bias")?)))
}

/// Added to the attention scores, it hides each token's future.
fn causal_mask(time: usize, device: &Device) -> Result<Tensor> {
    let row = |query| (0..time).map(move |key| if key > query { f32::NEG_INFINITY } else { 0.0 });
    Tensor::from_vec((0..time).flat_map(row).collect(), (time, time), device)
}
