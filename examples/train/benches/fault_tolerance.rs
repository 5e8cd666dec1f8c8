//! What fault tolerance adds to a step in which nothing fails.
//!
//! Each of 2 ranks has two equal models, one under a `Trainer`, and steps them by turns, in alternating order. The
//! figure is the median over those pairs of the difference on rank 0.

use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_nn::{Activation, Optimizer};
use dist::Communicator;
use dist::ddp::candle::{AdamW, Ddp, Trainer, seeded};
use dist::ddp::{Next, Options, Sampler, Strategy};
use dist_train::{Config, Gpt};

/// That of `cargo xtask train`.
const MODEL: Config =
    Config { vocabulary: 256, context: 32, width: 64, heads: 2, blocks: 2, activation: Activation::Relu2 };
/// So small that its step is little but overhead.
const TINY: Config = Config { vocabulary: 8, context: 2, width: 4, heads: 1, blocks: 0, ..MODEL };

fn main() -> Result<ExitCode> {
    let arguments: Vec<_> = std::env::args().collect();
    if let [_, flag, case] = &arguments[..]
        && flag == "--as-rank"
    {
        let (config, pairs) = if case.starts_with("tiny") { (TINY, 3000) } else { (MODEL, 200) };
        let strategy = if case.ends_with("FullShard") { Strategy::FullShard } else { Strategy::NoShard };
        return measure(&dist::init()?, case, config, strategy, pairs).map(|()| ExitCode::SUCCESS);
    }
    if let [program, flag, case] = &arguments[..]
        && flag == "--launch"
    {
        return Ok(dist_launch::run(["--raw", "-n", "2", program, "--as-rank", case]));
    }
    // A trainer leaves its job at the end, so each case is a job of its own.
    println!("{:<20}{:>14}{:>12}{:>10}", "model", "plain step", "added", "");
    for case in ["example NoShard", "example FullShard", "tiny NoShard"] {
        let mut job = std::process::Command::new(std::env::current_exe()?);
        ensure!(job.args(["--launch", case]).env("RAYON_NUM_THREADS", "1").status()?.success(), "{case} failed");
    }
    Ok(ExitCode::SUCCESS)
}

fn measure(comm: &Communicator, case: &str, config: Config, strategy: Strategy, pairs: usize) -> Result<()> {
    let build = |fault_tolerant| -> Result<_> {
        let options = Options::default().strategy(strategy).max_grad_norm(1.0).fault_tolerant(fault_tolerant);
        let (ddp, model) = Ddp::build(comm, seeded(0, DType::F32), options, |vb, units| Gpt::new(config, vb, units))?;
        Ok((AdamW::new(ddp.parameters(), Default::default())?, ddp, model, Sampler::new(10_000, 24, 0)?))
    };
    let loss = |model: &Gpt, rows: &[usize]| {
        let tokens =
            rows.iter().flat_map(|row| (0..=config.context).map(move |i| ((row + i * i) % config.vocabulary) as u32));
        model.loss(&Tensor::from_vec(tokens.collect(), (rows.len(), config.context + 1), &Device::Cpu)?)
    };

    let (mut optimizer, mut ddp, model, mut sampler) = build(false)?;
    let mut plain = || -> Result<f64> {
        let rows = sampler.next_batch(comm);
        Ok(ddp.step(&mut optimizer, &loss(&model, &rows)?, rows.len())?.loss)
    };
    let (optimizer, ddp, model, sampler) = build(true)?;
    let mut trainer = Trainer::new(ddp, optimizer, sampler)?;
    let mut tolerant = || -> Result<f64> {
        let step = trainer.step(|ddp, _, sampler| {
            let rows = sampler.next_batch(ddp.comm());
            ddp.accumulate_last(&loss(&model, &rows)?, rows.len())?;
            Ok(Next::Step)
        })?;
        Ok(step.map_or(f64::NAN, |step| step.loss))
    };

    let (mut plain_seconds, mut added_seconds) = (Vec::new(), Vec::new());
    for pair in 0..pairs {
        let (mut seconds, mut losses) = ([0.0; 2], [0.0; 2]);
        for which in [pair % 2, 1 - pair % 2] {
            comm.barrier()?;
            let start = Instant::now();
            losses[which] = if which == 0 { plain()? } else { tolerant()? };
            comm.barrier()?;
            seconds[which] = start.elapsed().as_secs_f64();
        }
        ensure!((losses[0] - losses[1]).abs() < 1e-4, "the two models have parted: {losses:?}");
        plain_seconds.push(seconds[0]);
        added_seconds.push(seconds[1] - seconds[0]);
    }
    trainer.step(|_, _, _| Ok(Next::Stop))?;
    let [plain, added] = [plain_seconds, added_seconds].map(|mut seconds| {
        seconds.sort_by(f64::total_cmp);
        1e6 * seconds[pairs / 2]
    });
    if comm.rank() == 0 {
        println!("{case:<20}{plain:>11.0} µs{added:>9.1} µs{:>9.2}%", 100.0 * added / plain);
    }
    Ok(())
}
