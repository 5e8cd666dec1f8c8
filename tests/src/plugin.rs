//! What a program that loads this crate as a shared library can call.
#![allow(unsafe_code)]

/// Joins the job, makes a barrier and leaves. Gives whether that worked.
// SAFETY: nothing else has this name.
#[unsafe(no_mangle)]
extern "C" fn dist_tests_barrier() -> bool {
    dist::init().is_ok_and(|comm| comm.barrier().is_ok())
}
