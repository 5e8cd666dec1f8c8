//! Warnings of waits that take long. A slow handler looks just like a stuck one, so they are never errors.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dist_core::log::warn;
use parking_lot::Mutex;

use super::{Core, Sent};
use crate::link::wire::{Chain, ChainEnd};
use crate::state::Site;

/// The first wait at a line of the program that is worth a warning.
pub(super) const FIRST_WARNING: Duration = Duration::from_secs(2);
/// How much longer than the last one the next must be, so that a call which is always slow is warned of once.
const BACK_OFF: u32 = 4;
/// How long other ranks get to say what a call waits for. They are asked twice, as they may only just have noticed
/// that their own calls are slow.
pub(super) const ANSWER_TIME: Duration = Duration::from_millis(500);
/// A call with less time is not traced before it times out.
const LEAST_TRACED: Duration = Duration::from_millis(100);

/// For each line that has been warned of, the wait that is worth the next warning.
#[derive(Default)]
pub(super) struct Warnings(Mutex<HashMap<Site, Duration>>);

impl Warnings {
    pub(super) fn due_after(&self, site: Site) -> Duration {
        self.0.lock().get(site).copied().unwrap_or(FIRST_WARNING)
    }

    /// Whether to warn of this wait now.
    pub(super) fn claim(&self, site: Site, waited: Duration) -> bool {
        let mut sites = self.0.lock();
        let due_after = sites.entry(site).or_insert(FIRST_WARNING);
        let is_due = waited >= *due_after;
        *due_after = if is_due { waited * BACK_OFF } else { *due_after };
        is_due
    }
}

/// The wait for one call.
#[derive(Clone, Copy)]
pub(crate) struct Wait {
    since: Instant,
    /// When to [`look`](Core::look_at) at it next. Never after the call's deadline.
    pub(super) next_look: Instant,
    is_traced: bool,
}

impl Wait {
    #[inline]
    pub(crate) fn new(sent: &Sent, since: Instant) -> Self {
        Self { since, next_look: first_trace(sent, since + FIRST_WARNING), is_traced: false }
    }
}

#[inline]
fn answer_time(sent: &Sent) -> Duration {
    let timeout = sent.deadline - sent.started;
    if timeout < LEAST_TRACED { Duration::ZERO } else { (timeout / 8).min(ANSWER_TIME) }
}

/// When to begin asking, so as to know the chain by the `warning` or the timeout, whichever is first.
#[inline]
fn first_trace(sent: &Sent, warning: Instant) -> Instant {
    warning.min(sent.deadline) - 2 * answer_time(sent)
}

impl Core {
    /// Traces a call that is still under way, or warns of it, if it is time for that.
    #[cold]
    pub(super) fn look_at(self: &Arc<Self>, sent: &Sent, function: &str, wait: &mut Wait, now: Instant) {
        let waited = now - wait.since;
        if wait.is_traced && self.warnings.claim(sent.site, waited) {
            let chain = self.state.lock().calls.chain(sent.id);
            chain.iter().for_each(|chain| warn(&self.describe_wait(sent, function, waited, chain)));
        }
        wait.next_look = first_trace(sent, wait.since + self.warnings.due_after(sent.site));
        wait.is_traced = now >= wait.next_look;
        if wait.is_traced {
            // Otherwise the last answer is worth more than one that cannot come in time.
            if now + answer_time(sent) / 2 < sent.deadline {
                self.update(|state| {
                    state.calls.trace(sent.id, function, sent.site, sent.started, now, &mut state.effects)
                });
            }
            wait.next_look = (now + answer_time(sent)).min(sent.deadline);
        }
    }

    fn describe_wait(&self, sent: &Sent, function: &str, waited: Duration, chain: &Chain) -> String {
        let (own, site) = (self.job_rank(self.rank()), sent.site);
        let (seconds, mut callee) = (waited.as_secs(), self.job_rank(sent.callee));
        let mut text = format!("rank {own} has waited {seconds} s for `{function}` on rank {callee}, called at {site}");
        let mut callers = vec![own];
        for hop in &chain.hops {
            let who = if hop.by_handler { "its handler".to_owned() } else { format!("meanwhile rank {callee}") };
            callers.push(std::mem::replace(&mut callee, self.job_rank(hop.callee)));
            let _ = write!(text, "; {who} waits for `{}` on rank {callee}, called at {}", hop.function, hop.site);
        }
        let _ = match chain.end {
            ChainEnd::Silent => write!(text, "; rank {callee} is silent: it may be frozen, or have no agent yet"),
            ChainEnd::Queued => write!(text, "; rank {callee} has not started that call"),
            ChainEnd::Started if !callers.contains(&callee) => write!(text, "; its handler has not replied"),
            ChainEnd::Started => {
                write!(text, "; this cycle is a deadlock if a handler needs a lock that a caller holds")
            }
        };
        text
    }
}
