//! A call that is under way.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use dist_core::process::clock;

use crate::link::Payload;
use crate::options::deadline_after;
use crate::runtime::{Core, Sent, Wait};
use crate::state::Outcome;
use crate::typed::function::Decode;
use crate::{Result, RpcError};

/// The result of a call, to come: wait for it, or await it under any runtime.
///
/// Dropping it lets the call run on and discards the result, unless it is to [cancel on drop](Self::cancel_on_drop).
#[must_use = "the result tells whether the call succeeded; use `notify` for a one-way call"]
pub struct PendingCall<T = Vec<u8>> {
    /// An error if the call was refused, or once its result is taken.
    call: Result<UnderWay, Option<RpcError>>,
    decode: Decode<T>,
    cancels_on_drop: bool,
}

struct UnderWay {
    core: Arc<Core>,
    sent: Sent,
    function: Box<str>,
    wait: Option<Wait>,
}

impl<T> PendingCall<T> {
    pub(crate) fn new(core: &Arc<Core>, function: &str, sent: Result<Sent>, decode: Decode<T>) -> Self {
        let call = sent.map(|sent| UnderWay { core: Arc::clone(core), sent, function: function.into(), wait: None });
        Self { call: call.map_err(Some), decode, cancels_on_drop: false }
    }

    /// Waits for the result, at most until the call's deadline.
    pub fn wait(mut self) -> Result<T> {
        let outcome = match &mut self.call {
            Ok(call) => call.wait(call.sent.deadline),
            Err(_) => None,
        };
        self.finish(outcome)
    }

    /// Waits for the result for at most `timeout`. After `None` the call is still under way, and can be waited on again.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Result<T>> {
        let outcome = match &mut self.call {
            Ok(call) => Some(call.wait(deadline_after(clock::now(), timeout))?),
            Err(_) => None,
        };
        Some(self.finish(outcome))
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.call.as_ref().map_or(true, |call| call.core.has_ended(&call.sent))
    }

    /// Gives the call up. The callee skips it or tells its handler, and any reply is discarded.
    pub fn cancel(mut self) {
        if let Ok(call) = std::mem::replace(&mut self.call, Err(None)) {
            call.core.give_up(call.sent.id);
        }
    }

    /// The same call, which dropping it [cancels](Self::cancel).
    pub fn cancel_on_drop(mut self) -> Self {
        self.cancels_on_drop = true;
        self
    }

    fn finish(&mut self, outcome: Option<Outcome>) -> Result<T> {
        let taken = || RpcError::InvalidArgument { reason: "the result of this call was already taken".to_owned() };
        let call = std::mem::replace(&mut self.call, Err(None)).map_err(|error| error.unwrap_or_else(taken))?;
        let result = call.core.conclude(&call.sent, &call.function, outcome.unwrap_or(Outcome::Expired))?;
        decode_result(&call.core, call.sent.callee, &call.function, result, self.decode)
    }
}

impl UnderWay {
    fn wait(&mut self, until: Instant) -> Option<Outcome> {
        self.core.wait(&self.sent, &self.function, &mut self.wait, until).unwrap_or_else(|overloaded| {
            self.core.give_up(self.sent.id);
            Some(Outcome::Failed(overloaded))
        })
    }
}

pub(crate) fn decode_result<T>(
    core: &Core,
    callee: usize,
    function: &str,
    result: Payload,
    decode: Decode<T>,
) -> Result<T> {
    decode(result).map_err(|reason| RpcError::TypeMismatch {
        rank: core.job_rank(callee),
        function: function.to_owned(),
        reason: format!("the result cannot be decoded: {reason}"),
    })
}

impl<T> Future for PendingCall<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        match self.call.as_mut().map(|call| call.core.poll(&call.sent, &call.function, &mut call.wait, context.waker()))
        {
            Ok(None) => Poll::Pending,
            Ok(outcome) => Poll::Ready(self.finish(outcome)),
            Err(_) => Poll::Ready(self.finish(None)),
        }
    }
}

impl<T> Drop for PendingCall<T> {
    fn drop(&mut self) {
        match &self.call {
            Ok(call) if self.cancels_on_drop => drop(call.core.give_up(call.sent.id)),
            Ok(call) => call.core.update(|state| state.calls.detach(call.sent.id, &mut state.effects)),
            Err(_) => {}
        }
    }
}

impl<T> fmt::Debug for PendingCall<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let call = self.call.as_ref().map(|call| (call.sent.callee, &call.function));
        f.debug_tuple("PendingCall").field(&call).finish()
    }
}
