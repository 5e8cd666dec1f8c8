//! What a seed stands for.

use std::time::Duration;

use dist_collectives::Communicator;
use dist_ddp::{Hook, Strategy, seed_for};
use dist_transport::Config;
use dist_transport::testing::Simulation;

use crate::rank::{self, Life, STEPS};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Fault {
    Crash(usize),
    Freeze(usize),
    Partition(Vec<usize>),
    Join(usize),
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) seed: u64,
    pub(crate) ranks: usize,
    pub(crate) strategy: Strategy,
    pub(crate) hook: Hook,
    /// Whether checkpoints are saved in the background, if there are any.
    pub(crate) checkpoints: Option<bool>,
    /// The rank that asks to leave, and after which step.
    pub(crate) leaver: Option<(usize, u64)>,
    pub(crate) min_ranks: Option<usize>,
    /// Each with the pieces that its rank has sent before it.
    pub(crate) faults: Vec<(Fault, u64)>,
}

impl Plan {
    pub(crate) fn unbroken(ranks: usize, strategy: Strategy) -> Self {
        let (hook, faults) = (Hook::None, Vec::new());
        Self { seed: 0, ranks, strategy, hook, checkpoints: None, leaver: None, min_ranks: None, faults }
    }

    pub(crate) fn draw(seed: u64) -> Self {
        let mut draws = 0..;
        let mut below = |end: usize| (seed_for(seed, 0, draws.next().unwrap()) % end as u64) as usize;
        let hybrid = Strategy::HybridShard { group_size: 2 };
        let (strategy, ranks) = match below(6) {
            0 => (Strategy::ShardGradOp, 2 + below(3)),
            1 => (Strategy::FullShard, 2 + below(3)),
            2 | 3 => (hybrid, [4, 4, 6][below(3)]),
            _ => (Strategy::NoShard, 2 + below(4)),
        };
        let mut plan = Self { seed, ..Self::unbroken(ranks, strategy) };
        if strategy == Strategy::NoShard {
            let diloco = Hook::DiLoCo { period: 3, learning_rate: 0.7, momentum: 0.5 };
            plan.hook = [Hook::None, Hook::None, Hook::PowerSgd { matrix_rank: 1, warm_up: 0 }, diloco][below(4)];
        }
        plan.checkpoints = (below(4) < if strategy == Strategy::NoShard { 1 } else { 3 }).then(|| below(2) == 0);
        plan.leaver = (below(4) == 0).then(|| (below(ranks), 1 + below(STEPS as usize) as u64));

        let last = plan.pieces();
        let (mut job_ranks, mut piece) = (ranks, 0);
        for number in 0..1 + below(4) {
            // Half of the later faults follow closely, to strike while the job recovers.
            piece = if number > 0 && below(2) == 0 { piece + below(15 * ranks) } else { below(last) };
            let rank = below(job_ranks);
            let fault = match below(10) {
                0..4 => Fault::Crash(rank),
                4..6 => Fault::Freeze(rank),
                6 => Fault::Partition((0..1 + below(ranks - 1)).map(|offset| (rank + offset) % ranks).collect()),
                _ => Fault::Join(rank),
            };
            job_ranks += usize::from(matches!(fault, Fault::Freeze(_) | Fault::Join(_)));
            // A joiner counts its pieces from its own start.
            let is_joiner = rank >= ranks && !matches!(fault, Fault::Partition(_));
            plan.faults.push((fault, if is_joiner { below(20 * ranks) } else { piece } as u64));
        }
        plan
    }

    /// Roughly how many pieces a rank has sent when it ends.
    fn pieces(&self) -> usize {
        let (saves, sharded) = (usize::from(self.checkpoints.is_some()), self.strategy != Strategy::NoShard);
        let a_step = if sharded { 10 } else { 6 } + 3 * saves;
        let (setup, a_call) = (12 + 4 * saves, [1, 2, 3, 3, 4][self.ranks - 2]);
        (setup + (STEPS as usize + 1) * a_step) * a_call
    }

    /// The life of each process, in the order of their first job ranks.
    pub(crate) fn run(&self) -> Vec<Life> {
        let mut config = Config::default();
        (config.timeout, config.min_ranks) = (Duration::from_secs(120), self.min_ranks);
        let delays = Duration::from_micros(self.seed % 3 * 100);
        let mut simulation = Simulation::new(self.ranks).config(config).seed(self.seed).delays(delays);
        for (fault, piece) in &self.faults {
            let when = *piece..piece + 1;
            simulation = match fault {
                Fault::Crash(rank) => simulation.crash(*rank, when),
                Fault::Freeze(rank) => simulation.freeze(*rank, when),
                Fault::Partition(side) => simulation.partition(side, when),
                Fault::Join(rank) => simulation.join(*rank, when),
            };
        }
        // Syncing to a disk would take most of the time.
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        simulation.run(|backend| rank::live(self, &Communicator::new(backend), folder.path()))
    }
}
