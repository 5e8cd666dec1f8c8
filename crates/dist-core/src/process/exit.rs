//! Work that must be done even if the program ends with `process::exit`, or keeps its values in a static.
#![allow(unsafe_code)]

use std::sync::{Arc, Once, Weak};
use std::thread::Builder;

use parking_lot::Mutex;

use super::fork::PerProcess;
use super::system::stay_loaded;
use super::threads::spawn;

/// The status with which a panic in `main` ends a process.
const PANIC_STATUS: i32 = 101;

static REGISTERED: PerProcess<Mutex<Vec<Weak<dyn AtExit>>>> = PerProcess::new();

/// Something that has work left if the process exits before it is dropped.
pub trait AtExit: Send + Sync {
    /// Does that work, and tells whether the process may still end as a success.
    fn at_exit(&self, panicked: bool) -> bool;
}

/// The latest comes first at the exit, so whatever uses a rank's links is done before the rank says goodbye.
pub fn at_exit(value: &Arc<impl AtExit + 'static>) {
    static HOOK: Once = Once::new();
    stay_loaded();
    HOOK.call_once(install_hook);
    let mut registered = REGISTERED.get().lock();
    registered.retain(|value| value.strong_count() > 0);
    registered.push(Arc::downgrade(value) as _);
}

fn run_all(status: i32) {
    let registered = REGISTERED.get().try_lock().map(|mut all| std::mem::take(&mut *all)).unwrap_or_default();
    let mut has_failed = false;
    for value in registered.iter().rev().filter_map(Weak::upgrade) {
        // This thread's locals are gone by now, and locks need them, so a fresh thread does the work.
        let thread = spawn(Builder::new(), move || value.at_exit(status == PANIC_STATUS));
        has_failed |= thread.is_ok_and(|thread| thread.join().is_ok_and(|is_fine| !is_fine));
    }
    if has_failed && status == 0 {
        // SAFETY: both calls are allowed in an exit handler, and a null pointer stands for all streams.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(1);
        }
    }
}

/// glibc passes the exit status, which shows a panic in `main` that did not drop the last group.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn install_hook() {
    use std::ffi::{c_int, c_void};
    unsafe extern "C" {
        fn on_exit(hook: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn hook(status: c_int, _: *mut c_void) {
        run_all(status);
    }
    // SAFETY: the declaration is that of on_exit(3). The hook ignores its pointer, and its code stays loaded.
    unsafe { on_exit(hook, std::ptr::null_mut()) };
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn install_hook() {
    extern "C" fn hook() {
        run_all(0);
    }
    // SAFETY: the hook takes no arguments, and its code stays loaded.
    unsafe { libc::atexit(hook) };
}
