//! How one rank's process ended.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Exit {
    Code(i32),
    Signal(i32),
}

impl Exit {
    /// The status as a shell gives it.
    pub(crate) fn status(self) -> u8 {
        match self {
            Self::Code(code) => code as u8,
            Self::Signal(signal) => 128 | signal as u8,
        }
    }
}

/// A rank's word that another rank's failure reached it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Blame {
    pub(crate) culprit: u32,
    pub(crate) message: String,
    /// The culprit was still there, and failed a call.
    pub(crate) is_suspicion: bool,
}

/// What the launcher did to a rank that was still running.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Intervention {
    AskedToStop,
    KilledFrozen,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct RankExit {
    /// The last job rank that the process had.
    pub(crate) rank: u32,
    pub(crate) node: u32,
    pub(crate) pid: i32,
    /// `None` while it runs, and for a process that even SIGKILL did not end.
    pub(crate) exit: Option<Exit>,
    pub(crate) intervention: Option<Intervention>,
    /// The job was meant to go on without it.
    pub(crate) dispensable: bool,
    pub(crate) blame: Option<Blame>,
    pub(crate) last_lines: Vec<String>,
}

impl RankExit {
    pub(crate) fn succeeded(&self) -> bool {
        self.exit == Some(Exit::Code(0))
    }

    /// How it exited, if that was a failure and not the launcher's doing.
    pub(crate) fn failure(&self) -> Option<Exit> {
        self.exit.filter(|_| !self.succeeded() && self.intervention.is_none())
    }

    pub(crate) fn culprit(&self) -> Option<u32> {
        self.blame.as_ref().map(|blame| blame.culprit)
    }
}

impl fmt::Display for RankExit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.exit, self.intervention) {
            (None, _) => write!(f, "could not be killed"),
            (Some(_), Some(Intervention::KilledFrozen)) => write!(f, "was frozen, so distrun killed it"),
            (Some(Exit::Signal(libc::SIGKILL)), Some(_)) => write!(f, "did not stop in time, so distrun killed it"),
            (Some(Exit::Signal(_)), Some(_)) => write!(f, "was stopped by distrun"),
            (Some(Exit::Code(code)), Some(_)) => write!(f, "exited with status {code} when asked to stop"),
            (Some(Exit::Signal(signal)), None) => write!(f, "was killed by {}", signal_name(signal)),
            (Some(Exit::Code(code)), None) => write!(f, "exited with status {code}"),
        }
    }
}

pub(crate) fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned)
}
