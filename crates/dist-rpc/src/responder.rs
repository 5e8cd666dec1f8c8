//! How a handler replies later.

use std::fmt;
use std::sync::Arc;

use crate::CallContext;
use crate::state::{Answer, Respond, Wants};

/// Answers one call, at any time and from any thread. Dropping it fails the call.
///
/// Until then the call takes no permit of the pool, but counts in its caller's window, and a
/// [`shutdown`](crate::RpcAgent::shutdown) waits for it even if the caller has given up.
pub struct Responder<T = Vec<u8>> {
    pub(crate) reply_handle: Arc<dyn Respond>,
    pub(crate) context: CallContext,
    pub(crate) wants: Wants,
    pub(crate) answer: fn(T, Wants) -> Answer,
}

impl<T> Responder<T> {
    /// The call's caller and deadline.
    pub fn context(&self) -> CallContext {
        self.context
    }

    /// Sends what a handler would have returned. It never waits, and does nothing if the caller is gone.
    pub fn reply(self, result: Result<T, String>) {
        self.reply_handle.respond(result.map_or_else(Answer::failed, |value| (self.answer)(value, self.wants)));
    }
}

impl<T> fmt::Debug for Responder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Responder").field("context", &self.context).finish_non_exhaustive()
    }
}
