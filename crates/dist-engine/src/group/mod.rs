//! A fixed list of ranks, and the channels that it opens.

pub(crate) mod changes;
mod regroup;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use dist_core::config::{Config, MAX_RANKS};
use dist_core::error::{Result, TransportError};
use dist_core::membership::Membership;
use parking_lot::Mutex;

use crate::call_log::Signature;
use crate::channel::Channel;
use crate::channel::mailbox::{Mailbox, Reach};
use crate::channel::messages::{Messages, Transfer};
use crate::channel::sequence::Sequence;
use crate::creation::Origin;
use crate::endpoint::leaving::LeaveGuard;
use crate::endpoint::waits::{Awaiting, Busy};
use crate::endpoint::{Counters, Endpoint};
use crate::failure::{Cause, Failure, Scope};
use crate::lane::Lane;
use crate::members::{Kind, Members};
use crate::timeline::Event;
use crate::{Changes, ids, mix};

impl Members {
    fn sequence(self: &Arc<Self>, describe: fn(Signature) -> String) -> Sequence {
        Sequence::new(Channel::open(self, self.next_id(Kind::Sequence as u64), Lane::Bulk, Some(describe)))
    }

    fn messages(self: &Arc<Self>) -> Messages {
        Messages::new(Channel::open(self, self.next_id(Kind::Messages as u64), Lane::Bulk, None))
    }
}

/// One rank's handle on a group. Ranks are numbered within the group.
#[derive(Clone)]
pub struct Group(Arc<Inner>);

struct Inner {
    members: Arc<Members>,
    /// The channels behind `Backend`'s own methods.
    messages: Messages,
    barrier: Mutex<Sequence>,
}

impl Group {
    /// The first group of all ranks that this one is in.
    pub fn world(leave_guard: LeaveGuard) -> Self {
        let view = leave_guard.0.view();
        // The ranks without which the job has started count as having left.
        let before = if view.generation == 0 { (0..view.next_rank).collect() } else { view.survivors().to_vec() };
        Self::current(Arc::new(leave_guard), &before)
    }

    /// The group of the generation that the job is now in, with what has changed since the ranks were `before`.
    pub(crate) fn successor(&self, before: &[usize]) -> Self {
        Self::current(Arc::clone(&self.members().leave_guard), before)
    }

    fn current(leave_guard: Arc<LeaveGuard>, before: &[usize]) -> Self {
        let (view, changes_before) = leave_guard.0.generations.installed();
        let mut membership = Membership::new(view.generation, view.ranks.clone());
        membership.left.extend(before.iter().filter(|&&rank| !view.contains(rank)));
        membership.joined.extend(view.ranks.iter().filter(|rank| before.binary_search(rank).is_err()));
        // Every channel's id comes from this one, so no generation takes another's bytes.
        Self::new(Members::new(leave_guard, view.generation, membership, changes_before))
    }

    /// `ranks` must have none twice.
    pub fn sub_group(&self, ranks: &[usize], origin: Option<Origin>) -> Result<Self> {
        let parent = self.members();
        match ranks.iter().max() {
            None => return Err(TransportError::InvalidWorldSize { world_size: 0, max: MAX_RANKS }),
            Some(&rank) if rank >= self.size() => {
                return Err(TransportError::InvalidRank { rank, world_size: self.size() });
            }
            Some(_) => {}
        }
        if !ranks.contains(&parent.rank) {
            return Err(TransportError::NotAMember { rank: parent.rank });
        }
        let id = parent.id_for(ranks.iter().fold(Kind::SubGroup as u64, |hash, &rank| mix(hash, rank as u64)), origin);
        let ranks = ranks.iter().map(|&rank| parent.job_ranks()[rank]).collect();
        let membership = Membership::new(parent.membership.generation, ranks);
        Ok(Self::new(Members::new(Arc::clone(&parent.leave_guard), id, membership, parent.changes_before)))
    }

    fn new(members: Arc<Members>) -> Self {
        let barrier = Mutex::new(members.sequence(|_| "barrier".to_owned()));
        Self(Arc::new(Inner { messages: members.messages(), barrier, members }))
    }

    #[inline]
    fn members(&self) -> &Arc<Members> {
        &self.0.members
    }

    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.members().endpoint
    }

    /// This rank's number.
    #[inline]
    pub fn rank(&self) -> usize {
        self.members().rank
    }

    /// How many members there are.
    #[inline]
    pub fn size(&self) -> usize {
        self.members().job_ranks().len()
    }

    /// A member's number in the whole job.
    pub fn job_rank(&self, rank: usize) -> usize {
        self.members().job_ranks()[rank]
    }

    pub fn membership(&self) -> &Membership {
        &self.members().membership
    }

    /// Whether it is a generation of the job, and not a sub-group.
    pub fn is_whole_job(&self) -> bool {
        self.members().id == self.membership().generation
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.0.messages.channel().must_fail(1)
    }

    pub fn changes(&self) -> Changes {
        Changes { endpoint: Arc::clone(self.endpoint()), seen: self.members().changes_before }
    }

    /// A random number that is the same in every group and generation of the job, and on the ranks that join it.
    pub fn job_id(&self) -> u64 {
        self.endpoint().topology().job_id
    }

    /// This rank's settings.
    pub fn config(&self) -> &Config {
        &self.endpoint().config
    }

    /// Each member's host, numbered from 0 in order of appearance.
    pub fn hosts(&self) -> &[usize] {
        &self.members().hosts
    }

    /// Whether every pair of members talks over shared memory.
    pub fn all_shared_memory(&self) -> bool {
        self.members().all_shared_memory
    }

    /// Whether this rank talks to some member over shared memory.
    pub fn shares_memory(&self) -> bool {
        let (shared, own) = (&self.endpoint().topology().shared, self.endpoint().rank());
        let is_near = |&peer: &usize| peer != own && shared[peer] == shared[own];
        shared[own].is_some() && self.members().job_ranks().iter().any(is_near)
    }

    /// Why this rank cannot read the plain buffers of a member, if they have used shared memory and it cannot.
    pub fn obstacle_to_reading(&self, rank: usize) -> Option<String> {
        self.endpoint().existing_link(self.job_rank(rank), Lane::Bulk)?.obstacle()
    }

    /// Whether some member's machine has more ranks than cores.
    pub fn oversubscribed(&self) -> bool {
        self.members().oversubscribed
    }

    /// Whether the job has so many ranks that a buffer for one of them should be given back as soon as it is empty.
    pub fn is_in_large_job(&self) -> bool {
        self.endpoint().is_large()
    }

    /// The most bytes in one piece: a power of two from 16 to 256 KiB, the same on all ranks.
    #[inline]
    pub fn max_piece(&self) -> usize {
        self.endpoint().max_piece
    }

    /// Opens the next channel for collective calls. `describe` must accept any bits.
    pub fn sequence(&self, describe: fn(Signature) -> String) -> Sequence {
        self.members().sequence(describe)
    }

    /// Opens the next channel for sends and receives.
    pub fn messages(&self) -> Messages {
        self.members().messages()
    }

    /// Like [`messages`](Self::messages), but counted apart, so that a rank which makes none stays paired on those.
    pub fn framed_messages(&self) -> Messages {
        let members = self.members();
        Messages::new(Channel::open(members, members.next_id(Kind::FramedMessages as u64), Lane::Bulk, None))
    }

    /// Opens a channel of each of those kinds, which pair up by `origin` in place of their order.
    pub fn channels_from(&self, origin: Origin, describe: fn(Signature) -> String) -> (Sequence, Messages) {
        let members = self.members();
        let open = |kind: Kind, describe| {
            Channel::open(members, members.id_for(kind as u64, Some(origin)), Lane::Bulk, describe)
        };
        (Sequence::new(open(Kind::Sequence, Some(describe))), Messages::new(open(Kind::Messages, None)))
    }

    /// Opens the next channel on the RPC lane.
    pub fn mailbox(&self) -> Mailbox {
        let members = self.members();
        Mailbox::new(Channel::open(members, members.next_id(Kind::Mailbox as u64), Lane::Rpc, None), Reach::Group)
    }

    /// Like [`mailbox`](Self::mailbox), but among all ranks of the job, those that join too. Such mailboxes pair up by
    /// the order in which each process opens them, whatever the group.
    pub fn job_mailbox(&self) -> Mailbox {
        let mut opened = self.endpoint().job_mailboxes.lock();
        let id = ids::id(mix(0, Kind::JobMailbox as u64), opened.len() as u64 + 1);
        opened.push(id);
        Mailbox::new(Channel::open(self.members(), id, Lane::Rpc, None), Reach::Job)
    }

    /// To be held while a background thread runs code that may yet send.
    pub fn busy(&self) -> Busy {
        Busy::new(self.endpoint())
    }

    /// To be held while a user's thread sleeps until a background thread's call ends.
    pub fn awaiting(&self) -> Awaiting {
        Awaiting::new(self.endpoint())
    }

    /// This process's number among the job's on its host, whatever the group. One that joins takes the lowest free one.
    pub fn local_slot(&self) -> usize {
        self.endpoint().topology().local_slots[self.endpoint().rank()]
    }

    /// Gives the group's failure, if it has one. Does not block.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.check_process()?;
        self.0.messages.channel().check(1)
    }

    /// Fails in a forked child, which must not touch what the parent's other threads may have locked.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        self.endpoint().check_process()
    }

    /// Fails the group on every rank, for what was found outside the engine. Gives the first cause, which may be an
    /// earlier one. An error that cannot travel as it is counts as the loss of this rank.
    pub fn fail(&self, error: TransportError) -> TransportError {
        if let Err(forked) = self.check_process() {
            return forked;
        }
        let channel = self.0.messages.channel();
        let cause = channel.known_cause(1).unwrap_or_else(|| Cause::of(error, self.endpoint().rank()));
        self.endpoint().fail(channel.declare(0, Scope::Group { group: self.members().id }, cause))
    }

    /// Fails all calls of the sequence with this id on every rank, since two threads of this one have made calls on it.
    pub fn fail_for_concurrent_use(&self, channel: u64) {
        let what = "made calls at once on this communicator, so its last results may be wrong".to_owned();
        let cause = Cause::ConcurrentUse { rank: self.endpoint().rank(), what };
        self.endpoint().declare(Failure { scope: Scope::Calls { channel, from: 0 }, cause });
    }

    /// For the simulator, which makes groups for other threads: see `CreationOrder::set_owner`.
    pub fn set_owner(&self, is_here: bool) {
        self.members().order.set_owner(is_here);
    }

    #[track_caller]
    pub fn transfer(&self, transfer: Transfer<'_>, timeout: Option<Duration>) -> Result<()> {
        self.0.messages.exchange(&mut [transfer], timeout)
    }

    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.check_process()?;
        // Barriers are all alike, so threads can simply take turns; the holder's own deadline bounds the wait.
        let mut sequence = self.0.barrier.lock();
        let mut call = sequence.begin(Signature([0; 3]), None)?;
        call.barrier()?;
        call.finish();
        Ok(())
    }

    /// Runs `work`, and shows it in the job's timeline under `name`, if there is one.
    pub fn span<R>(&self, name: impl FnOnce() -> String, work: impl FnOnce() -> R) -> R {
        let (began, outcome) = (self.endpoint().timeline.is_some().then(SystemTime::now), work());
        if let Some(began) = began {
            self.endpoint().add_event(&Event { name: &name(), number: 0, channel: 0, began, longest_wait: None });
        }
        outcome
    }

    pub fn abort(&self, reason: &str) {
        self.endpoint().abort(reason);
    }

    pub fn counters(&self) -> Counters {
        self.endpoint().counters()
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {} of {}", self.rank(), self.size())
    }
}
