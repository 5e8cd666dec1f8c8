//! What the user sees. Only the lowest rank that is left prints.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use dist::ddp::candle::{AdamW, Ddp, Trainer};
use dist::ddp::{Ending, Step};
use dist::{CollectiveError, ReduceOp};
use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde::Serialize;

use super::export::ADAPTER;
use super::state::State;
use crate::args::Finetune;

/// Without a terminal to draw the bar on, a line is printed this often.
const BETWEEN_LINES: Duration = Duration::from_secs(10);

pub(super) struct Progress {
    bar: ProgressBar,
    /// The job ranks that train, as last announced.
    ranks: Vec<usize>,
    pub(super) last_step: u64,
    last_line: Instant,
    /// When the step in progress began, and its tokens.
    current: (Instant, u64),
    steps_taken: u32,
    /// The seconds and the tokens of those steps. The first is slower, and counts only while it is the only one.
    timed: (f64, u64),
    results: Results,
}

/// The line that `--json` prints. A run without steps has no losses.
#[derive(Default, Serialize)]
struct Results {
    first_step: u64,
    first_loss: Option<f64>,
    loss: Option<f64>,
    held_out_loss: Option<f64>,
    tokens_per_second: f64,
    peak_rss_bytes: Option<u64>,
    steps: u64,
    ranks_lost: usize,
    /// Those that were taken again after going back to a checkpoint.
    steps_lost: u64,
}

impl Progress {
    pub(super) fn start(ddp: &Ddp, last_step: u64) -> Result<Self> {
        let (style, now) = (ProgressStyle::with_template("{bar:20.cyan} {pos}/{len}  {msg}")?, Instant::now());
        let mut progress = Self {
            bar: ProgressBar::with_draw_target(Some(last_step), ProgressDrawTarget::hidden()).with_style(style),
            ranks: Vec::new(),
            last_step,
            last_line: now,
            current: (now, 0),
            steps_taken: 0,
            timed: (0.0, 0),
            results: Results { first_step: ddp.steps(), ..Results::default() },
        };
        progress.follow_ranks(ddp);
        Ok(progress)
    }

    fn follow_ranks(&mut self, ddp: &Ddp) {
        let ranks = &ddp.comm().membership().ranks;
        if *ranks != self.ranks && ddp.comm().rank() == 0 {
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
            let count = if ranks.len() == 1 { "1 rank".into() } else { format!("{} ranks", ranks.len()) };
            self.say(ddp, &format!("Training on {count}, from step {} to {}", ddp.steps(), self.last_step));
        }
        self.ranks.clone_from(ranks);
        self.bar.set_position(ddp.steps());
    }

    fn say(&self, ddp: &Ddp, line: &str) {
        if ddp.comm().rank() == 0 {
            // A closed pipe must not end the training.
            self.bar.suspend(|| drop(writeln!(io::stderr(), "{line}")));
        }
    }

    pub(super) fn begin_step(&mut self, tokens: u64) {
        self.current = (Instant::now(), tokens);
    }

    pub(super) fn end_step(&mut self, ddp: &Ddp, step: &Step) {
        self.follow_ranks(ddp);
        self.steps_taken += 1;
        let before = if self.steps_taken <= 2 { (0.0, 0) } else { self.timed };
        self.timed = (before.0 + self.current.0.elapsed().as_secs_f64(), before.1 + self.current.1);
        self.results.tokens_per_second = self.timed.1 as f64 / self.timed.0;
        self.results.first_loss.get_or_insert(step.loss);
        self.results.loss = Some(step.loss);
        if step.skipped && step.weight > 0 {
            self.say(ddp, &format!("Step {} is skipped: its gradient is not finite", ddp.steps()));
        }

        let steps_left = self.last_step.saturating_sub(ddp.steps());
        let left = steps_left as f64 * self.timed.0 / f64::from(self.steps_taken.max(2) - 1);
        let left =
            HumanDuration(Duration::try_from_secs_f64(left).unwrap_or(Duration::MAX).min(Duration::from_secs(1 << 40)));
        let message = format!("loss {:.4}  {:.0} tokens/s  {left} left", step.loss, self.results.tokens_per_second);
        if self.bar.is_hidden()
            && (self.steps_taken == 1 || steps_left == 0 || self.last_line.elapsed() >= BETWEEN_LINES)
        {
            self.say(ddp, &format!("{:>5}/{}  {message}", ddp.steps(), self.last_step));
            self.last_line = Instant::now();
        }
        self.bar.set_message(message);
    }

    pub(super) fn held_out(&mut self, ddp: &Ddp, loss: f64) {
        self.results.held_out_loss = Some(loss);
        self.say(ddp, &format!("Held-out loss after {} steps: {loss:.4}", ddp.steps()));
    }

    /// Collective.
    pub(super) fn measure_memory(&mut self, ddp: &Ddp) -> Result<(), CollectiveError> {
        // `getrusage` would count the process that started this one too.
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let kibibytes =
            status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok());
        let largest = ddp.comm().allreduce_scalar(kibibytes.unwrap_or(0u64) << 10, ReduceOp::Max)?;
        self.results.peak_rss_bytes = (largest > 0).then_some(largest);
        Ok(())
    }

    pub(super) fn finish(
        self,
        trainer: &Trainer<AdamW, State>,
        args: &Finetune,
        export: Option<PathBuf>,
    ) -> Result<()> {
        let (ddp, steps) = (trainer.ddp(), trainer.ddp().steps());
        self.bar.abandon();
        self.bar.set_draw_target(ProgressDrawTarget::hidden());
        if trainer.ending() == Some(Ending::Left) {
            return Ok(());
        }
        if steps < self.last_step {
            let saved = args.checkpoint.as_ref().map(|it| format!(": the same command resumes from {}", it.display()));
            self.say(ddp, &format!("Stopped after step {steps}{}", saved.unwrap_or_default()));
        }
        if let Some(target) = export {
            let adapter = args.lora.map(|_| format!(", and its adapter to {}", target.join(ADAPTER).display()));
            self.say(ddp, &format!("Exported the model to {}{}", target.display(), adapter.unwrap_or_default()));
        }
        if args.common.json && ddp.comm().rank() == 0 {
            let (ranks_lost, steps_lost) = (trainer.ranks_lost().len(), trainer.steps_lost());
            writeln!(
                io::stdout(),
                "{}",
                serde_json::to_string(&Results { steps, ranks_lost, steps_lost, ..self.results })?
            )?;
        }
        Ok(())
    }
}
