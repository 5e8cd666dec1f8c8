//! How a handler replies later.

use std::fmt;
use std::sync::Arc;

use crate::CallContext;
use crate::state::{Answer, Respond, Wants};

/// Answers one call, at any time and from any thread. Dropping it fails the call.
///
/// Until then the call takes no permit of the pool. It counts in its caller's window until it is
/// [cancelled](CallContext::is_cancelled), and a [`shutdown`](crate::RpcAgent::shutdown) waits for it even then.
pub struct Responder<T = Vec<u8>> {
    pub(crate) reply_handle: Arc<dyn Respond>,
    pub(crate) context: CallContext,
    pub(crate) wants: Wants,
    /// The function is not typed.
    pub(crate) is_plain: bool,
    pub(crate) answer: fn(T, Wants) -> Answer,
}

impl<T> Responder<T> {
    /// The call's caller and deadline, and whether it is cancelled.
    pub fn context(&self) -> CallContext {
        self.context
    }

    /// Sends what a handler would have returned. It never waits, and does nothing if the caller is gone.
    pub fn reply(self, result: Result<T, String>) {
        self.reply_handle.respond(result.map_or_else(Answer::failed, |value| (self.answer)(value, self.wants)));
    }
}

impl Responder {
    /// Replies to a call of plain bytes from where they lie. It returns once they have left, or at the call's deadline.
    pub fn reply_slice(self, bytes: &[u8]) {
        if self.is_plain {
            self.reply_handle.respond_borrowed(bytes, self.context.deadline);
        } else {
            self.reply(Ok(bytes.to_vec()));
        }
    }
}

impl<T> fmt::Debug for Responder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Responder").field("context", &self.context).finish_non_exhaustive()
    }
}
