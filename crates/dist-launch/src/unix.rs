//! The system calls that need `unsafe`: what runs between `fork` and `exec`, and the watchdog.

#![allow(unsafe_code)]

use std::io::{self, PipeWriter, Write};
use std::os::fd::{AsRawFd, RawFd};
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

/// Sends `signal` to a process, or with a negative `target` to a process group. Tells whether there was one.
pub(crate) fn kill(target: i32, signal: i32) -> bool {
    // SAFETY: the call touches no memory.
    unsafe { libc::kill(target, signal) == 0 }
}

/// Makes `command` start a rank: in a process group of its own, with `report` left open, and on `cpus` if any.
pub(crate) fn prepare_rank(command: &mut Command, report: RawFd, cpus: &[usize]) {
    #[cfg(target_os = "linux")]
    let confine = crate::linux::confinement(cpus);
    #[cfg(not(target_os = "linux"))]
    let _ = cpus;
    let before_exec = move || {
        // SAFETY: these calls take only descriptors and a string that lives for ever.
        unsafe {
            if libc::fcntl(report, libc::F_SETFD, 0) != 0 {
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

/// A process that kills the ranks' process groups when the launcher dies, even by SIGKILL.
///
/// The kernel can do that for a rank, but not for the rank's children, and the real program is often the child of a
/// script. The watchdog reads group ids from a pipe, and acts when the pipe closes.
pub(crate) struct Watchdog(PipeWriter);

impl Watchdog {
    /// Starts a watchdog for up to `groups` groups at a time.
    pub(crate) fn start(groups: usize) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        let mut watched = vec![0; groups];
        // SAFETY: the child runs only `watch`, which makes system calls, neither allocates nor locks, and never returns.
        match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: this is the child, in which nothing else runs.
            0 => unsafe { watch(reader.as_raw_fd(), writer.as_raw_fd(), &mut watched) },
            _ => Ok(Self(writer)),
        }
    }

    pub(crate) fn watch(&self, group: i32) {
        let _ = (&self.0).write_all(&group.to_ne_bytes());
    }

    /// To be called once a group is empty, since its id may then be given to another.
    pub(crate) fn forget(&self, group: i32) {
        self.watch(-group);
    }
}

/// # Safety
///
/// Only for a child that was just forked: it closes descriptors that others own.
unsafe fn watch(reader: RawFd, writer: RawFd, watched: &mut [i32]) -> ! {
    // SAFETY: `read` writes at most the four bytes of `word`; the other calls touch no memory.
    unsafe {
        // Whatever is aimed at the launcher's group, or at its name, must not end the watchdog first.
        libc::setpgid(0, 0);
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2] {
            libc::signal(signal, libc::SIG_IGN);
        }
        for descriptor in [0, 1, 2, writer] {
            libc::close(descriptor);
        }
        let mut word = [0; 4];
        // Writes this small reach a pipe whole.
        while libc::read(reader, word.as_mut_ptr().cast(), word.len()) == 4 {
            let group = i32::from_ne_bytes(word);
            let (old, new) = if group > 0 { (0, group) } else { (-group, 0) };
            if let Some(slot) = watched.iter_mut().find(|slot| **slot == old) {
                *slot = new;
            }
        }
        for &group in watched.iter().filter(|&&group| group > 0) {
            libc::kill(-group, libc::SIGKILL);
        }
        libc::_exit(0)
    }
}
