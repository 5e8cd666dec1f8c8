//! From each rank's gradients to their mean.
//!
//! The `accumulator` adds up this rank's, and each bucket leaves as soon as it is complete. The `exchange` takes it to
//! the other ranks, on the `background` thread while there is more to compute, in the form that the hook chooses.

mod accumulator;
mod average;
mod background;
mod exchange;
mod local_sgd;
mod power_sgd;

use std::sync::Arc;
use std::time::Duration;

use accumulator::Accumulator;
pub(crate) use accumulator::Contribution;
use background::{Background, Job};
use dist_collectives::Collectives;
pub(crate) use exchange::Means;
use exchange::{Exchange, StepInfo};
pub(crate) use local_sgd::{Average, LocalSgd};
use serde::{Deserialize, Serialize};

use crate::announce::{Announced, Call, Numbers};
use crate::buffer::gradient_type;
use crate::context::Context;
use crate::model::{Bucket, Groups, Model, Spec, buckets};
use crate::shard::Gathered;
use crate::{Buffer, DdpError, Options, Result, Strategy};

/// How far the training is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub(crate) steps: u64,
    /// The weight of the last step, over all ranks: the best guess at this one's.
    pub(crate) expected_weight: u64,
}

/// What the passes of a step are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Training,
    /// A gradient check needs the mean gradient, whatever the hook.
    #[cfg(feature = "candle")]
    ExactGradients,
    /// A gradient check needs only the loss.
    LossOnly,
}

pub(crate) struct Reducer<B: Buffer> {
    specs: Arc<[Spec]>,
    groups: Arc<Groups<B::Comm>>,
    strategy: Strategy,
    overlap: bool,
    buckets: Arc<[Bucket]>,
    /// For each parameter that is trained.
    bucket_of: Vec<Option<usize>>,
    exchange: Background<Exchange<B>>,
    prefetch: Option<(usize, Job<Gathered<B>>)>,
    current: Accumulator<B>,
    pub(crate) progress: Progress,
    pub(crate) purpose: Purpose,
}

impl<B: Buffer> Reducer<B> {
    /// One that carries on from `before`, but for what its hook remembers.
    pub(crate) fn new(
        model: &Model<B>,
        groups: &Arc<Groups<B::Comm>>,
        options: &Options,
        context: &Arc<Context>,
        before: Option<&Self>,
    ) -> Result<Self> {
        let (specs, trained) = (model.specs.clone(), model.all_trained().map(|(index, _)| index));
        let buckets: Arc<[_]> = buckets(&specs, trained, gradient_type, options.bucket_bytes).into();
        let mut bucket_of = vec![None; specs.len()];
        for (bucket, Bucket { members, .. }) in buckets.iter().enumerate() {
            members.iter().for_each(|&index| bucket_of[index] = Some(bucket));
        }
        let mut exchange = Background::new(groups.host(), Exchange::new(model, groups, &buckets, options, context)?);
        exchange.blocked = before.map_or(Duration::ZERO, |before| before.exchange.blocked);
        let handle = exchange.handle();
        context.lock().announcer = Some(Arc::new(move |call| {
            let outcome = handle.run(move |exchange| match call {
                Some((call, numbers)) => exchange.announce(call, numbers).map(Some),
                None => exchange.serve(None).map(|()| None),
            });
            Ok(outcome?.flatten())
        }));
        let first = Progress { steps: 0, expected_weight: groups.data().host().world_size() as u64 };
        Ok(Self {
            groups: groups.clone(),
            strategy: options.strategy,
            overlap: options.overlap,
            prefetch: None,
            current: Accumulator::new(specs.len()),
            progress: before.map_or(first, |before| before.progress),
            purpose: Purpose::Training,
            specs,
            buckets,
            bucket_of,
            exchange,
        })
    }

    /// See [`Replica::loss_scale`](crate::Replica::loss_scale).
    pub(crate) fn loss_scale(&self, weight: usize) -> f64 {
        weight as f64 * self.groups.data().host().world_size() as f64 / self.progress.expected_weight as f64
    }

    /// Counts a micro-batch, and tells whether its gradients are needed. None may follow the step's `last`.
    pub(crate) fn count(&mut self, loss: f64, weight: usize, last: bool) -> Result<bool> {
        self.current.count(loss, weight, last)?;
        Ok(self.purpose != Purpose::LossOnly)
    }

    /// Starts a backward pass of that micro-batch, which will [`deliver`](Self::deliver) parameter `i` `awaited[i]` times.
    ///
    /// If it `is_final`, the step has no more passes, and what this one completes can leave at once.
    pub(crate) fn begin_backward(&mut self, awaited: Vec<usize>, is_final: bool) {
        self.current.begin(&self.buckets, awaited, is_final);
    }

    /// Takes gradients by parameter index, each of which counts `factor` times. `None` says that one will not come.
    pub(crate) fn deliver(&mut self, gradients: impl Iterator<Item = (usize, Option<B>)>, factor: f64) -> Result<()> {
        let mut completed = Vec::new();
        for (index, gradient) in gradients {
            let Some(bucket) = self.bucket_of[index] else { continue };
            if self.current.add(&self.groups.world, (index, &self.specs[index]), bucket, gradient, factor)? {
                completed.push(bucket);
            }
        }
        completed.sort_unstable();
        // Where weights are sharded, whole gradients would undo the saving, so they leave after every pass.
        if self.current.is_final() || self.strategy.shards_weights() { self.send(completed) } else { Ok(()) }
    }

    pub(crate) fn end_backward(&mut self) -> Result<()> {
        self.current.end();
        self.drop_prefetch()
    }

    #[cfg(any(feature = "burn", feature = "candle"))]
    pub(crate) fn own(&mut self) -> &mut Contribution {
        &mut self.current.own
    }

    /// Sends all that is left, gives the means, and starts the next step. Collective.
    pub(crate) fn finish(&mut self) -> Result<(Contribution, Means<B>)> {
        self.current.check_no_pass()?;
        let info = self.step_info();
        let sent = if info.purpose == Purpose::LossOnly { Ok(()) } else { self.send(0..self.buckets.len()) };
        let means = sent.and_then(|()| self.run(|exchange| exchange.finish(info)));
        let Accumulator { own, .. } = std::mem::replace(&mut self.current, Accumulator::new(self.specs.len()));
        Ok((own, means?))
    }

    /// Sends the `complete` buckets to their owners or, without sharding, all whose turn has come.
    fn send(&mut self, complete: impl IntoIterator<Item = usize>) -> Result<()> {
        let Accumulator { sums, sent, .. } = &self.current;
        let due: Vec<_> = if self.strategy == Strategy::NoShard {
            (*sent..self.buckets.len()).take_while(|&bucket| self.current.is_complete(bucket)).collect()
        } else {
            let has_gradients =
                |&bucket: &usize| self.buckets[bucket].members.iter().any(|&index| sums[index].is_some());
            complete.into_iter().filter(has_gradients).collect()
        };
        self.current.sent += due.len();
        for bucket in due {
            let gradients = self.buckets[bucket].members.iter().map(|&index| self.current.sums[index].take()).collect();
            let info = self.step_info();
            // Once the pass has nothing left to compute, another thread would only add the cost of a hand-over.
            if self.overlap && self.current.has_more_to_compute() {
                self.exchange.queue(move |exchange| exchange.send(bucket, gradients, info));
            } else {
                self.run(|exchange| exchange.send(bucket, gradients, info))?;
            }
        }
        Ok(())
    }

    fn step_info(&self) -> StepInfo {
        StepInfo { own_weight: self.current.own.weight, progress: self.progress, purpose: self.purpose }
    }

    /// Fails if this rank has gradients that no step has applied.
    pub(crate) fn check_between_steps(&self) -> Result<()> {
        self.current.check_no_pass()?;
        if self.current.own.weight > 0 {
            return Err(DdpError::invalid("a step is half accumulated: finish it first"));
        }
        Ok(())
    }

    /// Drops the step in progress. Its groups must have failed, or else it waits for the transfers under way.
    pub(crate) fn abandon_step(&mut self) {
        self.prefetch.take().into_iter().for_each(|(_, job)| drop(job.wait()));
        self.exchange.abandon();
        (self.current, self.purpose) = (Accumulator::new(self.specs.len()), Purpose::Training);
    }

    /// Tells all ranks of the next call. Until all have come, it gives them this rank's shares. Collective.
    pub(crate) fn announce(&mut self, call: Call, numbers: Numbers) -> Result<Announced> {
        self.run(|exchange| exchange.announce(call, numbers))
    }

    /// Takes part in the transfers that other ranks are asking for now. Collective.
    #[cfg(feature = "candle")]
    pub(crate) fn serve_once(&mut self) -> Result<()> {
        self.run(Exchange::serve_once)
    }

    /// The parameters of `unit` that no rank keeps whole. Starts to gather those of `next`.
    #[cfg_attr(not(any(feature = "burn", feature = "candle")), expect(dead_code, reason = "only adapters have units"))]
    pub(crate) fn gather(&mut self, unit: usize, next: Option<usize>) -> Result<Gathered<B>> {
        let gathered = match self.prefetch.take_if(|(fetched, _)| *fetched == unit) {
            Some((_, job)) => self.exchange.wait(job)?,
            None => self.run(|exchange| exchange.gather(unit))?,
        };
        if let Some(next) = next.filter(|_| self.overlap) {
            self.prefetch = Some((next, self.exchange.start(move |exchange| exchange.gather(next))));
        }
        Ok(gathered)
    }

    /// Brings the whole copies up to date with the shares. Collective.
    pub(crate) fn refresh(&mut self, wholes: &[Option<B>]) -> Result<()> {
        self.run(|exchange| exchange.refresh(wholes))
    }

    /// Has the hook keep what it has learnt from a step, or forget it.
    pub(crate) fn end_step(&mut self, is_taken: bool) -> Result<()> {
        self.run(|exchange| exchange.end_step(is_taken))
    }

    /// The tensors that the hook carries from step to step: each one's kind, its parameter's index and its values.
    pub(crate) fn hook_state(&mut self) -> Result<Vec<(&'static str, usize, B)>> {
        self.run(|exchange| Ok(exchange.averager.state()))
    }

    /// Makes [`hook_state`](Self::hook_state) the same on all ranks, with no effect on later steps. Collective.
    pub(crate) fn equalize_hook_state(&mut self) -> Result<()> {
        self.run(|exchange| exchange.averager.equalize())
    }

    /// Does collective work on the calling thread, after all that is under way, and counts its time.
    pub(crate) fn communicate<R>(&mut self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        self.run(|_| work())
    }

    pub(crate) fn communication_time(&self) -> Duration {
        self.exchange.blocked
    }

    fn run<R>(&mut self, work: impl FnOnce(&mut Exchange<B>) -> Result<R>) -> Result<R> {
        self.drop_prefetch()?;
        self.exchange.run(work)
    }

    fn drop_prefetch(&mut self) -> Result<()> {
        self.prefetch.take().map_or(Ok(()), |(_, job)| self.exchange.wait(job).map(drop))
    }
}
