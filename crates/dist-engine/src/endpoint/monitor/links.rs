//! Serving data links, and giving up on those that break or never open.

use std::time::{Duration, Instant};

use super::Monitor;
use crate::carrier::Broken;
use crate::control::message::ControlMessage;
use crate::failure::{Cause, Failure, Scope};
use crate::lane::Lane;
use crate::link::Condition;

/// How long a broken link waits for the control lane to say why, before it is the reason itself.
const EXPLANATION_TIME: Duration = Duration::from_millis(700);
/// How long a link may take to open before the peer is asked to try from its end, where it meets its own obstacles.
const DIAL_BACK_AFTER: Duration = Duration::from_secs(1);

/// A link that is not yet open, or is broken with no explanation so far.
pub(super) struct LinkWait {
    is_broken: bool,
    since: Instant,
    due: Instant,
}

impl Monitor {
    pub(super) fn service(&mut self, peer: usize, lane: Lane) {
        let (endpoint, now) = (&self.endpoint, self.now);
        let Some(link) = endpoint.existing_link(peer, lane) else { return };
        let goodbye = endpoint.peers[peer].goodbye.get();
        let Some(condition) = link.service(goodbye.is_some()) else { return link.wake_monitor() };
        let is_broken = matches!(condition, Condition::Broken(_));
        let wait = self.link_waits.remove(&(peer, lane)).filter(|wait| wait.is_broken == is_broken);
        let since = wait.map_or(now, |wait| wait.since);
        let is_needed = goodbye.is_none_or(|goodbye| goodbye.lanes[lane as usize]);
        let (broken, max_wait) = match condition {
            _ if !is_needed || endpoint.is_lost(peer) || self.peers[peer].is_done || self.peers[peer].is_confirmed => {
                return;
            }
            Condition::Open => return,
            Condition::Ended => {
                self.peers[peer].has_ended[lane as usize] = true;
                return self.confirm_goodbye(peer);
            }
            // A frozen peer is found out sooner, by its silence.
            Condition::Opening => {
                let max_wait = 2 * endpoint.config.heartbeat_timeout;
                let reason = format!("it has accepted none for {max_wait:?}; check its open files and the firewall");
                (Broken::Unopened(reason), max_wait)
            }
            Condition::Broken(broken @ (Broken::Garbled(_) | Broken::Unusable(_))) => (broken, Duration::ZERO),
            Condition::Broken(broken) => (broken, EXPLANATION_TIME),
        };
        let mut due = since + max_wait;
        if now >= due {
            return self.lose(peer, self.failure_of(peer, broken));
        } else if !is_broken && now < since + DIAL_BACK_AFTER {
            due = due.min(since + DIAL_BACK_AFTER);
        } else if !is_broken {
            endpoint.send_control(peer, &ControlMessage::Dial { lane });
        }
        self.link_waits.insert((peer, lane), LinkWait { is_broken, since, due });
    }

    /// Gives when to look again.
    pub(super) fn check_links(&mut self) -> Option<Instant> {
        let due = self.link_waits.iter().filter(|(_, wait)| wait.due <= self.now).map(|(&link, _)| link);
        Vec::from_iter(due).into_iter().for_each(|(peer, lane)| self.service(peer, lane));
        self.link_waits.values().map(|wait| wait.due.max(self.now)).min()
    }

    fn failure_of(&self, peer: usize, broken: Broken) -> Failure {
        match broken {
            Broken::Unopened(reason) => {
                Failure { scope: Scope::Rank { rank: peer }, cause: Cause::Unreachable { rank: peer, reason } }
            }
            Broken::Unusable(reason) => {
                Failure::lost(self.endpoint.rank(), format!("it could not set up its link to rank {peer}: {reason}"))
            }
            _ if self.endpoint.has_departed(peer) => {
                Failure::lost(peer, format!("it left, but {broken} before all that it sent had come"))
            }
            _ => Failure::lost(peer, broken.to_string()),
        }
    }
}
