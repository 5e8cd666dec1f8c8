//! Each change of the model as a transaction.
//!
//! A rank first *prepares* a change, until it could apply it with no help from any other. Then it votes, in one small
//! allreduce, and applies the change if that call returns. So once any rank has applied a change, all have prepared it.
//! After a failure the survivors compare how many changes they have applied: if one is ahead, the others apply what
//! they have prepared, and otherwise all drop it.

use std::time::Duration;

use dist_collectives::{Communicator, ReduceOp};
use dist_transport::TransportError;
use dist_transport::engine::warn;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::recovery::{Handover, Record};
use super::{Ending, Next, is_joiner};
use crate::agree::{check_equal, if_all_succeed};
use crate::error::BoxedError;
use crate::hooks::Meeting;
use crate::replica::Prepared;
use crate::{Buffer, Checkpoints, DdpError, OptimizerState, Replica, Result, Step, Update};

/// How long a rank whose very last call has failed waits to hear that another has passed it.
const GOODBYE_WAIT: Duration = Duration::from_millis(200);

/// What a trainer needs of an optimizer.
pub(crate) trait Optimize<B: Buffer> {
    fn learning_rate(&self) -> f64;
    fn set_learning_rate(&mut self, learning_rate: f64);
    fn apply(&mut self, updates: Vec<Update<B>>) -> Result<()>;
    /// Handles on its own buffers.
    fn states(&self) -> Result<Vec<OptimizerState<B>>>;
    fn set_steps(&mut self, index: usize, steps: u64);
    /// Turns to the replica's new shares, with new buffers of their length.
    fn follow(&mut self, replica: &Replica<B>) -> Result<()>;
}

/// What is trained.
pub(crate) struct Model<'a, B: Buffer> {
    pub(crate) replica: &'a mut Replica<B>,
    pub(crate) optimizer: &'a mut dyn Optimize<B>,
}

/// What the trainer does next.
pub(crate) enum Turn<S> {
    /// Runs the user's work on this copy of the state, and gives the outcome to [`Driver::end`].
    Work(S),
    /// Returns this to the user.
    Report(Option<Step>),
}

/// A prepared change.
pub(super) enum Change<B, S> {
    /// With the state after it.
    Step(Prepared<B>, S),
    Meeting(Meeting<B>),
    Handover(Handover<B, S>),
    /// A checkpoint with this state has been read into the model.
    Loaded(S),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    /// A regroup has admitted this rank, and the others wait for it.
    Admitted,
    /// The ranks have made the model together, and not yet compared their states.
    New,
    Training,
    MustRegroup,
    /// So many ranks leave that all end the training.
    Closing,
    Ended(Ending),
    Failed,
}

pub(crate) struct Driver<B, S> {
    /// The communicator that the model was made from.
    pub(crate) first: Communicator,
    /// The whole job's current generation.
    pub(super) job: Communicator,
    /// Every group in which another rank may be waiting for this one.
    pub(super) groups: Vec<Communicator>,
    pub(super) phase: Phase,
    pub(crate) leaving: bool,
    pub(crate) state: S,
    pub(crate) record: Record,
    /// How many changes the job has applied, as far as this rank knows.
    pub(super) version: u64,
    /// Whether this rank's part of the model is that of `version`.
    pub(super) has_state: bool,
    pub(super) prepared: Option<Change<B, S>>,
    /// What preparing a change alters: the model's buffers, and the learning rate, which is `None` between changes.
    undo: (Vec<B>, Option<f64>),
    /// A step that the user has not been told of, and the count of steps that it made.
    pub(super) unreported: Option<(Step, u64)>,
    pub(super) checkpoints: Option<Checkpoints>,
    pub(super) save_every: u64,
    /// The step of the last save, unless that may have failed.
    pub(super) saved: Option<u64>,
    /// What this rank is recovering from, and how often since the last step that has cost no rank.
    pub(super) failure: Option<TransportError>,
    pub(super) fruitless_regroups: u32,
}

impl<B: Buffer, S: Clone + PartialEq + Serialize + DeserializeOwned> Driver<B, S> {
    pub(crate) fn new(replica: &Replica<B>, optimizer: &dyn Optimize<B>, state: S) -> Result<Self> {
        if !replica.options().fault_tolerant {
            return Err(DdpError::invalid("a Trainer needs a model that was made with Options::fault_tolerant"));
        }
        if !replica.comm().backend().group().is_whole_job() {
            return Err(DdpError::invalid(
                "a Trainer needs a model that was made on the whole job, not on a sub-group",
            ));
        }
        replica.check_between_steps()?;
        replica.check_fits(&optimizer.states()?)?;
        let (job, joins) = (replica.comm().clone(), is_joiner(replica.comm()));
        let spare = |buffer: &B| replica.zeros(buffer.element_type(), buffer.len());
        Ok(Self {
            groups: replica.groups().to_vec(),
            phase: if joins { Phase::Admitted } else { Phase::New },
            leaving: false,
            state,
            record: if joins { Record::default() } else { Record::first(job.membership()) },
            version: 0,
            has_state: !joins,
            prepared: None,
            undo: (replica.buffers().map(spare).collect::<Result<_>>()?, None),
            unreported: None,
            checkpoints: None,
            save_every: 0,
            saved: None,
            failure: None,
            fruitless_regroups: 0,
            first: job.clone(),
            job,
        })
    }

    pub(crate) fn resume(&mut self, model: &mut Model<B>, checkpoints: Checkpoints, every: u64) -> Result<()> {
        if self.version > 0 || self.checkpoints.is_some() {
            return Err(DdpError::invalid("a Trainer takes its checkpoints once, before its first step"));
        }
        checkpoints.check_can_save()?;
        (self.checkpoints, self.save_every) = (Some(checkpoints), every);
        if self.has_state {
            let all = model.replica.host().all_gather_values(&every)?;
            check_equal("the steps between saves", all.into_iter().enumerate())?;
            self.load(model)?.into_iter().for_each(|state| self.state = state);
        }
        Ok(())
    }

    /// Does all that is due between two runs of the user's work.
    pub(crate) fn begin(&mut self, model: &mut Model<B>) -> Result<Turn<S>> {
        loop {
            match self.try_to_begin(model) {
                Ok(turn) => return Ok(turn),
                Err(error) => self.survive(model, error)?,
            }
        }
    }

    /// Acts on what the user's work has given, and made of the state.
    pub(crate) fn end(&mut self, model: &mut Model<B>, next: Result<Next, BoxedError>, state: S) -> Result<()> {
        let outcome = next.map_err(DdpError::unboxed).and_then(|next| match next {
            Next::Step => self.step(model, state),
            Next::Stop => self.stop(model),
        });
        outcome.or_else(|error| self.survive(model, error))
    }

    fn try_to_begin(&mut self, model: &mut Model<B>) -> Result<Turn<S>> {
        match self.phase {
            Phase::Failed => return Err(DdpError::invalid("this rank has left the job after an error")),
            Phase::Admitted | Phase::MustRegroup => self.recover(model)?,
            Phase::New => self.compare_states(model)?,
            Phase::Training | Phase::Closing | Phase::Ended(_) => {}
        }
        if self.phase == Phase::Closing {
            self.finish(model, Ending::TooFewRanks)?;
        }
        // Going back to a checkpoint may have undone it.
        self.unreported.take_if(|(_, steps)| *steps != model.replica.steps());
        if self.ending().is_some() {
            return Ok(Turn::Report(self.unreported.take().map(|(step, _)| step)));
        }
        if model.replica.is_time_to_meet() {
            self.meet(model)?;
        }
        let period = |steps: u64| steps.checked_div(self.save_every);
        if self.saved.is_none_or(|saved| period(saved) != period(model.replica.steps())) {
            self.save(model)?;
        }
        if let Some((step, _)) = self.unreported.take() {
            return Ok(Turn::Report(Some(step)));
        }
        self.remember(model)?;
        Ok(Turn::Work(self.state.clone()))
    }

    pub(crate) fn ending(&self) -> Option<Ending> {
        if let Phase::Ended(ending) = self.phase { Some(ending) } else { None }
    }

    /// Samplers with different seeds, say, would repeat and skip examples in silence.
    fn compare_states(&mut self, model: &mut Model<B>) -> Result<()> {
        let (comm, mut of_rank_zero) = (model.replica.host(), self.state.clone());
        comm.broadcast_value(&mut of_rank_zero, 0)?;
        // A state with a NaN equals nothing, not even its clone.
        let differs = of_rank_zero != self.state && self.state.clone() == self.state;
        let reason = "a Trainer's state must be the same on all ranks, and come back the same through serde";
        if_all_succeed(comm, if differs { Err(DdpError::invalid(reason)) } else { Ok(()) })?;
        self.phase = Phase::Training;
        Ok(())
    }

    fn step(&mut self, model: &mut Model<B>, state: S) -> Result<()> {
        let prepared = model.replica.prepare(Some(model.optimizer.learning_rate()))?;
        let change = Change::Step(prepared.expect("this rank is still training"), state);
        let must_regroup = self.commit(model, change)?;
        model.replica.refresh_wholes()?;
        if must_regroup {
            // A rank that leaves must not take along what it has learnt alone.
            self.meet(model)?;
            self.phase = Phase::MustRegroup;
        }
        Ok(())
    }

    fn stop(&mut self, model: &mut Model<B>) -> Result<()> {
        // It takes part in a step, so that ranks which did not stop get an error in place of a wait.
        model.replica.check_between_steps()?;
        model.replica.prepare(None)?;
        self.undo(model)?;
        // The work must see the weights that the training ends with, so after an average it runs once more.
        if self.meet(model)? { Ok(()) } else { self.finish(model, Ending::Stopped) }
    }

    /// Every protocol has a last call, which some ranks may pass while others fail. So those that pass it say goodbye:
    /// that tells the others that all have got this far, and spares a regroup the wait for them.
    fn finish(&mut self, model: &mut Model<B>, ending: Ending) -> Result<()> {
        self.meet(model)?;
        if self.saved != Some(model.replica.steps()) {
            self.save(model)?;
        }
        self.wait_for_save()?;
        model.replica.host().barrier().or_else(|error| self.goodbye_within(GOODBYE_WAIT).map(drop).ok_or(error))?;
        self.depart(Phase::Ended(ending));
        Ok(())
    }

    pub(super) fn depart(&mut self, phase: Phase) {
        self.job.leave();
        self.phase = phase;
    }

    /// Tells whether ranks had trained alone since they last met.
    fn meet(&mut self, model: &mut Model<B>) -> Result<bool> {
        self.remember(model)?;
        match model.replica.prepare_meeting()? {
            Some(meeting) => self.commit(model, Change::Meeting(meeting)).map(|_| true),
            None => {
                self.undo.1 = None;
                Ok(false)
            }
        }
    }

    /// Votes for a change among the ranks that train.
    pub(super) fn commit(&mut self, model: &mut Model<B>, change: Change<B, S>) -> Result<bool> {
        model.replica.synchronize()?;
        let comm = model.replica.host().clone();
        self.commit_among(&comm, model, change)
    }

    /// Votes for a change, applies it, and tells whether any rank sees a reason to regroup.
    pub(super) fn commit_among(
        &mut self,
        comm: &Communicator,
        model: &mut Model<B>,
        change: Change<B, S>,
    ) -> Result<bool> {
        self.prepared = Some(change);
        let mut must_regroup = [u8::from(self.leaving || self.job.regroup_due(Duration::ZERO))];
        comm.allreduce(&mut must_regroup, ReduceOp::Max)?;
        self.apply(model)?;
        Ok(must_regroup != [0])
    }

    /// Applies the prepared change, without communicating.
    pub(super) fn apply(&mut self, model: &mut Model<B>) -> Result<()> {
        let Some(change) = self.prepared.take() else { return Ok(()) };
        // If this fails half way, what is left must not be given to others.
        let had_state = std::mem::replace(&mut self.has_state, false);
        (self.version, self.undo.1) = (self.version + 1, None);
        self.has_state = match change {
            Change::Step(prepared, state) => {
                let step = model.replica.apply(prepared, |_, updates| model.optimizer.apply(updates))?;
                self.unreported = Some((step, model.replica.steps()));
                (self.state, self.fruitless_regroups) = (state, 0);
                true
            }
            Change::Meeting(meeting) => model.replica.apply_meeting(meeting).map(|()| true)?,
            Change::Handover(handover) => handover.apply(model, &mut self.state, &mut self.record, had_state)?,
            Change::Loaded(state) => {
                self.record.count_lost_steps(model.replica.steps());
                self.state = state;
                true
            }
        };
        Ok(())
    }

    fn remember(&mut self, model: &Model<B>) -> Result<()> {
        self.undo.0.iter().zip(model.replica.buffers()).try_for_each(|(spare, buffer)| spare.copy_from(buffer))?;
        self.undo.1 = Some(model.optimizer.learning_rate());
        Ok(())
    }

    /// Drops the change in progress, if there is one.
    pub(super) fn undo(&mut self, model: &mut Model<B>) -> Result<()> {
        self.prepared = None;
        let Some(learning_rate) = self.undo.1.take() else { return Ok(()) };
        model.optimizer.set_learning_rate(learning_rate);
        self.undo.0.iter().zip(model.replica.buffers()).try_for_each(|(spare, buffer)| buffer.copy_from(spare))
    }

    fn save(&mut self, model: &mut Model<B>) -> Result<()> {
        if self.checkpoints.is_some() {
            self.meet(model)?;
        }
        if let Some(checkpoints) = &mut self.checkpoints {
            self.saved = None;
            model.replica.write(
                checkpoints,
                &model.optimizer.states()?,
                Some(model.optimizer.learning_rate()),
                &self.state,
            )?;
            self.saved = Some(model.replica.steps());
        }
        Ok(())
    }

    pub(super) fn wait_for_save(&mut self) -> Result<()> {
        self.checkpoints.as_mut().map_or(Ok(()), Checkpoints::wait).inspect_err(|_| self.saved = None)
    }

    /// Reads the newest checkpoint into the model, if there is one, and gives its state.
    pub(super) fn load(&mut self, model: &mut Model<B>) -> Result<Option<S>> {
        let Some(checkpoints) = &mut self.checkpoints else { return Ok(None) };
        let mut states = model.optimizer.states()?;
        let (state, learning_rate) = model.replica.read(checkpoints, &mut states)?.unzip();
        learning_rate.flatten().into_iter().for_each(|rate| model.optimizer.set_learning_rate(rate));
        states.iter().for_each(|loaded| model.optimizer.set_steps(loaded.index, loaded.steps));
        self.saved = state.as_ref().map(|_| model.replica.steps());
        Ok(state)
    }
}

impl<B, S> Drop for Driver<B, S> {
    fn drop(&mut self) {
        if self.version > 0 && !matches!(self.phase, Phase::Ended(_) | Phase::Failed) && !std::thread::panicking() {
            let rank = self.job.job_rank();
            warn(&format!(
                "rank {rank} has dropped its Trainer before Next::Stop, and leaves the job without a last save"
            ));
            self.job.leave();
        }
    }
}
