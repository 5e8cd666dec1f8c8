//! The end of a call, before it is put as a result or an error.

use crate::RpcError;
use crate::link::wire::Status;
use crate::link::{Payload, Refusal};

/// How a call ended, as far as its caller knows.
#[derive(Debug)]
pub(crate) enum Outcome {
    Response(Status, Payload),
    Refused(Refusal),
    Expired,
    /// It expired while its handler waited, in the end, for this rank.
    HeldUp(usize),
    Failed(RpcError),
}
