//! Having NCCL start and connect. It would wait forever for a rank on which that fails, so all ranks go in step.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use cudarc::driver::{CudaSlice, CudaStream, DevicePtrMut};
use dist_collectives::{Communicator, ReduceOp};
use dist_core::process::clock;

use super::Shared;
use crate::call::{Call, Kind};
use crate::handle::{Handle, Progress};
use crate::sys::{self, ncclUniqueId};
use crate::{NcclError, Result};

pub(super) const NAME: &str = "starting NCCL";

/// What the ranks tell each other between two looks at NCCL. The highest counts.
const DONE: u8 = 0;
const BUSY: u8 = 1;
const FAILED: u8 = 2;

/// Gives `shared` a communicator that has carried an allreduce, since NCCL connects only on first use. Collective.
///
/// The error is this rank's own. Where only another has one, this gives `Ok`, and no communicator.
pub(super) fn join(
    shared: &Shared,
    host: &Communicator,
    id: Result<ncclUniqueId>,
    stream: &Arc<CudaStream>,
) -> Result<()> {
    let _gpu = shared.lock_gpu();
    // It is dropped after the handle, whose abort ends the work on it.
    let mut trial: Option<CudaSlice<f32>> = None;
    let mut handle = Handle::new(shared.library, shared.context.clone());
    let nccl = |progress: Progress| progress.map_err(|code| shared.nccl_error(NAME.into(), code));

    let start = |handle: &mut Handle| nccl(handle.start(id?, host.rank(), host.world_size()));
    let launch = |handle: &mut Handle| {
        let address = trial.insert(stream.alloc_zeros(1)?).device_ptr_mut(stream).0;
        let call = Call { element: sys::ncclFloat32, count: 1, ..Call::new(Kind::Allreduce) };
        // SAFETY: `trial` holds one float, and is freed in the stream's order, after the launch or the abort.
        nccl(unsafe { handle.enqueue(&[Call { input: address, output: address, ..call }], stream) })
    };
    let state = |handle: &mut Handle| nccl(handle.state());
    if !(in_step(shared, host, &mut handle, start, state)? && in_step(shared, host, &mut handle, launch, state)?) {
        return Ok(());
    }
    let end = stream.record_event(None);
    let has_ended = |handle: &mut Handle| {
        let has_ended = end.as_ref().map_err(Clone::clone)?.try_is_complete()?;
        Ok(state(handle)? && has_ended)
    };
    if in_step(shared, host, &mut handle, has_ended, has_ended)? {
        *shared.handle.lock() = Some(handle);
    }
    Ok(())
}

/// Calls `begin`, and then `look` until all ranks are done, or one has failed. Tells whether all are done.
fn in_step(
    shared: &Shared,
    host: &Communicator,
    handle: &mut Handle,
    begin: impl FnOnce(&mut Handle) -> Result<bool>,
    look: impl Fn(&mut Handle) -> Result<bool>,
) -> Result<bool> {
    // Well within the host's own deadline, whose end would fail the group.
    let (began, patience) = (clock::now(), shared.group.config().timeout / 2);
    let mut own = begin(handle);
    loop {
        let waited = clock::now() - began;
        if matches!(own, Ok(false)) && waited > patience {
            let reason = format!("it is still waiting after {patience:?}, which is half of DIST_TIMEOUT");
            own =
                Err(NcclError::Nccl { rank: shared.job_rank(), call: NAME.into(), code: sys::ncclInProgress, reason });
        }
        let told = own.as_ref().map_or(FAILED, |&is_done| if is_done { DONE } else { BUSY });
        let worst = host.allreduce_scalar(told, ReduceOp::Max)?;
        if told == FAILED || worst != BUSY {
            return own.map(|_| worst == DONE);
        }
        thread::sleep((waited / 16).min(Duration::from_millis(20)));
        own = look(handle);
    }
}
