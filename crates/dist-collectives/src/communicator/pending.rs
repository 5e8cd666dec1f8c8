//! The handle on an asynchronous call.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use dist_engine::{Awaiting, Group};
use parking_lot::{Condvar, Mutex};

use super::claim::Claim;
use crate::Result;

/// The result of an asynchronous call, to [`wait`](Self::wait) for or to `.await` on any runtime.
///
/// Dropping it does not cancel the call, which the other ranks depend on.
#[must_use = "the call's error and buffers are in its result"]
pub struct Pending<R> {
    slot: Arc<Slot<R>>,
    pub(super) claim: Option<Claim>,
}

struct Slot<R> {
    state: Mutex<State<R>>,
    filled: Condvar,
}

struct State<R> {
    result: Option<Result<R>>,
    /// Until the call ends.
    group: Option<Group>,
    waker: Option<Waker>,
    /// Tells the search for deadlocks that the caller is stuck for as long as the call is.
    awaiting: Option<Awaiting>,
}

impl<R> State<R> {
    fn take_result(&mut self, claim: Option<Claim>) -> Result<R> {
        let result = self.result.take().expect("the result has already been awaited");
        claim.map_or(Ok(()), Claim::release).and(result)
    }
}

/// The background thread's end of a [`Pending`].
pub(super) struct Promise<R> {
    slot: Arc<Slot<R>>,
}

impl<R> Promise<R> {
    pub(super) fn set(self, result: Result<R>) {
        let mut state = self.slot.state.lock();
        (state.result, state.group, state.awaiting) = (Some(result), None, None);
        let waker = state.waker.take();
        drop(state);
        self.slot.filled.notify_one();
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

impl<R> Pending<R> {
    pub(super) fn new(group: &Group) -> (Self, Promise<R>) {
        let state = State { result: None, group: Some(group.clone()), waker: None, awaiting: None };
        let slot = Arc::new(Slot { state: Mutex::new(state), filled: Condvar::new() });
        (Self { slot: Arc::clone(&slot), claim: None }, Promise { slot })
    }

    /// Blocks until the call ends, which its timeout bounds.
    ///
    /// # Panics
    /// If the result has already been taken by awaiting this handle.
    pub fn wait(self) -> Result<R> {
        let mut state = self.slot.state.lock();
        while let Some(group) = &state.group {
            group.check_process()?;
            state.awaiting = Some(group.awaiting());
            self.slot.filled.wait(&mut state);
        }
        state.take_result(self.claim)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.slot.state.lock().group.is_none()
    }
}

impl<R> Future for Pending<R> {
    type Output = Result<R>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<R>> {
        let Self { slot, claim } = self.get_mut();
        let mut state = slot.state.lock();
        if let Some(group) = &state.group {
            group.check_process()?;
            state.waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(state.take_result(claim.take()))
    }
}

impl<R> fmt::Debug for Pending<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("is_finished", &self.is_finished()).finish()
    }
}
