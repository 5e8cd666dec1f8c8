//! Bytes between the ranks of a job: shared memory within a host, TCP between hosts, and a simulator for tests.
//!
//! [`connect`] joins the job that a launcher started, and gives a [`Backend`], whose docs state the rules that all
//! transports follow. With no launcher, that is a world of one. Here two ranks run as threads:
//!
//! ```
//! use dist_transport::testing::Simulation;
//!
//! let got = Simulation::new(2).run(|backend| {
//!     let (peer, mut greeting) = (1 - backend.rank(), [0; 1]);
//!     backend.send(&[backend.rank() as u8], peer).unwrap();
//!     backend.recv(&mut greeting, peer).unwrap();
//!     greeting[0]
//! });
//! assert_eq!(got, [1, 0]);
//! ```

mod agreement;
mod backend;
mod backends;
mod carrier;
mod config;
mod copy;
#[doc(hidden)]
pub mod engine;
mod error;
#[doc(hidden)]
pub mod launcher;
mod log;
mod membership;
mod net;
mod process;
mod table;
pub mod testing;
mod wire;

pub use backend::Backend;
pub use backends::blocking::BlockingTransport;
pub use backends::pipes::PipeBackend;
pub use backends::simulated::SimulatedBackend;
pub use backends::sockets::{TcpBackend, connect};
pub use backends::sub::SubBackend;
pub use carrier::pipe::{Pipe, Readiness};
pub use config::{Config, Transport};
pub use engine::Counters;
pub use error::{Result, TransportError};
pub use membership::{Change, Changes, Membership};
pub use net::StartError;
#[doc(hidden)]
pub use net::handshake;

/// Settings for a property test that does the same on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
