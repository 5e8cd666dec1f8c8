//! What a rank says when it is asked about a call.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::call_log::{Signature, Tail};

/// A rank's answer, about one channel and call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Status {
    /// How many calls it has begun on the channel.
    pub calls: u64,
    /// Its call of the number that was asked about.
    pub signature: Option<Signature>,
    /// The call that it sleeps in, or else its last on the channel.
    pub call: String,
    /// Whom it sleeps for: on the channel if it does there, else on any.
    pub waits_for: Vec<usize>,
}

impl Status {
    /// For a rank that makes no more calls on the channel.
    pub(crate) fn after(tail: &Tail, number: u64, what: &str) -> Self {
        let call = format!("{what} after call {}", tail.calls);
        Self { calls: tail.calls, signature: tail.signature(number), call, waits_for: Vec::new() }
    }
}

/// Statuses by rank. A rank that is lost or silent has none.
pub(crate) type Answers = BTreeMap<usize, Status>;
