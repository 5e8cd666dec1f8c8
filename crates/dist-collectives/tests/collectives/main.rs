//! The collectives through their public API, on the simulator and on real processes.

mod arguments;
mod background;
#[cfg(target_arch = "x86_64")]
mod environment;
mod exactness;
mod groups;
mod messages;
mod mismatch;
mod naive;
mod reference;
mod requests;
mod resources;
#[cfg(feature = "serde")]
mod values;

use dist_collectives::Communicator;
use dist_transport::Transport;
use dist_transport::testing::{Processes, Simulation};

/// Runs `rank` on simulated ranks of one host.
fn simulate<T: Send>(ranks: usize, rank: impl Fn(Communicator) -> T + Send + Sync) -> Vec<T> {
    simulate_hosts(&vec![0; ranks], rank)
}

/// Runs `rank` on simulated ranks with these hosts.
fn simulate_hosts<T: Send>(hosts: &[usize], rank: impl Fn(Communicator) -> T + Send + Sync) -> Vec<T> {
    Simulation::new(hosts.len()).hosts(hosts).run(|backend| rank(Communicator::new(backend)))
}

/// Runs the current test on real processes, all of which must succeed.
fn spawn(ranks: usize, transport: Transport, rank: impl Fn(Communicator)) {
    let processes = Processes::new(ranks).transport(transport).env("DIST_TIMEOUT", "60");
    processes.check(|backend| rank(Communicator::new(backend)));
}
