//! What only Linux offers: core binding, and ties between a process and its descendants.

use std::io;

use rustix::process::{self, Signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Makes the ranks' orphans our children, so that we see them end and they do not stay as zombies in a container.
pub(crate) fn adopt_orphans() {
    let _ = process::set_child_subreaper(Some(process::getpid()));
}

/// What a rank does before `exec`: it asks to be killed when this thread ends, and moves to `cpus` if there are any.
pub(crate) fn confinement(cpus: &[usize]) -> impl Fn() -> io::Result<()> + use<> {
    let launcher = process::getpid();
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // No signal comes for a parent that is dead already.
        if process::getppid() != Some(launcher) {
            return Err(io::ErrorKind::Interrupted.into());
        }
        if set.count() > 0 {
            sched_setaffinity(None, &set)?;
        }
        Ok(())
    }
}

/// The CPUs that this process may use. Those of one core, and then of one socket, are next to each other.
pub(crate) fn cpus_by_core() -> io::Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    let assignment = |cpu: usize, level: &str| -> Option<i64> {
        std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{level}")).ok()?.trim().parse().ok()
    };
    let mut cpus: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    cpus.sort_by_cached_key(|&cpu| (assignment(cpu, "physical_package_id"), assignment(cpu, "core_id"), cpu));
    Ok(cpus)
}
