//! A replica's way into a checkpoint, and back.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Replica, Role, Spec};
use crate::agree::{check_equal, if_all_succeed};
use crate::checkpoint::{Contents, Piece, TensorEntry, WEIGHTS};
use crate::{Buffer, Checkpoints, DdpError, Result};

const OUTER_MOMENTUM: &str = "outer_momentum/";

/// What an optimizer remembers of one parameter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OptimizerState<B> {
    /// The parameter's place in [`Replica::names`].
    pub index: usize,
    /// How often it has been updated.
    pub steps: u64,
    /// Named buffers, each as long as [`Update::values`](crate::Update::values).
    pub buffers: Vec<(&'static str, B)>,
}

impl<B> OptimizerState<B> {
    /// The state of parameter `index` before its first update.
    pub fn new(index: usize, buffers: Vec<(&'static str, B)>) -> Self {
        Self { index, steps: 0, buffers }
    }
}

/// This rank's copy of a tensor of the checkpoint, or of a share of it.
struct Held<'a, B> {
    name: String,
    spec: &'a Spec,
    values: &'a B,
    sharded: bool,
}

impl<B: Buffer> Replica<B> {
    /// Saves the weights, the optimizer, the step count and rank 0's `state`. Collective.
    pub fn save<S>(&mut self, checkpoints: &mut Checkpoints, optimizer: &[OptimizerState<B>], state: &S) -> Result<()>
    where
        S: Serialize + DeserializeOwned + PartialEq,
    {
        self.check_no_trainer("save")?;
        self.write(checkpoints, optimizer, None, state)
    }

    pub(crate) fn write<S>(
        &mut self,
        checkpoints: &mut Checkpoints,
        optimizer: &[OptimizerState<B>],
        learning_rate: Option<f64>,
        state: &S,
    ) -> Result<()>
    where
        S: Serialize + DeserializeOwned + PartialEq,
    {
        self.barrier()?;
        let ready = self.check_between_steps().and_then(|()| self.check_fits(optimizer));
        let state = if_all_succeed(self.host(), ready.and_then(|()| to_json(state)))?;
        self.meet()?;

        let (mut tensors, mut pieces) = (BTreeMap::new(), Vec::new());
        for held in self.held(optimizer) {
            // A parameter that is held both whole and as a share is saved once.
            if tensors.insert(held.name.clone(), held.entry()?).is_none() {
                let (part, mut piece) = (self.own_part(held.values.len(), held.sharded), self.piece(&held));
                (piece.start, piece.values) = (piece.start + part.start, piece.values.slice(part));
                pieces.push(piece);
            }
        }
        check_equal("what to save", self.host().all_gather_values(&summary(&tensors))?.into_iter().enumerate())?;
        let optimizer_steps = optimizer.iter().map(|of| (self.specs[of.index].name.clone(), of.steps)).collect();
        let contents = Contents {
            steps: self.steps,
            step_weight: self.expected_weight,
            optimizer_steps,
            learning_rate,
            tensors,
            state,
        };
        checkpoints.save(contents, pieces)
    }

    /// Loads the newest checkpoint, if there is one, and gives the state that was saved with it. Collective.
    ///
    /// It may come from any number of ranks and any strategy. If it is damaged or does not fit, nothing changes.
    pub fn load<S>(&mut self, checkpoints: &mut Checkpoints, optimizer: &mut [OptimizerState<B>]) -> Result<Option<S>>
    where
        S: DeserializeOwned,
    {
        self.check_no_trainer("load")?;
        Ok(self.read(checkpoints, optimizer)?.map(|(state, _)| state))
    }

    /// Gives the learning rate too, if a trainer has saved it.
    pub(crate) fn read<S: DeserializeOwned>(
        &mut self,
        checkpoints: &mut Checkpoints,
        optimizer: &mut [OptimizerState<B>],
    ) -> Result<Option<(S, Option<f64>)>> {
        self.barrier()?;
        let Some(checkpoint) = checkpoints.open_newest()? else { return Ok(None) };
        let contents = checkpoint.contents();
        let refuse = |reason: String| Err(checkpoint.refuse(reason));
        let check = || {
            self.check_between_steps()?;
            self.check_fits(optimizer)?;
            let mut held = self.held(optimizer);
            // A run may turn to DiLoCo when it resumes.
            held.retain(|held| !held.name.starts_with(OUTER_MOMENTUM) || contents.tensors.contains_key(&held.name));
            for held in &held {
                let (name, needed) = (&held.name, held.entry()?);
                match contents.tensors.get(name) {
                    Some(found) if (found.dtype, &found.shape) == (needed.dtype, &needed.shape) => {}
                    Some(found) => return refuse(format!("its `{name}` is {found}, but this run needs {needed}")),
                    None => return refuse(format!("it has no `{name}`")),
                }
            }
            let mut weights = contents.tensors.keys().filter_map(|name| name.strip_prefix(WEIGHTS));
            if let Some(extra) = weights.find(|name| self.specs.binary_search_by_key(name, |spec| &spec.name).is_err())
            {
                return refuse(format!("it has a parameter `{extra}`, which this model lacks"));
            }
            let is_trained = |name| self.specs.iter().any(|spec| spec.name == name && spec.role == Role::Trained);
            for name in contents.tensors.keys().filter(|name| !held.iter().any(|held| held.name == **name)) {
                let parameter = name.strip_prefix("optimizer/").and_then(|rest| Some(rest.split_once('/')?.1));
                if parameter.is_some_and(is_trained) {
                    return refuse(format!("it has `{name}`, which this optimizer would drop"));
                }
            }
            match S::deserialize(&contents.state) {
                Ok(state) => Ok((held.iter().map(|held| self.piece(held)).collect::<Vec<_>>(), state)),
                Err(error) => refuse(format!("its state is of another type: {error}")),
            }
        };
        let (pieces, state) = if_all_succeed(self.host(), check())?;
        if_all_succeed(self.host(), checkpoint.read(&pieces))?;

        for of in optimizer {
            of.steps = contents.optimizer_steps.get(&self.specs[of.index].name).copied().unwrap_or(0);
        }
        (self.steps, self.expected_weight) = (contents.steps, contents.step_weight.max(1));
        self.local_steps.iter_mut().try_for_each(|local| local.restart())?;
        Ok(Some((state, contents.learning_rate)))
    }

    pub(crate) fn check_fits(&self, optimizer: &[OptimizerState<B>]) -> Result<()> {
        for OptimizerState { index, buffers, .. } in optimizer {
            let len = self.specs.get(*index).and_then(|_| self.trained(*index)).map(B::len);
            if len.is_none() || buffers.iter().any(|(_, buffer)| Some(buffer.len()) != len) {
                return Err(DdpError::invalid(format!("the optimizer's state does not fit parameter {index}")));
            }
        }
        Ok(())
    }

    fn held<'a>(&'a self, optimizer: &'a [OptimizerState<B>]) -> Vec<Held<'a, B>> {
        let mut held = Vec::new();
        let mut hold = |prefix: &str, index: usize, values, sharded| {
            let spec = &self.specs[index];
            held.push(Held { name: format!("{prefix}{}", spec.name), spec, values, sharded });
        };
        for index in 0..self.specs.len() {
            self.wholes[index].iter().for_each(|whole| hold(WEIGHTS, index, whole, false));
            self.shares[index].iter().for_each(|share| hold(WEIGHTS, index, share, true));
        }
        for OptimizerState { index, buffers, .. } in optimizer {
            buffers.iter().for_each(|(kind, buffer)| hold(&format!("optimizer/{kind}/"), *index, buffer, true));
        }
        for (index, velocity) in self.local_steps.iter().flat_map(|local| local.velocities()) {
            hold(OUTER_MOMENTUM, index, velocity, false);
        }
        held
    }

    fn piece(&self, held: &Held<B>) -> Piece<B> {
        let start = if held.sharded { self.seat.share(held.spec.len()).start } else { 0 };
        Piece { name: held.name.clone(), start, values: held.values.clone() }
    }
}

impl<B: Buffer> Held<'_, B> {
    fn entry(&self) -> Result<TensorEntry> {
        let aliases = if self.name.starts_with(WEIGHTS) { self.spec.aliases.clone() } else { Vec::new() };
        TensorEntry::new(self.values.element_type(), self.spec.shape.clone(), aliases)
    }
}

/// Tells apart the checkpoints of ranks whose optimizers differ, which would leave holes in some tensors.
fn summary(tensors: &BTreeMap<String, TensorEntry>) -> String {
    let names: Vec<_> = tensors.keys().map(String::as_str).collect();
    format!("{} tensors, whose names have the checksum {}", names.len(), crc32fast::hash(names.join("\n").as_bytes()))
}

/// Refuses now what could not be loaded later: JSON has no NaN and no infinity.
fn to_json<S: Serialize + DeserializeOwned + PartialEq>(state: &S) -> Result<serde_json::Value> {
    let json = serde_json::to_value(state).ok().filter(|json| S::deserialize(json).is_ok_and(|back| back == *state));
    json.ok_or_else(|| DdpError::invalid("the state would not come back the same from JSON: has it a NaN or infinity?"))
}
