//! Bytes between the ranks of a job.

mod error;
mod log;
mod wire;

pub use error::{Result, TransportError};
