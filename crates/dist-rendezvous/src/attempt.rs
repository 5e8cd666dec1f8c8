//! One go through the rounds, among the ranks that the launcher has not declared absent.
//!
//! An attempt needs every one of those, so two can never both succeed. A rank that the master has let in does not give
//! an attempt up by itself, since the master may just have concluded it.

use std::time::{Duration, Instant};

use dist_core::config::Config;
use dist_core::distrun;
use dist_core::error::TransportError;
use dist_core::process::clock;

use crate::exits::ExitReports;
use crate::heartbeat::pause_after;

/// How long the launcher may take to say that a lost rank is absent: to kill it if it is frozen, and tell all nodes.
const NOTICE_TIME: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Attempt {
    /// With the address of this attempt's master.
    pub(crate) config: Config,
    pub(crate) exits: ExitReports,
    /// The rank that runs the master, as far as this one knew when it began.
    pub(crate) master: usize,
    /// When the first attempt began.
    pub(crate) started: Instant,
}

impl Attempt {
    pub(crate) fn new(config: &Config, exits: &ExitReports, started: Instant) -> Self {
        let (master, host) = exits.master();
        let config = Config { master_addr: host.unwrap_or_else(|| config.master_addr.clone()), ..config.clone() };
        Self { config, exits: exits.clone(), master, started }
    }

    pub(crate) fn master_is_absent(&self) -> bool {
        self.exits.master().0 != self.master
    }

    /// Waits for word that the rank which `error` names is absent.
    pub(crate) fn can_be_repeated_after(&self, error: &TransportError) -> bool {
        let (&TransportError::RankLost { rank, .. } | &TransportError::NoConnection { rank, .. }) = error else {
            return false;
        };
        if self.config.min_ranks.is_none() || !self.exits.has_launcher() || rank == self.config.rank {
            return false;
        }
        distrun::blame(&self.config, error);
        let since = clock::now();
        while !self.exits.absent().contains(&rank) {
            if clock::since(since) >= NOTICE_TIME {
                return false;
            }
            std::thread::sleep(pause_after(clock::since(since)));
        }
        true
    }
}
