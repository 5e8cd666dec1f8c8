//! A regrouping without a quorum asks again and again whether the lost ranks have certainly ended.

use std::time::{Duration, Instant};

use super::Monitor;
use crate::endpoint::exits::Quorum;

/// How long ranks without a quorum wait for word: enough for a launcher to kill a frozen rank and tell the other nodes.
const EXIT_REPORT_TIME: Duration = Duration::from_secs(3);
const SHORTEST_GAP: Duration = Duration::from_millis(1);
const LONGEST_GAP: Duration = Duration::from_millis(250);

pub(super) struct ExitWait {
    /// The generation, and whether every rank that could still come has entered.
    state: (u64, bool),
    since: Instant,
    due: Instant,
}

impl Monitor {
    pub(super) fn ask_for_exits(&mut self) {
        let (earlier, now) = (self.exit_wait.take(), self.now);
        let Quorum::Lacking { generation, all_have_entered } = self.endpoint.seek_quorum() else {
            return self.endpoint.control_events.notify();
        };
        let state = (generation, all_have_entered);
        let since = earlier.filter(|wait| wait.state == state).map_or(now, |wait| wait.since);
        if all_have_entered && now >= since + EXIT_REPORT_TIME {
            return self.endpoint.note_no_quorum(generation);
        }
        let due = now + ((now - since) / 4).clamp(SHORTEST_GAP, LONGEST_GAP);
        self.exit_wait = Some(ExitWait { state, since, due });
    }

    /// Gives when to look again.
    pub(super) fn check_exits(&mut self) -> Option<Instant> {
        if self.exit_wait.as_ref()?.due <= self.now {
            self.ask_for_exits();
        }
        Some(self.exit_wait.as_ref()?.due)
    }
}
