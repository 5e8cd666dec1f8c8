//! Ending an agent from `async` code. The wait is that of the blocking form, on a thread of its own.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::thread;

use dist_core::process::spawn;
use parking_lot::Mutex;

use super::Core;
use crate::{Result, RpcError};

impl Core {
    /// Begins `end` now, and gives its result.
    pub(crate) fn in_background(
        self: &Arc<Self>,
        end: impl FnOnce(&Arc<Self>) -> Result<()> + Send + 'static,
    ) -> impl Future<Output = Result<()>> + Send + 'static {
        let slot = Arc::new(Mutex::new((None, None::<Waker>)));
        let (core, shared, allowed) = (Arc::clone(self), Arc::clone(&slot), self.check_may_end());
        let work = move || {
            let result = end(&core);
            // The caller's drop of the agent must be the last, which says goodbye.
            drop(core);
            let (_, task) = std::mem::replace(&mut *shared.lock(), (Some(result), None));
            task.into_iter().for_each(Waker::wake);
        };
        let start = |()| {
            spawn(thread::Builder::new().name("dist-rpc-end".to_owned()), work)
                .map_err(|error| RpcError::Internal { reason: format!("cannot start a thread: {error}") })
        };
        if let Err(error) = allowed.and_then(start) {
            slot.lock().0 = Some(Err(error));
        }
        poll_fn(move |task| {
            let (result, waker) = &mut *slot.lock();
            *waker = Some(task.waker().clone());
            result.take().map_or(Poll::Pending, Poll::Ready)
        })
    }
}
