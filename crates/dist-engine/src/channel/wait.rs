//! A blocking call's wait: backing off, and all that keeps it from hanging.

use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use dist_core::error::{Result, TransportError};
use dist_core::log::{name_ranks, warn};
use dist_core::process::{ThreadNumber, clock, thread_number};

use super::Channel;
use crate::backoff::{Backoff, Effort};
use crate::blame;
use crate::call_site::CallSite;
use crate::control::message::ControlMessage;
use crate::endpoint::waits::BlockedCall;
use crate::failure::{Cause, Scope};

/// A stalled call first asks its peer whether they agree after this long, then ever more seldom.
const FIRST_PROBE: Duration = Duration::from_millis(50);
const LONGEST_PROBE_GAP: Duration = Duration::from_millis(400);
/// A wait first looks for a deadlock after this long, then ever more seldom.
const FIRST_SEARCH: Duration = Duration::from_secs(1);
const LONGEST_SEARCH_GAP: Duration = Duration::from_secs(60);
/// A call that has taken this long says once whom it waits for.
const WARN_AFTER: Duration = Duration::from_secs(60);

static INTERRUPT_CHECK: OnceLock<fn() -> bool> = OnceLock::new();

/// Has each wait that lasts ask `check`, on its own thread and a few times a second, whether to give up.
pub fn set_interrupt_check(check: fn() -> bool) {
    INTERRUPT_CHECK.get_or_init(|| check);
}

/// A call's time limit. It runs from the call's first noticeable wait, so a call that never waits reads no clock.
/// Time in which the process was suspended does not count.
pub(crate) struct Deadline {
    pub timeout: Duration,
    /// The caller chose the timeout.
    pub explicit: bool,
    /// By the system's clock, and how long the process had been suspended by then.
    began: Option<(Instant, Duration)>,
    warned: bool,
    location: &'static Location<'static>,
    /// The longest wait so far, and for whom.
    pub longest_wait: Option<(Duration, usize)>,
}

impl Deadline {
    #[inline]
    #[track_caller]
    pub(crate) fn new(channel: &Channel, timeout: Option<Duration>) -> Self {
        let (explicit, timeout) = (timeout.is_some(), timeout.unwrap_or(channel.endpoint.config.timeout));
        Self { timeout, explicit, began: None, warned: false, location: Location::caller(), longest_wait: None }
    }

    pub(crate) fn elapsed(&self) -> Duration {
        let now = Instant::now();
        self.began
            .map_or(Duration::ZERO, |(began, before)| (now - began).saturating_sub(clock::suspended(now) - before))
    }

    /// Starts the time if it has not begun. The system's clock runs at least as fast, and is quicker to compare.
    #[inline]
    fn has_passed(&mut self, stalled_at: Instant, now: Instant) -> bool {
        let (began, _) = *self.began.get_or_insert_with(|| (stalled_at, clock::suspended(now)));
        now.saturating_duration_since(began) >= self.timeout && self.elapsed() >= self.timeout
    }
}

/// What a call is held up by.
#[derive(Clone, Copy)]
pub(crate) struct Blocked {
    pub peer: usize,
    pub sending: bool,
    /// Another peer could end the wait as well.
    pub is_one_of_many: bool,
}

/// One wait, from a failed attempt to the next progress.
pub(crate) struct Wait<'a> {
    channel: &'a Channel,
    deadline: &'a mut Deadline,
    number: u64,
    backoff: Backoff<'a>,
    /// The first of what the last attempt was held up by.
    blocked: Blocked,
    probed_at: Option<Instant>,
    asleep: Option<Asleep>,
    /// The peer of a send has been seen to be gone.
    saw_peer_gone: bool,
}

/// What a wait has from its first sleep on.
#[derive(Clone, Copy)]
struct Asleep {
    thread: ThreadNumber,
    id: u64,
    calls_before: u64,
    /// Counted from the start of the wait.
    next_search: Duration,
}

impl<'a> Wait<'a> {
    #[inline]
    pub(crate) fn new(channel: &'a Channel, number: u64, deadline: &'a mut Deadline) -> Self {
        let backoff = Backoff::new(channel.endpoint.signal(channel.lane), channel.endpoint.spin_policy);
        let blocked = Blocked { peer: usize::MAX, sending: false, is_one_of_many: false };
        Self { channel, deadline, number, backoff, blocked, probed_at: None, asleep: None, saw_peer_gone: false }
    }

    #[inline]
    pub(crate) fn effort(&self) -> Effort {
        self.backoff.effort()
    }

    pub(crate) fn has_own_timeout(&self) -> bool {
        self.deadline.explicit
    }

    pub(crate) fn duration(&self) -> Duration {
        self.backoff.clock().map_or(Duration::ZERO, |(began, now)| now - began)
    }

    /// Whether it is too early to probe a peer, or to look for a deadlock.
    pub(crate) fn is_brief(&self) -> bool {
        self.duration() < FIRST_PROBE
    }

    /// Whether the next pause must be told whom it is for. A caller for whom that costs time may leave it out otherwise.
    #[inline]
    pub(crate) fn needs_names(&self) -> bool {
        self.effort() == Effort::Arm || self.blocked.peer == usize::MAX && self.backoff.clock().is_some()
    }

    /// Lets time pass after a failed attempt. Gives `false` once the deadline has passed, and fails if the wait is in
    /// vain.
    #[inline]
    pub(crate) fn pause(&mut self, blocked: impl Iterator<Item = Blocked> + Clone) -> Result<bool> {
        self.channel.check(self.number)?;
        self.blocked = blocked.clone().next().unwrap_or(self.blocked);
        let mut until = None;
        if let Some((stalled_at, now)) = self.backoff.clock() {
            let expired = self.deadline.has_passed(stalled_at, now);
            if expired || self.effort() == Effort::Arm {
                until = Some(self.before_sleep(blocked, stalled_at, now)?);
            }
            if expired {
                return Ok(false);
            }
        }
        self.backoff.pause(until);
        Ok(true)
    }

    /// Gives when to wake.
    #[cold]
    fn before_sleep(
        &mut self,
        blocked: impl Iterator<Item = Blocked> + Clone,
        stalled_at: Instant,
        now: Instant,
    ) -> Result<Instant> {
        let Self { channel, number, .. } = *self;
        let next_probe = |probed_at: Option<Instant>| match probed_at {
            Some(probed_at) => probed_at + (probed_at - stalled_at).min(LONGEST_PROBE_GAP),
            None => stalled_at + FIRST_PROBE,
        };
        let probe = now >= next_probe(self.probed_at);
        if probe && INTERRUPT_CHECK.get().is_some_and(|check| check()) {
            let reason = format!("it was interrupted in {}", self.call());
            return Err(TransportError::Aborted { rank: channel.endpoint.rank(), reason });
        }
        for Blocked { peer, sending, .. } in blocked.clone() {
            // Sends and receives fail one by one, which their channel sees to.
            let is_gone = number > 0 && channel.is_gone(peer, sending);
            // Another thread may have written the send's last bytes since the last attempt, so there is one more.
            if is_gone && sending && !std::mem::replace(&mut self.saw_peer_gone, true) {
                return Ok(now);
            }
            let gone = || is_gone.then(|| self.peer_is_gone(peer));
            if let Some(cause) = channel.find_mismatch(number, peer).or_else(gone) {
                return Err(channel.endpoint.fail(cause));
            }
            if probe {
                let stamp = channel.call_log.entry(number).map_or(0, |(_, stamp)| stamp);
                channel
                    .endpoint
                    .send_control(peer, &ControlMessage::Probe { channel: channel.id, number, stamp, insist: false });
            }
        }
        if probe {
            self.probed_at = Some(now);
        }
        if let Some(sleeps_at) = self.backoff.sleeps_at() {
            self.list_as_blocked(blocked, sleeps_at, now - stalled_at);
        }
        if !self.deadline.warned && !self.deadline.explicit && self.deadline.elapsed() >= WARN_AFTER {
            self.deadline.warned = true;
            self.warn_of_lateness();
        }
        let left = self.deadline.timeout.saturating_sub(self.deadline.elapsed());
        Ok(next_probe(self.probed_at).min(Instant::now() + left.min(LONGEST_PROBE_GAP)))
    }

    /// Says what this thread waits for, and now and then looks for a deadlock.
    fn list_as_blocked(&mut self, blocked: impl Iterator<Item = Blocked>, sleeps_at: u64, waited: Duration) {
        let (Self { channel, number, probed_at, .. }, endpoint) = (&*self, &self.channel.endpoint);
        let asleep @ Asleep { thread, id, calls_before, next_search } = self.asleep.unwrap_or_else(|| Asleep {
            thread: thread_number(),
            id: endpoint.waits.new_id(),
            calls_before: endpoint.call_logs.lock().collective_calls(),
            next_search: FIRST_SEARCH,
        });
        let blocked_call = |Blocked { peer, sending, is_one_of_many }| BlockedCall {
            is_one_of_many,
            thread,
            id,
            location: self.deadline.location,
            site: CallSite::current(),
            call_log: Arc::clone(&channel.call_log),
            number: *number,
            peer,
            sending,
            timed: self.deadline.explicit,
            sleeps_at,
            probed_at: *probed_at,
            calls_before,
        };
        endpoint.waits.set(thread, blocked.map(blocked_call));
        let has_searched = waited >= FIRST_SEARCH && endpoint.search(waited >= next_search);
        let next_search = if has_searched { waited + waited.min(LONGEST_SEARCH_GAP) } else { next_search };
        self.asleep = Some(Asleep { next_search, ..asleep });
    }

    /// A collective call that one member cannot finish is lost to all.
    fn peer_is_gone(&self, peer: usize) -> Cause {
        let Self { channel, number, .. } = *self;
        // A peer that gave up on a failure told of it first, so the failure is known by now if there is one.
        let cause = channel.known_cause(number).unwrap_or_else(|| channel.why_gone(peer));
        channel.declare(number, Scope::Calls { channel: channel.id, from: number }, cause)
    }

    fn warn_of_lateness(&self) {
        let Self { channel, number, .. } = *self;
        let answers = channel.endpoint.query_status(channel.id, number, || channel.must_fail(number));
        let late =
            name_ranks(&blame::late_ranks(&answers, &channel.members.sorted_job_ranks, number, self.blocked.peer));
        let (rank, call, timeout) = (channel.endpoint.rank(), self.call(), self.deadline.timeout);
        warn(&format!("rank {rank} has waited {WARN_AFTER:?} in {call} for {late}, and gives up after {timeout:?}"));
    }

    /// The error for a deadline that has passed without harm. No peer hears of it.
    pub(crate) fn timed_out(&self) -> TransportError {
        TransportError::Timeout { call: self.call(), waited: self.deadline.elapsed(), late: vec![self.blocked.peer] }
    }

    /// Finds out who is late, and fails the group on every rank.
    #[cold]
    pub(crate) fn give_up(&self) -> TransportError {
        let Self { channel, number, .. } = *self;
        let waited = self.deadline.elapsed();
        let answers = channel.endpoint.query_status(channel.id, number, || channel.must_fail(number));
        if let Err(error) = channel.check(number) {
            return error;
        }
        let late = blame::late_ranks(&answers, &channel.members.sorted_job_ranks, number, self.blocked.peer);
        let cause = Cause::Timeout { call: self.call(), waited, late: late.clone() };
        channel.endpoint.fail(channel.announce(
            number,
            Scope::Group { group: channel.members.id },
            cause,
            &answers,
            &late,
        ))
    }

    fn call(&self) -> String {
        crate::endpoint::waits::name_call(&self.channel.call_log, self.number, self.blocked.sending)
    }
}

impl Drop for Wait<'_> {
    #[inline]
    fn drop(&mut self) {
        let Some((stalled_at, now)) = self.backoff.clock() else { return };
        let (endpoint, waited) = (&self.channel.endpoint, now - stalled_at);
        endpoint.waited_nanos.fetch_add(waited.as_nanos() as u64, Relaxed);
        if self.blocked.peer != usize::MAX {
            self.deadline.longest_wait = self.deadline.longest_wait.max(Some((waited, self.blocked.peer)));
        }
        if let Some(asleep) = self.asleep {
            endpoint.waits.set(asleep.thread, []);
        }
    }
}
