//! How a model is trained across ranks.

use std::collections::{BTreeSet, HashSet};

use serde::Serialize;

use crate::agree::Settings;
use crate::layout::Layout;
use crate::{DdpError, Result};

/// What each rank keeps of the model. All strategies take the same steps, up to rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub enum Strategy {
    /// Everything: plain DDP.
    #[default]
    NoShard,
    /// All weights, but only its share of the gradients and of the optimizer's state.
    ShardGradOp,
    /// Only its share of the weights too. A unit's weights are gathered while it runs.
    FullShard,
    /// `FullShard` within each group of consecutive ranks, and DDP across the groups.
    HybridShard {
        /// The ranks in a group, typically those of a host. It must divide the world size, except under a
        /// [`Trainer`](crate::Trainer), which takes the next size that does.
        group_size: usize,
    },
}

impl Strategy {
    pub(crate) fn shards_weights(self) -> bool {
        matches!(self, Self::FullShard | Self::HybridShard { .. })
    }

    /// How many of `ranks` ranks share one copy. Hybrid groups that no longer divide the ranks grow until they do,
    /// since smaller ones might not have the memory.
    pub(crate) fn group_size(self, ranks: usize) -> usize {
        match self {
            Self::NoShard => 1,
            Self::ShardGradOp | Self::FullShard => ranks,
            Self::HybridShard { group_size } => (group_size..ranks).find(|&n| ranks.is_multiple_of(n)).unwrap_or(ranks),
        }
    }
}

/// What travels between replicas, for links that are too slow for whole gradients.
///
/// `F16` and `Bf16` also work between the groups of [`Strategy::HybridShard`]; everything else needs
/// [`Strategy::NoShard`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub enum Hook {
    /// The gradients as they are.
    #[default]
    None,
    /// The gradients rounded to `f16`. A bucket that overflows is sent again, whole.
    F16,
    /// The gradients rounded to `bf16`.
    Bf16,
    /// Two thin factors of each `f32` gradient matrix. What they miss is added to the next step's gradient.
    PowerSgd {
        /// The factors' number of columns.
        matrix_rank: usize,
        /// The first steps, which send whole gradients.
        warm_up: u64,
    },
    /// No gradients: ranks train alone, and average their weights every `period` steps.
    LocalSgd {
        /// The steps between two averages.
        period: u64,
    },
    /// As `LocalSgd`, but the mean change of the weights is the gradient of an outer SGD with Nesterov momentum.
    DiLoCo {
        /// The steps between two outer steps.
        period: u64,
        /// The outer learning rate.
        learning_rate: f64,
        /// The outer momentum.
        momentum: f64,
    },
}

impl Hook {
    /// Whether ranks train alone between averages of their weights.
    pub(crate) fn trains_alone(self) -> bool {
        matches!(self, Self::LocalSgd { .. } | Self::DiLoCo { .. })
    }
}

/// The settings of a training run. All ranks must use the same, which is checked.
///
/// ```
/// use dist_ddp::{Options, Strategy};
/// let options = Options::default().strategy(Strategy::FullShard).max_grad_norm(1.0).freeze("embedding.*");
/// ```
#[derive(Clone, Debug, Serialize)]
#[must_use]
pub struct Options {
    pub(crate) strategy: Strategy,
    tensor: usize,
    pipeline: usize,
    pub(crate) hook: Hook,
    pub(crate) max_grad_norm: Option<f64>,
    skip_non_finite: bool,
    pub(crate) allow_unused: bool,
    pub(crate) overlap: bool,
    pub(crate) bucket_bytes: usize,
    pub(crate) fault_tolerant: bool,
    pub(crate) check_gradients: bool,
    recompute: Option<bool>,
    freeze: Patterns,
    train_only: Patterns,
    buffer: Patterns,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            strategy: Strategy::NoShard,
            tensor: 1,
            pipeline: 1,
            hook: Hook::None,
            max_grad_norm: None,
            skip_non_finite: false,
            allow_unused: false,
            overlap: true,
            bucket_bytes: 4 << 20,
            fault_tolerant: false,
            check_gradients: true,
            recompute: None,
            freeze: Patterns::default(),
            train_only: Patterns::default(),
            buffer: Patterns::default(),
        }
    }
}

impl Options {
    /// What each rank keeps of the model. By default, everything.
    pub fn strategy(self, strategy: Strategy) -> Self {
        Self { strategy, ..self }
    }

    /// How many neighbouring ranks share each of the split layers of `dist::parallel`. They get the same examples.
    pub fn tensor(self, ranks: usize) -> Self {
        Self { tensor: ranks, ..self }
    }

    /// Among how many ranks the model's stages are dealt out, for a pipeline of `dist::parallel`.
    ///
    /// One copy of the model then takes `tensor * pipeline` ranks, and the [`strategy`](Self::strategy) works across
    /// the copies.
    pub fn pipeline(self, ranks: usize) -> Self {
        Self { pipeline: ranks, ..self }
    }

    pub(crate) fn layout(&self) -> Layout {
        Layout { tensor: self.tensor, pipeline: self.pipeline }
    }

    /// What travels between replicas. By default, whole gradients.
    pub fn hook(self, hook: Hook) -> Self {
        Self { hook, ..self }
    }

    /// Scales the mean gradient down to this global L2 norm if it is longer. Implies [`Self::skip_non_finite`].
    pub fn max_grad_norm(self, norm: f64) -> Self {
        Self { max_grad_norm: Some(norm), ..self }
    }

    /// Makes all ranks skip a step in which any has an infinite or NaN gradient, up to nine in a row. By default such
    /// a step is an error.
    pub fn skip_non_finite(self, skip_non_finite: bool) -> Self {
        Self { skip_non_finite, ..self }
    }

    /// Lets a trainable parameter have no gradient on any rank, which leaves it as it is. By default that is an error.
    pub fn allow_unused(self, allow_unused: bool) -> Self {
        Self { allow_unused, ..self }
    }

    /// Whether the first steps of a candle model look for layers that cut a gradient in part, and for an optimizer that
    /// changes nothing. Default: on.
    ///
    /// A `detach` on the way from a trained parameter to the loss looks the same, so a model that has one turns it off.
    pub fn check_gradients(self, check_gradients: bool) -> Self {
        Self { check_gradients, ..self }
    }

    /// Whether a model's units drop their activations after the forward pass, and compute them again in the backward pass.
    ///
    /// That takes a third more time. By default they do where weights are sharded. Without it, a sharded unit frees only
    /// the weights that go to the layers of `dist::nn`.
    pub fn recompute(self, recompute: bool) -> Self {
        Self { recompute: Some(recompute), ..self }
    }

    /// Whether a background thread reduces gradients and gathers weights while the model's units compute. Default: on.
    pub fn overlap(self, overlap: bool) -> Self {
        Self { overlap, ..self }
    }

    /// How many bytes of small tensors travel in one call; 4 MiB by default. A larger tensor travels alone.
    pub fn bucket_bytes(self, bucket_bytes: usize) -> Self {
        Self { bucket_bytes, ..self }
    }

    /// Makes the model for a [`Trainer`](crate::Trainer), which alone may then step, save and load it. Default: off.
    ///
    /// A process that has joined a running job makes such a model without communicating. It gets its values in the
    /// trainer's first step.
    pub fn fault_tolerant(self, fault_tolerant: bool) -> Self {
        Self { fault_tolerant, ..self }
    }

    /// Leaves the parameters that match `pattern` untrained. `*` stands for any text. It must match at least one.
    pub fn freeze(mut self, pattern: impl Into<String>) -> Self {
        self.freeze.add(pattern.into());
        self
    }

    /// Freezes all but what matches `pattern`, or that of another such call.
    pub fn train_only(mut self, pattern: impl Into<String>) -> Self {
        self.train_only.add(pattern.into());
        self
    }

    /// Marks what matches `pattern` as buffers, which the model updates itself. After each step, all ranks take those
    /// of the lowest rank that had examples in it.
    ///
    /// Integer tensors, and names that end in `running_mean` or `running_var`, are buffers without this.
    pub fn buffer(mut self, pattern: impl Into<String>) -> Self {
        self.buffer.add(pattern.into());
        self
    }

    /// Whether the tensor of these `names` is. An adapter's scale always is.
    pub(crate) fn is_frozen<'a>(&self, mut names: impl Iterator<Item = &'a str> + Clone) -> bool {
        let is_chosen = self.train_only.is_empty() || names.clone().any(|name| self.train_only.matches(name));
        !is_chosen || names.any(|name| self.freeze.matches(name) || name.ends_with("lora_scale"))
    }

    #[cfg(any(feature = "burn", feature = "candle"))]
    pub(crate) fn recomputes(&self) -> bool {
        self.recompute.unwrap_or(self.strategy.shards_weights())
    }

    pub(crate) fn is_buffer(&self, name: &str) -> bool {
        self.buffer.matches(name) || name.ends_with("running_mean") || name.ends_with("running_var")
    }

    pub(crate) fn skips_non_finite(&self) -> bool {
        self.skip_non_finite || self.max_grad_norm.is_some()
    }

    pub(crate) fn settings(&self) -> Settings {
        let Ok(serde_json::Value::Object(fields)) = serde_json::to_value(self) else { unreachable!("it is a struct") };
        fields.into_iter().map(|(name, value)| (format!("Options::{name}"), value.to_string())).collect()
    }

    /// Refuses what cannot work on `ranks` copies of a model with these parameters.
    pub(crate) fn check(&self, ranks: usize, names: &HashSet<&str>) -> Result<()> {
        let refuse = |reason: String| Err(DdpError::invalid(reason));
        if let Some(pattern) = [&self.freeze, &self.train_only, &self.buffer].iter().find_map(|it| it.unmatched(names))
        {
            return refuse(format!("the pattern `{pattern}` matches no parameter"));
        }
        if let Some(norm) = self.max_grad_norm.filter(|norm| norm.is_nan() || *norm <= 0.0) {
            return refuse(format!("max_grad_norm must be positive, not {norm}"));
        }
        match (self.strategy, self.hook) {
            // A trainer copes with any number of ranks.
            (Strategy::HybridShard { group_size }, _)
                if group_size == 0 || !(self.fault_tolerant || ranks.is_multiple_of(group_size)) =>
            {
                refuse(format!("groups of {group_size} do not divide {ranks} ranks"))
            }
            (
                _,
                Hook::PowerSgd { matrix_rank: 0, .. } | Hook::LocalSgd { period: 0 } | Hook::DiLoCo { period: 0, .. },
            ) => refuse(format!("{:?} needs a matrix rank or period of at least 1", self.hook)),
            (_, Hook::DiLoCo { learning_rate, momentum, .. })
                if !(learning_rate > 0.0 && learning_rate.is_finite() && (0.0..1.0).contains(&momentum)) =>
            {
                refuse(format!("{:?} needs a positive learning rate and a momentum from 0 to below 1", self.hook))
            }
            (_, hook @ (Hook::PowerSgd { .. } | Hook::LocalSgd { .. } | Hook::DiLoCo { .. }))
                if self.layout().is_split() =>
            {
                refuse(format!("the hook {hook:?} does not work with tensor or pipeline parallelism"))
            }
            (Strategy::NoShard, _) | (_, Hook::None) | (Strategy::HybridShard { .. }, Hook::F16 | Hook::Bf16) => Ok(()),
            (strategy, hook) => refuse(format!("the hook {hook:?} does not work with {strategy:?}")),
        }
    }
}

/// Whole names are looked up, since a program may give one for each of thousands of parameters.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Patterns {
    names: BTreeSet<String>,
    wildcards: BTreeSet<String>,
}

impl Patterns {
    pub(crate) fn add(&mut self, pattern: String) {
        if pattern.contains('*') { &mut self.wildcards } else { &mut self.names }.insert(pattern);
    }

    fn is_empty(&self) -> bool {
        self.names.is_empty() && self.wildcards.is_empty()
    }

    pub(crate) fn matches(&self, name: &str) -> bool {
        self.names.contains(name) || self.wildcards.iter().any(|pattern| matches(pattern, name))
    }

    fn unmatched(&self, names: &HashSet<&str>) -> Option<&String> {
        let wildcard = || self.wildcards.iter().find(|pattern| !names.iter().any(|name| matches(pattern, name)));
        self.names.iter().find(|name| !names.contains(name.as_str())).or_else(wildcard)
    }
}

/// Whether `name` is `pattern` with some text in the place of each `*`.
fn matches(pattern: &str, name: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(head).and_then(|name| name.strip_suffix(tail));
    between.and_then(|text| middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1))).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns() {
        for (pattern, name) in [("a.b", "a.b"), ("*", ""), ("h.*", "h.0.w"), ("*.w", "h.w"), ("h*0*1*w", "h.0.1.w")] {
            assert!(matches(pattern, name), "{pattern} {name}");
        }
        for (pattern, name) in [("a", "a.b"), ("h.1.*", "h.10.w"), ("ab*ba", "aba"), ("h*1*0*w", "h.0.1.w")] {
            assert!(!matches(pattern, name), "{pattern} {name}");
        }
    }

    #[test]
    fn what_cannot_work_is_refused_by_name() {
        let new = Options::default;
        let cases = [
            (new().freeze("typo*"), "`typo*` matches no parameter"),
            (new().max_grad_norm(f64::NAN), "must be positive"),
            (new().strategy(Strategy::HybridShard { group_size: 0 }), "groups of 0"),
            (new().strategy(Strategy::HybridShard { group_size: 3 }), "groups of 3 do not divide 4 ranks"),
            (new().hook(Hook::LocalSgd { period: 0 }), "at least 1"),
            (new().hook(Hook::DiLoCo { period: 1, learning_rate: 0.7, momentum: 1.0 }), "momentum"),
            (new().hook(Hook::F16).strategy(Strategy::FullShard), "F16 does not work with FullShard"),
        ];
        for (options, expected) in cases {
            let error = options.check(4, &["w"].into()).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
