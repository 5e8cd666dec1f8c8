//! What the crate asks of Linux. `portable.rs` has the same functions for other systems.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use dist_core::ipc::peer_credentials;
use rustix::process::geteuid;
use rustix::thread::CpuSet;
use socket2::{SockAddr, Socket};

use crate::Token;
use crate::cores::{Cores, Quota};

/// The address of an abstract Unix socket, which belongs to one network namespace and leaves no file behind.
pub(crate) fn local_address(name: &Token) -> io::Result<SockAddr> {
    SockAddr::unix(OsStr::new(&format!("\0dist-{:032x}", u128::from_be_bytes(*name))))
}

/// An abstract socket has no permissions, so each end checks the other's user.
pub(crate) fn check_same_user(socket: &Socket) -> io::Result<()> {
    let (theirs, ours) = (peer_credentials(socket.as_fd())?.user, geteuid().as_raw());
    let refuse = |reason| Err(io::Error::new(ErrorKind::PermissionDenied, reason));
    if theirs != ours {
        return refuse(format!("it runs as user {theirs}, not {ours}"));
    }
    // A user namespace shows all users that it does not know as this one.
    const OVERFLOW_USER: u32 = 65534;
    let knows_all = || fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains(&u32::MAX.to_string()));
    if theirs == OVERFLOW_USER && !knows_all() {
        refuse("this user namespace hides its user".to_owned())
    } else {
        Ok(())
    }
}

/// An id that all containers and namespaces of this machine share, unless `/proc` is hidden.
pub(crate) fn machine() -> Option<String> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

/// The cores that this thread may use. `host` stands in for the machine's id where `/proc` is hidden.
pub(crate) fn cores(host: &str) -> Cores {
    let machine = machine().unwrap_or_else(|| host.to_owned());
    // Only a machine with more cores than a mask holds refuses to give one.
    let mask = rustix::thread::sched_getaffinity(None).ok();
    let allowed = (0..CpuSet::MAX_CPU).filter(|&core| mask.is_none_or(|mask| mask.is_set(core)));
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let quotas = quotas(&groups, Path::new("/sys/fs/cgroup"));
    Cores { machine, allowed: allowed.map(|core| core as u16).collect(), quotas }
}

/// `groups` has lines of `id:controllers:path`; version 2 of control groups names no controller.
fn quotas(groups: &str, root: &Path) -> Vec<Quota> {
    let mut quotas = Vec::new();
    for (controllers, path) in groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')) {
        let (mount, files): (_, &[&str]) = match controllers {
            "" => (root.to_owned(), &["cpu.max"]),
            _ if controllers.split(',').any(|name| name == "cpu") => {
                (root.join("cpu"), &["cpu.cfs_quota_us", "cpu.cfs_period_us"])
            }
            _ => continue,
        };
        // In a container the lower folders may be missing, and the mount itself is then the container's group.
        let folders = Path::new(path.trim_start_matches('/')).ancestors().map(|folder| mount.join(folder));
        quotas.extend(folders.filter_map(|folder| quota_in(&folder, files)));
    }
    quotas
}

/// The files hold a time and a period between them. No limit is written as `max` or `-1`.
fn quota_in(folder: &Path, files: &[&str]) -> Option<Quota> {
    let text: String = files.iter().map(|file| fs::read_to_string(folder.join(file)).ok()).collect::<Option<_>>()?;
    let mut numbers = text.split_whitespace().map(|number| number.parse::<u64>().ok());
    let (time, period) = (numbers.next()??, numbers.next()??);
    Some(Quota { group: fs::metadata(folder).ok()?.ino(), millicores: time.saturating_mul(1000).checked_div(period)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotas_are_read_from_both_versions_of_control_groups() {
        let root = std::env::temp_dir().join(format!("dist-cgroups-{}", std::process::id()));
        let files = [
            ("pod/cpu.max", "150000 100000\n"),
            ("pod/task/cpu.max", "max 100000\n"),
            ("cpu/cpu.cfs_quota_us", "200000\n"),
            ("cpu/cpu.cfs_period_us", "50000\n"),
            ("cpu/free/cpu.cfs_quota_us", "-1\n"),
            ("cpu/free/cpu.cfs_period_us", "100000\n"),
        ];
        for (file, text) in files {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), text).unwrap();
        }
        let read = |groups| quotas(groups, &root).iter().map(|quota| quota.millicores).collect::<Vec<_>>();
        let found = [read("0::/pod/task\n"), read("4:cpu,cpuacct:/free/gone\n3:cpuset:/\n"), read("0::/\n")];
        fs::remove_dir_all(&root).unwrap();
        assert_eq!(found, [vec![1500], vec![4000], vec![]]);
    }
}
