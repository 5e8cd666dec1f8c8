//! Jobs with a kill, a freeze or a mismatch at a seeded moment: none may hang, return a wrong result or blame a
//! healthy rank. `cargo xtask integration --chaos N` runs more of them.

mod plan;
mod rank;

use std::collections::BTreeMap;
use std::time::Duration;

use dist::Transport;
use dist_tests::Network;

use self::plan::{Fault, Plan};
use crate::harness::{Job, Spec, ranks_run};
use crate::seeds::{self, setting};

const DEFAULT_JOBS: u64 = 24;
const HEARTBEAT_TIMEOUT_SECONDS: u64 = 2;

#[test]
fn no_job_hangs_or_gives_a_wrong_result_or_blames_a_healthy_rank() {
    run_all(|| None);
}

mod namespaces {
    #[test]
    #[ignore = "needs root"]
    fn nor_does_a_job_that_mixes_shared_memory_and_tcp() {
        super::run_all(|| Some(dist_tests::Network::new(super::plan::HOSTS)));
    }
}

/// Runs the jobs on this host, or spread over the hosts of a network.
fn run_all(network: impl FnOnce() -> Option<Network>) {
    ranks_run(|comm| rank::run(comm, &Plan::new(setting("FAULTS_SEED").unwrap())));

    let network = network();
    let outcomes = seeds::run_all(DEFAULT_JOBS, |seed| run(seed, network.as_ref()));

    let mut delays: BTreeMap<Fault, Vec<Duration>> = BTreeMap::new();
    outcomes.iter().for_each(|&(fault, delay)| delays.entry(fault).or_default().push(delay));
    for (fault, mut delays) in delays {
        delays.sort_unstable();
        let (count, median, longest) = (delays.len(), delays[delays.len() / 2], delays[delays.len() - 1]);
        println!("{fault:?}: {count} jobs; until the last rank knew: median {median:.1?}, longest {longest:.1?}");
    }
}

/// Gives the job's fault and how long the last rank took to hear of it, unless the job went wrong.
fn run(seed: u64, network: Option<&Network>) -> Option<(Fault, Duration)> {
    let plan = Plan::new(seed);
    let spec = Spec::new(plan.ranks, if network.is_some() { Transport::Auto } else { plan.transport });
    let spec = spec.env("FAULTS_SEED", seed).env("DIST_HEARTBEAT_TIMEOUT", HEARTBEAT_TIMEOUT_SECONDS);
    let (mut job, flag) = match network {
        Some(network) => (spec.start_on(network, &plan.hosts), " --namespaces"),
        None => (spec.start(), ""),
    };
    let delay = check_outcome(&mut job, &plan).inspect_err(|complaint| {
        let calls = [plan.call(plan.step), plan.call_of(plan.victim, plan.step)];
        let replay = format!("cargo xtask integration --chaos 1 --seed {seed}{flag}");
        println!("seed {seed}: {complaint}\n  replay: {replay}\n  {plan:?}\n  {calls:?}\n{}", job.transcript());
    });
    Some((plan.fault, delay.ok()?))
}

fn check_outcome(job: &mut Job, plan: &Plan) -> Result<Duration, String> {
    let fault = job.try_event(plan.victim, "fault")?;
    let disputants = plan.members(plan.call(plan.step).group, plan.victim);
    // Of two ranks that disagree, nobody can tell which is right.
    let suspects = if plan.fault == Fault::Mismatch && disputants.len() == 2 { disputants } else { vec![plan.victim] };
    let mut longest = Duration::ZERO;
    for rank in (0..plan.ranks).filter(|&rank| rank != plan.victim || plan.fault == Fault::Mismatch) {
        let end = job.try_event(rank, "end")?;
        if !matches!(end.blamed[..], [blamed] if suspects.contains(&blamed)) {
            return Err(format!("rank {rank} blamed {:?}, not one of {suspects:?}", end.blamed));
        }
        if end.message.contains("ranks disagree") != (plan.fault == Fault::Mismatch) {
            return Err(format!("rank {rank} gave the wrong reason for a {:?}", plan.fault));
        }
        longest = longest.max(end.at.saturating_sub(fault.at));
        job.try_exit(rank)?;
    }
    Ok(longest)
}
