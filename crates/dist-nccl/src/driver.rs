//! Finding the CUDA driver and a rank's GPU. cudarc panics where something is missing, so this looks first.

#![allow(unsafe_code)]

use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, DriverError};
use dist_transport::Backend;

use crate::library::open_for_good;
use crate::{NcclError, Result};

/// What cudarc calls on this crate's behalf.
const SYMBOLS: &str = "cuInit cuGetErrorString cuDeviceGetCount cuDeviceGet cuDeviceGetAttribute cuDeviceGetUuid \
    cuDeviceGetUuid_v2 cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 cuCtxGetCurrent cuCtxSetCurrent \
    cuCtxSynchronize cuStreamCreate cuStreamDestroy_v2 cuStreamSynchronize cuStreamWaitEvent cuEventCreate \
    cuEventRecord cuEventQuery cuEventSynchronize cuEventDestroy_v2 cuMemHostAlloc cuMemFreeHost \
    cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemAllocAsync cuMemFreeAsync cuMemsetD8Async";

/// How many GPUs this process sees. None is an error, as is a missing driver.
pub fn gpu_count() -> Result<usize> {
    static PROBED: OnceLock<Result<()>> = OnceLock::new();
    PROBED.get_or_init(probe).clone()?;
    match CudaContext::device_count() {
        Ok(0) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => Err(NcclError::NoDevice),
        Ok(count) => Ok(count as usize),
        // Not the error's own text, which a stub of the driver cannot give.
        Err(DriverError(code)) => Err(NcclError::NoDriver { reason: format!("it starts with {code:?}") }),
    }
}

/// The number of this rank's GPU: its local rank in the whole job, modulo the GPUs that it sees.
///
/// So a rank that sees only its own GPU gets that, and more ranks than GPUs share them evenly.
pub fn gpu_ordinal(backend: &dyn Backend) -> Result<usize> {
    Ok(backend.group().local_slot() % gpu_count()?)
}

/// A context on the GPU that [`gpu_ordinal`] picks. It does not communicate, and needs no NCCL.
pub fn gpu_context(backend: &dyn Backend) -> Result<Arc<CudaContext>> {
    Ok(CudaContext::new(gpu_ordinal(backend)?)?)
}

fn probe() -> Result<()> {
    // In cudarc's order, so that both find the same file.
    let open = |name: &'static str| open_for_good(name.as_ref()).map(|driver| (name, driver));
    let found = open("libcuda.so").or_else(|_| open("libcuda.so.1"));
    let (name, driver) = found.map_err(|reason| NcclError::NoDriver { reason })?;
    // SAFETY: the symbols are looked up and never used.
    let missing = SYMBOLS.split(' ').find(|&symbol| unsafe { driver.get::<*const ()>(symbol) }.is_err());
    missing.map_or(Ok(()), |symbol| Err(NcclError::MissingSymbol { library: name.to_owned(), symbol }))
}
