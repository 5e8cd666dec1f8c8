//! Remote references.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use dist_rpc::{Function, Method, RpcAgent, RpcBuffer, RpcError};

use crate::support::*;

/// A value that cannot be serialized, and whose life shows in the count of an `Arc`.
pub(crate) struct Counter(AtomicU64, #[expect(dead_code)] Arc<()>);

pub(crate) const NEW: Function<u64, Counter> = Function::new("Counter.new");
const ADD: Method<Counter, RpcBuffer<u64>, u64> = Method::new("Counter.add");

/// Serves counters, made behind a gate, and gives a function that tells how many there are.
pub(crate) fn serve_counters(agent: &RpcAgent, gate: Gate) -> impl Fn() -> usize + use<> {
    let life = Arc::new(());
    let watcher = Arc::downgrade(&life);
    agent.register_constructor(NEW, move |start| {
        gate.pass();
        Ok(Counter(start.into(), Arc::clone(&life)))
    });
    agent.register_method(ADD, |counter, terms| {
        let sum = terms.iter().sum();
        Ok(counter.0.fetch_add(sum, Ordering::SeqCst) + sum)
    });
    move || watcher.strong_count() - 1
}

pub(crate) fn open_gate() -> Gate {
    let gate = Gate::default();
    gate.open();
    gate
}

#[test]
fn a_value_lives_until_its_last_reference_and_its_last_call() {
    let [holder, owner] = agents(options());
    let alive = serve_counters(&owner, open_gate());
    let [first, second] = [10, 20].map(|start| holder.to(1).create(NEW, &start).unwrap());
    let clone = first.clone();
    drop(first);
    assert_eq!((clone.call(ADD, &vec![1].into()).unwrap(), clone.owner(), alive()), (11, 1, 2));
    // A release is small, and would overtake this call.
    let call = second.start(ADD, &vec![1; 1 << 20].into());
    drop(second);
    assert_eq!(call.wait().unwrap(), 20 + (1 << 20));
    eventually(|| alive() == 1);
    drop(clone);
    eventually(|| alive() == 0);
}

#[test]
fn any_typed_result_can_stay_and_be_fetched() {
    const LIST: Function<u32, Mutex<Vec<u32>>> = Function::new("list");
    const PUSH: Method<Mutex<Vec<u32>>, u32, ()> = Method::new("push");
    let agents = agents::<2>(options());
    for owner in &agents {
        owner.register_typed(LIST, |first| Ok(Mutex::new(vec![first])));
        owner.register_method(PUSH, |list, item| {
            list.lock().map(|mut list| list.push(item)).map_err(|_| "poisoned".into())
        });
        let list = agents[0].to(owner.rank()).create(LIST, &1).unwrap();
        list.call(PUSH, &2).unwrap();
        assert_eq!(list.fetch().unwrap().into_inner().unwrap(), [1, 2]);
        assert_fails!(list.call(Method::<_, i64, ()>::new("push"), &3), RpcError::TypeMismatch { .. });
    }
}

#[test]
fn a_constructors_value_cannot_leave() {
    const SECRET: Function<(), u32> = Function::new("secret");
    let [holder, owner] = agents(options());
    owner.register_constructor(SECRET, |()| Ok(7));
    assert_fails!(holder.to(1).call(SECRET, &()), RpcError::TypeMismatch { .. });
    assert_fails!(holder.to(1).create(SECRET, &()).unwrap().fetch(), RpcError::TypeMismatch { .. });
}

#[test]
fn a_value_that_comes_after_its_timeout_is_freed() {
    let [holder, owner] = agents(options().pool_size(1));
    let gate = Gate::default();
    let alive = serve_counters(&owner, gate.clone());
    while gate.arrivals() == 0 {
        assert_fails!(holder.to(1).with_timeout(SHORT).create(NEW, &0), RpcError::Timeout { .. });
    }
    gate.open();
    holder.rpc_sync(1, "echo", b"after the constructor").unwrap();
    eventually(|| alive() == 0);
}

#[test]
fn values_are_freed_when_their_holders_agent_stops() {
    let [leaving, owner, staying] = agents(options());
    let alive = serve_counters(&owner, open_gate());
    let [lost, kept] = [&leaving, &staying].map(|holder| holder.to(1).create(NEW, &0).unwrap());
    drop(leaving);
    eventually(|| alive() == 1);
    assert_fails!(lost.call(ADD, &RpcBuffer::default()), RpcError::Stopped);
    assert_eq!(kept.call(ADD, &vec![5].into()).unwrap(), 5);
}
