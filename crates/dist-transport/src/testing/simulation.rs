//! A closure on several simulated ranks.

use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use super::deadlock::Detector;
use crate::backend::Backend;
use crate::backends::simulated::{Fault, Script, SimulatedBackend};
use crate::config::Config;
use crate::engine::mix;

/// How often the ranks are checked for a deadlock.
const LOOK_EVERY: Duration = Duration::from_millis(25);

/// Runs a closure on N [`SimulatedBackend`] ranks, a thread each, with seeded delays, crashes and partitions.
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
/// The seed fixes each delay and the moment of each fault. It does not fix how the system schedules the threads.
#[derive(Clone, Debug)]
#[must_use]
pub struct Simulation {
    config: Config,
    hosts: Option<Vec<usize>>,
    seed: u64,
    max_delay: Duration,
    /// Each with the range that its piece is drawn from.
    faults: Vec<(Fault, Range<u64>)>,
}

impl Simulation {
    /// A healthy job of `ranks` ranks on one host, with seed 0.
    pub fn new(ranks: usize) -> Self {
        let config = Config { world_size: ranks, ..Config::default() };
        Self { config, hosts: None, seed: 0, max_delay: Duration::ZERO, faults: Vec::new() }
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

    /// Crashes a rank after it has sent a number of pieces drawn from `after_pieces`. Its closure runs on, but
    /// nothing that it sends arrives, and its own calls fail too.
    pub fn crash(self, rank: usize, after_pieces: Range<u64>) -> Self {
        self.fault(&[rank], after_pieces, true)
    }

    /// Cuts the ranks of `side` off from the others, after the first of them has sent a number of pieces drawn from
    /// `after_pieces`. Each side counts the other as lost at once, with no wait for the heartbeat timeout.
    pub fn partition(self, side: &[usize], after_pieces: Range<u64>) -> Self {
        self.fault(side, after_pieces, false)
    }

    fn fault(mut self, side: &[usize], pieces: Range<u64>, is_crash: bool) -> Self {
        let ranks = self.config.world_size;
        assert!(
            !side.is_empty() && side.iter().all(|&rank| rank < ranks),
            "{side:?} are not ranks of a job of {ranks}"
        );
        assert!(!pieces.is_empty(), "the range {pieces:?} has no moment for the fault");
        self.faults.push((Fault { side: side.to_vec(), piece: 0, is_crash }, pieces));
        self
    }

    /// Runs `rank` once for each rank, and gives the results in order.
    ///
    /// # Panics
    ///
    /// With the seed, if a rank panics or the ranks deadlock. A deadlock is found within a second, and the message
    /// says who waits for whom. A wait with a timeout of its own is none, and neither is an idle RPC agent. Threads that
    /// the closure starts are seen only while they are in a call, so a rank must not block in a call of its own on what
    /// one of them sends much later.
    pub fn run<T: Send>(&self, rank: impl Fn(Arc<dyn Backend>) -> T + Sync) -> Vec<T> {
        let backends = SimulatedBackend::create(&self.config, self.hosts.as_deref(), self.script());
        let backends = backends.unwrap_or_else(|error| panic!("cannot simulate the job: {error}"));
        let mut detector = Detector::new(backends.iter().map(|rank| Arc::clone(rank.group().endpoint())).collect());
        let (finished, outcomes) = mpsc::sync_channel(backends.len());
        let mut results: Vec<Option<T>> = backends.iter().map(|_| None).collect();
        let mut first_failure = None;
        thread::scope(|scope| {
            let start = |backend: SimulatedBackend| {
                let (number, finished, rank) = (backend.rank(), finished.clone(), &rank);
                let thread = thread::Builder::new().name(format!("rank {number}")).spawn_scoped(scope, move || {
                    let backend: Arc<dyn Backend> = Arc::new(backend);
                    let outcome = panic::catch_unwind(AssertUnwindSafe(|| rank(backend)));
                    let _ = finished.send((number, outcome));
                });
                Some(thread.expect("cannot start a rank's thread").thread().id())
            };
            let mut mains: Vec<_> = backends.into_iter().map(start).collect();
            drop(finished);
            let mut panics = Vec::new();
            loop {
                match outcomes.recv_timeout(LOOK_EVERY) {
                    Ok((number, outcome)) => {
                        mains[number] = None;
                        match outcome {
                            Ok(result) => results[number] = Some(result),
                            Err(payload) => panics.push((number, super::panic_message(&*payload).to_owned())),
                        }
                    }
                    Err(RecvTimeoutError::Timeout) => {
                        if let Some((stuck, waits)) = detector.look(&mains) {
                            detector.endpoint(stuck).abort(&format!("deadlock:{waits}"));
                            first_failure.get_or_insert(format!("deadlock:{waits}"));
                        }
                    }
                    Err(RecvTimeoutError::Disconnected) => break,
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
        results.into_iter().flatten().collect()
    }

    fn script(&self) -> Script {
        let draw = |(index, (fault, pieces)): (usize, &(Fault, Range<u64>))| Fault {
            piece: pieces.start + mix(self.seed, index as u64) % (pieces.end - pieces.start),
            ..fault.clone()
        };
        Script {
            seed: self.seed,
            max_delay: self.max_delay,
            faults: self.faults.iter().enumerate().map(draw).collect(),
        }
    }
}
