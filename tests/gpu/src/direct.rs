//! NCCL called as a C program would call it, for the benchmark to compare with. Any error panics.

#![allow(unsafe_code)]

use std::ffi::c_void;

use dist_collectives::Communicator;
use dist_nccl::cudarc::driver::CudaStream;
use dist_nccl::sys::{self, ncclComm_t, ncclConfig_t, ncclResult_t, ncclUniqueId};
use dist_nccl::{Library, Result};

pub(crate) struct Direct {
    library: &'static Library,
    comm: ncclComm_t,
}

impl Direct {
    /// On the current GPU. Collective.
    pub(crate) fn start(host: &Communicator, library: &'static Library, blocking: bool) -> Result<Self> {
        let (mut direct, mut id) = (Self { library, comm: std::ptr::null_mut() }, ncclUniqueId { internal: [0; _] });
        if host.rank() == 0 {
            // SAFETY: it writes one id.
            direct.complete(unsafe { (library.api.ncclGetUniqueId)(&mut id) });
        }
        host.broadcast(&mut id.internal, 0)?;
        let (rank, ranks, mut config) = (host.rank() as i32, host.world_size() as i32, ncclConfig_t::new(blocking));
        // SAFETY: it writes the communicator, and reads the configuration.
        let result = unsafe { (library.api.ncclCommInitRankConfig)(&mut direct.comm, ranks, id, rank, &mut config) };
        direct.complete(result);
        Ok(direct)
    }

    /// # Safety
    ///
    /// `address` must hold `len` floats until the stream has passed the call.
    pub(crate) unsafe fn allreduce(&self, address: u64, len: usize, stream: &CudaStream) {
        let (data, stream, call) = (address as *mut c_void, stream.cu_stream().cast(), self.library.api.ncclAllReduce);
        // SAFETY: the caller vouches for the address.
        self.complete(unsafe { call(data, data, len, sys::ncclFloat32, sys::ncclSum, self.comm, stream) });
    }

    fn complete(&self, mut result: ncclResult_t) {
        while result == sys::ncclInProgress {
            std::thread::yield_now();
            // SAFETY: only a live communicator has calls in progress.
            unsafe { (self.library.api.ncclCommGetAsyncError)(self.comm, &mut result) };
        }
        assert!(result == sys::ncclSuccess, "{}", self.library.explain(result));
    }
}

impl Drop for Direct {
    fn drop(&mut self) {
        if !self.comm.is_null() && !std::thread::panicking() {
            // SAFETY: the communicator is alive, and is not used again.
            unsafe {
                self.complete((self.library.api.ncclCommFinalize)(self.comm));
                self.complete((self.library.api.ncclCommDestroy)(self.comm));
            }
        }
    }
}
