//! What ranks tell each other on the control lane.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::agreement::Message;
use crate::call_log::Tail;
use crate::failure::{Cause, Failure};
use crate::lane::Lane;
use crate::status::Status;
use crate::wait_graph::RankState;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum ControlMessage {
    Heartbeat,
    Failed {
        failure: Failure,
    },
    Goodbye {
        goodbye: Goodbye,
    },
    /// The sender's carrier on this lane is full: please empty it.
    Drain {
        lane: Lane,
    },
    /// The sender is stuck in this call. The answer, if the receiver knows why or `insist` is set, is a `Tail`.
    Probe {
        channel: u64,
        number: u64,
        stamp: u64,
        insist: bool,
    },
    /// The sender's last calls on a channel and, if it has closed the channel, the cost of all it sent the receiver.
    Tail {
        tail: Tail,
        closed_after: Option<u32>,
    },
    /// What are you doing, and what was your call of this number?
    Ask {
        query: u64,
        channel: u64,
        number: u64,
    },
    Answer {
        query: u64,
        status: Status,
    },
    /// Print this, unless you have printed a table for the channel.
    Table {
        channel: u64,
        text: String,
    },
    /// For rank 0's timeline.
    Events {
        json: String,
    },
    Agreement {
        message: Message,
    },
    /// All that the receiver sent before its goodbye has come, or the sender is leaving too.
    GoodbyeConfirmed,
    /// The sender's attempt to open the link on this lane gets nowhere: please try from your end.
    Dial {
        lane: Lane,
    },
    /// To a rank of the same host. There is no address if the system has no way to make one.
    ExclusionAddress {
        address: Option<ExclusionAddress>,
    },
    /// The sender will use the receiver's address before it votes without the receiver.
    ExclusionAddressKept,
    /// What do you wait for, and can any of your other threads wake?
    AskWaits {
        search: u64,
        with_threads: bool,
    },
    Waits {
        search: u64,
        state: RankState,
    },
    /// The receiver is in this cycle of waits, which is not proved to last.
    Cycle {
        cycle: String,
    },
    /// From rank 0, where there has been no start-up to tell it.
    JobId {
        id: u64,
    },
}

/// Where one peer tells a rank of its host, past all connections, that it is about to vote without that rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExclusionAddress {
    pub listener: [u8; 16],
    /// The name under which to come, which only that peer knows.
    pub sender: [u8; 16],
}

/// What a rank leaves with one peer when it ends cleanly.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Goodbye {
    /// The lanes on which it has sent that peer something.
    pub lanes: [bool; 2],
    /// It counts that peer as lost, and so may have waited in vain for what the peer sent.
    pub has_given_up: bool,
    pub history: Arc<CallHistory>,
}

/// The part of a goodbye that is the same for all peers.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct CallHistory {
    /// Sorted by channel.
    pub tails: Vec<Tail>,
    /// No channel has been forgotten, so the rank made no call on one that is not in `tails`.
    pub complete: bool,
    /// The failure that the rank's last call met, which is then what its peers report.
    pub cause: Option<Cause>,
}

impl CallHistory {
    pub(crate) fn tail(&self, channel: u64) -> Option<&Tail> {
        self.tails.binary_search_by_key(&channel, |tail| tail.channel).ok().map(|index| &self.tails[index])
    }

    /// How many calls the rank made on a channel, if that is known.
    pub(crate) fn calls(&self, channel: u64) -> Option<u64> {
        self.tail(channel).map(|tail| tail.calls).or(self.complete.then_some(0))
    }
}
