//! What follows the challenge and response on a TCP connection.
//!
//! ```text
//! each end          its wishes, and a MAC of them
//! if either wishes  a TLS handshake, and within it from each end a MAC of the session's exported value
//! ```
//!
//! The MACs need the job's key and this connection's nonces. So nobody on the way can turn encryption off, and one who
//! ends TLS himself has two sessions, whose values differ.

use std::io::{self, ErrorKind, IoSlice};

use hmac::{Hmac, Mac};
use sha2::Sha256;
use socket2::Socket;

use crate::encryption::Encryption;
use crate::proof::{Proof, Role};
use crate::tls;

const ENCRYPTED: u8 = 1;
const RESUMABLE: u8 = 2;
const MAC_BYTES: usize = 32;

enum Stage {
    Wishing,
    Wished,
    Handshaking,
    Confirming([u8; 32]),
    Done,
}

pub(crate) struct Negotiation {
    role: Role,
    mac: Hmac<Sha256>,
    wishes: u8,
    stage: Stage,
    inbox: Vec<u8>,
}

impl Negotiation {
    pub(crate) fn start(socket: &Socket, role: Role, proof: &Proof) -> io::Result<Self> {
        // A socket that has been reset no longer knows its peer.
        let ends = [socket.local_addr()?, socket.peer_addr().map_err(|_| ErrorKind::ConnectionReset)?];
        let [own, peer] = ends.map(|end| end.as_socket().map(|end| end.ip().to_canonical()));
        let leaves_host = own != peer && !peer.is_some_and(|ip| ip.is_loopback());
        let (mac, setting) = proof.session()?;
        let wishes = match setting {
            Some(true) => ENCRYPTED | RESUMABLE,
            None if leaves_host => ENCRYPTED | RESUMABLE,
            Some(false) if leaves_host => RESUMABLE,
            _ => 0,
        };
        Ok(Self { role, mac, wishes, stage: Stage::Wishing, inbox: Vec::new() })
    }

    pub(crate) fn is_resumable(&self) -> bool {
        self.wishes & RESUMABLE != 0
    }

    /// Fails with `WouldBlock` until it is over.
    pub(crate) fn advance(&mut self, socket: &Socket, encryption: &mut Encryption) -> io::Result<()> {
        loop {
            self.stage = match self.stage {
                Stage::Wishing => self.send(socket, encryption, &[self.wishes], &[]).map(|()| Stage::Wished)?,
                Stage::Wished => {
                    self.wishes |= self.receive(socket, encryption, 1, &[])?[0];
                    if self.wishes & ENCRYPTED == 0 {
                        Stage::Done
                    } else {
                        *encryption = Encryption::new(tls::start(self.role)?);
                        Stage::Handshaking
                    }
                }
                Stage::Handshaking => {
                    let exported = encryption.finish_handshake(socket)?;
                    self.send(socket, encryption, &[], &exported).map(|()| Stage::Confirming(exported))?
                }
                Stage::Confirming(exported) => self.receive(socket, encryption, 0, &exported).map(|_| Stage::Done)?,
                Stage::Done => return encryption.flush(socket),
            }
        }
    }

    fn mac(&self, is_own: bool, text: &[u8], known: &[u8]) -> Hmac<Sha256> {
        let is_diallers = is_own == (self.role == Role::Dialler);
        self.mac.clone().chain_update([u8::from(is_diallers), text.len() as u8]).chain_update(text).chain_update(known)
    }

    /// The MAC also covers what is `known` to both.
    fn send(&self, socket: &Socket, encryption: &mut Encryption, text: &[u8], known: &[u8]) -> io::Result<()> {
        let message = [text, &self.mac(true, text, known).finalize().into_bytes()].concat();
        // A new socket has room for it.
        let is_whole = encryption.write(socket, &[IoSlice::new(&message)])? == message.len();
        if is_whole { Ok(()) } else { Err(ErrorKind::WriteZero.into()) }
    }

    fn receive(
        &mut self,
        socket: &Socket,
        encryption: &mut Encryption,
        len: usize,
        known: &[u8],
    ) -> io::Result<Vec<u8>> {
        while self.inbox.len() < len + MAC_BYTES {
            let mut more = vec![0; len + MAC_BYTES - self.inbox.len()];
            match encryption.read(socket, &mut more)? {
                0 => return Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")),
                count => self.inbox.extend_from_slice(&more[..count]),
            }
        }
        let mut text = std::mem::take(&mut self.inbox);
        let mac = text.split_off(len);
        let tampered =
            |_| io::Error::new(ErrorKind::InvalidData, "something on the way has tampered with the connection");
        self.mac(false, &text, known).verify_slice(&mac).map(|()| text).map_err(tampered)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use hmac::KeyInit;

    use super::*;

    fn pair() -> [Socket; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        [TcpStream::connect(listener.local_addr().unwrap()).unwrap().into(), listener.accept().unwrap().0.into()]
    }

    fn retry<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        loop {
            match attempt() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => std::thread::yield_now(),
                other => return other,
            }
        }
    }

    /// Gives each end's outcome, with `middle` between their sockets.
    fn through(wishes: [u8; 2], middle: impl FnOnce([Socket; 2]) + Send) -> [Result<bool, ErrorKind>; 2] {
        let end = |socket: Socket, role, wishes| {
            let (mac, mut encryption) = (Hmac::new_from_slice(b"key").unwrap(), Encryption::default());
            let mut own = Negotiation { role, mac, wishes, stage: Stage::Wishing, inbox: Vec::new() };
            retry(|| own.advance(&socket, &mut encryption)).map(|()| encryption.is_on()).map_err(|error| error.kind())
        };
        let ([dialler, near], [far, acceptor]) = (pair(), pair());
        std::thread::scope(|scope| {
            scope.spawn(|| middle([near, far]));
            let dialler = scope.spawn(|| end(dialler, Role::Dialler, wishes[0]));
            let acceptor = end(acceptor, Role::Acceptor, wishes[1]);
            [dialler.join().unwrap(), acceptor]
        })
    }

    fn pass_wishes([near, far]: &[Socket; 2], flip: u8) {
        for (mut from, mut to) in [(near, far), (far, near)] {
            let mut wishes = [0; 1 + MAC_BYTES];
            from.read_exact(&mut wishes).unwrap();
            wishes[0] ^= flip;
            drop(to.write_all(&wishes));
        }
    }

    #[test]
    fn one_end_is_enough_to_encrypt() {
        let relay = |[near, far]: [Socket; 2]| {
            let pass = |mut from: &Socket, mut to: &Socket| drop(io::copy(&mut from, &mut to));
            std::thread::scope(|scope| (scope.spawn(|| pass(&near, &far)), pass(&far, &near)).1);
        };
        for (wishes, is_on) in [([0, 0], false), ([ENCRYPTED, 0], true), ([0, ENCRYPTED], true)] {
            assert_eq!(through(wishes, relay), [Ok(is_on); 2]);
        }
    }

    #[test]
    fn nobody_on_the_way_can_turn_it_off() {
        let outcomes = through([ENCRYPTED; 2], |sockets| pass_wishes(&sockets, ENCRYPTED));
        assert_eq!(outcomes, [Err(ErrorKind::InvalidData); 2]);
    }

    #[test]
    fn a_relay_that_ends_tls_itself_is_refused() {
        let outcomes = through([ENCRYPTED; 2], |sockets| {
            pass_wishes(&sockets, 0);
            let mut sides = [(&sockets[0], Role::Acceptor), (&sockets[1], Role::Dialler)].map(|(socket, role)| {
                let (mut encryption, mut mac) = (Encryption::new(tls::start(role).unwrap()), [0; MAC_BYTES]);
                retry(|| encryption.finish_handshake(socket)).unwrap();
                assert_eq!(retry(|| encryption.read(socket, &mut mac)).unwrap(), MAC_BYTES);
                (encryption, mac)
            });
            for to in 0..2 {
                let mac = sides[1 - to].1;
                sides[to].0.write(&sockets[to], &[IoSlice::new(&mac)]).unwrap();
            }
        });
        assert_eq!(outcomes, [Err(ErrorKind::InvalidData); 2]);
    }
}
