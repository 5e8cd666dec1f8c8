//! The end of a step: agreeing on what it weighs and whether to take it, and taking it.

use dist_collectives::{Collectives, ElementType, ReduceOp, f16};

use super::backward::Accumulator;
use super::{Replica, Role};
use crate::agree::check_equal;
use crate::buffer::broadcast;
use crate::hooks::Meeting;
use crate::{Buffer, DdpError, Result, Strategy};

/// What a step did. It is the same on all ranks, but for the last two fields where ranks train alone between averages.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// The weighted mean of the loss over all ranks and micro-batches, before the update. NaN if `weight` is 0.
    pub loss: f64,
    /// The examples or tokens of all ranks.
    pub weight: u64,
    /// The L2 norm of the mean gradient before clipping, if clipping or skipping needed it.
    pub grad_norm: Option<f64>,
    /// Whether the optimizer was left out, because the gradient was not finite or there was nothing to learn from.
    pub skipped: bool,
}

/// One parameter's part of a step, for the optimizer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Update<B> {
    /// The parameter's place in [`Replica::names`].
    pub index: usize,
    /// What to change: the parameter, or this rank's share of it.
    pub values: B,
    /// The mean gradient of those values, clipped. It is `f32` for a half-precision parameter.
    pub gradient: B,
}

/// A step that needs nothing more from other ranks, and has changed no parameter yet.
pub(crate) struct Prepared<B> {
    step: Step,
    learning_rate: f64,
    updates: Vec<Update<B>>,
    own_weight: u64,
}

/// What all ranks together brought to a step.
struct Tally {
    weight: u64,
    loss: f64,
    /// That of the ranks that have not run out of data, if there are any.
    learning_rate: Option<f64>,
    used: Vec<u8>,
    /// The lowest rank that had examples, whose buffers are the freshest.
    first_with_data: Option<usize>,
    /// Synchronised batch norm may have passed a discarded rank's NaN on to the others.
    any_discarded: bool,
}

impl<B: Buffer> Replica<B> {
    /// Averages what the ranks have accumulated, and has `optimize` apply it at the given learning rate. Collective.
    ///
    /// A rank may have accumulated nothing. Parameters without a gradient on any rank are left out.
    pub fn finish_step(
        &mut self,
        learning_rate: f64,
        optimize: impl FnOnce(f64, Vec<Update<B>>) -> Result<()>,
    ) -> Result<Step> {
        self.check_no_trainer("finish_step")?;
        let step = self.step_with(Some(learning_rate), optimize)?;
        Ok(step.expect("this rank is still training"))
    }

    /// For a rank that has run out of data: takes the others' steps until all have come here. Collective.
    ///
    /// `optimize` gets the learning rate of the ranks that still train. Afterwards all replicas are equal.
    pub fn join(&mut self, mut optimize: impl FnMut(f64, Vec<Update<B>>) -> Result<()>) -> Result<()> {
        self.check_no_trainer("join")?;
        self.check_between_steps()?;
        while self.step_with(None, &mut optimize)?.is_some() {}
        self.meet()?;
        self.synchronize()
    }

    /// `learning_rate` is `None` on a rank that has joined, and the step is `None` once all have.
    fn step_with(
        &mut self,
        learning_rate: Option<f64>,
        optimize: impl FnOnce(f64, Vec<Update<B>>) -> Result<()>,
    ) -> Result<Option<Step>> {
        let Some(prepared) = self.prepare(learning_rate)? else { return Ok(None) };
        let step = self.apply(prepared, optimize)?;
        self.refresh_wholes()?;
        if self.is_time_to_meet() {
            self.meet()?;
        }
        Ok(Some(step))
    }

    /// All of a step that comes before the optimizer. Of the model, only buffers change. Collective.
    pub(crate) fn prepare(&mut self, learning_rate: Option<f64>) -> Result<Option<Prepared<B>>> {
        let own = self.send_the_rest()?;
        let means = self.exchange.run(|exchange| exchange.finish(self.steps))?;
        let tally = self.tally(&own, learning_rate)?;
        let Some(learning_rate) = tally.learning_rate else { return Ok(None) };
        self.check_all_used(&tally)?;

        let update = |(index, mean): (usize, Option<B>)| {
            let (gradient, values) = (mean.filter(|_| tally.used[index] == 1)?, self.trained(index)?.clone());
            Some(Update { index, values, gradient })
        };
        let updates: Vec<_> = means.into_iter().enumerate().filter_map(update).collect();

        // The losses were scaled for a step of the expected weight.
        let alone = self.local_steps.is_some();
        let weight = if alone { own.weight * self.host().world_size() as u64 } else { tally.weight };
        let mut factor = self.expected_weight as f64 / weight as f64;
        let needs_norm = weight > 0 && (self.options.needs_grad_norm() || tally.any_discarded);
        let grad_norm = if needs_norm { Some(factor * self.norm(&updates)?) } else { None };
        if let (Some(norm), Some(max)) = (grad_norm, self.options.max_grad_norm) {
            factor *= (max / (norm + 1e-6)).min(1.0);
        }

        // An optimizer gets each gradient in its parameter's type, in which it must be finite too.
        let has_f16 = self.specs.iter().any(|spec| spec.role == Role::Trained && spec.element_type == ElementType::F16);
        let overflows = |norm: f64| has_f16 && norm.min(self.options.max_grad_norm.unwrap_or(norm)) > f16::MAX.to_f64();
        let skipped = weight == 0 || grad_norm.is_some_and(|norm| !norm.is_finite() || overflows(norm));
        if !skipped && factor != 1.0 {
            updates.iter().try_for_each(|update| update.gradient.scale(factor))?;
        }
        if !alone {
            self.share_buffers(tally.first_with_data.unwrap_or(0))?;
        }
        let step = Step { loss: tally.loss / tally.weight as f64, weight: tally.weight, grad_norm, skipped };
        Ok(Some(Prepared { step, learning_rate, updates, own_weight: own.weight }))
    }

    /// Takes a step without communicating. [`refresh_wholes`](Self::refresh_wholes) must follow.
    pub(crate) fn apply(
        &mut self,
        Prepared { step, learning_rate, updates, own_weight }: Prepared<B>,
        optimize: impl FnOnce(f64, Vec<Update<B>>) -> Result<()>,
    ) -> Result<Step> {
        if !step.skipped {
            self.follow_wholes()?;
            optimize(learning_rate, updates)?;
            self.wholes_are_stale = self.options.strategy != Strategy::NoShard;
        }
        self.local_steps.iter_mut().for_each(|local| local.count(own_weight));
        self.steps += 1;
        if step.weight > 0 {
            self.expected_weight = step.weight;
        }
        Ok(step)
    }

    /// Brings the whole copies up to date with the shares, if those have changed. Collective.
    pub(crate) fn refresh_wholes(&mut self) -> Result<()> {
        if self.wholes_are_stale {
            self.exchange.run(|exchange| exchange.shards.as_ref().map_or(Ok(()), |all| all.refresh(&self.wholes)))?;
            if self.options.fault_tolerant {
                self.synchronize()?;
            }
            self.wholes_are_stale = false;
        }
        Ok(())
    }

    fn tally(&mut self, own: &Accumulator<B>, learning_rate: Option<f64>) -> Result<Tally> {
        let comm = self.world.host();
        let report =
            [own.weight, own.loss.to_bits(), learning_rate.is_some().into(), learning_rate.map_or(0, f64::to_bits)];
        let (mut reports, mut used) = (vec![[0; 4]; comm.world_size()], own.used.clone());
        used.push(own.discarded.into());
        self.exchange.timed(|| {
            comm.all_gather(&report, reports.as_flattened_mut())?;
            comm.allreduce(&mut used, ReduceOp::Max)
        })?;
        if self.options.fault_tolerant {
            // The share of the batch that a rank which stops would have had would be skipped in silence.
            let next =
                reports.iter().map(|[_, _, training, _]| if *training == 1 { "Next::Step" } else { "Next::Stop" });
            check_equal("what comes next", next.enumerate())?;
        }
        let training = reports.iter().enumerate().filter(|(_, [_, _, training, _])| *training == 1);
        let mut rates = training.map(|(rank, [.., rate])| (rank, f64::from_bits(*rate)));
        check_equal("the learning rate", rates.clone())?;
        let weight = reports.iter().map(|[weight, ..]| weight).sum();
        let loss = reports.iter().map(|[_, loss, ..]| f64::from_bits(*loss)).sum();
        let first_with_data = reports.iter().position(|[weight, ..]| *weight > 0);
        let (learning_rate, any_discarded) = (rates.next().map(|(_, rate)| rate), used.pop() == Some(1));
        Ok(Tally { weight, loss, learning_rate, used, first_with_data, any_discarded })
    }

    fn check_all_used(&self, tally: &Tally) -> Result<()> {
        let unused =
            self.specs.iter().zip(&tally.used).filter(|(spec, used)| spec.role == Role::Trained && **used == 0);
        let parameters: Vec<_> = unused.map(|(spec, _)| spec.name.clone()).collect();
        if self.options.allow_unused || tally.weight == 0 || parameters.is_empty() {
            return Ok(());
        }
        Err(DdpError::NoGradient { parameters })
    }

    /// The norm of the whole gradient. Each rank reads a part, so that all decide on the same number.
    fn norm(&mut self, updates: &[Update<B>]) -> Result<f64> {
        let mut squares = [0.0];
        for Update { gradient, .. } in updates {
            let part = if self.local_steps.is_some() { 0..gradient.len() } else { self.own_part(gradient.len(), true) };
            squares[0] += gradient.slice(part).sum_of_squares()?;
        }
        if self.local_steps.is_none() {
            self.exchange.timed(|| self.world.host().allreduce(&mut squares, ReduceOp::Sum))?;
        }
        Ok(squares[0].sqrt())
    }

    pub(crate) fn is_time_to_meet(&self) -> bool {
        self.local_steps.as_ref().is_some_and(|local| local.is_time_to_meet())
    }

    /// Makes the replicas equal where ranks train alone between averages.
    pub(super) fn meet(&mut self) -> Result<()> {
        self.prepare_meeting()?.map_or(Ok(()), |meeting| self.apply_meeting(meeting))
    }

    /// `None` unless ranks have trained alone since they last met. Of the model, only buffers change. Collective.
    pub(crate) fn prepare_meeting(&mut self) -> Result<Option<Meeting<B>>> {
        let Some(local) = self.local_steps.as_ref().filter(|local| local.steps > 0) else { return Ok(None) };
        let meeting = self.exchange.timed(|| local.meet(&self.world))?;
        self.share_buffers(meeting.first_with_data.unwrap_or(0))?;
        Ok(Some(meeting))
    }

    pub(crate) fn apply_meeting(&mut self, meeting: Meeting<B>) -> Result<()> {
        self.local_steps.as_mut().map_or(Ok(()), |local| local.take_outer_step(meeting))
    }

    /// Where a sharded parameter is also kept whole, the model may have been given new values there.
    pub(super) fn follow_wholes(&self) -> Result<()> {
        self.wholes.iter().zip(&self.shares).try_for_each(|pair| match pair {
            (Some(whole), Some(own)) => own.copy_from(&whole.slice(self.seat.share(whole.len()))),
            _ => Ok(()),
        })
    }

    fn share_buffers(&mut self, root: usize) -> Result<()> {
        let buffers: Vec<_> = self.buffers().cloned().collect();
        self.exchange.timed(|| buffers.iter().try_for_each(|buffer| broadcast(&*self.world, buffer, root)))
    }
}
