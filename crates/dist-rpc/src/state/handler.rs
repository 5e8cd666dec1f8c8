//! A registered function, with its types erased.

use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

use crate::link::wire::{self, Action, Status};
use crate::link::{Outgoing, Payload};

pub(crate) struct Handler {
    /// The digest that a request must carry, and the types in words.
    pub(crate) types: u64,
    pub(crate) signature: String,
    pub(crate) run: Box<dyn Fn(Invocation<'_>) -> Option<Answer> + Send + Sync>,
}

/// One run of a handler. It gives an answer, or calls `defer` and gives none.
pub(crate) struct Invocation<'a> {
    pub(crate) args: &'a mut Payload,
    pub(crate) object: Option<&'a Object>,
    pub(crate) wants: Wants,
    pub(crate) defer: &'a mut dyn FnMut() -> Arc<dyn Respond>,
}

/// What is to become of a result.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Wants {
    pub(crate) action: Action,
    pub(crate) max_bytes: usize,
}

/// Takes a deferred answer. Only the first counts.
pub(crate) trait Respond: Send + Sync {
    fn respond(&self, answer: Answer);
    /// Returns once the bytes have left, or at the deadline.
    fn respond_borrowed(&self, bytes: &[u8], deadline: Instant);
}

pub(crate) struct Answer(pub(crate) Result<Reply, (Status, Vec<u8>)>);

pub(crate) enum Reply {
    Send(Outgoing<'static>),
    Keep(Object),
}

/// A value that is kept for a remote reference.
#[derive(Clone)]
pub(crate) struct Object {
    pub(crate) value: Arc<dyn Any + Send + Sync>,
    pub(crate) fetch: fn(&dyn Any, Wants) -> Answer,
}

impl Answer {
    pub(crate) fn empty() -> Self {
        Self::send(Vec::new().into())
    }

    pub(crate) fn send(result: Outgoing<'static>) -> Self {
        Self(Ok(Reply::Send(result)))
    }

    pub(crate) fn keep(object: Object) -> Self {
        Self(Ok(Reply::Keep(object)))
    }

    pub(crate) fn error(status: Status, text: impl Into<String>) -> Self {
        Self(Err((status, text.into().into_bytes())))
    }

    pub(crate) fn failed(text: impl Into<String>) -> Self {
        Self::error(Status::Failed, text)
    }

    pub(crate) fn too_large(size: usize, limit: usize) -> Self {
        Self(Err((Status::TooLarge, wire::encode_too_large(size, limit))))
    }
}
