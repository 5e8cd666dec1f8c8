//! The list of a rank's sleeping calls: who waits for whom.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::ThreadId;
use std::time::Instant;

use parking_lot::Mutex;

use super::endpoint::{Endpoint, Lane};
use super::record::Record;

pub(super) struct Sleeper {
    pub thread: ThreadId,
    pub record: Arc<Record>,
    pub number: u64,
    pub peer: usize,
    pub sending: bool,
    /// The caller gave a timeout of its own.
    pub timed: bool,
    /// The lane's signal count that it sleeps at; with any other, it is about to wake.
    pub sleeps_at: u64,
    pub probed_at: Option<Instant>,
    /// The rank's collective calls when this one first slept.
    pub calls_before: u64,
}

impl Sleeper {
    pub(super) fn call(&self) -> String {
        name_call(&self.record, self.number, self.sending)
    }
}

pub(super) fn name_call(record: &Record, number: u64, sending: bool) -> String {
    match (record.is_collective(), sending) {
        (true, _) => record.describe_call(number),
        (false, true) => "send".to_owned(),
        (false, false) => "recv".to_owned(),
    }
}

pub(crate) struct Waits {
    pub(super) sleepers: Mutex<Vec<Sleeper>>,
    busy: AtomicUsize,
    awaiting: Mutex<Vec<ThreadId>>,
}

impl Default for Waits {
    fn default() -> Self {
        // Room from the start, so that the first call that sleeps allocates nothing.
        Self { sleepers: Mutex::new(Vec::with_capacity(4)), busy: 0.into(), awaiting: Mutex::default() }
    }
}

impl Waits {
    /// Adds or updates the entry of the sleeper's thread.
    pub(super) fn set(&self, sleeper: Sleeper) {
        let mut sleepers = self.sleepers.lock();
        sleepers.retain(|other| other.thread != sleeper.thread);
        sleepers.push(sleeper);
    }

    pub(super) fn clear(&self, thread: ThreadId) {
        self.sleepers.lock().retain(|sleeper| sleeper.thread != thread);
    }
}

/// A rank that only another rank can get going again.
#[derive(PartialEq)]
pub(crate) struct Stuck {
    /// The same in two looks if nothing has happened to the rank between them.
    pub signal_count: u64,
    /// Each sleeping call, and the rank that it waits for.
    pub waits: Vec<(String, usize)>,
}

impl Endpoint {
    /// For the simulator: whether this rank is stuck, and whether all of its sleepers have probed their peers since
    /// `since`. `main` is its own thread, or `None` if that has ended.
    pub(crate) fn stuck(&self, main: Option<ThreadId>, since: Instant) -> Option<(Stuck, bool)> {
        let sleepers = self.waits.sleepers.lock();
        let signal_count = self.signal(Lane::Bulk).count();
        let main_sleeps = main.is_none_or(|main| {
            sleepers.iter().any(|sleeper| sleeper.thread == main)
                || !sleepers.is_empty() && self.waits.awaiting.lock().contains(&main)
        });
        let will_wake = sleepers.iter().any(|sleeper| sleeper.timed || sleeper.sleeps_at != signal_count);
        if !main_sleeps || will_wake || self.waits.busy.load(SeqCst) > 0 {
            return None;
        }
        let waits = sleepers.iter().map(|sleeper| (sleeper.call(), sleeper.peer)).collect();
        Some((Stuck { signal_count, waits }, sleepers.iter().all(|sleeper| sleeper.probed_at > Some(since))))
    }
}

/// While this lives, the simulator does not take its rank for deadlocked.
#[must_use]
pub struct Busy(Arc<Endpoint>);

impl Busy {
    pub(super) fn new(endpoint: &Arc<Endpoint>) -> Self {
        endpoint.waits.busy.fetch_add(1, SeqCst);
        Self(Arc::clone(endpoint))
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.waits.busy.fetch_sub(1, SeqCst);
    }
}

/// Tells the simulator that the thread which made it sleeps until another thread's call ends.
#[must_use]
pub struct Awaiting(Arc<Endpoint>, ThreadId);

impl Awaiting {
    pub(super) fn new(endpoint: &Arc<Endpoint>) -> Self {
        let thread = std::thread::current().id();
        endpoint.waits.awaiting.lock().push(thread);
        Self(Arc::clone(endpoint), thread)
    }
}

impl Drop for Awaiting {
    fn drop(&mut self) {
        self.0.waits.awaiting.lock().retain(|&thread| thread != self.1);
    }
}
