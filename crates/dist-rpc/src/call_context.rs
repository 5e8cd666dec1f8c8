//! What a handler knows of its call.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use dist_core::process::clock;
use parking_lot::RwLock;

thread_local! {
    /// The call that this thread is serving.
    static CURRENT: Cell<Option<CallContext>> = const { Cell::new(None) };
    /// Whether the future being polled has found a call unanswered.
    static AWAITS_CALL: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn note_awaits_call() {
    AWAITS_CALL.set(true);
}

pub(crate) fn take_awaits_call() -> bool {
    AWAITS_CALL.take()
}

/// The callers and ids of all agents' cancelled calls. Each agent's ids start at a random number.
static CANCELLED: RwLock<BTreeSet<(usize, u64)>> = RwLock::new(BTreeSet::new());

/// A call counts as cancelled while this lives.
pub(crate) struct Cancelled((usize, u64));

impl Cancelled {
    pub(crate) fn new(caller: usize, id: u64) -> Self {
        CANCELLED.write().insert((caller, id));
        Self((caller, id))
    }
}

impl Drop for Cancelled {
    fn drop(&mut self) {
        CANCELLED.write().remove(&self.0);
    }
}

/// Who made a call, and until when it waits.
#[derive(Debug, Clone, Copy)]
pub struct CallContext {
    pub(crate) caller: usize,
    pub(crate) id: u64,
    pub(crate) deadline: Instant,
}

impl CallContext {
    /// The call that this thread's handler is serving, or `None` outside a handler.
    pub fn current() -> Option<Self> {
        CURRENT.get()
    }

    pub(crate) fn set_current(call: Option<Self>) {
        CURRENT.set(call);
    }

    /// The caller, numbered as in the agent's group.
    pub fn caller(&self) -> usize {
        self.caller
    }

    /// When the caller gives up: its timeout, counted from the call's arrival.
    pub fn deadline(&self) -> Instant {
        clock::wake_time(self.deadline)
    }

    /// Whether nobody waits for the reply any more: the caller has cancelled or is gone, or the deadline has passed.
    ///
    /// It tells for as long as the handler runs, or its [`Responder`](crate::Responder) lives.
    pub fn is_cancelled(&self) -> bool {
        self.remaining().is_zero() || CANCELLED.read().contains(&(self.caller, self.id))
    }

    /// The time until the deadline, or zero once it has passed.
    pub fn remaining(&self) -> Duration {
        self.deadline.saturating_duration_since(clock::now())
    }
}
