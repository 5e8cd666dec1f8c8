//! The thread that aborts the communicator on any failure. That frees a program which waits for its stream.

use std::thread;
use std::time::Duration;

use dist_core::process::clock;

use super::Shared;
use crate::Result;
use crate::call::describe;

const TICK: Duration = Duration::from_millis(10);

pub(super) fn run(shared: &Shared) {
    while !shared.state.lock().closing {
        if let Err(error) = look(shared) {
            shared.fail(error);
            return shared.abort();
        }
        thread::park_timeout(TICK);
    }
}

fn look(shared: &Shared) -> Result<()> {
    shared.check()?;
    shared.reap()?;
    shared.poll_nccl()?;

    // Until its checks have passed, work may only be waiting for a late rank, which the checker will name.
    let state = &mut *shared.state.lock();
    let Some(oldest) = state.in_flight.front_mut().filter(|work| work.checks <= state.passed) else { return Ok(()) };
    let (call, waited) = (oldest.call, clock::now() - *oldest.due_since.get_or_insert_with(clock::now));
    if waited < shared.group.config().timeout {
        return Ok(());
    }
    let peer = (call.is_transfer() && !call.implied).then_some(call.rank);
    Err(shared.stalled(describe(call.signature(0)), waited, peer))
}
