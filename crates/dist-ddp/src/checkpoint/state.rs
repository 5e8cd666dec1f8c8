//! The user's own state in a checkpoint, and what a resumed run makes of it.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::context::Order;
use crate::{DdpError, Result, Sampler};

/// Refuses now what could not be loaded later.
pub(crate) fn to_json<S: Serialize + DeserializeOwned + PartialEq>(state: &S) -> Result<String> {
    let refuse = |reason: String| DdpError::invalid(format!("the state would not come back from JSON: {reason}"));
    let json = serde_json::to_string(state).map_err(|error| refuse(error.to_string()))?;
    match serde_json::from_str::<S>(&json) {
        Ok(back) if back == *state => Ok(json),
        Err(error) if error.is_syntax() => Err(refuse("it is nested more than 127 deep".into())),
        _ => Err(refuse("has it a NaN or infinity, or a None within a Some?".into())),
    }
}

/// The error says why the checkpoint does not fit.
pub(crate) fn from_json<S: DeserializeOwned>(json: &RawValue) -> Result<S, String> {
    serde_json::from_str(json.get()).map_err(of_another_type)
}

fn of_another_type(error: serde_json::Error) -> String {
    format!("its state is of another type: {}", error.to_string().chars().take(200).collect::<String>())
}

/// What a program has asked for at its start, before its training changed any of it.
///
/// What a resumed program asks for anew wins. What it leaves as it was carries on from the checkpoint, so a schedule
/// for the learning rate or the batch size is not set back.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Requested {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) learning_rate: Option<f64>,
    /// By their JSON pointers within the state.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) samplers: BTreeMap<String, Order>,
}

impl Requested {
    pub(crate) fn new(learning_rate: Option<f64>, state: &impl Serialize) -> Self {
        let samplers = serde_json::to_value(state).map(|state| Sampler::all_in(&state)).unwrap_or_default();
        Self { learning_rate, samplers: samplers.into_iter().map(|(path, sampler)| (path, sampler.order())).collect() }
    }

    /// The state to carry on with, where the run that saved `json` had asked for `before`.
    pub(crate) fn resume<S: DeserializeOwned>(
        &self,
        json: &RawValue,
        before: &Self,
        restart_epoch: bool,
    ) -> Result<S, String> {
        let (mut state, mut has_changed) = (from_json::<Value>(json)?, false);
        for (path, saved) in Sampler::all_in(&state) {
            let Some(now) = self.samplers.get(&path) else { continue };
            let (old, before) = (saved.order(), before.samplers.get(&path).copied().unwrap_or(saved.order()));
            let order = Order {
                examples: if now.examples == before.examples { old.examples } else { now.examples },
                global_batch: if now.global_batch == before.global_batch { old.global_batch } else { now.global_batch },
                seed: if now.seed == before.seed { old.seed } else { now.seed },
            };
            if let Some(place) = state.pointer_mut(&path).filter(|_| order != old) {
                *place = serde_json::to_value(saved.continued(order, restart_epoch)?).map_err(of_another_type)?;
                has_changed = true;
            }
        }
        // A `Value` cannot hold every number that the text can.
        if has_changed { serde_json::from_value(state).map_err(of_another_type) } else { from_json(json) }
    }
}
