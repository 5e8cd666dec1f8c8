//! The command line.

use std::path::PathBuf;
use std::str::FromStr;

use candle_core::Device;
use clap::{Parser, ValueEnum};
use dist::Communicator;
use dist::ddp::Strategy;

/// Trains a small byte-level transformer on several processes.
#[derive(Parser)]
#[command(bin_name = "cargo xtask train")]
pub(crate) struct Args {
    /// Processes to start [default: 2 under `cargo xtask`; else this is one rank of its launcher's job]
    #[arg(long, value_name = "N")]
    pub(crate) ranks: Option<usize>,

    /// The step to stop at, counted from the start of training
    #[arg(long, value_name = "S", default_value_t = 800)]
    pub(crate) steps: u64,

    /// The file to learn from [default: this repository's docs and source]
    #[arg(long, value_name = "FILE")]
    pub(crate) text: Option<PathBuf>,

    /// Decides the initial weights and the order of the text
    #[arg(long, value_name = "K", default_value_t = 0)]
    pub(crate) seed: u64,

    /// The highest learning rate. At a much higher one, rounding errors grow until runs on different ranks part
    #[arg(long, value_name = "RATE", default_value_t = 2e-3)]
    pub(crate) learning_rate: f64,

    /// What each rank keeps of the model
    #[arg(long, default_value = "no-shard")]
    strategy: StrategyName,

    /// Communicate only between computations, not behind them
    #[arg(long)]
    pub(crate) no_overlap: bool,

    /// Where the model is: on `cuda`, each rank needs a GPU of its own
    #[arg(long, default_value = "cpu")]
    device: DeviceName,

    /// Resume from this folder if it has a checkpoint, and save there, at the end and after SIGTERM too
    #[arg(long, value_name = "DIR")]
    pub(crate) checkpoint: Option<PathBuf>,

    /// The steps between two checkpoints, or 0 for none but the first and the last
    #[arg(long, value_name = "S", default_value_t = 100, requires = "checkpoint")]
    pub(crate) save_every: u64,

    /// Send SIGKILL to that rank, as numbered at the start, once so many steps are done; may be repeated
    #[arg(long, value_name = "RANK@STEP", requires = "ranks")]
    pub(crate) kill: Vec<Kill>,

    /// Replace lost ranks with new processes
    #[arg(long, requires = "ranks")]
    pub(crate) elastic: bool,

    /// Be one of the ranks that `--ranks` starts.
    #[arg(long, hide = true)]
    pub(crate) as_rank: bool,

    /// Where a rank asks to be killed.
    #[arg(long, hide = true)]
    pub(crate) killer: Option<PathBuf>,

    /// End the output with the results as a line of JSON
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Kill {
    pub(crate) rank: usize,
    pub(crate) step: u64,
}

impl FromStr for Kill {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(rank, step): (&str, &str)| Some(Self { rank: rank.parse().ok()?, step: step.parse().ok()? });
        text.split_once('@').and_then(parse).ok_or("expected RANK@STEP, such as 0@100")
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum StrategyName {
    /// Everything
    NoShard,
    /// All weights, and a share of the gradients and the optimizer
    ShardGradOp,
    /// A share of everything
    FullShard,
    /// full-shard within the smallest groups that divide the ranks, and no-shard across them
    Hybrid,
}

#[derive(Clone, Copy, ValueEnum)]
enum DeviceName {
    Cpu,
    Cuda,
}

impl Args {
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables, reason = "only a GPU depends on the rank"))]
    pub(crate) fn device(&self, comm: &Communicator) -> anyhow::Result<Device> {
        match self.device {
            DeviceName::Cpu => Ok(Device::Cpu),
            #[cfg(feature = "cuda")]
            DeviceName::Cuda => Ok(Device::new_cuda_with_stream(dist::gpu_ordinal(&**comm.backend())?)?),
            #[cfg(not(feature = "cuda"))]
            DeviceName::Cuda => anyhow::bail!("this program was built without the feature `cuda`"),
        }
    }

    pub(crate) fn strategy(&self) -> Strategy {
        match self.strategy {
            StrategyName::NoShard => Strategy::NoShard,
            StrategyName::ShardGradOp => Strategy::ShardGradOp,
            StrategyName::FullShard => Strategy::FullShard,
            StrategyName::Hybrid => Strategy::HybridShard { group_size: 2 },
        }
    }
}
