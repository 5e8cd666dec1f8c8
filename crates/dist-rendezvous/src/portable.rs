//! Stands in for `linux.rs` on other systems, where ranks use TCP only.

use std::io::{self, ErrorKind};

use socket2::{SockAddr, Socket};

use crate::Token;
use crate::cores::Cores;

fn unsupported<T>() -> io::Result<T> {
    Err(io::Error::new(ErrorKind::Unsupported, "only Linux has abstract sockets"))
}

pub(crate) fn local_address(_: &Token) -> io::Result<SockAddr> {
    unsupported()
}

pub(crate) fn check_same_user(_: &Socket) -> io::Result<()> {
    unsupported()
}

pub(crate) fn machine() -> Option<String> {
    None
}

pub(crate) fn cores(host: &str) -> Cores {
    let count = std::thread::available_parallelism().map_or(1, usize::from);
    Cores { machine: host.to_owned(), allowed: (0..=u16::MAX).take(count).collect(), quotas: Vec::new() }
}
