//! What a handler knows of its call.

use std::cell::Cell;
use std::time::{Duration, Instant};

use dist_core::process::clock;

thread_local! {
    /// The call that this thread is serving.
    static CURRENT: Cell<Option<CallContext>> = const { Cell::new(None) };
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

    /// The time until the deadline, or zero once it has passed.
    pub fn remaining(&self) -> Duration {
        self.deadline.saturating_duration_since(clock::now())
    }
}
