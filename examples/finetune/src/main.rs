//! Fine-tunes a pretrained GPT-2 on a text file, with each rank keeping only its share of the model.
//!
//! ```sh
//! cargo build --release -p dist-launch -p dist-finetune
//! target/release/distrun -n 2 target/release/dist-finetune --text README.md
//! ```

mod pretrained;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use candle_nn::{Optimizer, ParamsAdamW};
use clap::Parser;
use dist::Communicator;
use dist::ddp::candle::{AdamW, Ddp};
use dist::ddp::{Checkpoints, Options, Sampler, Strategy, export_weights, rank_zero_first};
use dist_train::Gpt;

use pretrained::Pretrained;

/// The tokens of a sequence: 64 to predict from, and one more to predict.
const SEQUENCE: usize = 65;
/// The sequences of one step, on all ranks together.
const GLOBAL_BATCH: usize = 4;
/// The most sequences on which the loss is measured, before and after.
const MEASURED: usize = 8;

/// Fine-tunes a pretrained GPT-2 on a text file.
#[derive(Parser)]
struct Args {
    /// The UTF-8 text to learn from
    #[arg(long, value_name = "FILE")]
    text: PathBuf,

    /// A folder with config.json, tokenizer.json and model.safetensors, or a name on the Hugging Face hub
    #[arg(long, default_value = "distilbert/distilgpt2")]
    model: String,

    /// The steps to take
    #[arg(long, default_value_t = 10)]
    steps: u64,

    /// Save a checkpoint and the new model.safetensors in this folder
    #[arg(long, value_name = "DIR")]
    save: Option<PathBuf>,
}

fn main() -> Result<()> {
    let (args, comm) = (Args::parse(), dist::init()?);
    let text = std::fs::read_to_string(&args.text).with_context(|| format!("cannot read {}", args.text.display()))?;
    let pretrained = rank_zero_first(&comm, || Pretrained::find(&args.model))?;
    let tokens = pretrained.tokenize(text.trim_start_matches('\u{feff}'))?;
    let (sequences, _) = tokens.as_chunks::<SEQUENCE>();
    ensure!(!sequences.is_empty(), "the text has {} tokens of the {SEQUENCE} needed", tokens.len());

    let (config, options) = (pretrained.config()?, Options::default().strategy(Strategy::FullShard).max_grad_norm(1.0));
    let (mut ddp, model) = Ddp::build(&comm, pretrained.weights()?, options, |vb, units| Gpt::new(config, vb, units))?;
    let mut optimizer = AdamW::new(ddp.parameters(), ParamsAdamW { lr: 1e-4, ..ParamsAdamW::default() })?;
    let mut sampler = Sampler::new(sequences.len(), GLOBAL_BATCH, 0)?;
    let say = |line: String| (comm.rank() == 0).then(|| println!("{line}"));

    let measured = &sequences[..sequences.len().min(MEASURED)];
    let before = evaluate(&comm, &mut ddp, &model, measured)?;
    while ddp.steps() < args.steps {
        let batch: Vec<_> = sampler.next_batch(&comm).into_iter().map(|index| sequences[index]).collect();
        let step = match batch.len() {
            0 => ddp.finish_step(&mut optimizer)?,
            count => ddp.step(&mut optimizer, &model.loss(&to_tensor(&batch)?)?, count)?,
        };
        say(format!("step {:>3}  loss {:.3}", ddp.steps(), step.loss));
    }
    let after = evaluate(&comm, &mut ddp, &model, measured)?;
    say(format!("loss on the start of the text: {before:.3} before, {after:.3} after"));

    if let Some(folder) = &args.save {
        ddp.save(&mut Checkpoints::new(&comm, folder), &optimizer, &sampler)?;
        if comm.rank() == 0 {
            export_weights(folder, folder.join("model.safetensors"))?;
        }
    }
    ensure!(after < before, "the loss did not fall");
    Ok(())
}

fn evaluate(comm: &Communicator, ddp: &mut Ddp, model: &Gpt, sequences: &[[u32; SEQUENCE]]) -> Result<f64> {
    let (mut sum, mut count) = (0.0, 0);
    for batch in Sampler::evaluation(comm, sequences.len(), 2)? {
        let batch = &sequences[batch];
        sum += f64::from(model.loss(&to_tensor(batch)?)?.to_scalar::<f32>()?) * batch.len() as f64;
        count += batch.len();
    }
    Ok(ddp.weighted_mean(sum / count as f64, count)?)
}

fn to_tensor(sequences: &[[u32; SEQUENCE]]) -> Result<Tensor> {
    Ok(Tensor::from_slice(sequences.as_flattened(), (sequences.len(), SEQUENCE), &Device::Cpu)?)
}
