//! Typed collective operations between the ranks of a job.
//!
//! A [`Communicator`] runs them over any backend of `dist-transport`. A program gets its backend from the launcher's
//! variables, with `dist_transport::connect(Config::from_env()?)`; this example simulates three ranks instead.
//!
//! ```
//! use dist_collectives::{Communicator, ReduceOp};
//! use dist_transport::testing::Simulation;
//!
//! Simulation::new(3).run(|backend| {
//!     let comm = Communicator::new(backend);
//!     let mut data = [comm.rank() as f32, 1.0];
//!     comm.allreduce(&mut data, ReduceOp::Sum).unwrap();
//!     assert_eq!(data, [3.0, 3.0]);
//! });
//! ```

mod buffer;
mod communicator;
mod digest;
mod element;
mod error;
mod executor;
mod interface;
mod kernel;
mod layout;
mod memory;
mod operation;
mod partition;
mod path;
mod plan;
mod reduce_op;
mod reduction;
mod select;
mod signature;

pub use buffer::SharedBuffer;
#[cfg(feature = "serde")]
#[doc(hidden)]
pub use communicator::EncodedValue;
#[doc(hidden)]
pub use communicator::calls_of_this_thread;
pub use communicator::{Any, Batch, Communicator, Mesh, Pending, Request, Source, Status, Tag, wait_all, wait_any};
pub use element::{Element, ElementType};
pub use error::{CollectiveError, Result};
pub use half::{bf16, f16};
pub use interface::Collectives;
#[doc(hidden)]
pub use kernel::InstructionSet;
pub use operation::{Algorithm, Operation};
pub use partition::share;
pub use reduce_op::ReduceOp;
pub use reduction::{CustomOp, Reduction};
