//! Whole jobs, on real processes. One binary with a module a topic, since each binary costs a link.

mod blame;
mod process;
mod rpc;
mod starting;
