//! Why the launcher itself could not go on. A rank's failure is no such error, but a result.

use std::io;

use rustix::process::Signal;

use crate::rank_exit::{Exit, signal_name};

pub(crate) type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot start {program}: {source}")]
    Start { program: String, source: io::Error },

    #[error("cannot {action}: {source}")]
    Io { action: String, source: io::Error },

    #[error("{0}")]
    Setting(String),

    /// The launchers disagree, or one of them is missing.
    #[error("{0}")]
    Nodes(String),

    #[error("stopped by {}", signal_name(.0.as_raw()))]
    Interrupted(Signal),
}

impl From<dist_transport::TransportError> for Error {
    /// The launcher uses the transport only to read settings.
    fn from(error: dist_transport::TransportError) -> Self {
        Self::Setting(error.to_string())
    }
}

impl Error {
    /// The status to exit with, by the shell's conventions.
    pub(crate) fn status(&self) -> u8 {
        match self {
            Self::Start { source, .. } if source.kind() == io::ErrorKind::NotFound => 127,
            Self::Start { .. } => 126,
            Self::Setting(_) => 2,
            Self::Io { .. } | Self::Nodes(_) => 1,
            Self::Interrupted(signal) => Exit::Signal(signal.as_raw()).status(),
        }
    }
}

pub(crate) trait Context<T> {
    /// Wraps an I/O error; `action` completes "cannot ...".
    fn doing(self, action: impl Into<String>) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn doing(self, action: impl Into<String>) -> Result<T> {
        self.map_err(|source| Error::Io { action: action.into(), source: source.into() })
    }
}
