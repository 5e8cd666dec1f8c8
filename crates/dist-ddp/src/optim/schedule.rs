//! Learning rates that depend on nothing but the step, so that a resumed run goes on where it was.

use std::f64::consts::PI;

/// A learning rate for each step, as in transformers' `get_scheduler`.
///
/// ```
/// let schedule = dist_ddp::Schedule::cosine(0.1, 110).warmup(10);
/// // In a loop: optimizer.set_learning_rate(schedule.rate(ddp.steps()))
/// assert_eq!([0, 5, 10, 60, 110].map(|step| schedule.rate(step)), [0.0, 0.05, 0.1, 0.05, 0.0]);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Schedule {
    peak: f64,
    warmup: u64,
    steps: u64,
    /// The rate over the peak, at each fraction of the steps after the warm-up.
    decay: fn(f64) -> f64,
}

impl Schedule {
    /// The same rate in every step.
    pub fn constant(rate: f64) -> Self {
        Self { peak: rate, warmup: 0, steps: 0, decay: |_| 1.0 }
    }

    /// Falls along a straight line from `peak`, and is 0 after `steps` steps.
    pub fn linear(peak: f64, steps: u64) -> Self {
        Self { peak, warmup: 0, steps, decay: |done| 1.0 - done }
    }

    /// Falls along half a cosine from `peak`, and is 0 after `steps` steps.
    pub fn cosine(peak: f64, steps: u64) -> Self {
        Self { peak, warmup: 0, steps, decay: |done| 0.5 * (1.0 + (PI * done).cos()) }
    }

    /// Spends the first `steps` of its steps on rising from 0.
    pub fn warmup(self, steps: u64) -> Self {
        Self { warmup: steps, ..self }
    }

    /// The rate of the step that follows `steps_taken` others.
    pub fn rate(&self, steps_taken: u64) -> f64 {
        let Some(since) = steps_taken.checked_sub(self.warmup) else {
            return self.peak * steps_taken as f64 / self.warmup as f64;
        };
        self.peak * (self.decay)((since as f64 / self.steps.saturating_sub(self.warmup).max(1) as f64).min(1.0))
    }
}
