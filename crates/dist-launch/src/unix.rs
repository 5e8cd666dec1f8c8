//! The system calls that need `unsafe`: a look at a signal, and what runs between `fork` and `exec`.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// Whether this process was started with `signal` ignored.
pub(crate) fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only writes the current one to it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Makes `command` start a rank: in a process group of its own, with `pipes` left open, and on `cpus` if any.
pub(crate) fn prepare_rank(command: &mut Command, pipes: [RawFd; 2], cpus: &[usize]) {
    #[cfg(target_os = "linux")]
    let confine = crate::linux::confinement(cpus);
    #[cfg(not(target_os = "linux"))]
    let _ = cpus;
    let before_exec = move || {
        // SAFETY: these calls take only descriptors and a string that lives for ever.
        unsafe {
            if pipes.iter().any(|&pipe| libc::fcntl(pipe, libc::F_SETFD, 0) != 0) {
                return Err(io::Error::last_os_error());
            }
            // A background group is frozen when it reads from its controlling terminal, so give that tie up.
            let terminal = libc::open(c"/dev/tty".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
            if terminal >= 0 {
                libc::ioctl(terminal, libc::TIOCNOTTY as _);
            }
        }
        #[cfg(target_os = "linux")]
        confine()?;
        Ok(())
    };
    // SAFETY: the closure makes only system calls; it neither allocates nor locks.
    unsafe { command.process_group(0).pre_exec(before_exec) };
}
