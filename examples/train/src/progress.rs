//! What the user sees. Only rank 0 prints.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use dist::Communicator;
use dist::ddp::Step;
use dist::ddp::candle::Ddp;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

/// Without a terminal to draw the bar on, a line is printed this often.
const STEPS_A_LINE: u64 = 100;

pub(crate) struct Progress {
    prints: bool,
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
    /// A lost rank ends this program, so a run that reports has lost none.
    ranks_lost: usize,
    replicas_identical: bool,
}

impl Progress {
    pub(crate) fn start(comm: &Communicator, ddp: &Ddp, last_step: u64) -> Result<Self> {
        let (prints, first_step, ranks) = (comm.rank() == 0, ddp.steps(), comm.world_size());
        if prints {
            eprintln!("Training on {ranks} {}, from step {first_step}", if ranks == 1 { "rank" } else { "ranks" });
        }
        let bar = if prints { ProgressBar::new(last_step) } else { ProgressBar::hidden() };
        let style = ProgressStyle::with_template("{bar:20.cyan} {pos}/{len}  {msg}")?;
        Ok(Self {
            prints,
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
        let is_first = self.results.first_loss.is_none();
        self.tokens += step.weight;
        self.results.first_loss.get_or_insert(step.loss);
        self.results.loss = Some(step.loss);
        self.results.tokens_per_second = (self.tokens as f64 / seconds).round();

        let percent = 100.0 * (ddp.communication_time() - self.communicated_before).as_secs_f64() / seconds;
        let (loss, speed) = (step.loss, self.results.tokens_per_second);
        let message = format!("loss {loss:.3}  {speed} tokens/s  {percent:.1}% communicating");
        if self.prints
            && self.bar.is_hidden()
            && (is_first || done.is_multiple_of(STEPS_A_LINE) || done == self.last_step)
        {
            eprintln!("{done:>5}/{}  {message}", self.last_step);
        }
        self.bar.set_message(message);
        self.bar.set_position(done);
    }

    pub(crate) fn finish(&self, ddp: &Ddp) {
        self.bar.abandon();
        if self.prints && ddp.steps() < self.last_step {
            eprintln!("Stopped by a signal after step {}", ddp.steps());
        }
    }

    pub(crate) fn report(self, sample: &str, replicas_identical: bool, json: bool) -> Result<()> {
        if self.prints {
            writeln!(io::stdout(), "\nThe model writes:\n\n{sample}\n")?;
        }
        if self.prints && json {
            writeln!(io::stdout(), "{}", serde_json::to_string(&Results { replicas_identical, ..self.results })?)?;
        }
        Ok(())
    }
}
