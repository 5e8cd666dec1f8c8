//! Training on simulated ranks and on real processes, against one process that sees the whole batch.

mod checkpoints;
mod common;
mod damage;
mod hooks;
mod loops;
mod mistakes;
mod optimizers;
mod oracle;
mod steps;
mod trainer;
mod units;
