//! The parts of start-up that `distrun` uses for the link between its own nodes, on blocking streams whose timeouts
//! bound them.

use std::io::{self, Read, Write};
use std::net::TcpStream;

pub use dist_core::error::SECRET_CURES;
use socket2::{SockRef, Socket};

pub use crate::address::{connect, listen};
use crate::fresh_token;
use crate::job_key::JobKey;
use crate::proof::{Binding, Proof, Role};
pub use crate::secret::Secret;

/// Runs the dialling side of the challenge and response, with the `master` that was dialled.
///
/// # Errors
///
/// `PermissionDenied` if the secrets differ, `InvalidData` if the other side speaks another protocol or is a relay.
pub fn prove(stream: &TcpStream, secret: &Secret, master: &str) -> io::Result<()> {
    let port = stream.peer_addr()?.port();
    exchange(stream, Role::Dialler, None, master, |proof| {
        proof.job().map_or(Ok(()), |job| JobKey::obtain(secret, job, port).map(|key| proof.set_key(&key)))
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
    pub fn new(secret: &Secret, master: &str, port: u16) -> io::Result<Self> {
        let key = JobKey::create(secret)?;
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
    pub fn verify(&self, stream: &TcpStream) -> io::Result<()> {
        exchange(stream, Role::Acceptor, Some(&self.key), &self.master, |_| Ok(()))
    }
}

fn exchange(
    mut stream: &TcpStream,
    role: Role,
    key: Option<&JobKey>,
    master: &str,
    find_key: impl Fn(&mut Proof) -> io::Result<()>,
) -> io::Result<()> {
    let (binding, mut out) = (Binding::of(&SockRef::from(stream), role, Some(master))?, Vec::new());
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
    Ok(())
}
