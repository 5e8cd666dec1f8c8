//! The parts of start-up that `distrun` uses for the link between its own nodes, on blocking streams whose timeouts
//! bound them.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

pub use dist_core::error::SECRET_CURES;
use parking_lot::Mutex;
use socket2::{SockRef, Socket};

pub use crate::address::{connect, listen};
use crate::encryption::Encryption;
use crate::fresh_token;
use crate::job_key::JobKey;
use crate::negotiation::Negotiation;
use crate::proof::{Binding, Proof, Role};
pub use crate::secret::Secret;

/// A proven connection, encrypted as those of the ranks are. Its clones share it, so that one can read and another write.
#[derive(Clone)]
pub struct Stream(Arc<(TcpStream, Mutex<Encryption>)>);

impl Stream {
    pub fn socket(&self) -> &TcpStream {
        &self.0.0
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        when_readable(self.socket(), || self.0.1.lock().read(self.socket(), buffer))
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut encryption = self.0.1.lock();
        let taken = encryption.write(self.socket(), &[IoSlice::new(bytes)])?;
        encryption.flush(self.socket()).map(|()| taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn when_readable<T>(socket: &TcpStream, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
        socket
            .peek(&mut [0])
            .or_else(|error| if error.kind() == ErrorKind::Interrupted { Ok(0) } else { Err(error) })?;
    }
}

/// Runs the dialling side of the challenge and response, with the `master` that was dialled.
///
/// # Errors
///
/// `PermissionDenied` if the secrets differ, `InvalidData` if the other side speaks another protocol or is a relay.
pub fn prove(stream: TcpStream, secret: &Secret, encrypt: Option<bool>, master: &str) -> io::Result<Stream> {
    let port = stream.peer_addr()?.port();
    exchange(stream, Role::Dialler, None, master, |proof| {
        proof
            .job()
            .map_or(Ok(()), |job| JobKey::obtain(secret, job, port).map(|key| proof.set_key(&key.encrypting(encrypt))))
    })
}

/// The accepting side of [`prove`], for one job.
pub struct Verifier {
    key: JobKey,
    key_socket: Option<Socket>,
    master: String,
}

impl Verifier {
    /// For a listener on `port`, which the others know as `master`.
    ///
    /// # Errors
    ///
    /// If the system has no random bytes.
    pub fn new(secret: &Secret, encrypt: Option<bool>, master: &str, port: u16) -> io::Result<Self> {
        let key = JobKey::create(secret)?.encrypting(encrypt);
        Ok(Self { key_socket: key.listen(port), key, master: master.to_owned() })
    }

    /// Gives the job's key to a process of this user and host, if one waits for it. Call it while others connect.
    pub fn give_key(&self) {
        if let Some(Ok((caller, _))) = self.key_socket.as_ref().map(Socket::accept) {
            self.key.give(&caller);
        }
    }

    /// Hears out one connection.
    ///
    /// # Errors
    ///
    /// As for [`prove`].
    pub fn verify(&self, stream: TcpStream) -> io::Result<Stream> {
        exchange(stream, Role::Acceptor, Some(&self.key), &self.master, |_| Ok(()))
    }
}

fn exchange(
    mut stream: TcpStream,
    role: Role,
    key: Option<&JobKey>,
    master: &str,
    find_key: impl Fn(&mut Proof) -> io::Result<()>,
) -> io::Result<Stream> {
    let (binding, mut out) = (Binding::of(&SockRef::from(&stream), role, Some(master))?, Vec::new());
    let mut proof = Proof::start(role, key, fresh_token()?, &mut out);
    stream.write_all(&out)?;
    while let Some(wanted) = proof.wanted() {
        let mut bytes = vec![0; wanted];
        stream.read_exact(&mut bytes)?;
        out.clear();
        let fed = proof.feed(&bytes, binding, &mut out);
        fed.and(stream.write_all(&out))?;
        find_key(&mut proof)?;
    }
    let (socket, mut encryption) = (SockRef::from(&stream), Encryption::default());
    let mut negotiation = Negotiation::start(&socket, role, &proof)?;
    when_readable(&stream, || negotiation.advance(&socket, &mut encryption))?;
    Ok(Stream(Arc::new((stream, encryption.into()))))
}
