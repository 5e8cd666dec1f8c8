//! A transfer that goes on while its caller does something else.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use dist_core::error::{Result, TransportError};
use dist_core::process::clock;

use super::state::Watcher;
use super::transfer::{Envelope, Transfer};
use super::{Messages, Until};
use crate::backoff::Effort;

/// A transfer that owns its buffer, so that leaking it leaks the buffer too.
pub struct Request<B: Send + 'static>(Option<Stage<B>>);

enum Stage<B> {
    Done(B, Envelope),
    Failed(Box<TransportError>),
    Open(Messages, usize, Pinned<B>),
}

/// A buffer that nothing but its transfer touches. A `Box` would claim to be the only way to it.
struct Pinned<B>(NonNull<B>);

// SAFETY: it owns the buffer.
unsafe impl<B: Send> Send for Pinned<B> {}
// SAFETY: a shared reference to it gives no access to the buffer.
unsafe impl<B> Sync for Pinned<B> {}

impl<B> Pinned<B> {
    fn into_inner(self) -> B {
        // SAFETY: it came from a box, and is not dropped again.
        *unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl<B> Drop for Pinned<B> {
    fn drop(&mut self) {
        // SAFETY: it came from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl Messages {
    /// Begins the transfer that `describe` makes of `buffer`. It may be called twice, and must give the same.
    #[inline]
    pub fn start<B: Send + 'static>(&self, mut buffer: B, describe: impl Fn(&mut B) -> Transfer<'_>) -> Request<B> {
        let (shared, channel) = (self.shared(), self.channel());
        let failed = |error| Request(Some(Stage::Failed(Box::new(error))));
        if let Err(error) = self.begin_call() {
            return failed(error);
        }
        let wish = describe(&mut buffer).wish;
        let mut state = shared.state.lock();
        if let Err(error) = state.admit(channel, &wish) {
            return failed(error);
        }
        if let Some(envelope) = state.send_now(channel, &wish).or_else(|| state.receive_now(channel, &wish, 1)) {
            return Request(Some(Stage::Done(buffer, envelope)));
        }
        drop(state);
        let mut buffer = Pinned(NonNull::from(Box::leak(Box::new(buffer))));
        // SAFETY: nothing else touches the buffer, which is not dropped before the transfer is done or withdrawn.
        let wish = describe(unsafe { buffer.0.as_mut() }).wish;
        let posted = shared.with_state(true, |state| {
            state.admit(channel, &wish)?;
            state.helper.call(shared, false)?;
            let slot = state.post(channel, wish, state.next_batch(), false);
            wish.rank.filter(|_| wish.is_send()).into_iter().for_each(|to| state.send_to(channel, to, Effort::Poll));
            Ok(slot)
        });
        posted.map_or_else(failed, |slot| Request(Some(Stage::Open(self.clone(), slot, buffer))))
    }
}

impl<B: Send + 'static> Request<B> {
    fn open(&self) -> Option<(&Messages, usize)> {
        if let Some(Stage::Open(messages, slot, _)) = &self.0 { Some((messages, *slot)) } else { None }
    }

    /// Ends it with an outcome for which its slot has been freed.
    #[inline]
    fn end(&mut self, outcome: Result<Envelope>) {
        if let Some(Stage::Open(_, _, buffer)) = self.0.take() {
            self.0 = Some(match outcome {
                Ok(envelope) => Stage::Done(buffer.into_inner(), envelope),
                Err(error) => Stage::Failed(Box::new(error)),
            });
        }
    }

    #[inline]
    fn outcome(&mut self) -> Result<(B, Envelope)> {
        match self.0.take() {
            Some(Stage::Done(buffer, envelope)) => Ok((buffer, envelope)),
            Some(Stage::Failed(error)) => Err(*error),
            _ => panic!("a request's result has been taken already"),
        }
    }

    /// Waits for the transfer. After an error it is over. For `timeout`, see [`Messages::exchange`].
    #[inline]
    #[track_caller]
    pub fn wait(mut self, timeout: Option<Duration>) -> Result<(B, Envelope)> {
        if let Some((messages, slot)) = self.open() {
            let (shared, channel) = (messages.shared(), messages.channel());
            channel.endpoint.check_process()?;
            let known = shared.with_state(false, |state| {
                if !state.is_done(slot) && channel.endpoint.timeline.is_none() {
                    // It counts as a wait, so that the helper stays out of the way.
                    state.waits += 1;
                    state.advance(channel, Effort::Poll);
                }
                state.is_done(slot).then(|| state.take(slot))
            });
            let outcome = if let Some(outcome) = known { outcome } else { shared.wait_for_one(slot, timeout) };
            self.end(outcome);
        }
        self.outcome()
    }

    /// Moves what can be moved, and tells whether [`wait`](Self::wait) would return at once.
    pub fn test(&mut self) -> bool {
        let Some((messages, slot)) = self.open() else { return true };
        let channel = messages.channel();
        channel.endpoint.is_forked_child()
            || messages.shared().with_state(false, |state| {
                if !state.is_done(slot) {
                    state.advance_and_review(channel, Effort::Poll);
                }
                state.is_done(slot)
            })
    }

    /// Has `waker` woken once the transfer is done, unless it is. `timeout` runs from the first call.
    pub fn watch(&mut self, waker: &Waker, timeout: Option<Duration>) -> Poll<()> {
        let Some((messages, slot)) = self.open() else { return Poll::Ready(()) };
        let (shared, channel, waker) = (messages.shared(), messages.channel(), waker.clone());
        if channel.endpoint.is_forked_child() {
            return Poll::Ready(());
        }
        let (poll, _earlier) = shared.with_state(true, |state| {
            if !state.is_done(slot) {
                state.advance(channel, Effort::Poll);
            }
            if state.is_done(slot) {
                return (Poll::Ready(()), waker);
            }
            // It was started with the request.
            drop(state.helper.call(shared, true));
            if let Watcher::Future(earlier, ..) = &mut state.slots[slot].watcher {
                return (Poll::Pending, std::mem::replace(earlier, waker));
            }
            let timeout = timeout.unwrap_or(channel.endpoint.config.timeout);
            (state.slots[slot].watcher, state.futures) =
                (Watcher::Future(waker, clock::now(), timeout), state.futures + 1);
            (Poll::Pending, Waker::noop().clone())
        });
        poll
    }

    /// Waits until one of the requests is done, and gives its place. A timeout of the caller's leaves all as they are.
    #[track_caller]
    pub fn wait_any(requests: &mut [&mut Self], timeout: Option<Duration>) -> Result<usize> {
        let open: Option<Vec<_>> = requests.iter().map(|request| request.open()).collect();
        let Some(open) = open else { return Ok(requests.iter().position(|it| it.open().is_none()).unwrap_or(0)) };
        let (shared, channel) = (open[0].0.shared(), open[0].0.channel());
        channel.endpoint.check_process()?;
        if open.iter().all(|(messages, _)| Arc::ptr_eq(messages.shared(), shared)) {
            shared.wait(open.iter().map(|(_, slot)| *slot), Until::Any, timeout)?;
            // The one that began first, so that none is passed over for ever.
            let state = shared.state.lock();
            let done = (0..open.len()).filter(|&at| state.is_done(open[at].1));
            return Ok(done.min_by_key(|&at| state.slots[open[at].1].serial).unwrap_or(0));
        }
        // Each channel's helper moves its transfers.
        let (signal, limit) = (Arc::<crate::event_count::EventCount>::default(), channel.endpoint.config.timeout);
        let late = shared.state.lock().blocked(channel, [open[0].1].into_iter(), true);
        let (waker, waited, mut first) = (Waker::from(Arc::clone(&signal)), timeout.unwrap_or(limit), None);
        signal.wait_for(waited, || {
            first = requests.iter_mut().position(|request| request.watch(&waker, Some(Duration::MAX)).is_ready());
            first.is_some()
        });
        let late = late.iter().map(|blocked| blocked.peer).collect();
        first.ok_or(TransportError::Timeout { call: "wait_any".to_owned(), waited, late })
    }
}

/// A receive that has no message yet is cancelled. Any other transfer goes on.
impl<B: Send + 'static> Drop for Request<B> {
    #[inline]
    fn drop(&mut self) {
        let Some(Stage::Open(messages, slot, buffer)) = self.0.take() else { return };
        let (shared, channel) = (messages.shared(), messages.channel());
        if channel.endpoint.is_forked_child() {
            return;
        }
        let _unused = shared.with_state(false, |state| {
            if state.is_done(slot) || !state.has_begun(slot) && !state.slots[slot].wish.is_send() {
                state.withdraw(channel, slot, &TransportError::ChannelClosed { rank: channel.endpoint.rank() });
                return Some(buffer);
            }
            let earlier = std::mem::replace(&mut state.slots[slot].watcher, Watcher::Dropped(Box::new(buffer)));
            state.futures -= usize::from(matches!(earlier, Watcher::Future(..)));
            state.ended.push(earlier);
            None
        });
    }
}
