//! What the user sees. Only the lowest rank that is left prints.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use dist::ddp::candle::{AdamW, Ddp, Trainer};
use dist::ddp::{Sampler, Step};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde::Serialize;

/// Without a terminal to draw the bar on, a line is printed this often.
const STEPS_A_LINE: u64 = 100;

pub(crate) struct Progress {
    /// The job ranks that train, as last announced.
    ranks: Vec<usize>,
    bar: ProgressBar,
    last_step: u64,
    started: Instant,
    communicated_before: Duration,
    tokens: u64,
    results: Results,
}

/// The line that `--json` prints. A run without steps has no losses.
#[derive(Default, Serialize)]
struct Results {
    first_step: u64,
    first_loss: Option<f64>,
    loss: Option<f64>,
    tokens_per_second: f64,
    ranks_lost: usize,
    /// Those that were taken again after going back to a checkpoint.
    steps_lost: u64,
    replicas_identical: bool,
}

impl Progress {
    pub(crate) fn start(ddp: &Ddp, last_step: u64) -> Result<Self> {
        let (ranks, first_step) = (ddp.comm().membership().ranks.clone(), ddp.steps());
        if prints(ddp) {
            eprintln!("Training on {}, from step {first_step}", count(&ranks));
        }
        let target = if prints(ddp) { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        let bar = ProgressBar::with_draw_target(Some(last_step), target);
        let style = ProgressStyle::with_template("{bar:20.cyan} {pos}/{len}  {msg}")?;
        Ok(Self {
            ranks,
            bar: bar.with_style(style).with_position(first_step),
            last_step,
            started: Instant::now(),
            communicated_before: ddp.communication_time(),
            tokens: 0,
            results: Results { first_step, ..Results::default() },
        })
    }

    pub(crate) fn update(&mut self, ddp: &Ddp, step: &Step) {
        let (seconds, done) = (self.started.elapsed().as_secs_f64(), ddp.steps());
        let ranks = &ddp.comm().membership().ranks;
        if prints(ddp) && *ranks != self.ranks {
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
            self.bar.suspend(|| eprintln!("Training on {} {ranks:?} at step {done}", count(ranks)));
        }
        self.ranks.clone_from(ranks);
        let is_first = self.results.first_loss.is_none();
        self.tokens += step.weight;
        self.results.first_loss.get_or_insert(step.loss);
        self.results.loss = Some(step.loss);
        self.results.tokens_per_second = (self.tokens as f64 / seconds).round();

        let percent = 100.0 * (ddp.communication_time() - self.communicated_before).as_secs_f64() / seconds;
        let (loss, speed) = (step.loss, self.results.tokens_per_second);
        let message = format!("loss {loss:.3}  {speed} tokens/s  {percent:.1}% communicating");
        if prints(ddp)
            && self.bar.is_hidden()
            && (is_first || done.is_multiple_of(STEPS_A_LINE) || done == self.last_step)
        {
            eprintln!("{done:>5}/{}  {message}", self.last_step);
        }
        self.bar.set_message(message);
        self.bar.set_position(done);
    }

    pub(crate) fn finish(
        self,
        trainer: &Trainer<AdamW, Sampler>,
        sample: &str,
        replicas_identical: bool,
        json: bool,
    ) -> Result<()> {
        self.bar.abandon();
        if !prints(trainer.ddp()) {
            return Ok(());
        }
        if trainer.ddp().steps() < self.last_step {
            eprintln!("Stopped by a signal after step {}", trainer.ddp().steps());
        }
        writeln!(io::stdout(), "\nThe model writes:\n\n{sample}\n")?;
        if json {
            let (ranks_lost, steps_lost) = (trainer.ranks_lost().len(), trainer.steps_lost());
            let results = Results { ranks_lost, steps_lost, replicas_identical, ..self.results };
            writeln!(io::stdout(), "{}", serde_json::to_string(&results)?)?;
        }
        Ok(())
    }
}

fn prints(ddp: &Ddp) -> bool {
    ddp.comm().rank() == 0
}

fn count(ranks: &[usize]) -> String {
    format!("{} {}", ranks.len(), if ranks.len() == 1 { "rank" } else { "ranks" })
}
