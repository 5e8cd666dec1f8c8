//! Training on simulated ranks and on real processes, against one process that sees the whole batch.

mod checkpoints;
mod common;
mod cuts;
mod damage;
mod deadlocks;
mod disks;
mod fine_tuning;
mod folders;
mod frameworks;
mod gradients;
mod hooks;
mod loops;
mod mistakes;
mod optimizers;
mod oracle;
mod property;
mod resuming;
#[cfg(feature = "s3")]
mod s3;
mod skipping;
mod steps;
mod together;
mod trainer;
mod units;
mod variables;
mod ways;
