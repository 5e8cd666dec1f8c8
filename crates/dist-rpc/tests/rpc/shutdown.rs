//! Ending together, and alone.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use dist_rpc::{Responder, RpcAgent, RpcError};
use dist_transport::testing::Simulation;

use crate::support::*;

fn shut_down(agents: &[&RpcAgent], timeout: Duration) -> Vec<Result<(), RpcError>> {
    thread::scope(|scope| {
        let threads: Vec<_> = agents.iter().map(|agent| scope.spawn(move || agent.shutdown_timeout(timeout))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn shutdown_waits_for_a_relay_of_one_way_calls() {
    for seed in 0..5 {
        let hops = Simulation::new(4).seed(seed).run(|backend| {
            let (agent, hops) = (echoing(backend, options()), crate::remote::open_gate());
            let (next, counted) = (agent.to((agent.rank() + 1) % 4), hops.clone());
            agent.register("relay", move |args| {
                counted.pass();
                args.get(1..)
                    .map_or(Ok(()), |rest| next.notify("relay", rest))
                    .map(|()| vec![])
                    .map_err(|e| e.to_string())
            });
            if agent.rank() == 3 {
                agent.to(0).notify("relay", &[0; 99]).unwrap();
            }
            agent.shutdown().unwrap();
            assert_fails!(agent.rpc_sync(0, "echo", b""), RpcError::Stopped);
            hops.arrivals()
        });
        assert_eq!(hops, [25; 4]);
    }
}

#[test]
fn all_name_the_rank_that_is_late() {
    for late in [0, 2] {
        let agents = agents::<3>(options());
        let punctual: Vec<_> = agents.iter().filter(|agent| agent.rank() != late).collect();
        for result in shut_down(&punctual, Duration::from_secs(1)) {
            assert_fails!(result, RpcError::Timeout { late: named, .. } if *named == [late]);
        }
    }
}

#[test]
fn a_rank_that_only_waits_for_its_call_is_not_named_as_late() {
    let [caller, callee] = agents(options());
    let slow = Gate::on(&callee, "slow");
    thread::scope(|scope| {
        let server = scope.spawn(|| callee.shutdown());
        // By now the callee has told the coordinator that it is quiet.
        thread::sleep(4 * SHORT);
        caller.to(1).notify("slow", b"").unwrap();
        slow.await_arrivals(1);
        assert_fails!(caller.shutdown_timeout(Duration::from_secs(1)), RpcError::Timeout { late, .. } if *late == [1]);
        slow.open();
        assert_fails!(server.join().unwrap(), RpcError::NoConnection { rank: 0, .. });
    });
}

#[test]
fn a_responder_that_a_thread_keeps_makes_its_rank_late() {
    let [caller, callee] = agents(options());
    let (sender, responders) = std::sync::mpsc::channel();
    callee.register_deferred("kept", move |_, responder: Responder| sender.send(responder).unwrap());
    let call = caller.rpc_async(1, "kept", b"");
    let _kept = responders.recv_timeout(LONG).unwrap();
    call.cancel();
    for result in shut_down(&[&caller, &callee], Duration::from_secs(2)) {
        assert_fails!(result, RpcError::Timeout { late, .. } if *late == [1]);
    }
}

#[test]
fn survivors_finish_their_calls_and_name_the_rank_that_left() {
    for lost in [0, 2] {
        let mut agents = Vec::from(agents::<3>(options()));
        drop(agents.remove(lost));
        thread::scope(|scope| {
            let server = scope.spawn(|| agents[0].shutdown());
            thread::sleep(SHORT);
            assert_eq!(agents[1].rpc_sync(agents[0].rank(), "echo", b"x").unwrap(), b"x");
            for result in [agents[1].shutdown(), server.join().unwrap()] {
                assert_fails!(result, RpcError::NoConnection { rank, .. } if *rank == lost);
            }
        });
    }
}

#[test]
fn calls_that_will_never_be_answered_do_not_hold_up_a_shutdown() {
    let [caller, callee] = agents(options());
    let kept = Mutex::new(Vec::new());
    callee.register_deferred("never", move |_, responder: Responder| kept.lock().unwrap().push(responder));
    caller.to(1).with_timeout(SHORT).notify("never", b"").unwrap();
    let unwaited = caller.to(1).with_timeout(SHORT).start("never", b"");
    drop(caller.encode_request(1, "echo", b"never carried").unwrap());
    assert!(shut_down(&[&caller, &callee], LONG).iter().all(Result::is_ok));
    assert_fails!(unwaited.wait(), RpcError::Timeout { .. });
}

#[test]
fn a_handler_cannot_shut_down_its_agent_but_can_drop_it_and_still_reply() {
    let [caller, callee] = agents(options());
    let slot = Arc::new(Mutex::new(None::<RpcAgent>));
    let inner = Arc::clone(&slot);
    callee.register("quit", move |_| {
        let agent = inner.lock().unwrap().take().unwrap();
        assert_fails!(agent.shutdown(), RpcError::InvalidArgument { .. });
        Ok(b"bye".to_vec())
    });
    *slot.lock().unwrap() = Some(callee);
    assert_eq!(caller.rpc_sync(1, "quit", b"").unwrap(), b"bye");
    assert_fails!(caller.rpc_sync(1, "echo", b""), RpcError::NoConnection { rank: 1, .. });
}

#[test]
fn dropping_an_agent_sends_what_is_queued_and_does_not_wait_for_a_stuck_handler() {
    let [leaving, staying] = agents(options());
    let (stuck, received) = (Gate::on(&leaving, "stuck"), Gate::on(&staying, "take"));
    received.open();
    let call = staying.rpc_async(0, "stuck", b"");
    stuck.await_arrivals(1);
    leaving.to(1).notify("take", &pattern(20 << 20)).unwrap();
    let started = Instant::now();
    drop(leaving);
    assert!(started.elapsed() < LONG / 2);
    assert_fails!(call.wait(), RpcError::NoConnection { rank: 0, .. });
    received.await_arrivals(1);
    stuck.open();
}
