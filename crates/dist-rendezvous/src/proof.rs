//! The challenge and response that opens every connection.
//!
//! ```text
//! dialler    magic, a fresh nonce
//! acceptor   magic, the job's id, a fresh nonce
//! dialler    its binding, HMAC-SHA256(job's key, "dialler", both nonces, that binding)
//! acceptor   the same HMAC with "acceptor"; with "relayed" if the binding is not its own; zeros if the proof was wrong
//! ```
//!
//! The dialler goes first, so a stranger who connects gets nothing to test guesses against. The key makes a proof good
//! for one job, the nonces for one exchange, and the label for one direction. The [`Binding`] keeps whoever holds a
//! master's port from passing the whole exchange on to another job of the same user.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::OnceLock;

use dist_core::config::is_loopback;
use hmac::{Hmac, Mac};
use sha2::Sha256;
use socket2::Socket;

use crate::job_key::JobKey;
use crate::{Token, digest_name, system};

/// Its digit rises when this exchange changes. It ends in a newline, so that a web server or the like answers at once
/// and shows that it is not ours.
pub(crate) const MAGIC: &[u8; 8] = b"dist-r3\n";
const PROOF_BYTES: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Dialler,
    Acceptor,
}

/// Which connection a proof is for. Each end works it out alone, and the two must agree in one part.
#[derive(Clone, Copy)]
pub(crate) struct Binding {
    /// A digest of the acceptor's address and port.
    pub(crate) address: Token,
    /// A digest of the master's name and port, for an address that the network forwards to it. Else the same again.
    pub(crate) name: Token,
}

impl Binding {
    /// That of a connected socket. `master` is the host that the acceptor is known as, if it is a master.
    pub(crate) fn of(socket: &Socket, role: Role, master: Option<&str>) -> io::Result<Self> {
        static MACHINE: OnceLock<String> = OnceLock::new();
        // Nobody can come between the ends of a Unix socket: each has checked the other's user.
        let Some(acceptor) = acceptors_end(socket, role)? else { return Ok(Self { address: [0; 16], name: [0; 16] }) };
        let (ip, port) = (acceptor.ip().to_canonical(), acceptor.port().to_le_bytes());
        // Every machine has the same loopback addresses.
        let machine = if ip.is_loopback() { MACHINE.get_or_init(|| system::machine().unwrap_or_default()) } else { "" };
        let address = digest_name(&[b"address", &port, ip.to_string().as_bytes(), machine.as_bytes()]);
        let named = |host: &str| digest_name(&[b"name", &port, host.to_ascii_lowercase().as_bytes()]);
        Ok(Self { address, name: master.filter(|host| !is_loopback(host)).map_or(address, named) })
    }
}

/// The acceptor's address as this end sees it, or `None` on a Unix socket.
pub(crate) fn acceptors_end(socket: &Socket, role: Role) -> io::Result<Option<SocketAddr>> {
    let end = if role == Role::Dialler { socket.peer_addr() } else { socket.local_addr() };
    // A socket that has been reset no longer knows its peer.
    end.map(|end| end.as_socket()).map_err(|_| ErrorKind::ConnectionReset.into())
}

#[derive(Clone, Copy, PartialEq)]
enum Awaiting {
    Magic,
    RunningJob,
    Nonce,
    Binding,
    Proof,
    Nothing,
}

/// One side of the exchange, without I/O.
pub(crate) struct Proof {
    role: Role,
    key: Option<JobKey>,
    /// The id that the acceptor has sent.
    job: Option<Token>,
    ours: Token,
    theirs: Token,
    /// The dialler's.
    binding: [Token; 2],
    awaiting: Awaiting,
}

impl Proof {
    /// Starts an exchange with a fresh `nonce`, and adds its first bytes to `out`. A dialler may lack the key until it
    /// has heard of the [`job`](Self::job).
    pub(crate) fn start(role: Role, key: Option<&JobKey>, nonce: Token, out: &mut Vec<u8>) -> Self {
        out.extend_from_slice(MAGIC);
        out.extend(key.filter(|_| role == Role::Acceptor).iter().flat_map(|key| key.job));
        out.extend_from_slice(&nonce);
        let (job, theirs, binding) = Default::default();
        Self { role, key: key.cloned(), job, ours: nonce, theirs, binding, awaiting: Awaiting::Magic }
    }

    /// The job whose key must be [`set`](Self::set_key) before more is fed.
    pub(crate) fn job(&self) -> Option<Token> {
        self.job.filter(|_| self.key.is_none())
    }

    pub(crate) fn set_key(&mut self, key: &JobKey) {
        self.key = Some(key.clone());
    }

    /// How many bytes [`Self::feed`] takes next, or `None` once the other side has proved itself.
    pub(crate) fn wanted(&self) -> Option<usize> {
        match self.awaiting {
            Awaiting::Magic => Some(MAGIC.len()),
            Awaiting::RunningJob | Awaiting::Nonce => Some(size_of::<Token>()),
            Awaiting::Binding => Some(size_of_val(&self.binding)),
            Awaiting::Proof => Some(PROOF_BYTES),
            Awaiting::Nothing => None,
        }
    }

    /// Takes the wanted bytes, and adds the answer to `out`, also when it fails. The error is `InvalidData` for another
    /// protocol or a relay, and `PermissionDenied` for another secret.
    pub(crate) fn feed(&mut self, bytes: &[u8], binding: Binding, out: &mut Vec<u8>) -> io::Result<()> {
        let foreign = || io::Error::new(ErrorKind::InvalidData, "it speaks another protocol, or another release's");
        let token = || Token::try_from(bytes).map_err(|_| foreign());
        self.awaiting = match (self.awaiting, self.role) {
            (Awaiting::Magic, Role::Dialler) if bytes == MAGIC => Awaiting::RunningJob,
            (Awaiting::Magic, Role::Acceptor) if bytes == MAGIC => Awaiting::Nonce,
            (Awaiting::Magic | Awaiting::Nothing, _) => return Err(foreign()),
            (Awaiting::RunningJob, _) => {
                self.job = Some(token()?);
                Awaiting::Nonce
            }
            (Awaiting::Nonce, Role::Dialler) => {
                (self.theirs, self.binding) = (token()?, [binding.address, binding.name]);
                out.extend_from_slice(self.binding.as_flattened());
                out.extend_from_slice(&self.mac("dialler")?.finalize().into_bytes());
                Awaiting::Proof
            }
            (Awaiting::Nonce, Role::Acceptor) => {
                self.theirs = token()?;
                Awaiting::Binding
            }
            (Awaiting::Binding, _) => {
                self.binding = bytes.as_chunks().0.try_into().map_err(|_| foreign())?;
                Awaiting::Proof
            }
            (Awaiting::Proof, _) => self.verify(bytes, binding, out).map(|()| Awaiting::Nothing)?,
        };
        Ok(())
    }

    fn verify(&self, proof: &[u8], ours: Binding, out: &mut Vec<u8>) -> io::Result<()> {
        let proves = |label| self.mac(label).map(|mac| mac.verify_slice(proof).is_ok());
        let (has_key, is_direct) = match self.role {
            Role::Dialler => (proves("acceptor")? || proves("relayed")?, proves("acceptor")?),
            Role::Acceptor => (proves("dialler")?, self.binding[0] == ours.address || self.binding[1] == ours.name),
        };
        if self.role == Role::Acceptor {
            let answer = self.mac(if is_direct { "acceptor" } else { "relayed" })?.finalize().into_bytes();
            out.extend_from_slice(if has_key { &answer } else { &[0; PROOF_BYTES] });
        }
        match (has_key, is_direct) {
            (false, _) => Err(io::Error::new(ErrorKind::PermissionDenied, "it has another secret")),
            (true, false) => {
                Err(io::Error::new(ErrorKind::InvalidData, "it passes the connection on to another address"))
            }
            (true, true) => Ok(()),
        }
    }

    /// A MAC that only the two ends of this exchange can finish, once it is over.
    pub(crate) fn session(&self) -> io::Result<(Hmac<Sha256>, Option<bool>)> {
        Ok((self.mac("session")?, self.key.as_ref().and_then(|key| key.encrypt)))
    }

    fn mac(&self, label: &str) -> io::Result<Hmac<Sha256>> {
        let key = self.key.as_ref().filter(|key| self.job.is_none_or(|job| job == key.job));
        let key = key.ok_or_else(|| io::Error::other("a process of another job listens at its address"))?;
        let nonces = if self.role == Role::Dialler { [self.ours, self.theirs] } else { [self.theirs, self.ours] };
        Ok(key.mac().chain_update(label).chain_update(nonces.as_flattened()).chain_update(self.binding.as_flattened()))
    }
}
