//! A closure on several simulated ranks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use dist_core::config::Config;
use dist_core::process::{ThreadNumber, thread_number};
use dist_engine::{Endpoint, Group, mix};

use super::deadlock::Detector;
use crate::backend::Backend;
use crate::backends::simulator::backend::SimulatedBackend;
use crate::backends::simulator::{Connection, Fault, FaultPlan, Kind, Network};

/// How often the ranks are checked for a deadlock.
const LOOK_EVERY: Duration = Duration::from_millis(25);
/// How often new processes are started, in a job that has any.
const START_EVERY: Duration = Duration::from_millis(1);

enum Event<T> {
    Began(ThreadNumber, Arc<Endpoint>),
    /// With its job rank and its closure's outcome, unless it was never admitted.
    Ended(ThreadNumber, Option<(usize, thread::Result<T>)>),
}

/// Runs a closure on N [`SimulatedBackend`] ranks, a thread each, with seeded delays, faults and joins.
///
/// ```
/// use dist_transport::testing::Simulation;
///
/// let errors = Simulation::new(3).seed(7).crash(1, 0..20).run(|backend| loop {
///     if let Err(error) = backend.barrier() {
///         break error;
///     }
/// });
/// assert!(errors.iter().all(|error| error.rank() == Some(1)));
/// ```
///
/// The ranks find out about a fault as real ones do, by their connections and heartbeats. Those run on simulated time,
/// so half a minute of silence passes in milliseconds. The timeouts of a program's own calls are in real time.
///
/// The seed fixes each delay and the moment of each fault. It does not fix how the system schedules the threads.
#[derive(Clone, Debug)]
#[must_use]
pub struct Simulation {
    config: Config,
    hosts: Option<Vec<usize>>,
    seed: u64,
    max_delay: Duration,
    counts_control_messages: bool,
    /// Each with the range that its piece is drawn from.
    faults: Vec<(Fault, Range<u64>)>,
}

impl Simulation {
    /// A healthy job of `ranks` ranks on one host, with seed 0.
    pub fn new(ranks: usize) -> Self {
        let config = Config { world_size: ranks, ..Config::default() };
        Self {
            config,
            hosts: None,
            seed: 0,
            max_delay: Duration::ZERO,
            counts_control_messages: false,
            faults: Vec::new(),
        }
    }

    /// Sets the timeout and the other settings of every rank. The config's rank and world size are ignored.
    pub fn config(self, config: Config) -> Self {
        Self { config: Config { world_size: self.config.world_size, ..config }, ..self }
    }

    /// Puts each rank on a host, which any number can name.
    pub fn hosts(self, hosts: &[usize]) -> Self {
        assert_eq!(hosts.len(), self.config.world_size, "each rank needs one host");
        let first_there = |host| hosts.iter().position(|other| other == host);
        Self { hosts: hosts.iter().map(first_there).collect(), ..self }
    }

    /// Sets what the delays and the moments of faults are drawn from.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Delays one piece in four by up to `longest`. A small message, or a step of a collective, is one piece.
    pub fn delays(self, longest: Duration) -> Self {
        Self { max_delay: longest, ..self }
    }

    /// Counts what a rank sends on the control lane and as it leaves as pieces too. Faults can then strike in the
    /// middle of a regrouping or a goodbye, at moments that also depend on how the threads are scheduled.
    pub fn count_control_messages(self) -> Self {
        Self { counts_control_messages: true, ..self }
    }

    /// Crashes a rank after it has sent a number of pieces drawn from `after_pieces`. Its closure runs on, but
    /// nothing that it sends arrives, and its own calls fail too.
    pub fn crash(self, rank: usize, after_pieces: Range<u64>) -> Self {
        self.fault(&[rank], after_pieces, Kind::Crash)
    }

    /// Has a rank exit, after it has sent a number of pieces drawn from `after_pieces`, as if another of its threads
    /// had called `process::exit`: it says goodbye, and then fares as after a [`crash`](Self::crash).
    pub fn exit(self, rank: usize, after_pieces: Range<u64>) -> Self {
        self.fault(&[rank], after_pieces, Kind::Exit)
    }

    /// Stops some ranks, or all, for a simulated `time`, after the first of them has sent a number of pieces drawn from
    /// `after_pieces`. They neither send nor receive meanwhile.
    pub fn suspend(self, ranks: &[usize], time: Duration, after_pieces: Range<u64>) -> Self {
        self.fault(ranks, after_pieces, Kind::Suspend(time))
    }

    /// Resets one connection between two ranks, after the first has sent a number of pieces drawn from `after_pieces`.
    /// What is on its way is lost.
    pub fn reset(self, ranks: [usize; 2], connection: Connection, after_pieces: Range<u64>) -> Self {
        self.fault(&ranks, after_pieces, Kind::Reset(connection))
    }

    /// Holds up one connection between two ranks for a simulated `time`, after the first has sent a number of pieces
    /// drawn from `after_pieces`. What is on its way is lost only if one of them ends meanwhile.
    pub fn stall(self, ranks: [usize; 2], connection: Connection, time: Duration, after_pieces: Range<u64>) -> Self {
        self.fault(&ranks, after_pieces, Kind::Stall(connection, time))
    }

    /// Suspends a rank for just long enough that the others count it as lost, after it has sent a number of pieces
    /// drawn from `after_pieces`. It learns that when it wakes, and may rejoin.
    pub fn freeze(self, rank: usize, after_pieces: Range<u64>) -> Self {
        self.fault(&[rank], after_pieces, Kind::Freeze)
    }

    /// Starts a new process on a rank's host, after that rank has sent a number of pieces drawn from `after_pieces`. If
    /// the job regroups and admits it, the closure runs for it too.
    pub fn join(self, beside_rank: usize, after_pieces: Range<u64>) -> Self {
        self.fault(&[beside_rank], after_pieces, Kind::Join)
    }

    /// Cuts the ranks of `side` off from the others, after the first of them has sent a number of pieces drawn from
    /// `after_pieces`.
    pub fn partition(self, side: &[usize], after_pieces: Range<u64>) -> Self {
        self.fault(side, after_pieces, Kind::Partition)
    }

    fn fault(mut self, side: &[usize], pieces: Range<u64>, kind: Kind) -> Self {
        // Each join so far may bring a new job rank, and so may each rank that is put out but lives.
        let may_bring = |(fault, _): &(Fault, _)| match fault.kind {
            Kind::Crash | Kind::Exit | Kind::Partition => 0,
            _ => fault.ranks.len(),
        };
        let arrivals: usize = self.faults.iter().map(may_bring).sum();
        let ranks = self.config.world_size + if kind == Kind::Partition { 0 } else { arrivals };
        assert!(
            !side.is_empty() && side.iter().all(|&rank| rank < ranks),
            "{side:?} are not ranks of a job of {ranks}"
        );
        assert!(!pieces.is_empty(), "the range {pieces:?} has no moment for the fault");
        self.faults.push((Fault { ranks: side.to_vec(), piece: 0, kind }, pieces));
        self
    }

    /// Runs `rank` once for each rank, and gives the results in the order of the job ranks that they started with.
    ///
    /// # Panics
    ///
    /// With the seed, if a rank panics or the ranks deadlock. A deadlock is found within a second, and the message
    /// says who waits for whom. A wait with a timeout of its own is none, and neither is an idle RPC agent. Threads
    /// that the closure starts are seen only while they are in a call, so a rank must not block in a call of its own on
    /// what one of them sends much later.
    pub fn run<T: Send>(&self, rank: impl Fn(Arc<dyn Backend>) -> T + Sync) -> Vec<T> {
        let started = Network::start(&self.config, self.hosts.as_deref(), self.plan());
        let (network, groups) = started.unwrap_or_else(|error| panic!("cannot simulate the job: {error}"));
        let (sender, events) = mpsc::channel();
        let (applied, applications) = mpsc::channel();
        network.on_new_process(move |token| _ = applied.send(token));
        let (mut detector, mut results, mut first_failure) = (Detector::new(), BTreeMap::new(), None);
        thread::scope(|scope| {
            let start = |name: String, enter: Box<dyn FnOnce() -> Option<Group> + Send>| {
                let (sender, rank) = (sender.clone(), &rank);
                let thread = thread::Builder::new().name(name).spawn_scoped(scope, move || {
                    let outcome = enter().map(|group| {
                        group.set_owner(true);
                        let (number, endpoint) = (group.endpoint().rank(), Arc::clone(group.endpoint()));
                        let _ = sender.send(Event::Began(thread_number(), endpoint));
                        (number, panic::catch_unwind(AssertUnwindSafe(|| rank(Arc::new(SimulatedBackend(group))))))
                    });
                    let _ = sender.send(Event::Ended(thread_number(), outcome));
                });
                thread.expect("cannot start a rank's thread");
            };
            let (mut running, mut began, mut panics) = (groups.len(), 0, Vec::new());
            groups.into_iter().for_each(|group| start(format!("rank {}", group.rank()), Box::new(|| Some(group))));
            let tick =
                if self.faults.iter().any(|(fault, _)| fault.kind == Kind::Join) { START_EVERY } else { LOOK_EVERY };
            loop {
                for token in applications.try_iter() {
                    let network = Arc::clone(&network);
                    start(
                        "new process".to_owned(),
                        Box::new(move || {
                            network.await_admission(token).map(Group::world).and_then(Group::await_min_ranks).ok()
                        }),
                    );
                    running += 1;
                }
                if running == 0 {
                    break;
                }
                match events.recv_timeout(tick) {
                    Ok(Event::Began(thread, endpoint)) => {
                        detector.add(endpoint, thread);
                        began += 1;
                    }
                    Ok(Event::Ended(thread, outcome)) => {
                        detector.note_end(thread);
                        running -= 1;
                        match outcome {
                            Some((number, Ok(result))) => _ = results.insert(number, result),
                            Some((number, Err(payload))) => {
                                panics.push((number, dist_core::log::panic_message(&*payload).to_owned()))
                            }
                            None => {}
                        }
                    }
                    // The detector must see every rank, which it does not if one has rejoined.
                    Err(_) if began < network.count() => {}
                    Err(_) => {
                        // The answer to a probe may be on its way at the first look.
                        if detector.look().is_some()
                            && network.is_idle()
                            && let Some((stuck, waits)) = detector.look()
                        {
                            stuck.abort(&format!("deadlock:{waits}"));
                            first_failure.get_or_insert(format!("deadlock:{waits}"));
                        }
                    }
                }
            }
            // A victim's message names the rank that it lost.
            panics.sort_by_key(|(_, message)| message.contains("it panicked"));
            if let Some((number, message)) = panics.first() {
                first_failure.get_or_insert(format!("rank {number} panicked: {message}"));
            }
        });
        if let Some(failure) = first_failure {
            panic!("the simulation with seed {} failed: {failure}", self.seed);
        }
        results.into_values().collect()
    }

    fn plan(&self) -> FaultPlan {
        let draw = |(index, (fault, pieces)): (usize, &(Fault, Range<u64>))| Fault {
            piece: pieces.start + mix(self.seed, index as u64) % (pieces.end - pieces.start),
            ..fault.clone()
        };
        FaultPlan {
            seed: self.seed,
            max_delay: self.max_delay,
            counts_control_messages: self.counts_control_messages,
            faults: self.faults.iter().enumerate().map(draw).collect(),
        }
    }
}
