//! Doubles of `libcuda.so` and `libnccl.so.2`. Tests link both names to this one file, so they share their state.
//!
//! Streams are threads, so work really runs later than it is asked for. Device memory cannot be touched from the host,
//! and is looked up when the work runs. Ranks exchange files. A broken rule ends the process with status 97.
//!
//! | variable | meaning |
//! |---|---|
//! | `DOUBLE_FOLDER` | where ranks leave their messages |
//! | `DOUBLE_GPUS` | the GPUs that the process sees, a character each, which is the GPU's identity |
//! | `DOUBLE_VERSION` | NCCL's version code |
//! | `DOUBLE_CAPABILITY` | the GPUs' major compute capability |
//! | `DOUBLE_FAULT` | any of the faults below, with commas between |
//!
//! | fault | what happens |
//! |---|---|
//! | `stub` | the driver is the toolkit's stub |
//! | `init`, `die-in-init` | NCCL fails to start, or the process dies there |
//! | `error`, `error-later` | kernels fail in the background; the second only once the folder has a file `later` |
//! | `stall` | kernels never end |
//! | `stuck` | a call into NCCL never returns |
//! | `slow-query` | asking whether an event is complete waits until it is |
//! | `numbers-only` | it breaks a rule to copy more than 8 bytes to the host, while `DOUBLE_FOLDER` has a file named by the process id |

#![allow(unsafe_code, non_snake_case, clippy::undocumented_unsafe_blocks, reason = "C's contracts are NVIDIA's")]

mod candle;
mod device;
mod driver;
mod kernel;
mod nccl;
mod reduce;

use std::sync::LazyLock;

fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

fn has_fault(name: &str) -> bool {
    static FAULTS: LazyLock<String> = LazyLock::new(|| setting("DOUBLE_FAULT"));
    FAULTS.split(',').any(|fault| fault == name)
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
