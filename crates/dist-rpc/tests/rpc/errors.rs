//! Each failure has its own error, and the agent goes on serving.

use std::time::Duration;

use dist_rpc::{Responder, RpcError};
use dist_transport::TransportError;

use crate::support::*;

#[test]
fn an_unknown_function_lists_the_near_names() {
    let [caller, callee] = agents(options().registration_grace(SHORT));
    for name in ["get_weights", "set_weights", "step"] {
        callee.register(name, |_| Ok(vec![]));
    }
    let error = assert_fails!(caller.rpc_sync(1, "get_wieghts", b""), RpcError::FunctionNotFound { .. });
    assert_eq!(error.to_string(), "rank 1 has no function `get_wieghts`; did you mean `get_weights`, `set_weights`?");
    assert_fails!(caller.rpc_sync(0, "xyzzy", b""), RpcError::FunctionNotFound { rank: 0, similar, .. } if similar.is_empty());
}

#[test]
fn a_short_timeout_does_not_hide_an_unknown_function() {
    let [caller, _callee] = agents(options().registration_grace(LONG));
    assert_fails!(
        caller.to(1).with_timeout(Duration::from_secs(4)).call("nothing", b""),
        RpcError::FunctionNotFound { .. }
    );
}

#[test]
fn errors_and_panics_reach_the_caller() {
    let [caller, callee] = agents(options().pool_size(1));
    callee.register("fail", |args| Err("no".repeat(args.len())));
    callee.register("panic", |args| panic!("bad {args:?}"));
    callee.register_deferred("forget", |_, _: Responder| {});
    callee.register_deferred("panic later", |_, _: Responder| panic!("worse"));
    for _ in 0..3 {
        assert_fails!(caller.rpc_sync(1, "fail", &[0; 9000]), RpcError::HandlerFailed { rank: 1, message, .. } if message.len() == 18_000);
        let error = assert_fails!(caller.rpc_sync(1, "panic", &[7]), RpcError::HandlerPanicked { .. });
        assert_eq!((error.rank(), &*error.to_string()), (Some(1), "`panic` panicked on rank 1: bad [7]"));
        assert_fails!(caller.rpc_sync(1, "forget", b""), RpcError::HandlerFailed { message, .. } if message.contains("dropped"));
        assert_fails!(caller.rpc_sync(1, "panic later", b""), RpcError::HandlerPanicked { message, .. } if message == "worse");
        assert_eq!(caller.rpc_sync(1, "echo", b"alive").unwrap(), b"alive");
    }
}

#[test]
fn a_late_reply_is_not_taken_for_the_next_calls_and_nothing_is_retried() {
    let [caller, callee] = agents(options().pool_size(1));
    let gate = Gate::on(&callee, "slow");
    while gate.arrivals() == 0 {
        let error = assert_fails!(caller.to(1).with_timeout(SHORT).call("slow", b"old"), RpcError::Timeout { waited, .. } if *waited >= SHORT);
        assert_eq!(error.rank(), Some(1));
    }
    let next = caller.rpc_async(1, "echo", b"new");
    gate.open();
    assert_eq!(next.wait().unwrap(), b"new");
    assert_eq!(gate.arrivals(), 1);
}

#[test]
fn a_large_call_that_times_out_leaves_the_link_usable() {
    let [first, second] = backends();
    let caller = echoing(first, options());
    assert_fails!(caller.to(1).with_timeout(SHORT).call("echo", &pattern(32 << 20)), RpcError::Timeout { .. });
    let _callee = echoing(second, options());
    assert!(caller.rpc_sync(1, "echo", &pattern(3 << 20)).unwrap() == pattern(3 << 20));
}

#[test]
fn a_dropped_agent_fails_only_the_calls_that_involve_it() {
    let backends = backends::<4>();
    let [caller, leaving, staying, stranger] = backends.clone().map(|backend| echoing(backend, options()));
    let held = Gate::default();
    let responders = std::sync::Mutex::new(Vec::new());
    leaving.register_deferred("hold", {
        let held = held.clone();
        move |_, responder: Responder| {
            responders.lock().unwrap().push(std::mem::ManuallyDrop::new(responder));
            held.pass();
        }
    });
    held.open();
    let failing = caller.rpc_async(1, "hold", b"");
    held.await_arrivals(1);
    let client = leaving.client();
    drop(leaving);
    assert_fails!(failing.wait(), RpcError::NoConnection { rank: 1, .. });
    assert_fails!(stranger.rpc_sync(1, "echo", b""), RpcError::NoConnection { rank: 1, .. });
    assert_fails!(client.to(0).call("echo", b""), RpcError::Stopped);
    assert_eq!(caller.rpc_sync(staying.rank(), "echo", b"x").unwrap(), b"x");
}

#[test]
fn an_abort_fails_every_call() {
    let backends = backends::<2>();
    let [caller, callee] = backends.clone().map(|backend| echoing(backend, options()));
    let gates = [&caller, &callee].map(|agent| Gate::on(agent, "slow"));
    let calls = caller.to_all(0..2).start("slow", b"");
    gates.iter().for_each(|gate| gate.await_arrivals(1));
    backends[1].abort("enough");
    for call in calls {
        assert_fails!(call.wait(), RpcError::Transport(TransportError::Aborted { rank: 1, .. }));
    }
    gates.iter().for_each(Gate::open);
}

#[test]
fn bad_arguments_are_refused() {
    let [agent] = agents(options());
    assert_fails!(agent.rpc_sync(1, "echo", b""), RpcError::Transport(TransportError::InvalidRank { rank: 1, .. }));
    assert_fails!(agent.rpc_async(0, &"n".repeat(257), b"").wait(), RpcError::InvalidArgument { .. });
    assert_fails!(agent.to(0).with_timeout(Duration::ZERO).call("echo", b""), RpcError::Timeout { .. });
    assert_eq!(agent.to(0).with_timeout(Duration::MAX).call("echo", b"x").unwrap(), b"x");
}

#[test]
fn each_side_enforces_its_own_size_limit() {
    let [strict, lax] = backends();
    let (strict, lax) = (echoing(strict, options().max_message_bytes(100_000)), echoing(lax, options()));
    let ran = Gate::on(&lax, "run");
    for agent in [&strict, &lax] {
        agent.register("grow", |_| Ok(vec![0; 100_001]));
    }
    for result in [
        strict.rpc_sync(1, "run", &[0; 100_001]),
        lax.rpc_sync(0, "echo", &[0; 100_001]),
        strict.rpc_sync(1, "grow", b""),
        lax.rpc_sync(0, "grow", b""),
    ] {
        assert_fails!(result, RpcError::MessageTooLarge { rank: 0, size: 100_001, limit: 100_000 });
    }
    assert_eq!(lax.rpc_sync(0, "echo", &[0; 100_000]).unwrap().len(), 100_000);
    assert_eq!(ran.arrivals(), 0);
    // Untouched zeroes take no memory.
    assert_fails!(
        lax.rpc_sync(0, "echo", &vec![0; (1 << 30) + 1]),
        RpcError::MessageTooLarge { rank: 1, limit: 0x4000_0000, .. }
    );
}

#[test]
fn a_peer_that_sends_nonsense_is_cut_off_alone() {
    let [first, second, third] = backends();
    let (agent, _healthy, confused) = (echoing(first, options()), echoing(second, options()), third.group().mailbox());
    let call = agent.rpc_async(2, "echo", b"");
    send_piece(&confused, 0, &[2, 0, 0]);
    assert_fails!(call.wait(), RpcError::InvalidMessage { rank: 2, .. });
    assert_eq!(agent.rpc_sync(1, "echo", b"x").unwrap(), b"x");
}
