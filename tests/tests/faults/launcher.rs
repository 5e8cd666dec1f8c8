//! The library and `distrun` together.

use std::thread::sleep;
use std::time::Duration;

use dist::{ReduceOp, Transport};
use rustix::process::Signal;

use crate::harness::{Spec, TRANSPORTS, linger, ranks_run, send_self};

fn summary_has(spec: impl Fn(Transport) -> Spec, status: i32, messages: &[&str]) {
    for mut job in TRANSPORTS.map(|transport| spec(transport).launch("")) {
        let (code, output) = job.exit(0);
        let summary = output.split_once("distrun: ").unwrap_or_default().1;
        assert!(code == Some(status) && messages.iter().all(|message| summary.contains(message)), "{code:?}\n{output}");
    }
}

#[test]
fn the_summary_names_a_rank_that_exits_after_its_victims() {
    ranks_run(|comm| {
        comm.barrier()?;
        if comm.rank() == 2 {
            comm.backend().abort("bad batch");
            sleep(Duration::from_secs(2));
            eprintln!("last words");
            std::process::exit(42);
        }
        comm.barrier()
    });
    summary_has(|transport| Spec::new(4, transport), 42, &["because of rank 2", "bad batch", "last words"]);
}

#[test]
fn the_summary_names_a_rank_that_left_early() {
    ranks_run(|comm| if comm.rank() == 1 { Ok(()) } else { comm.barrier() });
    summary_has(|transport| Spec::new(4, transport), 1, &["because of rank 1", "exited with status 0"]);
}

#[test]
fn the_summary_names_a_frozen_rank() {
    ranks_run(|comm| {
        comm.barrier()?;
        if comm.rank() == 0 {
            send_self(Signal::STOP);
        }
        comm.barrier()
    });
    summary_has(|transport| Spec::new(3, transport).env("DIST_HEARTBEAT_TIMEOUT", 2), 1, &["because of rank 0"]);
}

#[test]
fn the_summary_names_the_rank_that_made_another_call() {
    ranks_run(|comm| comm.allreduce(&mut vec![0.0f32; if comm.rank() == 2 { 5 } else { 500_000 }], ReduceOp::Sum));
    summary_has(|transport| Spec::new(4, transport), 1, &["because of rank 2", "ranks disagree"]);
}

#[test]
fn the_summary_names_a_rank_that_never_came() {
    if std::env::var("RANK").is_ok_and(|rank| rank == "2") {
        linger();
    }
    ranks_run(|_| Ok(()));
    let (code, output) = Spec::new(3, Transport::Auto).env("DIST_TIMEOUT", 3).launch("").exit(0);
    assert!(code == Some(1) && output.contains("because of rank 2"), "{code:?}\n{output}");
}

#[test]
fn eight_jobs_started_at_once_do_not_meet() {
    ranks_run(|comm| {
        let job: u32 = std::env::var("JOB").unwrap().parse().unwrap();
        let mut all = [0; 3];
        for _ in 0..100 {
            comm.all_gather(&[job], &mut all)?;
            assert_eq!(all, [job; 3]);
        }
        Ok(())
    });
    let jobs = Vec::from_iter((0..8).map(|job| Spec::new(3, TRANSPORTS[job % 2]).env("JOB", job).launch("")));
    for mut job in jobs {
        let (code, output) = job.exit(0);
        assert_eq!((code, output.matches("@end").count()), (Some(0), 3), "{output}");
    }
}
