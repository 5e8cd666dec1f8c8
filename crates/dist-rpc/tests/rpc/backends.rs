//! One contract, over every kind of backend.

use std::sync::Arc;

use dist_rpc::RpcError;
use dist_transport::testing::{Processes, Simulation};
use dist_transport::{Backend, SubBackend, Transport};

use crate::pool::{hundred_chains, serve_bounce};
use crate::support::*;

fn every_rank_calls_every_rank(backend: &Arc<dyn Backend>) {
    let agent = echoing(Arc::clone(backend), options().pool_size(2).registration_grace(LONG));
    serve_bounce(&agent);
    for len in [0, 1, 8192, 8193, 65_536, 300_001, 3 << 20] {
        let args = pattern(len);
        let calls: Vec<_> = (0..agent.world_size()).map(|rank| agent.rpc_async(rank, "echo", &args)).collect();
        backend.barrier().unwrap();
        for (rank, call) in calls.into_iter().enumerate() {
            assert!(call.wait().unwrap() == args && agent.rpc_sync(rank, "echo", &args).unwrap() == args);
        }
    }
    hundred_chains(&agent, (agent.rank() + 1) % agent.world_size());
    agent.shutdown().unwrap();
    backend.barrier().unwrap();
}

fn contract(backend: Arc<dyn Backend>) -> String {
    every_rank_calls_every_rank(&backend);
    if backend.rank() != 1 {
        let pair: Arc<dyn Backend> = Arc::new(SubBackend::new(Arc::clone(&backend), vec![0, 2]).unwrap());
        every_rank_calls_every_rank(&pair);
        let agent = echoing(pair, options().registration_grace(SHORT));
        assert_fails!(agent.rpc_sync(1, "missing", b""), RpcError::FunctionNotFound { rank: 2, .. });
        agent.shutdown().unwrap();
    }
    String::new()
}

#[test]
fn simulated() {
    Simulation::new(3).hosts(&[0, 0, 1]).seed(1).run(contract);
}

#[test]
fn thirty_ranks_call_each_other() {
    Simulation::new(30).seed(2).run(|backend| {
        let agent = echoing(backend, options().registration_grace(LONG));
        let args = [agent.rank() as u8];
        assert!(agent.to_all(0..30).call("echo", &args).into_iter().all(|echo| echo.unwrap() == args));
        agent.shutdown().unwrap();
    });
}

#[test]
fn a_crash_at_any_moment_is_blamed_on_its_rank_and_hangs_nobody() {
    let mut noticed = 0;
    for seed in 0..40 {
        let victim = seed as usize % 3;
        let blames = Simulation::new(3).seed(seed).crash(victim, 0..30).run(|backend| {
            let agent = echoing(backend, options().registration_grace(LONG));
            let mut errors = Vec::new();
            for args in [10, 300_000, 10, 10].map(pattern) {
                for echo in agent.to_all(0..3).call("echo", &args) {
                    errors.extend(echo.map(|echo| assert!(echo == args)).err());
                }
            }
            errors.extend(agent.shutdown().err());
            errors
        });
        for (_, errors) in blames.iter().enumerate().filter(|&(rank, _)| rank != victim) {
            let is_victim = |error: &RpcError| matches!(error, RpcError::NoConnection { rank, .. } if *rank == victim);
            assert!(errors.iter().all(is_victim), "seed {seed}: {errors:?}");
        }
        noticed += usize::from(!blames[(victim + 1) % 3].is_empty());
    }
    // How many pieces a rank sends depends on timing, so a late crash may never come.
    assert!(noticed >= 10, "only {noticed} crashes were noticed");
}

#[test]
fn shared_memory() {
    Processes::new(3).transport(Transport::Shm).run(contract).into_iter().for_each(|rank| _ = rank.unwrap());
}

#[test]
fn tcp() {
    Processes::new(3).transport(Transport::Tcp).run(contract).into_iter().for_each(|rank| _ = rank.unwrap());
}

#[test]
fn the_simulator_sees_no_deadlock_while_a_handler_may_yet_send() {
    Simulation::new(2).run(|backend| {
        let (agent, mut got) = (echoing(Arc::clone(&backend), options().registration_grace(LONG)), [0]);
        let inner = Arc::clone(&backend);
        agent.register("send", move |args| {
            std::thread::sleep(4 * SHORT);
            inner.send(args, 1 - inner.rank()).map(|()| vec![]).map_err(|error| error.to_string())
        });
        agent.to(1 - agent.rank()).notify("send", &[7]).unwrap();
        backend.recv(&mut got, 1 - agent.rank()).unwrap();
        assert_eq!(got, [7]);
        agent.shutdown().unwrap();
    });
}
