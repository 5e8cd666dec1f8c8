//! The transfers of a channel that have begun, and how each ends.
//!
//! A transfer's buffer is valid from [`State::post`] until the transfer is done or withdrawn. Whoever posts it sees to that.

use std::collections::VecDeque;
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use dist_core::error::{Result, TransportError};

use super::incoming::Incoming;
use super::transfer::{Envelope, MOST_FURTHER, Wish};
use super::unmatched::Unmatched;
use crate::backoff::Effort;
use crate::channel::Channel;
use crate::channel::wait::Blocked;
use crate::failure::{Cause, Scope};
use crate::tuner::Tuner;

/// The most transfers of one channel that have begun and not been waited for.
const MOST_TRANSFERS: usize = 1 << 20;

pub(super) enum Stage {
    Queued,
    /// A part of the message has moved, so it can be neither finished by another nor taken back.
    Moving,
    /// The link has all of a send.
    Flushing,
    Done(Result<Envelope, Box<TransportError>>),
}

pub(super) struct Slot {
    pub wish: Wish,
    pub stage: Stage,
    /// Later transfers have higher ones. Those of one batch have the same `batch`.
    pub serial: u64,
    pub batch: u64,
    pub moved: usize,
    /// The message travels by reference where it can.
    pub lends: bool,
    /// The tuner is timing it.
    pub is_timed: bool,
    pub has_asked_to_drain: bool,
    pub watcher: Watcher,
}

/// Who hears of a transfer's end, other than a thread that waits for it.
#[derive(Default)]
pub(super) enum Watcher {
    #[default]
    Nobody,
    /// With when the future was first polled, and how long it may take.
    Future(Waker, Instant, Duration),
    /// The request was dropped, and this is its buffer.
    Dropped(#[expect(dead_code, reason = "it only keeps the buffer alive")] Box<dyn Send>),
}

/// All that goes on with one other member, or with this rank itself. Numbers are slots.
#[derive(Default)]
pub(super) struct Peer {
    pub sends: VecDeque<usize>,
    pub flushing: Vec<usize>,
    /// The receives that name it, and have no message yet.
    pub receives: VecDeque<usize>,
    pub incoming: Option<Incoming>,
    pub unmatched: Unmatched,
    is_active: bool,
    /// A call has told the program of its loss.
    is_loss_reported: bool,
}

/// The thread that moves transfers while no caller does.
#[derive(Default)]
pub(super) struct Helper {
    pub thread: Option<JoinHandle<()>>,
    pub is_ticking: bool,
    pub is_moving: bool,
    pub is_stopped: bool,
}

#[derive(Default)]
pub(super) struct State {
    pub slots: Vec<Slot>,
    free: Vec<usize>,
    serial: u64,
    /// By rank, from its first use.
    peers: Vec<Option<Box<Peer>>>,
    /// The ranks that have had transfers since the last [`advance`](Self::advance).
    active: Vec<usize>,
    /// The receives from any rank that have no message yet, and the rank that they look at first.
    pub from_any: VecDeque<usize>,
    pub next_source: usize,
    pub unmatched_cost: usize,
    /// How many transfers are not done, and how many of those have a future.
    pub open: usize,
    pub futures: usize,
    /// Rises with each piece that moves, and each transfer that ends.
    pub moves: u64,
    /// Whether any transfer has ever failed.
    pub has_failures: bool,
    /// To be woken or dropped once the lock is released.
    pub ended: Vec<Watcher>,
    pub tuner: Tuner,
    /// The sends that the tuner is timing together, and its choice for them.
    pub timed: (usize, bool),
    /// How many threads are waiting, and a count of waits.
    pub waiters: usize,
    pub waits: u64,
    pub helper: Helper,
}

impl State {
    #[inline]
    pub(super) fn peer(&mut self, rank: usize) -> &mut Peer {
        if rank >= self.peers.len() {
            self.peers.resize_with(rank + 1, || None);
        }
        self.peers[rank].get_or_insert_default()
    }

    #[inline]
    pub(super) fn known_peer(&self, rank: usize) -> Option<&Peer> {
        self.peers.get(rank)?.as_deref()
    }

    #[inline]
    pub(super) fn activate(&mut self, rank: usize) {
        if !std::mem::replace(&mut self.peer(rank).is_active, true) {
            self.active.push(rank);
        }
    }

    pub(super) fn next_batch(&self) -> u64 {
        self.serial + 1
    }

    /// Fails if the transfer cannot even begin.
    #[inline]
    pub(super) fn admit(&mut self, channel: &Channel, wish: &Wish) -> Result<()> {
        let (ranks, endpoint) = (channel.members.job_ranks(), &channel.endpoint);
        let over = |what: String| Err(TransportError::MessageLimit { rank: endpoint.rank(), what });
        if self.slots.len() - self.free.len() >= MOST_TRANSFERS {
            return over(format!("has {MOST_TRANSFERS} sends and receives under way on one communicator"));
        }
        let Some(rank) = wish.rank else { return Ok(()) };
        let Some(&peer) = ranks.get(rank) else {
            return Err(TransportError::InvalidRank { rank, world_size: ranks.len() });
        };
        if wish.len() >> endpoint.max_piece.trailing_zeros() > MOST_FURTHER {
            return over(format!("cannot have a message of {} bytes", wish.len()));
        }
        if endpoint.is_lost(peer) {
            self.peer(rank).is_loss_reported = true;
            return Err(endpoint.fail(channel.why_lost(peer)));
        }
        if wish.is_send() && channel.is_gone(peer, true) {
            return Err(endpoint.fail(channel.why_gone(peer)));
        }
        Ok(())
    }

    /// Begins a transfer that has been admitted, and gives its slot.
    #[inline]
    pub(super) fn post(&mut self, channel: &Channel, wish: Wish, batch: u64, is_blocking: bool) -> usize {
        (self.serial, self.open) = (self.serial + 1, self.open + 1);
        let (stage, serial, watcher) = (Stage::Queued, self.serial, Watcher::Nobody);
        let [lends, is_timed, has_asked_to_drain] = [false; 3];
        let new = Slot { wish, stage, serial, batch, moved: 0, lends, is_timed, has_asked_to_drain, watcher };
        let slot = self.free.pop().unwrap_or(self.slots.len());
        if slot == self.slots.len() {
            self.slots.push(new)
        } else {
            self.slots[slot] = new
        }
        match wish.rank.filter(|_| wish.is_send()) {
            Some(to) => self.post_send(channel, slot, to, is_blocking),
            None => self.post_receive(channel, slot),
        }
        slot
    }

    /// Moves what can be moved. A sleep must be preceded by a call with [`Effort::Arm`].
    #[inline]
    pub(super) fn advance(&mut self, channel: &Channel, effort: Effort) {
        if effort == Effort::Arm || channel.must_fail(1) {
            return self.advance_and_review(channel, effort);
        }
        self.move_pieces(channel, effort);
    }

    #[inline]
    fn move_pieces(&mut self, channel: &Channel, effort: Effort) {
        let mut at = 0;
        while let Some(&rank) = self.active.get(at) {
            self.send_to(channel, rank, effort);
            if self.from_any.is_empty() {
                self.receive_from(channel, rank, effort);
            }
            let peer = self.peer(rank);
            let is_receiving = peer.incoming.as_ref().is_some_and(|incoming| incoming.slot().is_some());
            peer.is_active =
                !(peer.sends.is_empty() && peer.flushing.is_empty() && peer.receives.is_empty()) || is_receiving;
            if peer.is_active { at += 1 } else { _ = self.active.swap_remove(at) }
        }
        if !self.from_any.is_empty() {
            let (first, ranks) = (self.next_source, channel.members.job_ranks().len());
            (first..ranks).chain(0..first).for_each(|rank| self.receive_from(channel, rank, effort));
        }
    }

    /// The same, and it ends the transfers that wait in vain.
    #[cold]
    pub(super) fn advance_and_review(&mut self, channel: &Channel, effort: Effort) {
        let (ranks, endpoint) = (channel.members.job_ranks(), &channel.endpoint);
        if let Err(error) = channel.check_messages() {
            return self.fail_where(channel, &error, |_| true);
        }
        // Before the attempt, since a peer may have taken a send's last bytes just before it left.
        let deaf: Vec<_> = self.active.iter().copied().filter(|&rank| channel.is_gone(ranks[rank], true)).collect();
        self.move_pieces(channel, effort);
        let others = (0..ranks.len()).filter(|&rank| rank != channel.members.rank);
        let (mut last_gone, mut has_source) = (None, false);
        for rank in if self.from_any.is_empty() { self.active.clone() } else { others.collect() } {
            let peer = ranks[rank];
            let (is_lost, is_spent) = (endpoint.is_lost(peer), channel.is_gone(peer, false));
            if !is_lost && !is_spent && !deaf.contains(&rank) {
                has_source = true;
                continue;
            }
            let cause = if is_lost { channel.why_lost(peer) } else { channel.why_gone(peer) };
            let is_in_vain = |wish: &Wish| wish.rank == Some(rank) && (is_lost || is_spent || wish.is_send());
            let mut slots = self.open_where(is_in_vain);
            if is_lost {
                self.unmatched_cost -= self.peer(rank).unmatched.clear();
                // A receive from any rank tells of each loss once.
                let is_news = !self.peer(rank).is_loss_reported && slots.is_empty();
                slots.extend(self.from_any.front().filter(|_| is_news));
                self.peer(rank).is_loss_reported |= !slots.is_empty();
            }
            if !slots.is_empty() {
                let error = endpoint.fail(cause.clone());
                slots.into_iter().for_each(|slot| self.fail(channel, slot, error.clone()));
            }
            has_source |= !is_lost && !is_spent;
            last_gone = Some(cause);
        }
        if let Some(cause) = last_gone.filter(|_| !has_source && !self.from_any.is_empty()) {
            self.fail_where(channel, &endpoint.fail(cause), |wish| wish.rank.is_none());
        }
    }

    fn open_where(&self, test: impl Fn(&Wish) -> bool) -> Vec<usize> {
        (0..self.slots.len()).filter(|&slot| !self.is_done(slot) && test(&self.slots[slot].wish)).collect()
    }

    fn fail_where(&mut self, channel: &Channel, error: &TransportError, test: impl Fn(&Wish) -> bool) {
        self.open_where(test).into_iter().for_each(|slot| self.fail(channel, slot, error.clone()));
    }

    #[inline]
    pub(super) fn is_done(&self, slot: usize) -> bool {
        matches!(self.slots[slot].stage, Stage::Done(_))
    }

    pub(super) fn has_begun(&self, slot: usize) -> bool {
        !matches!(self.slots[slot].stage, Stage::Queued)
    }

    /// Ends a transfer that is in no queue any more.
    #[inline]
    pub(super) fn finish(&mut self, slot: usize, outcome: Result<Envelope, Box<TransportError>>) {
        let own = &mut self.slots[slot];
        self.has_failures |= outcome.is_err();
        (own.stage, self.open, self.moves) = (Stage::Done(outcome), self.open - 1, self.moves + 1);
        if own.is_timed {
            self.timed.0 -= 1;
            if self.timed.0 == 0 {
                self.tuner.end();
            }
        }
        match &own.watcher {
            Watcher::Nobody => return,
            Watcher::Future(..) => self.futures -= 1,
            Watcher::Dropped(_) => self.free.push(slot),
        }
        self.ended.push(std::mem::take(&mut own.watcher));
    }

    /// Ends a transfer that is not done, whatever its peer is doing with it.
    #[cold]
    pub(super) fn fail(&mut self, channel: &Channel, slot: usize, error: TransportError) {
        let Slot { wish, lends, ref stage, .. } = self.slots[slot];
        let is_half_done = matches!(stage, Stage::Moving) || matches!(stage, Stage::Flushing) && lends;
        self.unqueue(slot);
        if let Some(rank) = wish.rank.filter(|_| is_half_done) {
            let peer = channel.members.job_ranks()[rank];
            if lends {
                channel.endpoint.link(peer, channel.lane).revoke((channel.id, slot + 1));
            }
            // Half a message can be neither finished nor taken back, so the group is of no more use.
            if !channel.endpoint.is_lost(peer) && !channel.is_gone(peer, true) {
                let reason = format!("it broke off a message: {error}");
                let cause = Cause::Aborted { rank: channel.endpoint.rank(), reason };
                channel.declare(0, Scope::Group { group: channel.members.id }, cause);
            }
        }
        self.finish(slot, Err(Box::new(error)));
    }

    /// Takes a transfer out of whichever queue it is in.
    pub(super) fn unqueue(&mut self, slot: usize) {
        let remove = |queue: &mut VecDeque<usize>| queue.iter().position(|it| *it == slot).map(|at| queue.remove(at));
        let Some(rank) = self.slots[slot].wish.rank else { return remove(&mut self.from_any).map_or((), drop) };
        let peer = self.peer(rank);
        if remove(&mut peer.receives).or_else(|| remove(&mut peer.sends)).is_none() {
            peer.flushing.retain(|it| *it != slot);
            peer.incoming.take_if(|incoming| incoming.slot() == Some(slot));
        }
    }

    /// Frees the slot of a transfer that is done.
    #[inline]
    pub(super) fn take(&mut self, slot: usize) -> Result<Envelope> {
        let Stage::Done(outcome) = std::mem::replace(&mut self.slots[slot].stage, Stage::Done(Ok(Envelope::default())))
        else {
            unreachable!("the transfer is done")
        };
        self.free.push(slot);
        outcome.map_err(|error| *error)
    }

    /// Gives a transfer up, and frees its slot.
    pub(super) fn withdraw(&mut self, channel: &Channel, slot: usize, why: &TransportError) {
        if !self.is_done(slot) {
            self.fail(channel, slot, why.clone());
        }
        drop(self.take(slot));
    }

    /// Whom those of the `slots` that are not done wait for.
    pub(super) fn blocked(&self, channel: &Channel, slots: impl Iterator<Item = usize>, any: bool) -> Vec<Blocked> {
        let (ranks, own, mut all) = (channel.members.job_ranks(), channel.endpoint.rank(), Vec::new());
        for wish in slots.filter(|&slot| !self.is_done(slot)).map(|slot| self.slots[slot].wish) {
            let is_source = |peer: &&usize| (**peer != own || ranks.len() == 1) && channel.endpoint.is_present(**peer);
            match wish.rank {
                Some(rank) => all.push(Blocked { peer: ranks[rank], sending: wish.is_send(), is_one_of_many: any }),
                None => all.extend(ranks.iter().filter(is_source).map(|&peer| Blocked {
                    peer,
                    sending: false,
                    is_one_of_many: true,
                })),
            }
        }
        // Receives first: a send waits only because its receiver waits for something.
        all.sort_by_key(|blocked| (blocked.sending, blocked.peer));
        all.dedup_by_key(|blocked| (blocked.sending, blocked.peer));
        all
    }
}
