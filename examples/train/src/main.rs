//! Trains a small transformer to predict the next byte of a text. Every rank runs this program, and the
//! training goes on when ranks are lost or join.

mod args;
mod launch;
mod progress;
mod text;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, IndexOp, Module, Tensor};
use candle_nn::{Activation, Optimizer, ParamsAdamW};
use clap::Parser;
use dist::Communicator;
use dist::ddp::candle::{AdamW, Ddp, Trainer, seeded};
use dist::ddp::{Checkpoints, DdpError, Next, Options, Sampler, StopSignal, seed_for};
use dist_train::{Config, Gpt};

use args::Args;
use launch::Fate;
use progress::Progress;

const MODEL: Config =
    Config { vocabulary: 256, context: 32, width: 64, heads: 2, blocks: 2, activation: Activation::Relu2 };
/// The sequences of one step, on all ranks together.
const GLOBAL_BATCH: usize = 24;

fn learning_rate(peak: f64, step: u64) -> f64 {
    let (warm_up, step) = (60.0, step as f64 + 1.0);
    peak * (step / warm_up).min((300.0 / step).sqrt()).min(1.0)
}

fn train(comm: &Communicator, args: &Args, has_begun: &mut bool) -> Result<()> {
    ensure!(comm.world_size() <= GLOBAL_BATCH, "a batch has only {GLOBAL_BATCH} sequences to share among the ranks");
    let device = &args.device(comm)?;
    let text = text::load(comm, args.text.as_deref(), MODEL.context + 1)?;
    let windows = text.len() - MODEL.context;

    let options = Options::default().strategy(args.strategy()).overlap(!args.no_overlap);
    let options = options.max_grad_norm(1.0).fault_tolerant(true);
    let weights = seeded(args.seed, DType::F32).set_device(device.clone());
    let (ddp, model) = Ddp::build(comm, weights, options, |vb, units| Gpt::new(MODEL, vb, units))?;
    let vectors = ddp.parameters_where(|_name, shape| shape.len() == 1);
    let optimizer = AdamW::new(ddp.parameters(), ParamsAdamW::default())?.without_decay(&vectors)?;

    let mut trainer = Trainer::new(ddp, optimizer, Sampler::new(windows, GLOBAL_BATCH, args.seed)?)?;
    if let Some(folder) = &args.checkpoint {
        let is_one_checkpoint = folder.join("manifest.json").exists();
        ensure!(!is_one_checkpoint, "--checkpoint takes the folder that holds the checkpoints, not one of them");
        trainer = trainer.with_checkpoints(Checkpoints::new(comm, folder).keep_last(2), args.save_every)?;
    }

    let signal = StopSignal::install()?;
    let mut progress = Progress::start(trainer.ddp(), args.steps)?;
    *has_begun = true;
    let (mut sample, mut identical) = (String::new(), false);
    // After a failure, the trainer runs this closure again on the ranks that are left.
    while let Some(step) = trainer.step(|ddp, optimizer, sampler| {
        let fate = Fate::at_start_of_step(ddp, args)?;
        if ddp.steps() >= args.steps || signal.should_stop(ddp.comm())? {
            fate.meet()?;
            // Rank 0 writes alone. Where weights are sharded, the others lend it theirs from within their next call.
            if ddp.comm().rank() == 0 {
                sample = write(&model, &text[..MODEL.context], args.seed, device)?;
            }
            identical = match ddp.check_replicas() {
                Err(DdpError::Diverged { .. }) => false,
                other => other.map(|()| true)?,
            };
            return Ok(Next::Stop);
        }
        let batch = text::batch(&text, &sampler.next_batch(ddp.comm()), MODEL.context + 1, device)?;
        optimizer.set_learning_rate(learning_rate(args.learning_rate, ddp.steps()));
        let loss = model.loss(&batch)?;
        fate.meet()?;
        ddp.accumulate_last(&loss, batch.dim(0)? * MODEL.context)?;
        Ok(Next::Step)
    })? {
        progress.update(trainer.ddp(), &step);
    }
    progress.finish(&trainer, &sample, identical, args.json)?;
    ensure!(identical, "the ranks' weights differ");
    Ok(())
}

/// Lets the model continue `prompt`.
fn write(model: &Gpt, prompt: &[u8], seed: u64, device: &Device) -> Result<String> {
    const TEMPERATURE: f64 = 0.7;
    let mut bytes = prompt.to_vec();
    for position in 0..240 {
        let context = Tensor::new(&bytes[bytes.len() - MODEL.context..], device)?.unsqueeze(0)?;
        let logits = (model.forward(&context)?.i((0, MODEL.context - 1))? / TEMPERATURE)?;
        let cumulative: Vec<f32> = candle_nn::ops::softmax(&logits, 0)?.cumsum(0)?.to_vec1()?;
        let draw = seed_for(seed, 0, position) as f32 / u64::MAX as f32;
        bytes.push(cumulative.iter().position(|sum| *sum >= draw).unwrap_or(0) as u8);
    }
    Ok(String::from_utf8_lossy(&bytes).replace(|c: char| c.is_control() && c != '\n', " "))
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    if let Some(ranks) = args.ranks.filter(|_| !args.as_rank) {
        return launch::launch(ranks, &args);
    }
    let comm = dist::init()?;
    let mut has_begun = comm.membership().generation > 0;
    let Err(error) = train(&comm, &args, &mut has_begun) else { return Ok(ExitCode::SUCCESS) };
    // Before the training, rank 0 hears of most errors, and says them for all. Later it may be lost.
    if comm.rank() == 0 {
        eprintln!("error: {error}");
    } else if has_begun
        || error.is::<candle_core::Error>()
        || matches!(error.downcast_ref(), Some(DdpError::Framework(_) | DdpError::Collective(_)))
    {
        eprintln!("error on rank {}: {error}", comm.job_rank());
    }
    Ok(ExitCode::FAILURE)
}
