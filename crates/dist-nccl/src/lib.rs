//! Collectives on GPU memory. The CUDA driver and NCCL are loaded at run time, so building needs neither.
//!
//! An [`NcclBackend`] wraps a host backend, which goes on carrying control and plain messages. Its
//! [`NcclCommunicator`] puts collectives on a CUDA stream, and returns without waiting for them.
//!
//! ```no_run
//! use dist_collectives::ReduceOp;
//! use dist_nccl::NcclBackend;
//! use dist_transport::{Config, connect};
//!
//! let backend = NcclBackend::new(connect(Config::from_env()?)?)?;
//! let gpu = backend.communicator();
//! let mut ones = gpu.stream().clone_htod(&[1.0f32; 1024])?;
//! gpu.allreduce(&mut ones, ReduceOp::Sum)?;
//! gpu.synchronize()?;
//! assert_eq!(gpu.stream().clone_dtoh(&ones)?[0], gpu.world_size() as f32);
//! # Ok::<(), dist_nccl::NcclError>(())
//! ```
//!
//! [`gpu_allreduce`] and [`gpu_broadcast`] also work without NCCL, and with several ranks on one GPU.

mod any_backend;
mod backend;
mod call;
mod choice;
mod communicator;
mod driver;
mod element;
mod error;
mod handle;
mod lease;
mod library;
mod network;
mod session;
mod staged;
mod staging;
#[doc(hidden)]
pub mod sys;

pub use cudarc;
pub use float8::{F8E4M3, F8E5M2};

pub use any_backend::{gpu_allreduce, gpu_broadcast};
pub use backend::{AsNcclBackend, NcclBackend, NcclOptions};
pub use choice::gpu_backend;
pub use communicator::{NcclBatch, NcclCommunicator};
pub use driver::{gpu_context, gpu_count, gpu_ordinal};
pub use element::NcclElement;
pub use error::{NcclError, Result};

#[doc(hidden)]
pub use {
    choice::training_backend,
    library::Library,
    staged::{StagedBackend, StagedCommunicator},
};
