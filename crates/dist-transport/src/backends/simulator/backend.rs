//! Ranks in one process: the real engine over pipes in memory.

use dist_core::config::Config;
use dist_core::error::Result;
use dist_engine::Group;

use super::{FaultPlan, Network};
use crate::backend::Backend;

/// A rank that lives in the same process as its peers, for tests. It runs the same engine as a real one, so it blocks
/// and fails in the same ways. [`Simulation`](crate::testing::Simulation) adds threads, faults and a deadlock check.
#[derive(Debug)]
pub struct SimulatedBackend(pub(crate) Group);

impl SimulatedBackend {
    /// Makes every rank of a group, in order. Give each a thread of its own.
    pub fn create_group(world_size: usize) -> Result<Vec<Self>> {
        let (_, groups) = Network::start(&Config { world_size, ..Config::default() }, None, FaultPlan::default())?;
        groups.iter().for_each(|group| group.set_owner(false));
        Ok(groups.into_iter().map(Self).collect())
    }
}

impl Backend for SimulatedBackend {
    fn group(&self) -> &Group {
        &self.0
    }
}
