//! Writes that may block, as to a full pipe, done apart from the threads that keep time.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::threads::spawn_service;

/// The most writes that can wait.
const MOST_WAITING: usize = 1024;

/// Runs writes in order, on a thread that lasts only while there are some.
#[derive(Clone, Default)]
pub struct WriteQueue(Arc<(Mutex<State>, Condvar)>);

#[derive(Default)]
struct State {
    writes: VecDeque<Box<dyn FnOnce() + Send>>,
    has_thread: bool,
    /// A `flush` has already waited in vain for the current write.
    is_stuck: bool,
}

impl WriteQueue {
    /// Gives `false`, and drops the write, if the queue is full.
    #[must_use]
    pub fn push(&self, write: impl FnOnce() + Send + 'static) -> bool {
        let mut state = self.0.0.lock();
        if state.writes.len() == MOST_WAITING {
            return false;
        }
        state.writes.push_back(Box::new(write));
        if !std::mem::replace(&mut state.has_thread, true) {
            drop(state);
            let queue = self.clone();
            // That the process is out of threads may be the very thing to be said.
            if spawn_service("dist-write", move || queue.run()).is_err() {
                self.run();
            }
        }
        true
    }

    /// Waits until all is written, or for `max_wait`. Nobody waits twice for one write.
    pub fn flush(&self, max_wait: Duration) {
        let (mut state, emptied) = (self.0.0.lock(), &self.0.1);
        emptied.wait_while_for(&mut state, |state| state.has_thread && !state.is_stuck, max_wait);
        state.is_stuck = state.has_thread;
    }

    fn run(&self) {
        let mut state = self.0.0.lock();
        while let Some(write) = state.writes.pop_front() {
            MutexGuard::unlocked(&mut state, || drop(catch_unwind(AssertUnwindSafe(write))));
            state.is_stuck = false;
        }
        state.has_thread = false;
        self.0.1.notify_all();
    }
}
