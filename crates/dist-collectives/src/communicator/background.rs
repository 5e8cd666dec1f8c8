//! A queue of jobs, and the thread that runs them in order.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread::{self, ThreadId};

use dist_core::log::panic_message;
use dist_core::process::{clock, spawn};
use dist_engine::{Awaiting, CallSite, LockGuard};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::claim::Claim;
use super::{Communicator, Pending, State};
use crate::{CollectiveError, Result};

/// A further job waits until the queue is empty.
const MOST_JOBS: usize = 1 << 16;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(super) struct Queue {
    /// Jobs that have not ended. Changed under the lock, and read without it by every blocking call.
    jobs: AtomicUsize,
    /// Calls that were dropped while another held the turn. The next call counts them as refused.
    dropped: AtomicUsize,
    inner: Mutex<Inner>,
    emptied: Condvar,
}

#[derive(Default)]
struct Inner {
    /// The thread ends when this is dropped.
    worker: Option<(mpsc::Sender<Job>, ThreadId)>,
    /// A thread is waiting for the queue to empty, so its call is the next.
    has_waiter: bool,
    /// Tells the search for deadlocks that the waiter is stuck for as long as the jobs are.
    awaiting: Option<Awaiting>,
}

impl Inner {
    fn is_in_job(&self) -> bool {
        self.worker.as_ref().is_some_and(|(_, worker)| *worker == thread::current().id())
    }
}

impl Queue {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.jobs.load(Ordering::Acquire) == 0
    }

    pub(super) fn is_in_job(&self) -> bool {
        self.inner.lock().is_in_job()
    }

    /// The other ranks may make calls that this one never did, and must not pair them with its next.
    fn note_dropped(&self) {
        self.dropped.fetch_add(1, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn take_dropped(&self) -> usize {
        if self.dropped.load(Ordering::Relaxed) == 0 { 0 } else { self.dropped.swap(0, Ordering::Relaxed) }
    }

    fn end_job(&self) {
        let mut inner = self.inner.lock();
        if self.jobs.fetch_sub(1, Ordering::Release) == 1 {
            inner.awaiting = None;
            self.emptied.notify_one();
        }
    }
}

impl Communicator {
    /// Runs `job` on this communicator's background thread, after the jobs before it. Collective calls made later wait
    /// for it; sends and receives do not. The job may make any calls, so this is the asynchronous form of every
    /// operation.
    ///
    /// A job that fails counts as a refused call: unless it fails on every rank, the next call is a mismatch.
    ///
    /// Until its result is taken, a collective call from another thread fails with
    /// [`ConcurrentUse`](CollectiveError::ConcurrentUse), and so does the job. The communicator then fails on every
    /// rank.
    ///
    /// Once 65,536 jobs are waiting, it blocks until they have run.
    pub fn submit<R: Send + 'static>(&self, job: impl FnOnce(&Self) -> Result<R> + Send + 'static) -> Pending<R> {
        let group = self.backend().group();
        let (mut pending, promise) = Pending::new(group);
        match self.admit() {
            Err(error) => {
                self.shared.queue.note_dropped();
                promise.set(Err(error));
            }
            // A job's own jobs are part of it, and it may wait for them.
            Ok(None) => promise.set(job(self)),
            Ok(Some((worker, claim))) => {
                pending.claim.clone_from(&claim);
                let (communicator, site) = (self.clone(), CallSite::current());
                let job = Box::new(move || {
                    let _call = site.map(CallSite::resume);
                    let result = panic::catch_unwind(AssertUnwindSafe(|| job(&communicator)));
                    let result = result.unwrap_or_else(|panic| {
                        Err(communicator.job_failed(format!("it panicked: {}", panic_message(&*panic))))
                    });
                    if result.is_err() {
                        communicator.shared.queue.note_dropped();
                    }
                    drop(claim);
                    communicator.shared.queue.end_job();
                    // Before the caller wakes, so that the caller's own drop is the last and says goodbye.
                    drop(communicator);
                    promise.set(result);
                });
                worker.send(job).expect("the worker lives as long as the communicator");
            }
        }
        pending
    }

    /// Counts a new job and says where to send it, or gives `None` within a job.
    fn admit(&self) -> Result<Option<(mpsc::Sender<Job>, Option<Claim>)>> {
        self.backend().group().check_process()?;
        let queue = &self.shared.queue;
        let mut inner = queue.inner.lock();
        if inner.is_in_job() && !queue.is_empty() {
            return Ok(None);
        }
        let claim = self.claim()?;
        if inner.has_waiter || (queue.is_empty() && self.shared.state.is_locked()) {
            return Err(self.concurrent_use());
        }
        if queue.jobs.load(Ordering::Relaxed) >= MOST_JOBS {
            self.wait_for_queue(&mut inner)?;
        }
        let worker = match inner.worker.take() {
            Some(worker) => worker,
            None => self.start_worker()?,
        };
        queue.jobs.fetch_add(1, Ordering::Relaxed);
        Ok(Some((inner.worker.insert(worker).0.clone(), claim)))
    }

    fn claim(&self) -> Result<Option<Claim>> {
        let claim = (!self.settings.any_thread).then(|| self.shared.claims.add()).transpose();
        claim.map_err(|_| self.concurrent_use())
    }

    fn start_worker(&self) -> Result<(mpsc::Sender<Job>, ThreadId)> {
        let (sender, jobs) = mpsc::channel::<Job>();
        // A job's result, and its caller's waker, are the user's code too: neither may end the thread.
        let work = move || jobs.into_iter().for_each(|job| drop(panic::catch_unwind(AssertUnwindSafe(job))));
        match spawn(thread::Builder::new().name("dist-collectives".to_owned()), work) {
            Ok(worker) => Ok((sender, worker.thread().id())),
            Err(error) => Err(self.job_failed(format!("cannot start a thread: {error}"))),
        }
    }

    fn job_failed(&self, reason: String) -> CollectiveError {
        CollectiveError::JobFailed { rank: self.job_rank(), reason }
    }

    #[cold]
    pub(super) fn take_turn_after_queue(&self) -> Result<LockGuard<'_, State>> {
        self.backend().group().check_process()?;
        let mut inner = self.shared.queue.inner.lock();
        if !inner.is_in_job() {
            self.claim()?;
            if inner.has_waiter {
                return Err(self.concurrent_use());
            }
            self.wait_for_queue(&mut inner).inspect_err(|_| self.shared.queue.note_dropped())?;
        }
        self.try_turn()
    }

    fn wait_for_queue(&self, inner: &mut MutexGuard<'_, Inner>) -> Result<()> {
        let (queue, group) = (&self.shared.queue, self.backend().group());
        // Twice the default, so that a job's own timeout, which names the late rank, comes first.
        let waited = self.settings.timeout.unwrap_or(2 * group.config().timeout);
        inner.has_waiter = true;
        if !queue.is_empty() {
            // A wait with a timeout of its own is no deadlock.
            inner.awaiting = self.settings.timeout.is_none().then(|| group.awaiting());
            clock::wait_for(&queue.emptied, inner, waited, |_| queue.is_empty());
        }
        (inner.has_waiter, inner.awaiting) = (false, None);
        if queue.is_empty() { Ok(()) } else { Err(CollectiveError::QueueTimeout { waited }) }
    }
}
