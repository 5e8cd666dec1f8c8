//! Proves plans on symbols instead of numbers.
//!
//! All ranks' steps run together over links that hold `pieces_in_flight`. Receives name their sender, so every
//! interleaving gives the same result, and one run is a proof for all. What each operation must achieve is stated in
//! `goal`, apart from any algorithm.

mod goal;
mod machine;
mod tests;
mod values;

use std::convert::Infallible;

use super::{Outcome, Place, Plan, Source, Steps, Task, pieces_in_flight};

/// A recorded call of [`Steps`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Step {
    Send { to: usize, from: Place, len: usize, kind: Sent },
    Set { into: Place, from: Source, len: usize },
    Fold { into: Place, left: Source, right: Source, len: usize },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Sent {
    Lent,
    Copied,
    Partial,
}

impl Steps for Vec<Step> {
    type Error = Infallible;

    fn send(&mut self, to: usize, from: Place, len: usize) -> Outcome<Self> {
        self.push(Step::Send { to, from, len, kind: Sent::Lent });
        Ok(())
    }

    fn send_copy(&mut self, to: usize, from: Place, len: usize) -> Outcome<Self> {
        self.push(Step::Send { to, from, len, kind: Sent::Copied });
        Ok(())
    }

    fn send_partial(&mut self, to: usize, from: Place, len: usize) -> Outcome<Self> {
        self.push(Step::Send { to, from, len, kind: Sent::Partial });
        Ok(())
    }

    fn set(&mut self, into: Place, from: Source, len: usize) -> Outcome<Self> {
        self.push(Step::Set { into, from, len });
        Ok(())
    }

    fn fold(&mut self, into: Place, left: Source, right: Source, len: usize) -> Outcome<Self> {
        self.push(Step::Fold { into, left, right, len });
        Ok(())
    }
}

/// What is wrong with a plan, at the rank where it shows.
#[derive(Debug, PartialEq, Eq)]
struct Flaw {
    rank: usize,
    kind: FlawKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum FlawKind {
    /// A step that the executor cannot perform: too long, out of bounds, to itself, into the input, and so on.
    BadStep,
    /// A piece's length or type is not what its receiver expects.
    PieceMismatch,
    Deadlock,
    NeverReceived,
    /// A write to elements that a receiver may still be reading.
    ChangedWhileLent,
    /// A read of memory that nothing has written.
    Unwritten,
    /// A fold of elements from different positions.
    Misaligned,
    /// A finished result is folded or finished again.
    RoundedTwice,
    /// An element is missing, misplaced, or lacks or repeats a contribution.
    WrongResult,
    NotInRankOrder,
    /// Two ranks fold an element in different orders.
    RanksDiffer,
    /// A rank would confirm the call without having heard from every rank.
    Unconfirmed,
}

/// One call on all its ranks.
struct Proof<'a> {
    tasks: Vec<Task<'a>>,
    steps: Vec<Vec<Step>>,
    piece: usize,
    in_flight: usize,
    claims_rank_order: bool,
}

impl<'a> Proof<'a> {
    /// `plan` is that of any rank.
    fn new(plan: Plan<'_>, tasks: Vec<Task<'a>>) -> Self {
        let record = |(rank, task)| {
            let mut steps = Vec::new();
            let Ok(()) = Plan { rank, ..plan }.run(task, &mut steps);
            steps
        };
        let steps = tasks.iter().enumerate().map(record).collect();
        let claims_rank_order = tasks[0].operation().keeps_rank_order(plan.algorithm);
        Self {
            tasks,
            steps,
            piece: plan.piece,
            in_flight: pieces_in_flight(plan.algorithm, plan.depth),
            claims_rank_order,
        }
    }

    fn check(&self) -> Result<(), Flaw> {
        let mut machine = machine::Machine::new(self.piece, self.in_flight, goal::start(&self.tasks));
        machine.run(&self.steps)?;
        goal::check(&self.tasks, &machine, self.claims_rank_order)
    }
}
