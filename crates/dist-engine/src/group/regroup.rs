//! A program's call for the next generation: all of its waits, and why it may fail.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use dist_core::error::{Result, TransportError};
use dist_core::log::name_ranks;
use dist_core::membership::View;
use dist_core::process::clock;

use super::Group;
use crate::call_log::this_thread;
use crate::control::message::ControlMessage;
use crate::endpoint::Endpoint;
use crate::endpoint::monitor_handle::MonitorTask;
use crate::failure::{Cause, Failure, Scope};

impl Group {
    pub fn regroup(&self) -> Result<Self> {
        self.check_process()?;
        let _alone = self.endpoint().generations.turn.lock();
        let (generation, current) = (self.membership().generation, self.endpoint().view().generation);
        let refuse = |reason| Err(TransportError::CannotRegroup { rank: self.endpoint().rank(), reason });
        if !self.is_whole_job() {
            return refuse("this is a sub-group; regroup the whole job, and make the sub-group again".to_owned());
        } else if generation != current {
            return refuse(format!("this group is of generation {generation}, and the job has gone on to {current}"));
        }
        // A call that timed out has waited its time for the late ranks already.
        let config = self.config();
        let has_timed_out = |failure: &Failure| matches!(failure.cause, Cause::Timeout { .. });
        let is_hurried = self.endpoint().failure_log.lock().recent_failures().iter().any(has_timed_out);
        let max_wait = if is_hurried { config.timeout.min(config.heartbeat_timeout) } else { config.timeout };
        self.endpoint().has_reported_failure.store(true, Relaxed);
        // No call may have failed, yet the launcher must hear of a frozen rank, and of why this one gives up.
        for &rank in self.membership().ranks.iter().filter(|&&rank| self.endpoint().is_lost(rank)) {
            let cause = self.endpoint().failure_log.lock().cause_of_loss(rank);
            cause.into_iter().for_each(|cause| dist_core::distrun::blame(config, &cause.into()));
        }
        let next = self.endpoint().next_generation(max_wait).and_then(|()| self.fill(&self.membership().ranks));
        next.inspect_err(|error| dist_core::distrun::blame(config, error))
    }

    /// For a process that has just been admitted, or has started without some ranks: the first generation that has enough members.
    pub fn await_min_ranks(self) -> Result<Self> {
        let is_enough = self.size() >= self.config().min_ranks.unwrap_or(1);
        if is_enough { Ok(self) } else { self.fill(self.endpoint().view().survivors()) }
    }

    /// The current generation, as soon as it has enough members. `before` are those that are not new to the caller.
    fn fill(&self, before: &[usize]) -> Result<Self> {
        let (endpoint, config) = (self.endpoint(), self.config());
        let (least, deadline) = (config.min_ranks.unwrap_or(1), clock::after(config.timeout));
        loop {
            let view = endpoint.view();
            if view.ranks.len() >= least {
                endpoint.await_exclusion_addresses();
                endpoint.note_success();
                return Ok(self.successor(before));
            }
            let has_changed = || endpoint.generations.is_wanted() || endpoint.check_membership().is_err();
            if !config.elastic || !endpoint.control_events.wait_for(deadline - clock::now(), has_changed) {
                let lost = before.iter().copied().filter(|&rank| !view.contains(rank)).collect();
                return Err(TransportError::TooFewRanks { ranks: view.ranks.len(), min_ranks: least, lost });
            }
            endpoint.next_generation(config.timeout)?;
        }
    }

    pub fn regroup_due(&self, wait: Duration) -> bool {
        let endpoint = self.endpoint();
        let is_due = || {
            let view = endpoint.view();
            view.generation != self.membership().generation
                || self.has_failed()
                || endpoint.generations.is_wanted()
                || view.ranks.iter().any(|&rank| !endpoint.is_present(rank))
        };
        !endpoint.is_forked_child() && (is_due() || !wait.is_zero() && endpoint.control_events.wait_for(wait, is_due))
    }

    pub fn leave(&self) {
        if self.check_process().is_ok() {
            self.endpoint().leave(false);
            self.fail_later_calls();
        }
    }

    pub fn try_leave(&self) -> Result<()> {
        self.check_process()?;
        let outcome = self.endpoint().try_leave(false);
        self.fail_later_calls();
        outcome
    }

    fn fail_later_calls(&self) {
        let endpoint = self.endpoint();
        endpoint.record_failure(Failure { scope: Scope::Job, cause: Cause::Left { rank: endpoint.rank() } });
    }

    pub fn join_addresses(&self) -> Vec<String> {
        self.check_process()
            .ok()
            .and_then(|()| self.endpoint().monitor.with_fabric(|fabric| fabric.contacts()))
            .unwrap_or_default()
    }

    pub fn rejoin(&self) -> Result<Self> {
        self.check_process()?;
        let apply =
            self.endpoint().monitor.with_fabric(|fabric| fabric.rejoin(self.config())).flatten().ok_or_else(|| {
                let reason = "its transport has no way in for a new process, or it has left".to_owned();
                TransportError::CannotRegroup { rank: self.endpoint().rank(), reason }
            })?;
        self.leave();
        Self::world(apply()?).await_min_ranks()
    }
}

impl Endpoint {
    /// Takes part in the agreement until the next generation is installed.
    fn next_generation(&self, max_wait: Duration) -> Result<()> {
        *self.generations.waiter.lock() = Some((this_thread(), clock::now()));
        let outcome = self.await_agreement(max_wait);
        *self.generations.waiter.lock() = None;
        outcome
    }

    fn await_agreement(&self, max_wait: Duration) -> Result<()> {
        let mut waiter = self.control_events.listen();
        self.check_membership()?;
        let (view, join_requests) = (self.view(), self.generations.join_requests());
        self.agree(|agreement| agreement.enter(join_requests));
        let (mut deadline, mut shared, mut has_had_time) = (clock::after(max_wait), Vec::new(), false);
        while self.view().generation == view.generation {
            self.check_membership()?;
            // The agreement may be a generation ahead, with another thread about to install it.
            let look = self.agree(|agreement| {
                let look = || (agreement.suspects().collect::<Vec<_>>(), agreement.absent(), agreement.has_quorum(&[]));
                Arc::ptr_eq(agreement.view(), &view).then(look)
            });
            let Some((lost, absent, has_quorum)) = look else {
                waiter.sleep(None);
                continue;
            };
            if has_quorum {
                self.share_losses(&view, &mut shared);
            } else if *self.generations.no_quorum_in.lock() == Some(view.generation) {
                return Err(self.give_up(TransportError::NoQuorum { ranks: view.ranks.len(), lost }));
            } else {
                self.monitor.add_task(MonitorTask::AskForExits);
            }
            if !has_quorum && absent.is_empty() {
                // Only word of exits can help, and the monitor bounds the wait for that.
                waiter.sleep(None);
                continue;
            } else if clock::now() >= deadline {
                self.gather_exits(&view, &lost);
                if has_had_time || !self.agree(|agreement| agreement.has_quorum(&absent)) {
                    let late = if absent.is_empty() { view.ranks.clone() } else { absent };
                    let error = TransportError::Timeout { call: "regroup".to_owned(), waited: max_wait, late };
                    return Err(self.give_up(error));
                }
                let reason = format!("it did not come to regroup within {max_wait:?}");
                absent.into_iter().for_each(|rank| self.declare(Failure::lost(rank, &reason)));
                // What is left needs only background threads, and a silent one is found out within this time.
                (deadline, has_had_time) = (clock::after(4 * self.config.heartbeat_timeout), true);
                continue;
            }
            waiter.sleep(Some(clock::wake_time(deadline)));
        }
        Ok(())
    }

    /// Fails if this rank can be in no later generation.
    fn check_membership(&self) -> Result<()> {
        let failure_log = self.failure_log.lock();
        let applies = |failure: &&Failure| [Scope::Job, Scope::Rank { rank: self.rank() }].contains(&failure.scope);
        match failure_log.failures.iter().find(applies).cloned() {
            None => Ok(()),
            Some(Failure { scope: Scope::Job, cause }) => Err(cause.into()),
            Some(Failure { cause: Cause::Lost { reason, .. } | Cause::Unreachable { reason, .. }, .. }) => {
                Err(TransportError::Excluded { rank: self.rank(), reason })
            }
            Some(Failure { cause, .. }) => {
                Err(TransportError::Excluded { rank: self.rank(), reason: TransportError::from(cause).to_string() })
            }
        }
    }

    /// A member that missed word of a loss, as a joiner may, would wait in a call for the ranks that are here.
    fn share_losses(&self, view: &View, shared: &mut Vec<usize>) {
        for &rank in view.ranks.iter().filter(|&&rank| self.is_lost(rank)) {
            let cause = self.failure_log.lock().cause_of_loss(rank).filter(|_| !shared.contains(&rank));
            let Some(cause) = cause else { continue };
            shared.push(rank);
            let message = ControlMessage::Failed { failure: Failure { scope: Scope::Rank { rank }, cause } };
            let others = view.ranks.iter().filter(|&&peer| peer != self.rank() && self.is_present(peer));
            others.for_each(|&peer| self.send_control(peer, &message));
        }
    }

    /// A peer waits for this rank in a call of a group that has lost nobody. If the thread that would make the call is
    /// regrouping, each would wait for the other, so the call fails too.
    pub(crate) fn fail_if_abandoned(&self, peer: usize, channel: u64, number: u64) {
        let Some((thread, since)) = *self.generations.waiter.lock() else { return };
        let call_log = self.call_logs.lock().get(channel).map(|call_log| (call_log.user(), call_log.calls()));
        let has_begun = call_log.is_some_and(|(_, calls)| (1..=calls).contains(&number));
        // Another thread may be working for the one that regroups, as with asynchronous calls.
        let is_abandoned =
            call_log.is_none_or(|(user, _)| user == thread) || clock::now() - since >= self.config.heartbeat_timeout;
        let view = self.view();
        let cause = self.failure_log.lock().cause_to_regroup(&view);
        if let Some(cause) = cause.filter(|_| is_abandoned && !has_begun && !self.generations.has_entered(peer)) {
            self.declare(Failure { scope: Scope::Calls { channel, from: number }, cause });
        }
    }

    fn give_up(&self, error: TransportError) -> TransportError {
        let reason = match &error {
            TransportError::Timeout { late, .. } => {
                format!("it gave up regrouping, as {} did not come", name_ranks(late))
            }
            _ => "it had no quorum".to_owned(),
        };
        self.withhold_vote(reason);
        error
    }
}
