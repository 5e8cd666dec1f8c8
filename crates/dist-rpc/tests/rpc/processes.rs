//! What only real processes show: deaths, threads, CPU time and memory.
#![cfg(target_os = "linux")]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{fs, process, thread};

use dist_rpc::{RpcAgent, RpcError};
use dist_transport::testing::Processes;
use dist_transport::{Backend, Transport, TransportError};

use crate::remote::{NEW, open_gate, serve_counters};
use crate::support::*;

fn status_field(path: &str, field: &str) -> Option<usize> {
    let status = fs::read_to_string(path).ok()?;
    status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok())
}

/// The folders in /proc of the agent's threads.
fn workers() -> Vec<String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path().display().to_string());
    tasks.filter(|task| fs::read_to_string(format!("{task}/comm")).is_ok_and(|name| name == "dist-rpc\n")).collect()
}

fn all_pass(processes: Processes, rank: fn(Arc<dyn Backend>)) {
    let results = processes.run(|backend| {
        rank(backend);
        String::new()
    });
    results.into_iter().for_each(|result| _ = result.unwrap());
}

fn a_rank_is_killed(transport: Transport) {
    let results = Processes::new(3).transport(transport).run(|backend| {
        let agent = echoing(Arc::clone(&backend), options().registration_grace(LONG));
        let alive = serve_counters(&agent, open_gate());
        agent.register("die", |_| {
            process::Command::new("kill").args(["-KILL", &process::id().to_string()]).status().unwrap();
            Err("still alive".into())
        });
        let _counter = agent.to(2).create(NEW, &0).unwrap();
        backend.barrier().unwrap();
        let other = 3 - agent.rank();
        if agent.rank() == 1 {
            // All must have left the barrier.
            [0, 2].into_iter().for_each(|rank| backend.recv(&mut [], rank).unwrap());
            assert_fails!(agent.rpc_sync(0, "die", b""), RpcError::NoConnection { rank: 0, .. });
        } else {
            backend.send(&[], 1).unwrap();
        }
        if agent.rank() == 2 {
            eventually(|| alive() == 2);
            assert_fails!(agent.rpc_sync(0, "echo", b""), RpcError::NoConnection { rank: 0, .. });
        }
        if agent.rank() != 0 {
            assert!(agent.rpc_sync(other, "echo", &pattern(1 << 20)).unwrap() == pattern(1 << 20));
        }
        let error =
            assert_fails!(agent.shutdown(), RpcError::NoConnection { source: TransportError::RankLost { .. }, .. });
        format!("{:?}", error.rank())
    });
    assert!(results[0].is_err());
    results.into_iter().skip(1).for_each(|survivor| assert_eq!(survivor.unwrap(), "Some(0)"));
}

#[test]
fn a_killed_rank_fails_only_its_own_calls_over_shared_memory() {
    a_rank_is_killed(Transport::Shm);
}

#[test]
fn a_killed_rank_fails_only_its_own_calls_over_tcp() {
    a_rank_is_killed(Transport::Tcp);
}

#[test]
fn an_idle_agent_never_wakes_and_a_dropped_one_has_no_threads() {
    all_pass(Processes::new(2), |backend| {
        let agent = echoing(Arc::clone(&backend), options().pool_size(4).registration_grace(LONG));
        let gate = Gate::on(&agent, "slow");
        let calls: Vec<_> = (0..300).map(|_| agent.rpc_async(1 - agent.rank(), "slow", b"")).collect();
        gate.await_arrivals(4);
        thread::sleep(SHORT);
        assert!((4..=5).contains(&workers().len()), "{:?}", workers());
        gate.open();
        calls.into_iter().for_each(|call| _ = call.wait().unwrap());
        backend.barrier().unwrap();

        // The time that each thread has run for, in nanoseconds.
        let run_times =
            || workers().iter().map(|task| status_field(&format!("{task}/schedstat"), "")).collect::<Vec<_>>();
        let switches = || {
            workers()
                .iter()
                .map(|task| status_field(&format!("{task}/status"), "voluntary_ctxt_switches:"))
                .collect::<Vec<_>>()
        };
        eventually(|| {
            let before = (run_times(), switches());
            thread::sleep(Duration::from_millis(700));
            !before.0.is_empty() && before == (run_times(), switches())
        });
        backend.barrier().unwrap();
        drop(agent);
        eventually(|| workers().is_empty());
    });
}

#[test]
fn memory_stays_flat_over_a_million_calls_to_a_slow_server() {
    all_pass(Processes::new(2), |backend| {
        let agent = RpcAgent::with_options(Arc::clone(&backend), options().pool_size(1));
        let served = Arc::new(AtomicUsize::new(0));
        let count = Arc::clone(&served);
        agent.register("slow", move |args| {
            if count.fetch_add(1, Ordering::Relaxed).is_multiple_of(50_000) {
                thread::sleep(SHORT);
            }
            Ok(args.to_vec())
        });
        backend.barrier().unwrap();
        let peak_kib = || status_field("/proc/self/status", "VmHWM:").unwrap();
        let before = peak_kib();
        for _ in 0..if agent.rank() == 0 { 500_000 } else { 0 } {
            agent.to(1).notify("slow", &[0; 256]).unwrap();
            drop(agent.rpc_async(1, "slow", &[0; 256]));
        }
        agent.shutdown_timeout(5 * LONG).unwrap();
        assert_eq!(served.load(Ordering::Relaxed), agent.rank() * 1_000_000);
        // A window of these calls is half a megabyte, and the links' buffers are a few. Ten bytes a call would show.
        assert!(peak_kib() - before < 9 << 10, "it grew by {} KiB", peak_kib() - before);
    });
}

#[test]
fn a_rank_that_panics_over_a_mismatched_collective_fails_only_its_own_calls() {
    let results = Processes::new(3).run(|backend| {
        let agent = echoing(Arc::clone(&backend), options().registration_grace(LONG));
        let mut sequence = backend.group().sequence(|signature| format!("call {}", signature.0[0]));
        let signature = dist_engine::Signature([u64::from(agent.rank() == 2), 0, 0]);
        let mismatch = sequence.begin(signature, None).and_then(|mut call| call.barrier().map(|()| call.finish()));
        if agent.rank() == 2 {
            mismatch.unwrap();
        }
        eventually(|| agent.rpc_sync(2, "echo", b"").is_err());
        assert_fails!(agent.rpc_sync(2, "echo", b""), RpcError::NoConnection { rank: 2, .. });
        assert_eq!(agent.rpc_sync(1 - agent.rank(), "echo", b"x").unwrap(), b"x");
        format!("{:?}", agent.shutdown().unwrap_err().rank())
    });
    results.into_iter().take(2).for_each(|survivor| assert_eq!(survivor.unwrap(), "Some(2)"));
}
