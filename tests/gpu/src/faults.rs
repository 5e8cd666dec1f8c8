//! NCCL's faults, staged between our code and the library. So the same cases run on the doubles and on real GPUs.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::sync::{Mutex, OnceLock};

use dist_nccl::Library;
use dist_nccl::sys::{self, Api, cudaStream_t, ncclComm_t, ncclConfig_t, ncclResult_t, ncclUniqueId};

/// The version code that NCCL seems to have.
pub(crate) const VERSION: &str = "CHECK_NCCL_VERSION";
const SYSTEM_ERROR: ncclResult_t = 2;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fault {
    /// Starting fails at once, and the other ranks' NCCL waits for this one.
    StartFails,
    /// Starting never ends.
    StartStalls,
    /// The process dies as NCCL starts.
    DiesAtStart,
    /// A collective ends without its work, and leaves an error in the background. The other ranks' kernels wait.
    CallFails,
    /// The same, but nothing is reported.
    CallVanishes,
    /// A collective never returns.
    CallBlocks,
    /// Aborting and destroying do their work, but never return.
    EndBlocks,
}

static REAL: OnceLock<Api> = OnceLock::new();
static STAGED: Mutex<Vec<Fault>> = Mutex::new(Vec::new());
/// The addresses of the communicators that have failed.
static FAILED: Mutex<Vec<usize>> = Mutex::new(Vec::new());

impl Fault {
    /// From now on. It reaches only communicators that were started after [`interpose`].
    pub(crate) fn stage(self) {
        interpose();
        STAGED.lock().unwrap().push(self);
    }

    fn is_staged(self) -> bool {
        STAGED.lock().unwrap().contains(&self)
    }

    fn block_if_staged(self) {
        while self.is_staged() {
            std::thread::park();
        }
    }
}

/// Puts this module between our code and NCCL, if that can be loaded.
pub(crate) fn interpose() {
    let Ok(library) = Library::load(None) else { return };
    let api = Api {
        ncclCommInitRankConfig: start,
        ncclCommGetAsyncError: state,
        ncclGetLastError: last_error,
        ncclCommAbort: abort,
        ncclCommDestroy: destroy,
        ncclAllReduce: allreduce,
        ncclReduceScatter: reduce_scatter,
        ncclAllGather: all_gather,
        ..*REAL.get_or_init(|| library.api)
    };
    let version = std::env::var(VERSION).map_or(library.version, |code| code.parse().unwrap());
    Library { api, version, path: library.path.clone() }.interpose();
}

unsafe extern "C" fn start(
    comm: *mut ncclComm_t,
    ranks: c_int,
    id: ncclUniqueId,
    rank: c_int,
    config: *mut ncclConfig_t,
) -> ncclResult_t {
    if Fault::DiesAtStart.is_staged() {
        std::process::abort();
    } else if Fault::StartFails.is_staged() {
        return SYSTEM_ERROR;
    }
    // SAFETY: the arguments are the caller's.
    unsafe { (REAL.wait().ncclCommInitRankConfig)(comm, ranks, id, rank, config) }
}

unsafe extern "C" fn state(comm: ncclComm_t, state: *mut ncclResult_t) -> ncclResult_t {
    // SAFETY: the arguments are the caller's, and `state` is there to be written.
    unsafe {
        let result = (REAL.wait().ncclCommGetAsyncError)(comm, state);
        if FAILED.lock().unwrap().contains(&comm.addr()) {
            *state = SYSTEM_ERROR;
        } else if Fault::StartStalls.is_staged() {
            *state = sys::ncclInProgress;
        }
        result
    }
}

unsafe extern "C" fn last_error(comm: ncclComm_t) -> *const c_char {
    if Fault::StartFails.is_staged() || Fault::CallFails.is_staged() {
        return c"the fault was staged".as_ptr();
    }
    // SAFETY: the argument is the caller's.
    unsafe { (REAL.wait().ncclGetLastError)(comm) }
}

macro_rules! ends {
    ($($name:ident = $real:ident;)*) => {$(
        unsafe extern "C" fn $name(comm: ncclComm_t) -> ncclResult_t {
            // SAFETY: the argument is the caller's.
            let result = unsafe { (REAL.wait().$real)(comm) };
            Fault::EndBlocks.block_if_staged();
            result
        }
    )*};
}

ends! {
    abort = ncclCommAbort;
    destroy = ncclCommDestroy;
}

macro_rules! collectives {
    ($($name:ident = $real:ident($($code:ident),*);)*) => {$(
        unsafe extern "C" fn $name(
            input: *const c_void,
            output: *mut c_void,
            count: usize,
            $($code: c_int,)*
            comm: ncclComm_t,
            stream: cudaStream_t,
        ) -> ncclResult_t {
            Fault::CallBlocks.block_if_staged();
            if Fault::CallFails.is_staged() {
                FAILED.lock().unwrap().push(comm.addr());
            } else if !Fault::CallVanishes.is_staged() {
                // SAFETY: the arguments are the caller's.
                return unsafe { (REAL.wait().$real)(input, output, count, $($code,)* comm, stream) };
            }
            sys::ncclSuccess
        }
    )*};
}

collectives! {
    allreduce = ncclAllReduce(element, op);
    reduce_scatter = ncclReduceScatter(element, op);
    all_gather = ncclAllGather(element);
}
