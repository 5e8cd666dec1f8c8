//! Bytes between the ranks of a job.

mod config;
mod error;
mod log;
mod net;
mod wire;

pub use config::{Config, Transport};
pub use error::{Result, TransportError};
