//! One pipe over several streams, since a socket's buffer or a network's limit for one flow can hold a stream back.
//!
//! Each write is a *segment* on one stream. Its header has the length in three bytes, and in the fourth the stream that the
//! next segment is on. So the reader looks at one stream at a time, and small writes stay where they are.

use std::io::{self, ErrorKind, IoSlice};
use std::sync::OnceLock;
use std::task::Waker;

use dist_engine::MAX_PARTS;
use dist_engine::carrier::pipe::{Pipe, Readiness};
use parking_lot::Mutex;

/// Linux lets each have 4 MiB unacknowledged, and together they hold the engine's widest window.
pub(super) const STREAMS: usize = 4;
const HEADER: usize = 4;
/// The most that a stream is given in one write.
pub(super) const MAX_SEGMENT: usize = 512 << 10;
/// The writer moves to another stream after this many bytes.
const STRIPE: usize = 256 << 10;
/// The further streams are asked for once writes of `LARGE` bytes or more add up to `WIDEN_AFTER`.
const LARGE: usize = 16 << 10;
const WIDEN_AFTER: usize = 2 << 20;

/// A pipe that takes a write of up to [`MAX_SEGMENT`] bytes whole, or not at all.
pub(super) trait Stream: Pipe {
    /// How many bytes wait to be sent. `None` unless it is connected, and the peer has shown that it has the other end.
    fn backlog(&self) -> Option<usize>;
    fn failure(&self) -> Option<ErrorKind>;
    /// Reads what the peer has confirmed, as far as no payload lies before that.
    fn read_counts(&self);
}

pub(super) struct Striped<S> {
    /// The first is there from the start.
    streams: [OnceLock<S>; STREAMS],
    /// Asks for the others. It is called once at most, and the pipe works without them.
    widen: Box<dyn Fn() + Send + Sync>,
    reading: Mutex<Reading>,
    writing: Mutex<Writing>,
}

/// The stream that one direction is at.
#[derive(Default)]
struct Position {
    stream: usize,
    waker: Option<Waker>,
}

impl Position {
    /// Whoever waits for the old stream has to look again.
    fn move_to(&mut self, stream: usize) {
        if std::mem::replace(&mut self.stream, stream) != stream {
            self.waker.take().into_iter().for_each(Waker::wake);
        }
    }
}

#[derive(Default)]
struct Reading {
    at: Position,
    header: [u8; HEADER],
    /// How much of the header has come, and how much of its segment is yet to.
    held: usize,
    left: usize,
}

#[derive(Default)]
struct Writing {
    at: Position,
    /// Bytes since the last move.
    in_stripe: usize,
    in_large_writes: usize,
    /// The streams that it has been at, once it has moved at all.
    is_used: [bool; STREAMS],
}

impl<S: Stream> Striped<S> {
    pub(super) fn new(first: S, widen: Box<dyn Fn() + Send + Sync>) -> Self {
        let streams: [OnceLock<S>; STREAMS] = Default::default();
        streams[0].get_or_init(|| first);
        Self { streams, widen, reading: Mutex::default(), writing: Mutex::default() }
    }

    /// A stream must be added before the peer can see that it is up.
    pub(super) fn add(&self, index: usize, stream: S) {
        self.streams[index].get_or_init(|| stream);
    }

    pub(super) fn has(&self, index: usize) -> bool {
        self.streams.get(index).is_some_and(|stream| stream.get().is_some())
    }

    fn stream(&self, at: &Position) -> &S {
        self.streams[at.stream].get().expect("nobody moves to a stream that is missing")
    }

    /// Streams get unequal shares of a link, and strict turns would hold all to the pace of the slowest.
    fn least_busy_after(&self, now: usize) -> usize {
        let others = (1..STREAMS).map(|step| (now + step) % STREAMS);
        let backlogs = others.filter_map(|index| Some((index, self.streams[index].get()?.backlog()?)));
        backlogs.min_by_key(|&(_, backlog)| backlog).map_or(now, |(index, _)| index)
    }

    pub(super) fn write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let writing = &mut *self.writing.lock();
        let (mut slices, mut count, mut len) = ([IoSlice::new(&[]); MAX_PARTS + 2], 1, 0);
        for (slice, part) in slices[1..].iter_mut().zip(parts) {
            *slice = IoSlice::new(&part[..part.len().min(MAX_SEGMENT - HEADER - len)]);
            (count, len) = (count + 1, len + slice.len());
        }
        if len == 0 {
            return Ok(0);
        }
        let (now, ends_stripe) = (writing.at.stream, writing.in_stripe + len >= STRIPE);
        let next = if ends_stripe { self.least_busy_after(now) } else { now };
        let header = (len as u32 | (next as u32) << 24).to_le_bytes();
        slices[0] = IoSlice::new(&header);
        let stream = self.stream(&writing.at);
        // A stream keeps its bytes until they are confirmed, and the reader may never come to this one.
        if writing.is_used[now] && writing.in_stripe == 0 {
            stream.read_counts();
        }
        stream.try_write(&slices[..count])?;

        writing.in_stripe = if ends_stripe { 0 } else { writing.in_stripe + len };
        if next != now {
            (writing.is_used[now], writing.is_used[next]) = (true, true);
            writing.at.move_to(next);
        }
        if len >= LARGE && writing.in_large_writes < WIDEN_AFTER {
            writing.in_large_writes += len;
            if writing.in_large_writes >= WIDEN_AFTER {
                (self.widen)();
            }
        }
        Ok(len)
    }

    pub(super) fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.read_segment(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => match self.write_failure() {
                Some(ErrorKind::UnexpectedEof) => Ok(0),
                failure => Err(failure.map_or(error, Into::into)),
            },
            outcome => outcome,
        }
    }

    fn read_segment(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let Reading { at, header, held, left } = &mut *self.reading.lock();
        while *held < HEADER {
            match self.stream(at).try_read(&mut header[*held..])? {
                0 => return Ok(0),
                count => *held += count,
            }
            *left = u32::from_le_bytes(*header) as usize & 0xff_ffff;
        }
        let (next, len) = (usize::from(header[HEADER - 1]), buffer.len().min(*left));
        if len == 0 || !self.has(next) {
            return Err(ErrorKind::InvalidData.into());
        }
        let count = self.stream(at).try_read(&mut buffer[..len])?;
        *left -= count;
        if *left == 0 {
            *held = 0;
            at.move_to(next);
        }
        Ok(count)
    }

    /// Failures show in reading. One of a stream that has carried nothing does no harm.
    fn write_failure(&self) -> Option<ErrorKind> {
        let is_used = self.writing.lock().is_used;
        (0..STREAMS).filter(|&index| is_used[index]).find_map(|index| self.streams[index].get()?.failure())
    }

    pub(super) fn wake_when(&self, ready: Readiness, waker: &Waker) {
        let wait = |at: &mut Position| {
            at.waker = Some(waker.clone());
            self.stream(at).wake_when(ready, waker);
        };
        match ready {
            Readiness::Readable => wait(&mut self.reading.lock().at),
            Readiness::Writable => wait(&mut self.writing.lock().at),
        }
    }

    pub(super) fn close(&self) {
        self.streams.iter().filter_map(OnceLock::get).for_each(S::close);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::Ordering::Relaxed;
    use std::sync::atomic::{AtomicBool, AtomicUsize};
    use std::task::Wake;

    use dist_engine::carrier::pipe::ByteQueue;

    use super::*;

    /// It reads what it has written.
    #[derive(Clone, Default)]
    struct Echo(Arc<(ByteQueue, AtomicBool)>);

    impl Pipe for Echo {
        fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
            Ok(self.0.0.push(parts))
        }

        fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
            // Headers come in parts too.
            let len = buffer.len().div_ceil(2);
            self.0.0.pop(&mut buffer[..len])
        }

        fn wake_when(&self, _: Readiness, _: &Waker) {}

        fn close(&self) {
            self.0.0.close();
        }
    }

    impl Stream for Echo {
        fn backlog(&self) -> Option<usize> {
            self.failure().is_none().then(|| self.0.0.queued())
        }

        fn failure(&self) -> Option<ErrorKind> {
            self.0.1.load(Relaxed).then_some(ErrorKind::InvalidData)
        }

        fn read_counts(&self) {}
    }

    #[derive(Default)]
    struct Count(AtomicUsize);

    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    /// The pipe, its streams, and how often it has asked for more.
    fn striped() -> (Striped<Echo>, [Echo; STREAMS], Arc<Count>) {
        let (streams, asked) = <([Echo; STREAMS], Arc<Count>)>::default();
        let ask = Waker::from(Arc::clone(&asked));
        let pipe = Striped::new(streams[0].clone(), Box::new(move || ask.wake_by_ref()));
        (1..STREAMS).for_each(|index| pipe.add(index, streams[index].clone()));
        (pipe, streams, asked)
    }

    fn read_all(pipe: &Striped<Echo>) -> (Vec<u8>, Result<usize, ErrorKind>) {
        let (mut all, mut bytes) = (Vec::new(), vec![0; 100_000]);
        loop {
            match pipe.read(&mut bytes) {
                Ok(count @ 1..) => all.extend_from_slice(&bytes[..count]),
                end => return (all, end.map_err(|error| error.kind())),
            }
        }
    }

    #[test]
    fn bytes_are_spread_over_the_streams_that_are_up_and_come_in_order() {
        let data = Vec::from_iter((0..9_000_000u32).map(|at| (at.wrapping_mul(2_654_435_761) >> 24) as u8));
        let ((pipe, streams, asked), mut rest) = (striped(), &data[..]);
        streams[2].0.1.store(true, Relaxed);
        for len in [1, 700_000, 96, 40_000, 262_240].into_iter().cycle().take(200) {
            let (front, back) = rest[..len.min(rest.len())].split_at(len.min(rest.len()) / 3);
            rest = &rest[pipe.write(&[IoSlice::new(front), IoSlice::new(back)]).unwrap()..];
        }
        assert_eq!(streams.map(|stream| stream.0.0.queued() > data.len() / 4), [true, true, false, true]);
        assert!(read_all(&pipe) == (data, Err(ErrorKind::WouldBlock)));
        pipe.close();
        assert_eq!((read_all(&pipe).1, asked.0.load(Relaxed)), (Ok(0), 1));
    }

    #[test]
    fn a_stream_with_a_backlog_is_passed_over() {
        let (pipe, streams, _) = striped();
        streams[1].try_write(&[IoSlice::new(&vec![0; 5 * STRIPE])]).unwrap();
        (0..6).for_each(|_| assert_eq!(pipe.write(&[IoSlice::new(&vec![0; STRIPE])]).unwrap(), STRIPE));
        assert_eq!(streams.map(|stream| stream.0.0.queued() / STRIPE), [2, 5, 2, 2]);
    }

    #[test]
    fn small_writes_ask_for_no_streams() {
        let (pipe, _, asked) = striped();
        (0..1000).for_each(|_| assert_eq!(pipe.write(&[IoSlice::new(&[0; 4096])]).unwrap(), 4096));
        assert_eq!(asked.0.load(Relaxed), 0);
    }

    #[test]
    fn a_move_wakes_sleepers_and_a_stream_that_was_left_can_still_fail_the_pipe() {
        let ((pipe, streams, _), woken) = (striped(), Arc::<Count>::default());
        for ready in [Readiness::Readable, Readiness::Writable] {
            pipe.wake_when(ready, &Arc::clone(&woken).into());
        }
        pipe.write(&[IoSlice::new(&vec![0; STRIPE])]).unwrap();
        assert_eq!((read_all(&pipe).0.len(), woken.0.load(Relaxed)), (STRIPE, 2));
        streams[0].0.1.store(true, Relaxed);
        assert_eq!(read_all(&pipe).1, Err(ErrorKind::InvalidData));
    }

    #[test]
    fn an_empty_segment_or_an_unknown_stream_is_an_error() {
        for header in [[0, 0, 0, 0], [1, 0, 0, STREAMS as u8]] {
            let (pipe, streams, _) = striped();
            streams[0].try_write(&[IoSlice::new(&header), IoSlice::new(&[7])]).unwrap();
            assert_eq!(read_all(&pipe), (Vec::new(), Err(ErrorKind::InvalidData)));
        }
    }
}
