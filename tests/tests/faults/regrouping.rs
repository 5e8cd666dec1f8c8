//! Survivors that carry on: who has a quorum, and what the launcher's word adds.

use std::time::Duration;

use dist::{CollectiveError, Communicator, ReduceOp, RpcAgent, Transport};
use rustix::process::Signal;

use crate::harness::{Job, Spec, TRANSPORTS, linger, mark, ranks_run, send_self};

/// Sums the members' job ranks without end, and regroups whenever that is due. After the first sum of each group, it
/// marks `with [RANKS]` and asks `is_done`.
pub(crate) fn carry_on(comm: &Communicator, is_done: impl Fn(&Communicator) -> bool) -> Result<(), CollectiveError> {
    let (mut comm, mut is_new) = (comm.clone(), true);
    loop {
        let mut sums = [comm.job_rank() as u64, comm.regroup_due(Duration::from_millis(10)).into()];
        match comm.allreduce(&mut sums, ReduceOp::Sum) {
            Err(error) if error.is_survivable() => sums[1] = 1,
            Err(error) => return Err(error),
            Ok(()) => {
                assert_eq!(sums[0] as usize, comm.membership().ranks.iter().sum::<usize>());
                if std::mem::take(&mut is_new) {
                    mark(&format!("with {:?}", comm.membership().ranks));
                    if is_done(&comm) {
                        return Ok(());
                    }
                }
            }
        }
        if sums[1] > 0 {
            (comm, is_new) = (comm.regroup()?, true);
        }
    }
}

/// The rank `VICTIM` gets `SIGNAL`, and the others end once they are without it.
fn lose_one(comm: &Communicator) -> Result<(), CollectiveError> {
    let [victim, signal] = ["VICTIM", "SIGNAL"].map(|name| std::env::var(name).unwrap().parse::<i32>().unwrap());
    carry_on(comm, |comm| {
        if comm.job_rank() == victim as usize {
            send_self(Signal::from_named_raw(signal).unwrap());
        }
        !comm.membership().ranks.contains(&(victim as usize))
    })
}

fn losing(ranks: usize, transport: Transport, victim: usize, signal: Signal) -> Spec {
    Spec::new(ranks, transport).env("VICTIM", victim).env("SIGNAL", signal.as_raw()).env("DIST_HEARTBEAT_TIMEOUT", 2)
}

#[track_caller]
fn finishes(job: &mut Job, process: usize, words: &[&str]) {
    let (code, output) = job.exit(process);
    job.check(code == Some(0) && words.iter().all(|words| output.contains(words)), || {
        format!("{code:?}, or no {words:?}")
    });
}

#[test]
fn on_one_host_either_rank_of_two_outlives_the_other() {
    ranks_run(lose_one);
    for (transport, victim) in TRANSPORTS.into_iter().flat_map(|transport| [(transport, 0), (transport, 1)]) {
        let mut job = losing(2, transport, victim, Signal::KILL).start();
        finishes(&mut job, 1 - victim, &[&format!("with [{}]", 1 - victim)]);
    }
}

/// Resets this rank's TCP connections, which over shared memory are only those of the control lane.
#[allow(unsafe_code)]
fn reset_connections() {
    for descriptor in 3..100 {
        // SAFETY: each call gets an address with its length, and fails on a descriptor that is no connected socket.
        unsafe {
            let (mut peer, mut len) = (std::mem::zeroed::<libc::sockaddr>(), size_of::<libc::sockaddr>() as u32);
            if libc::getpeername(descriptor, &mut peer, &mut len) == 0 && i32::from(peer.sa_family) == libc::AF_INET {
                peer.sa_family = libc::AF_UNSPEC as _;
                assert_eq!(libc::connect(descriptor, &peer, len), 0);
            }
        }
    }
}

#[test]
fn the_exit_of_a_rank_that_went_on_alone_does_not_let_the_other_go_on_too() {
    ranks_run(|comm| {
        comm.barrier()?;
        if comm.rank() == 1 {
            reset_connections();
        }
        carry_on(comm, |comm| comm.world_size() == 1)
    });
    let mut job = Spec::new(2, Transport::Shm).start();
    finishes(&mut job, 0, &["with [0]"]);
    job.blames(1, "end", 0, "no quorum");
}

#[test]
fn only_rank_0_of_two_outlives_a_frozen_peer_unless_the_launcher_kills_that() {
    ranks_run(lose_one);
    let spec = |victim| losing(2, Transport::Auto, victim, Signal::STOP);
    let (mut first, mut second, mut launched) = (spec(1).start(), spec(0).start(), spec(0).launch("--min-ranks 1"));
    finishes(&mut first, 0, &["with [0]"]);
    finishes(&mut launched, 0, &["with [1]", "was frozen, so distrun killed it"]);
    second.blames(1, "end", 0, "no quorum");
}

#[test]
fn the_launcher_explains_a_job_that_cannot_go_on() {
    // Nobody is told to regroup.
    if std::env::var("PLAIN").is_ok() {
        ranks_run(|comm| if comm.rank() == 2 { send_self(Signal::KILL) } else { comm.barrier() });
    } else if std::env::var("RANK").is_ok_and(|rank| std::env::var("EARLY") == Ok(rank)) {
        std::process::exit(9);
    }
    ranks_run(lose_one);
    let spec = || losing(3, Transport::Auto, 2, Signal::KILL);
    for (mut job, status, words) in [
        (spec().launch("--min-ranks 3"), 137, "too few ranks were left"),
        (spec().env("PLAIN", 1).launch("--elastic"), 137, "that takes a call of `regroup`"),
        (spec().env("EARLY", 2).launch("--min-ranks 3"), 9, "too few ranks were left"),
    ] {
        let (code, output) = job.exit(0);
        let is_right = code == Some(status) && output.contains("because of rank 2") && output.contains(words);
        job.check(is_right, || format!("{code:?}, or no {words:?}"));
    }
}

#[test]
fn an_elastic_job_at_its_minimum_waits_for_rank_0s_replacement() {
    ranks_run(lose_one);
    for mut job in TRANSPORTS.map(|transport| losing(3, transport, 0, Signal::KILL).launch("--min-ranks 3 --elastic")) {
        finishes(&mut job, 0, &["with [1, 2, 3]", "has joined in place of rank 0"]);
    }
}

#[test]
fn survivors_keep_their_rpc_addresses_through_a_regroup() {
    ranks_run(|comm| {
        let (agent, me) = (RpcAgent::new(comm.backend().clone()), comm.rank());
        agent.register("who", move |_| Ok(vec![me as u8]));
        // Some links are open before the loss, and the others open after it.
        agent.rpc_sync(1, "who", &[]).unwrap();
        lose_one(comm)?;
        (1..4).for_each(|rank| assert_eq!(agent.rpc_sync(rank, "who", &[]).unwrap(), [rank as u8]));
        assert_eq!(agent.rpc_sync(0, "who", &[]).unwrap_err().rank(), Some(0));
        mark("called");
        linger()
    });
    for mut job in TRANSPORTS.map(|transport| losing(4, transport, 0, Signal::KILL).start()) {
        (1..4).for_each(|rank| drop(job.succeeds(rank, "called")));
    }
}

mod namespaces {
    use dist_tests::Network;

    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn across_hosts_rank_1_of_two_needs_the_launchers_word() {
        ranks_run(lose_one);
        let network = Network::new(2);
        let spec = |ranks, victim, signal| losing(ranks, Transport::Auto, victim, signal);
        let [mut second, mut first] = [0, 1].map(|victim| spec(2, victim, Signal::KILL).start_on(&network, &[0, 1]));
        finishes(&mut first, 0, &["with [0]"]);
        for (victim, signal) in [(0, Signal::KILL), (1, Signal::KILL), (0, Signal::STOP)] {
            let mut job = spec(1, victim, signal).launch_on(&network, 2, "--min-ranks 1");
            finishes(&mut job, 1 - victim, &[&format!("with [{}]", 1 - victim)]);
            finishes(&mut job, victim, &["finished without"]);
        }
        second.blames(1, "end", 0, "no quorum");
    }

    #[test]
    #[ignore = "needs root"]
    fn a_job_outlives_node_0_and_still_replaces_ranks() {
        ranks_run(|comm| {
            carry_on(comm, |comm| {
                if (comm.job_rank(), &comm.membership().ranks[..]) == (2, &[1, 2]) {
                    send_self(Signal::KILL);
                }
                comm.membership().ranks == [1, 3]
            })
        });
        let network = Network::new(3);
        let mut job = Spec::new(1, Transport::Auto).launch_on(&network, 3, "--elastic");
        (0..3).for_each(|node| drop(job.line(node, "with [0, 1, 2]")));
        job.signal(0, Signal::KILL);
        finishes(&mut job, 1, &["the launcher of node 0 was lost", "with [1, 3]"]);
        finishes(&mut job, 2, &["has joined in place of rank 2", "with [1, 3]"]);
    }
}
