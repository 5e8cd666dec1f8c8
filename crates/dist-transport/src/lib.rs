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

mod backend;
mod backends;
pub mod testing;

pub use backend::Backend;
pub use backends::blocking::BlockingTransport;
pub use backends::pipes::PipeBackend;
pub use backends::simulator::backend::SimulatedBackend;
pub use backends::sockets::{TcpBackend, connect};
pub use backends::sub::SubBackend;

#[doc(inline)]
pub use dist_core::config::{Config, Transport};
#[doc(inline)]
pub use dist_core::error::{Result, StartError, TransportError};
#[doc(inline)]
pub use dist_core::membership::{Change, Membership};
#[doc(inline)]
pub use dist_engine::carrier::pipe::{Pipe, Readiness};
#[doc(inline)]
pub use dist_engine::{Changes, Counters};
