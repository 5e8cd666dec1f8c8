//! The challenge and response that opens every connection. It is the same in every release.
//!
//! ```text
//! both       magic, a fresh nonce
//! dialler    HMAC-SHA256(secret, "dialler", both nonces)
//! acceptor   HMAC-SHA256(secret, "acceptor", both nonces), or zeros if the dialler's was wrong
//! ```
//!
//! The dialler goes first, so a stranger who connects gets nothing to test guesses against. The role in each proof
//! keeps it from being sent back. A job without a secret uses the empty key.

use std::io::{self, ErrorKind, Read, Write};

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::{Token, fresh_token};

/// Ends in a newline, so that a web server or the like answers at once and shows that it is not ours.
pub(super) const MAGIC: &[u8; 8] = b"dist-rs\n";
const PROOF_BYTES: usize = 32;

/// A job's secret, ready for use.
#[derive(Clone)]
pub(super) struct Key(Hmac<Sha256>);

impl Key {
    pub(super) fn new(secret: Option<&str>) -> Self {
        Self(Hmac::new_from_slice(secret.unwrap_or_default().as_bytes()).expect("HMAC takes a key of any length"))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Dialler,
    Acceptor,
}

#[derive(Clone, Copy)]
enum Awaiting {
    Magic,
    Nonce,
    Proof,
    Nothing,
}

/// One side of the exchange, without I/O.
pub(super) struct Proof {
    key: Key,
    role: Role,
    ours: Token,
    theirs: Token,
    awaiting: Awaiting,
}

impl Proof {
    /// Starts an exchange, and adds its first bytes to `out`.
    pub(super) fn start(key: &Key, role: Role, out: &mut Vec<u8>) -> io::Result<Self> {
        let ours = fresh_token()?;
        out.extend_from_slice(MAGIC);
        out.extend_from_slice(&ours);
        Ok(Self { key: key.clone(), role, ours, theirs: Token::default(), awaiting: Awaiting::Magic })
    }

    /// How many bytes [`Self::feed`] takes next, or `None` once the other side has proved itself.
    pub(super) fn wanted(&self) -> Option<usize> {
        match self.awaiting {
            Awaiting::Magic => Some(MAGIC.len()),
            Awaiting::Nonce => Some(size_of::<Token>()),
            Awaiting::Proof => Some(PROOF_BYTES),
            Awaiting::Nothing => None,
        }
    }

    /// Takes the wanted bytes, and adds the answer to `out`, also when it fails. The error is `InvalidData` for another
    /// protocol and `PermissionDenied` for another secret.
    pub(super) fn feed(&mut self, bytes: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        let foreign = || io::Error::new(ErrorKind::InvalidData, "it speaks another protocol");
        self.awaiting = match self.awaiting {
            Awaiting::Magic if bytes == MAGIC => Awaiting::Nonce,
            Awaiting::Magic | Awaiting::Nothing => return Err(foreign()),
            Awaiting::Nonce => {
                self.theirs = bytes.try_into().map_err(|_| foreign())?;
                if self.role == Role::Dialler {
                    out.extend_from_slice(&self.mac(Role::Dialler).finalize().into_bytes());
                }
                Awaiting::Proof
            }
            Awaiting::Proof => {
                let other = if self.role == Role::Dialler { Role::Acceptor } else { Role::Dialler };
                let right = self.mac(other).verify_slice(bytes).is_ok();
                match self.role {
                    Role::Acceptor if right => out.extend_from_slice(&self.mac(Role::Acceptor).finalize().into_bytes()),
                    Role::Acceptor => out.extend_from_slice(&[0; PROOF_BYTES]),
                    Role::Dialler => {}
                }
                if !right {
                    return Err(io::Error::new(ErrorKind::PermissionDenied, "it has another secret"));
                }
                Awaiting::Nothing
            }
        };
        Ok(())
    }

    fn mac(&self, prover: Role) -> Hmac<Sha256> {
        let label: &[u8] = if prover == Role::Dialler { b"dialler" } else { b"acceptor" };
        let (provers, verifiers) =
            if prover == self.role { (self.ours, self.theirs) } else { (self.theirs, self.ours) };
        self.key.0.clone().chain_update(label).chain_update(provers).chain_update(verifiers)
    }
}

/// Runs the dialling side of the challenge and response on a blocking stream, whose timeouts bound it.
///
/// # Errors
///
/// `PermissionDenied` if the secrets differ, `InvalidData` if the other side speaks another protocol.
pub fn prove(stream: &mut (impl Read + Write), secret: Option<&str>) -> io::Result<()> {
    exchange(stream, secret, Role::Dialler)
}

/// Runs the accepting side of [`prove`].
///
/// # Errors
///
/// As for [`prove`].
pub fn verify(stream: &mut (impl Read + Write), secret: Option<&str>) -> io::Result<()> {
    exchange(stream, secret, Role::Acceptor)
}

fn exchange(stream: &mut (impl Read + Write), secret: Option<&str>, role: Role) -> io::Result<()> {
    let mut out = Vec::new();
    let mut proof = Proof::start(&Key::new(secret), role, &mut out)?;
    stream.write_all(&out)?;
    while let Some(wanted) = proof.wanted() {
        let mut bytes = vec![0; wanted];
        stream.read_exact(&mut bytes)?;
        out.clear();
        let fed = proof.feed(&bytes, &mut out);
        fed.and(stream.write_all(&out))?;
    }
    Ok(())
}
