//! How the ranks divide the model, and starting them.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use dist::share;

use crate::args::Layout;
use crate::model::Config;

impl Layout {
    /// The ranks of one copy of the model.
    pub(crate) fn parts(&self) -> usize {
        self.tensor.get().saturating_mul(self.pipeline.get())
    }

    /// How many processes this one has to start, unless it is a rank itself.
    pub(crate) fn ranks_to_start(&self) -> Result<Option<usize>> {
        let launched = dist::Config::from_env()?.world_size;
        ensure!(
            launched == 1 || self.ranks.is_none(),
            "a launcher has started {launched} ranks already: leave out --ranks"
        );
        Ok(self.ranks.map(NonZeroUsize::get).or((launched == 1 && self.parts() > 1).then(|| self.parts())))
    }

    /// Fails unless the model can be divided so among `ranks`, with `chunks` stages on each pipeline rank.
    pub(crate) fn check(&self, config: &Config, ranks: usize, chunks: usize) -> Result<()> {
        let (tensor, pipeline, blocks) = (self.tensor.get(), self.pipeline.get(), config.windows.len());
        let (most_tensor, most_pipeline) =
            (config.heads.min(config.mlp_width).min(config.vocabulary), (blocks / chunks).max(1));
        let reason = if tensor > most_tensor {
            format!("--tensor {tensor} is more than the {most_tensor} that the model's heads and sizes allow")
        } else if pipeline > most_pipeline {
            format!(
                "--pipeline {pipeline} needs {} blocks, and the model has {blocks}",
                pipeline.saturating_mul(chunks)
            )
        } else if !ranks.is_multiple_of(self.parts()) {
            format!("--tensor {tensor} --pipeline {pipeline} need a multiple of {} ranks, not {ranks}", self.parts())
        } else {
            return Ok(());
        };
        let is_free = self.ranks.is_none() && ranks == self.parts();
        let all = (1..=most_tensor.min(ranks)).flat_map(|t| (1..=most_pipeline).map(move |p| (t, p)));
        let distance =
            |&(t, p): &(usize, usize)| (t.abs_diff(tensor).saturating_add(p.abs_diff(pipeline)), ranks / (t * p));
        let (t, p) = all.filter(|(t, p)| is_free || ranks.is_multiple_of(t * p)).min_by_key(distance).unwrap_or((1, 1));
        bail!("{reason}: the nearest layout that works is --tensor {t} --pipeline {p}")
    }
}

/// Each block's stage. The first stage also has the embedding, and the last the head, which counts as its weights do.
pub(crate) fn stages_of_blocks(config: &Config, stages: usize) -> Vec<usize> {
    let (blocks, earlier) = (config.windows.len(), stages - 1);
    let block = 2 * (config.heads + config.key_heads) * config.head_width + 3 * config.mlp_width;
    let head = config.vocabulary as f64 / block as f64;
    let in_last = (((blocks as f64 + head) / stages as f64 - head).round() as usize).min(blocks - earlier);
    let before = (0..earlier).flat_map(|stage| share(blocks - in_last, stage, earlier).map(move |_| stage));
    before.chain(std::iter::repeat(earlier)).take(blocks).collect()
}

/// Runs this command again as `ranks` ranks, which find what has been `prepared` for them in those folders.
pub(crate) fn launch(ranks: usize, flags: &[&str], prepared: &[&Path]) -> Result<ExitCode> {
    let mut line =
        Vec::from_iter(["--raw", "--quiet", "-n", &ranks.to_string()].iter().chain(flags).map(OsString::from));
    line.push(std::env::current_exe()?.into());
    line.extend(std::env::args_os().skip(1).chain(["--prepared".into()]));
    for folder in prepared {
        line.push(std::path::absolute(folder)?.into());
    }
    Ok(dist_launch::run(line))
}
