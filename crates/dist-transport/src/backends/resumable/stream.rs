//! A stream of bytes that outlives its connections.
//!
//! The stream is a run of frames: a `u32` length, a `u64` count of the stream's bytes that the sender has received, and the
//! payload. Each side keeps what it has sent until such a count covers it. A connection begins with each side's count, and
//! the other goes on from there.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::net::TcpStream;
use std::os::fd::AsFd;

use dist_rendezvous::{Encryption, TcpLink};

const HEADER: usize = 12;
/// In place of a length: the sender's stream has ended.
const END: u32 = u32::MAX;
/// In place of a connection's first count: the sender has given the link up.
const GONE: u64 = u64::MAX;
pub(super) const MAX_PAYLOAD: usize = 512 << 10;
/// A side that has nothing to send gives its count after this many bytes.
const REPORT_EVERY: u64 = 256 << 10;
/// The most that is kept. That is more than the kernel's buffers hold, so it is seldom met.
const MAX_KEPT: usize = 64 << 20;
/// How much is read along with a header.
const READ_AHEAD: usize = 8 << 10;

struct Connection<S> {
    socket: S,
    encryption: Encryption,
    /// The peer's first count, as far as it has come.
    greeting: Vec<u8>,
    /// How many of the stream's bytes it has taken, once it is known where to go on.
    sent: Option<u64>,
}

/// A fault of the connection is no error here: the stream is then without one, and its calls give `WouldBlock`.
pub(super) struct Resumable<S> {
    connection: Option<Connection<S>>,
    /// The stream's bytes from `confirmed` on.
    kept: VecDeque<u8>,
    confirmed: u64,
    is_closed: bool,
    /// Bytes that have been received, and not yet read.
    input: VecDeque<u8>,
    received: u64,
    reported: u64,
    /// Of the frame that is being read.
    payload_left: usize,
    has_ended: bool,
    /// Why no more will come than `input` holds.
    failure: Option<ErrorKind>,
}

impl<S> Default for Resumable<S> {
    fn default() -> Self {
        let (connection, kept, confirmed, is_closed, input, received, reported, payload_left, has_ended, failure) =
            Default::default();
        Self { connection, kept, confirmed, is_closed, input, received, reported, payload_left, has_ended, failure }
    }
}

/// Tells the other end of a new connection that its link is over.
pub(super) fn refuse(TcpLink { socket, mut encryption, .. }: TcpLink) {
    drop(encryption.write(&socket, &[IoSlice::new(&GONE.to_le_bytes())]));
}

/// A socket that may be wrapped.
pub(super) trait Socket {
    fn tcp(&self) -> &TcpStream;
}

impl<S: Socket> Resumable<S> {
    pub(super) fn socket(&self) -> Option<&S> {
        self.connection.as_ref().map(|connection| &connection.socket)
    }

    pub(super) fn failure(&self) -> Option<ErrorKind> {
        self.failure
    }

    pub(super) fn needs_connection(&self) -> bool {
        self.connection.is_none() && self.failure.is_none()
    }

    /// Whether [`advance`](Self::advance) waits for the socket to be readable, and to be writable.
    pub(super) fn interest(&self) -> [bool; 2] {
        self.connection.as_ref().map_or([false; 2], |Connection { encryption, greeting, sent, .. }| {
            [greeting.len() < size_of::<u64>(), encryption.has_unsent() || sent.is_some_and(|sent| sent < self.end())]
        })
    }

    pub(super) fn can_write(&self) -> bool {
        self.connection.as_ref().is_some_and(|it| it.sent.is_some())
            && !self.interest()[1]
            && self.kept.len() < MAX_KEPT
    }

    fn end(&self) -> u64 {
        self.confirmed + self.kept.len() as u64
    }

    pub(super) fn connect(&mut self, socket: S, mut encryption: Encryption) {
        self.disconnect();
        let greeting = self.received.to_le_bytes();
        if encryption.write(socket.tcp(), &[IoSlice::new(&greeting)]).is_ok_and(|taken| taken == greeting.len()) {
            encryption.read_ahead();
            // The peer cannot have received what was never sent, so a new link need not wait for its count.
            let sent = (self.end() == 0).then_some(0);
            self.connection =
                self.failure.is_none().then(|| Connection { socket, encryption, greeting: Vec::new(), sent });
        }
    }

    /// Gives the connection up, but for what it has brought: that may be the peer's last words.
    pub(super) fn disconnect(&mut self) {
        while self.input.len() < MAX_KEPT && self.receive_ahead() {}
        self.connection = None;
    }

    pub(super) fn fail(&mut self, kind: ErrorKind) {
        self.connection = None;
        self.failure.get_or_insert(kind);
    }

    /// Does what is owed to the connection.
    pub(super) fn advance(&mut self) {
        self.read_greeting();
        let (end, Some(Connection { socket, encryption, sent: Some(sent), .. })) = (self.end(), &mut self.connection)
        else {
            return;
        };
        let mut outcome = encryption.flush(socket.tcp());
        while *sent < end && outcome.is_ok() {
            let (skip, (front, back)) = ((*sent - self.confirmed) as usize, self.kept.as_slices());
            let parts = [front.get(skip..).unwrap_or_default(), &back[skip.saturating_sub(front.len())..]];
            outcome = encryption.write(socket.tcp(), &parts.map(IoSlice::new)).map(|taken| *sent += taken as u64);
        }
        if outcome.is_err_and(|error| !is_pending(&error)) {
            self.disconnect();
        }
    }

    pub(super) fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        if !self.can_write() {
            self.advance();
        }
        if !self.can_write() || self.is_closed {
            return Err(self.failure.map_or(ErrorKind::WouldBlock, |_| ErrorKind::BrokenPipe).into());
        }
        let len = MAX_PAYLOAD.min(parts.iter().map(|part| part.len()).sum());
        self.push_header(len as u32);
        parts.iter().fold(len, |left, part| {
            self.kept.extend(&part[..left.min(part.len())]);
            left.saturating_sub(part.len())
        });
        self.advance();
        Ok(len)
    }

    pub(super) fn close(&mut self) {
        if !std::mem::replace(&mut self.is_closed, true) {
            self.push_header(END);
            self.advance();
        }
    }

    fn push_header(&mut self, len: u32) {
        self.kept.extend(len.to_le_bytes().into_iter().chain(self.received.to_le_bytes()));
        self.reported = self.received;
    }

    /// Reads frames up to the first that has a payload, and gives whether there is one.
    pub(super) fn find_payload(&mut self) -> io::Result<bool> {
        while self.payload_left == 0 {
            if self.input.len() < HEADER && !self.receive_ahead() {
                return self.nothing_more().map(|_| false);
            }
            if self.input.len() >= HEADER {
                self.read_header()?;
            }
        }
        Ok(true)
    }

    pub(super) fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.find_payload()? {
            return Ok(0);
        }
        let len = self.payload_left.min(buffer.len());
        let count = match self.input.is_empty() {
            true => self.receive(&mut buffer[..len]),
            false => io::Read::read(&mut self.input, &mut buffer[..len])?,
        };
        self.payload_left -= count;
        if self.received - self.reported >= REPORT_EVERY {
            self.push_header(0);
            self.advance();
        }
        if count == 0 { self.nothing_more() } else { Ok(count) }
    }

    fn nothing_more(&self) -> io::Result<usize> {
        match self.failure {
            _ if self.has_ended => Ok(0),
            Some(ErrorKind::UnexpectedEof) => Ok(0),
            failure => Err(failure.unwrap_or(ErrorKind::WouldBlock).into()),
        }
    }

    fn read_header(&mut self) -> io::Result<()> {
        let (mut len, mut count) = ([0; 4], [0; 8]);
        io::Read::read_exact(&mut self.input, &mut len)?;
        io::Read::read_exact(&mut self.input, &mut count)?;
        // A frame that was sent again has a count from before its connection's first.
        self.confirm(u64::from_le_bytes(count).max(self.confirmed));
        match u32::from_le_bytes(len) {
            END => self.has_ended = true,
            len => self.payload_left = len as usize,
        }
        Ok(())
    }

    fn confirm(&mut self, count: u64) {
        let sent = self.connection.as_ref().and_then(|connection| connection.sent);
        if !(self.confirmed..=sent.unwrap_or(self.end())).contains(&count) {
            (self.input, self.payload_left) = Default::default();
            return self.fail(ErrorKind::InvalidData);
        }
        self.kept.drain(..(count - self.confirmed) as usize);
        self.confirmed = count;
    }

    fn read_greeting(&mut self) {
        while let Some(held) =
            self.connection.as_ref().map(|it| it.greeting.len()).filter(|&held| held < size_of::<u64>())
        {
            let mut bytes = [0; size_of::<u64>()];
            let count = self.read_connection(&mut bytes[held..]);
            let Some(Connection { greeting, sent, .. }) = self.connection.as_mut().filter(|_| count > 0) else {
                return;
            };
            greeting.extend_from_slice(&bytes[held..][..count]);
            match greeting[..].try_into().map(u64::from_le_bytes) {
                Ok(GONE) => self.fail(ErrorKind::UnexpectedEof),
                Ok(count)
                    if sent.is_none()
                        && (self.confirmed..=self.confirmed + self.kept.len() as u64).contains(&count) =>
                {
                    *sent = Some(count);
                    self.confirm(count);
                }
                Ok(0) if sent.is_some() => {}
                Ok(_) => self.fail(ErrorKind::InvalidData),
                Err(_) => {}
            }
        }
    }

    fn receive_ahead(&mut self) -> bool {
        let mut bytes = [0; READ_AHEAD];
        let count = self.receive(&mut bytes);
        self.input.extend(&bytes[..count]);
        count > 0
    }

    /// Gives 0 if nothing has come.
    fn receive(&mut self, buffer: &mut [u8]) -> usize {
        self.read_greeting();
        let count = if self.interest()[0] { 0 } else { self.read_connection(buffer) };
        self.received += count as u64;
        count
    }

    fn read_connection(&mut self, buffer: &mut [u8]) -> usize {
        let Some(Connection { socket, encryption, .. }) = &mut self.connection else { return 0 };
        match encryption.read(&socket.tcp().as_fd(), buffer) {
            Ok(count @ 1..) => return count,
            Err(error) if is_pending(&error) => {}
            // Whoever has altered one connection would alter the next.
            Err(error) if error.kind() == ErrorKind::InvalidData => self.fail(ErrorKind::InvalidData),
            // The peer has said all, and then hung up.
            Ok(0) if self.has_ended => self.fail(ErrorKind::UnexpectedEof),
            Ok(0) | Err(_) => self.connection = None,
        }
        0
    }
}

fn is_pending(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{Shutdown, TcpListener};

    use super::*;

    impl Socket for TcpStream {
        fn tcp(&self) -> &TcpStream {
            self
        }
    }

    fn pair() -> [TcpStream; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let pair = [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0];
        pair.iter().for_each(|socket| socket.set_nonblocking(true).and(socket.set_nodelay(true)).unwrap());
        pair
    }

    #[test]
    fn no_byte_is_lost_or_doubled_however_often_connections_break() {
        let data = Vec::from_iter((0..6_000_000u32).map(|at| (at.wrapping_mul(2_654_435_761) >> 24) as u8));
        let (mut ends, mut written, mut got) = ([(); 2].map(|()| Resumable::default()), [0; 2], [vec![], vec![]]);
        let (mut random, mut connections, mut has_ended) = (1u64, 0, [false; 2]);
        while has_ended != [true; 2] {
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let (side, len) = ((random >> 63) as usize, 1 + (random >> 20) as usize % (1 << ((random >> 50) % 18)));
            if ends.iter().any(Resumable::needs_connection) {
                ends.iter_mut().zip(pair()).for_each(|(end, socket)| end.connect(socket, Encryption::default()));
                connections += 1;
            }
            let end = &mut ends[side];
            end.advance();
            match (random >> 40) % 16 {
                // What has come and was not read is lost with the connection.
                0 if !end.is_closed => end.connection = None,
                1..8 if written[side] == data.len() => end.close(),
                1..8 => {
                    written[side] += end
                        .write(&[IoSlice::new(&data[written[side]..][..len.min(data.len() - written[side])])])
                        .unwrap_or(0)
                }
                _ => {
                    let mut bytes = vec![0; len];
                    match end.read(&mut bytes) {
                        Ok(0) => has_ended[side] = true,
                        Ok(count) => got[side].extend_from_slice(&bytes[..count]),
                        Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
                    }
                }
            }
        }
        assert!(got[0] == data && got[1] == data && connections > 100, "{connections}");
        assert!(ends.iter().all(|end| end.confirmed > 0));
    }

    #[test]
    fn a_count_of_bytes_that_were_never_sent_is_an_error() {
        for said in [&7u64.to_le_bytes()[..], &[&[0; 12][..], &7u64.to_le_bytes()].concat()] {
            let ([own, mut other], mut end) = (pair(), Resumable::default());
            end.connect(own, Encryption::default());
            other.write_all(said).and(other.shutdown(Shutdown::Write)).unwrap();
            let error = std::iter::repeat_with(|| end.read(&mut [0]).unwrap_err().kind())
                .find(|it| *it != ErrorKind::WouldBlock);
            assert_eq!(error, Some(ErrorKind::InvalidData));
        }
    }
}
