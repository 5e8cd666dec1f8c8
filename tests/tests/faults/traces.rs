//! What a job leaves on its host.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use dist::{ReduceOp, Transport};
use rustix::process::Signal;

use crate::harness::{Spec, folder, mark, ranks_run};

/// The files that a process has open or mapped, and the names of its Unix sockets, outside the system's own folders.
fn files_in_use(pid: u32) -> BTreeSet<String> {
    let process = Path::new("/proc").join(pid.to_string());
    let read = |name: &str| std::fs::read_to_string(process.join(name)).unwrap_or_default();
    let descriptors = std::fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
    let open =
        Vec::from_iter(descriptors.filter_map(|entry| Some(entry.path().read_link().ok()?.display().to_string())));
    let (maps, sockets) = (read("maps"), read("net/unix"));
    let shared = maps.lines().filter(|line| line.contains(" rw-s ")).filter_map(|line| line.split_whitespace().nth(5));
    let bound = sockets.lines().filter_map(|line| {
        let mut fields = line.split_whitespace().skip(6);
        open.contains(&format!("socket:[{}]", fields.next()?)).then(|| fields.next())?
    });
    let all = open.iter().map(String::as_str).chain(shared).chain(bound);
    let system =
        |name: &str| ["/dev/null", "/proc/", "/sys/", "/etc/", "/lib", "/usr/"].iter().any(|at| name.starts_with(at));
    all.filter(|name| name.starts_with('/') && !system(name)).map(String::from).collect()
}

#[test]
fn sigkill_at_any_moment_leaves_no_file_behind() {
    ranks_run(|comm| {
        comm.allreduce(&mut vec![1u8; 1 << 20], ReduceOp::Max)?;
        mark("working");
        loop {
            comm.barrier()?;
        }
    });
    let home = folder("sigkill");
    let mut used = BTreeSet::new();
    // Moments during start-up, and then one with all links open.
    for delay in (0..12).map(Some).chain([None]) {
        let spec = ["HOME", "TMPDIR", "XDG_RUNTIME_DIR"]
            .iter()
            .fold(Spec::new(3, Transport::Shm), |spec, name| spec.env(name, home.display()));
        let mut job = spec.start();
        match delay {
            Some(delay) => std::thread::sleep(Duration::from_millis(delay * delay / 3)),
            None => (0..3).for_each(|rank| drop(job.event(rank, "working"))),
        }
        (0..3).for_each(|rank| job.signal(rank, Signal::STOP));
        used.extend((0..3).flat_map(|rank| files_in_use(job.pid(rank))));
    }
    assert!(used.iter().any(|name| name.starts_with("/memfd:")), "shared memory was never seen: {used:?}");
    assert_eq!(Vec::from_iter(used.iter().filter(|name| Path::new(name).exists())), [""; 0]);
    assert_eq!(std::fs::read_dir(home).unwrap().count(), 0);
}
