//! The functions of `linux.rs`, for other systems, where ranks use TCP only.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, OwnedFd};

use super::Credentials;

fn unsupported<T>() -> io::Result<T> {
    Err(io::Error::new(ErrorKind::Unsupported, "only Linux has sealed memory"))
}

pub fn shared_memory(_: u64) -> io::Result<OwnedFd> {
    unsupported()
}

pub fn growable_memory() -> io::Result<OwnedFd> {
    unsupported()
}

pub fn grow_memory(_: &OwnedFd, _: u64) -> io::Result<()> {
    unsupported()
}

pub fn cannot_shrink(_: &OwnedFd) -> bool {
    false
}

pub fn free_pages(_: &OwnedFd, _: u64, _: u64) -> io::Result<()> {
    unsupported()
}

/// # Safety
/// As on Linux.
pub unsafe fn hide_from_children(_: *mut u8, _: usize) -> io::Result<()> {
    unsupported()
}

pub fn peer_credentials(_: BorrowedFd<'_>) -> io::Result<Credentials> {
    unsupported()
}

pub fn send_with_descriptor(_: BorrowedFd<'_>, _: &[u8], _: BorrowedFd<'_>) -> io::Result<usize> {
    unsupported()
}

pub fn receive_with_descriptor(_: BorrowedFd<'_>, _: &mut [u8], _: &mut Option<OwnedFd>) -> io::Result<usize> {
    unsupported()
}

pub fn read_process<const N: usize>(_: i32, _: [(u64, &mut [u8]); N]) -> io::Result<()> {
    unsupported()
}

pub fn survives_reading() -> bool {
    false
}

pub fn why_unreadable(error: &io::Error) -> String {
    error.to_string()
}
