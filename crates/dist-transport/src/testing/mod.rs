//! Running a test on several ranks: as threads with [`Simulation`], or as real processes with [`Processes`].

mod deadlock;
mod processes;
mod simulation;

pub use processes::{Processes, RankFailure};
pub use simulation::Simulation;

pub use crate::backends::simulator::Connection;
