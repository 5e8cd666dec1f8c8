//! Jobs of real processes in which something goes wrong.

#![cfg(target_os = "linux")]

mod ahead;
mod chaos;
mod deadlocks;
mod harness;
mod histories;
mod joining;
mod late;
mod launcher;
mod leaving;
mod lost;
mod namespaces;
mod process;
mod records;
mod regrouping;
mod resets;
mod seeds;
mod single_copy;
mod starting;
mod traces;
