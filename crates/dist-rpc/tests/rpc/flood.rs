//! Flood control.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use dist_rpc::{Responder, RpcError};

use crate::support::*;

#[test]
fn a_full_window_holds_up_its_caller_and_no_other() {
    let [flooder, server, other] = agents(options().window_calls(8).pool_size(2));
    let (gate, sent) = (Gate::default(), AtomicUsize::new(0));
    let (held, responders) = (gate.clone(), std::sync::mpsc::channel::<Responder>());
    let sender = Mutex::new(responders.0);
    server.register_deferred("later", move |_, responder| {
        sender.lock().unwrap().send(responder).unwrap();
        held.pass();
    });
    gate.open();
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..100 {
                flooder.to(1).notify("later", b"").unwrap();
                sent.fetch_add(1, Ordering::SeqCst);
            }
        });
        gate.await_arrivals(8);
        assert_fails!(flooder.to(1).with_timeout(SHORT).call("echo", b""), RpcError::Timeout { late, .. } if *late == [1]);
        assert!(flooder.rpc_sync(2, "echo", b"").is_ok() && other.rpc_sync(1, "echo", b"").is_ok());
        assert!(server.rpc_sync(0, "echo", b"a reply passes a full window").is_ok());
        assert!(sent.load(Ordering::SeqCst) <= 8 && gate.arrivals() == 8);
        (0..100).for_each(|_| responders.1.recv_timeout(LONG).unwrap().reply(Ok(vec![])));
    });
}

#[test]
fn bytes_fill_a_window_too_but_small_calls_pass() {
    let [caller, callee] = agents(options().window_bytes(1 << 20));
    let gate = Gate::on(&callee, "slow");
    let calls = [4 << 20, 1 << 19, 1 << 19].map(|len| caller.rpc_async(1, "slow", &pattern(len)));
    gate.await_arrivals(3);
    assert_fails!(caller.to(1).with_timeout(SHORT).call("echo", &pattern(1 << 19)), RpcError::Timeout { .. });
    assert_eq!(caller.rpc_sync(1, "echo", b"small").unwrap(), b"small");
    gate.open();
    assert!(calls.into_iter().all(|call| call.wait().is_ok()));
}

#[test]
fn a_caller_that_takes_no_replies_is_served_no_further() {
    let [first, second, third] = backends();
    let [server, other] =
        [first, second].map(|backend| echoing(backend, options().max_message_bytes(16 << 20).pool_size(1)));
    let (served, deaf) = (crate::remote::open_gate(), third.group().mailbox());
    let counted = served.clone();
    server.register("get", move |_| {
        counted.pass();
        Ok(vec![0; 16 << 20])
    });
    // Eight requests for `get`, written out by the documented wire format.
    let request =
        |id: u64| [&[1][..], &id.to_le_bytes(), &[0; 2], &[0xFF; 8], &[0; 16], b"\x03\0get", &[0; 10]].concat();
    send_piece(&deaf, 0, &(0..8).flat_map(request).collect::<Vec<u8>>());
    served.await_arrivals(5);
    (0..10).for_each(|_| _ = other.rpc_sync(0, "echo", b"").unwrap());
    assert_eq!(served.arrivals(), 5, "four replies are within 64 MiB, and the fifth is not");
    eventually(|| {
        while deaf.try_recv(0, |_, _| {}).unwrap() {}
        served.arrivals() == 8
    });
}

#[test]
fn a_fan_out_calls_ranks_with_room_before_it_waits_for_others() {
    let [caller, stalled, healthy] = agents(options().window_calls(1));
    let (gate, reached) = (Gate::on(&stalled, "work"), Gate::on(&healthy, "work"));
    reached.open();
    caller.to(1).notify("work", b"").unwrap();
    thread::scope(|scope| {
        let results = scope.spawn(|| caller.to_all([1, 2]).call("work", b""));
        reached.await_arrivals(1);
        gate.open();
        assert!(results.join().unwrap().iter().all(Result::is_ok));
    });
}
