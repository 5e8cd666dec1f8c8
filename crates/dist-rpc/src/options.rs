//! An agent's settings.

use std::time::{Duration, Instant};

/// The settings of one [`RpcAgent`](crate::RpcAgent). Ranks need agree only on [`elastic`](Self::elastic).
///
/// ```
/// let options = dist_rpc::RpcOptions::default().pool_size(2).timeout(std::time::Duration::from_secs(10));
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct RpcOptions {
    pub(crate) pool_size: usize,
    pub(crate) max_waiting_handlers: usize,
    pub(crate) timeout: Option<Duration>,
    pub(crate) registration_grace: Duration,
    pub(crate) max_message_bytes: usize,
    pub(crate) window_calls: usize,
    pub(crate) window_bytes: usize,
    pub(crate) elastic: bool,
}

impl Default for RpcOptions {
    fn default() -> Self {
        Self {
            pool_size: 16,
            max_waiting_handlers: 512,
            timeout: None,
            registration_grace: Duration::from_secs(1),
            max_message_bytes: 1 << 30,
            window_calls: 1024,
            window_bytes: 64 << 20,
            elastic: false,
        }
    }
}

impl RpcOptions {
    /// How many handlers run at once: 16 by default, and at least 1. Threads start only when they are needed.
    pub fn pool_size(self, handlers: usize) -> Self {
        Self { pool_size: handlers.max(1), ..self }
    }

    /// How many handlers may wait for calls of their own, each on a thread: 512 by default.
    ///
    /// Past that, a handler's call fails with [`Overloaded`](crate::RpcError::Overloaded).
    pub fn max_waiting_handlers(self, handlers: usize) -> Self {
        Self { max_waiting_handlers: handlers, ..self }
    }

    /// The time that a call, or a shutdown, may take unless it says otherwise. By default the job's `DIST_TIMEOUT`.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// How long a call to an unknown function waits for it to be registered: 1 s by default.
    ///
    /// A call never waits for more than half of its timeout, so that its caller learns the real cause.
    pub fn registration_grace(self, grace: Duration) -> Self {
        Self { registration_grace: grace, ..self }
    }

    /// The largest arguments or result that this rank sends or accepts: 1 GiB by default.
    pub fn max_message_bytes(self, bytes: usize) -> Self {
        Self { max_message_bytes: bytes, ..self }
    }

    /// How many calls this rank may have unanswered at one callee before further ones wait: 1,024 by default, and at
    /// least 1. A server that gathers a batch before it replies needs callers whose windows hold that batch.
    pub fn window_calls(self, calls: usize) -> Self {
        Self { window_calls: calls.max(1), ..self }
    }

    /// How many bytes of arguments this rank may have unanswered at one callee: 64 MiB by default.
    ///
    /// One call that is larger than the window may be under way beside it, and calls of up to 8 KiB do not count.
    pub fn window_bytes(self, bytes: usize) -> Self {
        Self { window_bytes: bytes, ..self }
    }

    /// Has the agent follow the whole job: it numbers ranks by job rank, and reaches each joiner once that is admitted.
    ///
    /// Such agents pair up by the order in which each process makes them, whatever their backend's group.
    pub fn elastic(self, elastic: bool) -> Self {
        Self { elastic, ..self }
    }
}

/// The moment `timeout` after `now`. A timeout too long for the clock, such as `Duration::MAX`, becomes a century.
pub(crate) fn deadline_after(now: Instant, timeout: Duration) -> Instant {
    now + timeout.min(Duration::from_secs(100 * 365 * 24 * 3600))
}
