//! Moves pieces between the mailbox and each peer's outbox and inbox.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use dist_core::process::clock;
use dist_engine::{Group, Mailbox, Table};
use dist_transport::TransportError;
use parking_lot::Mutex;

use crate::link::wire::{self, Head, Note, TAG};
use crate::link::{Event, Inbox, Outbox, Outgoing, Spare};
use crate::{RpcError, RpcOptions};

/// How much moves to or from one peer before the others, and other threads, get their turn.
const TURN_BYTES: usize = 256 << 10;
const TURN_PIECES: usize = 64;
/// A caller's next calls wait while more than this, or than one largest message, waits to go back to it.
const MIN_REPLY_BACKLOG: usize = 64 << 20;

pub(super) struct Links {
    pub(super) mailbox: Mailbox,
    group: Group,
    peers: Table<OnceLock<Peer>>,
    /// Locked under the state, or alone.
    inbound: Mutex<Inbound>,
    pub(super) spare: Arc<Spare>,
    max_message_bytes: usize,
    congestion_changed: AtomicBool,
    interrupts: AtomicU64,
}

struct Peer {
    outbox: Mutex<Outbox>,
    /// These mirror the outbox, so that a poll need not lock it.
    backlogged: AtomicBool,
    congested: AtomicBool,
    /// A piece has come from it, and something for it has been thrown away.
    heard: AtomicBool,
    dropped: AtomicBool,
}

struct Inbound {
    /// The peers that are not gone.
    sources: Vec<Source>,
    /// The ranks below this have been among those.
    ranks: usize,
    /// In order of arrival, whichever thread polled.
    events: Vec<(usize, Event)>,
}

struct Source {
    rank: usize,
    inbox: Inbox,
}

impl Links {
    pub(super) fn new(group: &Group, options: &RpcOptions) -> Self {
        Self {
            mailbox: if options.elastic { group.job_mailbox() } else { group.mailbox() },
            group: group.clone(),
            peers: Table::new(group.size()),
            inbound: Mutex::new(Inbound { sources: Vec::new(), ranks: 0, events: Vec::new() }),
            spare: Arc::default(),
            max_message_bytes: options.max_message_bytes,
            congestion_changed: AtomicBool::new(false),
            interrupts: AtomicU64::new(0),
        }
    }

    fn peer(&self, rank: usize) -> &Peer {
        self.peers[rank].get_or_init(|| Peer {
            outbox: Mutex::new(Outbox::new(self.group.max_piece())),
            backlogged: AtomicBool::new(false),
            congested: AtomicBool::new(false),
            heard: AtomicBool::new(false),
            dropped: AtomicBool::new(false),
        })
    }

    /// Sends what fits at once, and tells whether nothing is left over.
    pub(super) fn send(&self, to: usize, head: &Head<'_>, payload: Outgoing<'_>) -> bool {
        // Any large copy is made before the outbox is locked.
        let payload = if wire::is_streamed(&payload) { payload.into_static() } else { payload };
        self.with_outbox(to, |outbox| {
            outbox.push(head, payload);
            self.pump(to, outbox);
            outbox.is_empty()
        })
    }

    pub(super) fn send_note(&self, to: usize, note: &Note) -> bool {
        self.with_outbox(to, |outbox| {
            outbox.push_note(note);
            self.pump(to, outbox);
            outbox.is_empty()
        })
    }

    /// Leaves a message for the next poll or flush, to share a piece with others.
    pub(super) fn queue(&self, to: usize, head: &Head<'_>, payload: Outgoing<'_>) {
        self.with_outbox(to, |outbox| outbox.push(head, payload));
    }

    pub(super) fn has_backlog(&self) -> bool {
        self.backlogged().next().is_some()
    }

    /// The peers for which something waits to leave.
    pub(super) fn backlogged(&self) -> impl Iterator<Item = usize> {
        let is_backlogged = |peer: &Peer| peer.backlogged.load(Ordering::Acquire);
        (0..self.mailbox.size()).filter(move |&to| self.peers[to].get().is_some_and(is_backlogged))
    }

    pub(super) fn has_heard(&self, peer: usize) -> bool {
        self.peer(peer).heard.load(Ordering::Relaxed)
    }

    pub(super) fn has_dropped(&self, peer: usize) -> bool {
        self.peer(peer).dropped.load(Ordering::Relaxed)
    }

    /// Sends a turn's worth to each peer, and tells whether anything left.
    pub(super) fn flush(&self) -> bool {
        self.backlogged().fold(false, |moved, to| self.with_outbox(to, |outbox| self.pump(to, outbox)) | moved)
    }

    /// Sends until `is_done` or the deadline, beside whichever thread drives.
    pub(super) fn flush_until(&self, deadline: Instant, is_done: impl Fn() -> bool) {
        while !is_done() && clock::now() < deadline {
            // The driver may send the last piece, which need not wake this thread.
            let until = deadline.min(clock::now() + Duration::from_millis(1));
            self.mailbox.wait(Some(until), || (self.flush() || is_done()).then_some(()));
        }
    }

    fn with_outbox<T>(&self, to: usize, work: impl FnOnce(&mut Outbox) -> T) -> T {
        let peer = self.peer(to);
        let mut outbox = peer.outbox.lock();
        let result = work(&mut outbox);
        if outbox.is_empty() && self.group.is_in_large_job() {
            outbox.clear();
        }
        peer.backlogged.store(!outbox.is_empty(), Ordering::Release);
        let congested = outbox.streamed_replies() > self.max_message_bytes.max(MIN_REPLY_BACKLOG);
        if congested != peer.congested.load(Ordering::Relaxed) {
            peer.congested.store(congested, Ordering::Relaxed);
            self.congestion_changed.store(true, Ordering::Release);
        }
        result
    }

    /// Tells, if that has changed, for each peer whether more replies wait to go to it than should.
    pub(super) fn take_congestion(&self, ranks: usize, mut apply: impl FnMut(usize, bool)) {
        if self.congestion_changed.load(Ordering::Relaxed) && self.congestion_changed.swap(false, Ordering::Acquire) {
            (0..ranks).for_each(|rank| apply(rank, self.peer(rank).congested.load(Ordering::Relaxed)));
        }
    }

    fn pump(&self, to: usize, outbox: &mut Outbox) -> bool {
        for sent in 0..TURN_BYTES.div_ceil(self.group.max_piece()) {
            match outbox.send_one(|parts| self.mailbox.try_send(to, TAG, parts)) {
                Ok(true) => {}
                Ok(false) => return sent > 0,
                // The loss is reported from the receiving side, after what the peer had sent.
                Err(_) => self.discard(to, outbox),
            }
        }
        true
    }

    fn discard(&self, to: usize, outbox: &mut Outbox) {
        self.peer(to).dropped.fetch_or(!outbox.is_empty(), Ordering::Relaxed);
        outbox.clear();
    }

    /// Moves pieces both ways, and tells whether anything happened.
    pub(super) fn poll(&self) -> bool {
        let mut moved = self.flush();
        let Inbound { sources, ranks, events } = &mut *self.inbound.lock();
        for rank in *ranks..self.mailbox.size() {
            let inbox = Inbox::new(self.max_message_bytes, Arc::clone(&self.spare));
            sources.extend((rank != self.mailbox.rank()).then_some(Source { rank, inbox }));
            (*ranks, moved) = (rank + 1, true);
        }
        sources.retain_mut(|source| {
            let from = source.rank;
            let received = self.receive(source, |event| events.push((from, event)));
            received.map(|any| moved |= any).map_err(|error| events.push((from, Event::Gone(error)))).is_ok()
        });
        moved || !events.is_empty()
    }

    fn receive(&self, source: &mut Source, mut emit: impl FnMut(Event)) -> Result<bool, RpcError> {
        let (mut pieces, mut bytes, mut accepted) = (0, 0, Ok(()));
        while pieces < TURN_PIECES && bytes < TURN_BYTES {
            let take = |tag, piece: &[u8]| {
                bytes += piece.len();
                accepted = source.inbox.accept(tag, piece, &mut emit);
            };
            if !self.mailbox.try_recv(source.rank, take).map_err(|error| self.loss(source.rank, error))? {
                break;
            }
            if let Err(reason) = accepted {
                // The peer must hear of it, or its calls would wait for their deadlines.
                self.send_note(source.rank, &Note::Reject);
                return Err(RpcError::InvalidMessage {
                    rank: self.mailbox.job_rank(source.rank),
                    reason: reason.into(),
                });
            }
            self.peer(source.rank).heard.store(true, Ordering::Relaxed);
            pieces += 1;
        }
        Ok(pieces > 0)
    }

    /// Whatever a peer ended on, only an abort concerns the calls between other ranks.
    fn loss(&self, peer: usize, source: TransportError) -> RpcError {
        match source {
            TransportError::Aborted { .. } => RpcError::Transport(source),
            _ => RpcError::NoConnection { rank: self.mailbox.job_rank(peer), source },
        }
    }

    pub(super) fn take_events(&self, mut apply: impl FnMut(usize, Event)) {
        self.inbound.lock().events.drain(..).for_each(|(from, event)| apply(from, event));
    }

    pub(super) fn interrupts(&self) -> u64 {
        self.interrupts.load(Ordering::Acquire)
    }

    /// Ends the waits that began before this call.
    pub(super) fn interrupt(&self) {
        self.interrupts.fetch_add(1, Ordering::AcqRel);
        self.mailbox.wake();
    }

    /// Polls until something happens, `deadline` passes, or there have been more than that many `interrupts`.
    pub(super) fn wait(&self, deadline: Option<Instant>, interrupts: u64) {
        self.mailbox.wait(deadline, || (self.interrupts() != interrupts || self.poll()).then_some(()));
    }

    /// Polls until something happens or `deadline` passes, and tells whether anything left. What comes is thrown
    /// away: two ranks that close together must take each other's pieces.
    pub(super) fn drain(&self, deadline: Instant) -> bool {
        let sent = self.mailbox.wait(Some(deadline), || {
            let sent = self.flush();
            (self.poll() || sent || !self.has_backlog()).then_some(sent)
        });
        self.take_events(|_, _| {});
        sent == Some(true)
    }

    /// Tells the peers that nothing more will come.
    pub(super) fn close(&self) {
        self.mailbox.close();
        let mut inbound = self.inbound.lock();
        (inbound.sources, inbound.ranks) = (Vec::new(), usize::MAX);
        drop(inbound);
        (0..self.mailbox.size()).for_each(|to| self.with_outbox(to, |outbox| self.discard(to, outbox)));
    }
}
