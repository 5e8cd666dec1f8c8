//! Ending an agent, together with the other ranks or alone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dist_core::log::{name_ranks, warn};
use dist_core::process::clock;
use dist_transport::TransportError;
use parking_lot::MutexGuard;

use super::closing::STOP_TIMEOUT;
use super::slow::ANSWER_TIME;
use super::{Core, Locked};
use crate::link::wire::{Note, ShutdownResult};
use crate::options::deadline_after;
use crate::state::{Site, State};
use crate::{CallContext, Result, RpcError};

/// How often a shutdown looks for calls that nobody waits for and whose time is over.
const SWEEP: Duration = Duration::from_millis(500);
/// How long after its deadline a shutdown waits for the coordinator to say who was late.
const BLAME_TIMEOUT: Duration = Duration::from_millis(500);

impl Core {
    pub(super) fn check_may_end(&self) -> Result<()> {
        if CallContext::current().is_some() && self.is_own_thread() {
            let reason = "a handler cannot shut its agent down, since that waits for all handlers".to_owned();
            return Err(RpcError::InvalidArgument { reason });
        }
        self.group.check_process().map_err(RpcError::from_link)
    }

    pub(crate) fn drain(self: &Arc<Self>, timeout: Duration) -> Result<()> {
        self.check_may_end()?;
        let (started, mut state) = (clock::now(), self.state.lock());
        state.is_draining = true;
        let result = loop {
            let (now, State { calls, effects, .. }) = (clock::now(), &mut *state);
            calls.sweep(now, effects);
            self.settle(&mut state);
            if let Some(reason) = state.stopped() {
                break Err(reason.clone());
            } else if state.is_drained() {
                self.say_goodbye(&mut state);
                break Ok(());
            } else if now - started >= timeout {
                let late = Some(state.calls.callees()).filter(|late| !late.is_empty()).unwrap_or(vec![self.rank()]);
                break Err(RpcError::Timeout {
                    function: "drain".into(),
                    waited: now - started,
                    late: self.in_job(late),
                });
            }
            self.ending.wait_for(&mut state, SWEEP.min(timeout - (now - started)));
        };
        drop(state);
        self.stop(if result.is_ok() { Duration::MAX } else { STOP_TIMEOUT });
        result
    }

    fn say_goodbye(self: &Arc<Self>, state: &mut Locked<'_>) {
        state.grow(self.size());
        let State { quiet, effects, .. } = &mut **state;
        quiet.living().filter(|&rank| rank != self.rank()).for_each(|rank| effects.note(rank, Note::Goodbye));
        self.settle(state);
    }

    pub(crate) fn shutdown(self: &Arc<Self>, timeout: Duration, site: Site) -> Result<()> {
        self.check_may_end()?;
        let result = self.wait_until_quiet(timeout, site).inspect_err(|error| self.blame(None, error));
        self.stop(if matches!(result, Err(RpcError::Timeout { .. })) { STOP_TIMEOUT } else { Duration::MAX });
        result
    }

    fn wait_until_quiet(self: &Arc<Self>, timeout: Duration, site: Site) -> Result<()> {
        let started = clock::now();
        let mut state = self.state.lock();
        state.grow(self.size());
        state.shutting_down = true;
        let deadline = deadline_after(started, timeout);
        // A rank that only serves is meant to wait.
        let mut shutdown_result =
            self.await_shutdown_result(&mut state, deadline, Some(site).filter(|_| timeout < Duration::MAX), false)?;
        let coordinator = state.quiet.coordinator();
        if shutdown_result.is_none() {
            state.effects.note(coordinator, Note::GiveUp);
            shutdown_result = self.await_shutdown_result(&mut state, clock::now() + BLAME_TIMEOUT, None, true)?;
        }
        match shutdown_result.unwrap_or(ShutdownResult::Late { late: vec![coordinator] }) {
            ShutdownResult::Late { late } => {
                if state.is_drained() {
                    self.say_goodbye(&mut state);
                }
                Err(RpcError::Timeout {
                    function: "shutdown".into(),
                    waited: clock::since(started),
                    late: self.in_job(late),
                })
            }
            ShutdownResult::Quiet { mut lost } => {
                lost.retain(|&rank| !self.links.mailbox.has_gone_on_without(rank));
                // A rank that died is the cause, if others merely left after it.
                let left = |error: &&RpcError| {
                    matches!(error, RpcError::NoConnection { source: TransportError::ChannelClosed { .. }, .. })
                };
                let known = lost.iter().filter_map(|&rank| state.loss(rank)).min_by_key(left).cloned();
                let unseen = |rank| {
                    RpcError::from_link(TransportError::RankLost {
                        rank,
                        reason: "it was gone before the shutdown ended".into(),
                    })
                };
                known.or_else(|| self.in_job(lost).first().copied().map(unseen)).map_or(Ok(()), Err)
            }
        }
    }

    fn in_job(&self, ranks: Vec<usize>) -> Vec<usize> {
        ranks.into_iter().filter(|&rank| rank < self.size()).map(|rank| self.job_rank(rank)).collect()
    }

    /// Sleeps and leaves the driving to the pool, since a server may spend its whole life here. Given the `site` of the
    /// shutdown, it warns if this rank has nothing to do for long.
    fn await_shutdown_result(
        self: &Arc<Self>,
        state: &mut Locked<'_>,
        deadline: Instant,
        site: Option<Site>,
        has_given_up: bool,
    ) -> Result<Option<ShutdownResult>> {
        let (mut activity, mut idle_since) = (state.activity, clock::now());
        loop {
            let now = clock::now();
            state.sweep(now);
            if std::mem::replace(&mut activity, state.activity) != state.activity {
                idle_since = now;
            }
            site.into_iter().for_each(|site| self.warn_if_held_up(state, site, now - idle_since));
            self.settle(state);
            let is_fresh = |(heard, _): &&(Instant, _)| has_given_up && clock::since(*heard) < BLAME_TIMEOUT;
            if let Some((_, late)) = state.quiet.late.as_ref().filter(is_fresh) {
                return Ok(Some(ShutdownResult::Late { late: late.clone() }));
            }
            match (state.quiet.shutdown_result(), state.stopped()) {
                (Some(shutdown_result), _) => return Ok(Some(shutdown_result.clone())),
                (None, Some(reason)) => return Err(reason.clone()),
                (None, None) if now >= deadline => return Ok(None),
                (None, None) => self.ending.wait_for(state, SWEEP.min(deadline - now)),
            };
        }
    }

    fn warn_if_held_up(&self, state: &mut Locked<'_>, site: Site, waited: Duration) {
        if self.warnings.claim(site, waited) {
            let (own, late) = (self.job_rank(self.rank()), self.in_job(state.quiet.held_up_by()));
            let (seconds, late) = (waited.as_secs(), name_ranks(&late));
            let mut text = format!("rank {own} has waited {seconds} s in `shutdown` for {late}, called at {site}");
            if state.responders > 0 {
                text += &format!("; {} of its own responders have neither replied nor been dropped", state.responders);
            }
            MutexGuard::unlocked(state, || warn(&text));
        } else if waited + SWEEP + ANSWER_TIME >= self.warnings.due_after(site) {
            let State { quiet, effects, .. } = &mut **state;
            effects.note(quiet.coordinator(), Note::WhoIsLate);
        }
    }

    /// Stops the agent alone, as dropping it does.
    pub(crate) fn leave(self: &Arc<Self>) {
        // A forked child has none of the agent's threads, and must not send what its parent will.
        if self.group.check_process().is_ok() {
            self.stop(if std::thread::panicking() { STOP_TIMEOUT } else { Duration::MAX });
        }
    }

    /// Fails what is under way, ends the threads, and takes up to `limit` to send what is left. A thread whose handler
    /// is slow ends when that returns.
    fn stop(self: &Arc<Self>, limit: Duration) {
        let mut state = self.state.lock();
        state.stop(RpcError::Stopped);
        if self.is_own_thread() {
            // This thread's handler has yet to reply.
            state.last_thread_closes = true;
            self.settle(&mut state);
            return;
        }
        self.settle(&mut state);
        let all_ended = clock::wait_for(&self.ending, &mut state, STOP_TIMEOUT, |state| state.pool.threads() == 0);
        drop(state);
        self.close_links(limit);
        let threads = std::mem::take(&mut *self.threads.lock());
        for thread in threads.into_iter().filter(|_| all_ended) {
            let _ = thread.join();
        }
    }
}
