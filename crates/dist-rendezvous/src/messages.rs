//! What ranks say to each other during start-up, and when they open a link.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use dist_core::config::Config;
use dist_core::error::{StartError, TransportError};
use dist_core::membership::View;
use dist_core::topology::Topology;
use dist_core::wire::ENGINE_VERSION;
use serde::{Deserialize, Serialize};

use crate::Token;
use crate::cores::Cores;

/// Rises with every change to a message of start-up, as a test that pins their bytes demands.
pub(crate) const START_UP_VERSION: u32 = 5;

/// Ranks must run the same release, since any release may change a frame or an algorithm.
pub(crate) fn version() -> String {
    format!("{START_UP_VERSION}.{ENGINE_VERSION}/{}", env!("CARGO_PKG_VERSION"))
}

/// A member's first message. It is the same in every release, so that a master can name a rank of another.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(crate) version: String,
    pub(crate) rank: usize,
    pub(crate) run_id: Option<String>,
    /// An encoded [`RankInfo`], to be read only if the versions are equal.
    pub(crate) join: Vec<u8>,
}

impl Hello {
    /// The rank of a process that wants to join a running job.
    pub(crate) const JOINER: usize = u32::MAX as usize;

    pub(crate) fn is_joiner(&self) -> bool {
        self.rank == Self::JOINER
    }
}

/// What the master needs to know of a rank.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RankInfo {
    pub(crate) world_size: usize,
    /// The settings that must agree, in a fixed order.
    pub(crate) settings: Vec<Setting>,
    pub(crate) timeout: Duration,
    /// How much of its timeout the rank has used.
    pub(crate) waited: Duration,
    /// Its process and host, for people.
    pub(crate) process: String,
    /// Its thread, which comes again if the program starts a second job.
    pub(crate) thread: Token,
    /// Where it could listen, best first. Empty if it is on the master's host and has no wish.
    pub(crate) addresses: Vec<IpAddr>,
    pub(crate) cores: Cores,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Setting {
    pub(crate) name: String,
    pub(crate) value: String,
}

/// Where a rank listens for links.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RankAddress {
    pub(crate) ip: IpAddr,
    pub(crate) port: u16,
    /// The name of its Unix socket, which only ranks of its host can reach.
    pub(crate) local: Option<Token>,
    /// It can make shared memory, and wants to.
    pub(crate) shares: bool,
}

impl RankAddress {
    pub(crate) const NOWHERE: Self = Self { ip: IpAddr::V4(Ipv4Addr::LOCALHOST), port: 0, local: None, shares: false };

    /// Whether it stands in the directory for a rank without which the job starts.
    pub(crate) fn is_absent(&self) -> bool {
        *self == Self::NOWHERE
    }
}

/// Its TCP address.
impl std::fmt::Display for RankAddress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::net::SocketAddr::new(self.ip, self.port).fmt(f)
    }
}

/// What a rank found by trying the ranks below it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Neighbours {
    /// The lowest rank on its host, which may be itself.
    pub(crate) host: usize,
    /// The lowest rank with which it shares memory, which may be itself.
    pub(crate) shares_with: Option<usize>,
    /// What kept it from sharing with a rank of its host.
    pub(crate) obstacle: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum ToMaster {
    Alive,
    Listening { entry: RankAddress },
    Linked { neighbours: Neighbours },
    Failed { failure: StartFailure },
}

/// Variant 0 crosses between releases, so it never moves.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum ToMember {
    Failed {
        failure: StartFailure,
    },
    /// The master's job is running, and this thread is in it: try again until rank 0 starts the next.
    Later,
    /// The master's job is running. The failure holds if its rank of this number is still there, and else it is
    /// `Later`.
    Taken {
        holder: RankAddress,
        failure: StartFailure,
    },
    Alive,
    Waiting {
        waited: Duration,
        late: Vec<usize>,
    },
    /// `scope` is the interface of the master's host on which link-local addresses are.
    Listen {
        ip: IpAddr,
        scope: u32,
    },
    Directory {
        entries: Vec<RankAddress>,
    },
    Done {
        topology: Topology,
    },
}

/// A running job, as a process that joins needs to know it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RunningJob {
    pub(crate) members: Vec<usize>,
    /// By job rank.
    pub(crate) entries: Vec<RankAddress>,
    pub(crate) topology: Arc<Topology>,
}

impl RunningJob {
    pub(crate) fn is_sound(&self) -> bool {
        self.topology.fits(self.entries.len())
            && self.members.iter().max().is_some_and(|&last| last < self.entries.len())
    }
}

/// What follows `Alive` in the answer to a process that wants to join.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum ToJoiner {
    /// From the master's port: ask this member.
    Elsewhere {
        entry: RankAddress,
    },
    Running {
        job: RunningJob,
    },
    Admitted {
        job: RunningJob,
        view: Arc<View>,
    },
}

/// An error that every rank is told.
/// Variant 0 crosses between releases, so it never moves.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum StartFailure {
    Start { error: StartError },
    Lost { rank: usize, reason: String },
    NoConnection { rank: usize, reason: String },
    Timeout { waited: Duration, late: Vec<usize> },
}

impl StartFailure {
    /// The connection between the master and `rank` broke.
    pub(crate) fn lost(rank: usize, error: &std::io::Error) -> Self {
        Self::Lost { rank, reason: format!("it left during start-up ({error})") }
    }

    pub(crate) fn silent(rank: usize, time: Duration) -> Self {
        Self::Lost { rank, reason: format!("it was silent for {time:.1?} during start-up") }
    }

    pub(crate) fn out_of_turn(rank: usize) -> Self {
        Self::Lost { rank, reason: "it sent a message that start-up does not expect".to_owned() }
    }
}

impl From<StartError> for StartFailure {
    fn from(error: StartError) -> Self {
        Self::Start { error }
    }
}

impl From<StartFailure> for TransportError {
    fn from(failure: StartFailure) -> Self {
        match failure {
            StartFailure::Start { error } => Self::Start(error),
            StartFailure::Lost { rank, reason } => Self::RankLost { rank, reason },
            StartFailure::NoConnection { rank, reason } => Self::NoConnection { rank, reason },
            StartFailure::Timeout { waited, late } => Self::Timeout { call: "start-up".to_owned(), waited, late },
        }
    }
}

/// The first message on a link. On a Unix socket, the shared memory comes with it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct LinkRequest {
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) lane: u8,
}

/// The first message to any port. Variant 0 crosses between releases, so it never moves.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum FirstMessage {
    Hello(Hello),
    Link(LinkRequest),
}

/// The answer to a [`LinkRequest`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum LinkReply {
    Welcome,
    /// Try again: both ranks dialled at once and the other dial wins, or the dialler has just joined and is not yet
    /// known.
    Again,
    /// The shared memory did not arrive, because the acceptor has no descriptor to spare just now.
    Busy,
    Refused {
        reason: String,
    },
}

/// The settings that must be the same on all ranks.
pub(crate) fn settings(config: &Config) -> Vec<Setting> {
    let settings = [
        ("DIST_TRANSPORT", config.transport.to_string()),
        ("DIST_HEARTBEAT_TIMEOUT", config.heartbeat_timeout.as_secs_f64().to_string()),
        ("DIST_REPRODUCIBLE", u8::from(config.reproducible).to_string()),
        ("DIST_TIMELINE", if config.timeline.is_some() { "set" } else { "not set" }.to_owned()),
        ("DIST_MIN_RANKS", config.min_ranks.map_or("not set".to_owned(), |least| least.to_string())),
        ("DIST_ELASTIC", u8::from(config.elastic).to_string()),
        ("DIST_ENCRYPT", config.encrypt.map_or("not set".to_owned(), |always| u8::from(always).to_string())),
    ];
    settings.map(|(name, value)| Setting { name: name.to_owned(), value }).into()
}
