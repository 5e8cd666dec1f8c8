//! Sends and receives that go on while their caller does something else.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::Communicator;
use super::envelope::{Source, Status, Tag, typed};
use super::messages::{incoming, incoming_uneven, outgoing};
use crate::{Element, Result};

impl Communicator {
    /// Begins a [`send_tagged`](Self::send_tagged). `data` may be a `Vec`, an array, an `Arc<[T]>` or a
    /// [`SharedBuffer`](crate::SharedBuffer). For borrowed slices, see [`Batch::run_during`](crate::Batch::run_during).
    pub fn isend<T: Element, B: AsRef<[T]> + Send + 'static>(&self, data: B, to: usize, tag: u32) -> Request<B> {
        self.request(self.shared.messages.start(data, |data| outgoing((*data).as_ref(), to, tag)))
    }

    /// Begins a [`recv_tagged`](Self::recv_tagged). Receives get their messages in the order in which they began.
    pub fn irecv<T: Element, B: AsMut<[T]> + Send + 'static>(
        &self,
        data: B,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Request<B> {
        let (from, tag) = (from.into(), tag.into());
        self.request(self.shared.messages.start(data, |data| incoming(data.as_mut(), from, tag)))
    }

    /// Like [`irecv`](Self::irecv), but resizes `data` to the message's length.
    pub fn irecv_uneven<T: Element>(
        &self,
        data: Vec<T>,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Request<Vec<T>> {
        let (from, tag) = (from.into(), tag.into());
        self.request(self.shared.messages.start(data, |data| incoming_uneven(data, from, tag)))
    }

    fn request<B: Send>(&self, inner: dist_engine::Request<B>) -> Request<B> {
        Request { inner: Some(inner), timeout: self.settings.timeout }
    }
}

/// A send or receive that is under way. It owns its buffer, and gives it back when it is waited for or awaited.
///
/// It moves whether or not anyone waits for it. If it is dropped, a send goes on, and a receive is cancelled, or loses
/// its message if that has begun to arrive.
///
/// ```
/// # dist_transport::testing::Simulation::new(3).run(|backend| {
/// # let comm = dist_collectives::Communicator::new(backend);
/// let (next, previous) = ((comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
/// let (receive, send) = (comm.irecv([0u64], previous, 7), comm.isend([comm.rank() as u64], next, 7));
/// let (got, status) = receive.wait().unwrap();
/// assert_eq!((got, status.rank), ([previous as u64], previous));
/// send.wait().unwrap();
/// # });
/// ```
#[must_use = "a receive that is dropped is cancelled, and nobody hears of the failure of a send that is"]
pub struct Request<B: Send + 'static> {
    /// Until the future has given its result.
    inner: Option<dist_engine::Request<B>>,
    timeout: Option<Duration>,
}

impl<B: Send + 'static> Request<B> {
    /// Waits for it. After an error it is over, and a message that has not begun to arrive stays queued.
    #[track_caller]
    pub fn wait(mut self) -> Result<(B, Status)> {
        self.finish()
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn test(&mut self) -> bool {
        self.inner.as_mut().is_none_or(dist_engine::Request::test)
    }

    #[inline]
    #[track_caller]
    fn finish(&mut self) -> Result<(B, Status)> {
        let inner = self.inner.take().expect("a request that has been awaited has no second result");
        let (buffer, envelope) = inner.wait(self.timeout).map_err(typed)?;
        Ok((buffer, Status::new(envelope)))
    }
}

/// Waits for all requests, and gives their results in order. After an error, the rest are dropped.
#[track_caller]
pub fn wait_all<B: Send + 'static>(requests: impl IntoIterator<Item = Request<B>>) -> Result<Vec<(B, Status)>> {
    // An iterator may begin each request only when it is asked for it.
    let requests = Vec::from_iter(requests);
    let mut results = Vec::with_capacity(requests.len());
    for request in requests {
        results.push(request.wait()?);
    }
    Ok(results)
}

/// Waits until one of the requests is done or has failed, and gives its index, or `None` if there are none.
///
/// Take it out, and [`wait`](Request::wait) gives its result at once. The timeout is that of the first request.
#[track_caller]
pub fn wait_any<B: Send + 'static>(requests: &mut [Request<B>]) -> Result<Option<usize>> {
    let Some(timeout) = requests.first().map(|request| request.timeout) else { return Ok(None) };
    match requests.iter_mut().map(|request| request.inner.as_mut()).collect::<Option<Vec<_>>>() {
        Some(mut inner) => dist_engine::Request::wait_any(&mut inner, timeout).map(Some).map_err(typed),
        None => Ok(requests.iter().position(|request| request.inner.is_none())),
    }
}

/// The buffer is never pinned.
impl<B: Send + 'static> Unpin for Request<B> {}

impl<B: Send + 'static> Future for Request<B> {
    type Output = Result<(B, Status)>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { inner, timeout } = &mut *self;
        inner.as_mut().map_or(Poll::Ready(()), |inner| inner.watch(context.waker(), *timeout)).map(|()| self.finish())
    }
}

impl<B: Send + 'static> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}
