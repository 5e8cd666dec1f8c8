//! The way of a bucket of gradients: to the owners of its shares if the model is sharded, then across the replicas.

use std::sync::Arc;

use dist_collectives::Collectives;

use super::average::{Averager, Gradient};
use super::{Progress, Purpose};
use crate::announce::{Announced, Call, Numbers, announce};
use crate::context::Context;
use crate::model::{Bucket, Groups, Model, Spec};
use crate::shard::{Gathered, Shards};
use crate::{Buffer, DdpError, Options, Result};

/// All that the background thread works on.
pub(super) struct Exchange<B: Buffer> {
    specs: Arc<[Spec]>,
    buckets: Arc<[Bucket]>,
    groups: Arc<Groups<B::Comm>>,
    context: Arc<Context>,
    shards: Option<Shards<B>>,
    pub(super) averager: Averager<B>,
    /// Whether ranks train alone between averages of their weights.
    trains_alone: bool,
    weights: Weights,
    /// The step's finished gradients so far, by parameter.
    means: Vec<Option<B>>,
}

/// What each copy of the model has brought to the step in progress.
enum Weights {
    Unannounced,
    Known(Arc<[u64]>),
    /// The other ranks are not in a step, so the buckets that are queued must not be sent.
    Refused,
}

#[derive(Clone, Copy)]
pub(super) struct StepInfo {
    pub(super) own_weight: u64,
    pub(super) progress: Progress,
    pub(super) purpose: Purpose,
}

/// The outcome of a step's exchange.
pub(crate) struct Means<B> {
    /// By parameter: its gradient, or this rank's share of it, before `scale`.
    pub(crate) gradients: Vec<Option<B>>,
    /// What makes the mean over all examples of them, since the losses were scaled for a step of the expected weight.
    pub(crate) scale: f64,
    /// By copy of the model.
    pub(crate) weights: Arc<[u64]>,
}

impl<B: Buffer> Exchange<B> {
    pub(super) fn new(
        model: &Model<B>,
        groups: &Arc<Groups<B::Comm>>,
        buckets: &Arc<[Bucket]>,
        options: &Options,
        context: &Arc<Context>,
    ) -> Result<Self> {
        Ok(Self {
            specs: model.specs.clone(),
            buckets: buckets.clone(),
            groups: groups.clone(),
            context: context.clone(),
            shards: Shards::new(model, groups, buckets, options.bucket_bytes)?,
            averager: Averager::new(model, groups, options.hook)?,
            trains_alone: options.hook.trains_alone(),
            weights: Weights::Unannounced,
            means: vec![None; model.specs.len()],
        })
    }

    /// Takes part in the transfers of the other ranks' units until all of them have come here.
    pub(super) fn serve(&mut self, call: Option<Call>) -> Result<()> {
        self.shards.as_mut().map_or(Ok(()), |shards| shards.serve(!matches!(call, Some(Call::Step | Call::Join))))
    }

    #[cfg(feature = "candle")]
    pub(super) fn serve_once(&mut self) -> Result<()> {
        self.shards.as_mut().map_or(Ok(()), Shards::serve_once)
    }

    /// Is called once the optimizer has run, or the step has been skipped.
    pub(super) fn end_step(&mut self, is_taken: bool) -> Result<()> {
        self.shards.as_ref().map_or(Ok(()), Shards::note_values)?;
        self.averager.end_step(is_taken)
    }

    pub(super) fn gather(&mut self, unit: usize) -> Result<Gathered<B>> {
        self.shards.as_mut().ok_or_else(|| DdpError::invalid("the model is not sharded"))?.gather(unit)
    }

    pub(super) fn refresh(&self, wholes: &[Option<B>]) -> Result<()> {
        self.shards.as_ref().map_or(Ok(()), |shards| shards.refresh(wholes))
    }

    pub(super) fn announce(&mut self, call: Call, numbers: Numbers) -> Result<Announced> {
        self.serve(Some(call))?;
        self.context.lock().other_calls += u64::from(call != Call::Step);
        let evaluators = std::mem::take(&mut self.context.lock().evaluators);
        let announced = announce(self.groups.host(), call, numbers, evaluators)?;
        let is_split = announced.any_joined() && announced.call != Call::Join;
        self.context.lock().active = is_split.then(|| announced.active().collect());
        if announced.call == Call::Step {
            let parts = self.groups.host().world_size() / self.groups.data().host().world_size();
            let weight = |numbers: &Option<Numbers>| numbers.map_or(0, |[weight, _]| weight);
            self.weights = Weights::Known(announced.numbers.iter().step_by(parts).map(weight).collect());
        }
        Ok(announced)
    }

    /// Each rank's weight. The first to ask in a step announces it, which `join` may have done.
    fn weights(&mut self, info: StepInfo) -> Result<Arc<[u64]>> {
        if let Weights::Unannounced = self.weights {
            self.weights = Weights::Refused;
            self.announce(Call::Step, [info.own_weight, 0])?;
        }
        match &self.weights {
            Weights::Known(weights) => Ok(weights.clone()),
            _ => Err(DdpError::invalid("an earlier step failed half way, so the gradients are unusable")),
        }
    }

    /// What a hook that compresses must first multiply gradients by, or `None` if they travel whole.
    ///
    /// Rounding needs them at their true size, and what is carried from step to step needs one size in all.
    fn compression(&mut self, info: StepInfo) -> Result<Option<f64>> {
        let total = total(&self.weights(info)?);
        let compresses = info.purpose == Purpose::Training && total > 0.0;
        Ok((compresses && self.averager.compresses(info.progress.steps))
            .then(|| info.progress.expected_weight as f64 / total))
    }

    fn stays_here(&self, info: StepInfo) -> bool {
        self.trains_alone && info.purpose == Purpose::Training
    }

    /// Sends off this rank's gradients of a bucket. An unsharded model sends each bucket once a step, in order.
    pub(super) fn send(&mut self, bucket: usize, gradients: Vec<Option<B>>, info: StepInfo) -> Result<()> {
        if let Some(shards) = &mut self.shards {
            return shards.reduce(bucket, &gradients);
        }
        let compression = self.compression(info)?;
        let Bucket { members, element_type } = &self.buckets[bucket];
        if self.stays_here(info) {
            members.iter().zip(gradients).for_each(|(&index, gradient)| self.means[index] = gradient);
            return Ok(());
        }
        let or_zeros = |(&index, gradient): (&usize, Option<B>)| {
            let zeros = || B::zeros(&self.groups.world, *element_type, &self.specs[index].shape);
            Ok(Gradient { index, values: gradient.map_or_else(zeros, Ok)? })
        };
        let gradients = members.iter().zip(gradients).map(or_zeros).collect::<Result<Vec<_>>>()?;
        self.averager.average(&gradients, compression)?;
        gradients.into_iter().for_each(|gradient| self.means[gradient.index] = Some(gradient.values));
        Ok(())
    }

    /// Ends the exchange, once all buckets are sent.
    pub(super) fn finish(&mut self, info: StepInfo) -> Result<Means<B>> {
        let (weights, compression) = (self.weights(info)?, self.compression(info)?);
        self.weights = Weights::Unannounced;
        if let Some(shards) = self.shards.as_mut().filter(|_| info.purpose != Purpose::LossOnly) {
            for (number, bucket) in self.buckets.iter().enumerate() {
                let (row, places) = shards.take_row(number)?;
                self.averager.average(&[Gradient { index: bucket.members[0], values: row.clone() }], compression)?;
                for (&index, place) in bucket.members.iter().zip(places) {
                    self.means[index] = Some(row.slice(place));
                }
            }
        }
        let weight =
            if self.stays_here(info) { info.own_weight as f64 * weights.len() as f64 } else { total(&weights) };
        let scale = if compression.is_some() { 1.0 } else { info.progress.expected_weight as f64 / weight };
        Ok(Means { gradients: self.means.iter_mut().map(Option::take).collect(), scale, weights })
    }
}

fn total(weights: &[u64]) -> f64 {
    weights.iter().map(|weight| *weight as f64).sum()
}
