//! A rank of a chaos job. It makes calls until one fails, and panics on a wrong result.

use std::fmt::Debug;
use std::thread::{self, sleep};
use std::time::Duration;

use dist::{CollectiveError, Communicator, Element, Operation, ReduceOp};
use rustix::process::Signal;

use super::plan::{Call, Fault, Plan};
use crate::harness::{mark, send_self};

pub(super) fn run(world: &Communicator, plan: &Plan) -> Result<(), CollectiveError> {
    let me = world.rank();
    let mut groups = vec![world.clone()];
    for colours in &plan.colours[1..] {
        groups.push(world.split(colours[me], me)?);
    }
    for step in 0.. {
        if (me, step) == (plan.victim, plan.step) {
            strike(plan.fault, plan.delay);
        }
        let call = plan.call_of(me, step);
        if call.straggler == me {
            sleep(Duration::from_millis(3));
        }
        let (comm, members) = (&groups[call.group], &plan.members(call.group, me));
        if call.floats { make::<f32>(comm, members, step, call) } else { make::<i32>(comm, members, step, call) }?;

        use Operation::*;
        let disputed = plan.fault == Fault::Mismatch && step == plan.step && members.contains(&plan.victim);
        let hears_from_all = matches!(call.operation, Allreduce | AllGather | ReduceScatter | AllToAll | Barrier);
        assert!(!(disputed && hears_from_all), "wrong result: {call:?} succeeded although ranks disagree on it");
    }
    Ok(())
}

fn strike(fault: Fault, delay: Duration) {
    let signal = match fault {
        Fault::Kill => Signal::KILL,
        Fault::Freeze => Signal::STOP,
        Fault::Mismatch => return mark("fault"),
    };
    thread::spawn(move || {
        sleep(delay);
        send_self(signal);
    });
}

/// Makes the call, and holds what it returns against a plain computation.
fn make<T>(comm: &Communicator, members: &[usize], step: usize, call: Call) -> Result<(), CollectiveError>
where
    T: Element + From<u16> + PartialEq + Debug,
{
    let (me, size, part) = (comm.rank(), members.len(), call.length);
    let (whole, root, op) = (part * size, call.root % size, call.reduction);
    let value = |rank: usize, at: usize| ((at + 131 * members[rank] + 17 * step) * (members[rank] + 1) % 997) as u16;
    let folded = |ranks: usize, at: usize| {
        let values = (0..ranks).map(|rank| value(rank, at));
        match op {
            ReduceOp::Sum => values.sum(),
            ReduceOp::Max => values.max().unwrap(),
            _ => values.min().unwrap(),
        }
    };
    let mine = |count: usize| Vec::from_iter((0..count).map(|at| T::from(value(me, at))));
    let forced = call.operation.algorithms().get(call.algorithm).map(|&algorithm| comm.with_algorithm(algorithm));
    let comm =
        &forced.filter(|forced| forced.algorithm_for::<T>(call.operation, whole).is_ok()).unwrap_or(comm.clone());

    let mut out =
        mine(if matches!(call.operation, Operation::Scatter | Operation::ReduceScatter) { part } else { whole });
    let (made, expected): (_, &dyn Fn(usize) -> u16) = match call.operation {
        Operation::Allreduce => (comm.allreduce(&mut out, op), &|at| folded(size, at)),
        Operation::Reduce => {
            (comm.reduce(&mut out, op, root), &|at| if me == root { folded(size, at) } else { value(me, at) })
        }
        Operation::Broadcast => (comm.broadcast(&mut out, root), &|at| value(root, at)),
        Operation::AllGather => (comm.all_gather(&mine(part), &mut out), &|at| value(at / part, at % part)),
        Operation::Gather => (comm.gather(&mine(part), &mut out, root), &|at| {
            if me == root { value(at / part, at % part) } else { value(me, at) }
        }),
        Operation::Scatter => (comm.scatter(&mine(whole), &mut out, root), &|at| value(root, me * part + at)),
        Operation::ReduceScatter => {
            (comm.reduce_scatter(&mine(whole), &mut out, op), &|at| folded(size, me * part + at))
        }
        Operation::AllToAll => (comm.all_to_all(&mine(whole), &mut out), &|at| value(at / part, me * part + at % part)),
        Operation::Scan => (comm.scan(&mut out, op), &|at| folded(me + 1, at)),
        _ => return comm.barrier(),
    };
    made?;
    for (at, actual) in out.iter().enumerate() {
        assert_eq!(*actual, T::from(expected(at)), "wrong result: element {at} at step {step}, {call:?}");
    }
    Ok(())
}
