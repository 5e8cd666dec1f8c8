//! The method of timing, the same as in the peers' programs.

use std::time::Instant;

use dist_collectives::{Communicator, ReduceOp};

use crate::Result;

const ROUNDS: usize = 7;
const ROUND_SECONDS: f64 = 0.03;
const MAX_CALLS: usize = 20_000;

/// Seconds for one `call`: after a warm-up, the median over the rounds of the slowest rank's time. All ranks call it.
pub(crate) fn seconds_a_call<E>(
    comm: &Communicator,
    mut call: impl FnMut() -> std::result::Result<(), E>,
) -> Result<f64>
where
    E: Into<Box<dyn std::error::Error>>,
{
    let mut round = |calls: usize| -> Result<f64> {
        comm.barrier()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| call()).map_err(Into::into)?;
        let mut seconds = [start.elapsed().as_secs_f64() / calls as f64];
        comm.allreduce(&mut seconds, ReduceOp::Max)?;
        Ok(seconds[0])
    };
    round(3)?;
    let calls = ((ROUND_SECONDS / round(3)?) as usize).clamp(2, MAX_CALLS);
    let mut rounds = (0..ROUNDS).map(|_| round(calls)).collect::<Result<Vec<_>>>()?;
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[ROUNDS / 2])
}
