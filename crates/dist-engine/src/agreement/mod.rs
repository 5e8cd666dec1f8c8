//! How the members of one generation agree on the next. This is plain state: no I/O, no clock and no lock.
//!
//! It is one instance of Paxos for each generation, run among that generation's members, with the quorums of dynamic
//! linear voting. A member that is suspected once stays so, and is not listened to again.
//!
//! ```text
//! every member    Promise  to all: its suspects and its last vote; again whenever it has more suspects
//! the lowest      Propose  once all unsuspected members have the same suspects, and are a quorum
//! every member    Exclude  to each suspect, and only then
//!                 Accept   to the lowest
//! the lowest      Decided  to all, once every unsuspected member has accepted
//! ```
//!
//! The number of suspects is the ballot. The proposal is the latest vote of any member, or else the unsuspected members
//! and the processes that have asked them to join.
//!
//! A quorum is more than half of the members, or half with the lowest, not counting those that have certainly ended.
//! Such a rank may have helped another group to decide before it ended. So its end counts only for a member that it
//! never excluded. Then any two sets that decide have a member in common.

mod message;
#[cfg(all(test, not(loom)))]
mod model;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use dist_core::config::MAX_RANKS;
use dist_core::membership::{JoinRequest, View};

pub(crate) use message::Message;
use message::{Promise, Vote};

/// What the driver must do, in this order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Action {
    Send(usize, Message),
    /// This rank is about to vote for the generation.
    Vote(u64),
    Install(Arc<View>),
    /// That rank has gone on without this one.
    Excluded(usize),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Agreement {
    rank: usize,
    view: Arc<View>,
    suspects: BTreeSet<usize>,
    /// The suspects that have been told, and the ranks that have told this one.
    excluded: BTreeSet<usize>,
    excluded_by: BTreeSet<usize>,
    round: Round,
    /// Promises from members that are in the next generation already.
    early: BTreeMap<usize, Arc<Promise>>,
    has_stopped: bool,
    actions: VecDeque<Action>,
}

/// What lasts for one generation.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Round {
    /// Set once this rank has entered.
    join_requests: Option<Vec<JoinRequest>>,
    exited: BTreeSet<usize>,
    vote: Option<Vote>,
    /// Each member's latest, this rank's too.
    promises: BTreeMap<usize, Arc<Promise>>,
    /// On the lowest member, those that have accepted its vote.
    accepted: BTreeSet<usize>,
}

impl Agreement {
    pub(crate) fn new(rank: usize, view: Arc<View>) -> Self {
        let (suspects, excluded, excluded_by, round, early, actions) = Default::default();
        Self { rank, view, suspects, excluded, excluded_by, round, early, has_stopped: false, actions }
    }

    pub(crate) fn view(&self) -> &Arc<View> {
        &self.view
    }

    pub(crate) fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub(crate) fn has_actions(&self) -> bool {
        !self.actions.is_empty()
    }

    /// Whether some member has entered.
    pub(crate) fn has_begun(&self) -> bool {
        !self.round.promises.is_empty()
    }

    pub(crate) fn has_entered(&self, rank: usize) -> bool {
        self.round.promises.contains_key(&rank)
    }

    /// The unsuspected members that have not entered.
    pub(crate) fn absent(&self) -> Vec<usize> {
        self.trusted().filter(|&rank| !self.has_entered(rank)).collect()
    }

    pub(crate) fn suspects(&self) -> impl Iterator<Item = usize> {
        self.suspects.iter().copied()
    }

    pub(crate) fn trusted(&self) -> impl Iterator<Item = usize> {
        self.view.ranks.iter().copied().filter(|rank| !self.suspects.contains(rank))
    }

    /// Whether the unsuspected members, less `without`, may decide.
    pub(crate) fn has_quorum(&self, without: &[usize]) -> bool {
        let present: BTreeSet<usize> = self.trusted().filter(|rank| !without.contains(rank)).collect();
        let reported =
            present.iter().filter_map(|rank| self.round.promises.get(rank)).flat_map(|promise| &promise.exited);
        let exited: BTreeSet<usize> = reported.chain(&self.round.exited).copied().collect();
        let counted = || self.view.ranks.iter().filter(|rank| present.contains(rank) || !exited.contains(rank));
        let (twice, all) = (2 * present.len(), counted().count());
        twice > all || twice == all && counted().next().is_some_and(|lowest| present.contains(lowest))
    }

    /// This rank's program wants the next generation, and knows of these processes that want to join.
    pub(crate) fn enter(&mut self, join_requests: Vec<JoinRequest>) {
        self.round.join_requests.get_or_insert(join_requests);
        self.advance();
    }

    /// These ranks are lost or have left. Of those in `exited`, this rank has heard all that they ever said, or knows
    /// that they never voted in this generation.
    pub(crate) fn suspect(&mut self, ranks: &[usize], exited: &[usize]) {
        self.add_suspects(ranks);
        let counts = |rank: &&usize| self.suspects.contains(rank) && !self.excluded_by.contains(rank);
        self.round.exited.extend(exited.iter().filter(counts));
        self.advance();
    }

    /// This rank takes no more part. What it has not yet said stays unsaid.
    pub(crate) fn stop(&mut self) {
        self.has_stopped = true;
        self.actions.clear();
    }

    pub(crate) fn receive(&mut self, from: usize, message: Message) {
        let now = self.view.generation;
        let is_trusted = self.view.contains(from) && !self.suspects.contains(&from);
        match message {
            _ if self.has_stopped => {}
            // A decision is a fact, whoever tells of it.
            Message::Decided { view } if view.generation <= now || !view.is_sound() => {}
            Message::Decided { view } if !view.contains(self.rank) => self.be_excluded(from),
            Message::Decided { view } if self.follows(&view) => {
                // The lowest member has changed, so others may wait for this rank in a ballot that it now drops.
                if self.trusted().next() != Some(from) {
                    self.send_to_trusted(&Message::Decided { view: Arc::clone(&view) });
                }
                self.install(view);
            }
            Message::Exclude if is_trusted || from >= self.view.next_rank => self.be_excluded(from),
            Message::Exclude if self.view.contains(from) => _ = self.excluded_by.insert(from),
            Message::Promise { generation, .. } if generation < now => {
                self.actions.push_back(Action::Send(from, Message::Decided { view: Arc::clone(&self.view) }));
            }
            Message::Promise { generation, promise } if generation == now + 1 => _ = self.early.insert(from, promise),
            Message::Promise { generation, promise } if generation == now => self.take_promise(from, promise),
            // A proposal for fewer suspects is out of date: this rank's promise is on its way, and brings another.
            Message::Propose { generation, vote }
                if generation == now
                    && is_trusted
                    && vote.ballot == self.suspects.len()
                    && self.follows(&vote.view) =>
            {
                self.cast(vote);
                self.actions.push_back(Action::Send(from, Message::Accept { generation, ballot: self.suspects.len() }));
            }
            Message::Accept { generation, ballot } if generation == now && ballot == self.suspects.len() => {
                self.round.accepted.insert(from);
            }
            _ => {}
        }
        self.advance();
    }

    /// Whether a view can be the next.
    fn follows(&self, view: &View) -> bool {
        let is_known = |&rank: &usize| self.view.contains(rank) || rank >= self.view.next_rank;
        view.generation == self.view.generation + 1
            && view.next_rank == self.view.next_rank + view.joiners.len()
            && view.is_sound()
            && view.ranks.iter().all(is_known)
    }

    fn take_promise(&mut self, from: usize, promise: Arc<Promise>) {
        let is_sound = promise.vote.as_ref().is_none_or(|vote| self.follows(&vote.view));
        if is_sound && self.view.contains(from) && !self.suspects.contains(&from) {
            self.add_suspects(&promise.suspects);
            self.round.promises.insert(from, promise);
        }
    }

    fn add_suspects(&mut self, ranks: &[usize]) {
        self.suspects.extend(ranks.iter().filter(|&&rank| rank != self.rank && self.view.contains(rank)));
    }

    /// Does whatever the state now calls for.
    fn advance(&mut self) {
        if self.has_stopped || self.round.join_requests.is_none() {
            return;
        }
        self.publish_promise();
        let ballot = self.suspects.len();
        // The others' suspects are among this rank's, so as many are the same.
        let agrees = |rank| self.round.promises.get(&rank).is_some_and(|promise| promise.suspects.len() == ballot);
        if self.trusted().next() != Some(self.rank) || !self.trusted().all(agrees) || !self.has_quorum(&[]) {
            return;
        }
        let vote = match self.round.vote.clone().filter(|vote| vote.ballot == ballot) {
            Some(vote) => vote,
            None => self.propose(ballot),
        };
        if self.trusted().all(|rank| self.round.accepted.contains(&rank)) {
            let others = self.view.ranks.iter().filter(|&&rank| rank != self.rank);
            let decided = Message::Decided { view: Arc::clone(&vote.view) };
            self.actions.extend(others.map(|&rank| Action::Send(rank, decided.clone())));
            self.install(vote.view);
        }
    }

    fn publish_promise(&mut self) {
        let Round { join_requests, exited, vote, promises, .. } = &self.round;
        let is_current =
            |own: &Arc<Promise>| (own.suspects.len(), own.exited.len()) == (self.suspects.len(), exited.len());
        if promises.get(&self.rank).is_some_and(is_current) {
            return;
        }
        let promise = Arc::new(Promise {
            suspects: self.suspects().collect(),
            exited: exited.iter().copied().collect(),
            join_requests: join_requests.clone().unwrap_or_default(),
            vote: vote.clone(),
        });
        self.round.promises.insert(self.rank, Arc::clone(&promise));
        self.send_to_trusted(&Message::Promise { generation: self.view.generation, promise });
    }

    fn propose(&mut self, ballot: usize) -> Vote {
        let promises = || self.trusted().filter_map(|rank| self.round.promises.get(&rank));
        let latest = promises().filter_map(|promise| promise.vote.as_ref()).max_by_key(|vote| vote.ballot);
        let view = latest.map(|vote| Arc::clone(&vote.view)).unwrap_or_else(|| {
            let mut seen = BTreeSet::new();
            let join_requests =
                promises().flat_map(|promise| &promise.join_requests).filter(|one| seen.insert(one.token));
            // The members must keep a quorum even if every joiner turns out to be dead.
            let room = self.trusted().count().min(MAX_RANKS - self.view.next_rank);
            let joiners: Vec<_> = join_requests.take(room).cloned().collect();
            let next_rank = self.view.next_rank + joiners.len();
            let ranks = self.trusted().chain(self.view.next_rank..next_rank).collect();
            Arc::new(View { generation: self.view.generation + 1, ranks, joiners, next_rank })
        });
        let vote = Vote { ballot, view };
        self.cast(vote.clone());
        self.round.accepted = BTreeSet::from([self.rank]);
        self.send_to_trusted(&Message::Propose { generation: self.view.generation, vote: vote.clone() });
        vote
    }

    fn cast(&mut self, vote: Vote) {
        let untold = self.suspects.iter().filter(|&&rank| self.excluded.insert(rank));
        self.actions.extend(untold.map(|&rank| Action::Send(rank, Message::Exclude)));
        self.actions.push_back(Action::Vote(vote.view.generation));
        self.round.vote = Some(vote);
    }

    fn send_to_trusted(&mut self, message: &Message) {
        let others: Vec<usize> = self.trusted().filter(|&rank| rank != self.rank).collect();
        self.actions.extend(others.into_iter().map(|rank| Action::Send(rank, message.clone())));
    }

    fn install(&mut self, view: Arc<View>) {
        for ranks in [&mut self.suspects, &mut self.excluded, &mut self.excluded_by] {
            ranks.retain(|&rank| view.contains(rank));
        }
        (self.view, self.round) = (Arc::clone(&view), Round::default());
        self.actions.push_back(Action::Install(view));
        std::mem::take(&mut self.early).into_iter().for_each(|(from, promise)| self.take_promise(from, promise));
    }

    fn be_excluded(&mut self, by: usize) {
        self.has_stopped = true;
        self.actions.push_back(Action::Excluded(by));
    }
}
