//! What start-up asks of Linux.

/// The nearest ancestor process that was started without `variable`: the launcher that set it, even when the rank
/// runs inside a wrapper script.
pub(crate) fn ancestor_without(variable: &str) -> u32 {
    let prefix = format!("{variable}=");
    let parent_if_it_has_variable = |pid: u32| {
        let environment = std::fs::read(format!("/proc/{pid}/environ")).ok()?;
        environment.split(|&byte| byte == 0).find(|entry| entry.starts_with(prefix.as_bytes()))?;
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
    };
    let mut pid = std::os::unix::process::parent_id();
    while let Some(parent) = parent_if_it_has_variable(pid) {
        pid = parent;
    }
    pid
}
