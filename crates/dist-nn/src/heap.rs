//! Keeping freed memory for the next step.
#![allow(unsafe_code)]

/// Has the C library keep the memory that tensors free, and use it again. Call it once, at the start of `main`.
///
/// By default glibc gives large blocks back to the kernel, so each step takes a page fault for every 4 KiB of its
/// activations and gradients. With another C library this does nothing.
pub fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // A thread's own arena cannot hold a block of over 64 MiB, and what one frees is of no use to the others.
    for (setting, value) in [(libc::M_MMAP_MAX, 0), (libc::M_TRIM_THRESHOLD, -1), (libc::M_ARENA_MAX, 1)] {
        // SAFETY: it takes only numbers, and changes the settings under the allocator's own lock.
        unsafe { libc::mallopt(setting, value) };
    }
}
