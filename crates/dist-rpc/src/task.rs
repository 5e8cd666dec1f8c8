//! A call of an `async` handler, as a future for the program's runtime.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use dist_core::log::panic_message;

use crate::CallContext;
use crate::call_context::take_awaits_call;
use crate::link::wire::Status;
use crate::runtime::Core;
use crate::state::{Answer, Respond};

/// One call of a handler of [`register_async`](crate::RpcAgent::register_async). Spawn it on any runtime.
///
/// It holds a place in the agent's pool, but for while it awaits a call of its own. Once its call is cancelled or has
/// timed out, it drops the handler's future. Dropping it fails the call.
#[must_use = "the handler runs only once this is spawned"]
pub struct HandlerTask {
    core: Arc<Core>,
    context: CallContext,
    /// Until it has ended.
    work: Option<(Work, Arc<dyn Respond>)>,
    permit: Permit,
}

type Work = Pin<Box<dyn Future<Output = Answer> + Send>>;

#[derive(Clone, Copy, PartialEq)]
enum Permit {
    Held,
    Yielded,
    Wanted,
    Returned,
}

impl HandlerTask {
    /// Is made by the worker that has taken the call, whose permit it thereby inherits.
    pub(crate) fn new(
        core: Arc<Core>,
        context: CallContext,
        reply_handle: Arc<dyn Respond>,
        work: impl Future<Output = Answer> + Send + 'static,
    ) -> Self {
        core.update(|state| state.pool.start_handler());
        Self { core, context, work: Some((Box::pin(work), reply_handle)), permit: Permit::Held }
    }

    fn end(&mut self, answer: Option<Answer>) {
        if let Some((work, reply_handle)) = self.work.take() {
            drop(work);
            answer.into_iter().for_each(|answer| reply_handle.respond(answer));
        }
        let permit = std::mem::replace(&mut self.permit, Permit::Returned);
        if permit != Permit::Returned {
            self.core.update(|state| {
                if permit == Permit::Yielded {
                    state.pool.want_permit_back();
                }
                if permit != Permit::Held {
                    state.pool.resume();
                }
                state.pool.finish_handler();
            });
        }
    }
}

impl Future for HandlerTask {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<()> {
        let Self { core, context, work: Some((work, _)), permit } = &mut *self else { return Poll::Ready(()) };
        let is_cancelled = core.update(|state| {
            if *permit == Permit::Yielded {
                state.pool.want_permit_back();
                *permit = Permit::Wanted;
            }
            if *permit == Permit::Wanted && state.pool.can_resume() {
                state.pool.resume();
                *permit = Permit::Held;
            } else if *permit == Permit::Wanted {
                state.resuming_tasks.push(task.waker().clone());
            }
            state.server.started.watch((context.caller, context.id), task.waker(), &mut state.effects)
        });
        let answer = match *permit {
            _ if is_cancelled => Answer::error(Status::Failed, "it was cancelled"),
            Permit::Held => {
                let outer = CallContext::current();
                CallContext::set_current(Some(*context));
                take_awaits_call();
                let polled = catch_unwind(AssertUnwindSafe(|| work.as_mut().poll(task)));
                CallContext::set_current(outer);
                match polled {
                    Ok(Poll::Ready(answer)) => answer,
                    Err(panic) => Answer::error(Status::Panicked, panic_message(&*panic)),
                    Ok(Poll::Pending) => {
                        if take_awaits_call() && core.update(|state| state.pool.yield_permit()) {
                            *permit = Permit::Yielded;
                        }
                        return Poll::Pending;
                    }
                }
            }
            _ => return Poll::Pending,
        };
        self.end(Some(answer));
        Poll::Ready(())
    }
}

impl Drop for HandlerTask {
    fn drop(&mut self) {
        self.end(Some(Answer::failed("its runtime dropped its task")));
    }
}

impl fmt::Debug for HandlerTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HandlerTask").field("context", &self.context).finish_non_exhaustive()
    }
}
