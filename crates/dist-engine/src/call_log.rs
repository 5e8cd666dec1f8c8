//! The always-on record of each channel's last calls, from which mismatches and timeouts are explained.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::link::flow::ByChannel;

/// How many calls a record holds.
const KEPT: u64 = 256;
/// The most calls that a rank may make without knowing that all agree. Being below `KEPT`, it keeps the first call
/// on which two ranks differ in both of their records.
pub(crate) const MAX_UNCONFIRMED: u64 = 128;
/// How many closed channels are remembered, to answer ranks that still use them.
const CLOSED_KEPT: usize = 64;
/// How many tails are held for channels that this rank has not opened yet.
const EARLY_KEPT: usize = 4096;

/// All that ranks must agree on about one collective call, packed by the crate that makes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature(pub [u64; 3]);

impl Signature {
    pub(crate) const REFUSED: Self = Self([u64::MAX; 3]);
}

/// The calls on one channel that its rank does not know all others to have made alike.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tail {
    pub channel: u64,
    pub calls: u64,
    /// The signatures of the last calls, ending with number `calls`.
    pub last: Vec<Signature>,
}

impl Tail {
    pub(crate) fn signature(&self, number: u64) -> Option<Signature> {
        self.last.iter().rev().nth(usize::try_from(self.calls.checked_sub(number)?).ok()?).copied()
    }

    /// The first call that both hold and that differs: its number, this signature and the other.
    pub(crate) fn first_difference(&self, other: &Self) -> Option<(u64, Signature, Signature)> {
        let first = (self.calls + 1).saturating_sub(self.last.len() as u64);
        (first..=self.calls)
            .filter_map(|number| Some((number, self.signature(number)?, other.signature(number)?)))
            .find(|(_, ours, theirs)| ours != theirs)
    }
}

/// What a peer has said about a channel.
#[derive(Clone)]
pub(crate) struct PeerTail {
    pub peer: usize,
    pub tail: Tail,
    pub closed_after: Option<u32>,
}

/// Tells living threads apart, in one instruction. Never 0.
#[inline]
pub(crate) fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// Written by the channel's one caller without a lock, and read by any thread.
pub(crate) struct CallLog {
    pub channel: u64,
    /// `None` for a channel without collective calls.
    describe: Option<fn(Signature) -> String>,
    calls: AtomicU64,
    /// The last call that all ranks are known to have made alike.
    confirmed: AtomicU64,
    /// Each call's signature and stamp, by its number modulo `KEPT`.
    entries: Box<[[AtomicU64; 4]]>,
    /// The thread that last made a call, or else opened the channel.
    user: AtomicUsize,
    peer_tail: Mutex<Vec<PeerTail>>,
    has_peer_tail: AtomicBool,
}

impl CallLog {
    pub(crate) fn new(channel: u64, describe: Option<fn(Signature) -> String>) -> Self {
        let entries = (0..if describe.is_some() { KEPT } else { 0 }).map(|_| Default::default()).collect();
        let (calls, confirmed, peer_tail, has_peer_tail) = Default::default();
        Self { channel, describe, calls, confirmed, entries, user: this_thread().into(), peer_tail, has_peer_tail }
    }

    pub(crate) fn user(&self) -> usize {
        self.user.load(Relaxed)
    }

    pub(crate) fn is_collective(&self) -> bool {
        self.describe.is_some()
    }

    #[inline]
    pub(crate) fn push(&self, number: u64, signature: Signature, stamp: u64) {
        let [a, b, c] = signature.0;
        // Pairs with the fence in `entry`: a reader that sees any of these words also sees the count before them.
        fence(Release);
        for (word, value) in self.entries[(number % KEPT) as usize].iter().zip([a, b, c, stamp]) {
            word.store(value, Relaxed);
        }
        self.user.store(this_thread(), Relaxed);
        self.calls.store(number, Release);
    }

    /// Counts a call on a channel that keeps no entries.
    #[inline]
    pub(crate) fn count_call(&self) {
        self.user.store(this_thread(), Relaxed);
        self.calls.fetch_add(1, Relaxed);
    }

    #[inline]
    pub(crate) fn confirm(&self, number: u64) {
        self.confirmed.store(number, Relaxed);
    }

    #[inline]
    pub(crate) fn confirmed(&self) -> u64 {
        self.confirmed.load(Relaxed)
    }

    pub(crate) fn calls(&self) -> u64 {
        self.calls.load(Acquire)
    }

    /// A call's signature and stamp, if it has been made and not yet overwritten.
    pub(crate) fn entry(&self, number: u64) -> Option<(Signature, u64)> {
        let words = self.entries.get((number % KEPT) as usize).filter(|_| (1..=self.calls()).contains(&number))?;
        let [a, b, c, stamp] = words.each_ref().map(|word| word.load(Relaxed));
        fence(Acquire);
        (self.calls() + 1 < number + KEPT).then_some((Signature([a, b, c]), stamp))
    }

    pub(crate) fn tail(&self) -> Tail {
        let (confirmed, calls) = (self.confirmed(), self.calls());
        let newest_first = (confirmed + 1..=calls).rev().map_while(|number| self.entry(number));
        let mut last: Vec<Signature> = newest_first.map(|(signature, _)| signature).collect();
        last.reverse();
        Tail { channel: self.channel, calls, last }
    }

    pub(crate) fn describe(&self, signature: Signature) -> String {
        match self.describe {
            Some(describe) if signature != Signature::REFUSED => describe(signature),
            _ => "a call that it refused for its arguments".to_owned(),
        }
    }

    /// As `call 7, barrier`.
    pub(crate) fn describe_call(&self, number: u64) -> String {
        match self.entry(number) {
            Some((signature, _)) => format!("call {number}, {}", self.describe(signature)),
            None => format!("call {number}"),
        }
    }

    pub(crate) fn add_peer_tail(&self, peer_tail: PeerTail) {
        let mut all = self.peer_tail.lock();
        all.retain(|earlier| earlier.peer != peer_tail.peer);
        all.push(peer_tail);
        self.has_peer_tail.store(true, Release);
    }

    pub(crate) fn peer_tail(&self, peer: usize) -> Option<PeerTail> {
        if !self.has_peer_tail.load(Acquire) {
            return None;
        }
        self.peer_tail.lock().iter().find(|peer_tail| peer_tail.peer == peer).cloned()
    }
}

/// The records of all of a rank's channels.
#[derive(Default)]
pub(crate) struct CallLogs {
    open: ByChannel<Arc<CallLog>>,
    closed: VecDeque<Closed>,
    closed_count: usize,
    calls_on_closed: u64,
    early: VecDeque<PeerTail>,
}

pub(crate) struct Closed {
    pub tail: Tail,
    /// By peer, the cost of what was sent to it.
    pub sent: Vec<(usize, u32)>,
}

impl Closed {
    pub(crate) fn sent_to(&self, peer: usize) -> u32 {
        self.sent.iter().find(|(to, _)| *to == peer).map_or(0, |(_, cost)| *cost)
    }
}

impl CallLogs {
    pub(crate) fn open(&mut self, call_log: &Arc<CallLog>) {
        self.early.retain(|peer_tail| {
            let is_for_it = peer_tail.tail.channel == call_log.channel;
            if is_for_it {
                call_log.add_peer_tail(peer_tail.clone());
            }
            !is_for_it
        });
        self.open.insert(call_log.channel, Arc::clone(call_log));
    }

    /// Gives how many channels have been closed so far.
    pub(crate) fn close(&mut self, closed: Closed) -> usize {
        self.open.remove(&closed.tail.channel);
        self.calls_on_closed += closed.tail.calls;
        self.closed.push_back(closed);
        self.closed.drain(..self.closed.len().saturating_sub(CLOSED_KEPT));
        self.closed_count += 1;
        self.closed_count
    }

    pub(crate) fn get(&self, channel: u64) -> Option<&Arc<CallLog>> {
        self.open.get(&channel)
    }

    pub(crate) fn get_closed(&self, channel: u64) -> Option<&Closed> {
        self.closed.iter().find(|closed| closed.tail.channel == channel)
    }

    pub(crate) fn add_peer_tail(&mut self, peer_tail: PeerTail) {
        if let Some(call_log) = self.get(peer_tail.tail.channel) {
            call_log.add_peer_tail(peer_tail);
        } else if peer_tail.closed_after.is_some() && self.get_closed(peer_tail.tail.channel).is_none() {
            if self.early.len() == EARLY_KEPT {
                self.early.pop_front();
            }
            self.early.push_back(peer_tail);
        }
    }

    /// The tail of every channel that is remembered, and whether that is all there have been.
    pub(crate) fn tails(&self) -> (Vec<Tail>, bool) {
        let open = self.open.values().map(|call_log| call_log.tail());
        let mut tails = Vec::from_iter(open.chain(self.closed.iter().map(|closed| closed.tail.clone())));
        tails.sort_unstable_by_key(|tail| tail.channel);
        (tails, self.closed_count <= CLOSED_KEPT)
    }

    /// The calls on all open channels of collective calls.
    pub(crate) fn collective_calls(&self) -> u64 {
        self.open.values().filter(|call_log| call_log.is_collective()).map(|call_log| call_log.calls()).sum()
    }

    pub(crate) fn calls(&self) -> u64 {
        self.calls_on_closed + self.open.values().map(|call_log| call_log.calls()).sum::<u64>()
    }
}
