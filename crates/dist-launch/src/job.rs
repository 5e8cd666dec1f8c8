//! What all attempts of a job share.

use std::time::Duration;

use crate::console::Logger;
use crate::environment::Environment;
use crate::event::Events;
use crate::nodes::Nodes;
use crate::options::Options;
use crate::watchdog::Watchdog;

pub(crate) struct Job<'a> {
    pub(crate) options: &'a Options,
    pub(crate) world_size: u32,
    /// `DIST_TIMEOUT`.
    pub(crate) timeout: Duration,
    pub(crate) environment: Environment,
    pub(crate) events: &'a Events,
    pub(crate) logger: &'a Logger,
    pub(crate) nodes: &'a Nodes,
    pub(crate) watchdog: Watchdog,
}
