//! A rank that ends cleanly while others go on.

use std::thread::sleep;
use std::time::Duration;

use dist::{ReduceOp, Transport};
use rustix::process::{Signal, getpid, kill_process};

use crate::harness::{Spec, linger, mark, now, on_each_transport, ranks_run, report};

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
fn a_rank_that_leaves_outwaits_a_short_freeze_and_tells_of_a_long_one() {
    ranks_run(|comm| {
        comm.barrier()?;
        if comm.rank() == 1 {
            mark("fault");
            kill_process(getpid(), Signal::STOP).unwrap();
            let mut message = vec![0u8; 1 << 20];
            return comm.recv(&mut message, 0).map(|()| assert!(message.iter().all(|&byte| byte == 7)));
        }
        sleep(Duration::from_millis(300));
        comm.send(&vec![7u8; 1 << 20], 1)?;
        mark("leaving");
        if std::env::var("TRY").is_ok() { comm.try_leave() } else { Ok(()) }
    });
    let impatient = |transport| Spec::new(2, transport).env("DIST_HEARTBEAT_TIMEOUT", 2);
    let [short, long] = [on_each_transport(|transport| Spec::new(2, transport)), on_each_transport(impatient)];
    impatient(Transport::Tcp).env("TRY", 1).start().blames(0, "end", 1, "may not have reached");
    for mut job in long {
        job.line(0, "dist: rank 0 has left, and what it last sent may not have reached rank 1");
        assert_eq!(job.exit(0).0, Some(0));
    }
    for mut job in short {
        let leaving = job.event(0, "leaving");
        sleep((leaving.at + 3 * SECOND).saturating_sub(now()));
        job.catch_up();
        job.check(!job.has_ended(0), || "rank 0 did not wait".to_owned());
        job.signal(1, Signal::CONT);
        job.succeeds(1, "end");
        let (code, output) = job.exit(0);
        job.check(code == Some(0) && !output.contains("dist:"), || "rank 0 complained".to_owned());
    }
}

mod namespaces {
    use dist_tests::Network;

    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn the_last_message_outlasts_five_seconds_of_lost_packets() {
        ranks_run(|comm| {
            comm.barrier()?;
            if comm.rank() == 1 {
                // What reaches a socket that is closed makes its kernel drop the rest.
                sleep(3 * SECOND);
                comm.send(&[0u8], 0)?;
                return comm.recv(&mut [0u8; 1000], 0);
            }
            mark("ready");
            sleep(2 * SECOND);
            comm.send(&[1u8; 1000], 1)
        });
        let network = Network::new(2);
        let mut jobs = [(); 4].map(|()| Spec::new(2, Transport::Auto).start_on(&network, &[0, 1]));
        jobs.iter_mut().for_each(|job| drop(job.event(0, "ready")));
        network.cut(0);
        sleep(7 * SECOND);
        network.heal(0);
        jobs.iter_mut().for_each(|job| drop(job.succeeds(1, "end")));
    }

    #[test]
    #[ignore = "needs root"]
    fn what_a_mailbox_accepted_crosses_a_slow_link_after_its_rank_has_left() {
        const PIECES: usize = 10;
        ranks_run(|comm| {
            let (mailbox, mut got) = (comm.backend().group().mailbox(), 0);
            for _ in (0..PIECES).filter(|_| comm.rank() == 0) {
                mailbox.wait(None, || mailbox.try_send(1, 0, &[&[1; 150_000]]).unwrap().then_some(()));
            }
            while comm.rank() == 1 && got < PIECES {
                mailbox.wait(None, || mailbox.try_recv(0, |_, _| got += 1).unwrap().then_some(()));
            }
            Ok(())
        });
        let network = Network::new(2);
        network.shape("2mbit");
        // Large buffers, so that all is accepted long before it has crossed, and for longer than a rank may be silent.
        network.host(0).run("echo 4096 4194304 4194304 > /proc/sys/net/ipv4/tcp_wmem");
        let mut job = Spec::new(2, Transport::Auto).env("DIST_HEARTBEAT_TIMEOUT", 4).start_on(&network, &[0, 1]);
        job.succeeds(1, "end");
        let (code, output) = job.exit(0);
        job.check(code == Some(0) && !output.contains("may not have reached"), || "rank 0 gave up".to_owned());
    }
}
