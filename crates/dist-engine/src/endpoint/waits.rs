//! The list of a rank's sleeping calls: who waits for whom.

use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Instant;

use dist_core::process::{ThreadNumber, thread_number};
use parking_lot::Mutex;

use super::Endpoint;
use crate::call_log::CallLog;
use crate::call_site::CallSite;
use crate::lane::Lane;

/// How many mailboxes this process has. A call may come through any of them, and end a wait.
pub(crate) static MAILBOXES: AtomicUsize = AtomicUsize::new(0);

/// One thread's wait for one peer.
pub(crate) struct BlockedCall {
    pub thread: ThreadNumber,
    /// Tells it from the thread's earlier waits.
    pub id: u64,
    /// Where the call was made, and the user's call around it if a library made it.
    pub location: &'static Location<'static>,
    pub site: Option<CallSite>,
    pub call_log: Arc<CallLog>,
    pub number: u64,
    pub peer: usize,
    pub sending: bool,
    pub is_one_of_many: bool,
    /// The caller gave a timeout of its own.
    pub timed: bool,
    /// The lane's signal count that it sleeps at; with any other, it is about to wake.
    pub sleeps_at: u64,
    pub probed_at: Option<Instant>,
    /// The rank's collective calls when this one first slept.
    pub calls_before: u64,
}

impl BlockedCall {
    pub(crate) fn call(&self) -> String {
        name_call(&self.call_log, self.number, self.sending)
    }

    pub(crate) fn call_and_line(&self) -> String {
        match self.site {
            Some(CallSite { name, location }) => format!("{name} ({}) at {location}", self.call()),
            None => format!("{} at {}", self.call(), self.location),
        }
    }

    /// A receive that has slept through the rank's collective calls is a thread that listens, and holds nothing up.
    /// Nor does a wait that any of several peers can end.
    pub(crate) fn is_listener(&self, collective_calls: u64) -> bool {
        self.is_one_of_many || !self.call_log.is_collective() && self.calls_before != collective_calls
    }
}

pub(crate) fn name_call(call_log: &CallLog, number: u64, sending: bool) -> String {
    match (call_log.is_collective(), sending) {
        (true, _) => call_log.describe_call(number),
        (false, true) => "send".to_owned(),
        (false, false) => "recv".to_owned(),
    }
}

pub(crate) struct Waits {
    pub(crate) blocked_calls: Mutex<Vec<BlockedCall>>,
    next_id: AtomicU64,
    pub(crate) busy: AtomicUsize,
    awaiting: Mutex<Vec<ThreadNumber>>,
}

impl Default for Waits {
    fn default() -> Self {
        // Room from the start, so that the first call that sleeps allocates nothing.
        Self {
            blocked_calls: Mutex::new(Vec::with_capacity(4)),
            next_id: 0.into(),
            busy: 0.into(),
            awaiting: Mutex::default(),
        }
    }
}

impl Waits {
    pub(crate) fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, SeqCst)
    }

    /// Replaces a thread's entries.
    pub(crate) fn set(&self, thread: ThreadNumber, entries: impl IntoIterator<Item = BlockedCall>) {
        let mut blocked_calls = self.blocked_calls.lock();
        blocked_calls.retain(|blocked_call| blocked_call.thread != thread);
        blocked_calls.extend(entries);
    }

    pub(crate) fn awaiting(&self) -> Vec<ThreadNumber> {
        self.awaiting.lock().clone()
    }
}

/// A rank that only another rank can get going again.
#[derive(PartialEq)]
pub struct Stuck {
    /// The same in two looks if nothing has happened to the rank between them.
    pub signal_count: u64,
    /// Each sleeping call, and the rank that it waits for.
    pub waits: Vec<(String, usize)>,
}

impl Endpoint {
    /// For the simulator: whether this rank is stuck, and whether all of its blocked calls have probed their peers
    /// since `since`. `main` is its own thread, or `None` if that has ended.
    pub fn stuck(&self, main: Option<ThreadNumber>, since: Instant) -> Option<(Stuck, bool)> {
        let blocked_calls = self.waits.blocked_calls.lock();
        let signal_count = self.signal(Lane::Bulk).count();
        let main_sleeps = main.is_none_or(|main| {
            blocked_calls.iter().any(|blocked_call| blocked_call.thread == main)
                || !blocked_calls.is_empty() && self.waits.awaiting.lock().contains(&main)
        });
        let will_wake =
            blocked_calls.iter().any(|blocked_call| blocked_call.timed || blocked_call.sleeps_at != signal_count);
        if !main_sleeps || will_wake || self.waits.busy.load(SeqCst) > 0 {
            return None;
        }
        let waits = blocked_calls.iter().map(|blocked_call| (blocked_call.call(), blocked_call.peer)).collect();
        Some((
            Stuck { signal_count, waits },
            blocked_calls.iter().all(|blocked_call| blocked_call.probed_at > Some(since)),
        ))
    }
}

/// While this lives, its rank is not taken for deadlocked.
#[must_use]
pub struct Busy(Arc<Endpoint>);

impl Busy {
    pub(crate) fn new(endpoint: &Arc<Endpoint>) -> Self {
        endpoint.waits.busy.fetch_add(1, SeqCst);
        Self(Arc::clone(endpoint))
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.waits.busy.fetch_sub(1, SeqCst);
    }
}

/// Tells the search for deadlocks that the thread which made it sleeps until another thread's call ends.
#[must_use]
pub struct Awaiting(Arc<Endpoint>, ThreadNumber);

impl Awaiting {
    pub(crate) fn new(endpoint: &Arc<Endpoint>) -> Self {
        let thread = thread_number();
        endpoint.waits.awaiting.lock().push(thread);
        Self(Arc::clone(endpoint), thread)
    }
}

impl Drop for Awaiting {
    fn drop(&mut self) {
        self.0.waits.awaiting.lock().retain(|&thread| thread != self.1);
    }
}
