//! What must be true of every history.

use std::collections::{BTreeMap, BTreeSet};

use dist_collectives::CollectiveError;
use dist_ddp::{DdpError, Hook, Strategy};
use dist_transport::TransportError;

use crate::plan::{Fault, Plan};
use crate::rank::{BATCH, Life, Moment, STEPS, UNBROKEN};

pub(crate) const SURVIVED: &str = "finished after losing a rank";
pub(crate) const JOINED: &str = "a joiner took steps";
pub(crate) const WENT_BACK: &str = "went back to a checkpoint";

/// Panics unless all is well, and tells what happened.
pub(crate) fn judge(plan: &Plan, lives: &[Life]) -> BTreeSet<&'static str> {
    lives.iter().for_each(|life| check_steps(plan, life));
    let generations = check_one_group_at_a_time(plan, lives);
    let finishers: Vec<_> = lives.iter().filter(|life| life.last_weights.is_some()).collect();
    for life in &finishers {
        assert_eq!(life.last_weights, finishers[0].last_weights, "the replicas differ");
        let weights = life.last_weights.as_ref().unwrap();
        assert!(trains_alone(plan) || is_close(weights, &UNBROKEN[STEPS as usize - 1][1..=weights.len()]));
    }
    check_errors(plan, lives);

    let any = |test: &dyn Fn(&Life) -> bool| lives.iter().any(test);
    let changes_rank = |life: &Life| life.moments.windows(2).any(|two| two[0].job_rank != two[1].job_rank);
    let facts = [
        ("finished", !finishers.is_empty()),
        (SURVIVED, finishers.iter().any(|life| !life.ranks_lost.is_empty())),
        ("finished after losing several ranks", finishers.iter().any(|life| life.ranks_lost.len() > 1)),
        ("a recovery was itself broken off", generations.windows(2).any(|two| two[1] > two[0] + 1)),
        (JOINED, any(&|life| life.is_joiner && !life.moments.is_empty())),
        ("a rank that was put out joined again", any(&changes_rank)),
        (WENT_BACK, any(&|life| life.steps_lost > 0)),
        ("a shard was lost with no checkpoint", any(&|life| matches!(life.error, Some(DdpError::ShardLost { .. })))),
        ("a side had no quorum", any(&has_no_quorum)),
        ("a fault struck before the training", any(&|life| !life.began_to_train)),
        ("no fault struck", generations.len() == 1 && !any(&|life| life.error.is_some())),
    ];
    facts.into_iter().filter(|(_, happened)| *happened).map(|(fact, _)| fact).collect()
}

fn trains_alone(plan: &Plan) -> bool {
    matches!(plan.hook, Hook::DiLoCo { .. })
}

fn is_close(found: &[f64], expected: &[f64]) -> bool {
    found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-12)
}

fn has_no_quorum(life: &Life) -> bool {
    matches!(life.error, Some(DdpError::Collective(CollectiveError::Transport(TransportError::NoQuorum { .. }))))
}

/// Each step is the unbroken run's, and follows the one before it.
fn check_steps(plan: &Plan, life: &Life) {
    for moment @ Moment { steps, examples, numbers, .. } in &life.moments {
        let expected = &UNBROKEN[*steps as usize - 1];
        // Where ranks train alone, the weights depend on who they were.
        let from = if trains_alone(plan) { expected.len() - 2 } else { 0 };
        assert!(*examples == BATCH as u64 && is_close(&numbers[from..], &expected[from..]), "{moment:?} {expected:?}");
    }
    for two in life.moments.windows(2) {
        let stayed = two[0].job_rank == two[1].job_rank;
        let may_have_gone_back = plan.checkpoints.is_some() && two[1].steps_lost > two[0].steps_lost;
        assert!(!stayed || may_have_gone_back || two[1].steps == two[0].steps + 1, "{two:?}");
    }
}

/// Gives the generations that have trained.
fn check_one_group_at_a_time(plan: &Plan, lives: &[Life]) -> Vec<u64> {
    let mut groups = BTreeMap::<u64, (&Vec<usize>, u64, u64)>::new();
    for (generation, ranks, steps) in lives.iter().flat_map(|life| &life.attempts) {
        let (known, first, last) = groups.entry(*generation).or_insert((ranks, *steps, *steps));
        assert_eq!(*known, ranks, "generation {generation} has trained as two groups");
        (*first, *last) = (*steps.min(first), *steps.max(last));
    }
    // A rank that is out may be one step ahead of the survivors, but no group goes on beside its successor.
    for (older, newer) in groups.values().zip(groups.values().skip(1)) {
        assert!(plan.checkpoints.is_some() || older.2 <= newer.1 + 1, "{older:?} went on beside {newer:?}");
    }
    groups.into_keys().collect()
}

/// A process may fail only for a reason that the plan has given it.
fn check_errors(plan: &Plan, lives: &[Life]) {
    let count = |test: fn(&Fault) -> bool| plan.faults.iter().filter(|(fault, _)| test(fault)).count();
    let losses = count(|fault| !matches!(fault, Fault::Join(_)));
    let is_partitioned = count(|fault| matches!(fault, Fault::Partition(_))) > 0;
    let is_uncertain = is_partitioned || count(|fault| matches!(fault, Fault::Freeze(_))) > 0;
    let loses_nothing = match plan.strategy {
        _ if losses == 0 => true,
        Strategy::HybridShard { .. } => plan.faults.len() == 1 && plan.leaver.is_none() && !is_partitioned,
        _ => false,
    };
    for (rank, life) in lives.iter().enumerate() {
        assert!(!loses_nothing || life.steps_lost == 0, "rank {rank} went back needlessly");
        let Some(error) = &life.error else { continue };
        // Which job rank a joiner gets is not planned.
        let strikes = |(fault, _): &(Fault, u64)| match fault {
            Fault::Crash(victim) | Fault::Freeze(victim) => {
                *victim == rank || (life.is_joiner && *victim >= plan.ranks)
            }
            _ => false,
        };
        let is_explained = match error {
            _ if plan.faults.iter().any(strikes) => true,
            // With checkpoints, only before the first is saved. Without sharding, only once all copies are lost.
            DdpError::ShardLost { .. } => {
                !loses_nothing
                    && (plan.strategy != Strategy::NoShard || life.is_joiner || is_partitioned)
                    && (plan.checkpoints.is_none() || life.attempts.is_empty() || saves_late(plan, life))
            }
            DdpError::Collective(CollectiveError::Transport(TransportError::NoQuorum { .. })) => is_uncertain,
            DdpError::Collective(CollectiveError::Transport(TransportError::Excluded { .. })) => is_partitioned,
            _ => false,
        };
        assert!(is_explained, "rank {rank} failed: {error}");
    }
    let is_leaver = |rank| plan.leaver.is_some_and(|(leaver, _)| leaver == rank);
    for (rank, life) in lives.iter().enumerate().filter(|(rank, life)| life.error.is_none() && !is_leaver(*rank)) {
        assert!(life.last_weights.is_some(), "rank {rank} ended early without an error");
    }
}

/// A save in the background is certain only once the next has begun.
fn saves_late(plan: &Plan, life: &Life) -> bool {
    plan.checkpoints == Some(true) && life.attempts.iter().all(|attempt| attempt.2 < 3)
}
