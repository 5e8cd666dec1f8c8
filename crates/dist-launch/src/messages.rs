//! What the launchers of a job say to each other.

use std::fmt::Display;
use std::net::IpAddr;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::job_result::{JobResult, StopCause};
use crate::job_state::SlotReport;
use crate::rank_exit::RankExit;
use crate::reports::RankEvent;

/// A launcher's first message to node 0.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(crate) version: String,
    pub(crate) node: u32,
    pub(crate) nodes: u32,
    pub(crate) ranks: u32,
    pub(crate) max_restarts: u32,
    /// 0 if not given.
    pub(crate) min_ranks: u32,
    pub(crate) elastic: bool,
}

/// A node's ranks, and the address at which other hosts reach it, if one is known.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) ranks: Range<u32>,
    pub(crate) host: Option<IpAddr>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    /// From node 0, once all nodes have come.
    Start {
        places: Vec<Place>,
        job_id: String,
    },
    StopCause(StopCause),
    RankEvent(RankEvent),
    /// To node 0, in a job that survives losses.
    SlotReport(SlotReport),
    /// From node 0, once all members of such a job have finished.
    Finished,
    /// To node 0, for each rank, once all of a node's ranks have ended.
    Ended(RankExit),
    /// To node 0, after those.
    AllEnded,
    /// From node 0, once all ranks have ended.
    JobResult {
        result: JobResult,
        again: bool,
    },
    /// The job cannot go on.
    Quit {
        reason: String,
    },
}

impl Message {
    pub(crate) fn quit(node: u32, error: impl Display) -> Self {
        Self::Quit { reason: format!("node {node} gave up: {error}") }
    }
}
