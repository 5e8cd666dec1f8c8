//! Finding that ranks wait for each other in a cycle.
//!
//! A call that has waited a second starts a *search*: its rank asks itself what it waits for, then the ranks that it
//! waits for, and so on. Background threads ask and answer, so the call is not held up. `wait_graph` reads the answers.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use dist_core::log::warn;
use dist_core::process::program_at_rest;
use parking_lot::Mutex;

use super::Endpoint;
use super::waits::{BlockedCall, MAILBOXES};
use crate::control::message::ControlMessage;
use crate::failure::{Cause, Failure, Scope};
use crate::lane::Lane;
use crate::wait_graph::{self, Cycle, RankState, WaitGraph, WaitState};

/// The least time between the starts of two searches of one rank.
const SEARCH_GAP: Duration = Duration::from_millis(300);

#[derive(Default)]
pub(crate) struct DeadlockSearch(Mutex<State>);

#[derive(Default)]
struct State {
    /// The latest search's number, its start, and the answers that it has and lacks.
    number: u64,
    began: Option<Instant>,
    answers: WaitGraph,
    awaited: BTreeSet<usize>,
    /// The last search showed a cycle, so this one also asks about threads, which costs more.
    is_suspicious: bool,
    /// The last search, if it asked about threads too.
    earlier: Option<WaitGraph>,
    printed: String,
}

impl Endpoint {
    /// Starts a search if `is_due` or the last one calls for another. Gives whether it did.
    pub(crate) fn search(&self, is_due: bool) -> bool {
        let mut state = self.search.0.lock();
        if !is_due && !state.is_suspicious || state.began.is_some_and(|began| began.elapsed() < SEARCH_GAP) {
            return false;
        }
        (state.number, state.began) = (state.number + 1, Some(Instant::now()));
        (state.answers, state.awaited) = (WaitGraph::new(), BTreeSet::from([self.rank()]));
        let question = ControlMessage::AskWaits { search: state.number, with_threads: state.is_suspicious };
        drop(state);
        self.send_control(self.rank(), &question);
        true
    }

    pub(crate) fn rank_state(&self, with_threads: bool) -> RankState {
        let (calls, blocked_calls) = (self.call_logs.lock().collective_calls(), self.waits.blocked_calls.lock());
        // A send or receive with a timeout of its own ends by itself, and harms nothing.
        let waits =
            blocked_calls.iter().filter(|blocked_call| !blocked_call.timed || blocked_call.call_log.is_collective());
        let state_of = |blocked_call: &BlockedCall| WaitState {
            id: blocked_call.id,
            peer: blocked_call.peer,
            call: blocked_call.call_and_line(),
            is_listener: blocked_call.is_listener(calls),
        };
        let waits: Vec<_> = waits.map(state_of).collect();
        let tried_at = blocked_calls.iter().map(|blocked_call| blocked_call.sleeps_at).min().unwrap_or(0);
        let mut in_calls = self.waits.awaiting();
        in_calls.extend(
            blocked_calls.iter().filter(|blocked_call| !blocked_call.timed).map(|blocked_call| blocked_call.thread),
        );
        drop(blocked_calls);
        if waits.is_empty() {
            return RankState::default();
        }
        let link_state = |peer| Some(self.existing_link(peer, Lane::Bulk)?.state(peer));
        let links = self.others().filter_map(link_state).collect();
        // Any rank may make an RPC agent run a handler.
        let may_be_woken = self.waits.busy.load(SeqCst) > 0 || MAILBOXES.load(SeqCst) > 0;
        let threads = (with_threads && !may_be_woken).then(|| program_at_rest(&in_calls)).flatten();
        let signal = self.signal(Lane::Bulk);
        signal.notify();
        RankState { waits, links, tried_at, woken_at: signal.count(), threads }
    }

    pub(crate) fn take_rank_state(&self, search: u64, peer: usize, answer: RankState) {
        let mut state = self.search.0.lock();
        if search != state.number || !state.awaited.remove(&peer) {
            return;
        }
        let mut next = Vec::from_iter(answer.waits.iter().map(|wait| wait.peer));
        state.answers.insert(peer, answer);
        next.retain(|&rank| {
            let is_new = self.ranks().contains(&rank) && !state.answers.contains_key(&rank);
            is_new && self.is_present(rank) && state.awaited.insert(rank)
        });
        if !state.awaited.is_empty() {
            let question = ControlMessage::AskWaits { search, with_threads: state.is_suspicious };
            drop(state);
            return next.into_iter().for_each(|rank| self.send_control(rank, &question));
        }
        let answers = std::mem::take(&mut state.answers);
        let Some(earlier) = state.earlier.take() else {
            let was_suspicious = std::mem::replace(&mut state.is_suspicious, wait_graph::has_cycle(&answers));
            state.earlier = (was_suspicious && state.is_suspicious).then_some(answers);
            return;
        };
        state.is_suspicious = false;
        drop(state);
        match wait_graph::find_deadlock(&earlier, &answers) {
            Some(Cycle { ranks, cycle, is_proved: true }) => {
                self.declare(Failure { scope: Scope::Job, cause: Cause::Deadlock { ranks, cycle } });
            }
            Some(Cycle { ranks, cycle, .. }) => {
                let message = ControlMessage::Cycle { cycle };
                let others = ranks.into_iter().filter(|&rank| rank != self.rank());
                others.chain([self.rank()]).for_each(|rank| self.send_control(rank, &message));
            }
            None => {}
        }
    }

    pub(crate) fn print_cycle_once(&self, cycle: String) {
        let text = format!("rank {} sees a deadlock, and waits on in case another thread ends it:{cycle}", self.rank());
        if std::mem::replace(&mut self.search.0.lock().printed, cycle.clone()) != cycle {
            warn(&text);
        }
    }
}
