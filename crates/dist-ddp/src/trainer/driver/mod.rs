//! Each change of the model as a transaction.
//!
//! A rank first *prepares* a change, until it could apply it with no help from any other. Then it votes, in one small
//! allreduce, and applies the change if that call returns. So once any rank has applied a change, all have prepared it.
//! After a failure the survivors compare how many changes they have applied: if one is ahead, the others apply what
//! they have prepared, and otherwise all drop it.

mod recovery;

use std::time::Duration;

use dist_collectives::{Communicator, ReduceOp};
use dist_transport::TransportError;
use recovery::{Handover, History};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Ending;
use crate::agree::{Settings, check_same, from_rank_zero, if_all_succeed};
use crate::announce::Call;
use crate::checkpoint::{Requested, Unsaved};
use crate::model::{Role, Spec};
use crate::optim::{Optimizer, check_fits};
use crate::reduce::Average;
use crate::replica::Prepared;
use crate::{Buffer, Checkpoints, DdpError, Replica, Result, Step};

/// How long a rank whose very last call has failed waits to hear that another has passed it.
const GOODBYE_WAIT: Duration = Duration::from_millis(200);

/// What is trained.
pub(crate) struct Parts<'a, B: Buffer> {
    pub(crate) replica: &'a mut Replica<B>,
    pub(crate) optimizer: &'a mut dyn Optimizer<B>,
}

/// What the trainer does next.
pub(super) enum Turn {
    /// Runs the user's work on a copy of the state, and then calls [`Driver::step`] or [`Driver::stop`].
    Work,
    /// Returns this to the user.
    Report(Option<Step>),
}

/// A prepared change.
enum Change<B, S> {
    /// With the state after it.
    Step(Prepared<B>, S),
    Average(Average<B>),
    Handover(Handover<B, S>),
    /// A checkpoint with this state has been read into the model.
    Loaded(S),
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The job has regrouped, and this rank has yet to take part in the recovery.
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
    /// The whole job's current generation.
    job: Communicator,
    /// Every group in which another rank may be waiting for this one.
    groups: Vec<Communicator>,
    phase: Phase,
    pub(crate) leaving: bool,
    /// Whether the trainer is being dropped.
    is_dropped: bool,
    /// Whether all ranks are as they started, and have yet to take a step that is not skipped.
    pub(super) is_first_step: bool,
    pub(crate) state: S,
    pub(crate) history: History,
    /// How many changes the job has applied, as far as this rank knows.
    version: u64,
    /// Whether this rank's part of the model is that of `version`.
    has_state: bool,
    /// Whether some rank has yet to read the checkpoint that the job starts from, or to find that there is none.
    must_resume: bool,
    prepared: Option<Change<B, S>>,
    /// While a change is prepared, which alters the model's buffers and the learning rate: that rate as it was.
    undo: Option<Option<f64>>,
    /// A step that the user has not been told of, and the count of steps that it made.
    unreported: Option<(Step, u64)>,
    checkpoints: Option<Checkpoints>,
    save_every: u64,
    /// The step of the last save, unless that may have failed.
    saved: Option<u64>,
    unsaved: Option<Unsaved>,
    /// What this rank is recovering from, and how often since the last step that has cost no rank.
    failure: Option<TransportError>,
    fruitless_regroups: u32,
}

impl<B: Buffer, S: Clone + PartialEq + Serialize + DeserializeOwned> Driver<B, S> {
    pub(super) fn new(Parts { replica, optimizer }: &mut Parts<B>, state: S) -> Result<Self> {
        if !replica.options.fault_tolerant {
            return Err(DdpError::invalid("a Trainer needs a model that was made with Options::fault_tolerant"));
        }
        if !replica.comm().backend().group().is_whole_job() {
            return Err(DdpError::invalid(
                "a Trainer needs a model that was made on the whole job, not on a sub-group",
            ));
        }
        replica.reducer.check_between_steps()?;
        check_fits(&replica.model, &optimizer.states()?)?;
        replica.requested = Requested::new(optimizer.learning_rate(), &state);
        let (job, start) = (replica.comm().clone(), &replica.start);
        Ok(Self {
            groups: groups_of(replica).collect(),
            phase: if start.must_recover { Phase::Admitted } else { Phase::New },
            leaving: false,
            is_dropped: false,
            is_first_step: !start.must_recover,
            state,
            history: History::first(start),
            version: 0,
            has_state: !start.members.is_empty(),
            must_resume: false,
            prepared: None,
            undo: None,
            unreported: None,
            checkpoints: None,
            save_every: 0,
            saved: None,
            unsaved: None,
            failure: None,
            fruitless_regroups: 0,
            job,
        })
    }

    pub(super) fn resume(&mut self, parts: &mut Parts<B>, checkpoints: Checkpoints, every: u64) -> Result<()> {
        if self.version > 0 || self.checkpoints.is_some() {
            return Err(DdpError::invalid("a Trainer takes its checkpoints once, before its first step"));
        }
        let is_sharded = |spec: &&Spec| spec.role == Role::Frozen && !spec.resident;
        let needs_source = checkpoints.settings().without_frozen && parts.replica.frozen_source.is_none();
        if let Some(spec) = parts.replica.model.specs.iter().find(is_sharded).filter(|_| needs_source) {
            return Err(DdpError::invalid(format!(
                "a lost rank's share of the frozen `{}` would be in no checkpoint: call Ddp::keep_source first",
                spec.name
            )));
        }
        (self.checkpoints, self.save_every, self.must_resume) = (Some(checkpoints), every, self.has_state);
        while self.must_resume && self.ending().is_none() {
            let outcome = if self.phase == Phase::New { self.load_first(parts) } else { self.recover(parts) };
            match outcome {
                Err(error) if self.phase == Phase::New && self.survivable_cause(&error).is_none() => return Err(error),
                Err(error) => self.survive(parts, error)?,
                Ok(()) => {}
            }
        }
        Ok(())
    }

    /// It needs no vote: no step is taken while any rank lacks it, so all can simply do it again.
    fn load_first(&mut self, parts: &mut Parts<B>) -> Result<()> {
        let (comm, writer) = (parts.replica.groups.host(), parts.replica.writer());
        from_rank_zero(comm, || self.checkpoints.iter().try_for_each(|checkpoints| checkpoints.lock(&writer)))?;
        self.compare_settings(parts)?;
        self.load(parts)?.into_iter().for_each(|state| self.state = state);
        self.must_resume = false;
        Ok(())
    }

    fn compare_settings(&self, parts: &Parts<B>) -> Result<()> {
        let (comm, [of_part, of_all]) = (parts.replica.groups.host(), self.settings(parts)?);
        check_same(comm, &of_all, 1).and_then(|()| check_same(comm, &of_part, parts.replica.options.layout().parts()))
    }

    /// What ranks must have in common, besides the model and its options: those with one part of it, and all.
    fn settings(&self, Parts { replica, optimizer }: &Parts<B>) -> Result<[Settings; 2]> {
        let mut of_part = optimizer.settings(&replica.model);
        for state in optimizer.states()? {
            let kinds: Vec<_> =
                state.buffers.iter().map(|(kind, it)| format!("{} {kind}", it.element_type())).collect();
            of_part.insert(
                format!("the optimizer's state of `{}`", replica.model.specs[state.index].name),
                kinds.join(", "),
            );
        }
        let (Requested { learning_rate, samplers }, mut settings) = (&replica.requested, Settings::new());
        settings.extend(learning_rate.map(|rate| ("the first learning rate".into(), rate.to_string())));
        settings.extend(
            samplers.iter().map(|(path, order)| (format!("the Sampler in the state{path}"), order.to_string())),
        );
        settings
            .extend(self.checkpoints.iter().map(|_| ("the steps between saves".into(), self.save_every.to_string())));
        Ok([of_part, settings])
    }

    /// Does all that is due between two runs of the user's work.
    pub(super) fn begin(&mut self, parts: &mut Parts<B>) -> Result<Turn> {
        loop {
            match self.try_to_begin(parts) {
                Ok(Some(turn)) => return Ok(turn),
                Ok(None) => {}
                Err(error) => self.survive(parts, error)?,
            }
        }
    }

    /// `None` if there is more to do first.
    fn try_to_begin(&mut self, parts: &mut Parts<B>) -> Result<Option<Turn>> {
        match self.phase {
            Phase::Failed => return Err(DdpError::invalid("this rank has left the job after an error")),
            Phase::Admitted | Phase::MustRegroup => self.recover(parts)?,
            Phase::New => self.compare_states(parts)?,
            Phase::Training | Phase::Closing | Phase::Ended(_) => {}
        }
        if self.phase == Phase::MustRegroup {
            return Ok(None);
        } else if self.phase == Phase::Closing {
            self.finish(parts, Ending::TooFewRanks)?;
        }
        // Going back to a checkpoint may have undone it.
        self.unreported.take_if(|(_, steps)| *steps != parts.replica.steps());
        if self.ending().is_some() {
            return Ok(Some(Turn::Report(self.unreported.take().map(|(step, _)| step))));
        }
        if parts.replica.is_average_due() {
            self.average(parts)?;
        }
        let period = |steps: u64| steps.checked_div(self.save_every);
        if self.saved.is_none_or(|saved| period(saved) != period(parts.replica.steps())) {
            self.save(parts)?;
        }
        if let Some((step, _)) = self.unreported.take() {
            return Ok(Some(Turn::Report(Some(step))));
        }
        // Before the work, whose own calls a rank that has left its loop could not follow.
        let announced = parts.replica.reducer.announce(Call::TrainerStep, [self.is_dropped.into(), 0])?;
        match announced.numbers.iter().flatten().filter(|[is_dropped, _]| *is_dropped == 1).count() {
            0 => return self.remember(parts).map(|()| Some(Turn::Work)),
            all if all == announced.numbers.len() => self.finish(parts, Ending::Stopped)?,
            _ => {
                self.leaving |= self.is_dropped;
                self.average(parts)?;
                self.phase = Phase::MustRegroup;
            }
        }
        Ok(None)
    }

    /// Tells whether the training has begun and not ended, so that [`begin`](Self::begin) has yet to end it.
    pub(super) fn begin_to_drop(&mut self) -> bool {
        self.is_dropped = true;
        !matches!(self.phase, Phase::Admitted | Phase::New | Phase::Ended(_) | Phase::Failed)
    }

    pub(super) fn has_checkpoints(&self) -> bool {
        self.checkpoints.is_some()
    }

    pub(super) fn job_rank(&self) -> usize {
        self.job.job_rank()
    }

    pub(super) fn learning_rate_before(&self) -> Option<f64> {
        self.undo.flatten()
    }

    pub(crate) fn ending(&self) -> Option<Ending> {
        if let Phase::Ended(ending) = self.phase { Some(ending) } else { None }
    }

    /// Samplers with different seeds, say, would repeat and skip examples in silence.
    fn compare_states(&mut self, parts: &mut Parts<B>) -> Result<()> {
        let (comm, mut of_rank_zero) = (parts.replica.groups.host(), self.state.clone());
        self.compare_settings(parts)?;
        comm.broadcast_value(&mut of_rank_zero, 0)?;
        // A state with a NaN equals nothing, not even its clone.
        let differs = of_rank_zero != self.state && self.state.clone() == self.state;
        let reason = "a Trainer's state must be the same on all ranks, and come back the same through serde";
        if_all_succeed(comm, if differs { Err(DdpError::invalid(reason)) } else { Ok(()) })?;
        self.phase = Phase::Training;
        Ok(())
    }

    pub(super) fn step(&mut self, parts: &mut Parts<B>, prepared: Prepared<B>, state: S) -> Result<()> {
        let must_regroup = self.commit(parts, Change::Step(prepared, state))?;
        parts.replica.complete()?;
        if must_regroup {
            // A rank that leaves must not take along what it has learnt alone.
            self.average(parts)?;
            self.phase = Phase::MustRegroup;
        }
        Ok(())
    }

    pub(super) fn stop(&mut self, parts: &mut Parts<B>) -> Result<()> {
        parts.replica.reducer.check_between_steps()?;
        parts.replica.begin_call(Call::Stop)?;
        self.undo(parts)?;
        // The work must see the weights that the training ends with, so after an average it runs once more.
        if self.average(parts)? { Ok(()) } else { self.finish(parts, Ending::Stopped) }
    }

    /// Every protocol has a last call, which some ranks may pass while others fail. So those that pass it say goodbye:
    /// that tells the others that all have got this far, and spares a regroup the wait for them.
    fn finish(&mut self, parts: &mut Parts<B>, ending: Ending) -> Result<()> {
        self.average(parts)?;
        if self.saved != Some(parts.replica.steps()) {
            self.save(parts)?;
        }
        self.wait_for_save()?;
        parts
            .replica
            .groups
            .host()
            .barrier()
            .or_else(|error| self.goodbye_within(GOODBYE_WAIT).map(drop).ok_or(error))?;
        self.depart(parts, Phase::Ended(ending));
        Ok(())
    }

    fn depart(&mut self, parts: &Parts<B>, phase: Phase) {
        parts.replica.locks.release();
        self.job.leave();
        (self.phase, self.unsaved) = (phase, None);
    }

    /// Tells whether ranks had trained alone since their last average.
    fn average(&mut self, parts: &mut Parts<B>) -> Result<bool> {
        self.remember(parts)?;
        match parts.replica.prepare_average()? {
            Some(average) => self.commit(parts, Change::Average(average)).map(|_| true),
            None => {
                self.undo = None;
                Ok(false)
            }
        }
    }

    /// Votes for a change among the ranks that train.
    fn commit(&mut self, parts: &mut Parts<B>, change: Change<B, S>) -> Result<bool> {
        parts.replica.synchronize()?;
        let comm = parts.replica.groups.host().clone();
        self.commit_among(&comm, parts, change)
    }

    /// Votes for a change, applies it, and tells whether any rank sees a reason to regroup.
    fn commit_among(&mut self, comm: &Communicator, parts: &mut Parts<B>, change: Change<B, S>) -> Result<bool> {
        self.prepared = Some(change);
        let mut must_regroup = [u8::from(self.leaving || self.job.regroup_due(Duration::ZERO))];
        comm.allreduce(&mut must_regroup, ReduceOp::Max)?;
        self.apply(parts)?;
        Ok(must_regroup != [0])
    }

    /// Applies the prepared change, without communicating.
    fn apply(&mut self, parts: &mut Parts<B>) -> Result<()> {
        let Some(change) = self.prepared.take() else { return Ok(()) };
        // If this fails half way, what is left must not be given to others.
        let had_state = std::mem::replace(&mut self.has_state, false);
        (self.version, self.undo) = (self.version + 1, None);
        if !had_state {
            parts.replica.context.lock().batches.forget_positions();
        }
        self.has_state = match change {
            Change::Step(prepared, state) => {
                let step = parts.replica.apply(prepared, |_, updates| parts.optimizer.apply(updates))?;
                self.unreported = Some((step, parts.replica.steps()));
                self.unsaved = self.unsaved.take().or_else(|| self.checkpoints.as_ref().map(Checkpoints::unsaved));
                (self.state, self.fruitless_regroups) = (state, 0);
                true
            }
            Change::Average(average) => parts.replica.apply_average(average).map(|()| true)?,
            Change::Handover(handover) => handover.apply(parts, &mut self.state, &mut self.history, had_state)?,
            Change::Loaded(state) => {
                self.history.count_lost_steps(parts.replica.steps());
                self.state = state;
                true
            }
        };
        Ok(())
    }

    fn remember(&mut self, Parts { replica, optimizer }: &mut Parts<B>) -> Result<()> {
        replica.snapshot.update(&replica.model)?;
        self.undo = Some(optimizer.learning_rate());
        Ok(())
    }

    /// Drops the change in progress, if there is one.
    fn undo(&mut self, Parts { replica, optimizer }: &mut Parts<B>) -> Result<()> {
        self.prepared = None;
        let Some(learning_rate) = self.undo.take() else { return Ok(()) };
        learning_rate.into_iter().for_each(|rate| optimizer.set_learning_rate(rate));
        replica.snapshot.restore(&replica.model)
    }

    fn save(&mut self, parts: &mut Parts<B>) -> Result<()> {
        if self.checkpoints.is_some() {
            self.average(parts)?;
        }
        if let Some(checkpoints) = &mut self.checkpoints {
            (self.saved, self.unsaved) = (None, None);
            parts.replica.write(checkpoints, parts.optimizer.states(), parts.optimizer.learning_rate(), &self.state)?;
            self.saved = Some(parts.replica.steps());
        }
        Ok(())
    }

    fn wait_for_save(&mut self) -> Result<()> {
        self.checkpoints.as_mut().map_or(Ok(()), Checkpoints::wait).inspect_err(|_| self.saved = None)
    }

    /// Reads the newest checkpoint into the model, if there is one, and gives its state.
    fn load(&mut self, parts: &mut Parts<B>) -> Result<Option<S>> {
        let Some(checkpoints) = &mut self.checkpoints else { return Ok(None) };
        let mut states = parts.optimizer.states()?;
        let (state, learning_rate) = parts.replica.read(checkpoints, &mut states, true)?.unzip();
        learning_rate.flatten().into_iter().for_each(|rate| parts.optimizer.set_learning_rate(rate));
        states.iter().for_each(|loaded| parts.optimizer.set_steps(loaded.index, loaded.steps));
        self.saved = state.as_ref().map(|_| parts.replica.steps());
        Ok(state)
    }
}

/// A handle on each group that a replica communicates in.
fn groups_of<B: Buffer>(replica: &Replica<B>) -> impl Iterator<Item = Communicator> {
    replica.groups.hosts().cloned()
}
