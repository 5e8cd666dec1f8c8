//! The program on tiny models that the tests make, with real processes and no network.

mod common;
mod data;
mod layouts;
mod models;
mod oracle;
mod runs;
