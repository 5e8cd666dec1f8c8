//! Waits that take long say whom they wait for, and are no errors.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::thread::{self, Thread, sleep};
use std::time::Duration;

use dist::{RpcAgent, RpcOptions};

use crate::process::{distrun, ranks_run};

/// Checks that `ranks` ranks come to print each of `lines`, in which `$` stands for a place in this file.
fn warns(ranks: usize, lines: &[&str]) {
    let mut job = distrun(&[], &format!("-n {ranks}"), "");
    let in_short = |output: &str| {
        let parts = output.split(file!()).map(|part| part.trim_start_matches(|it: char| it == ':' || it.is_numeric()));
        Vec::from_iter(parts).join("$")
    };
    lines.iter().for_each(|line| job.wait_until(line, |output| in_short(output).contains(line)));
}

#[test]
fn a_callback_that_needs_its_callers_lock_is_shown_as_a_cycle() {
    ranks_run(|backend| {
        static LOCK: Mutex<()> = Mutex::new(());
        let agent = RpcAgent::new(backend);
        let first = agent.to(0);
        agent.register("relay", move |_| first.call("locked", b"").map_err(|error| error.to_string()));
        agent.register("locked", |_| Ok(LOCK.lock().map(|_| Vec::new()).unwrap()));
        if agent.rank() == 0 {
            let _held = LOCK.lock().unwrap();
            agent.rpc_sync(1, "relay", b"")?;
        }
        Ok(agent.shutdown_timeout(Duration::MAX)?)
    });
    let cycle = "for `relay` on rank 1, called at $; its handler waits for `locked` on rank 0, called at $; \
                 this cycle is a deadlock";
    warns(2, &[cycle]);
}

#[test]
fn ranks_that_call_each_other_under_a_lock_each_show_the_cycle() {
    ranks_run(|backend| {
        static LOCK: Mutex<()> = Mutex::new(());
        let (agent, _held) = (RpcAgent::new(Arc::clone(&backend)), LOCK.lock().unwrap());
        agent.register("locked", |_| Ok(LOCK.lock().map(|_| Vec::new()).unwrap()));
        backend.barrier()?;
        Ok(agent.rpc_async(1 - agent.rank(), "locked", b"").wait().map(drop)?)
    });
    let cycle = |own, other| {
        format!(
            "`locked` on rank {other}, called at $; meanwhile rank {other} waits for `locked` on rank {own}, \
             called at $; this cycle"
        )
    };
    warns(2, &[&cycle(0, 1), &cycle(1, 0)]);
}

#[test]
fn a_future_a_full_window_and_a_shutdown_name_a_rank_without_an_agent() {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    ranks_run(|backend| {
        if backend.rank() == 3 {
            backend.barrier()?;
        }
        let agent = RpcAgent::with_options(backend, RpcOptions::default().window_calls(1));
        match agent.rank() {
            0 => agent.shutdown()?,
            1 => (0..2).try_for_each(|_| agent.to(3).notify("log", b""))?,
            _ => {
                let (mut call, waker) =
                    (pin!(agent.rpc_async(3, "get", b"")), Waker::from(Arc::new(Unpark(thread::current()))));
                while call.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
                    thread::park();
                }
            }
        }
        Ok(())
    });
    let shutdown = "s in `shutdown` for rank 1, rank 2 and rank 3, called at $";
    warns(
        4,
        &[
            shutdown,
            "s to call `log` on rank 3, at $; its window",
            "s for `get` on rank 3, called at $; rank 3 is silent",
        ],
    );
}

#[test]
fn a_slow_handler_is_no_error_and_is_warned_of_once_in_time() {
    ranks_run(|backend| {
        let agent = RpcAgent::new(backend);
        agent.register("slow", |_| {
            sleep(Duration::from_secs(4));
            Ok(Vec::new())
        });
        for _ in 0..if agent.rank() == 0 { 2 } else { 0 } {
            println!("the line is {}, and {:?}", line!(), agent.rpc_sync(1, "slow", b"")?);
        }
        Ok(agent.shutdown_timeout(Duration::MAX)?)
    });
    let mut job = distrun(&[], "-n 2", "");
    let line = job.wait_for_line("the line is ").replace(", and []", "");
    let output = job.finish(true);
    assert!(output.contains(&format!("s for `slow` on rank 1, called at {}:{line}:", file!())), "{output}");
    assert_eq!(output.matches("dist:").count(), 1, "{output}");
}
