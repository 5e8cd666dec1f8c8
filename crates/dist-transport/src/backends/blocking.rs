//! Pipes made out of a blocking send and receive.
//!
//! For each peer, one thread sends and one receives. They carry the pipes in turn, as chunks: a header of the pipe's
//! index and a little-endian `u32` length, then that many bytes. A length of 0 closes the pipe.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use dist_core::process::{clock, spawn_service};
use dist_engine::PIPES;
use dist_engine::carrier::pipe::{ByteQueue, Pipe, Readiness, ready};
use parking_lot::{Condvar, Mutex};

/// The most that one pipe sends before the others get a turn.
const CHUNK: usize = 64 << 10;
/// A peer that keeps to its credit never has this much unread on a pipe.
const MAX_UNREAD: usize = 1 << 30;
/// How long dropping the last pipe waits for the sending thread, so that a goodbye is out before the process ends.
const FLUSH_TIME: Duration = Duration::from_secs(1);

/// The least that a transport can be: see [`PipeBackend::from_blocking`](crate::PipeBackend::from_blocking).
///
/// Each `recv` has the length of the matching `send`, which is from 1 byte to 64 KiB, so both a stream and a queue of
/// messages will do. For each peer there is at most one `send` and one `recv` at a time, from different threads. An
/// error from either means that the peer is gone.
pub trait BlockingTransport: Send + Sync + 'static {
    /// Sends all of `data` to a rank.
    fn send(&self, data: &[u8], dst_rank: usize) -> io::Result<()>;
    /// Fills `dst` with the next bytes from a rank.
    fn recv(&self, dst: &mut [u8], src_rank: usize) -> io::Result<()>;
}

#[derive(Default)]
struct Queues {
    outgoing: [ByteQueue; PIPES],
    incoming: [ByteQueue; PIPES],
    sender_ended: (Mutex<bool>, Condvar),
}

/// Shared by the pipes to one peer.
struct Threads(Arc<Queues>);

pub(super) struct QueuedPipe(Arc<Threads>, usize);

pub(super) fn pipes(transport: impl BlockingTransport) -> impl FnMut(usize, usize) -> io::Result<QueuedPipe> {
    let transport: Arc<dyn BlockingTransport> = Arc::new(transport);
    let mut current = None;
    move |peer, index| {
        let threads = match current.take() {
            Some(threads) if index > 0 => threads,
            _ => Arc::new(Threads::start(&transport, peer)?),
        };
        Ok(QueuedPipe(Arc::clone(current.insert(threads)), index))
    }
}

impl Threads {
    fn start(transport: &Arc<dyn BlockingTransport>, peer: usize) -> io::Result<Self> {
        let threads = Self(Arc::default());
        let (queues, sender) = (Arc::clone(&threads.0), Arc::clone(transport));
        spawn_service("dist-pipe-send", move || {
            // The receiving thread meets a dead peer too, but only after that peer's last bytes.
            let _ = queues.send_all(&*sender, peer);
            queues.outgoing.iter().for_each(ByteQueue::close);
            *queues.sender_ended.0.lock() = true;
            queues.sender_ended.1.notify_all();
        })?;
        let (queues, receiver) = (Arc::clone(&threads.0), Arc::clone(transport));
        spawn_service("dist-pipe-recv", move || {
            let _ = queues.recv_all(&*receiver, peer);
            queues.incoming.iter().for_each(ByteQueue::close);
        })?;
        Ok(threads)
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.0.outgoing.iter().for_each(ByteQueue::close);
        let (ended, changed) = &self.0.sender_ended;
        clock::wait_for(changed, &mut ended.lock(), FLUSH_TIME, |ended| *ended);
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Queues {
    fn send_all(&self, transport: &dyn BlockingTransport, peer: usize) -> io::Result<()> {
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        let (mut chunk, mut open) = (vec![0; CHUNK], Vec::from_iter(0..PIPES));
        while !open.is_empty() {
            for index in open.clone() {
                let Some(len) = ready(self.outgoing[index].pop(&mut chunk))? else { continue };
                let [a, b, c, d] = (len as u32).to_le_bytes();
                transport.send(&[index as u8, a, b, c, d], peer)?;
                match len {
                    0 => open.retain(|&other| other != index),
                    _ => transport.send(&chunk[..len], peer)?,
                }
            }
            open.iter().for_each(|&index| self.outgoing[index].wake_when_readable(&waker));
            if !open.is_empty() {
                thread::park();
            }
        }
        Ok(())
    }

    fn recv_all(&self, transport: &dyn BlockingTransport, peer: usize) -> io::Result<()> {
        let (mut chunk, mut open) = (vec![0; CHUNK], PIPES);
        while open > 0 {
            let mut header = [0; 5];
            transport.recv(&mut header, peer)?;
            let [index, len @ ..] = header;
            let queue = self.incoming.get(usize::from(index)).filter(|queue| queue.queued() < MAX_UNREAD);
            match (queue, chunk.get_mut(..u32::from_le_bytes(len) as usize)) {
                (Some(queue), Some([])) => {
                    queue.close();
                    open -= 1;
                }
                (Some(queue), Some(bytes)) => {
                    transport.recv(bytes, peer)?;
                    queue.push(&[IoSlice::new(bytes)]);
                }
                _ => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
        Ok(())
    }
}

impl Pipe for QueuedPipe {
    fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(self.0.0.outgoing[self.1].push(parts))
    }

    fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.0.incoming[self.1].pop(buffer)
    }

    fn wake_when(&self, ready: Readiness, waker: &Waker) {
        match ready {
            Readiness::Readable => self.0.0.incoming[self.1].wake_when_readable(waker),
            Readiness::Writable => waker.wake_by_ref(),
        }
    }

    fn close(&self) {
        self.0.0.outgoing[self.1].close();
    }
}
