//! Stands in for `linux.rs` on other systems, where ranks use TCP only.

use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, OwnedFd};

use socket2::{SockAddr, Socket};

use super::Token;
use super::cores::Cores;

fn unsupported<T>() -> io::Result<T> {
    Err(io::Error::new(ErrorKind::Unsupported, "only Linux has abstract sockets and sealed memory"))
}

pub(super) fn local_address(_: &Token) -> io::Result<SockAddr> {
    unsupported()
}

pub(super) fn check_same_user(_: &Socket) -> io::Result<()> {
    unsupported()
}

pub(super) fn machine() -> Option<String> {
    None
}

pub(super) fn shared_memory(_: usize) -> io::Result<OwnedFd> {
    unsupported()
}

pub(crate) fn cannot_shrink(_: &OwnedFd) -> bool {
    false
}

pub(super) fn send_with_descriptor(_: &Socket, _: &[u8], _: BorrowedFd<'_>) -> io::Result<usize> {
    unsupported()
}

pub(super) fn receive_with_descriptor(_: &Socket, _: &mut [u8], _: &mut Option<OwnedFd>) -> io::Result<usize> {
    unsupported()
}

pub(crate) fn change_core() {}

pub(super) fn cores(host: &str) -> Cores {
    let count = std::thread::available_parallelism().map_or(1, usize::from);
    Cores { machine: host.to_owned(), allowed: (0..=u16::MAX).take(count).collect(), quotas: Vec::new() }
}
