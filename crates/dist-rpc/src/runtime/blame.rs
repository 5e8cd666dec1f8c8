//! Tells the launcher which rank failed a call, so that it does not take a caller that gives up for the cause.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use dist_core::distrun::Report;
use dist_core::process::clock;
use parking_lot::Mutex;

use super::Core;
use crate::RpcError;

/// Calls can fail by the million, and must not fill the launcher's pipe.
const REPORTS_A_SECOND: u32 = 16;
const NOBODY: usize = usize::MAX;

pub(super) struct Blame {
    /// The callee whose failure was reported last.
    callee: AtomicUsize,
    /// When the current second began, and its reports.
    recent: Mutex<(Instant, u32)>,
}

impl Blame {
    pub(super) fn new() -> Self {
        Self { callee: NOBODY.into(), recent: Mutex::new((clock::now(), 0)) }
    }
}

impl Core {
    /// Notes an error that the program gets from a call to `callee`, or else from a shutdown. Others than these may
    /// well be the caller's own fault.
    #[cold]
    pub(super) fn blame(&self, callee: Option<usize>, error: &RpcError) {
        let is_gone = matches!(error, RpcError::NoConnection { .. });
        let has_failed = matches!(error, RpcError::Timeout { .. } | RpcError::HandlerPanicked { .. });
        let Some(culprit) = error.rank().filter(|_| is_gone || has_failed) else { return };
        let (since, reports) = &mut *self.blame.recent.lock();
        if clock::since(*since) >= Duration::from_secs(1) {
            (*since, *reports) = (clock::now(), 0);
        }
        if *reports < REPORTS_A_SECOND {
            *reports += 1;
            self.blame.callee.store(callee.unwrap_or(NOBODY), Ordering::Relaxed);
            Report::Suspects { culprit, is_gone, message: error.to_string() }.send(self.group.config());
        }
    }

    /// Notes that a call to `callee` has succeeded.
    #[inline]
    pub(super) fn clear_blame(&self, callee: usize) {
        if self.blame.callee.load(Ordering::Relaxed) == callee {
            self.blame.callee.store(NOBODY, Ordering::Relaxed);
            Report::Recovers.send(self.group.config());
        }
    }
}
