//! What `/proc` says of this process and of the launcher above it. Without `/proc`, it says nothing.

use std::fmt::Display;
use std::fs;

/// A line of a process's `status` file. `process` is its id, or `self`.
pub(super) fn status(process: impl Display, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
}

/// How many cores a process's affinity mask allows.
pub(super) fn allowed_cores(process: impl Display) -> Option<usize> {
    let mask = status(process, "Cpus_allowed")?;
    Some(mask.chars().filter_map(|digit| digit.to_digit(16)).map(|bits| bits.count_ones() as usize).sum())
}

/// The nearest ancestor process that was started without `variable`: the launcher that set it, even when the rank
/// runs inside a wrapper script.
pub(super) fn ancestor_without(variable: &str) -> u32 {
    let prefix = format!("{variable}=");
    let parent_if_it_has_variable = |pid: u32| {
        let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
        environment.split(|&byte| byte == 0).find(|entry| entry.starts_with(prefix.as_bytes()))?;
        status(pid, "PPid")?.parse().ok()
    };
    let mut pid = std::os::unix::process::parent_id();
    while let Some(parent) = parent_if_it_has_variable(pid) {
        pid = parent;
    }
    pid
}

/// The id of a process's group.
pub(super) fn group(process: impl Display) -> Option<u32> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    // The program's name, in brackets, is followed by its state, its parent and its group.
    stat.rsplit_once(") ")?.1.split(' ').nth(2)?.parse().ok()
}
