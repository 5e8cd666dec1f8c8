//! What this module asks of Linux. `portable.rs` has the same for other systems.
#![allow(unsafe_code)]

use std::fs;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::LazyLock;

use rustix::fs::{FallocateFlags, MemfdFlags, Mode, SealFlags};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use rustix::process::{Resource, getrlimit};

use super::Credentials;

/// Zeroed memory that has no name, is private to the user, and can never change its size.
pub fn shared_memory(bytes: u64) -> io::Result<OwnedFd> {
    let memory = growable_memory()?;
    grow_memory(&memory, bytes)?;
    rustix::fs::fcntl_add_seals(&memory, SealFlags::GROW | SealFlags::SEAL)?;
    Ok(memory)
}

/// The same, but it starts empty, and can grow.
pub fn growable_memory() -> io::Result<OwnedFd> {
    let memory = rustix::fs::memfd_create("dist", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    // Some sandboxes refuse this. Only the user's own processes can reach the descriptor in any case.
    let _ = rustix::fs::fchmod(&memory, Mode::RUSR | Mode::WUSR);
    rustix::fs::fcntl_add_seals(&memory, SealFlags::SHRINK)?;
    Ok(memory)
}

pub fn grow_memory(memory: &OwnedFd, bytes: u64) -> io::Result<()> {
    // The limit on a file's size applies, and passing it raises a signal that ends the process.
    const ROOM: u64 = 64 << 20;
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < ROOM.max(bytes)) {
        return Err(io::Error::new(ErrorKind::FileTooLarge, "the limit on file size (`ulimit -f`) is too low"));
    }
    Ok(rustix::fs::ftruncate(memory, bytes)?)
}

/// Memory that can shrink could raise SIGBUS in whoever has mapped it.
pub fn cannot_shrink(memory: &OwnedFd) -> bool {
    rustix::fs::fcntl_get_seals(memory).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
}

/// Gives pages back to the system, whoever has mapped them. They read as zeros afterwards.
pub fn free_pages(memory: &OwnedFd, offset: u64, bytes: u64) -> io::Result<()> {
    Ok(rustix::fs::fallocate(memory, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, bytes)?)
}

/// Leaves a mapping out of forked children, whose writes would otherwise reach this process.
///
/// # Safety
/// No forked child touches or unmaps the range.
pub unsafe fn hide_from_children(start: *mut u8, bytes: usize) -> io::Result<()> {
    // SAFETY: it changes nothing in this process, and the caller answers for the children.
    if unsafe { libc::madvise(start.cast(), bytes, libc::MADV_DONTFORK) } == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

/// rustix refuses the credentials of a process in another PID namespace, whose id is given as 0.
pub fn peer_credentials(socket: BorrowedFd<'_>) -> io::Result<Credentials> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let (place, mut len) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the call writes at most `len` bytes to `place`, which is a `ucred`.
    let status =
        unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, place, &raw mut len) };
    let credentials = Credentials { process: (peer.pid > 0).then_some(peer.pid), user: peer.uid };
    if status == 0 { Ok(credentials) } else { Err(io::Error::last_os_error()) }
}

pub fn send_with_descriptor(socket: BorrowedFd<'_>, bytes: &[u8], descriptor: BorrowedFd<'_>) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let descriptors = [descriptor];
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    Ok(rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?)
}

/// Reads, and keeps a descriptor that comes with the bytes.
pub fn receive_with_descriptor(
    socket: BorrowedFd<'_>,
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

/// Fills each buffer from its address in another process. One call reads one address space, whatever happens to the
/// process's id meanwhile.
pub fn read_process<const N: usize>(process: i32, mut reads: [(u64, &mut [u8]); N]) -> io::Result<()> {
    let ours =
        reads.each_mut().map(|(_, into)| libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() });
    let theirs = reads.each_ref().map(|(address, into)| libc::iovec {
        iov_base: std::ptr::without_provenance_mut(*address as usize),
        iov_len: into.len(),
    });
    // SAFETY: the kernel writes only to the buffers, which are borrowed uniquely, and checks the other addresses.
    match unsafe { libc::process_vm_readv(process, ours.as_ptr(), N as _, theirs.as_ptr(), N as _, 0) } {
        ..0 => Err(io::Error::last_os_error()),
        read if read as usize == ours.iter().map(|part| part.iov_len).sum() => Ok(()),
        _ => Err(io::Error::from_raw_os_error(libc::EFAULT)),
    }
}

/// Whether a call of [`read_process`] returns. A seccomp filter may kill its caller, so under one a child tries first.
pub fn survives_reading() -> bool {
    static CHILD_SURVIVES: LazyLock<bool> = LazyLock::new(child_survives_reading);
    !has_seccomp_filter() || *CHILD_SURVIVES
}

fn has_seccomp_filter() -> bool {
    // SAFETY: the call only reads a setting.
    unsafe { libc::prctl(libc::PR_GET_SECCOMP) > 0 }
}

fn child_survives_reading() -> bool {
    // SAFETY: a `clone` with no flags is a fork that runs no handlers and sends no signal when it ends. The child makes
    // only system calls, and reads nothing with no buffers.
    unsafe {
        let child = libc::syscall(libc::SYS_clone, 0usize, 0usize, 0usize, 0usize, 0usize) as libc::pid_t;
        if child == 0 {
            // Or its death would run the program's handler, or leave a core file.
            libc::signal(libc::SIGSYS, libc::SIG_DFL);
            libc::prctl(libc::PR_SET_DUMPABLE, 0usize);
            libc::process_vm_readv(libc::getpid(), std::ptr::null(), 0, std::ptr::null(), 0, 0);
            libc::_exit(0);
        }
        let mut status = -1;
        while child > 0
            && libc::waitpid(child, &raw mut status, libc::__WALL) < 0
            && io::Error::last_os_error().kind() == ErrorKind::Interrupted
        {}
        status == 0
    }
}

/// The likely reason why [`read_process`] failed.
pub fn why_unreadable(error: &io::Error) -> String {
    let is_forbidden = || !survives_reading() || read_process(std::process::id() as i32, [(0, &mut [])]).is_err();
    let yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    match yama.trim() {
        _ if has_seccomp_filter() && is_forbidden() => "a seccomp filter forbids process_vm_readv".into(),
        _ if error.kind() != ErrorKind::PermissionDenied => format!("process_vm_readv fails: {error}"),
        "" | "0" => "the kernel does not let the ranks trace each other".into(),
        scope => format!("Yama forbids it (kernel.yama.ptrace_scope is {scope})"),
    }
}
