//! A process that kills the ranks' process groups when the launcher dies, even by SIGKILL.
//!
//! The kernel can do that for a rank, but not for the rank's children, and the real program is often the child of a
//! script. The watchdog reads group ids from a pipe, and acts when the pipe closes.

#![allow(unsafe_code)]

use std::io::{self, PipeWriter, Write};
use std::os::fd::{AsRawFd, RawFd};

use rustix::process::Pid;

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

    pub(crate) fn watch(&self, group: Pid) {
        self.send(group.as_raw_pid());
    }

    /// To be called once a group is empty, since its id may then be given to another.
    pub(crate) fn forget(&self, group: Pid) {
        self.send(-group.as_raw_pid());
    }

    fn send(&self, word: i32) {
        let _ = (&self.0).write_all(&word.to_ne_bytes());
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
        loop {
            // Writes this small reach a pipe whole.
            match libc::read(reader, word.as_mut_ptr().cast(), word.len()) {
                4 => {}
                // The fork copied the handlers of a program that starts its own ranks.
                -1 if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted => continue,
                _ => break,
            }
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
