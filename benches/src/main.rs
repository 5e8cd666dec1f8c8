//! The multi-process benchmark behind `cargo xtask bench`. `peers/README.md` has the method.
//!
//! Started alone, it starts its own ranks. Started by a launcher, it is one of that launcher's ranks.

mod collectives;
mod grad_sync;
mod messages;
mod options;
mod recovery;
mod report;
mod rpc;
mod timing;

use std::process::ExitCode;

use clap::Parser;
use dist_collectives::Communicator;
use dist_transport::Config;

use options::{Op, Options};
use report::Report;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    run(&Options::parse()).unwrap_or_else(|error| {
        eprintln!("dist-bench: {error}");
        ExitCode::FAILURE
    })
}

fn run(options: &Options) -> Result<ExitCode> {
    if let Some(kills) = options.kills {
        let outcome = if options.as_rank { recovery::be_rank() } else { recovery::measure(options, kills) };
        return outcome.map(|()| ExitCode::SUCCESS);
    }
    let mut config = Config::from_env()?;
    if config.world_size == 1 && !options.as_rank {
        let launcher = ["--raw", "--quiet", "-n", &options.ranks.to_string()].map(Into::into);
        let rank = [std::env::current_exe()?.into(), "--as-rank".into()];
        return Ok(dist_launch::run(launcher.into_iter().chain(rank).chain(std::env::args_os().skip(1))));
    }
    config.transport = options.transport.into();
    let mut report = Report::new(options, &config);
    let comm = Communicator::new(dist_transport::connect(config)?);
    for &op in &options.ops {
        for &bytes in if op.has_sizes() { &options.bytes[..] } else { &[0] } {
            let measurement = match op {
                Op::Allreduce | Op::Broadcast | Op::AllGather | Op::ReduceScatter | Op::AllToAll | Op::Barrier => {
                    collectives::measure(&comm, op, bytes, options)?
                }
                Op::PingPong | Op::Window | Op::Unmatched | Op::Threads | Op::OneThread => {
                    messages::measure(&comm, op, bytes)?
                }
                Op::RpcSync | Op::RpcAsync | Op::RpcVec | Op::RpcBuffer => rpc::measure(&comm, op, bytes)?,
                Op::GradSync => grad_sync::measure(&comm, options.buffers)?,
            };
            report.print(op, &measurement)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
