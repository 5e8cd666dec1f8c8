//! The ways to make a call and to answer it.

use std::sync::mpsc;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use dist_rpc::{CallContext, PendingCall, Responder, RpcAgent, RpcError};

use crate::support::*;

#[test]
fn a_call_waits_for_its_agent_and_its_function() {
    let [first, second] = backends();
    let caller = RpcAgent::new(first);
    let early = caller.rpc_async(1, "late", b"x");
    thread::sleep(SHORT);
    let callee = echoing(second, options().registration_grace(LONG));
    caller.rpc_sync(1, "echo", b"").unwrap();
    assert!(!early.is_finished());
    callee.register("late", |args| Ok(args.repeat(2)));
    assert_eq!(early.wait().unwrap(), b"xx");
}

#[test]
fn each_of_many_threads_gets_its_own_replies() {
    let agents = agents::<2>(options());
    thread::scope(|scope| {
        for thread in 0..16 {
            let agent = &agents[thread % 2];
            scope.spawn(move || {
                for call in 0..200 {
                    let args = format!("{thread} {call}").repeat(if call % 50 == 0 { 9000 } else { 1 }).into_bytes();
                    assert!(agent.rpc_sync(call % 2, "echo", &args).unwrap() == args);
                }
            });
        }
    });
}

#[test]
fn a_wait_that_times_out_leaves_the_call_under_way() {
    let [caller, callee] = agents(options());
    let gate = Gate::on(&callee, "slow");
    let mut call = caller.rpc_async(1, "slow", b"x");
    assert!(call.wait_timeout(SHORT).is_none() && call.wait_timeout(Duration::ZERO).is_none());
    gate.open();
    assert_eq!(call.wait_timeout(Duration::MAX).unwrap().unwrap(), b"x");
    assert_fails!(call.wait(), RpcError::InvalidArgument { .. });
}

#[test]
fn a_cancelled_call_is_skipped_and_a_dropped_one_is_not() {
    let [caller, callee] = agents(options().pool_size(1));
    let (gate, counted) = (Gate::on(&callee, "slow"), Gate::on(&callee, "count"));
    counted.open();
    let running = caller.rpc_async(1, "slow", b"");
    gate.await_arrivals(1);
    running.cancel();
    caller.rpc_async(1, "count", b"").cancel();
    caller.rpc_async(1, "count", &pattern(32 << 20)).cancel();
    drop(caller.rpc_async(1, "count", b""));
    // Refusing a call needs no permit of the pool, so this shows that all the above has arrived.
    assert_fails!(caller.to(1).call(dist_rpc::Function::<(), ()>::new("count"), &()), RpcError::TypeMismatch { .. });
    gate.open();
    shut_down([&caller, &callee]);
    assert_eq!(counted.arrivals(), 1);
}

fn shut_down(agents: [&RpcAgent; 2]) {
    thread::scope(|scope| agents.into_iter().for_each(|agent| _ = scope.spawn(|| agent.shutdown().unwrap())));
}

#[test]
fn calls_are_futures_under_tokio() {
    let [caller, callee] = agents(options());
    let (caller, gate) = (Arc::new(caller), Gate::on(&callee, "slow"));
    for mut runtime in [tokio::runtime::Builder::new_current_thread(), tokio::runtime::Builder::new_multi_thread()] {
        runtime.build().unwrap().block_on(async {
            let echo = |index: u32| {
                let caller = Arc::clone(&caller);
                tokio::spawn(async move { caller.rpc_async(index as usize % 2, "echo", &index.to_le_bytes()).await })
            };
            for (index, task) in (0_u32..).zip((0..200).map(echo).collect::<Vec<_>>()) {
                assert_eq!(task.await.unwrap().unwrap(), index.to_le_bytes());
            }
            assert_fails!(caller.to(1).with_timeout(SHORT).start("slow", b"").await, RpcError::Timeout { .. });
            assert_fails!(caller.rpc_async(2, "echo", b"").await, RpcError::Transport(_));
        });
    }
    gate.open();
}

#[test]
fn one_way_calls_run_in_order_on_a_pool_of_one() {
    let [caller, callee] = agents(options().pool_size(1));
    let (log, logged) = mpsc::channel();
    callee.register("log", move |args| log.send(args[0]).map(|()| vec![1; 100]).map_err(|error| error.to_string()));
    (0..100).for_each(|line| caller.to(1).notify("log", &[line]).unwrap());
    drop(caller);
    assert!((0..100).all(|line| logged.recv_timeout(LONG) == Ok(line)));
}

#[test]
fn a_fanned_out_call_gives_each_ranks_result() {
    let agents = agents::<4>(options().registration_grace(Duration::ZERO));
    for agent in &agents[..3] {
        let rank = agent.rank() as u8;
        agent.register("sign", move |args| Ok([args, &[rank]].concat()));
    }
    let args = pattern(100_000);
    let mut results = agents[0].to_all([2, 0, 1, 3]).call("sign", &args);
    assert_fails!(results.pop().unwrap(), RpcError::FunctionNotFound { rank: 3, .. });
    assert!(results.into_iter().map(Result::unwrap).eq([2, 0, 1].map(|rank| [&args[..], &[rank]].concat())));

    let gates = agents.each_ref().map(|agent| Gate::on(agent, "meet"));
    assert!(agents[0].to_all(0..4).notify("meet", b"").iter().all(Result::is_ok));
    gates.iter().for_each(|gate| gate.await_arrivals(1));
    gates.iter().for_each(Gate::open);
}

#[test]
fn a_handler_knows_its_caller_and_its_deadline() {
    let [callee, _, caller] = agents(options());
    callee.register("who", |_| {
        let context = CallContext::current().unwrap();
        Ok(vec![context.caller() as u8, (context.remaining().as_secs() / 100) as u8])
    });
    assert_eq!(caller.to(0).with_timeout(Duration::from_secs(799)).call("who", b"").unwrap(), [2, 7]);
    assert!(CallContext::current().is_none());
}

#[test]
fn a_server_with_a_pool_of_one_replies_to_a_whole_batch_at_once() {
    let [server, left, right] = agents(options().pool_size(1));
    let batch = Mutex::new(Vec::new());
    server.register_deferred("sum", move |args: Vec<u8>, responder: Responder| {
        let mut batch = batch.lock().unwrap();
        batch.push((args[0], responder));
        if batch.len() == 8 {
            let (sum, batch) = (batch.iter().map(|(term, _)| term).sum(), std::mem::take(&mut *batch));
            thread::spawn(move || {
                for (term, responder) in batch {
                    let caller = responder.context().caller() as u8;
                    responder.reply(Ok(vec![caller, term, sum]));
                }
            });
        }
    });
    let calls: Vec<PendingCall> =
        (0..8).map(|term| [&left, &right][term % 2].rpc_async(0, "sum", &[term as u8])).collect();
    assert!(calls.into_iter().map(|call| call.wait().unwrap()).eq((0..8).map(|term| [1 + term % 2, term, 28])));
}

#[test]
fn two_agents_on_one_backend_keep_apart() {
    let backends = backends::<2>();
    let [one, two] = [1, 2].map(|number| {
        let pair = backends.clone().map(RpcAgent::new);
        pair[1].register("which", move |_| Ok(vec![number]));
        pair
    });
    assert_eq!([&two, &one].map(|pair| pair[0].rpc_sync(1, "which", b"").unwrap()), [[2], [1]]);
}
