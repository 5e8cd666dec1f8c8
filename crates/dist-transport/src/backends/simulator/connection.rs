//! Simulated connections, which behave as those of TCP do but are never full.

use std::io::{self, ErrorKind, IoSlice};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;

use dist_engine::carrier::pipe::{ByteQueue, Pipe, Readiness};

use super::Network;

/// One of the three connections between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Connection {
    /// Heartbeats, failures, goodbyes and regrouping.
    Control,
    /// Collectives, sends and receives.
    Bulk,
    /// Calls and replies.
    Rpc,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key {
    /// The lower first.
    pub ranks: [usize; 2],
    pub connection: Connection,
}

impl Key {
    pub(super) fn new(a: usize, b: usize, connection: Connection) -> Self {
        Self { ranks: [a.min(b), a.max(b)], connection }
    }
}

pub(super) struct Queues {
    key: Key,
    /// What each of the key's ranks has written.
    written: [ByteQueue; 2],
}

impl Queues {
    fn close(&self) {
        self.written.iter().for_each(ByteQueue::close);
    }
}

impl Network {
    /// The end that `rank` has of a connection. Each rank takes its end once.
    pub(super) fn pipe(self: &Arc<Self>, rank: usize, peer: usize, connection: Connection) -> Box<dyn Pipe> {
        let (key, mut half_open) = (Key::new(rank, peer, connection), self.half_open.lock());
        let queues = half_open.remove(&key).unwrap_or_else(|| {
            let queues = Arc::new(Queues { key, written: Default::default() });
            half_open.insert(key, Arc::clone(&queues));
            key.ranks.iter().for_each(|&end| self.ranks[end].connections.lock().push(Arc::clone(&queues)));
            if self.has_ended(rank) || self.has_ended(peer) {
                queues.close();
            }
            queues
        });
        Box::new(SimulatedPipe { network: Arc::clone(self), queues, side: usize::from(rank > peer) })
    }

    /// A process is gone, and with it whatever it had written to a connection that is stalled.
    pub(super) fn end_process(&self, rank: usize) {
        self.ranks[rank].has_ended.store(true, SeqCst);
        let connections = std::mem::take(&mut *self.ranks[rank].connections.lock());
        for queues in connections {
            self.reset_if_stalled(queues.key);
            queues.close();
        }
        self.scheduler.wake(rank);
    }

    /// Wakes those who wait to read a connection that has been reset.
    pub(super) fn wake_readers(&self, key: Key) {
        let connections = self.ranks[key.ranks[0]].connections.lock();
        connections.iter().filter(|queues| queues.key == key).for_each(|queues| queues.close());
    }
}

struct SimulatedPipe {
    network: Arc<Network>,
    queues: Arc<Queues>,
    side: usize,
}

impl SimulatedPipe {
    fn check(&self, ready: Readiness, waker: Option<&Waker>) -> io::Result<()> {
        self.network.check_connection(self.queues.key, self.queues.key.ranks[self.side], ready, waker)
    }
}

impl Pipe for SimulatedPipe {
    fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.check(Readiness::Writable, None)?;
        self.network.before_write(self.queues.key.ranks[self.side], self.queues.key.connection);
        self.check(Readiness::Writable, None)?;
        Ok(self.queues.written[self.side].push(parts))
    }

    fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.check(Readiness::Readable, None)?;
        self.queues.written[1 - self.side].pop(buffer)
    }

    fn wake_when(&self, ready: Readiness, waker: &Waker) {
        match (self.check(ready, Some(waker)), ready) {
            (Err(error), _) if error.kind() == ErrorKind::WouldBlock => {}
            (Ok(()), Readiness::Readable) => self.queues.written[1 - self.side].wake_when_readable(waker),
            _ => waker.wake_by_ref(),
        }
    }

    fn close(&self) {
        self.queues.written[self.side].close();
    }
}
