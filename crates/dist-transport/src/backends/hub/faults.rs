//! What goes wrong in a simulated job. Each rank learns at once what heartbeats would have told it in time.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::Hub;
use crate::engine::{Failure, mix};

/// How long a frozen rank sleeps, at most. The others regroup in about as long.
const FREEZE: Duration = Duration::from_millis(4);

#[derive(Clone, Debug, Default)]
pub(crate) struct Script {
    pub seed: u64,
    pub max_delay: Duration,
    pub faults: Vec<Fault>,
}

/// Strikes when the first rank of `side` is about to send piece number `piece`, from 0.
#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub kind: Kind,
    pub side: Vec<usize>,
    pub piece: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Crash,
    Freeze,
    Partition,
    Join,
}

impl Hub {
    pub(super) fn is_cut(&self, a: usize, b: usize) -> bool {
        let has_crashed = |rank: usize| self.ranks[rank].has_crashed.load(SeqCst);
        !self.script.faults.is_empty()
            && (has_crashed(a) || has_crashed(b) || self.are_apart(self.beside(a), self.beside(b)))
    }

    /// Whether a partition lies between two of the job's first ranks.
    pub(super) fn are_apart(&self, a: usize, b: usize) -> bool {
        self.partitions.read().iter().any(|side| side.contains(&a) != side.contains(&b))
    }

    /// Plays the script for a rank's next piece.
    pub(super) fn before_piece(&self, rank: usize) {
        let piece = self.ranks[rank].pieces.fetch_add(1, Relaxed);
        let luck = mix(mix(self.script.seed, rank as u64), piece);
        let share = (luck >> 32) as f64 / f64::from(u32::MAX);
        if luck.is_multiple_of(4) && !self.script.max_delay.is_zero() {
            std::thread::sleep(self.script.max_delay.mul_f64(share));
        }
        for fault in self.script.faults.iter().filter(|fault| fault.side[0] == rank && fault.piece == piece) {
            match fault.kind {
                Kind::Crash => {
                    self.ranks[rank].has_crashed.store(true, SeqCst);
                    self.endpoints().for_each(|(_, endpoint)| endpoint.record(Failure::lost(rank, CRASHED)));
                }
                Kind::Freeze => {
                    let failure = Failure::lost(rank, "it was frozen (simulated)");
                    let awake = self.endpoints().filter(|(other, _)| *other != rank && !self.is_cut(rank, *other));
                    awake.for_each(|(_, endpoint)| endpoint.record(failure.clone()));
                    std::thread::sleep(FREEZE.mul_f64(share));
                    self.endpoint(rank).iter().for_each(|endpoint| endpoint.record(failure.clone()));
                }
                Kind::Partition => {
                    self.partitions.write().push(fault.side.clone());
                    (0..self.count()).for_each(|rank| self.find_losses(rank));
                }
                Kind::Join => self.send_for_process(self.beside(rank)),
            }
        }
    }

    /// Has a rank and those that it is cut off from count each other as lost.
    pub(super) fn find_losses(&self, rank: usize) {
        for other in (0..self.count()).filter(|&other| other != rank && self.is_cut(rank, other)) {
            for (watcher, lost) in [(rank, other), (other, rank)] {
                let reason =
                    if self.ranks[lost].has_crashed.load(SeqCst) { CRASHED } else { "it was cut off (simulated)" };
                self.endpoint(watcher).iter().for_each(|endpoint| endpoint.record(Failure::lost(lost, reason)));
            }
        }
    }

    /// Only the kernel of its own host sees a rank end.
    pub(super) fn has_seen_exit(&self, watcher: usize, rank: usize) -> bool {
        let (here, there) = (self.beside(watcher), self.beside(rank));
        let has_ended = self.ranks[rank].has_crashed.load(SeqCst) || self.ranks[rank].has_stopped.load(SeqCst);
        has_ended && self.hosts[here] == self.hosts[there] && !self.are_apart(here, there)
    }
}

const CRASHED: &str = "it crashed (simulated)";
