//! A replica's way into a checkpoint, and back.

use std::collections::BTreeMap;

use dist_collectives::{Communicator, ReduceOp};
use dist_core::log::warn;
use dist_engine::CallSite;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::Replica;
use crate::agree::if_all_succeed;
use crate::announce::{Announced, Call};
use crate::checkpoint::{Contents, Owner, Requested, SaveSettings, Tensors, Writer, from_json, frozen, to_json};
use crate::model::{Loader, Role};
use crate::optim::check_fits;
use crate::random::derive;
use crate::{Buffer, Checkpoints, DdpError, OptimizerState, Result};

/// The user's state as text, and whether another rank's text means the same.
type OwnState<'a> = (String, &'a dyn Fn(&str) -> bool);

impl<B: Buffer> Replica<B> {
    /// Saves the weights, the optimizer, the step count and `state`. Collective.
    #[track_caller]
    pub fn save<S>(&mut self, checkpoints: &mut Checkpoints, optimizer: &[OptimizerState<B>], state: &S) -> Result<()>
    where
        S: Serialize + DeserializeOwned + PartialEq,
    {
        let _call = CallSite::enter("Replica::save");
        self.check_no_trainer("save")?;
        self.write(checkpoints, Ok(optimizer.to_vec()), None, state)
    }

    /// Loads the newest checkpoint, if there is one, and gives the state to carry on with. Collective.
    ///
    /// `fresh` is the state of a new run. Where its [`Sampler`](crate::Sampler)s differ from those that the saved run
    /// began with, they win: only the position is kept, unless that would skip or repeat examples, which is an error.
    #[track_caller]
    pub fn resume<S>(
        &mut self,
        checkpoints: &mut Checkpoints,
        optimizer: &mut [OptimizerState<B>],
        fresh: S,
    ) -> Result<S>
    where
        S: Serialize + DeserializeOwned,
    {
        let _call = CallSite::enter("Replica::resume");
        self.check_no_trainer("resume")?;
        self.requested = Requested::new(None, &fresh);
        let state = self.read(checkpoints, optimizer, true)?;
        let (comm, own) = (self.groups.host(), serde_json::to_value(&fresh).unwrap_or_default());
        let mut first = own.to_string();
        comm.broadcast_value(&mut first, 0)?;
        // Sets are written in any order, so only the texts' letters are compared.
        let letters = |text: String| {
            text.into_bytes().into_iter().fold(0, |sum: u64, byte| sum.wrapping_add(derive(0, byte.into())))
        };
        self.states_differ |=
            comm.allreduce_scalar(u8::from(letters(first) != letters(own.to_string())), ReduceOp::Max)? == 1;
        Ok(state.map_or(fresh, |(state, _)| state))
    }

    /// Loads the newest checkpoint, if there is one, and gives its state just as it was saved. Collective.
    ///
    /// It may come from any number of ranks and any strategy. If it is damaged or does not fit, nothing changes.
    #[track_caller]
    pub fn load<S>(&mut self, checkpoints: &mut Checkpoints, optimizer: &mut [OptimizerState<B>]) -> Result<Option<S>>
    where
        S: DeserializeOwned,
    {
        let _call = CallSite::enter("Replica::load");
        self.check_no_trainer("load")?;
        Ok(self.read(checkpoints, optimizer, false)?.map(|(state, _)| state))
    }

    pub(crate) fn writer(&self) -> Writer {
        let (job, generation) = (self.comm.backend().group().job_id(), self.comm.membership().generation);
        Writer { owner: Owner { job, generation, rank: self.comm.job_rank() }, locks: self.locks.clone() }
    }

    pub(crate) fn write<S: Serialize + DeserializeOwned + PartialEq>(
        &mut self,
        checkpoints: &mut Checkpoints,
        optimizer: Result<Vec<OptimizerState<B>>>,
        learning_rate: Option<f64>,
        state: &S,
    ) -> Result<()> {
        let announced = self.reducer.announce(Call::Save, [0; 2])?;
        let first = announced.active().next().unwrap_or(0);
        if announced.any_joined() {
            self.groups.host().broadcast_value(&mut checkpoints.settings().clone(), first)?;
        }
        let is_own = |json: &str| serde_json::from_str::<S>(json).is_ok_and(|other| other == *state);
        let state = to_json(state).map(|json| Some((json, &is_own as _)));
        self.write_with(checkpoints, optimizer, learning_rate, state, &announced)
    }

    /// The part in a save of a rank in `join`, which keeps its `checkpoints` from one to the next.
    pub(super) fn save_for_others(
        &mut self,
        announced: &Announced,
        checkpoints: &mut Option<Checkpoints>,
        optimizer: Result<Vec<OptimizerState<B>>>,
    ) -> Result<()> {
        let (first, mut settings) = (announced.active().next().unwrap_or(0), SaveSettings::default());
        self.groups.host().broadcast_value(&mut settings, first)?;
        let earlier = checkpoints.take().map_or(Ok(()), |mut earlier| earlier.wait());
        let checkpoints = checkpoints.insert(Checkpoints::with_settings(&self.comm, settings));
        self.write_with(checkpoints, earlier.and(optimizer), None, Ok(None), announced)
    }

    fn write_with(
        &mut self,
        checkpoints: &mut Checkpoints,
        optimizer: Result<Vec<OptimizerState<B>>>,
        learning_rate: Option<f64>,
        state: Result<Option<OwnState>>,
        announced: &Announced,
    ) -> Result<()> {
        self.synchronize()?;
        let ready = checkpoints.wait().and(self.reducer.check_between_steps()).and(optimizer);
        let ready =
            ready.and_then(|optimizer| check_fits(&self.model, &optimizer).and(state).map(|it| (optimizer, it)));
        let (optimizer, state) = if_all_succeed(self.groups.host(), ready)?;
        self.average()?;
        self.reducer.equalize_hook_state()?;

        let (hook, comm, is_alone) = (self.hook_state()?, self.groups.host(), self.options.hook.trains_alone());
        let is_left_out =
            |&index: &usize| checkpoints.settings().without_frozen && self.model.specs[index].role == Role::Frozen;
        let left_out: Vec<_> = (0..self.model.specs.len()).filter(is_left_out).collect();
        let frozen = frozen::digests(&self.model, &self.groups, &left_out)?;
        let tensors = Tensors::new(&self.model, &self.groups, (&optimizer, is_alone), hook);
        let (tensors, pieces) = tensors.without(&frozen).to_write()?;
        let (state, states_by_rank) = gather_states(comm, state, announced, &mut self.states_differ)?;
        let name = |of: &OptimizerState<B>| (self.model.specs[of.index].name.clone(), of.steps);
        let mut optimizer_steps: BTreeMap<_, _> = optimizer.iter().map(name).collect();
        if let Some(pipeline) = &self.groups.pipeline {
            optimizer_steps = pipeline.all_gather_values(&optimizer_steps)?.into_iter().flatten().collect();
        }
        let mut optimizer_steps_by_rank = if is_alone { comm.all_gather_values(&optimizer_steps)? } else { Vec::new() };
        if optimizer_steps_by_rank.iter().all(|own| *own == optimizer_steps) {
            optimizer_steps_by_rank.clear();
        }
        let contents = Contents {
            steps: self.steps(),
            step_weight: self.reducer.progress.expected_weight,
            optimizer_steps,
            learning_rate,
            tensors,
            frozen,
            state,
            requested: Some(self.requested.clone()),
            states_by_rank,
            optimizer_steps_by_rank,
        };
        checkpoints.save(&self.groups.checkpoints, self.writer(), contents, pieces)
    }

    /// Gives the state and, if a trainer has saved one, the learning rate: as they were saved, or to `resume` with.
    pub(crate) fn read<S: DeserializeOwned>(
        &mut self,
        checkpoints: &mut Checkpoints,
        optimizer: &mut [OptimizerState<B>],
        resume: bool,
    ) -> Result<Option<(S, Option<f64>)>> {
        self.begin_call(Call::Load)?;
        let Some(checkpoint) = checkpoints.open_newest(&self.groups.checkpoints, &self.writer())? else {
            return Ok(None);
        };
        let (hook, comm, contents) = (self.hook_state()?, self.groups.host(), checkpoint.contents());
        let source = self.frozen_source.as_deref().map(|source| source as &Loader<B>);
        let other_base = frozen::difference(&self.model, &self.groups, &contents.frozen, source);
        let check = || {
            other_base?.map_or(Ok(()), |reason| Err(checkpoint.refuse(reason)))?;
            self.reducer.check_between_steps()?;
            check_fits(&self.model, optimizer)?;
            let tensors = Tensors::new(&self.model, &self.groups, (optimizer, self.options.hook.trains_alone()), hook);
            let before = contents.requested.clone().unwrap_or_default();
            let state = own_state(comm, contents, checkpoints.state_of_rank).and_then(|json| match resume {
                true => self.requested.resume(json, &before, checkpoints.restart_epoch),
                false => from_json(json),
            });
            Ok((
                tensors.without(&contents.frozen).to_read(&checkpoint)?,
                state.map_err(|reason| checkpoint.refuse(reason))?,
            ))
        };
        let ((pieces, lacking), state) = if_all_succeed(comm, check())?;
        if_all_succeed(comm, checkpoint.read(&pieces))?;
        lacking.iter().try_for_each(|buffer| buffer.write(|bytes| bytes.fill(0)))?;

        let by_rank = contents.optimizer_steps_by_rank.get(comm.rank()).filter(|_| self.options.hook.trains_alone());
        for of in optimizer {
            let name = &self.model.specs[of.index].name;
            of.steps = by_rank.unwrap_or(&contents.optimizer_steps).get(name).copied().unwrap_or(0);
        }
        let learning_rate = self.learning_rate_after(contents);
        let has = |kind: &str, index: usize| {
            contents.tensors.contains_key(&format!("{kind}/{}", self.model.specs[index].name))
        };
        self.local_sgd.iter_mut().try_for_each(|local| local.restart(has))?;
        self.states_differ = !contents.states_by_rank.is_empty();
        self.reducer.progress.steps = contents.steps;
        self.reducer.progress.expected_weight = contents.step_weight.max(1);
        if !resume {
            self.requested = contents.requested.clone().unwrap_or_default();
        }
        self.snapshot.update(&self.model)?;
        Ok(Some((state, learning_rate)))
    }

    /// The saved one, unless the program now asks for another than it did.
    fn learning_rate_after(&self, contents: &Contents) -> Option<f64> {
        let (saved, now) = contents.learning_rate.zip(self.requested.learning_rate)?;
        match &contents.requested {
            Some(before) => Some(if before.learning_rate == Some(now) { saved } else { now }),
            // In format 1, an optimizer that had no learning rate saved 0.
            None if saved == 0.0 => Some(now),
            None => {
                if saved != now && self.groups.host().rank() == 0 {
                    warn(&format!(
                        "resuming with the learning rate {saved}, not {now}: a checkpoint of format 1 does not say \
                         whether a schedule has led there. For another, set it in each step"
                    ));
                }
                Some(saved)
            }
        }
    }

    fn hook_state(&mut self) -> Result<Vec<(&'static str, usize, B)>> {
        let mut state = self.reducer.hook_state()?;
        state.extend(self.local_sgd.iter().flat_map(|local| local.state()));
        Ok(state)
    }
}

/// The state of the lowest rank that has one, and each rank's if they are not all the same. Collective.
///
/// `differ` says whether the ranks are known to have states of their own.
fn gather_states(
    comm: &Communicator,
    own: Option<OwnState>,
    announced: &Announced,
    differ: &mut bool,
) -> Result<(Box<RawValue>, Vec<Box<RawValue>>)> {
    let mut common = own.as_ref().map(|(json, _)| json.clone()).unwrap_or_default();
    comm.broadcast_value(&mut common, announced.active().next().unwrap_or(0))?;
    let all = comm.all_gather_values(&own.filter(|(_, is_own)| !is_own(&common)).map(|(json, _)| json))?;
    let raw = |json: &String| RawValue::from_string(json.clone()).map_err(|error| DdpError::invalid(error.to_string()));
    *differ = all.iter().any(Option::is_some) || (*differ && announced.any_joined());
    if let Some(rank) = announced.numbers.iter().position(Option::is_none).filter(|_| *differ) {
        return Err(DdpError::invalid(format!(
            "each rank has a state of its own to save, and rank {rank} is in `join` without its: save after `join`, or \
             keep that rank in the loop with `finish_step`"
        )));
    }
    let differing = if all.iter().all(Option::is_none) { &[] } else { &all[..] };
    Ok((raw(&common)?, differing.iter().map(|own| raw(own.as_ref().unwrap_or(&common))).collect::<Result<_>>()?))
}

fn own_state<'a>(comm: &Communicator, contents: &'a Contents, chosen: Option<usize>) -> Result<&'a RawValue, String> {
    let states = &contents.states_by_rank;
    match (states.len(), chosen) {
        (0, _) => Ok(&contents.state),
        (ranks, _) if ranks == comm.world_size() => Ok(&states[comm.rank()]),
        (ranks, Some(rank)) if rank < ranks => Ok(&states[rank]),
        (ranks, Some(rank)) => Err(format!("`state_of_rank` names rank {rank}, but {ranks} ranks saved it")),
        (ranks, None) => Err(format!(
            "each of its {ranks} ranks saved a state of its own, and this job has {}: run on {ranks}, or choose a state \
             with `Checkpoints::state_of_rank`",
            comm.world_size()
        )),
    }
}
