//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use candle_core::DType;
use clap::{ArgGroup, Args, Parser, ValueEnum};
use dist::ddp::Strategy;

/// Fine-tunes Llama, Mistral and Qwen models, and generates text with them.
#[derive(Parser)]
#[command(version)]
pub(crate) enum Command {
    /// Trains a model on a file of text or conversations
    Finetune(Box<Finetune>),
    /// Has a model answer or continue a prompt
    Generate(Generate),
}

#[derive(Args)]
pub(crate) struct Common {
    /// A folder, or a name on the Hugging Face hub such as HuggingFaceTB/SmolLM2-135M-Instruct
    #[arg(long, value_name = "NAME|FOLDER")]
    pub(crate) model: PathBuf,

    /// The type of the weights, whatever the files hold
    #[arg(long, default_value = "f32")]
    pub(crate) dtype: Precision,

    /// Decides all that is random
    #[arg(long, value_name = "K", default_value_t = 0)]
    pub(crate) seed: u64,

    /// End the output with the results as a line of JSON
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct Layout {
    /// Processes to start [default: tensor times pipeline, or this is one rank of its launcher's job]
    #[arg(long, value_name = "N", help_heading = "Ranks and memory")]
    pub(crate) ranks: Option<NonZeroUsize>,

    /// The ranks that share each layer
    #[arg(long, value_name = "T", default_value = "1", help_heading = "Ranks and memory")]
    pub(crate) tensor: NonZeroUsize,

    /// The ranks among which the blocks are dealt out
    #[arg(long, value_name = "P", default_value = "1", help_heading = "Ranks and memory")]
    pub(crate) pipeline: NonZeroUsize,

    /// What each of the N / (T * P) copies of the model keeps of it in training
    #[arg(long, default_value = "no-shard", help_heading = "Ranks and memory")]
    pub(crate) strategy: StrategyName,
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
#[command(group = ArgGroup::new("result").args(["export", "checkpoint", "no_save"]).required(true).multiple(true))]
pub(crate) struct Finetune {
    #[command(flatten)]
    pub(crate) common: Common,

    /// Plain text, or JSON Lines whose rows have `text`, `messages` or `input_ids`
    #[arg(long, value_name = "FILE")]
    pub(crate) data: PathBuf,

    /// Write the trained model there, for transformers and for `generate`
    #[arg(long, value_name = "FOLDER")]
    pub(crate) export: Option<PathBuf>,

    /// Keep nothing of the trained model, as in a trial or a benchmark
    #[arg(long, conflicts_with_all = ["export", "checkpoint"])]
    no_save: bool,

    /// Where each rank trains
    #[arg(long, default_value = "cpu")]
    pub(crate) device: DeviceName,

    /// The step to stop at, counted from the start of training [default: three epochs]
    #[arg(long, value_name = "N")]
    pub(crate) steps: Option<u64>,

    /// The examples of one step, on all ranks together
    #[arg(long, value_name = "N", default_value = "8")]
    pub(crate) batch: NonZeroUsize,

    /// The most tokens of an example. Longer rows are cut
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(2..))]
    pub(crate) seq_len: u32,

    /// Do not shuffle the examples
    #[arg(long)]
    pub(crate) in_order: bool,

    /// The examples at the end of the file that only measure the loss [default: 5%, up to 64, of 100 or more shuffled ones]
    #[arg(long, value_name = "N")]
    pub(crate) held_out: Option<usize>,

    /// The highest learning rate [default: 5e-5, or 5e-4 with --lora]
    #[arg(long, value_name = "X", value_parser = at_least_zero, help_heading = "Optimizer")]
    pub(crate) lr: Option<f64>,

    /// How the learning rate goes on after the warm-up
    #[arg(long, default_value = "constant", help_heading = "Optimizer")]
    pub(crate) schedule: ScheduleName,

    /// The first steps, in which the learning rate rises from 0
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Optimizer")]
    pub(crate) warmup: u64,

    /// AdamW's, for all but biases and norms
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = at_least_zero, help_heading = "Optimizer")]
    pub(crate) weight_decay: f64,

    /// Clip the gradient to this norm; 0 for no clipping
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = at_least_zero, help_heading = "Optimizer")]
    pub(crate) max_grad_norm: f64,

    /// Train only adapters of this rank, on the linear layers of each block
    #[arg(long, value_name = "RANK", help_heading = "Optimizer")]
    pub(crate) lora: Option<NonZeroUsize>,

    /// Resume from this folder if it has a checkpoint, and save there, also after Ctrl-C
    #[arg(long, value_name = "FOLDER", help_heading = "Checkpoints")]
    pub(crate) checkpoint: Option<PathBuf>,

    /// The steps between two checkpoints and two held-out losses; 0 for only the first and the last
    #[arg(long, value_name = "N", default_value_t = 100, help_heading = "Checkpoints")]
    pub(crate) save_every: u64,

    /// Resume with other data or another seed, by beginning the next epoch
    #[arg(long, requires = "checkpoint", help_heading = "Checkpoints")]
    pub(crate) restart_epoch: bool,

    #[command(flatten)]
    pub(crate) layout: Layout,

    /// The order of a pipeline's passes
    #[arg(long, default_value = "1f1b", help_heading = "Ranks and memory")]
    pub(crate) pipeline_schedule: PipelineSchedule,

    /// Replace lost ranks with new processes
    #[arg(long, help_heading = "Ranks and memory")]
    pub(crate) elastic: bool,

    /// Keep no activations within a block, and take a third longer
    #[arg(long, help_heading = "Ranks and memory")]
    pub(crate) recompute: bool,

    /// A rank goes through its examples in passes of at most so many tokens, or of one example
    #[arg(long, value_name = "N", default_value_t = 1024, help_heading = "Ranks and memory")]
    pub(crate) micro_batch_tokens: usize,

    /// Be one of the ranks that `--ranks` starts, with the model's folder and that of the tokens.
    #[arg(long, hide = true, num_args = 2)]
    pub(crate) prepared: Vec<PathBuf>,
}

#[derive(Args)]
#[command(allow_negative_numbers = true, group = clap::ArgGroup::new("input").required(true))]
pub(crate) struct Generate {
    #[command(flatten)]
    pub(crate) common: Common,

    /// What the user says, or the text to continue if the model has no chat template
    #[arg(long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    pub(crate) prompt: Option<String>,

    /// The tokens to continue
    #[arg(long, value_name = "1,2,3", group = "input", value_parser = ids)]
    pub(crate) prompt_ids: Option<Ids>,

    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    pub(crate) raw: bool,

    /// The most tokens to add
    #[arg(long, value_name = "N", default_value_t = 256)]
    pub(crate) max_tokens: usize,

    /// How freely tokens are drawn; at 0, always the likeliest
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = at_least_zero)]
    pub(crate) temperature: f64,

    #[command(flatten)]
    pub(crate) layout: Layout,

    /// Be one of the ranks that this command starts, with the model's folder.
    #[arg(long, hide = true)]
    pub(crate) prepared: Option<PathBuf>,
}

#[derive(Clone)]
pub(crate) struct Ids(pub(crate) Vec<u32>);

fn ids(text: &str) -> Result<Ids, String> {
    let id = |word: &str| word.trim().parse().map_err(|_| format!("`{}` is no token's number", word.trim()));
    text.trim().trim_matches(['[', ']']).split(',').map(id).collect::<Result<_, _>>().map(Ids)
}

fn at_least_zero(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|it: &f64| it.is_finite() && *it >= 0.0)
        .ok_or("expected a number from 0, such as 0.1 or 5e-5")
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Precision {
    #[value(alias = "float32", alias = "fp32")]
    F32,
    #[value(alias = "bfloat16")]
    Bf16,
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::Bf16 => Self::BF16,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum DeviceName {
    Cpu,
    /// The GPU of its local rank
    Cuda,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum ScheduleName {
    Constant,
    Cosine,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum PipelineSchedule {
    /// One forward and one backward pass in turn
    #[value(name = "1f1b")]
    OneForwardOneBackward,
    /// The same with two stages on each rank: less idle time, more memory and traffic
    Interleaved,
    /// All forward passes first, which takes the most memory
    Gpipe,
}

impl Finetune {
    /// The stages on each pipeline rank.
    pub(crate) fn chunks(&self) -> usize {
        1 + usize::from(
            matches!(self.pipeline_schedule, PipelineSchedule::Interleaved) && self.layout.pipeline.get() > 1,
        )
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum StrategyName {
    /// Everything
    NoShard,
    /// All weights, and a share of the gradients and the optimizer
    ShardGradOp,
    /// A share of everything
    FullShard,
    /// full-shard within the smallest groups that divide the ranks, and no-shard across them
    Hybrid,
}

impl From<StrategyName> for Strategy {
    fn from(name: StrategyName) -> Self {
        match name {
            StrategyName::NoShard => Self::NoShard,
            StrategyName::ShardGradOp => Self::ShardGradOp,
            StrategyName::FullShard => Self::FullShard,
            StrategyName::Hybrid => Self::HybridShard { group_size: 2 },
        }
    }
}
