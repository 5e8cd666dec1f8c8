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
//! | `DOUBLE_FAULT` | `stub`, `init`, `die-in-init`, `error` (in the background, at the first kernel) or `stall` |

#![allow(unsafe_code, non_snake_case, clippy::undocumented_unsafe_blocks, reason = "C's contracts are NVIDIA's")]

mod device;
mod driver;
mod kernel;
mod nccl;
mod reduce;

fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

fn has_fault(name: &str) -> bool {
    setting("DOUBLE_FAULT") == name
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
