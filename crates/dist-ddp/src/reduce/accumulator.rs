//! Adding up this rank's gradients, and telling when a bucket has all of its own.

use crate::buffer::{converted, gradient_type};
use crate::model::{Bucket, Spec};
use crate::{Buffer, DdpError, Result};

/// What a rank has brought to a step, besides its gradients.
pub(crate) struct Contribution {
    pub(crate) weight: u64,
    /// The losses, each times its weight.
    pub(crate) loss: f64,
    /// 1 for each parameter that has had a gradient.
    pub(crate) used: Vec<u8>,
    /// Whether it has dropped the gradients of a pass that weighed nothing and was not finite.
    pub(crate) discarded: bool,
    /// Why its gradients are wrong. The passes go on, so that all ranks hear of it at the end of the step.
    pub(crate) fault: Option<DdpError>,
    /// Whether the loss has variables that the optimizer may be holding by mistake.
    pub(crate) has_strangers: bool,
}

pub(super) struct Accumulator<B> {
    pub(super) own: Contribution,
    /// The gradients that have not been sent yet.
    pub(super) sums: Vec<Option<B>>,
    /// The buckets that an unsharded model has sent.
    pub(super) sent: usize,
    /// Whether the micro-batch that was announced as the last has been counted.
    is_closed: bool,
    /// Whether the latest micro-batch's gradients are worthless.
    discards: bool,
    /// Stays set if a backward pass fails half way.
    pass: Option<Pass>,
}

struct Pass {
    /// How many gradients are still to come: of each parameter, of each bucket, and in all.
    awaited: Vec<usize>,
    by_bucket: Vec<usize>,
    total: usize,
    is_final: bool,
}

impl<B: Buffer> Accumulator<B> {
    pub(super) fn new(parameters: usize) -> Self {
        let used = vec![0; parameters];
        let own = Contribution { weight: 0, loss: 0.0, used, discarded: false, fault: None, has_strangers: false };
        Self { own, sums: vec![None; parameters], sent: 0, is_closed: false, discards: false, pass: None }
    }

    pub(super) fn count(&mut self, loss: f64, weight: usize, last: bool) -> Result<()> {
        self.check_no_pass()?;
        if self.is_closed {
            return Err(DdpError::invalid("this step has had its last micro-batch already"));
        }
        self.is_closed = last;
        if weight > 0 {
            self.own.weight = self.own.weight.saturating_add(weight as u64);
            self.own.loss += loss * weight as f64;
        }
        // The mean over no examples is NaN, and so are its gradients even when they are scaled by zero.
        self.discards = weight == 0 && !loss.is_finite();
        self.own.discarded |= self.discards;
        Ok(())
    }

    pub(super) fn begin(&mut self, buckets: &[Bucket], awaited: Vec<usize>, is_final: bool) {
        let by_bucket = buckets.iter().map(|bucket| bucket.members.iter().map(|&index| awaited[index]).sum());
        let by_bucket: Vec<usize> = by_bucket.collect();
        self.pass = Some(Pass { total: by_bucket.iter().sum(), awaited, by_bucket, is_final });
    }

    /// Adds `factor * gradient` to a parameter of `bucket`, and tells whether that was the bucket's last in this pass.
    pub(super) fn add(
        &mut self,
        comm: &B::Comm,
        (index, spec): (usize, &Spec),
        bucket: usize,
        gradient: Option<B>,
        factor: f64,
    ) -> Result<bool> {
        let surprise = || DdpError::invalid(format!("`{}` got a gradient that nothing announced", spec.name));
        let pass = self.pass.as_mut().filter(|pass| pass.awaited[index] > 0).ok_or_else(surprise)?;
        pass.awaited[index] -= 1;
        pass.by_bucket[bucket] -= 1;
        pass.total -= 1;
        if let Some(gradient) = gradient.filter(|_| !self.discards) {
            self.own.used[index] = 1;
            match &mut self.sums[index] {
                Some(sum) => sum.add_scaled(factor, &gradient)?,
                empty => {
                    let sum_type = gradient_type(spec.element_type);
                    let is_wide = gradient.element_type() == sum_type;
                    let sum = empty.insert(if is_wide { gradient } else { converted(comm, &gradient, sum_type)? });
                    if factor != 1.0 {
                        sum.scale(factor)?;
                    }
                }
            }
        }
        Ok(pass.by_bucket[bucket] == 0)
    }

    pub(super) fn end(&mut self) {
        self.pass = None;
    }

    pub(super) fn is_complete(&self, bucket: usize) -> bool {
        self.pass.as_ref().is_none_or(|pass| pass.by_bucket[bucket] == 0)
    }

    pub(super) fn is_final(&self) -> bool {
        self.pass.as_ref().is_some_and(|pass| pass.is_final)
    }

    pub(super) fn has_more_to_compute(&self) -> bool {
        self.pass.as_ref().is_some_and(|pass| pass.total > 0)
    }

    pub(super) fn check_no_pass(&self) -> Result<()> {
        match self.pass {
            Some(_) => {
                Err(DdpError::invalid("an earlier backward pass failed half way, so the gradients are unusable"))
            }
            None => Ok(()),
        }
    }
}
