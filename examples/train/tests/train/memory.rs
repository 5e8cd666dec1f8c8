//! `FullShard` must really save memory.

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use candle_nn::{Activation, Optimizer, VarBuilder};
use dist::Communicator;
use dist::ddp::candle::{AdamW, Ddp};
use dist::ddp::{Checkpoints, Options, Strategy};
use dist::testing::Processes;
use dist_train::{Config, Gpt};

/// 210 million parameters.
const MODEL: Config =
    Config { vocabulary: 8192, context: 32, width: 1024, heads: 16, blocks: 16, activation: Activation::Relu };

/// The most memory that the process has had resident since the last call, in MiB.
fn take_peak() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")).context("no VmHWM")?;
    std::fs::write("/proc/self/clear_refs", "5")?;
    Ok(peak.parse::<u64>()? / 1024)
}

/// The weights start as zeros, which take as much memory as any once they are written, and no time to draw.
fn build(comm: &Communicator, strategy: Strategy) -> Result<(Ddp, Gpt, AdamW)> {
    let options = Options::default().strategy(strategy);
    let (ddp, model) =
        Ddp::build(comm, VarBuilder::zeros(DType::F32, &Device::Cpu), options, |vb, units| Gpt::new(MODEL, vb, units))?;
    let optimizer = AdamW::new(ddp.parameters(), Default::default())?;
    Ok((ddp, model, optimizer))
}

fn train(comm: &Communicator, strategy: Strategy) -> Result<(Ddp, AdamW)> {
    let (mut ddp, model, mut optimizer) = build(comm, strategy)?;
    let batch = Tensor::arange(0, MODEL.context as u32 + 1, &Device::Cpu)?.unsqueeze(0)?;
    for _ in 0..2 {
        ddp.step(&mut optimizer, &model.loss(&batch)?, MODEL.context)?;
    }
    Ok((ddp, optimizer))
}

fn measure(comm: &Communicator) -> Result<String> {
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("memory");
    let mut checkpoints = Checkpoints::new(comm, &folder);
    let (mut ddp, mut optimizer) = train(comm, Strategy::FullShard)?;
    let full_shard = take_peak()?;

    ddp.save(&mut checkpoints, &optimizer, &())?;
    let held = take_peak().and_then(|_| take_peak())?;
    ddp.load::<()>(&mut checkpoints, &mut optimizer)?;
    let loading = take_peak()?.saturating_sub(held);
    if comm.rank() == 0 {
        std::fs::remove_dir_all(folder)?;
    }
    drop((ddp, optimizer));

    train(comm, Strategy::NoShard)?;
    let no_shard = take_peak()?;
    let report = format!("FullShard {full_shard} MiB, NoShard {no_shard} MiB, loading a checkpoint {loading} MiB more");
    anyhow::ensure!(full_shard * 100 <= no_shard * 40 && loading < 16, report);
    Ok(report)
}

#[test]
#[ignore = "needs 16 GiB of memory: cargo xtask integration --memory"]
fn full_shard_needs_at_most_40_percent_of_ddps_memory_on_4_ranks() {
    let processes = Processes::new(4).env("RAYON_NUM_THREADS", "1").deadline(std::time::Duration::from_secs(900));
    for (rank, report) in processes.run(|backend| measure(&Communicator::new(backend)).unwrap()).into_iter().enumerate()
    {
        println!("rank {rank}: {}", report.unwrap());
    }
}
