//! The byte pipe that TCP, the simulator and a user's own transport supply.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Read};
use std::task::Waker;

use parking_lot::Mutex;

/// What a [`Pipe`] is waited for. A pipe must handle each case, so no more will be added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    /// `try_read` has bytes, the end of the stream or an error to give.
    Readable,
    /// `try_write` can take bytes, or has an error to give.
    Writable,
}

/// One end of a reliable, ordered, two-way stream of bytes. No method may block.
///
/// This is all that a transport has to supply: see `PipeBackend`. Framing, matching, flow
/// control, heartbeats and deadlines are built on top. One thread may read while another writes.
pub trait Pipe: Send + Sync + 'static {
    /// Writes the start of the concatenation of `parts` and says how many bytes that was, or fails with
    /// [`io::ErrorKind::WouldBlock`].
    fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize>;

    /// Reads into `buffer`, which is never empty. Gives 0 once the other end has closed and all of its bytes have been
    /// read, and [`io::ErrorKind::WouldBlock`] if there is nothing yet.
    fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize>;

    /// Wakes `waker` once, as soon as the pipe is ready, and at once if it already is. Only the latest waker for each
    /// kind of readiness needs to be kept, and waking too often is harmless.
    fn wake_when(&self, ready: Readiness, waker: &Waker);

    /// Ends this side's stream after the bytes written so far. Reading goes on.
    fn close(&self);
}

/// Turns "not now" into `None`, so that only real errors are errors.
pub fn ready<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => Ok(None),
        Err(error) => Err(error),
    }
}

/// One direction of a pipe inside a process. It takes any number of bytes: the engine's credit is what bounds it.
#[derive(Default)]
pub struct ByteQueue(Mutex<Queued>);

#[derive(Default)]
struct Queued {
    bytes: VecDeque<u8>,
    closed: bool,
    reader: Option<Waker>,
}

impl ByteQueue {
    pub fn push(&self, parts: &[IoSlice<'_>]) -> usize {
        self.change(|queued| parts.iter().for_each(|part| queued.bytes.extend(&**part)));
        parts.iter().map(|part| part.len()).sum()
    }

    pub fn close(&self) {
        self.change(|queued| queued.closed = true);
    }

    pub fn queued(&self) -> usize {
        self.0.lock().bytes.len()
    }

    pub fn pop(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut queued = self.0.lock();
        if queued.bytes.is_empty() && !queued.closed {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let count = queued.bytes.read(buffer)?;
        // A large simulation has a million of these, most of which only ever carry a goodbye.
        if queued.bytes.is_empty() && count < buffer.len() {
            queued.bytes = VecDeque::new();
        }
        Ok(count)
    }

    pub fn wake_when_readable(&self, waker: &Waker) {
        let mut queued = self.0.lock();
        if queued.bytes.is_empty() && !queued.closed {
            queued.reader = Some(waker.clone());
        } else {
            drop(queued);
            waker.wake_by_ref();
        }
    }

    fn change(&self, change: impl FnOnce(&mut Queued)) {
        let mut queued = self.0.lock();
        if !queued.closed {
            change(&mut queued);
        }
        let reader = queued.reader.take();
        drop(queued);
        if let Some(reader) = reader {
            reader.wake();
        }
    }
}
