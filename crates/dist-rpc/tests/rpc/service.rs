//! What a long-lived server needs: `async` handlers, cancellation, and clients that come and go.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use dist_rpc::{CallContext, Function, Responder, RpcError};
use serde::{Deserialize, Serialize};
use tokio::runtime::{Builder, Runtime};

use crate::support::*;

/// It has one thread, which nothing may block.
fn runtime() -> Runtime {
    Builder::new_multi_thread().worker_threads(1).enable_time().build().unwrap()
}

fn spawner(runtime: &Runtime) -> impl Fn(dist_rpc::HandlerTask) + use<> {
    let handle = runtime.handle().clone();
    move |task| drop(handle.spawn(task))
}

/// Counts itself while it lives, and remembers the most that did.
struct Live(Arc<[AtomicUsize; 2]>);

impl Live {
    fn new(counts: &Arc<[AtomicUsize; 2]>) -> Self {
        counts[1].fetch_max(counts[0].fetch_add(1, SeqCst) + 1, SeqCst);
        Self(counts.clone())
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        self.0[0].fetch_sub(1, SeqCst);
    }
}

#[test]
fn async_handlers_keep_to_the_pool_and_a_full_window_blocks_no_thread() {
    let ([client, server], runtime) = (agents(options().pool_size(16).window_calls(50)), runtime());
    let counts = Arc::<[AtomicUsize; 2]>::default();
    let shared = counts.clone();
    server.register_async("nap", spawner(&runtime), move |args| {
        let live = Live::new(&shared);
        async move { (tokio::time::sleep(Duration::from_millis(2)).await, drop(live), Ok(args)).2 }
    });
    let callee = client.to(1);
    // The handlers need the thread that makes the calls.
    let all = runtime.spawn(async move {
        for (number, call) in Vec::from_iter((0..3000u32).map(|it| (it, callee.call_async("nap", &it.to_le_bytes())))) {
            assert_eq!(call.await.unwrap(), number.to_le_bytes());
        }
    });
    runtime.block_on(all).unwrap();
    assert!((2..=16).contains(&counts[1].load(SeqCst)), "{counts:?}");
    let ends = [&client, &server].map(|agent| runtime.spawn(agent.shutdown_async(LONG)));
    ends.into_iter().for_each(|end| runtime.block_on(end).unwrap().unwrap());
}

#[test]
fn async_handlers_call_back_on_a_pool_of_one_and_may_panic() {
    const COUNT_DOWN: Function<u32, u32> = Function::new("count down");
    let (agents, runtime) = (agents::<2>(options().pool_size(1)), runtime());
    for agent in &agents {
        let other = agent.to(1 - agent.rank());
        agent.register_async(COUNT_DOWN, spawner(&runtime), move |left| {
            let other = other.clone();
            async move {
                assert!(left < 100 && CallContext::current().is_some(), "too many");
                if left == 0 { Ok(0) } else { Ok(other.call_async(COUNT_DOWN, &(left - 1)).await.unwrap() + 1) }
            }
        });
    }
    assert_fails!(agents[0].to(1).call(COUNT_DOWN, &100), RpcError::HandlerPanicked { message, .. } if message == "too many");
    assert_eq!(agents[0].to(1).call(COUNT_DOWN, &20).unwrap(), 20);
}

#[test]
fn a_cancellation_reaches_each_kind_of_handler() {
    let ([client, server], runtime) = (agents(options()), runtime());
    let counts = Arc::<[AtomicUsize; 2]>::default();
    let [first, second, third] = [(); 3].map(|()| counts.clone());
    let until_cancelled = |context: CallContext, live: Live| (eventually(|| context.is_cancelled()), drop(live)).0;
    server.register("thread", move |_| {
        (until_cancelled(CallContext::current().unwrap(), Live::new(&first)), Ok(vec![])).1
    });
    server.register_deferred("deferred", move |_, responder: Responder| {
        let live = Live::new(&second);
        thread::spawn(move || (until_cancelled(responder.context(), live), drop(responder)));
    });
    server.register_async("async", spawner(&runtime), move |_| {
        let live = Live::new(&third);
        async move { (std::future::pending::<()>().await, drop(live), Ok(vec![])).2 }
    });
    // Far longer than the test waits.
    let callee = client.to(1).with_timeout(10 * LONG);
    let mut calls = Vec::from(["thread", "deferred", "async"].map(|name| callee.call_async(name, b"")));
    for left in (0..3).rev() {
        eventually(|| counts[0].load(SeqCst) == left + 1);
        calls.pop();
        eventually(|| counts[0].load(SeqCst) == left);
    }
    // Nobody waits for this one, so only the callee knows when its time is up.
    client.to(1).with_timeout(10 * SHORT).notify("async", b"").unwrap();
    let _calls = [callee.start("async", b""), callee.start("thread", b"")];
    eventually(|| counts[0].load(SeqCst) == 3);
    eventually(|| counts[0].load(SeqCst) == 2);
    drop(client);
    eventually(|| counts[0].load(SeqCst) == 0);
}

#[test]
fn long_polls_that_time_out_free_their_places() {
    let ([client, server], kept) = (agents(options().window_calls(2)), Arc::new(Mutex::new(Vec::new())));
    let shared = kept.clone();
    server.register_deferred("poll", move |_, responder: Responder| shared.lock().unwrap().push(responder));
    while kept.lock().unwrap().len() < 10 {
        assert_fails!(client.to(1).with_timeout(SHORT / 5).call("poll", b""), RpcError::Timeout { .. });
        assert_eq!(client.rpc_sync(1, "echo", b"x").unwrap(), b"x");
    }
    assert!(kept.lock().unwrap().drain(..).all(|responder| responder.context().is_cancelled()));
}

#[test]
fn a_server_outlives_its_clients_however_they_end() {
    for server in [0, 3] {
        let mut clients = Vec::from(agents::<4>(options()));
        let agent = clients.remove(server);
        thread::scope(|scope| {
            let serving = scope.spawn(|| agent.shutdown_timeout(Duration::MAX));
            assert_fails!(clients[0].shutdown_timeout(SHORT), RpcError::Timeout { .. });
            clients[1].drain(LONG).unwrap();
            assert_eq!(clients[2].rpc_sync(server, "echo", b"x").unwrap(), b"x");
            clients[2].shutdown().and(serving.join().unwrap()).unwrap();
        });
    }
}

#[test]
fn a_server_that_drains_finishes_what_it_has_and_takes_no_more() {
    let [client, dead, server] = agents(options());
    let (sender, responders) = mpsc::channel();
    server.register_deferred("slow", move |_, responder: Responder| sender.send(responder).unwrap());
    drop(dead);
    let (call, responder) = (client.rpc_async(2, "slow", b""), responders.recv_timeout(LONG).unwrap());
    let drained = server.drain_async(LONG);
    eventually(|| matches!(client.rpc_sync(2, "echo", b""), Err(RpcError::Draining { rank: 2, .. })));
    let large = pattern(5 << 20);
    responder.reply_slice(&large[3..]);
    assert!(call.wait().unwrap() == large[3..]);
    runtime().block_on(drained).unwrap();
}

#[test]
fn long_vectors_of_numbers_come_back_wherever_they_lie() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Nested {
        Fields {
            floats: Vec<f32>,
            boxed: Box<[i16]>,
            queue: VecDeque<u8>,
            many: Vec<Option<Vec<u64>>>,
            other: Reversed,
        },
    }
    /// It is written as a `Vec`, and read by a visitor of its own.
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Reversed(#[serde(deserialize_with = "reversed")] Vec<u8>);
    fn reversed<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Vec<u8>, D::Error> {
        struct Reverse;
        impl<'de> serde::de::Visitor<'de> for Reverse {
            type Value = Vec<u8>;
            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("bytes")
            }
            fn visit_seq<A: serde::de::SeqAccess<'de>>(self, mut items: A) -> Result<Vec<u8>, A::Error> {
                Ok(Vec::from_iter(std::iter::from_fn(|| items.next_element().unwrap())).into_iter().rev().collect())
            }
        }
        input.deserialize_seq(Reverse)
    }
    const ECHO: Function<Nested, (Nested, u8)> = Function::new("nested");
    let [client, server] = agents(options());
    server.register_typed(ECHO, |value| {
        let Nested::Fields { other, .. } = &value;
        Ok((other.0[0], value)).map(|(first, value)| (value, first))
    });
    let value = Nested::Fields {
        floats: (0..5000).map(|at| at as f32 / 3.0).collect(),
        boxed: (-3000..3000).collect(),
        queue: pattern(9000).into(),
        many: (0..600).map(|at| (at % 50 > 0).then(|| vec![u64::MAX - at; 512])).collect(),
        other: Reversed(pattern(9001)),
    };
    let (back, first) = client.to(1).call(ECHO, &value).unwrap();
    assert!(back == value && first == pattern(9001)[9000]);
}
