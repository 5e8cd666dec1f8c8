//! Messages of any length between two ranks. A message is a run of pieces, each labelled with its tag and its kind.
//!
//! All transfers of a channel lie in one `state`, and whichever thread waits for any of them moves them all. While none
//! does, a `helper` thread does.

mod helper;
mod incoming;
mod receive;
mod request;
mod send;
mod state;
mod transfer;
mod unmatched;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use dist_core::error::{Result, TransportError};
pub use request::Request;
use state::{Stage, State, Watcher};
use transfer::Wish;
pub use transfer::{Envelope, Resize, Transfer};

use super::Channel;
use super::wait::{Deadline, Wait};
use crate::backoff::Effort;
use crate::lock::Lock;
use crate::timeline::Event;

/// Once a transfer of a batch has failed, how long the others may stall before they are given up. After a message that
/// does not fit, the peer has likely met the same, and will not take what it is being sent.
const WIND_DOWN: Duration = Duration::from_secs(1);
/// The transfers whose peers a wait names while it is brief.
const NAMED_AT_FIRST: usize = 64;
/// How often a lone receive looks for its message before it takes a slot. Other threads wait for the lock meanwhile.
const FIRST_POLLS: u32 = 32;

/// A channel for sends and receives, which any number of threads may use at once.
#[derive(Clone)]
pub struct Messages(Arc<Owner>);

/// The helper thread shares the channel, but does not keep it open.
struct Owner(Arc<Shared>);

struct Shared {
    channel: Channel,
    state: Lock<State>,
}

#[derive(Clone, Copy, PartialEq)]
enum Until {
    All,
    Any,
}

impl Messages {
    pub(crate) fn new(channel: Channel) -> Self {
        Self(Arc::new(Owner(Arc::new(Shared { channel, state: Lock::default() }))))
    }

    #[inline]
    fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }

    #[inline]
    pub(crate) fn channel(&self) -> &Channel {
        &self.shared().channel
    }

    #[inline]
    fn begin_call(&self) -> Result<()> {
        let channel = self.channel();
        channel.endpoint.check_process()?;
        channel.call_log.count_call();
        channel.check_messages()
    }

    /// Moves all transfers forward together, and returns when all are done.
    ///
    /// A `timeout` that passes before any transfer has begun harms nothing. For a lone receive it bounds only the
    /// wait for the message's start. Any other timeout fails the group.
    #[inline]
    #[track_caller]
    pub fn exchange(&self, transfers: &mut [Transfer<'_>], timeout: Option<Duration>) -> Result<()> {
        if let [only] = transfers
            && let Some(envelope) = self.exchange_now(&only.wish)
        {
            only.envelope = envelope;
            self.channel().call_log.count_call();
            self.channel().endpoint.note_success();
            return Ok(());
        }
        self.exchange_during(transfers, timeout, None::<fn()>).map(drop)
    }

    /// Ends a small transfer without a slot, if it can within a moment. Otherwise nothing has happened.
    #[inline]
    fn exchange_now(&self, wish: &Wish) -> Option<Envelope> {
        let (channel, endpoint) = (self.channel(), &self.channel().endpoint);
        if endpoint.is_forked_child() || channel.must_fail(1) || endpoint.timeline.is_some() {
            return None;
        }
        let mut state = self.shared().state.lock();
        state.admit(channel, wish).ok()?;
        match wish.is_send() {
            true => state.send_now(channel, wish),
            false => state.receive_now(channel, wish, if endpoint.spin_policy.spins() { FIRST_POLLS } else { 1 }),
        }
    }

    /// The same, and runs `work` while they move.
    #[track_caller]
    pub fn exchange_during<R>(
        &self,
        transfers: &mut [Transfer<'_>],
        timeout: Option<Duration>,
        work: Option<impl FnOnce() -> R>,
    ) -> Result<Option<R>> {
        let (shared, channel) = (self.shared(), self.channel());
        self.begin_call()?;
        let began = channel.endpoint.timeline.is_some().then(SystemTime::now);
        let mut posted = Posted { shared, transfers };
        let is_done = shared.with_state(true, |state| {
            posted.transfers.iter().try_for_each(|transfer| state.admit(channel, &transfer.wish))?;
            work.iter().try_for_each(|_| state.helper.call(shared, false))?;
            let (batch, mut is_done) = (state.next_batch(), true);
            for transfer in posted.transfers.iter_mut() {
                match state.send_now(channel, &transfer.wish) {
                    Some(envelope) => transfer.envelope = envelope,
                    None => {
                        (transfer.slot, is_done) =
                            (Some(state.post(channel, transfer.wish, batch, work.is_none())), false)
                    }
                }
            }
            if work.is_some() {
                state.advance(channel, Effort::Poll);
            }
            Ok::<_, TransportError>(is_done)
        })?;
        let result = work.map(|work| work());
        let mut longest_wait = None;
        if !is_done {
            let waited = shared.wait(posted.transfers.iter().filter_map(|it| it.slot), Until::All, timeout);
            longest_wait = waited.as_ref().ok().copied().flatten();
            posted.end(waited.err())?;
        }
        if let Some(began) = began {
            let sends = posted.transfers.iter().filter(|transfer| transfer.wish.is_send()).count();
            let name = [(0, "recv"), (posted.transfers.len(), "send")].into_iter().find(|(count, _)| *count == sends);
            shared.add_event(name.map_or("sendrecv", |(_, name)| name), began, longest_wait);
        }
        channel.endpoint.note_success();
        Ok(result)
    }

    /// The next message that a probe would find, if it has come.
    pub fn try_probe(&self, probe: Transfer<'_>) -> Result<Option<Envelope>> {
        let channel = self.channel();
        self.begin_call()?;
        self.shared().with_state(false, |state| {
            state.admit(channel, &probe.wish)?;
            let slot = state.post(channel, probe.wish, state.next_batch(), true);
            state.advance_and_review(channel, Effort::Poll);
            if state.is_done(slot) {
                return state.take(slot).map(Some);
            }
            state.withdraw(channel, slot, &TransportError::ChannelClosed { rank: channel.endpoint.rank() });
            Ok(None)
        })
    }
}

/// Transfers that borrow their buffers. None outlives this, not even in a panic.
struct Posted<'t, 'a> {
    shared: &'t Arc<Shared>,
    transfers: &'t mut [Transfer<'a>],
}

impl Posted<'_, '_> {
    /// Gives the first error of any of them, or else that of the wait.
    #[inline]
    fn end(&mut self, of_wait: Option<TransportError>) -> Result<()> {
        self.shared.with_state(false, |state| {
            let mut first = None;
            for transfer in self.transfers.iter_mut() {
                let Some(slot) = transfer.slot.take_if(|slot| state.is_done(*slot)) else { continue };
                match state.take(slot) {
                    Ok(envelope) => transfer.envelope = envelope,
                    Err(error) => _ = first.get_or_insert(error),
                }
            }
            let Some(error) = first.or(of_wait) else { return Ok(()) };
            let open = self.transfers.iter_mut().filter_map(|transfer| transfer.slot.take());
            open.for_each(|slot| state.withdraw(&self.shared.channel, slot, &error));
            Err(error)
        })
    }
}

impl Drop for Posted<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        if self.transfers.iter().any(|transfer| transfer.slot.is_some()) {
            let rank = self.shared.channel.endpoint.rank();
            drop(self.end(Some(TransportError::Aborted { rank, reason: "it panicked".to_owned() })));
        }
    }
}

impl Shared {
    /// Runs `work` under the lock. If that `posts` transfers or moves any, the other threads that wait must look again.
    #[inline]
    fn with_state<R>(&self, posts: bool, work: impl FnOnce(&mut State) -> R) -> R {
        self.with_state_as(0, posts, work)
    }

    /// The same for a thread that counts as `own` of the waiters.
    #[inline]
    fn with_state_as<R>(&self, own: usize, posts: bool, work: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let before = state.moves;
        let result = work(&mut state);
        let has_company = state.waiters > own || state.helper.is_moving;
        let must_wake = has_company && (posts || state.moves != before);
        let ended = (!state.ended.is_empty()).then(|| std::mem::take(&mut state.ended));
        drop(state);
        if must_wake {
            self.channel.endpoint.signal(self.channel.lane).notify();
        }
        for watcher in ended.into_iter().flatten() {
            if let Watcher::Future(waker, ..) = watcher {
                waker.wake();
            }
        }
        result
    }

    /// Waits for one transfer, and frees its slot.
    #[track_caller]
    fn wait_for_one(self: &Arc<Self>, slot: usize, timeout: Option<Duration>) -> Result<Envelope> {
        let began = self.channel.endpoint.timeline.is_some().then(SystemTime::now);
        let waited = self.wait([slot].into_iter(), Until::All, timeout);
        let (outcome, is_send) = self.with_state(false, |state| {
            if let (Err(error), false) = (&waited, state.is_done(slot)) {
                state.fail(&self.channel, slot, error.clone());
            }
            (state.take(slot), state.slots[slot].wish.is_send())
        });
        if let (Some(began), Ok(longest_wait)) = (began, waited) {
            self.add_event(if is_send { "isend" } else { "irecv" }, began, longest_wait);
        }
        outcome.inspect(|_| self.channel.endpoint.note_success())
    }

    /// Moves all transfers until those in `slots` are done, or one of them. Gives the longest wait, and for whom.
    #[inline]
    #[track_caller]
    fn wait(
        self: &Arc<Self>,
        slots: impl Iterator<Item = usize> + Clone,
        until: Until,
        timeout: Option<Duration>,
    ) -> Result<Option<(Duration, usize)>> {
        let (channel, mut deadline) = (&self.channel, Deadline::new(&self.channel, timeout));
        let mut progress = Progress { all: slots.clone(), rest: slots.peekable(), until, error: None };
        let (mut is_first, mut has_begun) = (true, false);
        let outcome = 'all: loop {
            let is_harmless = deadline.explicit && (!has_begun || until == Until::Any);
            let mut wait = Wait::new(channel, 0, &mut deadline);
            let mut is_late = false;
            let change = loop {
                let (effort, mut blocked) = (wait.effort(), Vec::new());
                let change = self.with_state_as(1, false, |state| {
                    if std::mem::take(&mut is_first) {
                        (state.waiters, state.waits) = (state.waiters + 1, state.waits + 1);
                    }
                    let before = state.moves;
                    if is_late {
                        state.advance_and_review(channel, effort)
                    } else {
                        state.advance(channel, effort)
                    }
                    let change = progress.look(state, state.moves != before);
                    if change == Some(Change::Done) {
                        self.leave(state);
                    } else if change.is_none() && (wait.needs_names() || is_late) {
                        // A long batch sleeps often and briefly, and must not go through all its transfers each time.
                        let is_brief = until == Until::All && !is_late && wait.is_brief();
                        let slots = progress.rest.clone().take(if is_brief { NAMED_AT_FIRST } else { usize::MAX });
                        blocked = state.blocked(channel, slots, until == Until::Any);
                    }
                    change
                });
                if let Some(change) = change {
                    break change;
                }
                match (wait.pause(blocked.iter().copied()), &progress.error) {
                    (Ok(true), _) => {}
                    // One more look, which finds a peer that is gone, and names those that are late.
                    (Ok(false), _) if !is_late => is_late = true,
                    (_, Some(error)) => break 'all Err(error.clone()),
                    (Ok(false), None) => break 'all Err(if is_harmless { wait.timed_out() } else { wait.give_up() }),
                    (Err(error), None) => break 'all Err(error),
                }
            };
            drop(wait);
            match change {
                Change::Done => return Ok(deadline.longest_wait),
                Change::Hopeless => break Err(progress.error.take().expect("a transfer has failed")),
                Change::Moved if progress.error.is_some() => deadline = Deadline::new(channel, Some(WIND_DOWN)),
                Change::Moved if deadline.explicit && !has_begun && until == Until::All => {
                    let (state, mut slots) = (self.state.lock(), progress.all.clone());
                    has_begun = slots.clone().any(|slot| state.has_begun(slot));
                    let is_lone_receive = slots.next().is_some_and(|slot| !state.slots[slot].wish.is_send());
                    if has_begun && is_lone_receive && slots.next().is_none() {
                        deadline = Deadline::new(channel, None);
                    }
                }
                Change::Moved => {}
            }
        };
        self.with_state_as(1, false, |state| self.leave(state));
        outcome
    }

    /// Ends a wait. The transfers that it leaves behind need the helper, if they are requests.
    #[inline]
    fn leave(self: &Arc<Self>, state: &mut State) {
        (state.waiters, state.waits) = (state.waiters - 1, state.waits + 1);
        if state.open > 0 && state.helper.is_started() {
            drop(state.helper.call(self, false));
        }
    }

    fn add_event(&self, name: &str, began: SystemTime, longest_wait: Option<(Duration, usize)>) {
        let (channel, number) = (self.channel.id, self.channel.call_log.calls());
        self.channel.endpoint.add_event(&Event { name, number, channel, began, longest_wait });
    }
}

/// How far the transfers of a wait have come.
struct Progress<I: Iterator> {
    all: I,
    /// From the first that is not known to be done.
    rest: std::iter::Peekable<I>,
    until: Until,
    /// That of the first which has failed, while others go on.
    error: Option<TransportError>,
}

#[derive(Clone, Copy, PartialEq)]
enum Change {
    Moved,
    Done,
    /// A rank is gone, and none of the other transfers is half done.
    Hopeless,
}

impl<I: Iterator<Item = usize> + Clone> Progress<I> {
    #[inline]
    fn look(&mut self, state: &State, has_moved: bool) -> Option<Change> {
        if self.until == Until::Any {
            let is_done = self.all.clone().any(|slot| state.is_done(slot));
            return if is_done { Some(Change::Done) } else { has_moved.then_some(Change::Moved) };
        }
        while self.rest.next_if(|slot| state.is_done(*slot)).is_some() {}
        if self.rest.peek().is_none() {
            return Some(Change::Done);
        }
        if state.has_failures {
            let error_of =
                |slot: usize| if let Stage::Done(Err(error)) = &state.slots[slot].stage { Some(error) } else { None };
            let is_news = self.error.is_none();
            self.error =
                self.error.take().or_else(|| self.all.clone().find_map(error_of).map(|error| (**error).clone()));
            let is_moving = |slot: usize| state.has_begun(slot) && !state.is_done(slot);
            match &self.error {
                Some(error) if error.is_survivable() && !self.all.clone().any(is_moving) => {
                    return Some(Change::Hopeless);
                }
                Some(_) if is_news => return Some(Change::Moved),
                _ => {}
            }
        }
        has_moved.then_some(Change::Moved)
    }
}

/// Sends whose requests were dropped end first.
impl Drop for Owner {
    fn drop(&mut self) {
        let shared = &self.0;
        if shared.channel.endpoint.is_forked_child() {
            return std::mem::forget(Arc::clone(shared));
        }
        let open = |state: &State| Vec::from_iter((0..state.slots.len()).filter(|&slot| !state.is_done(slot)));
        let slots = open(&shared.state.lock());
        let outcome = match slots.is_empty() || std::thread::panicking() {
            true => Ok(None),
            false => shared.wait(slots.iter().copied(), Until::All, None),
        };
        let error = outcome.err().unwrap_or(TransportError::ChannelClosed { rank: shared.channel.endpoint.rank() });
        let thread = shared.with_state(true, |state| {
            open(state).into_iter().for_each(|slot| state.fail(&shared.channel, slot, error.clone()));
            state.helper.stop()
        });
        thread.filter(|thread| thread.thread().id() != std::thread::current().id()).map(|thread| thread.join());
    }
}
