//! The errors that a caller gets: for a call that is refused, and for each way in which one can end.

use std::time::Duration;

use dist_core::process::clock;
use dist_transport::TransportError;

use super::{Core, Sent};
use crate::link::wire::{self, Status};
use crate::link::{Payload, Refusal};
use crate::state::Outcome;
use crate::{Result, RpcError};

impl Core {
    pub(crate) fn conclude(&self, sent: &Sent, function: &str, outcome: Outcome) -> Result<Payload> {
        match outcome {
            Outcome::Response(Status::Ok, result) => {
                self.clear_blame(sent.callee);
                Ok(result)
            }
            other => {
                let result = self.interpret(sent.callee, function, clock::since(sent.started), other);
                result.inspect_err(|error| self.blame(Some(sent.callee), error))
            }
        }
    }

    pub(super) fn interpret(
        &self,
        callee: usize,
        function: &str,
        waited: Duration,
        outcome: Outcome,
    ) -> Result<Payload> {
        let (rank, own_rank) = (self.job_rank(callee), self.job_rank(self.rank()));
        let (status, payload) = match outcome {
            Outcome::Response(status, payload) => (status, payload),
            Outcome::Expired => return Err(self.timeout_error(callee, function, waited)),
            Outcome::HeldUp(culprit) => return Err(self.timeout_error(culprit, function, waited)),
            Outcome::Failed(error) => return Err(error),
            Outcome::Refused(Refusal::TooLarge { size }) => return Err(self.too_large(size)),
            Outcome::Refused(Refusal::OutOfMemory { size }) => {
                return Err(RpcError::Overloaded { rank: own_rank, reason: format!("no memory for {size} bytes") });
            }
            // The callee has taken a borrowed reply back at the call's deadline.
            Outcome::Refused(Refusal::Aborted) => return Err(self.timeout_error(callee, function, waited)),
        };
        let text = || String::from_utf8_lossy(&payload.body).into_owned();
        let name = || function.to_owned();
        Err(match status {
            Status::Ok => return Ok(payload),
            Status::NotFound => {
                let similar = text().split_terminator('\0').map(str::to_owned).collect();
                RpcError::FunctionNotFound { rank, function: name(), similar }
            }
            Status::Failed => RpcError::HandlerFailed { rank, function: name(), message: text() },
            Status::Panicked => RpcError::HandlerPanicked { rank, function: name(), message: text() },
            Status::TypeMismatch => RpcError::TypeMismatch { rank, function: name(), reason: text() },
            Status::Overloaded => RpcError::Overloaded { rank, reason: text() },
            Status::Draining => RpcError::Draining { rank, function: name() },
            Status::Skipped => self.timeout_error(callee, function, waited),
            Status::TooLarge => match wire::decode_too_large(&payload.body) {
                Ok((size, limit)) => RpcError::MessageTooLarge { rank, size, limit },
                Err(reason) => RpcError::InvalidMessage { rank, reason: reason.into() },
            },
        })
    }

    pub(super) fn timeout_error(&self, late: usize, function: &str, waited: Duration) -> RpcError {
        RpcError::Timeout { function: function.to_owned(), waited, late: vec![self.job_rank(late)] }
    }

    pub(crate) fn too_large(&self, size: usize) -> RpcError {
        let rank = self.job_rank(self.rank());
        RpcError::MessageTooLarge { rank, size, limit: self.options.max_message_bytes }
    }

    pub(crate) fn check_size(&self, size: usize) -> Result<()> {
        if size <= self.options.max_message_bytes { Ok(()) } else { Err(self.too_large(size)) }
    }

    pub(super) fn check_rank(&self, rank: usize) -> Result<()> {
        let world_size = self.size();
        if rank < world_size { Ok(()) } else { Err(TransportError::InvalidRank { rank, world_size }.into()) }
    }
}
