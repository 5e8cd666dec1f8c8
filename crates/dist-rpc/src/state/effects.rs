//! What a change of state leaves to be done once the lock is released.

use std::task::Waker;
use std::time::Instant;

use super::Outcome;
use crate::link::Outgoing;
use crate::link::wire::{Note, Request, Status};

#[derive(Default)]
pub(crate) struct Effects {
    pub(crate) outbound: Vec<(usize, Outbound)>,
    /// Calls for which their window now has room.
    pub(crate) requests: Vec<Unsent>,
    pub(crate) wakers: Vec<Waker>,
    /// One-way calls that failed: the callee, the function, and what the callee answered.
    pub(crate) failures: Vec<(usize, Box<str>, Outcome)>,
    /// For each rank that is gone, how many of its one-way calls this agent has stopped without running.
    pub(crate) unserved: Vec<(usize, usize)>,
    /// Values whose `drop` may run the program's code.
    pub(crate) garbage: Vec<Box<dyn Send>>,
}

pub(crate) struct Unsent {
    pub(crate) callee: usize,
    pub(crate) deadline: Instant,
    pub(crate) request: Request<'static>,
    pub(crate) args: Outgoing<'static>,
}

/// Something small for another rank.
#[derive(Debug, PartialEq)]
pub(crate) enum Outbound {
    Note(Note),
    Response { id: u64, status: Status, body: Vec<u8> },
}

impl Effects {
    pub(crate) fn is_empty(&self) -> bool {
        self.outbound.is_empty()
            && self.requests.is_empty()
            && self.wakers.is_empty()
            && self.failures.is_empty()
            && self.unserved.is_empty()
            && self.garbage.is_empty()
    }

    pub(crate) fn note(&mut self, to: usize, note: Note) {
        self.outbound.push((to, Outbound::Note(note)));
    }

    pub(crate) fn respond(&mut self, to: usize, id: u64, status: Status, body: impl Into<Vec<u8>>) {
        self.outbound.push((to, Outbound::Response { id, status, body: body.into() }));
    }

    pub(crate) fn discard(&mut self, value: impl Send + 'static) {
        self.garbage.push(Box::new(value));
    }
}
