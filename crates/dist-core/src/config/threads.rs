//! Sizes a rank's thread pools, which would otherwise take every core in every rank.
//!
//! candle takes their size from the environment alone, and may be used before the job starts. A process can change its
//! environment soundly only while it has one thread. So this happens as the program is loaded, before `main`.
#![allow(unsafe_code)]

use std::sync::OnceLock;

use super::variables::Variables;
use super::{launcher, process};
use crate::error::Result;

/// candle falls back on the first, and MKL and OpenBLAS on the second.
const THREAD_POOLS: [&str; 2] = ["RAYON_NUM_THREADS", "OMP_NUM_THREADS"];

/// The variables for thread pools that had no value when the program started.
pub fn unsized_thread_pools() -> &'static [&'static str] {
    static UNSIZED: OnceLock<Vec<&str>> = OnceLock::new();
    let is_unset = |name: &&str| Variables::of_process().text(name).is_ok_and(|value| value.is_none());
    UNSIZED.get_or_init(|| THREAD_POOLS.into_iter().filter(is_unset).collect())
}

#[used]
// SAFETY: the loader calls each pointer in this section as a C function, which may ignore its arguments.
#[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
static ON_LOAD: extern "C" fn() = size_thread_pools;

extern "C" fn size_thread_pools() {
    let pools = unsized_thread_pools();
    // A malformed variable is reported when the job starts.
    let Ok(Some(threads)) = (if pools.is_empty() { Ok(None) } else { threads(&Variables::of_process()) }) else {
        return;
    };
    // A library can also be loaded into a program that runs already.
    if process::status("self", "Threads").as_deref() == Some("1") {
        for name in pools {
            // SAFETY: there is no other thread that could read the environment, and only this one could start one.
            unsafe { std::env::set_var(name, threads.to_string()) };
        }
    }
}

/// A rank's threads: the limit that the user or the launcher gave one pool, or else its share of the host.
fn threads(variables: &Variables<'_>) -> Result<Option<usize>> {
    let Some(share) = launcher::core_share(variables)? else { return Ok(None) };
    // OpenMP takes a list, with a number for each level of nesting.
    let limit = |name| variables.text(name).ok()??.split(',').next()?.parse().ok().filter(|&threads| threads > 0);
    Ok(Some(THREAD_POOLS.into_iter().find_map(limit).unwrap_or(share)))
}
