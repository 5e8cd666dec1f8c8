//! Jobs that span hosts. `cargo xtask integration --namespaces` runs them.

use std::io::Read;
use std::time::Duration;

use dist::{ReduceOp, Transport};
use dist_tests::Network;
use rustix::process::Signal;
use socket2::{Domain, Socket, Type};

use crate::harness::{Event, Spec, linger, mark, now, ranks_run, report, send_self};
use crate::starting::{ends_with, meet};

#[test]
#[ignore = "needs root"]
fn a_cut_link_is_named_within_the_heartbeat_timeout_and_a_second() {
    ranks_run(|comm| {
        let mut data = vec![0.0f32; 100_000];
        comm.allreduce(&mut data, ReduceOp::Sum)?;
        mark("working");
        report("call", &std::iter::repeat(()).try_for_each(|()| comm.allreduce(&mut data, ReduceOp::Sum)));
        linger()
    });
    // Rank 0's host, and then another.
    for (cut, hosts) in [(0, [0, 1, 1, 2]), (3, [0, 0, 1, 2])] {
        let network = Network::new(3);
        let spec = Spec::new(4, Transport::Auto).env("DIST_HEARTBEAT_TIMEOUT", 2);
        let mut job = spec.start_on(&network, &hosts);
        (0..4).for_each(|rank| drop(job.event(rank, "working")));
        network.cut(hosts[cut]);
        let fault = Event { at: now(), blamed: Vec::new(), message: String::new() };
        for rank in (0..4).filter(|&rank| rank != cut) {
            let error = job.blames(rank, "call", cut, "was lost");
            job.within(&fault, &error, Duration::from_secs(3));
        }
        // The rank that was cut off can only know that it hears from nobody.
        let error = job.event(cut, "call");
        job.check(error.message.contains("was lost"), || format!("rank {cut} noticed nothing"));
    }
}

#[test]
#[ignore = "needs root"]
fn distrun_names_the_cause_on_every_host() {
    ranks_run(|comm| {
        assert_eq!((comm.world_size(), comm.local_world_size()), (4, 2));
        comm.barrier()?;
        if comm.rank() == 3 {
            send_self(Signal::KILL);
        }
        comm.barrier()
    });
    let network = Network::new(2);
    let mut job = Spec::new(2, Transport::Auto).launch_on(&network, 2, "");
    for node in 0..2 {
        let (code, output) = job.exit(node);
        assert!(code == Some(137) && output.contains("because of rank 3 "), "{code:?}\n{output}");
    }
}

#[test]
#[ignore = "needs root"]
fn what_leaves_a_host_is_encrypted_unless_that_is_turned_off() {
    ranks_run(|comm| {
        const TEXT: &[u8] = b"the weights of a private model";
        let every_protocol = i32::from((libc::ETH_P_ALL as u16).to_be());
        let mut tap = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(every_protocol.into())).unwrap();
        comm.barrier()?;
        comm.broadcast(&mut TEXT.repeat(100), 0)?;
        comm.barrier()?;
        let (mut packet, mut recorded) = (vec![0; 1 << 16], Vec::new());
        while let Ok(len) = tap.read(&mut packet) {
            recorded.extend_from_slice(&packet[..len]);
        }
        assert!(recorded.len() > 100 * TEXT.len());
        mark(if recorded.windows(TEXT.len()).any(|bytes| bytes == TEXT) { "plain" } else { "private" });
        Ok(())
    });
    let network = Network::new(2);
    let default = || Spec::new(2, Transport::Auto);
    for (spec, event) in [(default(), "private"), (default().env("DIST_ENCRYPT", 0), "plain")] {
        let mut job = spec.start_on(&network, &[0, 1]);
        (0..2).for_each(|rank| drop((job.event(rank, event), job.succeeds(rank, "end"))));
    }
}

/// The kernel's own tries would come after 6.3 s and 12.7 s.
#[test]
#[ignore = "needs root"]
fn an_outage_just_under_the_heartbeat_timeout_loses_no_rank() {
    ranks_run(|comm| {
        let mut data = vec![1u32; 1 << 20];
        comm.allreduce(&mut data, ReduceOp::Max)?;
        mark("working");
        let began = std::time::Instant::now();
        while comm.allreduce_scalar(began.elapsed().as_secs(), ReduceOp::Max)? < 7 {
            data.fill(comm.rank() as u32 + 1);
            comm.allreduce(&mut data, ReduceOp::Sum)?;
            assert!(data.iter().all(|sum| *sum == 3));
        }
        Ok(())
    });
    let network = Network::new(2);
    network.shape("1gbit");
    let mut job = Spec::new(2, Transport::Auto).env("DIST_HEARTBEAT_TIMEOUT", 12).start_on(&network, &[0, 1]);
    (0..2).for_each(|rank| drop(job.event(rank, "working")));
    network.cut(1);
    std::thread::sleep(Duration::from_secs(7));
    network.heal(1);
    (0..2).for_each(|rank| drop(job.succeeds(rank, "end")));
}

/// Deep pipelines of each plan, and far more one way than a stream keeps unconfirmed, with all sockets full at times.
#[test]
#[ignore = "needs root"]
fn large_transfers_are_right_on_a_long_link() {
    ranks_run(|comm| {
        let (rank, ranks, len) = (comm.rank() as u32, comm.world_size() as u32, 8 << 20);
        let mut data = Vec::from_iter((0..len).map(|at| at + rank));
        comm.allreduce(&mut data, ReduceOp::Sum)?;
        let sums = || (0..len).map(|at| ranks * at + (0..ranks).sum::<u32>());
        assert!(data.iter().copied().eq(sums()));
        for _ in 0..if ranks == 2 { 10 } else { 0 } {
            if rank == 0 {
                comm.send(&data, 1)?;
            } else {
                data.fill(0);
                comm.recv(&mut data, 0)?;
                assert!(data.iter().copied().eq(sums()));
            }
        }
        Ok(())
    });
    let mut network = Network::new(3);
    network.delay(Duration::from_millis(20));
    for hosts in [&[0, 1][..], &[0, 1, 2], &[0, 0, 1, 1]] {
        let mut job = Spec::new(hosts.len(), Transport::Auto).start_on(&network, hosts);
        (0..hosts.len()).for_each(|rank| drop(job.succeeds(rank, "end")));
    }
}

#[test]
#[ignore = "needs root"]
fn the_master_moves_to_the_next_host_if_the_first_loses_its_rank() {
    meet();
    let network = Network::new(3);
    let mut job = Spec::new(1, Transport::Auto).env("AT_ONCE", 0).launch_on(&network, 3, "--min-ranks 2");
    (1..3).for_each(|node| ends_with(&mut job, node, "@with [1, 2]", 1));
}
