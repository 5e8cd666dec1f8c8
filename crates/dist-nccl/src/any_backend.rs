//! Collectives on GPU memory over any backend: NCCL's if it has them, and otherwise the host's.

use std::sync::{Arc, Once};

use cudarc::driver::DevicePtrMut;
use dist_collectives::{Communicator, Element, ReduceOp};
use dist_transport::Backend;

use crate::staging::{Directions, round_trip};
use crate::{AsNcclBackend, Result};

/// Replaces `data` with the element-wise reduction of all ranks'. Every rank must pass the same kind of backend.
///
/// On an [`NcclBackend`](crate::NcclBackend) this is [`NcclCommunicator::allreduce`](crate::NcclCommunicator::allreduce), and does not
/// wait. On any other, it returns once `data` has been through the host's allreduce, piece by piece.
pub fn gpu_allreduce<T: Element>(
    backend: &Arc<dyn Backend>,
    data: &mut impl DevicePtrMut<T>,
    op: ReduceOp,
) -> Result<()> {
    if let Some(nccl) = backend.as_nccl_backend() {
        return nccl.communicator().allreduce_element(data, op);
    }
    let host = host(backend);
    round_trip(&host, data, Directions { down: true, up: true }, |piece| host.allreduce(piece, op))
}

/// Replaces `data` with `root`'s, in the way of [`gpu_allreduce`].
pub fn gpu_broadcast<T: Element>(
    backend: &Arc<dyn Backend>,
    data: &mut impl DevicePtrMut<T>,
    root: usize,
) -> Result<()> {
    if let Some(nccl) = backend.as_nccl_backend() {
        return nccl.communicator().broadcast_element(data, root);
    }
    let (host, is_root) = (host(backend), backend.rank() == root);
    round_trip(&host, data, Directions { down: is_root, up: !is_root }, |piece| host.broadcast(piece, root))
}

/// Each call has a communicator of its own, since one that was kept would keep the backend from ever being dropped.
fn host(backend: &Arc<dyn Backend>) -> Communicator {
    static LOGGED: Once = Once::new();
    LOGGED
        .call_once(|| tracing::info!(target: "dist", rank = backend.rank(), "GPU collectives go through host memory"));
    Communicator::new(backend.clone())
}
