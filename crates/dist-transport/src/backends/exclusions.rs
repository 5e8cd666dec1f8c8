//! An exclusion that the kernel keeps: a connection in the queue of the excluded rank's Unix listener.
//!
//! It is there as soon as `connect` returns, even if that rank is frozen, and stays there when its sender ends. The
//! name that the sender was bound to says who it was, so there is nothing to write or read.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};

use dist_core::process::{close_in_children, fill_standard_descriptors};
use dist_engine::ExclusionAddress;
use socket2::{Domain, SockAddr, Socket, Type};

/// Fewer connections than this cannot have filled the queue, for which every kernel allows at least 128 by default.
const MOST_CONNECTIONS: usize = 128;

pub(super) struct ExclusionListener {
    socket: Socket,
    name: [u8; 16],
    /// For each peer that has not excluded this rank, the name under which it would.
    unused: HashMap<usize, SockAddr>,
    accepted: usize,
}

impl ExclusionListener {
    /// Fails on systems that have no abstract sockets.
    pub(super) fn open() -> io::Result<Self> {
        let name = random_name()?;
        let socket = bound_to(&name)?;
        socket.listen(MOST_CONNECTIONS as i32)?;
        close_in_children(&socket);
        Ok(Self { socket, name, unused: HashMap::new(), accepted: 0 })
    }

    pub(super) fn address_for(&mut self, peer: usize) -> io::Result<ExclusionAddress> {
        let sender = random_name()?;
        self.unused.insert(peer, address(&sender)?);
        Ok(ExclusionAddress { listener: self.name, sender })
    }

    /// Whether it is certain that the peer has not used its address.
    pub(super) fn has_none_from(&mut self, peer: usize) -> bool {
        fill_standard_descriptors();
        while self.accepted < MOST_CONNECTIONS {
            match self.socket.accept() {
                Ok((_, sender)) => self.unused.retain(|_, name| *name != sender),
                Err(error) => return error.kind() == ErrorKind::WouldBlock && self.unused.contains_key(&peer),
            }
            self.accepted += 1;
        }
        false
    }
}

pub(super) fn send(to: &ExclusionAddress) -> io::Result<()> {
    match bound_to(&to.sender)?.connect(&address(&to.listener)?) {
        // The rank has ended, or its queue is full and it will be certain of nothing.
        Err(error) if matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::WouldBlock) => Ok(()),
        outcome => outcome,
    }
}

fn bound_to(name: &[u8; 16]) -> io::Result<Socket> {
    fill_standard_descriptors();
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address(name)?)?;
    Ok(socket)
}

fn address(name: &[u8; 16]) -> io::Result<SockAddr> {
    SockAddr::unix(OsStr::new(&format!("\0dist-exclusion-{:032x}", u128::from_be_bytes(*name))))
}

fn random_name() -> io::Result<[u8; 16]> {
    let mut name = [0; 16];
    getrandom::fill(&mut name).map_err(io::Error::other)?;
    Ok(name)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_exclusion_names_its_sender_and_is_not_lost_behind_a_full_queue() {
        let mut listener = ExclusionListener::open().unwrap();
        let [first, second, _] = [1, 2, 3].map(|peer| listener.address_for(peer).unwrap());
        let from_a_stranger = |_| send(&ExclusionAddress { sender: random_name().unwrap(), ..first.clone() }).unwrap();
        send(&first).unwrap();
        (0..5).for_each(from_a_stranger);
        assert_eq!([1, 2, 3, 4].map(|peer| listener.has_none_from(peer)), [false, true, true, false]);
        (0..2 * MOST_CONNECTIONS).for_each(from_a_stranger);
        send(&second).unwrap();
        assert!(!listener.has_none_from(2));
    }
}
