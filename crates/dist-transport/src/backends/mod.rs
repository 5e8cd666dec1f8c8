//! The implementations of `Backend`. Each only makes a group: the engine does the rest.

pub(crate) mod blocking;
pub(crate) mod hub;
pub(crate) mod pipes;
mod shuns;
pub(crate) mod simulated;
pub(crate) mod sockets;
pub(crate) mod sub;
