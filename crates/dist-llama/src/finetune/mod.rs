//! `finetune`: checking the model and the data, and starting the ranks.

mod export;
mod network;
mod progress;
mod state;
mod train;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use train::Job;

use crate::args::Finetune;
use crate::data::{self, Encoder, Examples};
use crate::files::{Folder, Weights};
use crate::model::{Config, check_weights};
use crate::tokenizer::Tokenizer;

/// The seconds that ranks get after Ctrl-C to end their step and save. A second Ctrl-C ends them at once.
const GRACE_PERIOD: &str = "1800";

pub(crate) fn run(args: &Finetune) -> Result<ExitCode> {
    if let [model, tokens] = &args.prepared[..] {
        return Job::new(args, Folder(model.clone()), Examples::open(tokens)?)?.run(&dist::init()?);
    }
    let tokens = tempfile::tempdir().context("cannot make a temporary folder, which TMPDIR chooses")?;
    let Some(ranks) = args.ranks else {
        let comm = dist::init()?;
        let job = prepare(args, tokens.path(), comm.rank() == 0)?;
        drop(tokens);
        return job.run(&comm);
    };
    let others = dist::Config::from_env()?.world_size;
    ensure!(others == 1, "a launcher has started {others} ranks already: leave out --ranks");
    let model = prepare(args, tokens.path(), true)?.folder.0;
    let flags = ["--raw", "--quiet", "--min-ranks", "1", "--grace-period", GRACE_PERIOD, "-n", &ranks.to_string()];
    let mut line: Vec<_> = flags.into_iter().chain(args.elastic.then_some("--elastic")).map(OsString::from).collect();
    line.push(std::env::current_exe()?.into());
    line.extend(std::env::args_os().skip(1));
    line.extend(["--prepared".into(), std::path::absolute(model)?.into(), tokens.path().into()]);
    Ok(dist_launch::run(line))
}

/// Finds every fault that can be found before training, and leaves the examples in the folder `tokens`.
fn prepare<'a>(args: &'a Finetune, tokens: &Path, speaks: bool) -> Result<Job<'a>> {
    let name = args.data.display();
    std::fs::metadata(&args.data).with_context(|| format!("cannot read {name}"))?;
    let folder = Folder::find(&args.common.model, |folder| {
        let dropout = Config::read(folder)?.attention_dropout;
        ensure!(dropout == 0.0, "`attention_dropout` is {dropout}, which is not supported: set it to 0 in config.json");
        Ok(())
    })?;
    let config = Config::read(&folder)?;
    check_weights(&config, &Weights::open(&folder)?)?;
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
