//! The measurements on `docs/performance.md`, which `cargo xtask integration --scale` prints.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use dist::{Backend, Communicator, ReduceOp, RpcAgent};

use crate::usage::{Usage, processor_time};
use crate::{within_1024_files, work};

const MIB: f64 = (1 << 20) as f64;
/// Heartbeats are sent eight times in this time.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(8);

fn clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

/// A row of the table, with the most that any rank holds of each thing beyond what it held `before` the job.
fn row(comm: &Communicator, stage: &str, [before, now]: [Usage; 2]) -> String {
    let columns =
        |usage: Usage| [usage.files, usage.threads, usage.shared, usage.shared_resident, usage.private_resident];
    let mut most: [f64; 5] = std::array::from_fn(|at| columns(now)[at] as f64 - columns(before)[at] as f64);
    comm.allreduce(&mut most, ReduceOp::Max).unwrap();
    let [files, threads, sizes @ ..] = most;
    let sizes = sizes.map(|bytes| format!("{:.1}", bytes / MIB)).join(" | ");
    format!("| {} | {stage} | {files} | {threads} | {sizes} |\n", comm.world_size())
}

/// Gives when the last rank had started, and on further lines the rest.
fn rank(backend: Arc<dyn Backend>, before: Usage) -> String {
    let started = clock();
    // So that no rank has been sent a first message when it looks, and start-up has the cores to itself.
    std::thread::sleep(Duration::from_secs(1));
    let (fresh, idle_since) = (Usage::now(), processor_time());
    std::thread::sleep(HEARTBEAT_TIMEOUT / 4);
    let idle = processor_time() - idle_since;
    std::thread::sleep(Duration::from_millis(300));

    let comm = Communicator::new(Arc::clone(&backend));
    let ranks = comm.world_size();
    let mut text = row(&comm, "start-up", [before, fresh]);
    let mut measure = |stage| {
        comm.barrier().unwrap();
        text += &row(&comm, stage, [before, Usage::now()]);
    };
    (0..10).for_each(|_| _ = work::allreduce(&comm, 8));
    measure("allreduces of 64 B");
    (0..3).for_each(|_| _ = work::allreduce(&comm, (4 << 20) / 8));
    measure("allreduces of 4 MiB");
    let agent = RpcAgent::new(backend);
    work::serve(&agent, &comm);
    work::all_to_all(&comm, (64 << 10) / 8);
    work::call(&agent, 0..ranks, 64 << 10);
    measure("every link");
    agent.shutdown().unwrap();

    let beat = comm.allreduce_scalar(idle.as_secs_f64(), ReduceOp::Mean).unwrap() / (2 * (ranks - 1)) as f64;
    let started = comm.allreduce_scalar(started.as_secs_f64(), ReduceOp::Max).unwrap();
    format!("{started}\n{text}{:.0} µs of processor time for each heartbeat sent and received", beat * 1e6)
}

#[test]
#[ignore = "a measurement: cargo xtask integration --scale"]
fn measure() {
    let ranks = std::env::var("SCALE_RANKS").map_or(64, |ranks| ranks.parse().unwrap());
    let job = within_1024_files(ranks).env("DIST_HEARTBEAT_TIMEOUT", HEARTBEAT_TIMEOUT.as_secs().to_string());
    // The harness starts one thread in each rank.
    let before = Usage::now();
    let (before, began) = (Usage { threads: before.threads + 1, ..before }, clock());
    let results: Vec<_> = job.run(|backend| rank(backend, before)).into_iter().map(Result::unwrap).collect();
    let (started, rest) = results[0].split_once('\n').unwrap();
    println!("\n{ranks} ranks started in {:.3} s", started.parse::<f64>().unwrap() - began.as_secs_f64());
    println!("| ranks | after | files | threads | shared, mapped | shared, resident | private, resident |\n{rest}");
}
