//! What the crate asks of Linux. `portable.rs` has the same functions for other systems.
#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{MemfdFlags, Mode, SealFlags};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use rustix::process::{Resource, geteuid, getrlimit};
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
    let (theirs, ours) = (peers_user(socket)?, geteuid().as_raw());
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

/// rustix refuses the credentials of a process in another PID namespace, whose id is given as 0.
fn peers_user(socket: &Socket) -> io::Result<u32> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let (place, mut len) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the call writes at most `len` bytes to `place`, which is a `ucred`.
    let status =
        unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, place, &raw mut len) };
    if status == 0 { Ok(peer.uid) } else { Err(io::Error::last_os_error()) }
}

/// An id that all containers and namespaces of this machine share, unless `/proc` is hidden.
pub(crate) fn machine() -> Option<String> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

/// Zeroed memory that has no name, is private to the user, and can never change its size.
pub(crate) fn shared_memory(bytes: usize) -> io::Result<OwnedFd> {
    // The limit on a file's size applies, and passing it raises a signal that ends the process.
    const ROOM: u64 = 64 << 20;
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < ROOM.max(bytes as u64)) {
        return Err(io::Error::new(ErrorKind::FileTooLarge, "the limit on file size (`ulimit -f`) is too low"));
    }
    let memory = rustix::fs::memfd_create("dist", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    // Some sandboxes refuse this. Only the user's own processes can reach the descriptor in any case.
    let _ = rustix::fs::fchmod(&memory, Mode::RUSR | Mode::WUSR);
    rustix::fs::ftruncate(&memory, bytes as u64)?;
    rustix::fs::fcntl_add_seals(&memory, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(memory)
}

/// Memory that can shrink could raise SIGBUS in whoever has mapped it.
pub fn cannot_shrink(memory: &OwnedFd) -> bool {
    rustix::fs::fcntl_get_seals(memory).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
}

pub(crate) fn send_with_descriptor(socket: &Socket, bytes: &[u8], descriptor: BorrowedFd<'_>) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let descriptors = [descriptor];
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    Ok(rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?)
}

/// Reads, and keeps a descriptor that comes with the bytes.
pub(crate) fn receive_with_descriptor(
    socket: &Socket,
    bytes: &mut [u8],
    descriptor: &mut Option<OwnedFd>,
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(descriptors) = message {
            *descriptor = descriptors.last();
        }
    }
    Ok(received.bytes)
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
