//! The small things that the ranks of a training loop do together.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dist_collectives::{Communicator, ReduceOp};

use crate::agree::if_all_succeed;
use crate::{DdpError, Result};

/// The mean of a metric over all ranks, each counted by its `weight`: its number of examples or tokens. Collective.
///
/// The value of a rank with weight 0 is ignored, NaN too. If all weights are 0, the mean is NaN.
pub fn weighted_mean(comm: &Communicator, value: f64, weight: usize) -> Result<f64> {
    let mut sums = if weight == 0 { [0.0; 2] } else { [value * weight as f64, weight as f64] };
    comm.allreduce(&mut sums, ReduceOp::Sum)?;
    Ok(sums[0] / sums[1])
}

/// Runs `work` on rank 0 and then on the others, so that a download or a cache is made only once. Collective.
///
/// If it fails on rank 0, the others get that error without running it.
pub fn rank_zero_first<T, E>(comm: &Communicator, work: impl FnOnce() -> Result<T, E>) -> Result<T, E>
where
    E: From<DdpError> + std::fmt::Display,
{
    if comm.rank() != 0 {
        if_all_succeed(comm, Ok(()))?;
        return work();
    }
    let outcome = work();
    let told = if_all_succeed(comm, outcome.as_ref().map(drop).map_err(|error| DdpError::invalid(error.to_string())));
    let value = outcome?;
    told?;
    Ok(value)
}

/// Turns SIGTERM and SIGUSR1, with which schedulers announce the end of a job, into a decision of all ranks.
///
/// ```no_run
/// # fn run(comm: &dist_collectives::Communicator) -> dist_ddp::Result<()> {
/// let signal = dist_ddp::StopSignal::install()?;
/// while !signal.should_stop(comm)? {
///     // Train one step.
/// }
/// // Save a checkpoint.
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct StopSignal {
    received: Arc<AtomicBool>,
}

impl StopSignal {
    /// Starts to listen. For the rest of the process's life, the two signals no longer end it.
    pub fn install() -> Result<Self> {
        let received = Arc::new(AtomicBool::new(false));
        for signal in [signal_hook::consts::SIGTERM, signal_hook::consts::SIGUSR1] {
            signal_hook::flag::register(signal, received.clone())
                .map_err(|source| DdpError::Io { action: format!("listen for signal {signal}"), source })?;
        }
        Ok(Self { received })
    }

    /// Whether this process has had a signal. It does not communicate.
    pub fn received(&self) -> bool {
        self.received.load(Ordering::Relaxed)
    }

    /// Whether any rank has had a signal. Collective: all ranks get the same answer.
    pub fn should_stop(&self, comm: &Communicator) -> Result<bool> {
        let mut received = [u8::from(self.received())];
        comm.allreduce(&mut received, ReduceOp::Max)?;
        Ok(received == [1])
    }
}
