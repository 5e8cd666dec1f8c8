//! Whole jobs, on real processes. One binary with a module a topic, since each binary costs a link.

mod rpc;
mod starting;
