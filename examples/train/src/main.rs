//! Trains a small transformer to predict the next byte of a text. Every rank runs this program.

mod args;
mod progress;
mod text;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, IndexOp, Module, Tensor};
use candle_nn::{Activation, Optimizer, ParamsAdamW};
use dist::Communicator;
use dist::ddp::candle::{AdamW, Ddp, seeded};
use dist::ddp::{Checkpoints, DdpError, Options, Sampler, StopSignal, seed_for};
use dist_train::{Config, Gpt};

use args::Args;
use progress::Progress;

const MODEL: Config =
    Config { vocabulary: 256, context: 32, width: 64, heads: 2, blocks: 2, activation: Activation::Relu2 };
/// The sequences of one step, on all ranks together.
const GLOBAL_BATCH: usize = 24;

fn learning_rate(step: u64) -> f64 {
    let (peak, warm_up, step) = (6e-3, 60.0, step as f64 + 1.0);
    peak * (step / warm_up).min((300.0 / step).sqrt()).min(1.0)
}

fn train(comm: &Communicator, args: &Args) -> Result<()> {
    ensure!(comm.world_size() <= GLOBAL_BATCH, "a batch has only {GLOBAL_BATCH} sequences to share among the ranks");
    let (device, comm) = &args.device(comm)?;
    let text = text::load(comm, args.text.as_deref(), MODEL.context + 1)?;
    let windows = text.len() - MODEL.context;
    let mut sampler = Sampler::new(windows, GLOBAL_BATCH, args.seed)?;

    let options = Options::default().strategy(args.strategy(comm)).overlap(!args.no_overlap).max_grad_norm(1.0);
    let weights = seeded(args.seed, DType::F32).set_device(device.clone());
    let (mut ddp, model) = Ddp::build(comm, weights, options, |vb, units| Gpt::new(MODEL, vb, units))?;
    let vectors = ddp.parameters_where(|_name, shape| shape.len() == 1);
    let mut optimizer = AdamW::new(ddp.parameters(), ParamsAdamW::default())?.without_decay(&vectors)?;

    let is_one_checkpoint = args.checkpoint.as_ref().is_some_and(|folder| folder.join("manifest.json").exists());
    ensure!(!is_one_checkpoint, "--checkpoint takes the folder that holds the checkpoints, not one of them");
    let mut checkpoints = args.checkpoint.as_ref().map(|folder| Checkpoints::new(comm, folder).keep_last(2));
    if let Some(checkpoints) = &mut checkpoints {
        sampler = ddp.load(checkpoints, &mut optimizer)?.unwrap_or(sampler);
        ensure!(sampler.examples() == windows, "the checkpoint was trained on a text of another length");
    }

    let signal = StopSignal::install()?;
    let mut progress = Progress::start(comm, &ddp, args.steps)?;
    while ddp.steps() < args.steps && !signal.should_stop(comm)? {
        let batch = text::batch(&text, &sampler.next_batch(comm), MODEL.context + 1, device)?;
        optimizer.set_learning_rate(learning_rate(ddp.steps()));
        let step = ddp.step(&mut optimizer, &model.loss(&batch)?, batch.dim(0)? * MODEL.context)?;
        progress.update(&ddp, &step);
    }
    progress.finish(&ddp);

    if let Some(checkpoints) = &mut checkpoints {
        ddp.save(checkpoints, &optimizer, &sampler)?;
    }
    // Rank 0 writes alone. Where weights are sharded, the others lend it theirs while they wait in the next call.
    let sample =
        if comm.rank() == 0 { write(&model, &text[..MODEL.context], args.seed, device)? } else { String::new() };
    let identical = match ddp.check_replicas() {
        Err(DdpError::Diverged { .. }) => false,
        other => other.map(|()| true)?,
    };
    progress.report(&sample, identical, args.json)?;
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
    let comm = dist::init()?;
    let args = match Args::parse_on(&comm) {
        Ok(args) => args,
        Err(exit_code) => return Ok(exit_code),
    };
    let Err(error) = train(&comm, &args) else { return Ok(ExitCode::SUCCESS) };
    // Rank 0 hears of most errors, and says them for all. A failure in the middle of a step is each rank's own.
    if comm.rank() == 0 {
        eprintln!("error: {error}");
    } else if error.is::<candle_core::Error>()
        || matches!(error.downcast_ref(), Some(DdpError::Framework(_) | DdpError::Collective(_)))
    {
        eprintln!("error on rank {}: {error}", comm.rank());
    }
    Ok(ExitCode::FAILURE)
}
