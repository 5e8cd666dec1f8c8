//! Calls between the ranks of a job, beside its collectives and in microseconds.
//!
//! Each rank makes an [`RpcAgent`] on its backend, registers functions, and calls those of any rank:
//!
//! ```
//! use dist_rpc::{Function, RpcAgent};
//! use dist_transport::testing::Simulation;
//!
//! const ADD: Function<(i64, i64), i64> = Function::new("add");
//!
//! // In a real job the backend is `dist_transport::connect(Config::from_env()?)?`.
//! Simulation::new(2).run(|backend| {
//!     let agent = RpcAgent::new(backend);
//!     agent.register("echo", |args| Ok(args.to_vec()));
//!     agent.register_typed(ADD, |(a, b)| Ok(a + b));
//!
//!     let other = 1 - agent.rank();
//!     assert_eq!(agent.rpc_sync(other, "echo", b"hello").unwrap(), b"hello");
//!     assert_eq!(agent.to(other).call(ADD, &(2, 3)).unwrap(), 5);
//!     agent.shutdown().unwrap();
//! });
//! ```

mod agent;
mod call_context;
mod client;
mod error;
mod framed;
mod link;
mod options;
mod pending;
mod remote;
mod responder;
mod runtime;
mod state;
mod task;
mod typed;

pub use agent::RpcAgent;
pub use call_context::CallContext;
pub use client::{Callee, Callees, RpcClient};
pub use error::{Result, RpcError};
pub use framed::TcpRpcBackend;
pub use options::RpcOptions;
pub use pending::PendingCall;
pub use remote::RemoteRef;
pub use responder::Responder;
pub use task::HandlerTask;
pub use typed::{Function, Method, Procedure, RpcBuffer};
