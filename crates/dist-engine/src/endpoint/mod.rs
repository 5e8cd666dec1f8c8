//! One rank's lasting state: its peers, its links to them, and what it knows to have failed.

mod deadlock;
mod exits;
pub(crate) mod fabric;
mod generations;
pub(crate) mod leaving;
pub(crate) mod monitor;
pub(crate) mod monitor_handle;
mod start;
mod status;
pub(crate) mod waits;

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use dist_core::config::{Config, MAX_RANKS};
use dist_core::error::{Result, TransportError};
use dist_core::membership::{Change, View};
use dist_core::process::Process;
use dist_core::topology::Topology;
use parking_lot::Mutex;

use self::deadlock::DeadlockSearch;
use self::generations::Generations;
use self::monitor_handle::{MonitorHandle, MonitorTask};
use self::status::StatusQueries;
use self::waits::Waits;
use crate::arena::Arena;
use crate::backoff::SpinPolicy;
use crate::call_log::{CallLogs, PeerTail};
use crate::carrier::{Broken, Carrier};
use crate::control::message::{ControlMessage, ExclusionAddress, Goodbye};
use crate::event_count::EventCount;
use crate::failure::{Cause, Failure, Scope};
use crate::ids::ClosedChannels;
use crate::lane::Lane;
use crate::link::Link;
use crate::table::Table;
use crate::timeline::{Event, Timeline};

/// How many failures of groups and channels are remembered. Those of ranks and of the job are never forgotten.
const FAILURES_KEPT: usize = 4096;
/// The most characters of an abort's reason that reach the other ranks.
const MAX_REASON: usize = 4096;
/// Events of the timeline are dropped while this many bytes wait to go to rank 0, so that they hold up no heartbeat.
const MAX_EVENT_BACKLOG: usize = 16 << 20;

/// In a job of more ranks, buffers kept for each peer would add up to too much.
const LARGE_JOB: usize = 64;

/// Totals for one rank since it started, over all of its groups.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Collective calls, barriers, sends and receives. A batch counts once.
    pub calls: u64,
    /// Payload sent to other ranks, RPC included.
    pub bytes_sent: u64,
    /// Payload received from other ranks, RPC included.
    pub bytes_received: u64,
    /// The part of `bytes_received` that went from the sender's buffer straight to where it was used.
    pub bytes_by_reference: u64,
    /// Time that calls spent waiting for other ranks. Waits below about a microsecond are not counted.
    pub waited: Duration,
}

#[derive(Default)]
pub(crate) struct Peer {
    links: [OnceLock<Box<Link>>; 2],
    pub goodbye: OnceLock<Goodbye>,
    pub lost: AtomicBool,
    pub has_confirmed_goodbye: AtomicBool,
    /// For a rank of this host: where to exclude it, and whether it knows where to exclude this rank.
    pub exclusion_address: OnceLock<Box<ExclusionAddress>>,
    pub keeps_exclusion_address: AtomicBool,
    /// It is not in this rank's generation, and is told nothing more.
    pub is_retired: AtomicBool,
}

#[derive(Default)]
pub(crate) struct FailureLog {
    /// In the order they became known, so the first that applies to a call is its cause.
    pub failures: Vec<Failure>,
    /// The peers that have said goodbye.
    pub departed: Vec<usize>,
    /// How many of the failures are from earlier generations.
    pub failures_before: usize,
    /// Each rank is here twice at most.
    pub changes: Vec<Change>,
}

impl FailureLog {
    pub(crate) fn recent_failures(&self) -> &[Failure] {
        &self.failures[self.failures_before..]
    }

    /// Why the members of `view` have to regroup, if they do.
    pub(crate) fn cause_to_regroup(&self, view: &View) -> Option<Cause> {
        let is_loss = |failure: &&Failure| matches!(failure.scope, Scope::Rank { rank } if view.contains(rank));
        let failure = self.failures.iter().find(is_loss).or(self.recent_failures().first());
        let left = || self.departed.iter().find(|&&rank| view.contains(rank)).map(|&rank| Cause::Left { rank });
        failure.map(|failure| failure.cause.clone()).or_else(left)
    }

    pub(crate) fn cause_of_loss(&self, rank: usize) -> Option<Cause> {
        let failure = self.failures.iter().find(|failure| failure.scope == Scope::Rank { rank });
        let left = || self.departed.contains(&rank).then_some(Cause::Left { rank });
        failure.map(|failure| failure.cause.clone()).or_else(left)
    }
}

/// Ranks here are numbered as in the job.
pub struct Endpoint {
    pub config: Config,
    pub arena: Arc<Arena>,
    process: Process,
    pub(crate) topology: Mutex<Arc<Topology>>,
    pub(crate) max_piece: usize,
    pub(crate) spin_policy: SpinPolicy,
    pub(crate) peers: Table<Peer>,
    /// The job ranks below this have been given, as far as this rank knows.
    pub(crate) known_ranks: AtomicUsize,
    signals: [Arc<EventCount>; 2],
    /// For threads that wait for the control lane.
    pub(crate) control_events: EventCount,
    pub monitor: Arc<MonitorHandle>,
    pub(crate) generations: Generations,
    pub(crate) failure_log: Mutex<FailureLog>,
    /// Grows with each change of `failure_log`, so that a healthy call needs only to compare it.
    pub(crate) log_version: AtomicU64,
    /// Why the last call failed, if it did.
    last_cause: Mutex<Option<Cause>>,
    has_last_cause: AtomicBool,
    /// Some call has given the program a failure of the job.
    pub(crate) has_reported_failure: AtomicBool,
    pub(crate) call_logs: Mutex<CallLogs>,
    pub(crate) closed_channels: Arc<ClosedChannels>,
    /// The ids of the mailboxes that follow the job, closed ones too.
    pub(crate) job_mailboxes: Mutex<Vec<u64>>,
    pub(crate) waits: Waits,
    pub(crate) turns: crate::turns::Turns,
    pub(crate) status_queries: StatusQueries,
    pub(crate) search: DeadlockSearch,
    pub(crate) timeline: Option<Timeline>,
    pub(crate) waited_nanos: AtomicU64,
    pub(crate) is_aborted: AtomicBool,
    pub(crate) has_left: AtomicBool,
    pub(crate) leaving: Mutex<()>,
}

impl Endpoint {
    pub fn new(
        config: Config,
        topology: Arc<Topology>,
        view: Arc<View>,
        spin_policy: SpinPolicy,
        monitor: Arc<MonitorHandle>,
    ) -> Result<Arc<Self>> {
        let peers = Table::<Peer>::new(view.next_rank);
        for peer in (0..view.next_rank).filter(|&rank| !view.contains(rank)).map(|rank| &peers[rank]) {
            peer.lost.store(true, Relaxed);
            peer.is_retired.store(true, Relaxed);
        }
        Ok(Arc::new(Self {
            arena: Arena::new(config.single_copy != Some(false) && topology.shared[config.rank].is_some()),
            max_piece: topology.max_piece,
            peers,
            known_ranks: view.next_rank.into(),
            control_events: EventCount::default(),
            generations: Generations::new(config.rank, view),
            timeline: config.timeline.as_deref().map(|path| Timeline::new(config.rank, path)).transpose()?,
            config,
            process: Process::current(),
            topology: Mutex::new(topology),
            spin_policy,
            monitor,
            signals: Default::default(),
            failure_log: Mutex::default(),
            log_version: 0.into(),
            last_cause: Mutex::default(),
            has_last_cause: false.into(),
            has_reported_failure: false.into(),
            call_logs: Mutex::default(),
            closed_channels: Arc::default(),
            job_mailboxes: Mutex::default(),
            waits: Waits::default(),
            turns: Default::default(),
            status_queries: StatusQueries::default(),
            search: DeadlockSearch::default(),
            waited_nanos: 0.into(),
            is_aborted: false.into(),
            has_left: false.into(),
            leaving: Mutex::default(),
        }))
    }

    pub fn rank(&self) -> usize {
        self.config.rank
    }

    #[inline]
    pub(crate) fn is_forked_child(&self) -> bool {
        !self.process.is_current()
    }

    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        if self.is_forked_child() {
            std::hint::cold_path();
            return Err(TransportError::ForkedChild { rank: self.rank() });
        }
        Ok(())
    }

    pub fn max_piece(&self) -> usize {
        self.max_piece
    }

    pub(crate) fn is_large(&self) -> bool {
        self.ranks().len() > LARGE_JOB
    }

    pub(crate) fn topology(&self) -> Arc<Topology> {
        Arc::clone(&self.topology.lock())
    }

    /// For ranks that have met without a start-up: makes rank 0's id of the job that of all.
    pub(crate) fn share_job_id(&self) {
        let message = ControlMessage::JobId { id: self.topology().job_id };
        self.others().filter(|_| self.rank() == 0).for_each(|peer| self.send_control(peer, &message));
    }

    /// Every job rank that this rank has known.
    pub(crate) fn ranks(&self) -> Range<usize> {
        0..self.known_ranks.load(SeqCst)
    }

    pub(crate) fn others(&self) -> impl Iterator<Item = usize> {
        self.ranks().filter(|&peer| peer != self.rank())
    }

    #[inline]
    pub(crate) fn signal(&self, lane: Lane) -> &EventCount {
        &self.signals[lane as usize]
    }

    #[inline]
    pub(crate) fn existing_link(&self, peer: usize, lane: Lane) -> Option<&Link> {
        self.peers[peer].links[lane as usize].get().map(|link| &**link)
    }

    /// The link to a peer, which may have no carrier yet.
    #[inline]
    pub(crate) fn link(&self, peer: usize, lane: Lane) -> &Link {
        self.peers[peer].links[lane as usize].get_or_init(|| {
            let signal = Arc::clone(&self.signals[lane as usize]);
            let monitor = self.monitor.waker(MonitorTask::Link { peer, lane });
            Box::new(Link::new(signal, monitor, Arc::clone(&self.closed_channels), self.is_large()))
        })
    }

    pub(crate) fn links(&self) -> impl Iterator<Item = &Link> {
        self.ranks().flat_map(|peer| &self.peers[peer].links).filter_map(|link| link.get().map(|link| &**link))
    }

    /// Asks for a carrier if nobody has.
    pub(crate) fn request_link(&self, peer: usize, lane: Lane) {
        if self.link(peer, lane).claim_request() {
            self.monitor.with_fabric(|fabric| fabric.open(peer, lane));
            self.link(peer, lane).wake_monitor();
        }
    }

    pub fn attach(&self, peer: usize, lane: Lane, carrier: Result<Carrier, Broken>) {
        let link = self.link(peer, lane);
        // The goodbye may have gone out already, and said that nothing comes on this lane.
        if self.has_left() {
            link.close();
        }
        link.attach(carrier);
    }

    /// Whether the peer has neither left nor been lost.
    pub fn is_present(&self, peer: usize) -> bool {
        !self.has_departed(peer) && !self.is_lost(peer)
    }

    /// Whether the peer has said goodbye.
    pub(crate) fn has_departed(&self, peer: usize) -> bool {
        self.peers[peer].goodbye.get().is_some()
    }

    /// For the simulator: it rises with each failure that is not yet known.
    pub fn failures_known(&self) -> usize {
        self.failure_log.lock().failures.len()
    }

    #[inline]
    pub fn is_lost(&self, rank: usize) -> bool {
        self.peers[rank].lost.load(Acquire)
    }

    pub(crate) fn is_retired(&self, peer: usize) -> bool {
        self.peers[peer].is_retired.load(Acquire)
    }

    /// A rank that has been counted out must not take others with it when it wakes. The agreement has its own rules.
    pub(crate) fn accepts_from(&self, peer: usize, message: &ControlMessage) -> bool {
        !self.is_lost(peer)
            || matches!(message, ControlMessage::Agreement { .. } | ControlMessage::ExclusionAddressKept)
    }

    pub(crate) fn send_control(&self, peer: usize, message: &ControlMessage) {
        if peer == self.rank() {
            self.handle(peer, message.clone());
        } else if !self.has_departed(peer) && !self.is_retired(peer) {
            self.monitor.send_control(peer, message);
        }
    }

    /// A peer listens after its goodbye, until that is confirmed.
    pub(crate) fn send_control_even_if_departed(&self, peer: usize, message: &ControlMessage) {
        if self.has_departed(peer) || !self.is_retired(peer) {
            self.monitor.send_control(peer, message);
        }
    }

    /// Acts on a peer's control message.
    pub(crate) fn handle(&self, peer: usize, message: ControlMessage) {
        match message {
            ControlMessage::Heartbeat => {}
            ControlMessage::Failed { failure } => self.record_failure(failure),
            ControlMessage::Goodbye { goodbye } => self.note_departure(peer, goodbye),
            ControlMessage::Drain { lane } => self.existing_link(peer, lane).into_iter().for_each(Link::wake_monitor),
            ControlMessage::Dial { lane } => self.request_link(peer, lane),
            ControlMessage::GoodbyeConfirmed => self.peers[peer].has_confirmed_goodbye.store(true, SeqCst),
            ControlMessage::ExclusionAddress { address } => self.keep_exclusion_address(peer, address),
            ControlMessage::ExclusionAddressKept => {
                self.peers[peer].keeps_exclusion_address.store(true, SeqCst);
                self.control_events.notify();
            }
            ControlMessage::Probe { channel, number, stamp, insist } => {
                self.answer_probe(peer, channel, number, stamp, insist)
            }
            ControlMessage::Tail { tail, closed_after } => {
                self.call_logs.lock().add_peer_tail(PeerTail { peer, tail, closed_after });
                self.wake_all();
            }
            ControlMessage::Ask { query, channel, number } => {
                self.send_control(peer, &ControlMessage::Answer { query, status: self.status(channel, number) });
            }
            ControlMessage::Answer { query, status } => {
                self.status_queries.add_answer(query, peer, status);
                self.control_events.notify();
            }
            ControlMessage::AskWaits { search, with_threads } => {
                self.send_control(peer, &ControlMessage::Waits { search, state: self.rank_state(with_threads) });
            }
            ControlMessage::Waits { search, state } => self.take_rank_state(search, peer, state),
            ControlMessage::JobId { id } => Arc::make_mut(&mut *self.topology.lock()).job_id = id,
            ControlMessage::Cycle { cycle } => self.print_cycle_once(cycle),
            ControlMessage::Agreement { message } => {
                self.agree(|agreement| agreement.receive(peer, message));
                self.wake_all();
            }
            ControlMessage::Table { channel, text } => self.status_queries.print_once(channel, &text),
            ControlMessage::Events { json } => self.timeline.iter().for_each(|timeline| timeline.write(json.clone())),
        }
    }

    fn answer_probe(&self, peer: usize, channel: u64, number: u64, stamp: u64, insist: bool) {
        let call_logs = self.call_logs.lock();
        let answer = match call_logs.get(channel) {
            Some(call_log) => (insist || call_log.entry(number).is_some_and(|(_, ours)| ours != stamp))
                .then(|| ControlMessage::Tail { tail: call_log.tail(), closed_after: None }),
            None => call_logs.get_closed(channel).map(|closed| ControlMessage::Tail {
                tail: closed.tail.clone(),
                closed_after: Some(closed.sent_to(peer)),
            }),
        };
        drop(call_logs);
        match answer {
            Some(answer) => self.send_control(peer, &answer),
            None => self.fail_if_abandoned(peer, channel, number),
        }
    }

    fn note_departure(&self, peer: usize, goodbye: Goodbye) {
        if peer == 0 {
            self.flush_timeline();
        }
        let lanes = goodbye.lanes;
        let mut failure_log = self.failure_log.lock();
        self.note_change(&mut failure_log, peer, &Cause::Left { rank: peer });
        if self.peers[peer].goodbye.set(goodbye).is_ok() {
            failure_log.departed.push(peer);
            self.log_version.fetch_add(1, Release);
            self.wake_all();
        }
        drop(failure_log);
        for lane in
            Lane::ALL.into_iter().filter(|&lane| lanes[lane as usize] || self.existing_link(peer, lane).is_some())
        {
            self.link(peer, lane).wake_monitor();
        }
    }

    /// To be called just before a rank is marked as gone.
    fn note_change(&self, failure_log: &mut FailureLog, rank: usize, cause: &Cause) {
        if self.ranks().contains(&rank) && self.is_present(rank) {
            failure_log.changes.push(Change::Left { rank, cause: cause.clone().into() });
        }
    }

    pub(crate) fn change(&self, index: usize, timeout: Duration) -> Option<Change> {
        self.check_process().ok()?;
        let change = || self.failure_log.lock().changes.get(index).cloned();
        self.control_events.wait_for(timeout, || change().is_some());
        change()
    }

    /// Tells all peers of a failure, and only then this rank's own calls, whose program may exit at once.
    pub fn declare(&self, failure: Failure) {
        if !self.failure_log.lock().failures.iter().any(|known| known.scope.covers(failure.scope)) {
            let message = ControlMessage::Failed { failure: failure.clone() };
            self.others().for_each(|peer| self.send_control(peer, &message));
            self.record_failure(failure);
        }
    }

    pub fn abort(&self, reason: &str) {
        let cause = Cause::Aborted { rank: self.rank(), reason: reason.chars().take(MAX_REASON).collect() };
        if !self.is_forked_child() {
            self.declare(Failure { scope: Scope::Job, cause });
        }
    }

    pub fn record_failure(&self, failure: Failure) {
        let failure_log = &mut *self.failure_log.lock();
        if failure_log.failures.iter().any(|known| known.scope.covers(failure.scope)) {
            return;
        }
        let is_narrow = |failure: &Failure| matches!(failure.scope, Scope::Group { .. } | Scope::Calls { .. });
        if failure_log.failures.len() >= FAILURES_KEPT + self.ranks().len()
            && let Some(oldest) = failure_log.failures.iter().position(is_narrow)
        {
            failure_log.failures.remove(oldest);
            failure_log.failures_before -= usize::from(oldest < failure_log.failures_before);
        }
        match failure.scope {
            // A rank that is not yet known may be a joiner that others have admitted already.
            Scope::Rank { rank } if rank >= MAX_RANKS => return,
            Scope::Rank { rank } => {
                self.note_change(failure_log, rank, &failure.cause);
                self.peers[rank].lost.store(true, Release);
            }
            Scope::Job => self.is_aborted.store(true, Release),
            Scope::Group { .. } | Scope::Calls { .. } => {}
        }
        failure_log.failures.push(failure);
        self.log_version.fetch_add(1, Release);
        self.wake_all();
    }

    pub(crate) fn wake_all(&self) {
        self.signals.iter().for_each(|signal| signal.notify());
        self.control_events.notify();
    }

    /// The error for a call that `cause` fails.
    #[cold]
    pub(crate) fn fail(&self, cause: Cause) -> TransportError {
        let error = TransportError::from(cause.clone());
        if self.last_cause.lock().replace(cause.clone()) != Some(cause) {
            dist_core::distrun::blame(&self.config, &error);
            // A program that is in a deadlock may well be one that drops its errors.
            if matches!(error, TransportError::Deadlock { .. }) {
                dist_core::log::warn(&format!("rank {} gives up in a {error}", self.rank()));
            }
            dist_core::log::failure(self.rank(), error.rank(), error.to_string());
            self.flush_timeline();
        }
        self.has_last_cause.store(true, Relaxed);
        self.has_reported_failure.store(true, Relaxed);
        error
    }

    pub(crate) fn cause_of_last_call(&self) -> Option<Cause> {
        self.last_cause.lock().clone().filter(|_| self.has_last_cause.load(Relaxed))
    }

    /// A call has succeeded, so if this rank leaves now, an earlier failure is not why.
    #[inline]
    pub(crate) fn note_success(&self) {
        if self.has_last_cause.load(Relaxed) {
            self.has_last_cause.store(false, Relaxed);
        }
    }

    pub(crate) fn add_event(&self, event: &Event<'_>) {
        if self.timeline.as_ref().is_some_and(|timeline| timeline.add(event)) {
            self.flush_timeline();
        }
    }

    pub(crate) fn flush_timeline(&self) {
        let Some((timeline, json)) = self.timeline.as_ref().and_then(|timeline| Some((timeline, timeline.take()?)))
        else {
            return;
        };
        if self.rank() == 0 {
            timeline.write(json);
        } else if self.monitor.controls[0].lock().backlog() > MAX_EVENT_BACKLOG {
            timeline.note_dropped();
        } else {
            self.send_control_even_if_departed(0, &ControlMessage::Events { json });
        }
    }

    pub(crate) fn counters(&self) -> Counters {
        if self.is_forked_child() {
            return Counters::default();
        }
        let add = |total: [u64; 3], link: [u64; 3]| std::array::from_fn(|at| total[at] + link[at]);
        let [bytes_sent, bytes_received, bytes_by_reference] = self.links().map(Link::traffic).fold([0; 3], add);
        let waited = Duration::from_nanos(self.waited_nanos.load(Relaxed));
        Counters { calls: self.call_logs.lock().calls(), bytes_sent, bytes_received, bytes_by_reference, waited }
    }
}
