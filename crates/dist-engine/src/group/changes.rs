//! Following who comes and goes.

use std::sync::Arc;
use std::time::Duration;

use dist_core::membership::Change;

use crate::endpoint::Endpoint;

/// The changes in the whole job since a group's generation began, in the order in which this rank learnt of them.
///
/// It is no `Iterator`, since each wait needs a timeout and the changes have no end.
pub struct Changes {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) seen: usize,
}

impl Changes {
    /// The next change, or `None` if there is none within `timeout`.
    pub fn next_timeout(&mut self, timeout: Duration) -> Option<Change> {
        self.endpoint.change(self.seen, timeout).inspect(|_| self.seen += 1)
    }
}

impl std::fmt::Debug for Changes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Changes").field("seen", &self.seen).finish_non_exhaustive()
    }
}
