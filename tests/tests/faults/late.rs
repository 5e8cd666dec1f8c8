//! A rank that is alive, but not where the others wait for it.

use std::thread::sleep;
use std::time::{Duration, Instant};

use dist::{Algorithm, CollectiveError, Communicator, ReduceOp};

use crate::harness::{Spec, linger, on_each_transport, ranks_run};

const LATE: usize = 3;

/// Five ranks. Start-up has the usual timeout, so that a busy machine does not fail it.
fn all_but_the_late_rank(
    comm: &Communicator,
    call: impl FnOnce(&Communicator) -> Result<(), CollectiveError>,
) -> Result<(), CollectiveError> {
    comm.barrier()?;
    if comm.rank() == LATE {
        linger();
    }
    call(&comm.with_timeout(Duration::from_millis(1500)))
}

fn only_the_late_rank_is_named() {
    for mut job in on_each_transport(|transport| Spec::new(5, transport)) {
        for rank in (0..5).filter(|&rank| rank != LATE) {
            job.blames(rank, "end", LATE, "timed out");
        }
    }
}

#[test]
fn a_busy_rank_is_not_lost() {
    ranks_run(|comm| {
        comm.barrier()?;
        let start = Instant::now();
        while comm.rank() == 1 && start.elapsed() < Duration::from_secs(4) {
            std::hint::spin_loop();
        }
        comm.barrier()
    });
    for mut job in on_each_transport(|transport| Spec::new(3, transport).env("DIST_HEARTBEAT_TIMEOUT", 2)) {
        (0..3).for_each(|rank| drop(job.succeeds(rank, "end")));
    }
}

#[test]
fn dist_timeout_bounds_a_call_and_the_late_rank_hears_of_it() {
    ranks_run(|comm| {
        comm.barrier()?;
        if comm.rank() == 1 {
            sleep(Duration::from_secs(5));
        }
        comm.allreduce(&mut [1.0f32; 10], ReduceOp::Sum)
    });
    for mut job in on_each_transport(|transport| Spec::new(3, transport).env("DIST_TIMEOUT", 3)) {
        (0..3).for_each(|rank| drop(job.blames(rank, "end", 1, "timed out")));
    }
}

#[test]
fn a_rank_that_comes_after_a_mismatch_still_shows_who_was_wrong() {
    ranks_run(|comm| {
        comm.barrier()?;
        if comm.rank() == 2 {
            sleep(Duration::from_millis(150));
        }
        comm.all_gather(&vec![0u8; 1 + comm.rank().min(1)], &mut vec![0; 3 + 3 * comm.rank().min(1)])
    });
    for mut job in on_each_transport(|transport| Spec::new(3, transport)) {
        (0..3).for_each(|rank| drop(job.blames(rank, "end", 0, "ranks disagree")));
    }
}

#[test]
fn in_a_barrier_only_the_late_rank_is_named() {
    ranks_run(|comm| all_but_the_late_rank(comm, Communicator::barrier));
    only_the_late_rank_is_named();
}

#[test]
fn in_a_chain_only_the_late_rank_is_named() {
    ranks_run(|comm| {
        all_but_the_late_rank(comm, |comm| comm.with_algorithm(Algorithm::Chain).broadcast(&mut vec![0u8; 64 << 20], 1))
    });
    only_the_late_rank_is_named();
}

#[test]
fn in_a_ring_of_messages_only_the_late_rank_is_named() {
    ranks_run(|comm| {
        comm.barrier()?;
        if comm.rank() == LATE {
            linger();
        }
        // A token that never comes: each rank waits for the one before it.
        comm.recv(&mut [0u8], (comm.rank() + 4) % 5)
    });
    for mut job in on_each_transport(|transport| Spec::new(5, transport).env("DIST_TIMEOUT", 3)) {
        for rank in [4, 0, 1, 2] {
            job.blames(rank, "end", LATE, "timed out");
        }
    }
}

#[test]
fn a_rank_that_is_held_up_in_another_group_is_not_named() {
    ranks_run(|comm| {
        // Ranks 1 and 3 share a sub-group. Rank 1 would wait there for longer than the world waits for rank 1.
        let odd = comm.split(comm.rank() % 2, 0)?;
        all_but_the_late_rank(comm, |world| {
            odd.with_timeout(Duration::from_secs(3)).allreduce(&mut [1u32], ReduceOp::Sum)?;
            world.barrier()
        })
    });
    only_the_late_rank_is_named();
}
