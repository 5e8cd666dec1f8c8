//! An endpoint's part in the agreement on generations: feeding the state machine, and carrying out what it says.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::time::Instant;

use parking_lot::Mutex;

use super::endpoint::Endpoint;
use super::failure::Failure;
use super::monitor::Chore;
use super::notice::Notice;
use crate::agreement::{Action, Agreement, Applicant, Message, View};
use crate::launcher::Report;
use crate::membership::Change;

pub(super) struct Succession {
    state: Mutex<State>,
    /// Held while actions are carried out, which keeps them in order with `state` unlocked.
    courier: Mutex<()>,
    /// Held for the length of a `regroup`.
    pub turn: Mutex<()>,
    /// The thread that waits for the other members, and since when.
    pub waiter: Mutex<Option<(usize, Instant)>>,
    /// The generation whose regrouping has waited in vain for word that would give it a quorum.
    pub no_quorum_in: Mutex<Option<u64>>,
}

struct State {
    agreement: Agreement,
    /// The endpoint's count of troubles when the agreement last heard of them.
    troubles_seen: u64,
    /// The agreement's view, once the peers are ready for it, and how many changes came before.
    installed: (Arc<View>, usize),
    applicants: VecDeque<Applicant>,
    /// An application may come after another member's has been granted.
    admitted: HashSet<[u8; 16]>,
}

impl Succession {
    pub(super) fn new(rank: usize, view: Arc<View>) -> Self {
        let agreement = Agreement::new(rank, Arc::clone(&view));
        let (applicants, admitted) = Default::default();
        let state = State { agreement, troubles_seen: 0, installed: (view, 0), applicants, admitted };
        let (courier, turn, waiter, no_quorum_in) = Default::default();
        Self { state: Mutex::new(state), courier, turn, waiter, no_quorum_in }
    }

    pub(super) fn installed(&self) -> (Arc<View>, usize) {
        self.state.lock().installed.clone()
    }

    pub(super) fn applicants(&self) -> Vec<Applicant> {
        self.state.lock().applicants.iter().cloned().collect()
    }

    /// Whether a process waits to join, or a member is regrouping.
    pub(super) fn is_wanted(&self) -> bool {
        let state = self.state.lock();
        !state.applicants.is_empty() || state.agreement.has_begun()
    }

    pub(super) fn has_entered(&self, rank: usize) -> bool {
        self.state.lock().agreement.has_entered(rank)
    }

    pub(super) fn stop(&self) {
        self.state.lock().agreement.stop();
    }
}

impl Endpoint {
    pub(crate) fn view(&self) -> Arc<View> {
        self.succession.installed().0
    }

    pub(crate) fn add_applicant(&self, applicant: Applicant) {
        let mut state = self.succession.state.lock();
        if !state.admitted.contains(&applicant.token) {
            state.applicants.push_back(applicant);
        }
        drop(state);
        self.news.notify();
    }

    pub(crate) fn has_applicant(&self, token: [u8; 16]) -> bool {
        self.succession.state.lock().applicants.iter().any(|applicant| applicant.token == token)
    }

    pub(crate) fn remove_applicant(&self, token: [u8; 16]) {
        self.succession.state.lock().applicants.retain(|applicant| applicant.token != token);
    }

    /// Tells the agreement who is lost, lets `input` use it, and carries out what follows.
    pub(super) fn agree<T>(&self, input: impl FnOnce(&mut Agreement) -> T) -> T {
        let mut state = self.succession.state.lock();
        let troubles = self.trouble_count.load(Acquire);
        if self.is_lost(self.rank()) {
            state.agreement.stop();
        } else if std::mem::replace(&mut state.troubles_seen, troubles) != troubles {
            let mut absent = state.agreement.view().ranks.clone();
            absent.retain(|&rank| !self.is_present(rank));
            let mut left = absent.clone();
            left.retain(|&rank| self.has_departed(rank));
            state.agreement.suspect(&absent, &left);
        }
        let result = input(&mut state.agreement);
        drop(state);
        // If another thread is the courier, it looks again after it lets go.
        while self.succession.state.lock().agreement.has_actions() {
            let Some(_courier) = self.succession.courier.try_lock() else { break };
            let next = || self.succession.state.lock().agreement.next_action();
            std::iter::from_fn(next).for_each(|action| self.carry_out(action));
        }
        result
    }

    fn carry_out(&self, action: Action) {
        match action {
            Action::Send(peer, message @ Message::Shun {}) => {
                self.tell(peer, &Notice::Agreement { message });
                if let Err(error) = self.record_shun(peer) {
                    self.withhold_vote(format!("it could not tell rank {peer} of its vote: {error}"));
                }
            }
            Action::Send(peer, message) => self.tell(peer, &Notice::Agreement { message }),
            // The launcher will vouch for this rank's votes after its death, so it must know of each.
            Action::Vote(generation) => {
                if self.config.exits_fd.is_some() && !(Report::Votes { generation }).send(&self.config) {
                    self.withhold_vote("it could not tell its launcher of its vote".to_owned());
                }
            }
            Action::Install(view) => self.install(view),
            Action::Excluded(by) => self.record(Failure::lost(self.rank(), format!("rank {by} went on without it"))),
        }
    }

    /// This rank has entered, so it must not be left looking as if it would still vote.
    pub(super) fn withhold_vote(&self, reason: String) {
        self.succession.stop();
        self.declare(Failure::lost(self.rank(), reason));
    }

    fn install(&self, view: Arc<View>) {
        let roster = Arc::new(self.roster().with(&view));
        *self.roster.lock() = Arc::clone(&roster);
        // Word of why a rank is gone may still be on its way, and its own goodbye is the one to believe.
        for &rank in self.view().ranks.iter().filter(|&&rank| !view.contains(rank)) {
            self.peers[rank].is_retired.store(true, Release);
        }
        let mut troubles = self.troubles.lock();
        let changes_before = troubles.changes.len();
        troubles.failures_before = troubles.failures.len();
        for (rank, _) in view.arrivals() {
            troubles.changes.push(Change::Joined { rank });
            let cause = troubles.cause_of_loss(rank).filter(|_| !self.is_present(rank));
            troubles.changes.extend(cause.map(|cause| Change::Left { rank, cause: cause.into() }));
        }
        self.known_ranks.store(view.next_rank, SeqCst);
        drop(troubles);
        self.monitor.with_fabric(|fabric| fabric.install(&view, &roster));
        self.monitor.add_chore(Chore::Generation);

        let State { installed, applicants, admitted, troubles_seen, .. } = &mut *self.succession.state.lock();
        admitted.extend(view.newcomers.iter().map(|newcomer| newcomer.token));
        applicants.retain(|applicant| !admitted.contains(&applicant.token));
        // A newcomer may be known to be lost already.
        (*installed, *troubles_seen) = ((view, changes_before), 0);
        self.news.notify();
    }
}
