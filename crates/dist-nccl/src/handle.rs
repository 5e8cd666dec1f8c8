//! An `ncclComm_t` that never blocks. `&mut self` keeps to NCCL's rule of one thread at a time, for aborting too.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaStream};

use crate::call::{Call, Kind};
use crate::library::Library;
use crate::sys::{self, ncclComm_t, ncclConfig_t, ncclResult_t, ncclUniqueId};

/// How long an abort, or a stage of a clean close, is waited for. Each may block for good: on the whole GPU, the network,
/// or the host's other ranks. An abort does so only after it has told the kernels and NCCL's own threads to end.
pub(crate) const END_WAIT: Duration = Duration::from_secs(2);

/// Dropping it aborts the communicator, which ends its kernels. The GPU's context must be current for every call.
pub(crate) struct Handle {
    library: &'static Library,
    context: Arc<CudaContext>,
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
    pub(crate) fn new(library: &'static Library, context: Arc<CudaContext>) -> Self {
        Self { library, context, comm: std::ptr::null_mut() }
    }

    /// Starts to join the other ranks. It is the first call, and no other may follow an error.
    pub(crate) fn start(&mut self, id: ncclUniqueId, rank: usize, ranks: usize) -> Progress {
        let mut config = ncclConfig_t::new(false);
        // SAFETY: it writes the communicator and copies the configuration before it returns.
        progress(unsafe {
            (self.library.api.ncclCommInitRankConfig)(&mut self.comm, ranks as c_int, id, rank as c_int, &mut config)
        })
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

    /// Starts a clean close. Once that is done, [`destroy`](Self::destroy) may follow.
    pub(crate) fn finalize(&mut self) -> Progress {
        // SAFETY: the communicator is alive.
        progress(unsafe { (self.library.api.ncclCommFinalize)(self.comm) })
    }

    pub(crate) fn destroy(mut self) {
        self.end(self.library.api.ncclCommDestroy);
    }

    /// Frees the communicator on a thread that is left to itself if it takes long.
    fn end(&mut self, free: unsafe extern "C" fn(ncclComm_t) -> ncclResult_t) {
        if self.comm.is_null() {
            return;
        }
        let (comm, context) = (std::mem::take(&mut self.comm).expose_provenance(), self.context.clone());
        let (running, ended) = mpsc::channel::<()>();
        let work = move || {
            // A context that cannot be made current has no kernels left to end.
            let _ = context.bind_to_thread();
            // SAFETY: the communicator is alive and non-blocking, no other thread is in a call on it, and it has been
            // forgotten.
            unsafe { free(std::ptr::with_exposed_provenance_mut(comm)) };
            drop(running);
        };
        if dist_core::process::spawn(thread::Builder::new().name("dist-nccl-end".into()), work.clone()).is_err() {
            // Kernels that are never ended would be worse than a call that may block.
            return work();
        }
        drop(work);
        let _ = ended.recv_timeout(END_WAIT);
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.end(self.library.api.ncclCommAbort);
    }
}
