//! What this module asks of Linux. `portable.rs` has the same for other systems.
#![allow(unsafe_code)]

/// The kernel's number for a thread.
pub(crate) type ThreadNumber = i32;

pub(crate) fn thread_number() -> ThreadNumber {
    rustix::thread::gettid().as_raw_pid()
}

/// Keeps `dlclose` from unmapping the library that holds this crate, whose threads and hooks may outlive that call.
pub(crate) fn stay_loaded() {
    // Only glibc ever unloads a library, and not in a static program.
    #[cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]
    {
        use std::sync::atomic::{AtomicBool, Ordering};
        // No lock: a caller may be a library's constructor, which holds the loader's.
        static DONE: AtomicBool = AtomicBool::new(false);
        let mut about = std::mem::MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: `dladdr` fills in `about` if it succeeds. Opening a library that is loaded runs none of its code.
        unsafe {
            if !DONE.swap(true, Ordering::Relaxed) && libc::dladdr(stay_loaded as *const _, about.as_mut_ptr()) != 0 {
                libc::dlopen(about.assume_init().dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
            }
        }
    }
}
