//! The asynchronous forms of the common operations, which take owned buffers.

use dist_engine::CallSite;

use super::{Communicator, Pending};
use crate::{Element, Reduction};

impl Communicator {
    /// [`allreduce`](Self::allreduce) in the background. The result is the buffer.
    #[track_caller]
    pub fn allreduce_async<T, B>(&self, mut data: B, op: impl Reduction<T> + Send + 'static) -> Pending<B>
    where
        T: Element,
        B: AsMut<[T]> + Send + 'static,
    {
        let _call = CallSite::enter("allreduce_async");
        self.submit(move |this| this.allreduce(data.as_mut(), op).map(|()| data))
    }

    /// [`reduce`](Self::reduce) in the background. The result is the buffer.
    #[track_caller]
    pub fn reduce_async<T, B>(&self, mut data: B, op: impl Reduction<T> + Send + 'static, root: usize) -> Pending<B>
    where
        T: Element,
        B: AsMut<[T]> + Send + 'static,
    {
        let _call = CallSite::enter("reduce_async");
        self.submit(move |this| this.reduce(data.as_mut(), op, root).map(|()| data))
    }

    /// [`broadcast`](Self::broadcast) in the background. The result is the buffer.
    #[track_caller]
    pub fn broadcast_async<T: Element, B: AsMut<[T]> + Send + 'static>(&self, mut data: B, root: usize) -> Pending<B> {
        let _call = CallSite::enter("broadcast_async");
        self.submit(move |this| this.broadcast(data.as_mut(), root).map(|()| data))
    }

    /// [`all_gather`](Self::all_gather) in the background. The result is both buffers.
    #[track_caller]
    pub fn all_gather_async<T, A, B>(&self, part: A, mut whole: B) -> Pending<(A, B)>
    where
        T: Element,
        A: AsRef<[T]> + Send + 'static,
        B: AsMut<[T]> + Send + 'static,
    {
        let _call = CallSite::enter("all_gather_async");
        self.submit(move |this| this.all_gather(part.as_ref(), whole.as_mut()).map(|()| (part, whole)))
    }

    /// [`reduce_scatter`](Self::reduce_scatter) in the background. The result is both buffers.
    #[track_caller]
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
        let _call = CallSite::enter("reduce_scatter_async");
        self.submit(move |this| this.reduce_scatter(whole.as_ref(), part.as_mut(), op).map(|()| (whole, part)))
    }

    /// [`all_to_all`](Self::all_to_all) in the background. The result is both buffers.
    #[track_caller]
    pub fn all_to_all_async<T, A, B>(&self, send: A, mut recv: B) -> Pending<(A, B)>
    where
        T: Element,
        A: AsRef<[T]> + Send + 'static,
        B: AsMut<[T]> + Send + 'static,
    {
        let _call = CallSite::enter("all_to_all_async");
        self.submit(move |this| this.all_to_all(send.as_ref(), recv.as_mut()).map(|()| (send, recv)))
    }

    /// [`barrier`](Self::barrier) in the background.
    #[track_caller]
    pub fn barrier_async(&self) -> Pending<()> {
        let _call = CallSite::enter("barrier_async");
        self.submit(Self::barrier)
    }
}
