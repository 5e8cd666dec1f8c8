//! Communication that runs behind the computation, in the order in which it was asked for.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use dist_collectives::{Communicator, Pending};
use parking_lot::Mutex;

use crate::Result;

/// Work that has been started.
pub(super) type Job<R> = Pending<Result<R>>;

/// Runs work on `S`, on the caller's thread or on another.
pub(super) struct Background<S> {
    /// Lends its thread and its queue. The work brings its own communicators, which need not be on host memory.
    executor: Communicator,
    state: Arc<Mutex<S>>,
    unfinished: VecDeque<Job<()>>,
    /// How long the caller has waited for work, or done it.
    pub(super) blocked: Duration,
}

impl<S: Send + 'static> Background<S> {
    pub(super) fn new(comm: &Communicator, state: S) -> Self {
        let state = Arc::new(Mutex::new(state));
        Self {
            executor: comm.duplicate().with_any_thread(true),
            state,
            unfinished: VecDeque::new(),
            blocked: Duration::ZERO,
        }
    }

    /// A way to the state from elsewhere, which does not keep it alive.
    pub(super) fn handle(&self) -> Handle<S> {
        Handle { executor: self.executor.clone(), state: Arc::downgrade(&self.state) }
    }

    /// Starts work, which the caller must [`wait`](Self::wait) for before the next [`run`](Self::run).
    pub(super) fn start<R>(&self, work: impl FnOnce(&mut S) -> Result<R> + Send + 'static) -> Job<R>
    where
        R: Send + 'static,
    {
        let state = self.state.clone();
        self.executor.submit(move |_| Ok(work(&mut state.lock())))
    }

    /// Starts work whose error the next [`run`](Self::run) returns.
    pub(super) fn queue(&mut self, work: impl FnOnce(&mut S) -> Result<()> + Send + 'static) {
        let job = self.start(work);
        self.unfinished.push_back(job);
    }

    pub(super) fn wait<R: Send + 'static>(&mut self, job: Job<R>) -> Result<R> {
        self.timed(|| job.wait()?)
    }

    /// Does work on this thread, after all that is queued.
    pub(super) fn run<R>(&mut self, work: impl FnOnce(&mut S) -> Result<R>) -> Result<R> {
        while let Some(job) = self.unfinished.pop_front() {
            self.wait(job)?;
        }
        let state = self.state.clone();
        self.timed(|| work(&mut state.lock()))
    }

    /// Waits for all that is queued, however it ends.
    pub(super) fn abandon(&mut self) {
        self.unfinished.drain(..).for_each(|job| drop(job.wait()));
    }

    /// Counts `work` as time spent communicating.
    fn timed<R>(&mut self, work: impl FnOnce() -> R) -> R {
        let start = Instant::now();
        let outcome = work();
        self.blocked += start.elapsed();
        outcome
    }
}

pub(super) struct Handle<S> {
    executor: Communicator,
    state: Weak<Mutex<S>>,
}

impl<S: Send + 'static> Handle<S> {
    /// Does work after all that has been started, or gives `None` if the state is gone.
    pub(super) fn run<R>(&self, work: impl FnOnce(&mut S) -> Result<R> + Send + 'static) -> Result<Option<R>>
    where
        R: Send + 'static,
    {
        let Some(state) = self.state.upgrade() else { return Ok(None) };
        // Each unfinished job has a reference, as the owner and this call do.
        let is_idle = Arc::strong_count(&state) <= 2;
        let work = move || work(&mut state.lock()).map(Some);
        if is_idle { work() } else { self.executor.submit(|_| Ok(work())).wait()? }
    }
}
