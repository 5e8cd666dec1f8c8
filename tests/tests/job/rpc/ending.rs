//! What was accepted happens before an agent ends, or somebody is told.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use dist::{Backend, Responder, RpcAgent, RpcError};

use crate::process::{distrun, ranks_run};

const CALLS: usize = 10;

/// Rank 0 makes one-way calls, and passes its agent to `end`. Rank 1 makes its agent after a `delay`, and counts them.
fn notify_and_end(backend: Arc<dyn Backend>, bytes: usize, delay: Duration, end: fn(RpcAgent)) -> dist::Result<()> {
    if backend.rank() == 0 {
        let agent = RpcAgent::new(backend);
        (0..CALLS).try_for_each(|_| agent.to(1).notify("take", &vec![7; bytes]))?;
        end(agent);
        return Ok(());
    }
    sleep(delay);
    let (agent, (sender, arrivals)) = (RpcAgent::new(backend), mpsc::channel());
    agent.register("take", move |args| Ok(sender.send(args.len()).map(|()| Vec::new()).unwrap()));
    (0..CALLS).for_each(|_| assert_eq!(arrivals.recv_timeout(Duration::from_secs(60)), Ok(bytes)));
    Ok(())
}

#[test]
fn one_way_calls_outlast_the_agent_that_made_them() {
    ranks_run(|backend| notify_and_end(backend, 1 << 20, Duration::from_secs(4), drop));
    let jobs = ["shm", "tcp"].map(|transport| distrun(&[], "-n 2", &format!("DIST_TRANSPORT={transport}")));
    for output in jobs.map(|job| job.finish(true)) {
        assert!(!output.contains("did not reach"), "{output}");
    }
}

#[test]
fn one_way_calls_outlast_a_process_that_exits_without_dropping_its_agent() {
    ranks_run(|backend| notify_and_end(backend, 1 << 20, Duration::from_secs(1), |_agent| std::process::exit(0)));
    distrun(&[], "-n 2", "").finish(true);
}

#[test]
fn one_way_calls_that_cannot_be_delivered_are_counted() {
    ranks_run(|backend| {
        if backend.rank() == 0 {
            let agent = RpcAgent::new(Arc::clone(&backend));
            let callee = agent.to(1).with_timeout(Duration::from_secs(3));
            (0..CALLS).try_for_each(|_| callee.notify("take", &vec![7; 1 << 20]))?;
        }
        Ok(backend.barrier()?)
    });
    let output = distrun(&[], "-n 2", "").finish(true);
    assert!(output.contains("up to 10 one-way calls did not reach rank 1"), "{output}");
}

#[test]
fn shutdown_waits_for_a_deferred_handler_whose_caller_has_timed_out() {
    ranks_run(|backend| {
        let (agent, updates) = (RpcAgent::new(Arc::clone(&backend)), Arc::new(AtomicUsize::new(0)));
        let (counted, (sender, started)) = (Arc::clone(&updates), mpsc::channel());
        agent.register_deferred("update", move |_, responder: Responder| {
            let counted = Arc::clone(&counted);
            sender.send(()).unwrap();
            spawn(move || {
                sleep(responder.context().deadline() - Instant::now() + Duration::from_secs(1));
                counted.fetch_add(1, SeqCst);
                responder.reply(Ok(Vec::new()));
            });
        });
        backend.barrier()?;
        let late = agent.to(1 - agent.rank()).with_timeout(Duration::from_secs(2)).call("update", b"");
        assert!(matches!(late, Err(RpcError::Timeout { .. })) && started.try_recv().is_ok());
        agent.shutdown()?;
        assert_eq!(updates.load(SeqCst), 1);
        Ok(())
    });
    distrun(&[], "-n 2", "").finish(true);
}

mod namespaces {
    use super::*;

    fn over_a_slow_link(rank: impl FnOnce(Arc<dyn Backend>) -> dist::Result<()>) {
        ranks_run(rank);
        let network = dist_tests::Network::new(2);
        network.shape("2mbit");
        let flags = |node| format!("--nnodes 2 --node-rank {node} --master-addr host0");
        for node in [0, 1].map(|node| distrun(&network.host(node).prefix(), &flags(node), "")) {
            let output = node.finish(true);
            assert!(!output.contains("not reach") && !output.contains("not have reached"), "{output}");
        }
    }

    #[test]
    #[ignore = "needs root"]
    fn a_dropped_agent_delivers_its_one_way_calls_over_a_slow_link() {
        over_a_slow_link(|backend| {
            // The process stays, so that only the agent's own end is tested.
            notify_and_end(Arc::clone(&backend), 400_000, Duration::ZERO, drop)?;
            Ok(backend.barrier()?)
        });
    }

    /// When the agent has ended, much of what it has sent is still in the kernel.
    #[test]
    #[ignore = "needs root"]
    fn so_does_a_process_that_returns_from_main() {
        over_a_slow_link(|backend| notify_and_end(backend, 400_000, Duration::ZERO, drop));
    }

    #[test]
    #[ignore = "needs root"]
    fn so_does_a_process_that_exits_without_dropping_its_agent() {
        over_a_slow_link(|backend| notify_and_end(backend, 400_000, Duration::ZERO, |_agent| std::process::exit(0)));
    }
}
