//! The dialling side of one link.

use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use socket2::{SockAddr, Socket};

use super::address::start_connecting;
use super::job_key::JobKey;
use super::line::Line;
use super::messages::{Answer, Hello};
use super::proof::Role;
use super::watch::{Ready, Watch};
use super::{Connection, system};
use crate::process::clock;

/// How often a handshake may break off. A door that is crowded, or that waited long for this rank, drops a caller, and
/// many handshakes at once can use up the descriptors of either side.
const ATTEMPTS: u32 = 32;
const PAUSE: Duration = Duration::from_millis(4);

enum Stage {
    Resting(Instant),
    Proving(Line),
    Asking(Line),
    /// The acceptor had to write its welcome before it handed the link to its engine, which writes next. One thread
    /// does that and greets callers, so its greeting on a second connection shows that the link has been handed over.
    Confirming(Line, Socket),
}

pub(super) struct Dial {
    address: SockAddr,
    hello: Hello,
    /// The size of the memory to share, for a link that is not TCP.
    shared_bytes: Option<usize>,
    memory: Option<OwnedFd>,
    confirm: bool,
    attempts: u32,
    stage: Stage,
}

impl Dial {
    /// With `confirm`, the link is not up before the acceptor's engine has it.
    pub(super) fn new(address: SockAddr, hello: Hello, shared_bytes: Option<usize>, confirm: bool) -> Self {
        let stage = Stage::Resting(clock::now());
        Self { address, hello, shared_bytes, memory: None, confirm, attempts: 0, stage }
    }

    pub(super) fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        match &self.stage {
            Stage::Resting(until) => watch.until(*until),
            Stage::Proving(line) | Stage::Asking(line) => line.watch(watch),
            Stage::Confirming(_, second) => watch.readable(second),
        }
    }

    /// Does what can be done now, and gives the link once it is up. An error is final.
    pub(super) fn advance(&mut self, key: &JobKey, ready: &Ready) -> io::Result<Option<Connection>> {
        let due = match &self.stage {
            Stage::Resting(until) => clock::now() >= *until,
            Stage::Proving(line) | Stage::Asking(line) => ready.has(line),
            Stage::Confirming(_, second) => ready.has(second),
        };
        if !due {
            return Ok(None);
        }
        let rest = Stage::Resting(clock::now() + PAUSE * (1 + self.attempts));
        let stage = std::mem::replace(&mut self.stage, rest);
        self.step(stage, key).or_else(|error| {
            self.memory = None;
            match (error.kind(), error.raw_os_error()) {
                // A full queue, or too many of the user's descriptors on their way, passes when the acceptors run.
                (ErrorKind::WouldBlock, _) | (_, Some(libc::ETOOMANYREFS)) => Ok(None),
                (
                    ErrorKind::UnexpectedEof
                    | ErrorKind::ConnectionReset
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
    fn step(&mut self, stage: Stage, key: &JobKey) -> io::Result<Option<Connection>> {
        self.stage = match stage {
            Stage::Resting(_) => {
                Stage::Proving(Line::open(start_connecting(&self.address)?, Role::Dialler, Some(key), None)?)
            }
            Stage::Proving(mut line) => {
                if line.proven()? {
                    self.ask(&mut line)?;
                    Stage::Asking(line)
                } else {
                    Stage::Proving(line)
                }
            }
            Stage::Asking(mut line) => match line.receive()? {
                None => Stage::Asking(line),
                Some(Answer::Again {}) => return Ok(None),
                Some(Answer::Busy {}) => {
                    return Err(io::Error::new(ErrorKind::ResourceBusy, "it has too many open files"));
                }
                Some(Answer::Refused { reason }) => return Err(io::Error::other(reason)),
                Some(Answer::Welcome {}) => match self.confirm.then(|| start_connecting(&self.address)) {
                    Some(Ok(second)) => Stage::Confirming(line, second),
                    _ => return Ok(Some(self.connection(line))),
                },
            },
            Stage::Confirming(line, second) => match (&second).read(&mut [0; 64]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => Stage::Confirming(line, second),
                // If the acceptor has gone meanwhile, the link still holds what it sent.
                _ => return Ok(Some(self.connection(line))),
            },
        };
        Ok(None)
    }

    fn ask(&mut self, line: &mut Line) -> io::Result<()> {
        match self.shared_bytes {
            Some(bytes) => line.send_with(&self.hello, self.memory.insert(system::shared_memory(bytes)?).as_fd())?,
            None => line.send(&self.hello),
        }
        Ok(())
    }

    fn connection(&mut self, line: Line) -> Connection {
        Connection::new(line.into_parts().0, self.memory.take())
    }
}

impl Connection {
    pub(super) fn new(socket: Socket, memory: Option<OwnedFd>) -> Self {
        match memory {
            Some(memory) => Self::Shared { memory, doorbell: OwnedFd::from(socket).into() },
            None => Self::Tcp(socket.into()),
        }
    }
}
