//! A step, in order: the mean gradient, the decision, the optimizer, and the ranks' copies brought up to date.

use std::sync::Arc;

use dist_collectives::Collectives;
use dist_engine::CallSite;

use super::Replica;
use crate::announce::Call;
use crate::buffer::broadcast;
use crate::reduce::{Average, Means};
use crate::step::{Checks, Norm, Skips, Tally};
use crate::{Buffer, DdpError, OptimizerState, Result, Step, Strategy, Update};

/// A step that needs nothing more from other ranks, and has changed no parameter yet.
pub(crate) struct Prepared<B> {
    pub(crate) step: Step,
    learning_rate: f64,
    pub(super) updates: Vec<Update<B>>,
    own_weight: u64,
    checks: Checks,
    skips: Skips,
}

/// The mean gradient, before any decision.
pub(super) struct Reduced<B> {
    pub(super) tally: Tally,
    /// Their gradients have yet to be multiplied by `scale`.
    pub(super) updates: Vec<Update<B>>,
    pub(super) scale: f64,
    weights: Arc<[u64]>,
}

impl<B> Reduced<B> {
    fn weight(&self) -> u64 {
        self.weights.iter().copied().fold(0, u64::saturating_add)
    }

    pub(super) fn loss(&self) -> f64 {
        self.tally.loss / self.weight() as f64
    }
}

impl<B: Buffer> Replica<B> {
    /// What to multiply the gradients of the mean loss of `weight` examples or tokens by.
    ///
    /// It is the batch's weight over a rank's mean weight in the last step. So gradients keep their usual size, and
    /// need no correction afterwards while all steps weigh the same. Multiply `f16` gradients only once they are `f32`.
    pub fn loss_scale(&self, weight: usize) -> f64 {
        self.reducer.loss_scale(weight)
    }

    /// Adds a micro-batch to the step: the gradients of its `loss` times [`loss_scale`](Self::loss_scale).
    ///
    /// `loss` is the mean over `weight` examples or tokens. The buffers are averaged in place, and so overwritten.
    #[track_caller]
    pub fn accumulate(&mut self, gradients: Vec<Option<B>>, loss: f64, weight: usize) -> Result<()> {
        let _call = CallSite::enter("Replica::accumulate");
        let count = self.model.specs.len();
        if gradients.len() != count {
            return Err(DdpError::invalid(format!("got {} gradients for {count} parameters", gradients.len())));
        }
        for (spec, gradient) in self.model.specs.iter().zip(&gradients) {
            if let Some(wrong) = gradient.as_ref().filter(|g| g.len() != spec.len() || !g.element_type().is_float()) {
                let (name, len, found, of) = (&spec.name, spec.len(), wrong.len(), wrong.element_type());
                return Err(DdpError::invalid(format!("`{name}` needs a gradient of {len} floats, not {found} {of}")));
            }
        }
        self.reducer.count(loss, weight, false)?;
        self.reducer.begin_backward(vec![1; count], false);
        self.reducer.deliver(gradients.into_iter().enumerate(), 1.0)?;
        self.reducer.end_backward()
    }

    /// Averages what the ranks have accumulated, and has `optimize` apply it at the given learning rate. Collective.
    ///
    /// A rank may have accumulated nothing. Parameters without a gradient on any rank are left out.
    #[track_caller]
    pub fn finish_step(
        &mut self,
        learning_rate: f64,
        optimize: impl FnOnce(f64, Vec<Update<B>>) -> Result<()>,
    ) -> Result<Step> {
        let _call = CallSite::enter("Replica::finish_step");
        self.check_no_trainer("finish_step")?;
        self.take_step(Some(learning_rate), optimize)
    }

    /// For a rank that has run out of data: does as the others do until all have come here. Collective.
    ///
    /// `optimize` gets the learning rate of the ranks that still train. Afterwards all replicas are equal. If the others
    /// save meanwhile, it has no optimizer state to add: for that, see [`join_with`](Self::join_with).
    #[track_caller]
    pub fn join(&mut self, optimize: impl FnMut(f64, Vec<Update<B>>) -> Result<()>) -> Result<()> {
        let _call = CallSite::enter("Replica::join");
        self.join_with(optimize, || Ok(Vec::new()))
    }

    /// As [`join`](Self::join), where `states` gives what this rank would pass to [`save`](Self::save).
    #[track_caller]
    pub fn join_with(
        &mut self,
        mut optimize: impl FnMut(f64, Vec<Update<B>>) -> Result<()>,
        mut states: impl FnMut() -> Result<Vec<OptimizerState<B>>>,
    ) -> Result<()> {
        let _call = CallSite::enter("Replica::join_with");
        self.check_no_trainer("join")?;
        self.reducer.check_between_steps()?;
        let mut checkpoints = None;
        loop {
            let announced = self.reducer.announce(Call::Join, [0; 2])?;
            match announced.call {
                Call::Join => break,
                Call::Step => drop(self.take_step(None, &mut optimize)?),
                Call::Save => self.save_for_others(&announced, &mut checkpoints, states())?,
                Call::CheckReplicas => {
                    self.synchronize().and_then(|()| self.model.check_replicas(&self.groups, |_| true))?
                }
                _ => {}
            }
        }
        self.average()?;
        self.synchronize()?;
        checkpoints.map_or(Ok(()), |mut checkpoints| checkpoints.wait())
    }

    /// `learning_rate` is `None` on a rank that has joined.
    fn take_step(
        &mut self,
        learning_rate: Option<f64>,
        optimize: impl FnOnce(f64, Vec<Update<B>>) -> Result<()>,
    ) -> Result<Step> {
        let prepared = self.prepare(learning_rate).or_else(|error| {
            self.snapshot.undo_step(&self.model, true)?;
            Err::<_, DdpError>(error)
        })?;
        let step = self.apply(prepared, optimize)?;
        self.complete()?;
        if self.is_average_due() {
            self.average()?;
        }
        self.snapshot.update(&self.model)?;
        Ok(step)
    }

    /// Ends the step's passes. Collective.
    pub(super) fn reduce(&mut self, learning_rate: Option<f64>) -> Result<Reduced<B>> {
        let (own, Means { gradients, scale, weights }) = self.reducer.finish()?;
        let checks = self.verifier.wishes(&self.model);
        let tally = self.reducer.communicate(|| {
            Tally::new((self.groups.host(), self.options.layout()), &self.context, own, learning_rate, checks)
        })?;
        let update = |(index, mean): (usize, Option<B>)| {
            let (gradient, values) = (mean.filter(|_| tally.used[index] == 1)?, self.model.trained(index)?.clone());
            Some(Update { index, values, gradient })
        };
        let updates: Vec<_> = gradients.into_iter().enumerate().filter_map(update).collect();
        self.reducer.communicate(|| {
            self.model.add_up_gradients(&self.groups, updates.iter().map(|it| (it.index, &it.gradient)))
        })?;
        Ok(Reduced { tally, updates, scale, weights })
    }

    /// All of a step that comes before the optimizer. Of the model, only buffers change. Collective.
    pub(crate) fn prepare(&mut self, learning_rate: Option<f64>) -> Result<Prepared<B>> {
        let reduced = self.reduce(learning_rate)?;
        let (weight, loss) = (reduced.weight(), reduced.loss());
        let Reduced { tally, updates, scale, weights } = reduced;
        let Self { model, groups, options, .. } = self;
        if weight > 0 && !options.allow_unused {
            tally.check_all_used(&model.specs)?;
        }

        let (own_weight, is_alone) = (weights[groups.data().host().rank()], options.hook.trains_alone());
        let has_examples = if is_alone { own_weight > 0 } else { weight > 0 };
        let (norm, skips) = self.reducer.communicate(|| {
            let norm = has_examples.then(|| Norm::new(model, groups, options, &updates, scale)).transpose()?;
            let skips = self.skips.after(model, groups, options, norm.as_ref(), tally.any_discarded)?;
            Ok((norm, skips))
        })?;
        let factor = norm.as_ref().filter(|norm| norm.non_finite.is_none()).map(|norm| norm.factor);
        match factor {
            Some(1.0) => {}
            Some(factor) => updates.iter().try_for_each(|update| update.gradient.scale(factor))?,
            None => self.snapshot.undo_step(model, has_examples)?,
        }
        if !is_alone {
            self.share_buffers(weights.iter().position(|weight| *weight > 0))?;
        }
        let step = Step { loss, weight, grad_norm: norm.map(|norm| norm.value), skipped: factor.is_none() };
        let learning_rate = tally.learning_rate.unwrap_or(0.0);
        Ok(Prepared { step, learning_rate, updates, own_weight, checks: tally.checks, skips })
    }

    /// Takes a step without communicating. [`complete`](Self::complete) must follow.
    pub(crate) fn apply(
        &mut self,
        Prepared { step, learning_rate, updates, own_weight, checks, skips }: Prepared<B>,
        optimize: impl FnOnce(f64, Vec<Update<B>>) -> Result<()>,
    ) -> Result<Step> {
        if step.skipped {
            // Ranks that train alone skip alone, and must all be there for the checks.
            self.verifier.run::<B>(checks, 0.0, Vec::new(), |_| Ok(()))?;
        } else {
            self.model.follow_wholes()?;
            self.verifier.run(checks, learning_rate, updates, |updates| optimize(learning_rate, updates))?;
            self.model.wholes_are_stale = self.options.strategy != Strategy::NoShard;
        }
        self.reducer.end_step(!step.skipped)?;
        self.local_sgd.iter_mut().for_each(|local| local.count(if step.skipped { 0 } else { own_weight }));
        self.context.lock().batches.count_step();
        self.skips = skips;
        self.reducer.progress.steps += 1;
        if step.weight > 0 {
            self.reducer.progress.expected_weight = step.weight;
        }
        Ok(step)
    }

    /// Checks what the optimizer has done, and gives the other ranks the new shares. Collective.
    pub(crate) fn complete(&mut self) -> Result<()> {
        let is_alone = self.options.hook.trains_alone();
        let verified = self.reducer.communicate(|| self.verifier.finish(&self.model, &self.groups, is_alone));
        // After an error that all ranks have, a program that goes on must still find their copies alike.
        let has_peers = verified.as_ref().err().is_none_or(|error| error.transport_error().is_none());
        verified.and(if has_peers { self.refresh_wholes() } else { Ok(()) })
    }

    /// Brings the whole copies up to date with the shares, if those have changed. Collective.
    pub(crate) fn refresh_wholes(&mut self) -> Result<()> {
        if self.model.wholes_are_stale {
            self.reducer.refresh(&self.model.wholes)?;
            if self.options.fault_tolerant {
                self.synchronize()?;
            }
            self.model.wholes_are_stale = false;
        }
        Ok(())
    }

    pub(crate) fn is_average_due(&self) -> bool {
        self.local_sgd.as_ref().is_some_and(|local| local.is_due())
    }

    /// Makes the replicas equal where ranks train alone between averages. Collective.
    pub(super) fn average(&mut self) -> Result<()> {
        self.prepare_average()?.map_or(Ok(()), |average| self.apply_average(average))
    }

    /// `None` unless ranks have trained alone since the last average. Of the model, only buffers change. Collective.
    pub(crate) fn prepare_average(&mut self) -> Result<Option<Average<B>>> {
        let Some(local) = self.local_sgd.as_ref().filter(|local| local.steps > 0) else { return Ok(None) };
        let average = self.reducer.communicate(|| local.average(&self.groups.replicas))?;
        self.share_buffers(average.first_with_data)?;
        Ok(Some(average))
    }

    pub(crate) fn apply_average(&mut self, average: Average<B>) -> Result<()> {
        self.local_sgd.as_mut().map_or(Ok(()), |local| local.take_outer_step(average))?;
        self.snapshot.update(&self.model)
    }

    /// The buffers of the lowest rank that had examples are the freshest.
    fn share_buffers(&mut self, first_with_data: Option<usize>) -> Result<()> {
        let (data, root) = (self.groups.data(), first_with_data.unwrap_or(0));
        self.reducer.communicate(|| self.model.buffers().try_for_each(|buffer| broadcast(data, buffer, root)))
    }
}
