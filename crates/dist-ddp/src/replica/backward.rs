//! Adding up this rank's gradients, and sending each bucket off as soon as it is complete.

use dist_collectives::{Collectives, ReduceOp};

use super::{Replica, Role, gradient_type};
use crate::buffer::converted;
use crate::{Buffer, DdpError, Hook, Result, Strategy};

/// What this rank has contributed to the step in progress.
pub(super) struct Accumulator<B> {
    pub(super) weight: u64,
    /// The losses, each times its weight.
    pub(super) loss: f64,
    /// 1 for each parameter that has had a gradient.
    pub(super) used: Vec<u8>,
    /// Whether it has dropped the gradients of a pass that weighed nothing and was not finite.
    pub(super) discarded: bool,
    /// Whether the hook is left out, because no rank has anything to send.
    exact: bool,
    /// The gradients that have not been sent yet.
    sums: Vec<Option<B>>,
    /// The buckets that an unsharded model has sent.
    sent: usize,
    /// Whether the pass that was announced as the last has begun.
    closed: bool,
    /// Stays set if a backward pass fails half way.
    pass: Option<Pass>,
}

struct Pass {
    /// How many gradients of each parameter are still to come.
    awaited: Vec<usize>,
    /// Whether it is the step's last pass, so that what it completes is final.
    last: bool,
    discard: bool,
}

impl<B: Clone> Accumulator<B> {
    pub(super) fn new(parameters: usize) -> Self {
        Self {
            weight: 0,
            loss: 0.0,
            used: vec![0; parameters],
            sums: vec![None; parameters],
            sent: 0,
            closed: false,
            pass: None,
            discarded: false,
            exact: false,
        }
    }
}

impl<B: Buffer> Replica<B> {
    /// What to multiply the mean loss of `weight` examples or tokens by, before its gradients are taken.
    ///
    /// It is the batch's weight over a rank's mean weight in the last step. So gradients keep their usual size, and
    /// need no correction afterwards while all steps weigh the same.
    pub fn loss_scale(&self, weight: usize) -> f64 {
        weight as f64 * self.host().world_size() as f64 / self.expected_weight as f64
    }

    /// Adds a micro-batch to the step: the gradients of its `loss` times [`loss_scale`](Self::loss_scale).
    ///
    /// `loss` is the mean over `weight` examples or tokens. The buffers are averaged in place, and so overwritten.
    pub fn accumulate(&mut self, gradients: Vec<Option<B>>, loss: f64, weight: usize) -> Result<()> {
        let count = self.specs.len();
        if gradients.len() != count {
            return Err(DdpError::invalid(format!("got {} gradients for {count} parameters", gradients.len())));
        }
        for (spec, gradient) in self.specs.iter().zip(&gradients) {
            if let Some(wrong) = gradient.as_ref().filter(|g| g.len() != spec.len() || !g.element_type().is_float()) {
                let (name, len, found, of) = (&spec.name, spec.len(), wrong.len(), wrong.element_type());
                return Err(DdpError::invalid(format!("`{name}` needs a gradient of {len} floats, not {found} {of}")));
            }
        }
        self.begin_backward(loss, weight, vec![1; count], false)?;
        self.deliver(gradients.into_iter().enumerate())?;
        self.end_backward()
    }

    /// Starts a backward pass that will [`deliver`](Self::deliver) parameter `i` `awaited[i]` times.
    pub(crate) fn begin_backward(&mut self, loss: f64, weight: usize, awaited: Vec<usize>, last: bool) -> Result<()> {
        self.check_no_pass()?;
        if self.current.closed {
            return Err(DdpError::invalid("this step has had its last micro-batch already"));
        }
        self.current.closed = last;
        if weight > 0 {
            self.current.weight += weight as u64;
            self.current.loss += loss * weight as f64;
        }
        // The mean over no examples is NaN, and so are its gradients even when they are scaled by zero.
        let discard = weight == 0 && !loss.is_finite();
        self.current.discarded |= discard;
        self.current.pass = Some(Pass { awaited, last: last && !self.feeds_errors_back(), discard });
        Ok(())
    }

    /// Takes gradients by parameter index; `None` says that an awaited one will not come.
    pub(crate) fn deliver(&mut self, gradients: impl Iterator<Item = (usize, Option<B>)>) -> Result<()> {
        let Accumulator { pass: Some(pass), sums, used, .. } = &mut self.current else {
            return Err(DdpError::invalid(
                "a model with units gets its gradients through Ddp::step or Ddp::accumulate",
            ));
        };
        for (index, gradient) in gradients {
            let spec = &self.specs[index];
            let surprise = || DdpError::invalid(format!("`{}` got a gradient that nothing announced", spec.name));
            pass.awaited[index] = pass.awaited[index].checked_sub(1).ok_or_else(surprise)?;
            let Some(gradient) = gradient.filter(|_| spec.role == Role::Trained && !pass.discard) else { continue };
            used[index] = 1;
            let sum_type = gradient_type(spec.element_type);
            match &mut sums[index] {
                Some(sum) => sum.add_scaled(1.0, &gradient)?,
                empty if gradient.element_type() == sum_type => *empty = Some(gradient),
                empty => *empty = Some(converted(&*self.world, &gradient, sum_type)?),
            }
        }
        let (last, awaited) = (pass.last, pass.awaited.clone());
        // Once the pass has nothing left to compute, another thread would only add the cost of a hand-over.
        let behind = self.options.overlap && awaited.iter().any(|count| *count > 0);
        self.send_buckets(last, behind, |index| awaited[index] == 0)
    }

    pub(crate) fn end_backward(&mut self) -> Result<()> {
        self.current.pass = None;
        self.drop_prefetch()
    }

    /// Sends all that is left, and starts the next step's accumulator.
    pub(super) fn send_the_rest(&mut self) -> Result<Accumulator<B>> {
        self.check_no_pass()?;
        self.drop_prefetch()?;
        if self.feeds_errors_back() {
            self.scale_to_true_weight()?;
        }
        self.send_buckets(true, false, |_| true)?;
        Ok(std::mem::replace(&mut self.current, Accumulator::new(self.specs.len())))
    }

    /// What such a hook carries from step to step must have the same scale in each, so it waits for the step's weight.
    fn feeds_errors_back(&self) -> bool {
        matches!(self.options.hook, Hook::PowerSgd { .. })
    }

    fn scale_to_true_weight(&mut self) -> Result<()> {
        let mut total = [self.current.weight];
        self.exchange.timed(|| self.world.host().allreduce(&mut total, ReduceOp::Sum))?;
        self.current.exact = total == [0];
        if total != [0] && total != [self.expected_weight] {
            let factor = std::mem::replace(&mut self.expected_weight, total[0]) as f64 / total[0] as f64;
            self.current.sums.iter().flatten().try_for_each(|sum| sum.scale(factor))?;
        }
        Ok(())
    }

    /// Fails if this rank has gradients that no step has applied.
    pub(crate) fn check_between_steps(&self) -> Result<()> {
        self.check_no_pass()?;
        if self.current.weight > 0 {
            return Err(DdpError::invalid("a step is half accumulated: finish it first"));
        }
        Ok(())
    }

    fn check_no_pass(&self) -> Result<()> {
        match self.current.pass {
            Some(_) => {
                Err(DdpError::invalid("an earlier backward pass failed half way, so the gradients are unusable"))
            }
            None => Ok(()),
        }
    }

    fn send_buckets(&mut self, last: bool, behind: bool, is_complete: impl Fn(usize) -> bool) -> Result<()> {
        let in_order = self.options.strategy == Strategy::NoShard;
        // Where weights are sharded, whole gradients would undo the saving, so they leave after every pass.
        if !last && !self.options.strategy.shards_weights() {
            return Ok(());
        }
        for bucket in self.current.sent..self.buckets.len() {
            let members = &self.buckets[bucket].members;
            let complete = members.iter().all(|&index| is_complete(index));
            let has_gradients = members.iter().any(|&index| self.current.sums[index].is_some());
            match (in_order, complete) {
                (true, false) => break,
                (true, true) => self.current.sent += 1,
                (false, true) if has_gradients => {}
                (false, _) => continue,
            }
            let gradients = members.iter().map(|&index| self.current.sums[index].take()).collect();
            let step = if self.current.exact { 0 } else { self.steps };
            if behind {
                self.exchange.queue(move |exchange| exchange.send(bucket, gradients, step));
            } else {
                self.drop_prefetch()?;
                self.exchange.run(|exchange| exchange.send(bucket, gradients, step))?;
            }
        }
        Ok(())
    }
}
