//! Distributed training and computing for Rust.
//!
//! Start the program with `distrun -n 4 PROGRAM`, or with `torchrun`, `mpirun` or `srun`. Started by itself, it is a
//! world of one.
//!
//! ```
//! # #[cfg(feature = "collectives")] {
//! let comm = dist::init()?;
//! let mut ones = [1.0f32; 1024];
//! comm.allreduce(&mut ones, dist::ReduceOp::Sum)?;
//! assert_eq!(ones[0], comm.world_size() as f32);
//! # }
//! # Ok::<(), dist::Error>(())
//! ```
//!
//! | To | Start at | Feature |
//! |---|---|---|
//! | run collectives | `Communicator` | `collectives`, on by default |
//! | train a model | `ddp` | `ddp`, on by default; `candle`, `burn` or `cuda` for a framework |
//! | build it of fast layers that train | `nn` | `nn`, which `candle` turns on |
//! | split a model that no rank can hold | `parallel` | `parallel` |
//! | call functions on other ranks | `RpcAgent` | `rpc`, on by default |
//! | run collectives on GPUs | `NcclBackend` | `nccl` |
//! | go on without a lost rank | [`Backend::regroup`] | |
//! | test on several ranks | [`testing`] | |

mod error;

#[cfg(feature = "collectives")]
pub use dist_collectives::{
    Algorithm, Any, Batch, CollectiveError, Collectives, Communicator, CustomOp, Element, ElementType, Mesh, Operation,
    Pending, ReduceOp, Reduction, Request, SharedBuffer, Source, Status, Tag, bf16, f16, share, wait_all, wait_any,
};
#[cfg(feature = "ddp")]
#[doc(inline)]
pub use dist_ddp as ddp;
#[cfg(feature = "ddp")]
pub use dist_ddp::DdpError;
#[cfg(feature = "nccl")]
pub use dist_nccl::{
    AsNcclBackend, F8E4M3, F8E5M2, NcclBackend, NcclBatch, NcclCommunicator, NcclElement, NcclError, NcclOptions,
    cudarc, gpu_allreduce, gpu_backend, gpu_broadcast, gpu_context, gpu_count, gpu_ordinal,
};
#[cfg(feature = "nn")]
#[doc(inline)]
pub use dist_nn as nn;
#[cfg(feature = "parallel")]
#[doc(inline)]
pub use dist_parallel as parallel;
#[cfg(feature = "rpc")]
pub use dist_rpc::{
    CallContext, Callee, Callees, Function, HandlerTask, Method, PendingCall, Procedure, RemoteRef, Responder,
    RpcAgent, RpcBuffer, RpcClient, RpcError, RpcOptions, TcpRpcBackend,
};
pub use dist_transport::{
    Backend, BlockingTransport, Change, Changes, Config, Counters, Membership, Pipe, PipeBackend, Readiness,
    SimulatedBackend, StartError, SubBackend, TcpBackend, Transport, TransportError, connect, testing,
};
pub use error::{Error, Result};

/// Joins the job that the launcher's variables describe. With none of them set, this process is a world of one.
#[cfg(feature = "collectives")]
pub fn init() -> Result<Communicator> {
    init_with(Config::from_env()?)
}

/// Joins the job that `config` describes.
#[cfg(feature = "collectives")]
pub fn init_with(config: Config) -> Result<Communicator> {
    Ok(Communicator::new(connect(config)?))
}
