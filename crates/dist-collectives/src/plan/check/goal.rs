//! What each operation must achieve.

use std::collections::HashSet;

use super::machine::{Buffers, Machine};
use super::values::Value;
use super::{Flaw, FlawKind};
use crate::plan::{Shares, Task};

/// What one element of an output must be.
enum Wanted {
    /// A rank's element from a position, untouched.
    Copy { rank: usize, position: usize },
    /// The first `ranks` ranks' elements from a position, each once.
    Reduction { ranks: usize, position: usize },
}

/// Each rank's buffers before the call.
pub(super) fn start(tasks: &[Task<'_>]) -> Vec<Buffers> {
    let whole = |shares: Shares<'_>| shares.start(tasks.len());
    let buffers = |(rank, task): (usize, &Task<'_>)| {
        let own = |len| (0..len).map(|position| Value::original(rank, position)).collect::<Vec<_>>();
        let blank = |len| vec![Value::UNWRITTEN; len];
        let (input, output) = match *task {
            Task::Allreduce { len }
            | Task::Reduce { len, .. }
            | Task::Broadcast { len, .. }
            | Task::Scan { len, .. } => (Vec::new(), own(len)),
            Task::AllGather { shares, in_place: true } => {
                let (mut output, mine) = (blank(whole(shares)), shares.of(rank));
                output[mine.at..][..mine.len].copy_from_slice(&own(mine.len));
                (Vec::new(), output)
            }
            Task::AllGather { shares, in_place: false } => (own(shares.of(rank).len), blank(whole(shares))),
            Task::Gather { shares, root } => {
                (own(shares.of(rank).len), blank(if rank == root { whole(shares) } else { 0 }))
            }
            Task::Scatter { shares, root } => {
                (own(if rank == root { whole(shares) } else { 0 }), blank(shares.of(rank).len))
            }
            Task::ReduceScatter { shares } => (own(whole(shares)), blank(shares.of(rank).len)),
            Task::AllToAll { send, recv } => (own(whole(send)), blank(whole(recv))),
        };
        Buffers { input, output }
    };
    tasks.iter().enumerate().map(buffers).collect()
}

/// The whole output of `rank`.
fn wanted(tasks: &[Task<'_>], rank: usize) -> Vec<Wanted> {
    let count = tasks.len();
    let copies =
        |rank, start: usize, len: usize| (start..start + len).map(move |position| Wanted::Copy { rank, position });
    let reductions = |ranks, start: usize, len: usize| {
        (start..start + len).map(|position| Wanted::Reduction { ranks, position }).collect()
    };
    let gathered = |shares: Shares<'_>| (0..count).flat_map(|from| copies(from, 0, shares.of(from).len)).collect();
    match tasks[rank] {
        Task::Allreduce { len } => reductions(count, 0, len),
        Task::Reduce { len, root } if rank == root => reductions(count, 0, len),
        Task::Reduce { len, .. } => copies(rank, 0, len).collect(),
        Task::Broadcast { len, root } => copies(root, 0, len).collect(),
        Task::AllGather { shares, .. } => gathered(shares),
        Task::Gather { shares, root } if rank == root => gathered(shares),
        Task::Gather { .. } => Vec::new(),
        Task::Scatter { root, .. } => {
            let Task::Scatter { shares, .. } = tasks[root] else { panic!("the ranks' tasks differ") };
            copies(root, shares.start(rank), shares.of(rank).len).collect()
        }
        Task::ReduceScatter { shares } => reductions(count, shares.start(rank), shares.of(rank).len),
        Task::AllToAll { .. } => {
            let from = |from: usize| {
                let Task::AllToAll { send, .. } = tasks[from] else { panic!("the ranks' tasks differ") };
                copies(from, send.start(rank), send.of(rank).len)
            };
            (0..count).flat_map(from).collect()
        }
        Task::Scan { len, exclusive: true } if rank == 0 => copies(0, 0, len).collect(),
        Task::Scan { len, exclusive } => reductions(rank + usize::from(!exclusive), 0, len),
    }
}

pub(super) fn check(tasks: &[Task<'_>], machine: &Machine, claims_rank_order: bool) -> Result<(), Flaw> {
    let mut proved = HashSet::new();
    for (rank, task) in tasks.iter().enumerate() {
        let require = |holds: bool, kind| if holds { Ok(()) } else { Err(Flaw { rank, kind }) };
        let (output, wanted) = (machine.output(rank), wanted(tasks, rank));
        require(output.len() == wanted.len(), FlawKind::WrongResult)?;
        let mut last_proved = None;
        for (&value, wanted) in output.iter().zip(wanted) {
            match wanted {
                Wanted::Copy { rank, position } => {
                    require(value == Value::original(rank, position), FlawKind::WrongResult)?
                }
                Wanted::Reduction { ranks, position } => {
                    require(value != Value::UNWRITTEN && value.position as usize == position, FlawKind::WrongResult)?;
                    let claim = (value.expression, ranks);
                    if last_proved.replace(claim) != Some(claim) && proved.insert(claim) {
                        let (mut found, leans_left) = machine.expressions.flatten(value.expression);
                        let in_rank_order = leans_left && found.is_sorted();
                        found.sort_unstable();
                        require(found.into_iter().eq(0..ranks), FlawKind::WrongResult)?;
                        require(in_rank_order || !claims_rank_order, FlawKind::NotInRankOrder)?;
                    }
                }
            }
        }
        require(!matches!(task, Task::Allreduce { .. }) || output == machine.output(0), FlawKind::RanksDiffer)?;
        require(!task.operation().is_confirmed() || machine.has_heard_from_all(rank), FlawKind::Unconfirmed)?;
    }
    Ok(())
}
