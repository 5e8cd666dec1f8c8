//! Bytes between the ranks of a job.

mod config;
mod error;
mod log;
#[allow(dead_code, unused_imports)]
mod net;
mod wire;

pub use config::{Config, Transport};
pub use error::{Result, TransportError};
pub use net::StartError;
#[doc(hidden)]
pub use net::handshake;
