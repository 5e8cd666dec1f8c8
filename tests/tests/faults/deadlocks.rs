//! Ranks that wait for each other.

use std::sync::mpsc;
use std::thread::{self, sleep};
use std::time::Duration;

use dist::{CollectiveError, Communicator, ReduceOp, Transport};
use dist_engine::CallSite;

use crate::harness::{Job, Spec, mark, on_each_transport, ranks_run};

const SECOND: Duration = Duration::from_secs(1);
/// A deadlock is found after 2 s. The rest is for a busy machine.
const LIMIT: Duration = Duration::from_secs(4);

/// Left to itself, the test harness keeps a thread with a timer in each rank.
fn spec(ranks: usize, transport: Transport) -> Spec {
    Spec::new(ranks, transport).env("RUST_TEST_THREADS", 1)
}

/// How a report names the line of this file that ends with a comment of this `name`.
fn line(name: &str) -> String {
    let index = include_str!("deadlocks.rs").lines().position(|line| line.ends_with(&format!("// {name}")));
    format!(" at {}:{}:", file!(), index.unwrap() + 1)
}

/// Every rank prints the cycle, which has these waits, and fails with it.
fn all_fail(ranks: usize, waits: &[String]) {
    for mut job in on_each_transport(|transport| spec(ranks, transport)) {
        for rank in 0..ranks {
            let (began, error) = (job.event(rank, "stuck"), job.blames(rank, "end", 0, "deadlock:"));
            job.within(&began, &error, LIMIT);
            job.line(rank, &format!("dist: rank {rank} gives up in a deadlock:"));
            job.check(waits.iter().all(|wait| error.message.contains(wait)), || format!("no {waits:#?}"));
        }
    }
}

fn begin(comm: &Communicator) -> Result<usize, CollectiveError> {
    comm.barrier()?;
    mark("stuck");
    Ok((comm.rank() + 1) % comm.world_size())
}

#[test]
fn two_large_sends_fail_with_their_lines() {
    ranks_run(|comm| {
        let peer = begin(comm)?;
        comm.send(&vec![0u8; 8 << 20], peer) // sends
    });
    all_fail(2, &[0, 1].map(|rank| format!("rank {rank} waits for rank {} in send{}", 1 - rank, line("sends"))));
}

#[test]
fn a_ring_of_receives_fails_and_so_does_a_rank_that_waits_for_it() {
    ranks_run(|comm| {
        let peer = begin(comm)? % 3;
        Ok(comm.backend().recv(&mut [], peer)?) // ring
    });
    all_fail(
        4,
        &[0, 1, 2].map(|rank| format!("rank {rank} waits for rank {} in recv{}", (rank + 1) % 3, line("ring"))),
    );
}

#[test]
fn two_groups_in_opposite_orders_fail_beside_idle_threads() {
    ranks_run(|comm| {
        let (_work, idle) = mpsc::channel::<()>();
        thread::spawn(move || thread::spawn(move || idle.recv()).join());
        let other = comm.split(0, 0)?;
        match begin(comm)? {
            1 => comm.allreduce_scalar(1, ReduceOp::Sum).map(drop), // first
            _ => other.barrier_async().wait(),                      // second
        }
    });
    let first = format!("rank 0 waits for rank 1 in call 3, allreduce of 1 i32 by sum{}", line("first"));
    all_fail(2, &[first, format!("rank 1 waits for rank 0 in barrier_async (call 1, barrier){}", line("second"))]);
}

#[test]
fn a_library_gives_its_users_call_and_line() {
    #[track_caller]
    fn save(comm: &Communicator) -> Result<(), CollectiveError> {
        let _call = CallSite::enter("save");
        comm.submit(|comm| comm.barrier_async().wait()).wait()
    }
    ranks_run(|comm| {
        let other = comm.duplicate();
        if begin(comm)? == 1 {
            save(&other)?; // save
        }
        comm.barrier()
    });
    all_fail(2, &[format!("rank 0 waits for rank 1 in save (call 1, barrier){}", line("save"))]);
}

#[test]
fn a_cycle_that_another_thread_can_end_is_printed_and_outlived() {
    ranks_run(|comm| {
        let peer = begin(comm)?;
        thread::scope(|scope| {
            if comm.rank() == 0 {
                scope.spawn(|| (sleep(LIMIT + SECOND), comm.send(&[0u8], peer).unwrap()));
            }
            comm.recv(&mut [0u8], peer) // late
        })?;
        if comm.rank() == 1 { comm.send(&[0u8], peer) } else { Ok(()) }
    });
    let mut job = spec(2, Transport::Auto).start();
    for rank in 0..2 {
        job.succeeds(rank, "end");
        job.line(rank, &format!("rank 1 waits for rank 0 in recv{}", line("late")));
        let printed = job.lines(rank).iter().filter(|line| line.contains("sees a deadlock")).count();
        job.check(printed == 1, || format!("rank {rank} printed {printed} cycles"));
    }
}

fn says_nothing(job: &mut Job, ranks: usize) {
    (0..ranks).for_each(|rank| drop(job.succeeds(rank, "end")));
    let output = job.transcript();
    job.check(!output.contains("dist:"), || "a false alarm".to_owned());
}

#[test]
fn a_slow_rank_and_a_timed_receive_are_no_deadlock() {
    ranks_run(|comm| {
        match comm.rank() {
            0 => sleep(LIMIT),
            1 => drop(comm.backend().recv_timeout(&mut [], 2, LIMIT).unwrap_err()),
            _ => {}
        }
        comm.barrier()
    });
    says_nothing(&mut spec(4, Transport::Auto).start(), 4);
}

mod namespaces {
    use dist_tests::Network;

    use super::*;

    /// Both ranks are in a receive for seconds, while the request crosses.
    #[test]
    #[ignore = "needs root"]
    fn a_slow_network_is_no_deadlock() {
        ranks_run(|comm| {
            let mut request = vec![0u8; 250_000];
            match comm.rank() {
                0 => (0..2).try_for_each(|_| comm.send(&request, 1)).and_then(|()| comm.recv(&mut [0u8], 1)),
                _ => (0..2).try_for_each(|_| comm.recv(&mut request, 0)).and_then(|()| comm.send(&[0u8], 0)),
            }
        });
        let network = Network::new(2);
        network.shape("400kbit");
        network.host(0).run("echo 4096 4194304 4194304 > /proc/sys/net/ipv4/tcp_wmem");
        says_nothing(&mut spec(2, Transport::Auto).start_on(&network, &[0, 1]), 2);
    }
}
