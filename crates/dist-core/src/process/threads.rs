//! The library's own threads, and how they differ from the program's.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::thread::{Builder, JoinHandle};

use parking_lot::Mutex;

use super::fork::PerProcess;
use super::system::{self, ThreadNumber};

static SERVICE_THREADS: PerProcess<Mutex<Vec<ThreadNumber>>> = PerProcess::new();

/// Starts a thread that takes none of the process's signals, which the program may block in order to `sigwait`.
pub fn spawn<T: Send + 'static>(
    builder: Builder,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    /// A thread's own faults cannot wait, and a profiler must see every thread.
    const KEPT: [libc::c_int; 7] =
        [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGSYS, libc::SIGPROF];
    system::stay_loaded();
    let (mut blocked, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` fills in the first set before it is read.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        KEPT.into_iter().for_each(|signal| _ = libc::sigdelset(blocked.as_mut_ptr(), signal));
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
    }
    // A thread starts with its parent's mask, so there is no moment at which it could take a signal.
    let thread = builder.spawn(work);
    // SAFETY: the call above has filled in the set.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    thread
}

/// Like [`spawn`], for a thread that serves a rank and never makes its calls.
pub fn spawn_service<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    struct Listed(ThreadNumber);
    impl Drop for Listed {
        fn drop(&mut self) {
            SERVICE_THREADS.get().lock().retain(|&thread| thread != self.0);
        }
    }
    spawn(Builder::new().name(name.to_owned()), || {
        let listed = Listed(system::thread_number());
        SERVICE_THREADS.get().lock().push(listed.0);
        work()
    })
}

pub fn is_service_thread() -> bool {
    SERVICE_THREADS.get().lock().contains(&system::thread_number())
}

/// Gives a number if, of the program's threads other than those `in_calls`, none can wake unless another wakes it. The
/// number stays the same only for as long as none of them runs.
pub fn program_at_rest(in_calls: &[ThreadNumber]) -> Option<u64> {
    let skipped = [in_calls, &SERVICE_THREADS.get().lock()].concat();
    system::threads_asleep_for_ever(&skipped)
}
