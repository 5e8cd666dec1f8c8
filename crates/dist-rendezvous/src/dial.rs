//! The dialling side of one link.

use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use dist_core::process::clock;
use socket2::{SockAddr, Socket};

use crate::LinkSocket;
use crate::address::start_connecting;
use crate::job_key::JobKey;
use crate::message_socket::MessageSocket;
use crate::messages::{FirstMessage, LinkReply, LinkRequest};
use crate::poll::{PollSet, Ready};
use crate::proof::Role;

/// How often a handshake may break off. A listener that is full, or that waited long for this rank, drops a caller, and
/// many handshakes at once can use up the descriptors of either side.
const ATTEMPTS: u32 = 32;
const PAUSE: Duration = Duration::from_millis(4);
/// A dial that resumes a link begins anew after this long without an answer, since the kernel's tries grow ever rarer.
const CONNECT_TIME: Duration = Duration::from_millis(500);

enum Stage {
    Paused(Instant),
    Proving(MessageSocket),
    Asking(MessageSocket),
    /// The acceptor had to write its welcome before it handed the link to its engine, which writes next. One thread
    /// does that and greets callers, so its greeting on a second connection shows that the link has been handed over.
    Confirming(MessageSocket, Socket),
}

pub(crate) struct Dial {
    address: SockAddr,
    request: FirstMessage,
    /// The size of the memory to share, for a link that is not TCP.
    shared_bytes: Option<usize>,
    memory: Option<OwnedFd>,
    confirm: bool,
    attempts: u32,
    stage: Stage,
    /// For a dial that resumes a link: when it gives up, and when it next looks at its attempt.
    resuming: Option<(Instant, Instant)>,
}

impl Dial {
    /// With `confirm`, the link is not up before the acceptor's engine has it.
    pub(crate) fn new(address: SockAddr, request: LinkRequest, shared_bytes: Option<usize>, confirm: bool) -> Self {
        let stage = Stage::Paused(clock::now());
        Self {
            address,
            request: FirstMessage::Link(request),
            shared_bytes,
            memory: None,
            confirm,
            attempts: 0,
            stage,
            resuming: None,
        }
    }

    /// Makes it one that outlasts a fault of the network, up to the deadline.
    pub(crate) fn resuming(self, deadline: Instant) -> Self {
        Self { confirm: false, resuming: Some((deadline, clock::now() + CONNECT_TIME)), ..self }
    }

    pub(crate) fn register<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        self.resuming.inspect(|&(_, next_look)| poll_set.until(next_look));
        match &self.stage {
            Stage::Paused(until) => poll_set.until(*until),
            Stage::Proving(connection) | Stage::Asking(connection) => connection.register(poll_set),
            Stage::Confirming(_, second) => poll_set.readable(second),
        }
    }

    /// Does what can be done now, and gives the link once it is up. An error is final.
    pub(crate) fn advance(&mut self, key: &JobKey, ready: &Ready) -> io::Result<Option<LinkSocket>> {
        if let Some((deadline, next_look)) = self.resuming.as_mut().filter(|(_, next_look)| clock::now() >= *next_look)
        {
            if clock::now() >= *deadline {
                return Err(ErrorKind::TimedOut.into());
            }
            // Longer each time, in case the link is only long.
            (*next_look, self.attempts) = (clock::now() + CONNECT_TIME + PAUSE * self.attempts, self.attempts + 1);
            if matches!(&self.stage, Stage::Proving(connection) if connection.socket().peer_addr().is_err()) {
                self.stage = Stage::Paused(clock::now());
            }
        }
        let due = match &self.stage {
            Stage::Paused(until) => clock::now() >= *until,
            Stage::Proving(connection) | Stage::Asking(connection) => ready.has(connection),
            Stage::Confirming(_, second) => ready.has(second),
        };
        if !due {
            return Ok(None);
        }
        let rest = Stage::Paused(clock::now() + PAUSE * (1 + self.attempts));
        let stage = std::mem::replace(&mut self.stage, rest);
        self.step(stage, key).or_else(|error| {
            self.memory = None;
            match (error.kind(), error.raw_os_error()) {
                // A full queue, or too many of the user's descriptors on their way, passes when the acceptors run.
                (ErrorKind::WouldBlock, _) | (_, Some(libc::ETOOMANYREFS)) => Ok(None),
                (
                    ErrorKind::UnexpectedEof
                    | ErrorKind::ConnectionReset
                    | ErrorKind::ConnectionAborted
                    | ErrorKind::BrokenPipe
                    | ErrorKind::TimedOut
                    | ErrorKind::HostUnreachable
                    | ErrorKind::NetworkUnreachable
                    | ErrorKind::NetworkDown,
                    _,
                ) if self.resuming.is_some() => {
                    self.attempts = ATTEMPTS.min(self.attempts + 1);
                    Ok(None)
                }
                (
                    ErrorKind::UnexpectedEof
                    | ErrorKind::ConnectionReset
                    | ErrorKind::ConnectionAborted
                    | ErrorKind::BrokenPipe
                    | ErrorKind::ResourceBusy,
                    _,
                )
                | (_, Some(libc::EMFILE))
                    if self.attempts < ATTEMPTS =>
                {
                    self.attempts += 1;
                    Ok(None)
                }
                _ => Err(error),
            }
        })
    }

    /// Leaves the dial resting unless it sets another stage.
    fn step(&mut self, stage: Stage, key: &JobKey) -> io::Result<Option<LinkSocket>> {
        self.stage = match stage {
            Stage::Paused(_) => {
                Stage::Proving(MessageSocket::open(start_connecting(&self.address)?, Role::Dialler, Some(key), None)?)
            }
            Stage::Proving(mut connection) => {
                if connection.proven()? {
                    self.ask(&mut connection)?;
                    Stage::Asking(connection)
                } else {
                    Stage::Proving(connection)
                }
            }
            Stage::Asking(mut connection) => match connection.receive()? {
                None => Stage::Asking(connection),
                Some(LinkReply::Again) => return Ok(None),
                Some(LinkReply::Busy) => {
                    return Err(io::Error::new(ErrorKind::ResourceBusy, "it has too many open files"));
                }
                Some(LinkReply::Refused { reason }) => return Err(io::Error::other(reason)),
                Some(LinkReply::Welcome) => match self.confirm.then(|| start_connecting(&self.address)) {
                    Some(Ok(second)) => Stage::Confirming(connection, second),
                    _ => return Ok(Some(self.finish(connection))),
                },
            },
            Stage::Confirming(connection, second) => match (&second).read(&mut [0; 64]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => Stage::Confirming(connection, second),
                // If the acceptor has gone meanwhile, the link still holds what it sent.
                _ => return Ok(Some(self.finish(connection))),
            },
        };
        Ok(None)
    }

    fn ask(&mut self, connection: &mut MessageSocket) -> io::Result<()> {
        match self.shared_bytes {
            Some(bytes) => connection
                .send_with(&self.request, self.memory.insert(dist_core::ipc::shared_memory(bytes as u64)?).as_fd())?,
            None => connection.send(&self.request),
        }
        Ok(())
    }

    fn finish(&mut self, connection: MessageSocket) -> LinkSocket {
        connection.into_link(self.memory.take())
    }
}
