//! A rank that ends cleanly while others go on.

use std::thread::sleep;
use std::time::Duration;

use dist::ReduceOp;
use rustix::process::Signal;

use crate::harness::{Spec, linger, mark, on_each_transport, ranks_run, report, suffer};

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn a_clean_exit_fails_the_calls_that_the_rank_never_made_within_a_second() {
    ranks_run(|comm| {
        comm.barrier()?;
        if comm.rank() == 2 {
            sleep(Duration::from_millis(300));
            return Ok(());
        }
        report("allreduce", &comm.allreduce(&mut vec![1u64; 100_000], ReduceOp::Sum));
        report("recv", &comm.recv(&mut [0u8], 2));
        linger()
    });
    for mut job in on_each_transport(|transport| Spec::new(5, transport)) {
        let left = job.succeeds(2, "end");
        for (rank, call) in [0, 1, 3, 4].into_iter().flat_map(|rank| [(rank, "allreduce"), (rank, "recv")]) {
            let error = job.blames(rank, call, 2, "left");
            job.within(&left, &error, SECOND);
        }
    }
}

#[test]
fn calls_that_a_rank_made_before_its_exit_still_complete() {
    ranks_run(|comm| {
        let me = comm.rank();
        comm.barrier()?;
        if me > 0 {
            sleep(SECOND);
        }
        let mut shared = [if me == 0 { 7u32 } else { 0 }; 100];
        comm.broadcast(&mut shared, 0)?;
        assert_eq!(shared, [7; 100]);
        if me == 0 {
            return (1..3).try_for_each(|to| comm.send(&[to as u64; 500], to));
        }
        let mut message = [0u64; 500];
        comm.recv(&mut message, 0)?;
        assert_eq!(message, [me as u64; 500]);
        // Those who stay can still talk to each other.
        comm.sendrecv(&[1u8], 3 - me, &mut [0], 3 - me)
    });
    for mut job in on_each_transport(|transport| Spec::new(3, transport)) {
        (0..3).for_each(|rank| drop(job.succeeds(rank, "end")));
    }
}

#[test]
fn the_end_of_a_large_message_arrives_although_its_sender_exits_at_once() {
    ranks_run(|comm| {
        let sent = Vec::from_iter(0..4_000_000u32);
        if comm.rank() == 0 {
            // Bytes left unread in a closed socket would make the kernel reset the connection.
            return comm.send(&sent, 1);
        }
        comm.send(&[0u8; 100], 0)?;
        let mut received = vec![0; sent.len()];
        comm.recv(&mut received, 0)?;
        assert!(received == sent);
        Ok(())
    });
    for mut job in on_each_transport(|transport| Spec::new(2, transport)) {
        (0..2).for_each(|rank| drop(job.succeeds(rank, "end")));
    }
}

#[test]
fn leaving_does_not_wait_long_for_a_rank_that_is_frozen() {
    ranks_run(|comm| {
        comm.barrier()?;
        if comm.rank() == 1 {
            suffer(Signal::STOP);
        }
        sleep(Duration::from_millis(300));
        comm.send(&[0u8; 10_000], 1)?;
        mark("leaving");
        Ok(())
    });
    for mut job in on_each_transport(|transport| Spec::new(2, transport)) {
        let leaving = job.event(0, "leaving");
        assert_eq!(job.exit(0).0, Some(0));
        // Far below the 30 seconds after which the frozen rank would count as lost.
        let took = crate::harness::now() - leaving.at;
        job.check(took < 10 * SECOND, || format!("leaving took {took:?}"));
    }
}
