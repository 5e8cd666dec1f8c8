//! Everything about a chaos job that follows from its seed.

use std::time::Duration;

use dist::{Operation, ReduceOp, Transport};

use crate::harness::TRANSPORTS;
use crate::seeds::Random;

pub(super) const HOSTS: usize = 3;
/// The world, and two ways to split it.
pub(super) const GROUPS: usize = 3;
/// Elements for each rank: none, a few, about a piece, and enough for every pipeline.
const LENGTHS: [usize; 8] = [0, 1, 1, 7, 250, 1_000, 9_001, 70_000];
const OPERATIONS: [Operation; 11] = {
    use Operation::*;
    [Allreduce, Allreduce, Reduce, Broadcast, AllGather, Gather, Scatter, ReduceScatter, AllToAll, Scan, Barrier]
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fault {
    Kill,
    Freeze,
    Mismatch,
}

#[derive(Debug)]
pub(super) struct Plan {
    seed: u64,
    pub(super) ranks: usize,
    pub(super) transport: Transport,
    /// Each rank's host, if the job runs on a network.
    pub(super) hosts: Vec<usize>,
    /// For each group, the colour that each rank passes to `split`.
    pub(super) colours: [Vec<usize>; GROUPS],
    pub(super) fault: Fault,
    pub(super) victim: usize,
    /// The step at which the fault comes, and for a signal how long after that step's start.
    pub(super) step: usize,
    pub(super) delay: Duration,
}

/// One collective call.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Call {
    pub(super) group: usize,
    pub(super) operation: Operation,
    pub(super) length: usize,
    pub(super) floats: bool,
    pub(super) reduction: ReduceOp,
    /// To be taken modulo the group's size.
    pub(super) root: usize,
    /// An index into the operation's algorithms; past their end, the library chooses.
    pub(super) algorithm: usize,
    /// A rank that comes a little late, so that the others fall asleep.
    pub(super) straggler: usize,
}

impl Plan {
    pub(super) fn new(seed: u64) -> Self {
        let random = &mut Random(seed);
        let ranks = 2 + random.below(4);
        let mut plan = Self {
            seed,
            ranks,
            transport: random.pick(&TRANSPORTS),
            colours: [1, 2, 2].map(|colours| (0..ranks).map(|_| random.below(colours)).collect()),
            fault: random.pick(&[Fault::Kill, Fault::Freeze, Fault::Mismatch]),
            victim: random.below(ranks),
            step: random.below(40),
            delay: Duration::from_micros(1 << random.below(12)),
            hosts: (0..ranks).map(|_| random.below(HOSTS)).collect(),
        };
        // A rank cannot disagree with itself.
        while plan.members(plan.call(plan.step).group, plan.victim).len() == 1 {
            plan.step += 1;
        }
        plan
    }

    /// The ranks that share `group` with `rank`.
    pub(super) fn members(&self, group: usize, rank: usize) -> Vec<usize> {
        (0..self.ranks).filter(|&other| self.colours[group][other] == self.colours[group][rank]).collect()
    }

    fn random_for(&self, step: usize, purpose: u64) -> Random {
        Random(self.seed.wrapping_mul(0x0100_0000_01b3) ^ (step as u64) << 40 ^ purpose << 62)
    }

    /// What all ranks should call at `step`.
    pub(super) fn call(&self, step: usize) -> Call {
        let random = &mut self.random_for(step, 1);
        Call {
            group: random.pick(&[0, 0, 1, 2]),
            operation: random.pick(&OPERATIONS),
            length: random.pick(&LENGTHS),
            floats: random.pick(&[true, false]),
            reduction: random.pick(&[ReduceOp::Sum, ReduceOp::Max]),
            root: random.below(60),
            algorithm: random.below(16),
            straggler: random.below(30),
        }
    }

    /// What `rank` does call. The victim of a mismatch changes one thing that matters to the call.
    pub(super) fn call_of(&self, rank: usize, step: usize) -> Call {
        use Operation::*;
        let right = self.call(step);
        let random = &mut self.random_for(step, 2);
        let mut call = right;
        while (self.fault, rank, step) == (Fault::Mismatch, self.victim, self.step) && call == right {
            match (random.below(5), call.operation) {
                (0, _) => call.operation = random.pick(&OPERATIONS),
                (_, Barrier) => {}
                (1, _) => call.length = random.pick(&LENGTHS),
                (2, _) => call.floats = !call.floats,
                (3, Allreduce | Reduce | ReduceScatter | Scan) => call.reduction = ReduceOp::Min,
                (4, Reduce | Broadcast | Gather | Scatter) => call.root += 1,
                _ => {}
            }
        }
        call
    }
}
