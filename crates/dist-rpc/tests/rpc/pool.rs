//! The pool's bound, and handlers that call back.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use dist_rpc::{CallContext, PendingCall, RpcAgent, RpcError};

use crate::support::*;

/// Serves `bounce`, which calls its caller back while its argument counts down. Gives the most that ran at once.
pub(crate) fn serve_bounce(agent: &RpcAgent) -> Arc<AtomicUsize> {
    let (client, running, most) = (agent.client(), AtomicUsize::new(0), Arc::new(AtomicUsize::new(0)));
    let seen = Arc::clone(&most);
    let work = move || {
        most.fetch_max(running.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
        thread::sleep(std::time::Duration::from_micros(200));
        running.fetch_sub(1, Ordering::SeqCst);
    };
    agent.register("bounce", move |args| {
        work();
        let Some((_, rest)) = args.split_first() else { return Ok(vec![]) };
        let caller = client.to(CallContext::current().unwrap().caller());
        let result =
            if args.len() % 2 == 0 { caller.call("bounce", rest) } else { caller.start("bounce", rest).wait() };
        work();
        Ok([&args[..1], &result.map_err(|error| error.to_string())?].concat())
    });
    seen
}

pub(crate) fn hundred_chains(agent: &RpcAgent, callee: usize) {
    let chains: Vec<PendingCall> = (0..100).map(|chain| agent.rpc_async(callee, "bounce", &[chain, 1, 2])).collect();
    assert!(chains.into_iter().map(|chain| chain.wait().unwrap()).eq((0..100).map(|chain| [chain, 1, 2])));
}

#[test]
fn a_hundred_chains_finish_with_two_places_even_behind_full_windows() {
    for window in [1024, 3] {
        let agents = agents::<2>(options().pool_size(2).window_calls(window));
        let most = agents.each_ref().map(serve_bounce);
        thread::scope(|scope| {
            scope.spawn(|| hundred_chains(&agents[0], 1));
            scope.spawn(|| hundred_chains(&agents[1], 0));
            scope.spawn(|| hundred_chains(&agents[0], 0));
        });
        assert!(most.iter().all(|most| most.load(Ordering::SeqCst) <= 2));
    }
}

#[test]
fn slow_handlers_fill_the_pool_and_no_more() {
    let [caller, callee] = agents(options().pool_size(3));
    let gate = Gate::on(&callee, "slow");
    let mut calls: Vec<_> = (0..2).map(|_| caller.rpc_async(1, "slow", b"")).collect();
    assert_eq!(caller.rpc_sync(1, "echo", b"quick").unwrap(), b"quick");
    calls.extend((0..8).map(|_| caller.rpc_async(1, "slow", b"")));
    gate.await_arrivals(3);
    assert_eq!(callee.rpc_sync(0, "echo", b"replies get in").unwrap(), b"replies get in");
    thread::sleep(SHORT);
    assert_eq!(gate.arrivals(), 3);
    gate.open();
    assert!(calls.into_iter().all(|call| call.wait().is_ok()));
}

#[test]
fn a_quick_reply_does_not_wait_for_a_slow_handler_behind_it() {
    let [first, second] = backends();
    let (caller, callee) = (echoing(first, options()), echoing(second, options().pool_size(1)));
    let (blocker, slow) = (Gate::on(&callee, "block"), Gate::on(&callee, "slow"));
    let [blocked, quick, last] = ["block", "echo", "slow"].map(|name| caller.rpc_async(1, name, b""));
    callee.rpc_sync(0, "echo", b"all three are queued").unwrap();
    blocker.open();
    assert!(blocked.wait().is_ok() && quick.wait().is_ok());
    slow.open();
    last.wait().unwrap();
}

#[test]
fn the_513th_waiting_handler_is_overloaded() {
    let [agent] = agents(options().pool_size(2));
    let client = agent.client();
    agent.register("dive", move |depth| match client.to(0).call("dive", &[depth, &[0]].concat()) {
        Err(RpcError::Overloaded { rank: 0, .. }) => Ok(depth.to_vec()),
        other => other.map_err(|error| error.to_string()),
    });
    for _ in 0..2 {
        assert_eq!(agent.rpc_sync(0, "dive", b"").unwrap().len(), 512);
    }
}
