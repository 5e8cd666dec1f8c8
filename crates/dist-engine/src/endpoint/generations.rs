//! An endpoint's part in the agreement on generations: feeding the state machine, and carrying out what it says.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::time::Instant;

use dist_core::distrun::Report;
use dist_core::membership::{Change, JoinRequest, View};
use parking_lot::Mutex;

use super::Endpoint;
use super::monitor_handle::MonitorTask;
use crate::agreement::{Action, Agreement, Message};
use crate::control::message::ControlMessage;
use crate::failure::Failure;

pub(crate) struct Generations {
    state: Mutex<State>,
    /// Held while actions are carried out, which keeps them in order with `state` unlocked.
    acting: Mutex<()>,
    /// Held for the length of a `regroup`.
    pub turn: Mutex<()>,
    /// The thread that waits for the other members, and since when.
    pub waiter: Mutex<Option<(usize, Instant)>>,
    /// The generation whose regrouping has waited in vain for word that would give it a quorum.
    pub no_quorum_in: Mutex<Option<u64>>,
}

struct State {
    agreement: Agreement,
    /// The endpoint's `log_version` when the agreement last heard of them.
    version_seen: u64,
    /// The agreement's view, once the peers are ready for it, and how many changes came before.
    installed: (Arc<View>, usize),
    join_requests: VecDeque<JoinRequest>,
    /// An application may come after another member's has been granted.
    admitted: HashSet<[u8; 16]>,
}

impl Generations {
    pub(crate) fn new(rank: usize, view: Arc<View>) -> Self {
        let agreement = Agreement::new(rank, Arc::clone(&view));
        let (join_requests, admitted) = Default::default();
        let state = State { agreement, version_seen: 0, installed: (view, 0), join_requests, admitted };
        let (acting, turn, waiter, no_quorum_in) = Default::default();
        Self { state: Mutex::new(state), acting, turn, waiter, no_quorum_in }
    }

    pub(crate) fn installed(&self) -> (Arc<View>, usize) {
        self.state.lock().installed.clone()
    }

    pub(crate) fn join_requests(&self) -> Vec<JoinRequest> {
        self.state.lock().join_requests.iter().cloned().collect()
    }

    /// Whether a process waits to join, or a member is regrouping.
    pub(crate) fn is_wanted(&self) -> bool {
        let state = self.state.lock();
        !state.join_requests.is_empty() || state.agreement.has_begun()
    }

    /// Whether a member is regrouping.
    pub(crate) fn has_begun(&self) -> bool {
        self.state.lock().agreement.has_begun()
    }

    pub(crate) fn has_entered(&self, rank: usize) -> bool {
        self.state.lock().agreement.has_entered(rank)
    }

    pub(crate) fn stop(&self) {
        self.state.lock().agreement.stop();
    }
}

impl Endpoint {
    pub fn view(&self) -> Arc<View> {
        self.generations.installed().0
    }

    pub fn add_join_request(&self, join_request: JoinRequest) {
        let mut state = self.generations.state.lock();
        if !state.admitted.contains(&join_request.token) {
            state.join_requests.push_back(join_request);
        }
        drop(state);
        self.control_events.notify();
    }

    pub fn has_join_request(&self, token: [u8; 16]) -> bool {
        self.generations.state.lock().join_requests.iter().any(|join_request| join_request.token == token)
    }

    pub fn remove_join_request(&self, token: [u8; 16]) {
        self.generations.state.lock().join_requests.retain(|join_request| join_request.token != token);
    }

    /// Tells the agreement who is lost, lets `input` use it, and carries out what follows.
    pub(crate) fn agree<T>(&self, input: impl FnOnce(&mut Agreement) -> T) -> T {
        let mut state = self.generations.state.lock();
        let failure_log = self.log_version.load(Acquire);
        if self.is_lost(self.rank()) {
            state.agreement.stop();
        } else if std::mem::replace(&mut state.version_seen, failure_log) != failure_log {
            let mut absent = state.agreement.view().ranks.clone();
            absent.retain(|&rank| !self.is_present(rank));
            let mut left = absent.clone();
            left.retain(|&rank| self.has_departed(rank));
            state.agreement.suspect(&absent, &left);
        }
        let result = input(&mut state.agreement);
        drop(state);
        // If another thread is carrying them out, it looks again after it lets go.
        while self.generations.state.lock().agreement.has_actions() {
            let Some(_acting) = self.generations.acting.try_lock() else { break };
            let next = || self.generations.state.lock().agreement.next_action();
            std::iter::from_fn(next).for_each(|action| self.carry_out(action));
        }
        result
    }

    fn carry_out(&self, action: Action) {
        match action {
            Action::Send(peer, message @ Message::Exclude) => {
                self.send_control(peer, &ControlMessage::Agreement { message });
                if let Err(error) = self.record_exclusion(peer) {
                    self.withhold_vote(format!("it could not tell rank {peer} of its vote: {error}"));
                }
            }
            Action::Send(peer, message) => self.send_control(peer, &ControlMessage::Agreement { message }),
            // The launcher will vouch for this rank's votes after its death, so it must know of each.
            Action::Vote(generation) => {
                if self.config.exits_fd.is_some() && !(Report::Votes { generation }).send(&self.config) {
                    self.withhold_vote("it could not tell its launcher of its vote".to_owned());
                }
            }
            Action::Install(view) => self.install(view),
            Action::Excluded(by) => {
                self.record_failure(Failure::lost(self.rank(), format!("rank {by} went on without it")))
            }
        }
    }

    /// This rank has entered, so it must not be left looking as if it would still vote.
    pub(crate) fn withhold_vote(&self, reason: String) {
        self.generations.stop();
        self.declare(Failure::lost(self.rank(), reason));
    }

    fn install(&self, view: Arc<View>) {
        let topology = Arc::new(self.topology().with(&view));
        *self.topology.lock() = Arc::clone(&topology);
        // Word of why a rank is gone may still be on its way, and its own goodbye is the one to believe.
        for &rank in self.view().ranks.iter().filter(|&&rank| !view.contains(rank)) {
            self.peers[rank].is_retired.store(true, Release);
        }
        let mut failure_log = self.failure_log.lock();
        let changes_before = failure_log.changes.len();
        failure_log.failures_before = failure_log.failures.len();
        for (rank, _) in view.joiner_ranks() {
            failure_log.changes.push(Change::Joined { rank });
            let cause = failure_log.cause_of_loss(rank).filter(|_| !self.is_present(rank));
            failure_log.changes.extend(cause.map(|cause| Change::Left { rank, cause: cause.into() }));
        }
        self.known_ranks.store(view.next_rank, SeqCst);
        drop(failure_log);
        self.monitor.with_fabric(|fabric| fabric.install(&view, &topology));
        self.monitor.add_task(MonitorTask::Generation);
        self.tell_of_closed_mailboxes(&view);

        let State { installed, join_requests, admitted, version_seen, .. } = &mut *self.generations.state.lock();
        admitted.extend(view.joiners.iter().map(|joiner| joiner.token));
        join_requests.retain(|join_request| !admitted.contains(&join_request.token));
        // A joiner may be known to be lost already.
        (*installed, *version_seen) = ((view, changes_before), 0);
        self.wake_all();
    }

    /// Joiners would wait for those in vain.
    fn tell_of_closed_mailboxes(&self, view: &View) {
        for &id in self.job_mailboxes.lock().iter() {
            let Some(tail) = self.call_logs.lock().get_closed(id).map(|closed| closed.tail.clone()) else { continue };
            let message = ControlMessage::Tail { tail, closed_after: Some(0) };
            view.joiner_ranks().for_each(|(rank, _)| self.send_control(rank, &message));
        }
    }
}
