//! The command line.

use std::path::PathBuf;
use std::process::ExitCode;

use candle_core::Device;
use clap::{Parser, ValueEnum};
use dist::Communicator;
use dist::ddp::Strategy;

/// Trains a small byte-level transformer on several processes: 2, unless --ranks N says otherwise.
#[derive(Parser)]
#[command(bin_name = "cargo xtask train [--ranks N]")]
pub(crate) struct Args {
    /// The step to stop at, counted from the start of training
    #[arg(long, value_name = "S", default_value_t = 800)]
    pub(crate) steps: u64,

    /// The file to learn from [default: this repository's docs and source]
    #[arg(long, value_name = "FILE")]
    pub(crate) text: Option<PathBuf>,

    /// Decides the initial weights and the order of the text
    #[arg(long, value_name = "K", default_value_t = 0)]
    pub(crate) seed: u64,

    /// What each rank keeps of the model
    #[arg(long, default_value = "no-shard")]
    strategy: StrategyName,

    /// Communicate only between computations, not behind them
    #[arg(long)]
    pub(crate) no_overlap: bool,

    /// Where the model is: on `cuda`, each rank needs a GPU of its own
    #[arg(long, default_value = "cpu")]
    device: DeviceName,

    /// Resume from this folder if it has a checkpoint, and save there at the end, also after SIGTERM
    #[arg(long, value_name = "DIR")]
    pub(crate) checkpoint: Option<PathBuf>,

    /// End the output with the results as a line of JSON
    #[arg(long)]
    pub(crate) json: bool,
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
    /// Parses the command line. Only rank 0 prints the help or the mistake.
    pub(crate) fn parse_on(comm: &Communicator) -> Result<Self, ExitCode> {
        Self::try_parse().map_err(|error| match comm.rank() {
            0 => error.exit(),
            _ => ExitCode::from(error.exit_code() as u8),
        })
    }

    /// This rank's device, and the communicator for it.
    pub(crate) fn device(&self, comm: &Communicator) -> anyhow::Result<(Device, Communicator)> {
        match self.device {
            DeviceName::Cpu => Ok((Device::Cpu, comm.clone())),
            #[cfg(feature = "cuda")]
            DeviceName::Cuda => Ok(dist::ddp::candle::cuda(comm)?),
            #[cfg(not(feature = "cuda"))]
            DeviceName::Cuda => anyhow::bail!("this program was built without the feature `cuda`"),
        }
    }

    pub(crate) fn strategy(&self, comm: &Communicator) -> Strategy {
        let ranks = comm.world_size();
        match self.strategy {
            StrategyName::NoShard => Strategy::NoShard,
            StrategyName::ShardGradOp => Strategy::ShardGradOp,
            StrategyName::FullShard => Strategy::FullShard,
            StrategyName::Hybrid => Strategy::HybridShard {
                group_size: (2..ranks).find(|&size| ranks.is_multiple_of(size)).unwrap_or(ranks),
            },
        }
    }
}
