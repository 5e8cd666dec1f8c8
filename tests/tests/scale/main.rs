//! Large jobs and long ones. A binary of its own, since it counts allocations.

mod figures;
mod heap;
mod large;
mod soak;
mod usage;
mod work;

use dist::testing::Processes;
use rustix::process::{Resource, Rlimit, setrlimit};

/// A job whose ranks have the usual limit on open files, and cannot raise it.
fn within_1024_files(ranks: usize) -> Processes {
    const MARK: &str = "SCALE_LIMIT_FILES";
    if std::env::var_os(MARK).is_some() {
        setrlimit(Resource::Nofile, Rlimit { current: Some(1024), maximum: Some(1024) }).unwrap();
    }
    Processes::new(ranks).env(MARK, "1")
}
