//! The small things that the ranks of a training loop do together.
//!
//! While a rank waits in one of them, it serves its shares of the models that were made from the same communicator.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dist_collectives::Communicator;
use dist_engine::CallSite;
use signal_hook::consts::{SIGINT, SIGTERM, SIGUSR1};

use crate::agree::if_all_succeed;
use crate::announce::Call;
use crate::{DdpError, Result, context};

/// The mean of a metric over all ranks, each counted by its `weight`: its number of examples or tokens. Collective.
///
/// The value of a rank with weight 0 is ignored, NaN too. If all weights are 0, the mean is NaN.
#[track_caller]
pub fn weighted_mean(comm: &Communicator, value: f64, weight: usize) -> Result<f64> {
    let _call = CallSite::enter("weighted_mean");
    let announced = context::announce(comm, Call::WeightedMean, [value.to_bits(), weight as u64])?;
    Ok(mean_of(announced.numbers.into_iter().flatten()))
}

/// The mean of values, each given as its bits and its weight.
pub(crate) fn mean_of(all: impl Iterator<Item = [u64; 2]>) -> f64 {
    let weighted = all.filter(|[_, weight]| *weight > 0).map(|[bits, weight]| (f64::from_bits(bits), weight as f64));
    let (sum, total) =
        weighted.fold((0.0, 0.0), |(sum, total), (value, weight)| (sum + value * weight, total + weight));
    sum / total
}

/// Runs `work` on rank 0 and then on the others, so that a download or a cache is made only once. Collective.
///
/// If it fails on rank 0, the others get that error without running it.
#[track_caller]
pub fn rank_zero_first<T, E>(comm: &Communicator, work: impl FnOnce() -> Result<T, E>) -> Result<T, E>
where
    E: From<DdpError> + std::fmt::Display,
{
    let _call = CallSite::enter("rank_zero_first");
    let (comm, work) = (&context::current(comm), || (CallSite::clear(), work()).1);
    let tell =
        |outcome| context::announce(comm, Call::RankZeroFirst, [0; 2]).and_then(|_| if_all_succeed(comm, outcome));
    if comm.rank() != 0 {
        tell(Ok(()))?;
        return work();
    }
    let outcome = work();
    let told = tell(outcome.as_ref().map(drop).map_err(|error| DdpError::invalid(error.to_string())));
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
        Self { received: Arc::default() }.listen(SIGTERM)?.listen(SIGUSR1)
    }

    /// The same for Ctrl-C too.
    pub fn with_ctrl_c(self) -> Result<Self> {
        self.listen(SIGINT)
    }

    fn listen(self, signal: i32) -> Result<Self> {
        let failed = |source| DdpError::Io { action: format!("listen for signal {signal}"), source };
        signal_hook::flag::register(signal, self.received.clone()).map(|_| self).map_err(failed)
    }

    /// Whether this process has had a signal. It does not communicate.
    pub fn received(&self) -> bool {
        self.received.load(Ordering::Relaxed)
    }

    /// Whether any rank has had a signal. Collective: all ranks get the same answer.
    #[track_caller]
    pub fn should_stop(&self, comm: &Communicator) -> Result<bool> {
        let _call = CallSite::enter("StopSignal::should_stop");
        let announced = context::announce(comm, Call::ShouldStop, [self.received().into(), 0])?;
        Ok(announced.numbers.into_iter().flatten().any(|[received, _]| received == 1))
    }
}
