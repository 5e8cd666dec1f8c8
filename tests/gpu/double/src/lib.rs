//! Doubles of `libcuda.so` and `libnccl.so.2`. Tests link both names to this one file, so they share their state.
//!
//! Streams are threads, so work really runs later than it is asked for. Device memory cannot be touched from the host,
//! and is looked up when the work runs. Ranks exchange files. A broken rule ends the process with status 97.
//!
//! NCCL takes every liberty that the real one has:
//!
//! - Starting, aborting and destroying wait for the whole GPU, and finalizing for the other ranks.
//! - The first call of each kind waits for its other ranks. That, and every other call, is launched late by a thread.
//! - An aborted kernel ends late, and leaves garbage in its output.
//! - Only some ranks notice that another is gone, and cannot say which.
//!
//! | variable | meaning |
//! |---|---|
//! | `DOUBLE_FOLDER` | where ranks leave their messages |
//! | `CUDA_VISIBLE_DEVICES` | which of the three GPUs the process sees |
//! | `CHECK_NCCL_VERSION` | NCCL's version code |
//! | `DOUBLE_CAPABILITY` | the GPUs' major compute capability |
//! | `DOUBLE_FAULT` | a fault of the driver, from below. The suite stages NCCL's itself, for the real one too |
//!
//! | fault | what happens |
//! |---|---|
//! | `stub` | the driver is the toolkit's stub |
//! | `slow-query` | asking whether an event is complete waits until it is |
//!
//! If `DOUBLE_FOLDER` has a file named by the process id, it gets a line with the size of each copy to the host.

#![allow(unsafe_code, non_snake_case, clippy::undocumented_unsafe_blocks, reason = "C's contracts are NVIDIA's")]

mod candle;
mod device;
mod driver;
mod kernel;
mod libraries;
mod nccl;
mod reduce;

use std::sync::LazyLock;

fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

fn has_fault(name: &str) -> bool {
    static FAULT: LazyLock<String> = LazyLock::new(|| setting("DOUBLE_FAULT"));
    *FAULT == name
}

fn broken(rule: &str) -> ! {
    eprintln!("a rule of CUDA or NCCL was broken: {rule}");
    std::process::exit(97)
}

fn require(holds: bool, rule: &str) {
    if !holds {
        broken(rule);
    }
}
