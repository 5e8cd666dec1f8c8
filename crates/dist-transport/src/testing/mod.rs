//! Running a test on several ranks: as threads with [`Simulation`], or as real processes with [`Processes`].

mod deadlock;
mod processes;
mod simulation;

pub use processes::{Processes, RankFailure};
pub use simulation::Simulation;

/// The text of a panic.
fn panic_message(payload: &(dyn std::any::Any + Send)) -> &str {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    owned.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("a panic without a message")
}
