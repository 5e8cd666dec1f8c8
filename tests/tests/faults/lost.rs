//! A rank that is killed, panics, freezes or aborts.

use std::sync::Arc;
use std::thread::{self, sleep};
use std::time::Duration;

use dist::{CollectiveError, Communicator, ReduceOp, SubBackend};
use rustix::process::Signal;

use crate::harness::{Job, Spec, linger, mark, on_each_transport, ranks_run, report, send_self};

const SECOND: Duration = Duration::from_secs(1);
/// Long enough for the other ranks to be asleep in their calls.
const SETTLE: Duration = Duration::from_millis(300);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);
const CALLS: [&str; 4] = ["allreduce", "barrier", "recv", "sub-group"];

/// Of four ranks, `victim` suffers `fault` while each of the others is blocked in all of [`CALLS`], a thread for each.
///
/// Nobody exits, so no rank can learn of the failure from a neighbour's end.
fn blocked_until(comm: &Communicator, victim: usize, fault: impl FnOnce()) -> Result<(), CollectiveError> {
    let (me, backend) = (comm.rank(), comm.backend());
    comm.barrier()?;
    if me == victim {
        sleep(SETTLE);
        fault();
        linger();
    }
    let pair = Communicator::new(Arc::new(SubBackend::new(backend.clone(), vec![me, victim])?));
    thread::scope(|scope| {
        scope.spawn(|| report("allreduce", &comm.allreduce(&mut vec![1.0f32; 1 << 20], ReduceOp::Sum)));
        scope.spawn(|| report("barrier", &backend.barrier().map_err(Into::into)));
        scope.spawn(|| report("recv", &backend.recv(&mut [0; 8], victim).map_err(Into::into)));
        scope.spawn(|| report("sub-group", &pair.allreduce(&mut [1u32], ReduceOp::Max)));
    });
    report("afterwards", &comm.barrier());
    linger()
}

fn all_calls_blame(job: &mut Job, victim: usize, words: &str, limit: Duration) {
    let fault = job.event(victim, "fault");
    for rank in (0..4).filter(|&rank| rank != victim) {
        for call in CALLS.into_iter().chain(["afterwards"]) {
            let error = job.blames(rank, call, victim, words);
            job.within(&fault, &error, limit);
        }
    }
}

#[test]
fn a_killed_rank_is_named_in_every_call_within_a_second() {
    ranks_run(|comm| blocked_until(comm, 2, || send_self(Signal::KILL)));
    for mut job in on_each_transport(|transport| Spec::new(4, transport)) {
        all_calls_blame(&mut job, 2, "was lost", SECOND);
    }
}

#[test]
fn rank_0_is_named_like_any_other() {
    ranks_run(|comm| blocked_until(comm, 0, || send_self(Signal::KILL)));
    for mut job in on_each_transport(|transport| Spec::new(4, transport)) {
        all_calls_blame(&mut job, 0, "was lost", SECOND);
    }
}

#[test]
fn a_rank_that_panics_is_named_in_every_call_within_a_second() {
    ranks_run(|comm| {
        blocked_until(comm, 1, || {
            mark("fault");
            panic!("on purpose");
        })
    });
    for mut job in on_each_transport(|transport| Spec::new(4, transport)) {
        all_calls_blame(&mut job, 1, "panicked", SECOND);
    }
}

#[test]
fn a_frozen_rank_is_named_within_the_heartbeat_timeout_and_a_second() {
    ranks_run(|comm| blocked_until(comm, 3, || send_self(Signal::STOP)));
    let spec = |transport| Spec::new(4, transport).env("DIST_HEARTBEAT_TIMEOUT", HEARTBEAT_TIMEOUT.as_secs());
    for mut job in on_each_transport(spec) {
        all_calls_blame(&mut job, 3, "was lost", HEARTBEAT_TIMEOUT + SECOND);
    }
}

#[test]
fn an_abort_from_any_thread_wakes_every_call_on_every_rank() {
    ranks_run(|comm| {
        blocked_until(comm, 1, || {
            thread::scope(|scope| {
                scope.spawn(|| {
                    sleep(SETTLE);
                    mark("fault");
                    comm.backend().abort("the loss is NaN");
                });
                report("own call", &comm.recv(&mut [0u8], 0));
            });
        })
    });
    for mut job in on_each_transport(|transport| Spec::new(4, transport)) {
        all_calls_blame(&mut job, 1, "the loss is NaN", SECOND);
        job.blames(1, "own call", 1, "the loss is NaN");
    }
}

#[test]
fn a_kill_in_the_middle_of_a_transfer_is_named_on_both_ends_of_it() {
    ranks_run(|comm| {
        let mut data = vec![0u8; 32 << 20];
        comm.barrier()?;
        if comm.rank() == 1 {
            thread::spawn(|| {
                sleep(SETTLE);
                send_self(Signal::KILL);
            });
        }
        loop {
            match comm.rank() {
                0 => comm.send(&data, 1)?,
                1 => comm.recv(&mut data, 0).and_then(|()| comm.send(&data, 2))?,
                _ => comm.recv(&mut data, 1)?,
            }
        }
    });
    for mut job in on_each_transport(|transport| Spec::new(3, transport)) {
        let fault = job.event(1, "fault");
        for rank in [0, 2] {
            let error = job.blames(rank, "end", 1, "was lost");
            job.within(&fault, &error, SECOND);
        }
    }
}

#[test]
fn a_group_without_the_lost_rank_carries_on() {
    ranks_run(|comm| {
        let others = comm.split(usize::from(comm.rank() == 0), 0)?;
        if comm.rank() == 0 {
            sleep(SETTLE);
            send_self(Signal::KILL);
        }
        report("world", &comm.barrier());
        let mut data = vec![comm.rank() as u32; 100_000];
        others.allreduce(&mut data, ReduceOp::Sum)?;
        assert!(data.iter().all(|&sum| sum == 6));
        Ok(())
    });
    for mut job in on_each_transport(|transport| Spec::new(4, transport)) {
        for rank in 1..4 {
            job.blames(rank, "world", 0, "was lost");
            job.succeeds(rank, "end");
        }
    }
}
