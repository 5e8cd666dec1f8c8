//! The implementations of `Backend`. Each only makes a group: the engine does the rest.

pub(crate) mod blocking;
mod exclusions;
pub(crate) mod pipes;
mod resumable;
pub(crate) mod simulator;
pub(crate) mod sockets;
pub(crate) mod sub;
