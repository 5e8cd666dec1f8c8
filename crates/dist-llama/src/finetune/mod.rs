//! `finetune`: checking the model and the data, and starting the ranks.

mod device;
mod export;
mod network;
mod progress;
mod state;
mod train;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use train::Job;

use crate::args::Finetune;
use crate::data::{self, Encoder, Examples};
use crate::files::Folder;
use crate::layout::launch;
use crate::model::{Config, check_weights};
use crate::tokenizer::Tokenizer;

/// The seconds that ranks get after Ctrl-C to end their step and save. A second Ctrl-C ends them at once.
const GRACE_PERIOD: &str = "1800";

pub(crate) fn run(args: &Finetune) -> Result<ExitCode> {
    if let [model, tokens] = &args.prepared[..] {
        return Job::new(args, Folder(model.clone()), Examples::open(tokens)?)?.run(&dist::init()?);
    }
    args.device.check()?;
    let tokens = tempfile::tempdir().context("cannot make a temporary folder, which TMPDIR chooses")?;
    let Some(ranks) = args.layout.ranks_to_start()? else {
        let comm = dist::init()?;
        // A rank that joins is one of any number.
        let ranks = if comm.membership().generation == 0 { comm.world_size() } else { args.layout.parts() };
        ensure!(!args.elastic, "--elastic is for ranks that this command starts: give --ranks, or give it to distrun");
        let job = prepare(args, ranks, tokens.path(), comm.rank() == 0)?;
        drop(tokens);
        return job.run(&comm);
    };
    let model = prepare(args, ranks, tokens.path(), true)?.folder.0;
    let flags =
        ["--min-ranks", "1", "--grace-period", GRACE_PERIOD].into_iter().chain(args.elastic.then_some("--elastic"));
    launch(ranks, &Vec::from_iter(flags), &[&model, tokens.path()])
}

/// Finds every fault that can be found before training, and leaves the examples in the folder `tokens`.
fn prepare<'a>(args: &'a Finetune, ranks: usize, tokens: &Path, speaks: bool) -> Result<Job<'a>> {
    let name = args.data.display();
    std::fs::metadata(&args.data).with_context(|| format!("cannot read {name}"))?;
    let folder = Folder::find(&args.common.model, |folder| {
        let config @ Config { attention_dropout: dropout, .. } = &Config::read(folder)?;
        ensure!(
            *dropout == 0.0,
            "`attention_dropout` is {dropout}, which is not supported: set it to 0 in config.json"
        );
        args.layout.check(config, ranks, args.chunks())
    })?;
    let config = Config::read(&folder)?;
    check_weights(&config, &folder.weights()?)?;
    args.export.iter().filter(|_| speaks).try_for_each(|target| export::check(target, &folder))?;

    let tokenizer = Tokenizer::read(&folder)?;
    let encoder = Encoder {
        tokenizer: tokenizer.as_ref(),
        vocabulary: config.vocabulary,
        seq_len: args.seq_len as usize,
        has_turns: false.into(),
    };
    let summary = data::prepare(&args.data, &encoder, tokens).with_context(|| name.to_string())?;
    let job = Job::new(args, folder, Examples::open(tokens)?)?;
    if speaks {
        let held_out =
            if job.held_out > 0 { format!("; the last {} are held out", job.held_out) } else { String::new() };
        eprintln!("{name}: {summary}{held_out}");
    }
    Ok(job)
}
