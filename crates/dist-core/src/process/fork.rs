//! A forked child has a copy of a rank's memory and descriptors, but none of its threads, and is never that rank.
#![allow(unsafe_code)]

use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Once, OnceLock};

/// How many forks lie between this process and the one that first used the crate.
static FORKS: AtomicU64 = AtomicU64::new(0);

/// See [`process_token`]. 0 until it is asked for.
static TOKEN: AtomicU64 = AtomicU64::new(0);

/// By descriptor, the inode of the last socket of ours that had it. A child can take no lock, so this is a flat table,
/// with room for the largest job. Only the pages in use are resident.
static SOCKETS: [AtomicU64; 1 << 18] = [const { AtomicU64::new(0) }; 1 << 18];
static SOCKETS_END: AtomicUsize = AtomicUsize::new(0);

/// Tells a process from its forked children, with no system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u64);

impl Process {
    pub fn current() -> Self {
        watch_forks();
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

/// An address, and the random number that only this process has there. Whoever reads this process's memory by its id
/// can so tell it from a later process with that id.
pub fn process_token() -> [u64; 2] {
    if TOKEN.load(Relaxed) == 0 {
        watch_forks();
        let _ = TOKEN.compare_exchange(0, RandomState::new().hash_one(std::process::id()) | 1, Relaxed, Relaxed);
    }
    [TOKEN.as_ptr().expose_provenance() as u64, TOKEN.load(Relaxed)]
}

/// A static that a forked child gets afresh, since a thread that the child lacks may have been using the parent's.
pub struct PerProcess<T>(OnceLock<Box<(Process, T, Self)>>);

impl<T: Default> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(OnceLock::new())
    }

    #[inline]
    pub(crate) fn get(&self) -> &T {
        let (process, value, later) =
            &**self.0.get_or_init(|| Box::new((Process::current(), T::default(), Self::new())));
        if process.is_current() { value } else { later.get() }
    }
}

/// Keeps a socket from staying open in forked children, where it would hide this process's death or hold its port.
pub fn close_in_children(socket: &impl AsFd) {
    watch_forks();
    let descriptor = socket.as_fd().as_raw_fd() as usize;
    if let (Some(entry), Some(inode)) = (SOCKETS.get(descriptor), socket_inode(socket.as_fd())) {
        entry.store(inode, Relaxed);
        SOCKETS_END.fetch_max(descriptor + 1, Relaxed);
    }
}

fn socket_inode(descriptor: BorrowedFd<'_>) -> Option<u64> {
    let about = rustix::fs::fstat(descriptor).ok()?;
    rustix::fs::FileType::from_raw_mode(about.st_mode).is_socket().then_some(about.st_ino)
}

fn watch_forks() {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| {
        super::system::stay_loaded();
        // SAFETY: the handler makes only calls that are safe after a fork, and its code stays loaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
}

/// Each socket is replaced and not closed, so that its owner's number never comes to mean another file.
unsafe extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    TOKEN.store(0, Relaxed);
    // SAFETY: the child has one thread, so no descriptor changes meanwhile, and `fstat` refuses one that is closed.
    // Only descriptors that still are our sockets are replaced.
    unsafe {
        let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
        for (descriptor, entry) in (0..).zip(&SOCKETS[..SOCKETS_END.swap(0, Relaxed)]) {
            let inode = entry.swap(0, Relaxed);
            if inode != 0 && socket_inode(BorrowedFd::borrow_raw(descriptor)) == Some(inode) {
                libc::dup2(null, descriptor);
                libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
            }
        }
        libc::close(null);
    }
}
