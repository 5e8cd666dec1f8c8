//! Seeded jobs in which a rank is killed or frozen at any moment of a large call.

use std::time::{Duration, Instant};

use dist::{CollectiveError, Communicator, ReduceOp};
use rustix::process::Signal;

use super::{buffer, by_reference, fill, holds_only, stay_unchanged};
use crate::harness::{folder, ranks_run};
use crate::seeds::{Random, run_all, setting};

/// The call during which the fault comes. Those before it show how long one takes.
const FAULTY_CALL: u32 = 3;

#[derive(Clone, Copy, Debug)]
enum Call {
    Allreduce,
    Broadcast { root: usize },
    AllGather,
    ReduceScatter,
    AllToAll,
    Shift,
}

#[derive(Debug)]
struct Plan {
    ranks: usize,
    victim: usize,
    is_killed: bool,
    /// A frozen rank is found by a call's timeout, or else by its silence.
    has_timeout: bool,
    call: Call,
    /// A bit for each rank whose buffers are from `alloc`.
    shared: usize,
    /// The elements of one rank's part, and how many lie in front of the buffers.
    part: usize,
    offset: usize,
    /// When the fault comes, in thousandths of a call.
    moment: u32,
}

impl Plan {
    fn new(seed: u64) -> Self {
        let mut random = Random(seed);
        let ranks = random.pick(&[2, 2, 3]);
        let (root, mixed) = (random.below(ranks), random.below(8));
        use Call::*;
        Self {
            ranks,
            victim: random.below(ranks),
            is_killed: random.below(3) == 0,
            has_timeout: random.below(2) == 0,
            call: random.pick(&[
                Allreduce,
                Allreduce,
                Allreduce,
                Broadcast { root },
                AllGather,
                ReduceScatter,
                AllToAll,
                Shift,
            ]),
            shared: random.pick(&[0, 7, 7, mixed]),
            part: 200_000 + random.below(1_000_000),
            offset: random.pick(&[0, 0, 1, 1500]),
            moment: random.below(1000) as u32,
        }
    }

    /// Makes call `number`, and checks its result. `before` runs just ahead of it. Gives how long it took.
    fn call(
        &self,
        comm: &Communicator,
        number: u32,
        [input, output]: [&mut [u32]; 2],
        before: impl FnOnce(),
    ) -> Result<Duration, CollectiveError> {
        let (ranks, part, rank) = (self.ranks, self.part, comm.rank());
        let value = |rank: usize| 1000 * number + 1 + rank as u32;
        let (sum, previous) = ((0..ranks).map(value).sum(), (rank + ranks - 1) % ranks);
        fill(input, value(rank));
        comm.barrier()?;
        before();
        let start = Instant::now();
        match self.call {
            Call::Allreduce => comm.allreduce(input, ReduceOp::Sum),
            Call::Broadcast { root } => comm.broadcast(input, root),
            Call::AllGather => comm.all_gather(&input[..part], output),
            Call::ReduceScatter => comm.reduce_scatter(input, &mut output[..part], ReduceOp::Sum),
            Call::AllToAll => comm.all_to_all(input, output),
            Call::Shift => comm.sendrecv(input, (rank + 1) % ranks, output, previous),
        }?;
        let took = start.elapsed();
        let is_right = match self.call {
            Call::Allreduce => holds_only(input, sum),
            Call::Broadcast { root } => holds_only(input, value(root)),
            Call::ReduceScatter => holds_only(&output[..part], sum),
            Call::AllGather | Call::AllToAll => {
                output.chunks(part).zip(0..).all(|(got, from)| holds_only(got, value(from)))
            }
            Call::Shift => holds_only(output, value(previous)),
        };
        assert!(is_right, "a wrong result in call {number}");
        Ok(took)
    }
}

/// Has the kernel send this process a signal, whatever it is doing by then.
fn signal_after(signal: i32, delay: Duration) {
    // SAFETY: all zeros is a value of each struct, and the calls write only to `timer`.
    unsafe {
        let (mut event, mut timer, mut when): (libc::sigevent, _, libc::itimerspec) = std::mem::zeroed();
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, signal);
        when.it_value.tv_nsec = delay.as_nanos().clamp(1, 50_000_000) as _;
        assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &raw mut event, &raw mut timer), 0);
        assert_eq!(libc::timer_settime(timer, 0, &raw const when, std::ptr::null_mut()), 0);
    }
}

fn be_rank(comm: &Communicator, plan: &Plan) {
    let new = |()| buffer(comm, plan.shared >> comm.rank() & 1 == 1, plan.offset + plan.ranks * plan.part);
    let ([mut input, mut output], mut shortest) = ([(); 2].map(new), Duration::MAX);
    let hasty = comm.with_timeout(Duration::from_millis(500));
    for number in 0.. {
        let arm = || {
            if number == FAULTY_CALL && comm.rank() == plan.victim {
                signal_after(if plan.is_killed { libc::SIGKILL } else { libc::SIGSTOP }, shortest * plan.moment / 1000);
            }
        };
        let comm = if plan.has_timeout && number >= FAULTY_CALL { &hasty } else { comm };
        let Ok(took) = plan.call(comm, number, [&mut input[plan.offset..], &mut output[plan.offset..]], arm) else {
            break;
        };
        shortest = shortest.min(took);
    }
    assert!(holds_only(&input[..plan.offset], 0), "the rest of the buffer has changed");
    if comm.rank() != plan.victim {
        stay_unchanged(&mut [&mut input, &mut output]);
    }
}

fn run(seed: u64) -> Result<(), String> {
    let (plan, done) = (Plan::new(seed), folder(&format!("by-reference-{seed}")).join("done"));
    let spec = by_reference(plan.ranks).env("SEED", seed).env("DONE", done.display());
    let mut job = spec.env("DIST_HEARTBEAT_TIMEOUT", if plan.has_timeout { 20 } else { 2 }).start();
    let survivors = (0..plan.ranks).filter(|&rank| rank != plan.victim);
    let mut judge = || {
        survivors.clone().try_for_each(|rank| job.try_event(rank, "returned").map(drop))?;
        job.signal(plan.victim, Signal::CONT);
        if job.try_exit(plan.victim)?.0.map_or(!plan.is_killed, |code| code != 0) {
            return Err("the victim has crashed, or found a fault".to_owned());
        }
        std::fs::write(&done, "").unwrap();
        survivors.clone().try_for_each(|rank| job.try_event(rank, "end").map(drop))
    };
    judge().map_err(|complaint| format!("seed {seed}: {complaint}\n{plan:?}\n{}", job.transcript()))
}

#[test]
fn no_result_is_wrong_and_no_buffer_changes_after_its_call() {
    ranks_run(|comm| {
        be_rank(comm, &Plan::new(setting("SEED").unwrap()));
        Ok(())
    });
    run_all(16, |seed| run(seed).inspect_err(|complaint| eprintln!("{complaint}")).ok());
}
