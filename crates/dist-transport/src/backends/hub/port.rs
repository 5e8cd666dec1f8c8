//! One simulated rank's fabric.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;
use std::time::Duration;

use super::Hub;
use crate::agreement::View;
use crate::carrier::pipe::{ByteQueue, Pipe, Readiness};
use crate::carrier::{Carrier, Stream};
use crate::config::Config;
use crate::engine::{Application, Fabric, Lane, Notice};
use crate::net::Roster;

pub(super) struct Port {
    pub hub: Arc<Hub>,
    pub rank: usize,
}

impl Fabric for Port {
    fn open(&self, peer: usize, lane: Lane) {
        let mut opened = self.hub.opened.lock();
        if !opened.insert((self.rank.min(peer), self.rank.max(peer), lane)) {
            return;
        }
        let queues: [Arc<ByteQueue>; 2] = Default::default();
        // The peer's end first, so that it is there for whatever this end sends.
        for (end, (from, to)) in [(peer, self.rank), (self.rank, peer)].into_iter().enumerate() {
            let (outgoing, incoming) = (Arc::clone(&queues[end]), Arc::clone(&queues[1 - end]));
            let pipe = Box::new(SimulatedPipe { hub: Arc::clone(&self.hub), from, to, outgoing, incoming });
            if let Some(endpoint) = self.hub.endpoint(from) {
                endpoint.attach(to, lane, Ok(Carrier::Stream(Stream::new(pipe, endpoint.max_piece()))));
            }
        }
    }

    fn tell(&self, peer: usize, notice: &Notice) {
        let endpoint = self.hub.endpoint(peer).filter(|_| !self.hub.is_cut(self.rank, peer));
        if let Some(endpoint) = endpoint.filter(|endpoint| endpoint.heeds(self.rank, notice)) {
            endpoint.hear(self.rank, notice.clone());
        }
    }

    /// These pipes are never full, so no link needs tending.
    fn caretaker(&self, _: usize, _: Lane) -> Waker {
        Waker::noop().clone()
    }

    fn install(&self, view: &Arc<View>, roster: &Arc<Roster>) {
        self.hub.admit(self.rank, view, roster);
    }

    /// Notices arrive as they are sent, so there is never one left to hear.
    fn has_exited(&self, peer: usize, _: bool, _: u64) -> bool {
        self.hub.has_seen_exit(self.rank, peer)
    }

    fn exit_news_time(&self) -> Duration {
        Duration::from_millis(20)
    }

    fn contacts(&self) -> Vec<String> {
        Vec::new()
    }

    fn reapply(&self, _: &Config) -> Option<Application> {
        let (hub, beside) = (Arc::clone(&self.hub), self.hub.beside(self.rank));
        let is_alive = !hub.ranks[self.rank].has_crashed.load(SeqCst);
        is_alive.then(|| Box::new(move || hub.await_admission(hub.apply(beside))) as Application)
    }

    fn stop(&self, _: bool, _: usize) {
        self.hub.ranks[self.rank].has_stopped.store(true, SeqCst);
        (0..self.hub.count()).for_each(|watcher| self.hub.note_hang_up(watcher, self.rank));
    }
}

struct SimulatedPipe {
    hub: Arc<Hub>,
    from: usize,
    to: usize,
    outgoing: Arc<ByteQueue>,
    incoming: Arc<ByteQueue>,
}

impl Pipe for SimulatedPipe {
    fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.hub.before_piece(self.from);
        if self.hub.is_cut(self.from, self.to) {
            return Ok(parts.iter().map(|part| part.len()).sum());
        }
        Ok(self.outgoing.push(parts))
    }

    fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.incoming.pop(buffer)
    }

    fn wake_when(&self, ready: Readiness, waker: &Waker) {
        match ready {
            Readiness::Readable => self.incoming.wake_when_readable(waker),
            Readiness::Writable => waker.wake_by_ref(),
        }
    }

    fn close(&self) {
        self.outgoing.close();
    }
}
