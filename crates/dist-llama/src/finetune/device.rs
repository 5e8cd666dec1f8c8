//! The device that a rank trains on.

use anyhow::Result;
use candle_core::Device;
use dist::Communicator;

use crate::args::DeviceName;

#[cfg(not(feature = "cuda"))]
const NOT_BUILT: &str = "--device cuda needs a program that is built with `--features cuda`";

impl DeviceName {
    /// Fails if there is none, before a model is downloaded for it.
    pub(super) fn check(self) -> Result<()> {
        match self {
            Self::Cpu => Ok(()),
            #[cfg(feature = "cuda")]
            Self::Cuda => Ok(dist::gpu_count().map(drop)?),
            #[cfg(not(feature = "cuda"))]
            Self::Cuda => anyhow::bail!(NOT_BUILT),
        }
    }

    #[cfg_attr(not(feature = "cuda"), expect(unused_variables, reason = "only a GPU depends on the rank"))]
    pub(super) fn open(self, comm: &Communicator) -> Result<Device> {
        match self {
            Self::Cpu => Ok(Device::Cpu),
            #[cfg(feature = "cuda")]
            Self::Cuda => Ok(Device::new_cuda_with_stream(dist::gpu_ordinal(&**comm.backend())?)?),
            #[cfg(not(feature = "cuda"))]
            Self::Cuda => anyhow::bail!(NOT_BUILT),
        }
    }
}
