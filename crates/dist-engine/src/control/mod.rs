//! The control pipe to one peer, on which each control message is a frame of `wire`.

pub(crate) mod message;

use std::io::{ErrorKind, IoSlice};
use std::task::Waker;

use dist_core::wire;

use self::message::ControlMessage;
use crate::carrier::pipe::{Pipe, Readiness, ready};

/// The longest control message, and the most that is queued for a peer.
const MAX_BYTES: usize = 1 << 30;
/// What a buffer keeps of its room once it is empty.
const KEPT_BYTES: usize = 128;

/// The writing side. Control messages to a joiner wait here until its pipe comes.
///
/// The peer gets all of them up to some point, and none after it: the agreement relies on there being no gap.
#[derive(Default)]
pub(crate) struct Control {
    pipe: Option<(Box<dyn Pipe>, Waker)>,
    /// `bytes[written..]` has yet to be sent.
    bytes: Vec<u8>,
    written: usize,
    /// Nothing more is written.
    is_closed: bool,
    has_overflowed: bool,
}

impl Control {
    /// `waker` gets `flush` and `read` called.
    pub(crate) fn attach(&mut self, pipe: Box<dyn Pipe>, waker: Waker) {
        waker.wake_by_ref();
        self.pipe = Some((pipe, waker));
    }

    pub(crate) fn has_pipe(&self) -> bool {
        self.pipe.is_some()
    }

    pub(crate) fn backlog(&self) -> usize {
        self.bytes.len() - self.written
    }

    pub(crate) fn send(&mut self, message: &ControlMessage) {
        if self.is_closed {
            return;
        }
        if self.written >= self.backlog() {
            self.bytes.drain(..std::mem::take(&mut self.written));
        }
        wire::append_frame(message, &mut self.bytes);
        if self.backlog() > MAX_BYTES {
            self.has_overflowed = true;
            self.close();
            self.pipe.iter().for_each(|(_, waker)| waker.wake_by_ref());
        }
        self.flush();
    }

    pub(crate) fn flush(&mut self) {
        let Self { pipe: Some((pipe, waker)), bytes, written, .. } = self else { return };
        while *written < bytes.len() {
            match ready(pipe.try_write(&[IoSlice::new(&bytes[*written..])])) {
                Ok(Some(count @ 1..)) => *written += count,
                Ok(_) => return pipe.wake_when(Readiness::Writable, waker),
                // Reading meets the same failure, but only after the peer's last control messages.
                Err(_) => return self.close(),
            }
        }
        bytes.clear();
        bytes.shrink_to(KEPT_BYTES);
        *written = 0;
    }

    /// Gives how many bytes have come, or why no more will.
    pub(crate) fn read(&mut self, buffer: &mut [u8]) -> Result<usize, &'static str> {
        let Some((pipe, waker)) = &self.pipe else { return Ok(0) };
        match ready(pipe.try_read(buffer)) {
            _ if self.has_overflowed => Err("1 GiB of control messages wait for it to read them"),
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                Err("its connection's bytes were altered on their way")
            }
            Ok(Some(0)) | Err(_) => Err("its connection closed without a goodbye, so it was killed or it crashed"),
            Ok(count) => {
                pipe.wake_when(Readiness::Readable, waker);
                Ok(count.unwrap_or(0).min(buffer.len()))
            }
        }
    }

    /// Closes the pipe, and gives up its descriptor.
    pub(crate) fn free(&mut self) {
        self.close();
        self.pipe = None;
    }

    pub(crate) fn close(&mut self) {
        (self.is_closed, self.bytes, self.written) = (true, Vec::new(), 0);
        self.pipe.iter().for_each(|(pipe, _)| pipe.close());
    }
}

/// The reading side: the start of a control message whose end has not come. It grows only by what has really come.
#[derive(Default)]
pub(crate) struct Unread(Vec<u8>);

impl Unread {
    /// Adds bytes, and gives `handle` each control message that is now whole.
    pub(crate) fn take(&mut self, bytes: &[u8], mut handle: impl FnMut(ControlMessage)) -> Result<(), &'static str> {
        const GARBLED: &str = "it sent a control message that makes no sense";
        self.0.extend_from_slice(bytes);
        let mut rest = &self.0[..];
        while let Some((len, body)) = wire::split_length(rest) {
            if len > MAX_BYTES {
                return Err(GARBLED);
            }
            let Some((message, after)) = body.split_at_checked(len) else { break };
            handle(wire::decode::<ControlMessage>(message).ok_or(GARBLED)?);
            rest = after;
        }
        match rest.len() {
            0 => self.0 = Vec::new(),
            left => drop(self.0.drain(..self.0.len() - left)),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    struct Broken(ErrorKind);

    impl Pipe for Broken {
        fn try_write(&self, _: &[IoSlice<'_>]) -> io::Result<usize> {
            Err(self.0.into())
        }

        fn try_read(&self, _: &mut [u8]) -> io::Result<usize> {
            Err(self.0.into())
        }

        fn wake_when(&self, _: Readiness, _: &Waker) {}

        fn close(&self) {}
    }

    #[test]
    fn altered_bytes_are_not_taken_for_a_crash() {
        for (kind, reason) in [(ErrorKind::InvalidData, "altered"), (ErrorKind::ConnectionReset, "crashed")] {
            let mut control = Control::default();
            control.attach(Box::new(Broken(kind)), Waker::noop().clone());
            assert!(control.read(&mut [0]).unwrap_err().contains(reason));
        }
    }
}
