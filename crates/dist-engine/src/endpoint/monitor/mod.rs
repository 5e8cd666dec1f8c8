//! A rank's background work: it reads control messages, sends and expects heartbeats, and serves links that no caller
//! is using.
//!
//! This reads no clock and never sleeps. A real rank polls it on a thread, and the simulator under its own time.

mod exits;
mod links;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use dist_core::config::BEATS;
use dist_core::distrun::Report;

use self::exits::ExitWait;
use self::links::LinkWait;
use super::Endpoint;
use super::monitor_handle::MonitorTask;
use crate::control::Unread;
use crate::control::message::ControlMessage;
use crate::failure::Failure;
use crate::lane::Lane;

/// A poll that is later than this, or than a heartbeat's interval, shows that the rank did not run.
const LATE: Duration = Duration::from_millis(250);
/// How long rank 0 stays after its goodbye for the others' last events of the timeline.
const TIMELINE_TIME: Duration = Duration::from_secs(2);

/// How long a peer may go unheard. Its last heartbeat came up to an interval before its silence began.
pub fn longest_silence(heartbeat_timeout: Duration) -> Duration {
    heartbeat_timeout + (heartbeat_timeout / BEATS).min(Duration::from_millis(500))
}

pub struct Monitor {
    endpoint: Arc<Endpoint>,
    /// The driver's time, less `suspended`. All moments here are on this clock, but for `meant_to_wake`.
    now: Instant,
    /// Time in which this rank did not run, as in a job stopped with Ctrl-Z, is not its peers' fault.
    suspended: Duration,
    meant_to_wake: Instant,
    next_beat: Instant,
    /// No peer's silence is too long before this.
    next_silence: Instant,
    tasks: Vec<MonitorTask>,
    peers: Vec<PeerState>,
    /// Retired peers that still hold a pipe and links.
    retiring: Vec<usize>,
    link_waits: BTreeMap<(usize, Lane), LinkWait>,
    exit_wait: Option<ExitWait>,
    /// When this rank said goodbye.
    left_at: Option<Instant>,
    is_out: bool,
    /// No peer has been heard since all were found silent.
    is_alone: bool,
}

struct PeerState {
    unread: Unread,
    heard_at: Instant,
    /// Its control pipe is still read.
    is_open: bool,
    /// It has been given up or freed.
    is_done: bool,
    /// Its goodbye has been confirmed.
    is_confirmed: bool,
    /// The lanes on which all that it sent before its goodbye has come.
    has_ended: [bool; 2],
    is_retiring: bool,
}

impl Monitor {
    pub fn new(endpoint: Arc<Endpoint>, now: Instant) -> Self {
        endpoint.monitor.is_running.store(true, SeqCst);
        endpoint.monitor.add_task(MonitorTask::Generation);
        let next_beat = now + endpoint.config.heartbeat_timeout / BEATS;
        Self {
            endpoint,
            now,
            suspended: Duration::ZERO,
            meant_to_wake: now,
            next_beat,
            next_silence: next_beat,
            tasks: Vec::new(),
            peers: Vec::new(),
            retiring: Vec::new(),
            link_waits: BTreeMap::new(),
            exit_wait: None,
            left_at: None,
            is_out: false,
            is_alone: false,
        }
    }

    /// Does all that is due. Gives when to poll again at the latest, or `None` once the rank has left.
    pub fn poll(&mut self, time: Instant) -> Option<Instant> {
        let late = time.saturating_duration_since(self.meant_to_wake);
        if late > self.interval().min(LATE) {
            self.suspended += late;
        }
        self.now = time - self.suspended;
        let mut tasks = std::mem::take(&mut self.tasks);
        self.endpoint.monitor.take_tasks(&mut tasks);
        for task in tasks.drain(..) {
            match task {
                // A joiner's tasks are done when it is first watched.
                MonitorTask::Control { peer } | MonitorTask::Link { peer, .. } if peer >= self.peers.len() => {}
                MonitorTask::Control { peer } => self.serve(peer),
                MonitorTask::Link { peer, lane } => self.service(peer, lane),
                MonitorTask::Generation => self.follow_generation(),
                MonitorTask::AskForExits => self.ask_for_exits(),
                MonitorTask::Stop { linger: true } => {
                    self.left_at = Some(self.now);
                    (0..self.peers.len()).for_each(|peer| self.confirm_goodbye(peer));
                }
                MonitorTask::Stop { linger: false } => return None,
            }
        }
        self.tasks = tasks;
        if self.endpoint.is_lost(self.endpoint.rank()) && !std::mem::replace(&mut self.is_out, true) {
            self.endpoint.monitor.with_fabric(|fabric| fabric.stop_admitting());
        }
        if self.now >= self.next_beat.min(self.next_silence) {
            self.beat();
            self.check_silence();
        }
        let waits = [self.check_links(), self.check_exits()];
        self.free_retired();
        let end = self.left_at.map(|left_at| left_at + self.linger());
        if end.is_some_and(|end| self.now >= end) {
            return None;
        }
        let wake = waits.into_iter().chain([end]).flatten().fold(self.next_beat.min(self.next_silence), Instant::min);
        self.meant_to_wake = wake + self.suspended;
        Some(self.meant_to_wake)
    }

    /// Whether it waits for anything other than heartbeats.
    pub fn has_deadline(&self) -> bool {
        self.left_at.is_some() || self.exit_wait.is_some() || !self.link_waits.is_empty()
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    fn interval(&self) -> Duration {
        self.endpoint.config.heartbeat_timeout / BEATS
    }

    /// How long after its goodbye this rank stays, as things stand.
    fn linger(&self) -> Duration {
        let endpoint = &self.endpoint;
        let may_send_events = |peer: usize| self.peers[peer].is_open && endpoint.is_present(peer);
        if self.expected().next().is_some() {
            endpoint.config.timeout
        } else if endpoint.rank() == 0 && endpoint.timeline.is_some() && (0..self.peers.len()).any(may_send_events) {
            TIMELINE_TIME
        } else {
            Duration::ZERO
        }
    }

    /// Starts to watch joiners, and notes who is retired.
    fn follow_generation(&mut self) {
        let (endpoint, known) = (Arc::clone(&self.endpoint), self.peers.len());
        for peer in endpoint.ranks().skip(known) {
            // Ranks that were gone before this one joined hold nothing.
            let is_done = peer == endpoint.rank()
                || peer < endpoint.rank()
                    && endpoint.is_retired(peer)
                    && !endpoint.monitor.controls[peer].lock().has_pipe();
            let (unread, is_confirmed, has_ended) = Default::default();
            let (heard_at, is_open, is_retiring) = (self.now, !is_done, is_done);
            self.peers.push(PeerState { unread, heard_at, is_open, is_done, is_confirmed, has_ended, is_retiring });
        }
        for peer in (known..self.peers.len()).filter(|&peer| peer != endpoint.rank()) {
            endpoint.offer_exclusion_address(peer);
            self.serve(peer);
            Lane::ALL.into_iter().for_each(|lane| self.service(peer, lane));
        }
        for (peer, state) in self.peers.iter_mut().enumerate() {
            if endpoint.is_retired(peer) && !std::mem::replace(&mut state.is_retiring, true) {
                self.retiring.push(peer);
            }
        }
    }

    /// What a peer sent before its goodbye is still owed to the groups that it was in, so it is kept until that has
    /// come.
    fn free_retired(&mut self) {
        let Self { endpoint, peers, retiring, .. } = self;
        retiring.retain(|&peer| {
            let retire = |lane| endpoint.link(peer, lane).retire();
            let is_over = peers[peer].is_done || peers[peer].is_confirmed || endpoint.is_lost(peer);
            let is_free = is_over && Lane::ALL.into_iter().all(retire);
            if is_free {
                (peers[peer].unread, peers[peer].is_open, peers[peer].is_done) = (Unread::default(), false, true);
                endpoint.monitor.controls[peer].lock().free();
                if !endpoint.has_departed(peer) {
                    Report::Out { rank: peer }.send(&endpoint.config);
                }
            }
            !is_free
        });
    }

    /// The peers that heartbeats go to and come from. After a goodbye they go on until it is confirmed, so that neither
    /// side waits for a dead rank or gives up on a slow network. For a rank that is out there are none.
    fn expected(&self) -> impl Iterator<Item = usize> {
        let (endpoint, peers) = (&self.endpoint, if self.is_out { 0 } else { self.peers.len() });
        (0..peers).filter(|&peer| {
            let PeerState { is_open, is_done, is_confirmed, .. } = self.peers[peer];
            // A peer that is leaving too may still lack this rank's word, unless its pipe has ended.
            let is_settled = match endpoint.has_left() {
                true => endpoint.peers[peer].has_confirmed_goodbye.load(SeqCst) || !is_open,
                false => is_confirmed,
            };
            !is_settled && !is_done && !endpoint.is_lost(peer)
        })
    }

    fn beat(&mut self) {
        if self.now >= self.next_beat {
            self.next_beat = self.now + self.interval();
            self.expected()
                .for_each(|peer| self.endpoint.send_control_even_if_departed(peer, &ControlMessage::Heartbeat));
        }
    }

    /// Writes to and reads from a peer's control pipe.
    fn serve(&mut self, peer: usize) {
        let (endpoint, state, mut buffer) = (&self.endpoint, &mut self.peers[peer], [0; 8192]);
        let mut control = endpoint.monitor.controls[peer].lock();
        control.flush();
        let read = if state.is_open { control.read(&mut buffer) } else { Ok(0) };
        drop(control);
        if read.is_ok_and(|count| count > 0) {
            (state.heard_at, self.is_alone) = (self.now, false);
        }
        let taken =
            read.and_then(|count| state.unread.take(&buffer[..count], |message| handle(endpoint, peer, message)));
        if let Err(reason) = taken {
            state.is_open = false;
            // What a peer sent before its goodbye may come all the same, until it has been silent for too long.
            if !endpoint.has_departed(peer) {
                self.lose(peer, Failure::lost(peer, reason));
            }
        }
        self.confirm_goodbye(peer);
    }

    /// Lets a peer that has said goodbye go, once all that it sent has come or this rank has left too.
    fn confirm_goodbye(&mut self, peer: usize) {
        let (state, Some(goodbye)) = (&mut self.peers[peer], self.endpoint.peers[peer].goodbye.get()) else {
            return;
        };
        let has_all = goodbye.lanes.into_iter().zip(state.has_ended).all(|(is_used, ended)| !is_used || ended);
        let is_due = (has_all || self.endpoint.has_left()) && !state.is_done && !self.endpoint.is_lost(peer);
        if is_due && !std::mem::replace(&mut state.is_confirmed, true) {
            self.endpoint.monitor.send_control(peer, &ControlMessage::GoodbyeConfirmed);
        }
    }

    /// Gives up on the peers that have been silent for too long.
    fn check_silence(&mut self) {
        let (timeout, now) = (self.endpoint.config.heartbeat_timeout, self.now);
        let allowed = longest_silence(timeout);
        let mut heard: Vec<_> = self.expected().map(|peer| (self.peers[peer].heard_at, peer)).collect();
        self.is_alone |= heard.len() > 1 && heard.iter().all(|&(at, _)| now > at + 2 * self.interval());
        self.next_silence =
            heard.iter().map(|&(at, _)| at + allowed).filter(|&end| end > now).fold(self.next_beat, Ord::min);
        heard.retain(|&(at, _)| now >= at + allowed);
        heard.sort_unstable();
        let hint = if self.is_alone { "; so is every other rank, so the fault may be at this end" } else { "" };
        for (_, peer) in heard {
            let reason =
                format!("it has been silent for {timeout:?} (DIST_HEARTBEAT_TIMEOUT): frozen, or cut off{hint}");
            self.lose(peer, Failure::lost(peer, reason));
        }
    }

    /// Gives up on a peer. The failure may be this rank's own.
    fn lose(&mut self, peer: usize, failure: Failure) {
        let endpoint = &self.endpoint;
        if std::mem::replace(&mut self.peers[peer].is_done, true) || endpoint.is_lost(peer) || endpoint.has_left() {
            return;
        }
        // If the network comes back, word from a rank that heard nobody must not put all the others out.
        if self.is_alone || endpoint.is_lost(endpoint.rank()) {
            return endpoint.record_failure(failure);
        }
        // It waits to hear whether all has come.
        if endpoint.has_departed(peer) {
            endpoint.monitor.send_control(peer, &ControlMessage::Failed { failure: failure.clone() });
        }
        endpoint.declare(failure);
    }
}

fn handle(endpoint: &Endpoint, peer: usize, message: ControlMessage) {
    let is_first = || endpoint.failure_log.lock().recent_failures().is_empty();
    match message {
        _ if !endpoint.accepts_from(peer, &message) => {}
        // Passed on, so that if this rank now dies of it, no peer learns of that death before its cause.
        ControlMessage::Failed { failure } if is_first() => endpoint.declare(failure),
        _ => endpoint.handle(peer, message),
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.endpoint.monitor.is_running.store(false, SeqCst);
        self.endpoint.monitor.ended.notify();
    }
}
