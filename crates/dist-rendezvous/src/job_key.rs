//! The key that the connections of one job prove.
//!
//! The master draws a random id for the job, and the key is the HMAC of that id under the [`Secret`]. Unless the secret
//! is `DIST_SECRET`, each listener also has a Unix socket on which it gives the key to processes of its own user, for
//! whom the kernel vouches. So ranks of one host need no home folder, and those in containers need not share one.

use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use socket2::{SockAddr, Socket};

use crate::secret::Secret;
use crate::{Token, address, digest_name, fresh_token, system};

/// How long a listener may take to give its key.
const KEY_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct JobKey {
    /// The job's id, which is no secret, and says nothing of the job.
    pub(crate) job: Token,
    bytes: [u8; 32],
    /// Processes of this user may have it for the asking.
    pub(crate) is_for_user: bool,
    /// This process's `DIST_ENCRYPT`, which applies wherever it proves the key.
    pub(crate) encrypt: Option<bool>,
}

impl JobKey {
    /// The key of a new job.
    pub(crate) fn create(secret: &Secret) -> io::Result<Self> {
        Self::derive(secret, fresh_token()?)
    }

    /// The key of the `job` that listens on `port`, or with 0 on a Unix socket. With another secret, it is wrong.
    pub(crate) fn obtain(secret: &Secret, job: Token, port: u16) -> io::Result<Self> {
        let given = if matches!(secret, Secret::Setting(_)) { None } else { ask_for_key(job, port)? };
        given.map_or_else(
            || Self::derive(secret, job),
            |bytes| Ok(Self { job, bytes, is_for_user: true, encrypt: None }),
        )
    }

    pub(crate) fn derive(secret: &Secret, job: Token) -> io::Result<Self> {
        let mac = match secret {
            Secret::Setting(text) | Secret::KeyFile(text) => keyed(text.as_bytes()),
            Secret::Missing(_) => keyed(&fresh_token()?),
        };
        let bytes = mac.chain_update(b"job").chain_update(job).finalize().into_bytes().into();
        Ok(Self { job, bytes, is_for_user: !matches!(secret, Secret::Setting(_)), encrypt: None })
    }

    pub(crate) fn encrypting(self, encrypt: Option<bool>) -> Self {
        Self { encrypt, ..self }
    }

    pub(crate) fn mac(&self) -> Hmac<Sha256> {
        keyed(&self.bytes)
    }

    /// Opens the Unix socket that goes with the listener on `port`, if there is to be one and can be.
    pub(crate) fn listen(&self, port: u16) -> Option<Socket> {
        address::listen_on(&key_address(self.job, port).ok().filter(|_| self.is_for_user)?).ok()
    }

    /// Answers a connection to that socket.
    pub(crate) fn give(&self, caller: &Socket) {
        if system::check_same_user(caller).is_ok() {
            let _ = caller.send_with_flags(&self.bytes, libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT);
        }
    }
}

fn keyed(key: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(key).expect("HMAC takes a key of any length")
}

fn key_address(job: Token, port: u16) -> io::Result<SockAddr> {
    system::local_address(&digest_name(&[b"key", &job, &port.to_le_bytes()]))
}

/// Gives `None` unless the listener is on this host, runs as this user and offers its key.
fn ask_for_key(job: Token, port: u16) -> io::Result<Option<[u8; 32]>> {
    let mut socket = match key_address(job, port).and_then(|address| address::start_connecting(&address)) {
        Ok(socket) if system::check_same_user(&socket).is_ok() => socket,
        Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(error),
        _ => return Ok(None),
    };
    let mut bytes = [0; 32];
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(KEY_TIMEOUT))?;
    socket.read_exact(&mut bytes).map(|()| Some(bytes))
}
