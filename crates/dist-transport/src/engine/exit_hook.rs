//! What happens as a rank ends: the goodbye, also through `process::exit`.
#![allow(unsafe_code)]

use std::sync::{Arc, Once, Weak};
use std::thread::Builder;

use parking_lot::Mutex;

use super::endpoint::Endpoint;
use crate::process::{PerProcess, spawn, stay_loaded};

/// Each endpoint that other processes depend on.
static ENDPOINTS: PerProcess<Mutex<Vec<Weak<Endpoint>>>> = PerProcess::new();

/// A rank's place in the job. Groups share it, and the last one to be dropped says goodbye.
pub(super) struct Presence(pub Arc<Endpoint>);

impl Drop for Presence {
    fn drop(&mut self) {
        match self.0.is_forked_child() {
            // The parent's threads and its registrations with the kernel are not the child's to end.
            true => std::mem::forget(Arc::clone(&self.0)),
            false => self.0.leave(std::thread::panicking()),
        }
    }
}

/// Without this, a rank that calls `process::exit` after its last call, or keeps its group in a static, would look
/// killed to peers that are still finishing that call.
pub(super) fn leave_at_exit(endpoint: &Arc<Endpoint>) {
    static HOOK: Once = Once::new();
    stay_loaded();
    HOOK.call_once(install_hook);
    let mut endpoints = ENDPOINTS.get().lock();
    endpoints.retain(|endpoint| endpoint.strong_count() > 0);
    endpoints.push(Arc::downgrade(endpoint));
}

fn leave_all(panicked: bool) {
    let endpoints = ENDPOINTS.get().try_lock().map(|mut all| std::mem::take(&mut *all)).unwrap_or_default();
    for endpoint in endpoints.iter().filter_map(Weak::upgrade) {
        // This thread's locals are gone by now, and locks need them, so a fresh thread does the work.
        if let Ok(thread) = spawn(Builder::new(), move || endpoint.leave(panicked)) {
            let _ = thread.join();
        }
    }
}

/// glibc passes the exit status, which shows a panic in `main` that did not drop the last group.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn install_hook() {
    use std::ffi::{c_int, c_void};
    const PANIC_STATUS: c_int = 101;
    unsafe extern "C" {
        fn on_exit(hook: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn hook(status: c_int, _: *mut c_void) {
        leave_all(status == PANIC_STATUS);
    }
    // SAFETY: the declaration is that of on_exit(3). The hook ignores its pointer, and its code stays loaded.
    unsafe { on_exit(hook, std::ptr::null_mut()) };
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn install_hook() {
    extern "C" fn hook() {
        leave_all(false);
    }
    // SAFETY: the hook takes no arguments, and its code stays loaded.
    unsafe { libc::atexit(hook) };
}
