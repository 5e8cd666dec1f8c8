//! `distrun` as users meet it, with shell scripts as ranks.

#![cfg(target_os = "linux")]

mod failing;
mod harness;
mod nodes;
mod output;
mod signals;
mod starting;
mod surviving;
mod terminal;
