//! Jobs that span hosts. `cargo xtask integration --namespaces` runs them.

use std::time::Duration;

use dist::{ReduceOp, Transport};
use dist_tests::Network;
use rustix::process::Signal;

use crate::harness::{Event, Spec, linger, mark, now, ranks_run, report, send_self};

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
