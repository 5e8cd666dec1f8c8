//! Choosing between NCCL and the way through host memory, alike on all ranks.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use dist_collectives::Communicator;
use dist_core::config::{Variables, invalid};
use dist_core::log::warn;
use dist_transport::Backend;

use crate::network::encrypts_between_hosts;
use crate::session::exchange;
use crate::{NcclBackend, NcclError, NcclOptions, Result, StagedBackend};

const SETTING: &str = "DIST_NCCL";

/// An [`NcclBackend`] on `host` if NCCL starts on every rank, and otherwise `host` itself, on all ranks. Collective.
///
/// NCCL cannot encrypt, so a job of several hosts takes it only with `DIST_ENCRYPT=0`. Rank 0 warns with the reason if
/// the choice is the host. With `DIST_NCCL=1` on any rank, it is NCCL or an error on all, and with `DIST_NCCL=0` NCCL
/// is not tried.
pub fn gpu_backend(host: Arc<dyn Backend>) -> Result<Arc<dyn Backend>> {
    Ok(choose(&host, NcclOptions::default())?.unwrap_or(host))
}

/// As [`gpu_backend`], for a model on the GPU of `stream`. The host is a [`StagedBackend`].
pub fn training_backend(host: &Arc<dyn Backend>, stream: Arc<CudaStream>) -> Result<Arc<dyn Backend>> {
    let mut options = NcclOptions::default().stream(stream);
    options.is_one_of_several = true;
    Ok(choose(host, options)?.unwrap_or_else(|| Arc::new(StagedBackend(host.clone()))))
}

fn choose(host: &Arc<dyn Backend>, options: NcclOptions) -> Result<Option<Arc<dyn Backend>>> {
    let reason = match wish(host)? {
        Some(true) => return Ok(Some(Arc::new(NcclBackend::with_options(host.clone(), options)?))),
        Some(false) => return Ok(None),
        None if host.group().config().encrypt == Some(true) => {
            format!("DIST_ENCRYPT is 1, and NCCL cannot encrypt; {SETTING}=1 takes it all the same")
        }
        None if encrypts_between_hosts(host.group()) => {
            "NCCL cannot encrypt between hosts. That is slower: on a trusted network, set DIST_ENCRYPT=0 for NCCL"
                .into()
        }
        None => match NcclBackend::with_options(host.clone(), options) {
            Ok(backend) => return Ok(Some(Arc::new(backend))),
            Err(error) if host.group().check().is_err() || matches!(error, NcclError::Collective(_)) => {
                return Err(error);
            }
            Err(reason) => reason.to_string(),
        },
    };
    if host.rank() == 0 {
        warn(&format!("GPU collectives go through host memory, because {reason}"));
    }
    Ok(None)
}

/// Whether the user has asked for NCCL or against it, on any rank. Collective.
fn wish(host: &Arc<dyn Backend>) -> Result<Option<bool>> {
    let own = Variables::of_process().switch(SETTING).map(|wish| Vec::from_iter(wish.map(u8::from)));
    let all = exchange(&Communicator::new(host.clone()), own.map_err(NcclError::from))?;
    let with = |wish: u8| all.iter().position(|told| *told == [wish]).map(|rank| host.group().job_rank(rank));
    match (with(1), with(0)) {
        (Some(on), Some(off)) => Err(invalid(SETTING, format!("is 1 on rank {on}, but 0 on rank {off}")).into()),
        (on, off) => Ok(on.or(off).map(|_| on.is_some())),
    }
}
