//! Asynchronous calls: a queue of jobs, and the thread that runs them in order.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread::{self, ThreadId};

use dist_transport::engine::Awaiting;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{Communicator, Pending, State};
use crate::{CollectiveError, Element, Reduction, Result};

/// A further job waits until the queue is empty.
const MOST_JOBS: usize = 1 << 16;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(super) struct Queue {
    /// Jobs that have not ended. Changed under the lock, and read without it by every blocking call.
    jobs: AtomicUsize,
    inner: Mutex<Inner>,
    emptied: Condvar,
}

#[derive(Default)]
struct Inner {
    /// The thread ends when this is dropped.
    worker: Option<(mpsc::Sender<Job>, ThreadId)>,
    /// A thread is waiting for the queue to empty, so its call is the next.
    has_waiter: bool,
    /// Tells the simulator that the waiter is stuck for as long as the jobs are.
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

    fn end_job(&self) {
        let mut inner = self.inner.lock();
        if self.jobs.fetch_sub(1, Ordering::Release) == 1 {
            inner.awaiting = None;
            self.emptied.notify_one();
        }
    }
}

impl Communicator {
    /// Runs `job` on this communicator's background thread, after the jobs before it. Blocking calls made later wait for
    /// it. The job may make any calls, so this is the asynchronous form of every operation.
    ///
    /// Once 65,536 jobs are waiting, it blocks until they have run.
    pub fn submit<R: Send + 'static>(&self, job: impl FnOnce(&Self) -> Result<R> + Send + 'static) -> Pending<R> {
        let group = self.backend().group();
        let (pending, promise) = Pending::new(group);
        match self.admit() {
            Err(error) => promise.keep(Err(error)),
            // A job's own jobs are part of it, and it may wait for them.
            Ok(None) => promise.keep(job(self)),
            Ok(Some(worker)) => {
                let communicator = self.clone();
                let job = Box::new(move || {
                    let result = panic::catch_unwind(AssertUnwindSafe(|| job(&communicator)));
                    let result = result.unwrap_or_else(|panic| Err(communicator.job_panicked(&*panic)));
                    communicator.shared.queue.end_job();
                    // Before the caller wakes, so that the caller's own drop is the last and says goodbye.
                    drop(communicator);
                    promise.keep(result);
                });
                worker.send(job).expect("the worker lives as long as the communicator");
            }
        }
        pending
    }

    /// Counts a new job and says where to send it, or gives `None` within a job.
    fn admit(&self) -> Result<Option<mpsc::Sender<Job>>> {
        let queue = &self.shared.queue;
        let mut inner = queue.inner.lock();
        if inner.is_in_job() && !queue.is_empty() {
            return Ok(None);
        }
        if inner.has_waiter || (queue.is_empty() && self.shared.state.is_locked()) {
            return Err(CollectiveError::ConcurrentUse);
        }
        if queue.jobs.load(Ordering::Relaxed) >= MOST_JOBS {
            self.wait_for_queue(&mut inner);
        }
        let worker = match inner.worker.take() {
            Some(worker) => worker,
            None => self.start_worker()?,
        };
        queue.jobs.fetch_add(1, Ordering::Relaxed);
        Ok(Some(inner.worker.insert(worker).0.clone()))
    }

    fn start_worker(&self) -> Result<(mpsc::Sender<Job>, ThreadId)> {
        let (sender, jobs) = mpsc::channel::<Job>();
        // A job's result, and its caller's waker, are the user's code too: neither may end the thread.
        let work = move || jobs.into_iter().for_each(|job| drop(panic::catch_unwind(AssertUnwindSafe(job))));
        match thread::Builder::new().name("dist-collectives".to_owned()).spawn(work) {
            Ok(worker) => Ok((sender, worker.thread().id())),
            Err(error) => Err(self.job_failed(format!("cannot start a thread: {error}"))),
        }
    }

    fn job_panicked(&self, panic: &(dyn Any + Send)) -> CollectiveError {
        let message = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
        self.job_failed(format!("it panicked: {}", message.unwrap_or("(no message)")))
    }

    /// The other ranks may make calls that this job never did.
    fn job_failed(&self, reason: String) -> CollectiveError {
        if let Ok(mut state) = self.try_turn() {
            state.sequence.refuse();
        }
        CollectiveError::JobFailed { rank: self.job_rank(), reason }
    }

    #[cold]
    pub(super) fn take_turn_after_queue(&self) -> Result<MutexGuard<'_, State>> {
        let mut inner = self.shared.queue.inner.lock();
        if !inner.is_in_job() {
            if inner.has_waiter {
                return Err(CollectiveError::ConcurrentUse);
            }
            self.wait_for_queue(&mut inner);
        }
        self.try_turn()
    }

    /// Each call in the queue has a deadline, so this wait has one too.
    fn wait_for_queue(&self, inner: &mut MutexGuard<'_, Inner>) {
        let queue = &self.shared.queue;
        inner.has_waiter = true;
        while !queue.is_empty() {
            inner.awaiting = Some(self.backend().group().awaiting());
            queue.emptied.wait(inner);
        }
        inner.has_waiter = false;
    }

    /// [`allreduce`](Self::allreduce) in the background. The result is the buffer.
    pub fn allreduce_async<T, B>(&self, mut data: B, op: impl Reduction<T> + Send + 'static) -> Pending<B>
    where
        T: Element,
        B: AsMut<[T]> + Send + 'static,
    {
        self.submit(move |this| this.allreduce(data.as_mut(), op).map(|()| data))
    }

    /// [`reduce`](Self::reduce) in the background. The result is the buffer.
    pub fn reduce_async<T, B>(&self, mut data: B, op: impl Reduction<T> + Send + 'static, root: usize) -> Pending<B>
    where
        T: Element,
        B: AsMut<[T]> + Send + 'static,
    {
        self.submit(move |this| this.reduce(data.as_mut(), op, root).map(|()| data))
    }

    /// [`broadcast`](Self::broadcast) in the background. The result is the buffer.
    pub fn broadcast_async<T: Element, B: AsMut<[T]> + Send + 'static>(&self, mut data: B, root: usize) -> Pending<B> {
        self.submit(move |this| this.broadcast(data.as_mut(), root).map(|()| data))
    }

    /// [`all_gather`](Self::all_gather) in the background. The result is both buffers.
    pub fn all_gather_async<T, A, B>(&self, part: A, mut whole: B) -> Pending<(A, B)>
    where
        T: Element,
        A: AsRef<[T]> + Send + 'static,
        B: AsMut<[T]> + Send + 'static,
    {
        self.submit(move |this| this.all_gather(part.as_ref(), whole.as_mut()).map(|()| (part, whole)))
    }

    /// [`reduce_scatter`](Self::reduce_scatter) in the background. The result is both buffers.
    pub fn reduce_scatter_async<T, A, B>(
        &self,
        whole: A,
        mut part: B,
        op: impl Reduction<T> + Send + 'static,
    ) -> Pending<(A, B)>
    where
        T: Element,
        A: AsRef<[T]> + Send + 'static,
        B: AsMut<[T]> + Send + 'static,
    {
        self.submit(move |this| this.reduce_scatter(whole.as_ref(), part.as_mut(), op).map(|()| (whole, part)))
    }

    /// [`all_to_all`](Self::all_to_all) in the background. The result is both buffers.
    pub fn all_to_all_async<T, A, B>(&self, send: A, mut recv: B) -> Pending<(A, B)>
    where
        T: Element,
        A: AsRef<[T]> + Send + 'static,
        B: AsMut<[T]> + Send + 'static,
    {
        self.submit(move |this| this.all_to_all(send.as_ref(), recv.as_mut()).map(|()| (send, recv)))
    }

    /// [`barrier`](Self::barrier) in the background.
    pub fn barrier_async(&self) -> Pending<()> {
        self.submit(Self::barrier)
    }
}
