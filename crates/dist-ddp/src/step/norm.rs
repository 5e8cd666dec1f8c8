//! The norm of the whole gradient, and what follows from it: clipping, and whether the step may be taken.

use dist_collectives::{Collectives, ElementType, ReduceOp, f16, share};
use dist_core::log::warn;

use crate::agree::lowest;
use crate::buffer::{converted, is_finite};
use crate::model::{Groups, Model};
use crate::optim::Update;
use crate::{Buffer, DdpError, Options, Result};

/// The step with this many gradients in a row that are not finite is an error, whatever the options.
const MOST_IN_A_ROW: u32 = 10;

pub(crate) struct Norm {
    pub(crate) value: f64,
    /// What to multiply the gradients by.
    pub(crate) factor: f64,
    /// The first parameter whose gradient its own type cannot hold.
    pub(crate) non_finite: Option<usize>,
}

impl Norm {
    /// That of `scale` times the gradients. Each rank reads a part, so that all decide on the same number. Collective.
    ///
    /// Where ranks train alone, each has its own.
    pub(crate) fn new<B: Buffer>(
        model: &Model<B>,
        groups: &Groups<B::Comm>,
        options: &Options,
        updates: &[Update<B>],
        scale: f64,
    ) -> Result<Self> {
        let (is_alone, holders) = (options.hook.trains_alone(), groups.replicas.host());
        let (rank, ranks) = if is_alone { (0, 1) } else { (holders.rank(), holders.world_size()) };
        let owned = updates.iter().map(|it| it.gradient.slice(model.owned(it.index)));
        let parts: Vec<_> = owned.map(|owned| owned.slice(share(owned.len(), rank, ranks))).collect();
        let squares = B::total_of_squares(&parts)?;
        let squares = if is_alone { squares } else { groups.host().allreduce_scalar(squares, ReduceOp::Sum)? };
        let value = scale * squares.sqrt();
        let clip =
            options.max_grad_norm.filter(|_| value.is_finite()).map_or(1.0, |max| (max / (value + 1e-6)).min(1.0));
        let factor = scale * clip;

        // An optimizer gets each gradient in its parameter's type, in which it must be finite too.
        if value.is_finite() && (value * clip <= f16::MAX.to_f64() || !model.trains_f16()) {
            return Ok(Self { value, factor, non_finite: None });
        }
        let is_held = |update: &Update<B>, part: &B| match update.values.element_type() {
            ElementType::F16 => {
                let scaled = converted(&groups.world, part, part.element_type())?;
                scaled.scale(factor)?;
                is_finite(&converted(&groups.world, &scaled, ElementType::F16)?)
            }
            _ => is_finite(part),
        };
        let mut culprits = updates
            .iter()
            .zip(&parts)
            .map(|(update, part)| Ok::<_, DdpError>((!is_held(update, part)?).then_some(update.index)));
        let own = culprits.find_map(Result::transpose).transpose()?;
        Ok(Self { value, factor, non_finite: if is_alone { own } else { lowest(groups.host(), own)? } })
    }
}

/// The steps in a row whose gradient was not finite.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Skips(u32);

impl Skips {
    /// Counts a step. Fails on every rank if it is `non_finite` and may not be skipped. Collective.
    ///
    /// A rank that has had no examples passes `None` for `norm`.
    pub(crate) fn after<B: Buffer>(
        self,
        model: &Model<B>,
        groups: &Groups<B::Comm>,
        options: &Options,
        norm: Option<&Norm>,
        is_excused: bool,
    ) -> Result<Self> {
        let culprit = norm.and_then(|norm| norm.non_finite);
        let count = if culprit.is_some() { self.0 + 1 } else { norm.map_or(self.0, |_| 0) };
        let may_skip = options.skips_non_finite() || is_excused;
        let fatal = culprit.filter(|_| !may_skip || count >= MOST_IN_A_ROW);
        let is_alone = options.hook.trains_alone();
        let name = |index: usize| model.specs.get(index).map_or_else(String::new, |spec| spec.name.clone());
        if let Some(index) = if is_alone { lowest(groups.host(), fatal)? } else { fatal } {
            return Err(DdpError::NonFiniteGradient {
                parameter: name(index),
                steps: if may_skip { MOST_IN_A_ROW } else { 1 },
            });
        }
        if let Some(index) = culprit.filter(|_| count == 1 && (is_alone || groups.host().rank() == 0)) {
            warn(&format!("skipping a step in which the gradient of `{}` is infinite or NaN", name(index)));
        }
        Ok(Self(count))
    }
}
