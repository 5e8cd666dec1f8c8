//! What this process holds, as Linux tells it.

use std::fs;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Sizes are in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Usage {
    pub files: usize,
    pub threads: usize,
    pub mappings: usize,
    /// The links' shared memory that is mapped, and the part of it that this process has touched.
    pub shared: usize,
    pub shared_resident: usize,
    /// Resident memory that is neither shared nor a file's.
    pub private_resident: usize,
    pub heap: usize,
}

impl Usage {
    pub(crate) fn now() -> Self {
        let heap = crate::heap::in_use();
        let [status, maps] = ["status", "maps"].map(|name| fs::read_to_string(format!("/proc/self/{name}")).unwrap());
        let field = |name: &str| -> usize {
            let value = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
            value.trim().trim_end_matches(" kB").parse().unwrap()
        };
        let size = |mapping: &str| {
            let mut ends = mapping.split(['-', ' ']).map(|end| usize::from_str_radix(end, 16).unwrap());
            ends.next().unwrap().abs_diff(ends.next().unwrap())
        };
        Self {
            // The listing itself is one.
            files: fs::read_dir("/proc/self/fd").unwrap().count() - 1,
            threads: field("Threads:"),
            mappings: maps.lines().count(),
            shared: maps.lines().filter(|mapping| mapping.contains("memfd:dist")).map(size).sum(),
            shared_resident: field("RssShmem:") << 10,
            private_resident: field("RssAnon:") << 10,
            heap,
        }
    }
}

/// What all threads of this process have used.
pub(crate) fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}
