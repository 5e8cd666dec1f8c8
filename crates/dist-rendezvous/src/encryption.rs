//! Reading and writing a socket, through TLS if the connection has it.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::RecvFlags;
use socket2::SockRef;

/// A record's header, whose last two bytes are the length of the rest.
const HEADER: usize = 5;
/// The most that one write encrypts, and one read takes from the socket. It stays in the cache.
const BATCH: usize = 128 << 10;

/// A connection's encryption, which is none by default. Reads never block, and writes only if the socket does.
#[derive(Default)]
pub struct Encryption(Option<Box<Tls>>);

struct Tls {
    session: rustls::Connection,
    /// `input[start..end]` has come from the socket, and the session has yet to see it.
    input: Vec<u8>,
    start: usize,
    end: usize,
    reads_ahead: bool,
}

impl Encryption {
    pub(crate) fn new(mut session: rustls::Connection) -> Self {
        session.set_buffer_limit(Some(BATCH));
        Self(Some(Box::new(Tls { session, input: Vec::new(), start: 0, end: 0, reads_ahead: false })))
    }

    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    /// From now on a read may take more from the socket than it gives. Until then it takes one record, which never holds
    /// bytes of two writes, and so a socket that is not readable means that there is nothing to read.
    pub fn read_ahead(&mut self) {
        self.0.iter_mut().for_each(|tls| tls.reads_ahead = true);
    }

    /// Takes the handshake further. Once it is over, gives a value that only the two ends of this session have.
    pub(crate) fn finish_handshake(&mut self, socket: &impl AsFd) -> io::Result<[u8; 32]> {
        loop {
            self.flush(socket)?;
            let tls = self.0.as_mut().ok_or(ErrorKind::InvalidInput)?;
            if !tls.session.is_handshaking() {
                return tls.session.export_keying_material([0; 32], b"EXPORTER-dist", None).map_err(altered);
            }
            if !tls.decrypt_more(socket.as_fd())? {
                return Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed"));
            }
        }
    }

    /// As [`Read::read`]. Bytes that were altered on their way are `InvalidData`.
    pub fn read(&mut self, socket: &impl AsFd, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.0 else { return Raw(socket.as_fd()).read(buffer) };
        let mut filled = 0;
        loop {
            filled += tls.session.reader().read(&mut buffer[filled..]).unwrap_or(0);
            if filled == buffer.len() || filled > 0 && tls.start == tls.end {
                return Ok(filled);
            }
            if !tls.decrypt_more(socket.as_fd())? {
                return Ok(0);
            }
        }
    }

    /// As [`Write::write_vectored`]. What it has taken may still need a [`flush`](Self::flush).
    pub fn write(&mut self, socket: &impl AsFd, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.flush(socket)?;
        let Some(tls) = &mut self.0 else { return Raw(socket.as_fd()).write_vectored(parts) };
        let taken = tls.session.writer().write_vectored(parts)?;
        match self.flush(socket) {
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
            _ => Ok(taken),
        }
    }

    pub fn flush(&mut self, socket: &impl AsFd) -> io::Result<()> {
        while let Some(tls) = self.0.as_mut().filter(|tls| tls.session.wants_write()) {
            tls.session.write_tls(&mut Raw(socket.as_fd()))?;
        }
        Ok(())
    }

    pub fn has_unsent(&self) -> bool {
        self.0.as_ref().is_some_and(|tls| tls.session.wants_write())
    }
}

impl Tls {
    /// Gives `false` at the end of the stream.
    fn decrypt_more(&mut self, socket: BorrowedFd<'_>) -> io::Result<bool> {
        if !self.reads_ahead {
            return self.decrypt_one_record(socket);
        }
        if self.start == self.end {
            // A link that only ever carries heartbeats keeps a small buffer.
            let size = if self.end == self.input.len() { 8 * self.input.len() } else { self.input.len() };
            self.input.resize(size.clamp(2048, BATCH), 0);
            (self.end, self.start) = (Raw(socket).read(&mut self.input)?, 0);
        }
        let fed = self.session.read_tls(&mut &self.input[self.start..self.end])?;
        self.start += fed;
        self.session.process_new_packets().map(|_| fed > 0).map_err(altered)
    }

    fn decrypt_one_record(&mut self, socket: BorrowedFd<'_>) -> io::Result<bool> {
        loop {
            let rest =
                self.input.get(HEADER - 2..HEADER).map_or(0, |len| usize::from(len[0]) << 8 | usize::from(len[1]));
            if self.input.len() == HEADER + rest {
                break;
            }
            let mut more = vec![0; HEADER + rest - self.input.len()];
            match Raw(socket).read(&mut more)? {
                0 => return Ok(false),
                count => self.input.extend_from_slice(&more[..count]),
            }
        }
        let mut record = &std::mem::take(&mut self.input)[..];
        while !record.is_empty() && self.session.read_tls(&mut record)? > 0 {
            self.session.process_new_packets().map_err(altered)?;
        }
        Ok(true)
    }
}

fn altered(error: rustls::Error) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("its bytes were altered on their way ({error})"))
}

struct Raw<'a>(BorrowedFd<'a>);

impl Read for Raw<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::net::recv(self.0, buffer, RecvFlags::DONTWAIT)?.0)
    }
}

impl Write for Raw<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        // A dead peer must give an error even in a program that has turned SIGPIPE back on.
        SockRef::from(&self.0).send_vectored_with_flags(parts, libc::MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::proof::Role;

    /// What the receiver reads of two records, after `tamper` has had them.
    fn received(reads_ahead: bool, tamper: impl Fn(Vec<u8>) -> Vec<u8>) -> (Vec<u8>, ErrorKind) {
        let (mut near, far) = UnixStream::pair().unwrap();
        let [mut from, mut to] =
            [Role::Dialler, Role::Acceptor].map(|role| Encryption::new(crate::tls::start(role).unwrap()));
        while from.finish_handshake(&near).is_err() | to.finish_handshake(&far).is_err() {}
        for text in [b"known", b"words"] {
            from.write(&near, &[IoSlice::new(text)]).unwrap();
        }
        let mut wire = vec![0; 1000];
        let len = Raw(far.as_fd()).read(&mut wire).unwrap();
        assert!(!wire.windows(5).any(|bytes| bytes == b"known"));
        near.write_all(&tamper(wire[..len].to_vec())).unwrap();
        if reads_ahead {
            to.read_ahead();
        }
        let (mut all, mut byte) = (Vec::new(), [0]);
        loop {
            match to.read(&far, &mut byte) {
                Ok(_) => all.push(byte[0]),
                Err(error) => return (all, error.kind()),
            }
        }
    }

    #[test]
    fn records_that_are_altered_replayed_or_swapped_are_refused() {
        for reads_ahead in [false, true] {
            assert_eq!(received(reads_ahead, |wire| wire), (b"knownwords".to_vec(), ErrorKind::WouldBlock));
            let tampers: [fn(Vec<u8>) -> Vec<u8>; 3] = [
                |wire| wire.iter().enumerate().map(|(at, byte)| byte ^ u8::from(at == wire.len() - 20)).collect(),
                |wire| wire[..wire.len() / 2].repeat(2),
                |wire| [&wire[wire.len() / 2..], &wire[..wire.len() / 2]].concat(),
            ];
            for (text, kind) in tampers.map(|tamper| received(reads_ahead, tamper)) {
                assert!(b"known".starts_with(&text) && kind == ErrorKind::InvalidData, "{text:?} {kind}");
            }
        }
    }
}
