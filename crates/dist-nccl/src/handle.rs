//! An `ncclComm_t` that never blocks. `&mut self` keeps to NCCL's rule of one thread at a time, for aborting too.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use cudarc::driver::CudaStream;

use crate::call::{Call, Kind};
use crate::library::Library;
use crate::sys::{self, ncclComm_t, ncclConfig_t, ncclResult_t, ncclUniqueId};

/// Dropping it aborts the communicator, which ends its kernels. The GPU's context must be current for every call.
pub(crate) struct Handle {
    library: &'static Library,
    /// Null once destroyed, or if NCCL made none.
    comm: ncclComm_t,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time.
unsafe impl Send for Handle {}

/// Whether NCCL has done what was asked, or is still at it. An error is its result.
pub(crate) type Progress = Result<bool, ncclResult_t>;

fn progress(result: ncclResult_t) -> Progress {
    match result {
        sys::ncclSuccess => Ok(true),
        sys::ncclInProgress => Ok(false),
        error => Err(error),
    }
}

pub(crate) fn unique_id(library: &Library) -> Result<ncclUniqueId, ncclResult_t> {
    let mut id = ncclUniqueId { internal: [0; _] };
    // SAFETY: it writes one id.
    progress(unsafe { (library.api.ncclGetUniqueId)(&mut id) }).map(|_| id)
}

impl Handle {
    /// Starts to join the other ranks. [`state`](Self::state) tells when that is done.
    pub(crate) fn start(
        library: &'static Library,
        id: ncclUniqueId,
        rank: usize,
        ranks: usize,
    ) -> Result<Self, ncclResult_t> {
        let (mut handle, mut config) = (Self { library, comm: std::ptr::null_mut() }, ncclConfig_t::new(false));
        // SAFETY: it writes the communicator and copies the configuration before it returns.
        let result = unsafe {
            (library.api.ncclCommInitRankConfig)(&mut handle.comm, ranks as c_int, id, rank as c_int, &mut config)
        };
        progress(result).map(|_| handle)
    }

    pub(crate) fn state(&mut self) -> Progress {
        let mut state = sys::ncclSuccess;
        // SAFETY: the communicator is alive.
        progress(unsafe { (self.library.api.ncclCommGetAsyncError)(self.comm, &mut state) })?;
        progress(state)
    }

    /// Asks for `calls` to be put on `stream`, as one group. Until that is done, only `state` may be called.
    ///
    /// # Safety
    ///
    /// The calls' addresses must hold their counts, on this GPU, until the stream has passed them.
    pub(crate) unsafe fn enqueue(&mut self, calls: &[Call], stream: &CudaStream) -> Progress {
        let api = &self.library.api;
        let (comm, stream) = (self.comm, stream.cu_stream().cast());
        let issue = |call: &Call| {
            let (Call { kind, op, count, rank, input, output, .. }, element) = (*call, call.carried_as());
            let (input, output, rank) = (input as *const c_void, output as *mut c_void, rank as c_int);
            // SAFETY: the caller vouches for the addresses.
            progress(unsafe {
                match kind {
                    Kind::Allreduce => (api.ncclAllReduce)(input, output, count, element, op, comm, stream),
                    Kind::Reduce => (api.ncclReduce)(input, output, count, element, op, rank, comm, stream),
                    Kind::Broadcast => (api.ncclBroadcast)(input, output, count, element, rank, comm, stream),
                    Kind::AllGather => (api.ncclAllGather)(input, output, count, element, comm, stream),
                    Kind::ReduceScatter => (api.ncclReduceScatter)(input, output, count, element, op, comm, stream),
                    Kind::Send => (api.ncclSend)(input, count, element, rank, comm, stream),
                    Kind::Recv => (api.ncclRecv)(output, count, element, rank, comm, stream),
                    Kind::AllToAll | Kind::AllToAllUneven | Kind::Barrier => sys::ncclSuccess,
                }
            })
        };
        if let [only] = calls {
            return issue(only);
        }
        // SAFETY: this thread opens the group, and closes it whatever happens within.
        unsafe {
            progress((api.ncclGroupStart)())?;
            let issued = calls.iter().filter(|call| call.moves_data()).try_for_each(|call| issue(call).map(drop));
            issued.and(progress((api.ncclGroupEnd)()))
        }
    }

    /// Starts a clean close. Once that is done, [`destroy`](Self::destroy) does not block.
    pub(crate) fn finalize(&mut self) -> Progress {
        // SAFETY: the communicator is alive.
        progress(unsafe { (self.library.api.ncclCommFinalize)(self.comm) })
    }

    pub(crate) fn destroy(mut self) {
        // SAFETY: the communicator is alive, and is forgotten here.
        unsafe { (self.library.api.ncclCommDestroy)(std::mem::take(&mut self.comm)) };
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if !self.comm.is_null() {
            // SAFETY: the communicator is alive and does not block, and no other thread is in a call on it.
            unsafe { (self.library.api.ncclCommAbort)(self.comm) };
        }
    }
}
