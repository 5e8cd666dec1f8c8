//! What a seed stands for.

use std::time::Duration;

use dist_transport::Config;
use dist_transport::testing::{Connection, Simulation};

use crate::rank::{self, Life};

/// The most time in all for which a rank or a connection can be held up without harm: the default heartbeat timeout,
/// less the interval since the last heartbeat.
const HARMLESS: Duration = Duration::from_secs(25);

#[derive(Clone, Debug)]
pub(crate) enum Fault {
    Crash(usize),
    Exit(usize),
    Join(usize),
    Partition(Vec<usize>),
    Suspend(Vec<usize>, Duration),
    Reset([usize; 2], Connection),
    Stall([usize; 2], Connection, Duration),
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    seed: u64,
    pub(crate) hosts: Vec<usize>,
    /// Each with the pieces and control messages that its first rank has sent before it.
    pub(crate) faults: Vec<(Fault, u64)>,
}

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % limit as u64) as usize
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

impl Plan {
    pub(crate) fn draw(seed: u64) -> Self {
        let random = &mut Random(seed);
        let (ranks, hosts) = (random.pick(&[2, 2, 3, 3, 4, 5]), random.pick(&[1, 1, 2, 5]));
        let hosts = (0..ranks).map(|_| random.below(hosts)).collect();
        let (mut faults, mut moment) = (Vec::new(), 0);
        for number in 0..1 + random.below(4) {
            // Half of the later faults follow closely, to strike while the job recovers.
            moment = if number > 0 && random.below(2) == 0 {
                moment + random.below(3 * ranks)
            } else {
                random.below(5 * ranks)
            };
            let rank = random.below(ranks);
            let from_rank = |count| (0..count).map(|offset| (rank + offset) % ranks).collect();
            let pair = [rank, (rank + 1 + random.below(ranks - 1)) % ranks];
            let connection =
                random.pick(&[Connection::Control, Connection::Control, Connection::Bulk, Connection::Rpc]);
            let time = Duration::from_millis(random.pick(&[100, 1000, 2500, 5000, 12_000, 29_000, 31_000, 45_000]));
            let fault = match random.below(16) {
                0..2 => Fault::Crash(rank),
                2..4 => Fault::Exit(rank),
                4 => Fault::Join(rank),
                5 => Fault::Partition(from_rank(1 + random.below(ranks - 1))),
                6..8 => Fault::Suspend(vec![rank], time),
                8 => Fault::Suspend(from_rank(ranks), time * 1000),
                9..12 => Fault::Reset(pair, connection),
                _ => Fault::Stall(pair, connection, time),
            };
            faults.push((fault, moment as u64));
        }
        Self { seed, hosts, faults }
    }

    /// Whether the job must notice nothing of its faults, leaving aside those that `is_excepted`.
    pub(crate) fn is_harmless_but_for(&self, is_excepted: impl Fn(&Fault) -> bool) -> bool {
        let delay = |fault: &Fault| match fault {
            Fault::Suspend(ranks, _) if ranks.len() == self.hosts.len() => Duration::ZERO,
            Fault::Suspend(_, time) | Fault::Stall(_, _, time) => *time,
            _ => 2 * HARMLESS,
        };
        self.faults.iter().map(|(fault, _)| fault).filter(|fault| !is_excepted(fault)).map(delay).sum::<Duration>()
            <= HARMLESS
    }

    /// The life of each process, in the order of their job ranks.
    pub(crate) fn run(&self) -> Vec<Life> {
        // No history should come near it.
        let config = Config { timeout: Duration::from_secs(120), ..Config::default() };
        let mut job = Simulation::new(self.hosts.len())
            .hosts(&self.hosts)
            .config(config)
            .seed(self.seed)
            .count_control_messages();
        for (fault, moment) in &self.faults {
            let when = *moment..moment + 1;
            job = match *fault {
                Fault::Crash(rank) => job.crash(rank, when),
                Fault::Exit(rank) => job.exit(rank, when),
                Fault::Join(rank) => job.join(rank, when),
                Fault::Partition(ref side) => job.partition(side, when),
                Fault::Suspend(ref ranks, time) => job.suspend(ranks, time, when),
                Fault::Reset(ranks, connection) => job.reset(ranks, connection, when),
                Fault::Stall(ranks, connection, time) => job.stall(ranks, connection, time, when),
            };
        }
        job.run(rank::live)
    }
}
