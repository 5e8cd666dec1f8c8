//! Running one call's handler, and sending its response.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use dist_core::log::panic_message;
use dist_engine::Busy;

use super::Core;
use super::worker::as_handler;
use crate::CallContext;
use crate::link::wire::{Action, Head, MAX_INLINE, Status};
use crate::link::{Body, Outgoing, lend};
use crate::state::{Answer, Handler, Invocation, Job, Reply, Respond, Wants};

impl Core {
    /// Runs a handler and responds. With `more_to_come`, the response waits to share a piece with the next ones.
    pub(super) fn serve(self: &Arc<Self>, mut job: Job, now: Instant, more_to_come: bool) -> bool {
        let wants = Wants { action: job.request.action, max_bytes: self.options.max_message_bytes };
        let address = Address { caller: job.caller, id: job.request.id, object: job.request.object, wants };
        let mut reply_handle = None;
        let call = CallContext { caller: job.caller, id: job.request.id, deadline: job.deadline };
        let handler = AssertUnwindSafe(|| {
            let mut defer = |handler: &Arc<Handler>| {
                Arc::clone(reply_handle.get_or_insert_with(|| ReplyHandle::new(self, address, handler)))
                    as Arc<dyn Respond>
            };
            let answer = if now < job.deadline {
                answer(&mut job, wants, &mut defer)
            } else {
                Some(Answer::error(Status::Skipped, ""))
            };
            self.links.spare.put(job.args.body);
            // These may be the last references to the program's values.
            drop((job.objects, job.handler));
            answer
        });
        let answer = as_handler(call, || catch_unwind(handler));
        let Some(answer) = answer.unwrap_or_else(|panic| Some(Answer::error(Status::Panicked, panic_message(&*panic))))
        else {
            return true;
        };
        if let Some(reply_handle) = reply_handle {
            reply_handle.respond(answer);
            return true;
        }
        let (head, payload) = self.response(address, answer);
        if more_to_come && address.caller != self.rank() && payload.len() <= MAX_INLINE {
            self.links.queue(address.caller, &head, payload);
            return false;
        }
        self.try_send(address.caller, head, payload)
    }

    fn response(self: &Arc<Self>, address: Address, answer: Answer) -> (Head<'static>, Outgoing<'static>) {
        let Wants { action, max_bytes } = address.wants;
        let (status, payload) = match answer.0 {
            Ok(Reply::Send(_)) if action == Action::OneWay => (Status::Ok, Vec::new().into()),
            Ok(Reply::Send(result)) if result.len() > max_bytes => {
                return self.response(address, Answer::too_large(result.len(), max_bytes));
            }
            Ok(Reply::Send(result)) => (Status::Ok, result),
            Ok(Reply::Keep(object)) => {
                self.update(|state| state.keep(address.caller, address.object, object));
                (Status::Ok, Vec::new().into())
            }
            Err((status, mut body)) => {
                body.truncate(max_bytes.max(MAX_INLINE));
                (status, body.into())
            }
        };
        (Head::Response { id: address.id, status }, payload)
    }
}

fn answer(job: &mut Job, wants: Wants, defer: &mut dyn FnMut(&Arc<Handler>) -> Arc<dyn Respond>) -> Option<Answer> {
    let object = job.objects.first();
    match (&job.handler, wants.action, object) {
        (_, Action::Method | Action::Fetch, None) => Some(Answer::failed("the remote value does not exist")),
        (Some(handler), ..) => {
            (handler.run)(Invocation { args: &mut job.args, object, wants, defer: &mut || defer(handler) })
        }
        (None, Action::Fetch, Some(object)) => Some((object.fetch)(&*object.value, wants)),
        (None, ..) => Some(Answer::empty()),
    }
}

/// Where a response goes.
#[derive(Clone, Copy)]
struct Address {
    caller: usize,
    id: u64,
    object: u64,
    wants: Wants,
}

/// The right to answer a call later. The worker holds it too until the handler returns, so as to report a panic.
struct ReplyHandle {
    core: Arc<Core>,
    address: Address,
    answered: AtomicBool,
    /// Shows a shutdown whose responder this is.
    _handler: Weak<Handler>,
    _busy: Busy,
}

impl ReplyHandle {
    fn new(core: &Arc<Core>, address: Address, handler: &Arc<Handler>) -> Arc<Self> {
        core.update(|state| {
            state.responders += 1;
            state.server.started.defer((address.caller, address.id));
        });
        Arc::new(Self {
            core: Arc::clone(core),
            address,
            answered: AtomicBool::new(false),
            _handler: Arc::downgrade(handler),
            _busy: core.group.busy(),
        })
    }
}

impl Respond for ReplyHandle {
    fn respond(&self, answer: Answer) {
        if !self.answered.swap(true, Ordering::Relaxed) {
            let (head, payload) = self.core.response(self.address, answer);
            self.core.send(self.address.caller, head, payload);
        }
    }

    fn respond_borrowed(&self, bytes: &[u8], deadline: Instant) {
        lend(bytes, |loan| {
            self.respond(Answer::send(Body::Lent(loan.clone()).into()));
            self.core.links.flush_until(deadline, || !loan.is_shared());
        });
    }
}

impl Drop for ReplyHandle {
    fn drop(&mut self) {
        if !*self.answered.get_mut() {
            self.respond(Answer::failed("its responder was dropped without a reply"));
        }
        self.core.update(|state| {
            state.responders -= 1;
            state.server.started.end((self.address.caller, self.address.id), &mut state.effects);
        });
    }
}
