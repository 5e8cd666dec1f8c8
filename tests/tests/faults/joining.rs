//! Processes that join a running job.

use std::time::{Duration, Instant};

use dist::{CallContext, RpcAgent, RpcError, RpcOptions, Transport};
use rustix::process::Signal;

use crate::harness::{Job, Spec, TRANSPORTS, folder, mark, ranks_run};
use crate::regrouping::carry_on;

#[path = "../../../crates/dist-rs/examples/actor_learner.rs"]
#[expect(dead_code, reason = "its `main`")]
mod actor_learner;

/// Starts a process that joins through the master's address, and gives its number.
fn join(job: &mut Job, variables: &[(&str, &str)]) -> usize {
    let master = job.master();
    job.join(None, &[&[("DIST_JOIN", &*master)], variables].concat())
}

#[test]
fn a_process_that_does_not_fit_is_told_why_and_the_job_is_not_disturbed() {
    ranks_run(|comm| carry_on(comm, |_| false));
    let mut job = Spec::new(2, Transport::Auto).env("DIST_RUN_ID", "this").start();
    job.succeeds(0, "with [0, 1]");
    for (name, value) in [
        ("DIST_SECRET", "another"),
        ("DIST_RUN_ID", "another"),
        ("DIST_HEARTBEAT_TIMEOUT", "7"),
        ("DIST_TRANSPORT", "tcp"),
        ("DIST_MIN_RANKS", "2"),
    ] {
        let mismatched = join(&mut job, &[(name, value)]);
        let error = job.event(mismatched, "end").message;
        job.check(error.contains("cannot join") && error.contains(name), || format!("{name} is not named"));
    }
    let fitting = join(&mut job, &[]);
    for process in [0, 1, fitting] {
        job.succeeds(process, "with [0, 1, 2]");
    }
    assert_eq!(job.lines(0).iter().filter(|line| line.starts_with("@with")).count(), 2);
}

#[test]
fn a_process_that_comes_after_the_end_or_waits_through_it_is_told_so() {
    ranks_run(|comm| {
        comm.barrier()?;
        crate::harness::mark("met");
        while !comm.regroup_due(Duration::from_secs(1)) {}
        Ok(())
    });
    let mut job = Spec::new(2, Transport::Auto).start();
    job.succeeds(0, "met");
    let waiting = join(&mut job, &[]);
    (0..2).for_each(|rank| drop(job.exit(rank)));
    for process in [waiting, join(&mut job, &[])] {
        let error = job.event(process, "end").message;
        job.check(error.contains("no job to join"), || format!("process {process} should find no job"));
    }
}

#[test]
fn the_masters_port_outlives_every_first_rank_and_open_files_stay_flat() {
    const REPLACEMENTS: usize = 24;
    ranks_run(|comm| carry_on(comm, |_| false));
    for mut job in TRANSPORTS.map(|transport| Spec::new(4, transport).start()) {
        let mut members = vec![0, 1, 2, 3];
        let mut replace = |job: &mut Job, place: usize| {
            members.iter().for_each(|&member| drop(job.succeeds(member, &format!("with {members:?}"))));
            job.signal(members.remove(place), Signal::KILL);
            members.push(join(job, &[]));
            members.iter().for_each(|&member| drop(job.succeeds(member, &format!("with {members:?}"))));
            members[0]
        };
        // The lowest rank has the port, so it moves each time. Then that rank stays, and all others come and go.
        let stayer = (0..4).map(|_| replace(&mut job, 0)).last().unwrap();
        let pid = job.pid(stayer);
        let count = || {
            let entries = |what| std::fs::read_dir(format!("/proc/{pid}/{what}")).unwrap().count();
            let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
            [entries("fd"), entries("task"), maps.matches("memfd:").count()]
        };
        let before = count();
        (0..REPLACEMENTS).for_each(|_| _ = replace(&mut job, 1));
        // Links open on first use, so a few more or fewer is no leak. One for each replacement is.
        let is_flat = || count().into_iter().zip(before).all(|(now, before)| now < before + REPLACEMENTS / 3);
        let start = Instant::now();
        while !is_flat() && start.elapsed() < Duration::from_secs(10) {
            std::thread::sleep(Duration::from_millis(20));
        }
        assert!(is_flat(), "files, threads and shared regions went from {before:?} to {:?}", count());
    }
}

#[test]
fn a_world_of_one_is_joined_and_outlived() {
    ranks_run(|comm| carry_on(comm, |_| false));
    for mut job in TRANSPORTS.map(|transport| Spec::new(1, transport).env("DIST_MIN_RANKS", 1).start()) {
        job.succeeds(0, "with [0]");
        join(&mut job, &[]);
        (0..2).for_each(|process| drop(job.succeeds(process, "with [0, 1]")));
        job.signal(0, Signal::KILL);
        job.succeeds(1, "with [1]");
    }
}

#[test]
fn elastic_agents_call_and_serve_a_joiner_and_shut_down_with_it() {
    ranks_run(|comm| {
        let make = || RpcAgent::with_options(comm.backend().clone(), RpcOptions::default().elastic(true));
        let (agent, own) = (make(), comm.job_rank() as u8);
        agent.register("who", move |_| Ok(vec![own, CallContext::current().unwrap().caller() as u8]));
        // The first ranks drop this one before the joiner comes.
        let second = Some(make()).filter(|_| own == 3);
        carry_on(comm, |comm| comm.membership().ranks == [1, 2, 3])?;

        assert_eq!((agent.rank(), agent.world_size()), (own.into(), 4));
        (1..4).for_each(|rank| assert_eq!(agent.rpc_sync(rank.into(), "who", b"").unwrap(), [rank, own]));
        for (agent, gone) in second.iter().map(|second| (second, 1)).chain([(&agent, 0)]) {
            let error = agent.rpc_sync(gone, "who", b"").unwrap_err();
            assert!(matches!(error, RpcError::NoConnection { rank, .. } if rank == gone), "{error}");
        }
        agent.shutdown().unwrap();
        mark("served");
        Ok(())
    });
    for mut job in TRANSPORTS.map(|transport| Spec::new(3, transport).start()) {
        (0..3).for_each(|rank| drop(job.succeeds(rank, "with [0, 1, 2]")));
        job.signal(0, Signal::KILL);
        (1..3).for_each(|rank| drop(job.succeeds(rank, "with [1, 2]")));
        join(&mut job, &[]);
        (1..4).for_each(|process| drop(job.succeeds(process, "served")));
    }
}

#[test]
fn learners_train_on_while_a_killed_actor_is_replaced() {
    ranks_run(|comm| {
        let stop = std::path::PathBuf::from(std::env::var("STOP").unwrap());
        actor_learner::run(comm, |step| step >= 200 && stop.exists()).unwrap();
        Ok(())
    });
    let stop = folder("actors").join("stop");
    let mut job = Spec::new(4, Transport::Auto).env("STOP", stop.display()).launch("--min-ranks 3 --elastic");
    job.line(0, "actors {2, 3}");
    let pid = job.line(0, "[rank 2] acting").rsplit(' ').next().unwrap().parse().unwrap();
    rustix::process::kill_process(rustix::process::Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
    job.line(0, "actors {3, 4}");
    std::fs::write(stop, "").unwrap();

    let (code, output) = job.exit(0);
    let reward: f32 = output.rsplit_once("expected reward ").unwrap().1[..5].parse().unwrap();
    job.check(code == Some(0) && reward > 0.75, || format!("status {code:?}, and a reward of {reward}"));
    assert_eq!(output.matches("replacing it").count(), 1, "{output}");
}
