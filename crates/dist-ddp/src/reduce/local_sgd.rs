//! Local SGD and DiLoCo (Douillard and others, 2023): ranks train alone, and average their weights every few steps.

use dist_collectives::{Collectives, ReduceOp};

use crate::buffer::{allreduce, converted, gradient_type};
use crate::{Buffer, Hook, Result};

/// Half-precision weights as the last average left them, before rounding.
const OUTER_WEIGHTS: &str = "outer_weights";

/// The weights of the last average, and what has happened since.
pub(crate) struct LocalSgd<B> {
    period: u64,
    learning_rate: f64,
    momentum: f64,
    parameters: Vec<Outer<B>>,
    /// Since the last average.
    pub(crate) steps: u64,
    own_weight: u64,
}

/// What the ranks have learnt since their last average.
pub(crate) struct Average<B> {
    /// The mean change of each parameter, or nothing if no rank has had examples.
    changes: Vec<B>,
    pub(crate) first_with_data: Option<usize>,
}

struct Outer<B> {
    index: usize,
    weights: B,
    at_last_average: B,
    velocity: Option<B>,
}

impl<B: Buffer> LocalSgd<B> {
    /// `None` for the hooks under which gradients travel. `trained` has each trained parameter's index and weights.
    pub(crate) fn new(comm: &B::Comm, hook: Hook, trained: impl Iterator<Item = (usize, B)>) -> Result<Option<Self>> {
        let (period, learning_rate, momentum) = match hook {
            Hook::LocalSgd { period } => (period, 1.0, 0.0),
            Hook::DiLoCo { period, learning_rate, momentum } => (period, learning_rate, momentum),
            _ => return Ok(None),
        };
        let outer = |(index, weights): (usize, B)| {
            let wide = gradient_type(weights.element_type());
            let velocity = (momentum > 0.0).then(|| B::zeros(comm, wide, &[weights.len()])).transpose()?;
            Ok(Outer { index, at_last_average: converted(comm, &weights, wide)?, weights, velocity })
        };
        let parameters = trained.map(outer).collect::<Result<_>>()?;
        Ok(Some(Self { period, learning_rate, momentum, parameters, steps: 0, own_weight: 0 }))
    }

    /// Counts a step in which this rank trained on `weight` examples, which is 0 if it skipped the step.
    pub(crate) fn count(&mut self, weight: u64) {
        self.steps += 1;
        self.own_weight += weight;
    }

    pub(crate) fn is_due(&self) -> bool {
        self.steps >= self.period
    }

    /// Averages the ranks' changes, each by the examples that it has seen. Nothing changes yet. Collective.
    pub(crate) fn average(&self, comm: &B::Comm) -> Result<Average<B>> {
        let mut weights = vec![0; comm.host().world_size()];
        comm.host().all_gather(&[self.own_weight], &mut weights)?;
        let total: u64 = weights.iter().sum();
        let mean_change = |outer: &Outer<B>| {
            let change = converted(comm, &outer.weights, outer.at_last_average.element_type())?;
            change.add_scaled(-1.0, &outer.at_last_average)?;
            change.scale(self.own_weight as f64 / total as f64)?;
            allreduce(comm, std::slice::from_ref(&change), ReduceOp::Sum)?;
            Ok(change)
        };
        let changes = self.parameters.iter().filter(|_| total > 0).map(mean_change).collect::<Result<_>>()?;
        Ok(Average { changes, first_with_data: weights.iter().position(|weight| *weight > 0) })
    }

    pub(crate) fn take_outer_step(&mut self, average: Average<B>) -> Result<()> {
        for (outer, change) in self.parameters.iter().zip(average.changes) {
            if let Some(velocity) = &outer.velocity {
                velocity.scale(self.momentum)?;
                velocity.add_scaled(1.0, &change)?;
                change.add_scaled(self.momentum, velocity)?;
            }
            outer.at_last_average.add_scaled(self.learning_rate, &change)?;
            outer.weights.copy_from(&outer.at_last_average)?;
        }
        (self.steps, self.own_weight) = (0, 0);
        Ok(())
    }

    /// Carries on from another rank's weights, `steps` after the last average.
    pub(crate) fn take_over(&mut self, steps: u64) {
        // Those weights count for something, even if every rank that knows for how much is lost.
        (self.steps, self.own_weight) = (steps, steps.min(1));
    }

    /// All that is the same on every rank.
    pub(crate) fn outer_state(&self) -> impl Iterator<Item = &B> {
        self.parameters.iter().flat_map(|outer| outer.velocity.iter().chain([&outer.at_last_average]))
    }

    /// Starts again from a checkpoint, which `has` some kinds of [`state`](Self::state) for some parameters.
    pub(crate) fn restart(&mut self, has: impl Fn(&str, usize) -> bool) -> Result<()> {
        (self.steps, self.own_weight) = (0, 0);
        let mut lacking = self.parameters.iter().filter(|outer| !has(OUTER_WEIGHTS, outer.index));
        lacking.try_for_each(|outer| outer.at_last_average.copy_from(&outer.weights))
    }

    /// What a checkpoint needs, right after an average: each tensor's kind, its parameter's index and its values.
    pub(crate) fn state(&self) -> impl Iterator<Item = (&'static str, usize, B)> {
        self.parameters.iter().flat_map(|Outer { index, weights, at_last_average, velocity }| {
            let exact = Some(at_last_average).filter(|exact| exact.element_type() != weights.element_type());
            let all = [("outer_momentum", velocity.as_ref()), (OUTER_WEIGHTS, exact)];
            all.into_iter().filter_map(|(kind, values)| Some((kind, *index, values?.clone())))
        })
    }
}
