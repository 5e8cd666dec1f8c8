//! Many jobs, each of which follows from a seed.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

/// Jobs mostly sleep, and a busy machine finds more races.
const JOBS_AT_ONCE: usize = 8;

pub(crate) fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect(name))
}

/// Runs `job` for `FAULTS_JOBS` seeds, or `default_jobs`, from `FAULTS_SEED` on. Fails if any gives no result.
pub(crate) fn run_all<T: Send>(default_jobs: u64, job: impl Fn(u64) -> Option<T> + Sync) -> Vec<T> {
    let first = setting("FAULTS_SEED").unwrap_or(0);
    let (next, end) = (AtomicU64::new(first), first + setting("FAULTS_JOBS").unwrap_or(default_jobs));
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&seed| seed < end);
        Vec::from_iter(seeds.map(|seed| job(seed).ok_or(seed)))
    };
    let outcomes: Vec<_> = thread::scope(|scope| {
        // A job's ranks are copies of the test after which its thread is named.
        let worker = || thread::Builder::new().name(thread::current().name().unwrap().to_owned());
        let workers = [(); JOBS_AT_ONCE].map(|()| worker().spawn_scoped(scope, work).unwrap());
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    let failed = Vec::from_iter(outcomes.iter().filter_map(|outcome| outcome.as_ref().err()));
    assert!(failed.is_empty(), "{} of {} jobs went wrong, with seeds {failed:?}", failed.len(), outcomes.len());
    outcomes.into_iter().flatten().collect()
}

/// SplitMix64, so that a seed means the same job on every machine.
pub(crate) struct Random(pub(crate) u64);

impl Random {
    pub(crate) fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % limit as u64) as usize
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}
