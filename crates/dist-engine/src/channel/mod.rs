//! What all kinds of channel share: an id, a record, and knowing whether a call can still succeed.

pub(crate) mod mailbox;
pub(crate) mod messages;
pub(crate) mod sequence;
pub(crate) mod wait;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use dist_core::error::{Result, TransportError};
use dist_core::process::clock;

use crate::backoff::Effort;
use crate::blame;
use crate::call_log::{CallLog, Closed, Signature};
use crate::carrier::{MAX_PARTS, Outgoing};
use crate::control::message::ControlMessage;
use crate::endpoint::Endpoint;
use crate::failure::{Cause, Failure, Scope};
use crate::lane::Lane;
use crate::link::Link;
use crate::link::flow::wide_window;
use crate::link::matching::{Offer, Received, Sent, Sink};
use crate::members::Members;
use crate::status::Answers;

/// How long two ranks that disagree wait for a third to show which of them is right.
const TIE_BREAK_TIME: Duration = Duration::from_millis(750);
/// After this many closes all links are read, so that no piece lies unread until its channel has been forgotten.
const SWEEP_EVERY: usize = 1024;

/// Ranks here are numbered as in the job. Calls are numbered from 1; sends and receives all pass 0.
pub(crate) struct Channel {
    pub id: u64,
    pub lane: Lane,
    pub endpoint: Arc<Endpoint>,
    pub call_log: Arc<CallLog>,
    pub members: Arc<Members>,
    pub wide_window: u32,
    /// The first call that must fail, as of `version_seen`.
    limit: AtomicU64,
    version_seen: AtomicU64,
    departures_seen: AtomicUsize,
    closed: AtomicBool,
}

impl Channel {
    pub(crate) fn open(members: &Arc<Members>, id: u64, lane: Lane, describe: Option<fn(Signature) -> String>) -> Self {
        let call_log = Arc::new(CallLog::new(id, describe));
        if !members.endpoint.is_forked_child() {
            members.endpoint.call_logs.lock().open(&call_log);
        }
        let (endpoint, members) = (Arc::clone(&members.endpoint), Arc::clone(members));
        let (version_seen, departures_seen, closed) = Default::default();
        let (wide_window, limit) = (wide_window(members.job_ranks().len()), u64::MAX.into());
        Self { id, lane, endpoint, call_log, members, wide_window, limit, version_seen, departures_seen, closed }
    }

    /// Sends one piece if that can be done now, and otherwise does what helps it along.
    #[inline]
    pub(crate) fn try_send(&self, peer: usize, tag: u64, payload: Outgoing<'_>, window: u32, effort: Effort) -> Sent {
        let (len, is_scattered) = (
            payload.len(),
            matches!(payload, Outgoing::Parts(parts) | Outgoing::Answer(parts, _) if parts.len() > MAX_PARTS),
        );
        assert!(len <= self.endpoint.max_piece && !is_scattered, "a piece is over the engine's limits");
        let offer = Offer { channel: self.id, tag, payload, len: len as u32, window };
        let sent = self.endpoint.link(peer, self.lane).try_send(offer, effort);
        match sent {
            Sent::NoCarrier => self.endpoint.request_link(peer, self.lane),
            Sent::NoRoom if effort == Effort::Arm => self.ask_to_drain(peer),
            _ => {}
        }
        sent
    }

    pub(crate) fn try_flush(&self, peer: usize, effort: Effort) -> bool {
        let flushed = self.endpoint.link(peer, self.lane).try_flush(effort);
        if !flushed && effort == Effort::Arm {
            self.ask_to_drain(peer);
        }
        flushed
    }

    #[inline(always)]
    pub(crate) fn try_recv(&self, peer: usize, sink: &mut impl Sink, effort: Effort) -> Received {
        self.endpoint
            .existing_link(peer, self.lane)
            .map_or(Received::NotYet, |link| link.try_recv(self.id, sink, effort))
    }

    /// A full carrier must not hold up a send that has credit, even if the peer's program is busy.
    pub(crate) fn ask_to_drain(&self, peer: usize) {
        self.endpoint.send_control(peer, &ControlMessage::Drain { lane: self.lane });
    }

    /// Fails if call `number` is known to fail.
    #[inline]
    pub(crate) fn check(&self, number: u64) -> Result<()> {
        if self.must_fail(number) { Err(self.explain(number)) } else { Ok(()) }
    }

    /// Fails if all sends and receives must. After a loss that is once the job regroups, since peers then make no more.
    #[inline]
    pub(crate) fn check_messages(&self) -> Result<()> {
        if !self.must_fail(1) {
            return Ok(());
        }
        let generations = &self.endpoint.generations;
        let is_regrouping =
            generations.has_begun() || self.endpoint.view().generation != self.members.membership.generation;
        if is_regrouping || self.must_fail(0) { Err(self.explain(1)) } else { Ok(()) }
    }

    #[inline]
    pub(crate) fn must_fail(&self, number: u64) -> bool {
        if self.endpoint.log_version.load(Acquire) != self.version_seen.load(Acquire) {
            self.review_failures();
        }
        number >= self.limit.load(Relaxed)
    }

    #[cold]
    fn review_failures(&self) {
        let count = self.endpoint.log_version.load(Acquire);
        let failure_log = self.endpoint.failure_log.lock();
        let departed = &failure_log.departed[self.departures_seen.swap(failure_log.departed.len(), Relaxed)..];
        let failed = failure_log.failures.iter().filter_map(|failure| self.first_failed(failure.scope));
        let limit = failed.chain(departed.iter().filter_map(|&peer| self.first_missed(peer))).min();
        self.limit.fetch_min(limit.unwrap_or(u64::MAX), Relaxed);
        self.version_seen.store(count, Release);
    }

    fn first_failed(&self, scope: Scope) -> Option<u64> {
        match scope {
            Scope::Job => Some(0),
            // Sends and receives between the other ranks go on.
            Scope::Rank { rank } => self.members.contains(rank).then_some((rank != self.endpoint.rank()).into()),
            Scope::Group { group } => (group == self.members.id).then_some(0),
            Scope::Calls { channel, from } => (channel == self.id).then_some(from),
        }
    }

    /// The first collective call that a peer which has left never made.
    fn first_missed(&self, peer: usize) -> Option<u64> {
        let goodbye = self.endpoint.peers[peer].goodbye.get()?;
        let takes_part = self.call_log.is_collective() && self.members.contains(peer);
        takes_part.then(|| goodbye.history.calls(self.id))?.map(|calls| calls.saturating_add(1))
    }

    /// The first known failure that applies to the call.
    pub(crate) fn known_cause(&self, number: u64) -> Option<Cause> {
        let failures = &self.endpoint.failure_log.lock().failures;
        let applies = |failure: &&Failure| self.first_failed(failure.scope).is_some_and(|first| first <= number);
        failures.iter().find(applies).map(|failure| failure.cause.clone())
    }

    #[cold]
    fn explain(&self, number: u64) -> TransportError {
        let cause = self.known_cause(number).unwrap_or_else(|| {
            let departed = self.endpoint.failure_log.lock().departed.clone();
            let missing =
                departed.into_iter().find(|&peer| self.first_missed(peer).is_some_and(|first| first <= number));
            // With neither, the failure was so many failures ago that it has been forgotten.
            missing.map_or(Cause::Left { rank: self.endpoint.rank() }, |peer| {
                self.find_mismatch(number, peer).unwrap_or_else(|| self.why_gone(peer))
            })
        });
        self.endpoint.fail(cause)
    }

    /// Declares a failure, and gives the call's first cause, which may be an earlier one.
    pub(crate) fn declare(&self, number: u64, scope: Scope, cause: Cause) -> Cause {
        self.known_cause(number).unwrap_or_else(|| {
            self.endpoint.declare(Failure { scope, cause: cause.clone() });
            self.known_cause(number).unwrap_or(cause)
        })
    }

    /// Whether a wait for a peer is in vain because the peer has left or closed the channel.
    pub(crate) fn is_gone(&self, peer: usize, sending: bool) -> bool {
        let goodbye = self.endpoint.peers[peer].goodbye.get();
        let closed_after = self.call_log.peer_tail(peer).and_then(|peer_tail| peer_tail.closed_after);
        if goodbye.is_none() && closed_after.is_none() {
            return false;
        }
        sending
            || closed_after == Some(0) && self.endpoint.existing_link(peer, self.lane).is_none()
            || goodbye.is_some_and(|goodbye| !goodbye.lanes[self.lane as usize])
            || self.endpoint.existing_link(peer, self.lane).is_some_and(|link| link.is_spent(self.id, closed_after))
    }

    /// A peer that left because of a failure is not to blame for it.
    pub(crate) fn why_gone(&self, peer: usize) -> Cause {
        let goodbye = self.endpoint.peers[peer].goodbye.get();
        goodbye.and_then(|goodbye| goodbye.history.cause.clone()).unwrap_or(Cause::Left { rank: peer })
    }

    pub(crate) fn why_lost(&self, peer: usize) -> Cause {
        self.endpoint.failure_log.lock().cause_of_loss(peer).unwrap_or(Cause::Left { rank: peer })
    }

    /// Compares this rank's calls with what a peer has said of its own. If they differ, tells every rank.
    pub(crate) fn find_mismatch(&self, number: u64, peer: usize) -> Option<Cause> {
        let from_goodbye = || self.endpoint.peers[peer].goodbye.get()?.history.tail(self.id).cloned();
        let theirs = from_goodbye().or_else(|| Some(self.call_log.peer_tail(peer)?.tail))?;
        let (first, ours, theirs) = self.call_log.tail().first_difference(&theirs)?;
        let sides = [(self.endpoint.rank(), ours), (peer, theirs)];
        let answers = self.ask_other_ranks(number, first, sides);
        let [odd, other] = blame::odd_one_first(&answers, sides);
        let [call, other_call] = [odd.1, other.1].map(|signature| self.call_log.describe(signature));
        let cause = Cause::Mismatch { number: first, rank: odd.0, call, other_rank: other.0, other_call };
        Some(self.announce(number, Scope::Calls { channel: self.id, from: first }, cause, &answers, &[]))
    }

    /// Asks all ranks about the `disputed` call. Two ranks alone cannot tell which of them is wrong, so while it is a
    /// tie, members that have not come to that call get a little time to.
    fn ask_other_ranks(&self, number: u64, disputed: u64, sides: [(usize, Signature); 2]) -> Answers {
        let (start, settled) = (clock::now(), || self.known_cause(number).is_some());
        loop {
            let answers = self.endpoint.query_status(self.id, disputed, settled);
            let is_to_come = |rank| answers.get(rank).is_some_and(|status| status.calls < disputed);
            let may_tip = blame::is_tie(&answers, sides) && self.members.job_ranks().iter().any(is_to_come);
            if !may_tip || settled() || clock::since(start) >= TIE_BREAK_TIME {
                return answers;
            }
            std::thread::sleep(clock::since(start).clamp(TIE_BREAK_TIME / 500, TIE_BREAK_TIME / 10));
        }
    }

    /// Declares a failure together with its table, which the lowest member that is not `late` prints.
    pub(crate) fn announce(&self, number: u64, scope: Scope, cause: Cause, answers: &Answers, late: &[usize]) -> Cause {
        if self.known_cause(number).is_none() {
            let members = &self.members.sorted_job_ranks;
            let printer = members.iter().find(|rank| answers.contains_key(rank) && !late.contains(rank));
            let mut ranks = [&members[..], late].concat();
            ranks.sort_unstable();
            ranks.dedup();
            let text = blame::table(&TransportError::from(cause.clone()).to_string(), answers, &ranks);
            let channel = if let Scope::Group { group } = scope { !group } else { self.id };
            self.endpoint.send_control(
                printer.copied().unwrap_or(self.endpoint.rank()),
                &ControlMessage::Table { channel, text },
            );
        }
        self.declare(number, scope, cause)
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    /// Frees what the channel holds. Peers that wait on it find out by probing, or at once if `tell_members`.
    pub(crate) fn close(&self, tell_members: bool) {
        self.close_among(self.members.job_ranks(), tell_members);
    }

    fn close_among(&self, members: &[usize], tell_members: bool) {
        if self.closed.swap(true, Relaxed) || self.endpoint.is_forked_child() {
            return;
        }
        self.endpoint.closed_channels.add(self.id);
        let peers = || members.iter().copied().filter(|&peer| peer != self.endpoint.rank());
        let forget = |peer| Some((peer, self.endpoint.existing_link(peer, self.lane)?.forget(self.id)));
        let closed = Closed { tail: self.call_log.tail(), sent: peers().filter_map(forget).collect() };
        for peer in peers().filter(|_| tell_members) {
            let message = ControlMessage::Tail { tail: closed.tail.clone(), closed_after: Some(closed.sent_to(peer)) };
            self.endpoint.send_control(peer, &message);
        }
        if self.endpoint.call_logs.lock().close(closed).is_multiple_of(SWEEP_EVERY) {
            self.endpoint.links().for_each(Link::wake_monitor);
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.close(false);
    }
}
