//! What samplers have dealt out, so that a step can tell whether the ranks' shares make up one batch.

use std::fmt;
use std::num::NonZeroUsize;
use std::thread::{self, ThreadId};

use dist_collectives::Communicator;
use serde::{Deserialize, Serialize};

use crate::random::derive;
use crate::{DdpError, Result};

/// A program may make a sampler for each epoch.
const MOST_SAMPLERS: usize = 16;

/// All of a sampler but its position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Order {
    pub(crate) examples: NonZeroUsize,
    pub(crate) global_batch: NonZeroUsize,
    pub(crate) seed: Option<u64>,
}

impl Order {
    /// Never 0.
    fn digest(self) -> u64 {
        let words = [self.global_batch.get() as u64, self.seed.is_some().into(), self.seed.unwrap_or(0)];
        words.into_iter().fold(self.examples.get() as u64, derive) | 1
    }
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} examples in batches of {} ", self.examples, self.global_batch)?;
        match self.seed {
            Some(seed) => write!(f, "with the seed {seed}"),
            None => write!(f, "in order"),
        }
    }
}

#[derive(Default)]
pub(crate) struct BatchLog {
    /// The one that has dealt last comes last.
    samplers: Vec<Dealt>,
    /// Whether a trainer's work is running.
    pub(crate) in_work: bool,
    /// Whether a sampler has gone on after a regroup as if the batches that were lost with the group had been used.
    has_skipped: bool,
}

struct Dealt {
    order: Order,
    thread: ThreadId,
    /// The position of its next batch, now and when the last step was taken.
    next: u64,
    at_last_step: u64,
    steps_since: u64,
    /// Whether no step has compared it yet.
    is_new: bool,
    /// Whether it deals batches before the trainer's work asks for them, as a loader with a queue does.
    runs_ahead: bool,
    /// Whether the group has changed since its last batch.
    is_regrouped: bool,
}

/// What a rank tells the others in each step: whether it has a new sampler, and the last one's digest and position.
pub(crate) type BatchReport = [u64; 3];

impl BatchLog {
    /// Notes that a sampler has dealt the batch at `position`.
    pub(crate) fn deal(&mut self, order: Order, position: u64) {
        let known = self.samplers.iter().position(|dealt| dealt.order == order).map(|at| self.samplers.remove(at));
        let mut runs_ahead = !self.in_work;
        if let Some(known) = &known {
            runs_ahead |= known.runs_ahead && position >= known.next;
            let has_gone_back = if known.runs_ahead { position < known.next } else { position <= known.at_last_step };
            self.has_skipped |= known.is_regrouped && !has_gone_back;
        }
        self.samplers.drain(..self.samplers.len().saturating_sub(MOST_SAMPLERS));
        self.samplers.push(Dealt {
            order,
            thread: thread::current().id(),
            next: position + order.global_batch.get() as u64,
            at_last_step: known.as_ref().map_or(position, |known| known.at_last_step),
            steps_since: 0,
            is_new: known.is_none_or(|known| known.is_new),
            runs_ahead,
            is_regrouped: false,
        });
    }

    pub(super) fn regroup(&mut self) {
        self.samplers.iter_mut().for_each(|dealt| dealt.is_regrouped = true);
    }

    /// For a rank whose state has been replaced by another's, or by a checkpoint's.
    pub(crate) fn forget_positions(&mut self) {
        self.samplers.retain(|dealt| dealt.runs_ahead);
    }

    pub(crate) fn count_step(&mut self) {
        for dealt in &mut self.samplers {
            (dealt.at_last_step, dealt.steps_since) = (dealt.next, dealt.steps_since + 1);
        }
    }

    /// Whether all batches of this step have come from `samplers`, as the work asked for them.
    #[cfg(feature = "candle")]
    pub(crate) fn has_only(&self, samplers: &[Order]) -> bool {
        self.samplers.iter().all(|dealt| !dealt.runs_ahead && samplers.contains(&dealt.order))
    }

    /// Fails if this step's batches were cut for a group that no longer trains.
    pub(crate) fn check_regroup(&mut self) -> Result<()> {
        let is_queued = |dealt: &Dealt| dealt.runs_ahead && dealt.is_regrouped && dealt.steps_since <= 1;
        if std::mem::take(&mut self.has_skipped) || self.samplers.iter().any(is_queued) {
            return Err(DdpError::invalid(
                "the group has changed, and a Sampler has not gone back to the last step, so examples would be \
                 skipped: keep it in the Trainer's state, and start a loader again from that whenever \
                 ddp.comm().membership().generation changes",
            ));
        }
        Ok(())
    }

    pub(crate) fn report(&self) -> BatchReport {
        // How far ahead a loader's thread is differs from rank to rank.
        let is_in_step =
            |dealt: &&Dealt| dealt.steps_since == 0 && (!dealt.runs_ahead || dealt.thread == thread::current().id());
        let (digest, position) =
            self.samplers.last().filter(is_in_step).map_or((0, 0), |last| (last.order.digest(), last.next));
        [self.samplers.iter().any(|dealt| dealt.is_new).into(), digest, position]
    }

    /// Each sampler, and whether it is new. From now on, none is.
    pub(crate) fn take_news(&mut self) -> Vec<(Order, bool)> {
        self.samplers.iter_mut().map(|dealt| (dealt.order, std::mem::take(&mut dealt.is_new))).collect()
    }

    /// Fails on every rank if two have dealt from different samplers, or positions. Collective.
    pub(crate) fn compare(
        comm: &Communicator,
        reports: &[BatchReport],
        news: impl FnOnce() -> Vec<(Order, bool)>,
    ) -> Result<()> {
        let differ = |what: &str, (other_rank, expected), (rank, found)| {
            Err(DdpError::Disagreement { what: what.into(), rank, found, other_rank, expected })
        };
        if reports.iter().any(|[has_new, ..]| *has_new == 1) {
            let all = comm.all_gather_values(&news())?;
            // One rank may have a sampler more, or be first to use the next.
            let only_in = |own: usize, other: usize| {
                let is_unknown = |order: &Order| all[other].iter().all(|(known, _)| known != order);
                all[own].iter().find(|(order, is_new)| *is_new && is_unknown(order)).map(|(order, _)| order.to_string())
            };
            let first = all.iter().position(|own| own.iter().any(|(_, is_new)| *is_new)).unwrap_or(0);
            for rank in first..all.len() {
                if let (Some(expected), Some(found)) = (only_in(first, rank), only_in(rank, first)) {
                    let what = "the Sampler, which gives each rank its share only if all make the same";
                    return differ(what, (first, expected), (rank, found));
                }
            }
        }
        let Some(first) = reports.iter().position(|[_, digest, _]| *digest != 0) else { return Ok(()) };
        let [_, digest, position] = reports[first];
        match reports.iter().position(|report| report[1] == digest && report[2] != position) {
            Some(rank) => {
                let what = "how many examples the Sampler has dealt, though all must draw every batch";
                differ(what, (first, position.to_string()), (rank, reports[rank][2].to_string()))
            }
            None => Ok(()),
        }
    }
}
