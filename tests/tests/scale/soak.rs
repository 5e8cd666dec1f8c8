//! Mixed work, round after round, that must leave a rank holding no more than before.
//!
//! `SOAK_MINUTES` sets the time. A run of that kind is paced, so that it can go on beside other work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dist::testing::Processes;
use dist::{Backend, Communicator, Function, ReduceOp, RpcAgent, RpcOptions, Transport};

use crate::usage::{Usage, processor_time};
use crate::work;

const RANKS: usize = 4;
/// The rounds in a cycle, after which usage is sampled. All cycles do the same.
const ROUNDS: usize = 12;
/// The cycles in a run without `SOAK_MINUTES`.
const CYCLES: usize = 16;
/// A run is judged in this many parts, of which the first two only warm up.
const PARTS: usize = 8;
/// The share of one core that a paced job takes.
const LOAD: f64 = 0.1;

const KEEP: Function<usize, Vec<u8>> = Function::new("keep");

struct Rank {
    /// These two last for the whole run.
    comm: Communicator,
    agent: RpcAgent,
    /// The job's latest generation.
    latest: Communicator,
}

fn agent_on(comm: &Communicator) -> RpcAgent {
    let agent = RpcAgent::with_options(Arc::clone(comm.backend()), RpcOptions::default().pool_size(1));
    agent.register_typed(KEEP, |len| Ok(vec![1; len]));
    work::serve(&agent, comm);
    agent
}

impl Rank {
    /// Gives the calls that it made.
    fn round(&mut self, round: usize) -> usize {
        let Self { comm, agent, latest } = self;
        let (part, next) = ([1, 30, 700, 5000][round % 4], (comm.rank() + 1) % RANKS);
        let mut calls = work::collectives(comm, part, round % RANKS) + work::all_to_all(comm, part);
        calls += work::asynchronous(comm, part) + work::ring(comm, part) + work::call(agent, 0..RANKS, 8 * part);
        assert_eq!(agent.to(next).create(KEEP, &part).unwrap().fetch().unwrap().len(), part);
        assert!(agent.to(next).with_timeout(Duration::from_millis(2)).call("missing", &[][..]).is_err());
        calls += 3;

        let half = latest.split((comm.rank() >> (round % 2)) % 2, RANKS - comm.rank()).unwrap();
        calls += 1 + work::collectives(&half, part, round % 2) + work::asynchronous(&half.duplicate(), part);
        // This message is never received.
        half.send(&[0_u8; 3000], 1 - half.rank()).unwrap();
        half.barrier().unwrap();
        calls += 2;
        match round % 3 {
            0 => *latest = latest.regroup().unwrap(),
            1 => calls += work::all_to_all(latest.mesh(&[("x", 2), ("y", 2)]).unwrap().axis("x").unwrap(), part),
            _ => {
                let group = if round.is_multiple_of(2) { &half } else { &*latest };
                let agent = agent_on(group);
                calls += work::call(&agent, 0..group.world_size(), 8 * part);
                agent.shutdown().unwrap();
            }
        }
        calls + 1
    }
}

/// What must stay flat, each with what it may gain over the whole run, and from most parts to the next. Buffers grow
/// now and then to hold the most that has ever been parked, whereas a leak grows all the time.
type Measure = (&'static str, fn(&Usage) -> usize, usize, usize);
const MEASURES: [Measure; 7] = [
    ("open files", |usage| usage.files, 0, 0),
    ("threads", |usage| usage.threads, 1, 0),
    // The C library keeps the stacks and arenas of some threads that have ended.
    ("mappings", |usage| usage.mappings, 24, 4),
    ("shared KiB", |usage| usage.shared >> 10, 0, 0),
    ("shared resident KiB", |usage| usage.shared_resident >> 10, 4096, 4096),
    ("private resident KiB", |usage| usage.private_resident >> 10, 8192, 8192),
    ("allocated bytes", |usage| usage.heap, 2 << 20, 16 << 10),
];

/// The least of each measure in each part of the run. The least leaves out what was only just being freed.
struct Lows([[usize; PARTS]; MEASURES.len()]);

impl Lows {
    fn add(&mut self, part: usize, usage: &Usage) {
        for (lows, (_, measure, ..)) in self.0.iter_mut().zip(MEASURES) {
            lows[part] = lows[part].min(measure(usage));
        }
    }

    /// Gives the figures.
    fn assert_flat(&self) -> String {
        let check_outcome = |(all, (name, _, in_all, at_a_time)): (&[usize; PARTS], Measure)| {
            let lows = &all[2..];
            let rises = lows.windows(2).filter(|pair| pair[1] > pair[0] + at_a_time).count();
            assert!(!lows.contains(&usize::MAX), "the run is too short to judge");
            assert!(lows[lows.len() - 1] <= lows[0] + in_all && rises < lows.len() - 1, "{name} grew: {all:?}");
            format!("\n  {name}: {all:?}")
        };
        self.0.iter().zip(MEASURES).map(check_outcome).collect()
    }
}

fn rank(backend: Arc<dyn Backend>, time: Option<Duration>) -> String {
    let comm = Communicator::new(backend);
    let mut rank = Rank { agent: agent_on(&comm), latest: comm.duplicate(), comm };
    let mut lows = Lows([[usize::MAX; PARTS]; MEASURES.len()]);
    let (began, mut calls, mut cycles) = (Instant::now(), 0, 0);
    loop {
        calls += (0..ROUNDS).map(|round| rank.round(round)).sum::<usize>();
        let done = time.map_or(cycles as f64 / CYCLES as f64, |time| began.elapsed().div_duration_f64(time));
        let done = rank.comm.allreduce_scalar(done, ReduceOp::Max).unwrap();
        let used = rank.comm.allreduce_scalar(processor_time().as_secs_f64(), ReduceOp::Sum).unwrap();
        cycles += 1;
        if done >= 1.0 {
            let (rounds, generation) = (cycles * ROUNDS, rank.latest.membership().generation);
            rank.agent.shutdown().unwrap();
            let summary = format!("{rounds} rounds, {calls} calls, {generation} regroups; the job used {used:.0} s");
            return summary + &lows.assert_flat();
        }
        let due = time.map_or(Duration::ZERO, |_| Duration::from_secs_f64(used / LOAD));
        std::thread::sleep(due.saturating_sub(began.elapsed()));
        lows.add((done * PARTS as f64) as usize, &Usage::now());
        rank.comm.barrier().unwrap();
    }
}

fn soak(transport: Transport) {
    let time =
        std::env::var("SOAK_MINUTES").ok().map(|minutes| Duration::from_secs(60 * minutes.parse::<u64>().unwrap()));
    let job = Processes::new(RANKS).transport(transport).deadline(time.unwrap_or_default() + Duration::from_secs(300));
    let results = job.run(|backend| rank(backend, time));
    for (rank, result) in results.iter().enumerate() {
        println!("{transport}, rank {rank}: {}", result.clone().unwrap_or_else(|failure| failure.to_string()));
    }
    assert!(results.iter().all(Result::is_ok));
}

#[test]
fn stays_flat_over_shared_memory() {
    soak(Transport::Shm);
}

#[test]
fn stays_flat_over_tcp() {
    soak(Transport::Tcp);
}
