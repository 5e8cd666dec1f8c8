//! Ending an agent, together with the other ranks or alone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dist_transport::TransportError;

use super::{Core, Locked, current_call};
use crate::link::wire::{Note, Verdict};
use crate::options::deadline_after;
use crate::{Result, RpcError};

/// How often a shutdown looks for calls that nobody waits for and whose time is over.
const SWEEP: Duration = Duration::from_millis(500);
/// How long after its deadline a shutdown waits for the coordinator to say who was late.
const BLAME_PATIENCE: Duration = Duration::from_millis(500);
/// How long a stopping agent waits for running handlers, and then for a link that has stalled.
const STOP_PATIENCE: Duration = Duration::from_secs(1);

impl Core {
    pub(crate) fn shutdown(self: &Arc<Self>, timeout: Duration) -> Result<()> {
        if current_call().is_some() && self.is_own_thread() {
            let reason = "a handler cannot shut its agent down, since that waits for all handlers".to_owned();
            return Err(RpcError::InvalidArgument { reason });
        }
        let result = self.wait_until_quiet(timeout);
        self.stop();
        result
    }

    fn wait_until_quiet(self: &Arc<Self>, timeout: Duration) -> Result<()> {
        let started = Instant::now();
        let mut state = self.state.lock();
        state.shutting_down = true;
        let deadline = deadline_after(started, timeout);
        let mut verdict = self.await_verdict(&mut state, deadline)?;
        let coordinator = state.quiet.coordinator();
        if verdict.is_none() {
            state.effects.note(coordinator, Note::GiveUp);
            verdict = self.await_verdict(&mut state, Instant::now() + BLAME_PATIENCE)?;
        }
        let in_job = |ranks: Vec<usize>| {
            ranks.into_iter().filter(|&rank| rank < self.group.size()).map(|rank| self.group.job_rank(rank))
        };
        match verdict.unwrap_or(Verdict::Late { late: vec![coordinator] }) {
            Verdict::Late { late } => Err(RpcError::Timeout {
                function: "shutdown".into(),
                waited: started.elapsed(),
                late: in_job(late).collect(),
            }),
            Verdict::Quiet { lost } => {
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
                known.or_else(|| in_job(lost).next().map(unseen)).map_or(Ok(()), Err)
            }
        }
    }

    /// Sleeps and leaves the driving to the pool, since a server may spend its whole life here.
    fn await_verdict(self: &Arc<Self>, state: &mut Locked<'_>, deadline: Instant) -> Result<Option<Verdict>> {
        loop {
            let now = Instant::now();
            let crate::state::State { calls, effects, .. } = &mut **state;
            calls.sweep(now, effects);
            self.settle(state);
            match (state.quiet.verdict(), state.stopped()) {
                (Some(verdict), _) => return Ok(Some(verdict.clone())),
                (None, Some(reason)) => return Err(reason.clone()),
                (None, None) if now >= deadline => return Ok(None),
                (None, None) => self.ending.wait_until(state, deadline.min(now + SWEEP)),
            };
        }
    }

    /// Fails what is under way, and ends the threads. One whose handler is slow ends when that returns.
    pub(crate) fn stop(self: &Arc<Self>) {
        let mut state = self.state.lock();
        state.stop(RpcError::Stopped);
        if self.is_own_thread() {
            // This thread's handler has yet to reply.
            state.last_thread_closes = true;
            self.settle(&mut state);
            return;
        }
        self.settle(&mut state);
        self.ending.wait_while_for(&mut state, |state| state.pool.threads() > 0, STOP_PATIENCE);
        let all_ended = state.pool.threads() == 0;
        drop(state);
        self.close_links();
        let threads = std::mem::take(&mut *self.threads.lock());
        for thread in threads.into_iter().filter(|_| all_ended) {
            let _ = thread.join();
        }
    }

    pub(super) fn close_links(&self) {
        self.links.close(STOP_PATIENCE);
    }
}
