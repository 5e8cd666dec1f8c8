//! The gradient check of a whole model, whose loss is that of all ranks together.

use std::collections::BTreeSet;

use dist_collectives::{Collectives, ReduceOp};

use super::{HasReplica, Prepared, Replica};
use crate::announce::Call;
use crate::buffer::checksum;
use crate::gradient_check::{Function, Value, Verdict, check};
use crate::model::Snapshot;
use crate::reduce::Purpose;
use crate::{Buffer, DdpError, Result, Strategy};

/// Fails on every rank if the gradient that `run` accumulates is cut. Collective.
///
/// `run` has `prepared` a step already, or else is run once more first. It gives whether its graph is smooth enough.
pub(crate) fn check_gradients<B: Buffer, M: HasReplica<B>>(
    holder: &mut M,
    prepared: Option<&Prepared<B>>,
    run: &mut dyn FnMut(&mut M) -> Result<bool>,
) -> Result<Verdict> {
    let buffers = holder.with_replica(|replica| {
        replica.begin_call(Call::CheckGradients)?;
        replica.reducer.check_between_steps()?;
        replica.model.follow_wholes()?;
        Snapshot::new(&replica.groups.world, &replica.model)
    })?;
    let mut loss = Loss { holder, run, indices: Vec::new() };
    let verdict = loss.judge(prepared);
    let Loss { holder, indices, .. } = loss;
    holder.with_replica(|replica| {
        replica.reducer.purpose = Purpose::Training;
        replica.model.wholes_are_stale = replica.options.strategy != Strategy::NoShard;
        buffers.restore(&replica.model)?;
        let has_peers = verdict
            .as_ref()
            .err()
            .is_none_or(|error| !replica.options.fault_tolerant && error.transport_error().is_none());
        let refreshed = if has_peers { replica.refresh_wholes() } else { Ok(()) };
        match verdict.and_then(|verdict| refreshed.map(|()| verdict))? {
            Verdict::Cut(place) => {
                Err(DdpError::CutGradient { what: format!("`{}`", replica.model.specs[indices[place]].name) })
            }
            other => Ok(other),
        }
    })
}

struct Loss<'a, M> {
    holder: &'a mut M,
    run: &'a mut dyn FnMut(&mut M) -> Result<bool>,
    /// The parameters that have a gradient. The others may be kept from training by a `detach`.
    indices: Vec<usize>,
}

struct Evaluated<B> {
    value: Value,
    gradients: Vec<(usize, B)>,
    scale: f64,
}

impl<M> Loss<'_, M> {
    fn judge<B: Buffer>(&mut self, prepared: Option<&Prepared<B>>) -> Result<Verdict>
    where
        M: HasReplica<B>,
    {
        let first = match prepared {
            Some(prepared) => {
                self.indices = prepared.updates.iter().map(|update| update.index).collect();
                prepared.step.loss
            }
            None => {
                self.holder.with_replica(|replica| replica.snapshot.update(&replica.model))?;
                let Evaluated { value, gradients, .. } = self.evaluate(Purpose::ExactGradients)?;
                self.indices = gradients.into_iter().map(|(index, _)| index).collect();
                value.value
            }
        };
        if first.is_nan() {
            return Ok(Verdict::Unclear);
        }
        let tensors = self.holder.with_replica(|Replica { model, groups, .. }| {
            // All stages go through the parameters of all.
            if let Some(pipeline) = &groups.pipeline {
                let all = pipeline.all_gather_values(&self.indices)?;
                self.indices = Vec::from_iter(BTreeSet::from_iter(all.into_iter().flatten()));
            }
            self.indices.retain(|&index| index < model.specs.len());
            let own = |&index: &usize| {
                let (spec, nothing) = (&model.specs[index], |of| B::zeros(&groups.world, of, &[0]));
                let values = model.trained(index).cloned().map_or_else(|| nothing(spec.element_type), Ok)?;
                Ok((values, spec.start_in_whole() + model.held(index).start))
            };
            self.indices.iter().map(own).collect::<Result<Vec<_>>>()
        })?;
        let verdict = check(self, &tensors, first)?;
        // What a trainer's work writes down is then of the true weights.
        if prepared.is_some() && verdict != Verdict::Varies {
            self.evaluate::<B>(Purpose::LossOnly)?;
        }
        Ok(verdict)
    }

    fn evaluate<B: Buffer>(&mut self, purpose: Purpose) -> Result<Evaluated<B>>
    where
        M: HasReplica<B>,
    {
        // Work that sets weights by hand has undone the trial's.
        let checksums = |replica: &Replica<B>| {
            let watched = replica.model.all_trained().filter(|_| purpose == Purpose::ExactGradients);
            watched.map(|(_, values)| checksum(values)).collect::<Result<Vec<_>>>()
        };
        let before = self.holder.with_replica(|replica| {
            replica.model.wholes_are_stale = replica.options.strategy != Strategy::NoShard;
            replica.refresh_wholes()?;
            replica.snapshot.restore(&replica.model)?;
            replica.reducer.purpose = purpose;
            checksums(replica)
        })?;
        let is_smooth = (self.run)(self.holder)?;
        self.holder.with_replica(|replica| {
            let reduced = replica.reduce(None)?;
            replica.model.follow_wholes()?;
            let is_fit = is_smooth && checksums(replica)? == before;
            let is_fit = replica.groups.host().allreduce_scalar(u8::from(is_fit), ReduceOp::Min)? == 1;
            let value = if is_fit { reduced.loss() } else { f64::NAN };
            // What several ranks of a copy have counts once.
            for update in &reduced.updates {
                update.gradient.slice(0..replica.model.owned(update.index).start).scale(0.0)?;
                update.gradient.slice(replica.model.owned(update.index).end..update.gradient.len()).scale(0.0)?;
            }
            let gradients = reduced.updates.into_iter().map(|update| (update.index, update.gradient)).collect();
            Ok(Evaluated { value: Value { value, magnitude: value.abs() }, gradients, scale: reduced.scale })
        })
    }
}

impl<B: Buffer, M: HasReplica<B>> Function<B> for Loss<'_, M> {
    fn value(&mut self) -> Result<Value> {
        Ok(self.evaluate(Purpose::LossOnly)?.value)
    }

    fn gradients(&mut self) -> Result<(Value, Vec<Option<B>>, f64)> {
        let Evaluated { value, gradients, scale } = self.evaluate(Purpose::ExactGradients)?;
        let mut by_place = vec![None; self.indices.len()];
        for (index, gradient) in gradients {
            self.indices.binary_search(&index).into_iter().for_each(|place| by_place[place] = Some(gradient.clone()));
        }
        Ok((value, by_place, scale))
    }

    /// Each replica has found the same sums, but for ranks that train alone and so have weights of their own.
    fn sum(&mut self, numbers: &mut [f64]) -> Result<()> {
        self.holder.with_replica(|Replica { groups, .. }| {
            groups.host().allreduce(numbers, ReduceOp::Sum)?;
            let replicas = groups.replicas.host().world_size() as f64;
            numbers.iter_mut().for_each(|number| *number /= replicas);
            Ok(())
        })
    }
}
