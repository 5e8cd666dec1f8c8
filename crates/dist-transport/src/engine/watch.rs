//! The monitor's thread: it reads notices, sends and expects heartbeats, and tends links that no caller is using.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::endpoint::{Endpoint, Lane};
use super::failure::{Cause, Failure, Scope};
use super::monitor::{Control, MAX_NOTICE, Monitor};
use super::notice::Notice;
use crate::carrier::Broken;
use crate::carrier::pipe::{Readiness, ready};
use crate::launcher::Report;
use crate::wire::Wire;

/// Heartbeats in one heartbeat timeout.
pub(crate) const BEATS: u32 = 8;
/// How long a broken link waits for the control lane to say why, before it is the reason itself.
const VERDICT_TIME: Duration = Duration::from_millis(700);

/// Each round looks at every peer, and each peer's heartbeat may start one. In a large job the thread therefore rests
/// between rounds, so that they take a fixed share of a core and not one that grows with the square of the job.
const REST_PER_PEER: Duration = Duration::from_micros(1);

/// The thread's own state.
pub(super) struct Watch {
    monitor: Arc<Monitor>,
    endpoint: Arc<Endpoint>,
    peers: Vec<Watched>,
    /// Broken links that have no explanation yet: when to stop waiting for one, the peer and the lane.
    suspects: BTreeSet<(Instant, usize, usize)>,
    has_stood_down: bool,
    /// No peer has been heard since all were found silent.
    is_alone: bool,
    /// When this rank last woke from a freeze that was long enough to put it out.
    thawed_at: Option<Instant>,
}

struct Watched {
    unread: Vec<u8>,
    heard_at: Instant,
    /// Its control pipe is still read.
    open: bool,
    /// It is retired, and its pipe and links are gone.
    is_freed: bool,
}

impl Watch {
    pub(super) fn new(monitor: Arc<Monitor>, endpoint: Arc<Endpoint>) -> Self {
        Self {
            peers: Vec::new(),
            monitor,
            endpoint,
            suspects: BTreeSet::new(),
            has_stood_down: false,
            is_alone: false,
            thawed_at: None,
        }
    }

    pub(super) fn run(mut self) {
        let chores = Arc::clone(&self.monitor.chores);
        let ticker = crate::process::clock::Ticker::new();
        let mut listener = chores.signal.listen();
        let interval = self.endpoint.config.heartbeat_timeout / BEATS;
        let (mut next_beat, mut meant_to_wake) = (Instant::now() + interval, Instant::now());
        loop {
            if meant_to_wake.elapsed() > self.endpoint.config.heartbeat_timeout {
                self.thawed_at = Some(Instant::now());
            }
            self.follow_generation();
            for peer in 0..self.peers.len() {
                let due = chores.due[peer].iter().enumerate();
                for (index, _) in due.filter(|(_, due)| due.load(SeqCst) && due.swap(false, SeqCst)) {
                    match index {
                        0 => self.serve(peer),
                        lane => self.tend(peer, Lane::ALL[lane - 1]),
                    }
                }
            }
            let now = Instant::now();
            // Time in which this thread could not run, as in a job stopped with Ctrl-Z, is not the peers' silence.
            let overslept = now.saturating_duration_since(meant_to_wake);
            if overslept > interval {
                self.peers.iter_mut().for_each(|peer| peer.heard_at = now.min(peer.heard_at + overslept));
            }
            if now >= next_beat {
                next_beat = now + interval;
                self.expected().for_each(|peer| self.endpoint.tell(peer, &Notice::Heartbeat {}));
            }
            if self.endpoint.is_lost(self.endpoint.rank()) && !std::mem::replace(&mut self.has_stood_down, true) {
                self.monitor.dialer.lock().iter_mut().for_each(|dialer| dialer.stand_down());
            }
            let next_verdict = self.judge(now, interval);
            let stop_by = *self.monitor.stop_by.lock();
            if stop_by.is_some_and(|stop_by| now >= stop_by || self.expected().next().is_none()) {
                return;
            }
            meant_to_wake = [next_verdict, stop_by].into_iter().flatten().fold(next_beat, Instant::min);
            if self.endpoint.is_large() {
                std::thread::sleep(REST_PER_PEER * self.peers.len() as u32);
            }
            listener.sleep(Some(meant_to_wake.min(now + crate::process::clock::TICK)));
            ticker.tick();
        }
    }

    /// Starts to watch newcomers, and frees what retired peers held.
    fn follow_generation(&mut self) {
        for peer in self.endpoint.ranks().skip(self.peers.len()) {
            // Ranks that were gone before this one joined hold nothing.
            let is_freed = peer < self.endpoint.rank()
                && self.endpoint.is_retired(peer)
                && self.monitor.wires[peer].lock().pipe.is_none();
            let open = peer != self.endpoint.rank() && !is_freed;
            self.peers.push(Watched { unread: Vec::new(), heard_at: Instant::now(), open, is_freed });
        }
        for peer in 0..self.peers.len() {
            // What a peer sent before its goodbye is still owed to the groups that it was in.
            if !self.peers[peer].is_freed
                && self.endpoint.is_retired(peer)
                && (self.endpoint.is_lost(peer) || !self.peers[peer].open)
            {
                self.peers[peer] = Watched { unread: Vec::new(), open: false, is_freed: true, ..self.peers[peer] };
                let control = std::mem::take(&mut *self.monitor.wires[peer].lock());
                control.close();
                if self.endpoint.peers[peer].farewell.get().is_none() {
                    Report::Out { rank: peer }.send(&self.endpoint.config);
                }
                Lane::ALL.into_iter().for_each(|lane| self.endpoint.link(peer, lane).retire());
            }
        }
    }

    /// The peers that are still part of the job. For a rank that is out there are none, so its heartbeats end.
    fn expected(&self) -> impl Iterator<Item = usize> {
        let peers = if self.has_stood_down { 0 } else { self.peers.len() };
        (0..peers).filter(|&peer| self.peers[peer].open && self.endpoint.is_present(peer))
    }

    /// Writes to and reads from a peer's control pipe.
    fn serve(&mut self, peer: usize) {
        let mut buffer = [0; 8192];
        let mut control = self.monitor.wires[peer].lock();
        control.flush();
        let Control { pipe: Some((pipe, waker)), .. } = &*control else { return };
        if !self.peers[peer].open {
            return;
        }
        let read = ready(pipe.try_read(&mut buffer));
        if matches!(read, Ok(None | Some(1..))) {
            pipe.wake_when(Readiness::Readable, waker);
        }
        drop(control);
        let end = match read {
            Ok(None) => None,
            Ok(Some(0)) | Err(_) => {
                // While this rank was frozen its pipe may have filled up, and the peer died with more to say.
                let has_just_thawed = self.thawed_at.is_some_and(|thawed_at| thawed_at.elapsed() < VERDICT_TIME);
                self.endpoint.peers[peer]
                    .is_drained
                    .store(self.peers[peer].unread.is_empty() && !has_just_thawed, SeqCst);
                Some("its connection closed without a goodbye, so it was killed or it crashed")
            }
            Ok(Some(count)) => self.take_bytes(peer, &buffer[..count.min(buffer.len())]).err(),
        };
        if let Some(reason) = end {
            self.peers[peer].open = false;
            self.lose(Failure::lost(peer, reason));
            self.monitor.chores.signal.notify();
        }
    }

    fn take_bytes(&mut self, peer: usize, bytes: &[u8]) -> Result<(), &'static str> {
        const GARBLED: &str = "it sent a notice that makes no sense";
        (self.peers[peer].heard_at, self.is_alone) = (Instant::now(), false);
        let mut unread = std::mem::take(&mut self.peers[peer].unread);
        unread.extend_from_slice(bytes);
        let mut rest = &unread[..];
        while let Some((len, body)) = rest.split_first_chunk() {
            let len = u32::from_le_bytes(*len) as usize;
            if len > MAX_NOTICE {
                return Err(GARBLED);
            }
            let Some((notice, after)) = body.split_at_checked(len) else { break };
            self.hear(peer, Notice::decode(notice).ok_or(GARBLED)?);
            rest = after;
        }
        unread.drain(..unread.len() - rest.len());
        self.peers[peer].unread = unread;
        Ok(())
    }

    fn hear(&mut self, peer: usize, notice: Notice) {
        let is_first = || self.endpoint.troubles.lock().recent_failures().is_empty();
        match notice {
            _ if !self.endpoint.heeds(peer, &notice) => {}
            // Passed on, so that if this rank now dies of it, no peer learns of that death before its cause.
            Notice::Failed { failure } if is_first() => self.endpoint.declare(failure),
            Notice::Goodbye { .. } => {
                self.endpoint.hear(peer, notice);
                self.release(peer);
            }
            _ => self.endpoint.hear(peer, notice),
        }
    }

    fn tend(&mut self, peer: usize, lane: Lane) {
        let Some(link) = self.endpoint.existing_link(peer, lane) else { return };
        let broken = link.tend();
        if !self.endpoint.is_present(peer) {
            return self.release(peer);
        }
        let wait = match broken {
            Some(Broken::Garbled(_) | Broken::Unusable(_) | Broken::Flooded(_)) => Duration::ZERO,
            Some(_) => VERDICT_TIME,
            None => return,
        };
        if !self.suspects.iter().any(|suspect| (suspect.1, suspect.2) == (peer, lane as usize)) {
            self.suspects.insert((Instant::now() + wait, peer, lane as usize));
        }
    }

    /// Once all that a leaving peer sent has been read, closes the control pipe, which lets it go.
    fn release(&self, peer: usize) {
        let Some(farewell) = self.endpoint.peers[peer].farewell.get() else { return };
        let has_ended = |lane: Lane| !farewell.lanes[lane as usize] || self.endpoint.link(peer, lane).has_ended();
        // Rank 0 writes the timeline, so it is kept for the others' last events.
        let keeps_timeline = peer == 0 && self.endpoint.timeline.is_some();
        if Lane::ALL.into_iter().all(has_ended) && !keeps_timeline {
            self.monitor.wires[peer].lock().close();
        }
    }

    /// Gives up on peers that are silent or whose links broke. Gives when to look again.
    fn judge(&mut self, now: Instant, interval: Duration) -> Option<Instant> {
        while let Some(&(_, peer, lane)) = self.suspects.first().filter(|suspect| suspect.0 <= now) {
            self.suspects.pop_first();
            let failure = match self.endpoint.link(peer, Lane::ALL[lane]).tend() {
                Some(Broken::Unopened(reason)) => {
                    Failure { scope: Scope::Rank { rank: peer }, cause: Cause::Unreachable { rank: peer, reason } }
                }
                Some(Broken::Unusable(reason)) => Failure::lost(
                    self.endpoint.rank(),
                    format!("it could not set up its link to rank {peer}: {reason}"),
                ),
                broken => Failure::lost(peer, broken.unwrap_or(Broken::Closed).to_string()),
            };
            self.lose(failure);
        }
        // The last heartbeat came up to an interval before the silence began.
        let timeout = self.endpoint.config.heartbeat_timeout;
        let allowed = timeout + interval.min(Duration::from_millis(500));
        let silence = |peer: &usize| now.saturating_duration_since(self.peers[*peer].heard_at);
        let is_alone =
            self.is_alone || self.expected().count() > 1 && self.expected().all(|peer| silence(&peer) > 2 * interval);
        self.is_alone = is_alone;
        while let Some(peer) = self.expected().filter(|peer| silence(peer) >= allowed).max_by_key(silence) {
            let hint = if is_alone { "; so is every other rank, so the fault may be at this end" } else { "" };
            let reason =
                format!("it has been silent for {timeout:?} (DIST_HEARTBEAT_TIMEOUT): frozen, or cut off{hint}");
            if !self.lose(Failure::lost(peer, reason)) {
                return None;
            }
        }
        let next_silence = self.expected().map(|peer| self.peers[peer].heard_at + allowed).min();
        next_silence.into_iter().chain(self.suspects.first().map(|suspect| suspect.0)).min()
    }

    /// Gives whether the peer now counts as lost. It does not if it or this rank has left.
    fn lose(&self, failure: Failure) -> bool {
        let Scope::Rank { rank: peer } = failure.scope else { return false };
        if self.endpoint.is_present(peer) && !self.endpoint.has_left() {
            // If the network comes back, word from a rank that heard nobody must not put all the others out.
            match self.is_alone || self.endpoint.is_lost(self.endpoint.rank()) {
                true => self.endpoint.record(failure),
                false => self.endpoint.declare(failure),
            }
        }
        self.endpoint.is_lost(peer)
    }
}
