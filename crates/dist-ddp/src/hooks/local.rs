//! Local SGD and DiLoCo (Douillard and others, 2023): ranks train alone, and meet every few steps.

use dist_collectives::{Collectives, ReduceOp};

use crate::buffer::{allreduce, converted};
use crate::replica::gradient_type;
use crate::{Buffer, Hook, Result};

/// The weights of the last meeting, and what has happened since.
pub(crate) struct LocalSteps<B> {
    period: u64,
    learning_rate: f64,
    momentum: f64,
    parameters: Vec<Outer<B>>,
    /// Since the last meeting.
    pub(crate) steps: u64,
    own_weight: u64,
}

/// What the ranks have learnt since they last met.
pub(crate) struct Meeting<B> {
    /// The mean change of each parameter, or nothing if no rank has had examples.
    changes: Vec<B>,
    pub(crate) first_with_data: Option<usize>,
}

struct Outer<B> {
    index: usize,
    weights: B,
    at_last_meeting: B,
    velocity: Option<B>,
}

impl<B: Buffer> LocalSteps<B> {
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
            Ok(Outer { index, at_last_meeting: converted(comm, &weights, wide)?, weights, velocity })
        };
        let parameters = trained.map(outer).collect::<Result<_>>()?;
        Ok(Some(Self { period, learning_rate, momentum, parameters, steps: 0, own_weight: 0 }))
    }

    /// Counts a step in which this rank trained on `weight` examples.
    pub(crate) fn count(&mut self, weight: u64) {
        self.steps += 1;
        self.own_weight += weight;
    }

    pub(crate) fn is_time_to_meet(&self) -> bool {
        self.steps >= self.period
    }

    /// Averages the ranks' changes, each by the examples that it has seen. Nothing changes yet. Collective.
    pub(crate) fn meet(&self, comm: &B::Comm) -> Result<Meeting<B>> {
        let mut weights = vec![0; comm.host().world_size()];
        comm.host().all_gather(&[self.own_weight], &mut weights)?;
        let total: u64 = weights.iter().sum();
        let mean_change = |outer: &Outer<B>| {
            let change = converted(comm, &outer.weights, outer.at_last_meeting.element_type())?;
            change.add_scaled(-1.0, &outer.at_last_meeting)?;
            change.scale(self.own_weight as f64 / total as f64)?;
            allreduce(comm, std::slice::from_ref(&change), ReduceOp::Sum)?;
            Ok(change)
        };
        let changes = self.parameters.iter().filter(|_| total > 0).map(mean_change).collect::<Result<_>>()?;
        Ok(Meeting { changes, first_with_data: weights.iter().position(|weight| *weight > 0) })
    }

    pub(crate) fn take_outer_step(&mut self, meeting: Meeting<B>) -> Result<()> {
        for (outer, change) in self.parameters.iter().zip(meeting.changes) {
            if let Some(velocity) = &outer.velocity {
                velocity.scale(self.momentum)?;
                velocity.add_scaled(1.0, &change)?;
                change.add_scaled(self.momentum, velocity)?;
            }
            outer.at_last_meeting.add_scaled(self.learning_rate, &change)?;
            outer.weights.copy_from(&outer.at_last_meeting)?;
        }
        (self.steps, self.own_weight) = (0, 0);
        Ok(())
    }

    /// Carries on from another rank's weights, `steps` after the last meeting.
    pub(crate) fn take_over(&mut self, steps: u64) {
        // Those weights count for something, even if every rank that knows for how much is lost.
        (self.steps, self.own_weight) = (steps, steps.min(1));
    }

    /// All that is the same on every rank.
    pub(crate) fn outer_state(&self) -> impl Iterator<Item = &B> {
        self.parameters.iter().flat_map(|outer| outer.velocity.iter().chain([&outer.at_last_meeting]))
    }

    /// Starts again from weights that are equal on all ranks.
    pub(crate) fn restart(&mut self) -> Result<()> {
        (self.steps, self.own_weight) = (0, 0);
        self.parameters.iter().try_for_each(|outer| outer.at_last_meeting.copy_from(&outer.weights))
    }

    /// The outer momentum, by parameter index.
    pub(crate) fn velocities(&self) -> impl Iterator<Item = (usize, &B)> {
        self.parameters.iter().filter_map(|outer| Some((outer.index, outer.velocity.as_ref()?)))
    }
}
