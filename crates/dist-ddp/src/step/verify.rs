//! Checking that the optimizer has trained the model: a framework's holds whatever variables it was given.

use dist_collectives::{Collectives, ElementType, share};
use dist_core::log::warn;

use super::tally::Checks;
use crate::agree::all_succeed;
use crate::buffer::{checksum, is_finite, widened};
use crate::model::{Groups, Model, Role, Spec};
use crate::optim::Update;
use crate::{Buffer, DdpError, Result};

/// After this many steps that were too small to tell anything, it stops looking.
const MOST_TRIES: u32 = 100;

#[derive(Default)]
pub(crate) struct Verifier {
    /// The steps in which it will still look for the optimizer's effect.
    tries: u32,
    /// Whether having none is an error.
    must_change: bool,
    /// Of the step that the ranks have yet to check.
    pending: Option<(Checks, Result<Effect>)>,
}

/// Whether the optimizer has changed a parameter on this rank, and one that it has not, though any optimizer would have.
type Effect = (bool, Option<usize>);

impl Verifier {
    /// Has the first step make sure that the optimizer holds the model's variables.
    #[cfg_attr(not(feature = "candle"), expect(dead_code, reason = "only candle's optimizers hold variables"))]
    pub(crate) fn distrust_optimizer(&mut self, must_change: bool) {
        (self.tries, self.must_change) = (MOST_TRIES, must_change);
    }

    pub(crate) fn wishes<B: Buffer>(&self, model: &Model<B>) -> Checks {
        Checks { success: model.trains_f16(), effect: self.tries > 0 }
    }

    /// Runs the optimizer. If the ranks are to check it, its error waits for [`finish`](Self::finish).
    pub(crate) fn run<B: Buffer>(
        &mut self,
        checks: Checks,
        learning_rate: f64,
        updates: Vec<Update<B>>,
        optimize: impl FnOnce(Vec<Update<B>>) -> Result<()>,
    ) -> Result<()> {
        if !checks.success {
            return optimize(updates);
        }
        let watched = if checks.effect { updates.clone() } else { Vec::new() };
        let checksums = || watched.iter().map(|update| checksum(&update.values)).collect::<Result<Vec<_>>>();
        let run = || {
            let before = checksums()?;
            optimize(updates)?;
            let after = checksums()?;
            let unchanged =
                watched.iter().zip(before.iter().zip(&after)).filter(|(_, (before, after))| before == after);
            let mut due =
                unchanged.map(|(it, _)| Ok::<_, DdpError>(would_change(it, learning_rate)?.then_some(it.index)));
            Ok((after != before, due.find_map(Result::transpose).transpose()?))
        };
        // A trainer takes a framework's error for the echo of a lost rank, which this is not.
        let outcome = run().map_err(|error| match error {
            DdpError::Framework(error) => DdpError::invalid(format!("the optimizer failed: {error}")),
            other => other,
        });
        self.pending = Some((checks, outcome));
        Ok(())
    }

    /// What this rank alone knows, where the others cannot be asked.
    pub(crate) fn finish_alone(&mut self) -> Result<()> {
        self.pending.take().map_or(Ok(()), |(_, outcome)| outcome.map(drop))
    }

    /// Fails on every rank if the optimizer has on any, has done nothing, or has written infinite weights. Collective.
    pub(crate) fn finish<B: Buffer>(
        &mut self,
        model: &Model<B>,
        groups: &Groups<B::Comm>,
        is_alone: bool,
    ) -> Result<()> {
        let Some((checks, outcome)) = self.pending.take() else { return Ok(()) };
        let effects =
            all_succeed(groups.host(), outcome.and_then(|it| check_finite(model, groups, is_alone).map(|()| it)))?;
        if !checks.effect {
            return Ok(());
        }
        let idle = effects.iter().find_map(|(_, due)| model.specs.get((*due)?));
        if effects.iter().any(|(has_changed, _)| *has_changed) {
            self.tries = 0;
            // One process would leave it untrained too, and a program may mean that.
            if let Some(Spec { name, .. }) = idle.filter(|_| groups.host().rank() == 0) {
                warn(&format!(
                    "the optimizer has not changed `{name}`, which has a gradient: give it that, or freeze it"
                ));
            }
            // Optimizers with different settings show here. Where the model is sharded, the wholes are not up to date.
            let is_compared = !is_alone && groups.shards.is_none();
            return if is_compared { model.check_replicas(groups, |spec| spec.role == Role::Trained) } else { Ok(()) };
        }
        self.tries = self.tries.saturating_sub(1);
        match idle.filter(|_| self.must_change) {
            Some(spec) => Err(DdpError::invalid(format!(
                "the optimizer has changed neither `{}` nor any other parameter: make it from Ddp::parameters. If it \
                 skips steps on purpose, set Options::check_gradients(false)",
                spec.name
            ))),
            None => Ok(()),
        }
    }
}

/// Whether some weight is so small beside its step that rounding could not hide a hundredth of SGD's or Adam's.
fn would_change<B: Buffer>(update: &Update<B>, learning_rate: f64) -> Result<bool> {
    let (precision, smallest) = match update.values.element_type() {
        ElementType::F16 => (1e-3, 1e-4),
        ElementType::BF16 => (1e-2, 1e-30),
        _ => (1e-7, 1e-30),
    };
    let is_due = |(weight, gradient): (f64, f64)| {
        0.01 * learning_rate.abs() * gradient.abs().min(1.0) > f64::max(precision * weight.abs(), smallest)
    };
    Ok(widened(&update.values)?.into_iter().zip(widened(&update.gradient)?).any(is_due))
}

/// Only `f16` is so narrow that a sane update can overflow it.
fn check_finite<B: Buffer>(model: &Model<B>, groups: &Groups<B::Comm>, is_alone: bool) -> Result<()> {
    let holders = groups.replicas.host();
    let (rank, ranks) = if is_alone { (0, 1) } else { (holders.rank(), holders.world_size()) };
    let narrow = model.all_trained().filter(|(_, values)| values.element_type() == ElementType::F16);
    let (indices, parts): (Vec<_>, Vec<_>) =
        narrow.map(|(i, all)| (i, all.slice(share(all.len(), rank, ranks)))).unzip();
    if B::total_of_squares(&parts)?.is_finite() {
        return Ok(());
    }
    let at = parts.iter().position(|part| !is_finite(part).unwrap_or(false)).unwrap_or(0);
    Err(DdpError::invalid(format!(
        "the optimizer has made the f16 weights of `{}` infinite or NaN: use our AdamW or Sgd, which compute in f32, \
         or lower the learning rate",
        model.specs[indices[at]].name
    )))
}
