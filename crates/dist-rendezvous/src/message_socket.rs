//! A non-blocking socket that carries start-up's messages, each behind its length as a `u32`.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use dist_core::ipc;
use dist_core::process::clock;
use dist_core::wire::{self, LENGTH_BYTES};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, Socket, Type};

use crate::encryption::Encryption;
use crate::job_key::JobKey;
use crate::negotiation::Negotiation;
use crate::poll::PollSet;
use crate::proof::{Binding, Proof, Role};
use crate::{LinkSocket, TcpLink, Token, fresh_token, system};

/// The most bytes in a message. The directory of the largest job has under 4 MiB.
const MAX_MESSAGE: usize = 8 << 20;

/// It never reads past the message that it was asked for, so the socket can be handed on.
pub(crate) struct MessageSocket {
    socket: Socket,
    /// A Unix socket, which can carry a descriptor.
    local: bool,
    /// The challenge and response, until it is done.
    proof: Option<Box<Proving>>,
    negotiation: Option<Box<Negotiation>>,
    encryption: Encryption,
    is_resumable: bool,
    inbox: Vec<u8>,
    /// Frames are shared, as the master sends the whole directory to every rank. `written` bytes of the first have
    /// left.
    outbox: VecDeque<Arc<[u8]>>,
    written: usize,
    /// A failed write. Reading reports it, after whatever the other side said before it left.
    broken: Option<io::Error>,
    descriptor: Option<OwnedFd>,
}

struct Proving {
    proof: Proof,
    role: Role,
    master: Option<String>,
    /// Known once the socket has connected.
    binding: Option<Binding>,
}

impl MessageSocket {
    /// A connection that needs no proof: both ends are in this process.
    pub(crate) fn pair() -> io::Result<(Self, Self)> {
        let (one, other) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
        Ok((Self::trusting(one, false)?, Self::trusting(other, false)?))
    }

    /// Starts the challenge and response on a socket that is connected, or connecting. `master` is the host that the
    /// acceptor is known as, if it is a master. A dialler without a `key` waits for the [`job`](Self::job) first.
    pub(crate) fn open(socket: Socket, role: Role, key: Option<&JobKey>, master: Option<&str>) -> io::Result<Self> {
        let local = socket.local_addr()?.is_unix();
        if local {
            system::check_same_user(&socket)?;
        } else {
            socket.set_tcp_nodelay(true)?;
        }
        let mut connection = Self::trusting(socket, local)?;
        let mut greeting = Vec::new();
        let proof = Proof::start(role, key, fresh_token()?, &mut greeting);
        connection.proof = Some(Box::new(Proving { proof, role, master: master.map(str::to_owned), binding: None }));
        connection.send_frame(greeting.into());
        Ok(connection)
    }

    fn trusting(socket: Socket, local: bool) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        dist_core::process::close_in_children(&socket);
        let (proof, negotiation, encryption, is_resumable, inbox, outbox, written, broken, descriptor) =
            Default::default();
        Ok(Self {
            socket,
            local,
            proof,
            negotiation,
            encryption,
            is_resumable,
            inbox,
            outbox,
            written,
            broken,
            descriptor,
        })
    }

    pub(crate) fn socket(&self) -> &Socket {
        &self.socket
    }

    /// A link in the `memory` that this end has sent, or else in what has come, if there is any.
    pub(crate) fn into_link(self, memory: Option<OwnedFd>) -> LinkSocket {
        let Self { socket, encryption, is_resumable, descriptor, .. } = self;
        match memory.or(descriptor) {
            Some(memory) => LinkSocket::Shared { memory, doorbell: OwnedFd::from(socket).into() },
            None => LinkSocket::Tcp(TcpLink { socket: socket.into(), encryption, is_resumable }),
        }
    }

    pub(crate) fn is_resumable(&self) -> bool {
        self.is_resumable
    }

    pub(crate) fn is_local(&self) -> bool {
        self.local
    }

    pub(crate) fn has_descriptor(&self) -> bool {
        self.descriptor.is_some()
    }

    pub(crate) fn register<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        if self.outbox.is_empty() && !self.encryption.has_unsent() {
            poll_set.readable(self)
        } else {
            poll_set.readable_or_writable(self)
        }
    }

    /// Takes the challenge and response as far as it can go now, and says whether it is done.
    pub(crate) fn proven(&mut self) -> io::Result<bool> {
        self.flush();
        while let Some(wanted) = self.proof.as_ref().and_then(|proving| proving.proof.wanted()) {
            if self.job().is_some() || !self.fill(wanted)? {
                return Ok(false);
            }
            let Some(Proving { proof, role, master, binding }) = self.proof.as_deref_mut() else { break };
            let known = binding.map_or_else(|| Binding::of(&self.socket, *role, master.as_deref()), Ok)?;
            let mut reply = Vec::new();
            let fed = proof.feed(&self.inbox, *binding.insert(known), &mut reply);
            self.inbox.clear();
            self.send_frame(reply.into());
            fed?;
        }
        if !self.outbox.is_empty() && self.proof.is_some() {
            return Ok(false);
        }
        if let Some(proving) = self.proof.take().filter(|_| !self.local) {
            self.negotiation = Some(Box::new(Negotiation::start(&self.socket, proving.role, &proving.proof)?));
        }
        if let Some(negotiation) = &mut self.negotiation {
            match negotiation.advance(&self.socket, &mut self.encryption) {
                Err(error) if is_pending(&error) => return Ok(false),
                outcome => outcome?,
            }
            (self.is_resumable, self.negotiation) = (negotiation.is_resumable(), None);
        }
        Ok(true)
    }

    /// The job whose key the challenge and response now waits for.
    pub(crate) fn job(&self) -> Option<Token> {
        self.proof.as_ref()?.proof.job()
    }

    pub(crate) fn set_key(&mut self, key: &JobKey) {
        self.proof.iter_mut().for_each(|proving| proving.proof.set_key(key));
    }

    /// The next message, if all of it has come. Nothing is read as a message before the other side has proved itself.
    pub(crate) fn receive<M: DeserializeOwned>(&mut self) -> io::Result<Option<M>> {
        if !self.proven()? || !self.fill(LENGTH_BYTES)? {
            return Ok(None);
        }
        let garbled = || io::Error::new(ErrorKind::InvalidData, "it sent a malformed message");
        let length = wire::split_length(&self.inbox).map(|(length, _)| length);
        if !self.fill(LENGTH_BYTES + length.filter(|&length| length <= MAX_MESSAGE).ok_or_else(garbled)?)? {
            return Ok(None);
        }
        wire::decode::<M>(&std::mem::take(&mut self.inbox)[LENGTH_BYTES..]).map(Some).ok_or_else(garbled)
    }

    /// Queues a message, and writes what fits. A failure shows when the connection is next read.
    pub(crate) fn send(&mut self, message: &impl Serialize) {
        self.send_frame(frame(message));
    }

    /// Like [`Self::send`], for a message that [`frame`] has encoded.
    pub(crate) fn send_frame(&mut self, frame: Arc<[u8]>) {
        self.outbox.extend(Some(frame).filter(|frame| !frame.is_empty()));
        self.flush();
    }

    /// Sends a short message together with a descriptor, on a local connection that has nothing queued.
    pub(crate) fn send_with(&mut self, message: &impl Serialize, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        let frame = frame(message);
        let sent = ipc::send_with_descriptor(self.socket.as_fd(), &frame, descriptor)?;
        self.send_frame(frame[sent..].into());
        Ok(())
    }

    /// Writes what fits, and says whether nothing is left.
    pub(crate) fn flush(&mut self) -> bool {
        while let Some(frame) = self.outbox.front() {
            match self.encryption.write(&self.socket, &[IoSlice::new(&frame[self.written..])]) {
                Ok(sent) if self.written + sent < frame.len() => self.written += sent,
                Ok(_) => (_, self.written) = (self.outbox.pop_front(), 0),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if is_pending(&error) => return false,
                Err(error) => {
                    self.broken.get_or_insert(error);
                    (self.outbox, self.written) = Default::default();
                }
            }
        }
        if let Err(error) = self.encryption.flush(&self.socket) {
            if is_pending(&error) {
                return false;
            }
            self.broken.get_or_insert(error);
        }
        true
    }

    /// Waits until everything queued is written, or until the deadline.
    pub(crate) fn drain(&mut self, deadline: Instant) {
        while !self.flush() && clock::now() < deadline {
            let mut poll_set = PollSet::default();
            poll_set.writable(self);
            poll_set.until(deadline);
            poll_set.wait();
        }
    }

    /// Writes what is queued and drops what comes, until the other side hangs up or the deadline passes.
    pub(crate) fn await_end(&mut self, deadline: Instant) {
        while self.fill(MAX_MESSAGE).is_ok() && clock::now() < deadline {
            self.flush();
            let mut poll_set = PollSet::default();
            self.register(&mut poll_set);
            poll_set.until(deadline);
            poll_set.wait();
        }
    }

    /// Reads until the inbox has `wanted` bytes. It grows only by what has really come.
    fn fill(&mut self, wanted: usize) -> io::Result<bool> {
        let mut chunk = [0; 4096];
        while self.inbox.len() < wanted {
            let room = (wanted - self.inbox.len()).min(chunk.len());
            let chunk = &mut chunk[..room];
            let read = if self.local && self.proof.is_none() {
                ipc::receive_with_descriptor(self.socket.as_fd(), chunk, &mut self.descriptor)
            } else {
                self.encryption.read(&self.socket, chunk)
            };
            match read {
                Ok(0) => return Err(self.broken.take().unwrap_or_else(closed)),
                Ok(count) => self.inbox.extend_from_slice(&chunk[..count]),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if is_pending(&error) => return self.broken.take().map_or(Ok(false), Err),
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }
}

impl AsFd for MessageSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// A message behind its length.
pub(crate) fn frame(message: &impl Serialize) -> Arc<[u8]> {
    let mut frame = Vec::new();
    wire::append_frame(message, &mut frame);
    frame.into()
}

fn closed() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")
}

/// Some systems say `NotConnected` of a socket that is still connecting.
fn is_pending(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::NotConnected)
}
