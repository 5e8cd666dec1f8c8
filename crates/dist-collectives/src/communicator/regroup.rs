//! Going on after ranks have left or come.

use std::sync::Arc;
use std::time::Duration;

use dist_transport::{Backend, Changes, Membership};

use super::Communicator;
use crate::Result;

impl Communicator {
    /// Agrees with the other survivors on the job's next generation, and gives its communicator, with this handle's
    /// settings. Its [`membership`](Self::membership) says who left and who joined. [`Backend::regroup`] has the rules.
    ///
    /// ```
    /// use dist_collectives::{Communicator, ReduceOp};
    /// use dist_transport::testing::Simulation;
    ///
    /// let counts = Simulation::new(4).crash(0, 0..1).run(|backend| {
    ///     let mut comm = Communicator::new(backend);
    ///     loop {
    ///         let mut count = [1];
    ///         match comm.allreduce(&mut count, ReduceOp::Sum) {
    ///             Err(error) if error.is_survivable() => comm = comm.regroup().ok()?,
    ///             result => return result.ok().map(|()| count[0]),
    ///         }
    ///     }
    /// });
    /// assert_eq!(counts, [None, Some(3), Some(3), Some(3)]);
    /// ```
    pub fn regroup(&self) -> Result<Self> {
        Ok(self.carried_to(self.backend().regroup()?))
    }

    /// Whether this rank knows of a reason to regroup, or learns of one within `wait`. See [`Backend::regroup_due`].
    pub fn regroup_due(&self, wait: Duration) -> bool {
        self.backend().regroup_due(wait)
    }

    /// Says goodbye to the job now, as dropping the last handle would. Later calls of this process fail.
    pub fn leave(&self) {
        self.backend().leave();
    }

    /// Like [`leave`](Self::leave), but fails where that warns: if what this rank sent may not have arrived.
    pub fn try_leave(&self) -> Result<()> {
        Ok(self.backend().try_leave()?)
    }

    /// Leaves, and joins again under a new job rank when the others next regroup. This is for a rank that is out.
    pub fn rejoin(&self) -> Result<Self> {
        Ok(self.carried_to(self.backend().rejoin()?))
    }

    /// The group's generation and members.
    pub fn membership(&self) -> &Membership {
        self.backend().membership()
    }

    /// This process's number in the whole job, by which errors name it. See [`Membership`].
    pub fn job_rank(&self) -> usize {
        self.backend().job_rank()
    }

    /// Watches ranks leave and join.
    pub fn changes(&self) -> Changes {
        self.backend().changes()
    }

    fn carried_to(&self, backend: Arc<dyn Backend>) -> Self {
        Self { settings: self.settings, ..Self::new(backend) }
    }
}
