//! The agent as its users see it, on simulated ranks and in real processes.

mod backends;
mod calls;
mod carried;
mod errors;
mod example;
mod flood;
mod pool;
mod processes;
mod remote;
mod service;
mod shutdown;
mod support;
mod typed;
