//! What must be true of every history.

use std::collections::BTreeMap;

use dist_transport::TransportError;

use crate::plan::{Fault, Plan};
use crate::rank::Life;

pub(crate) const FACTS: usize = 7;

/// Panics unless all is well, and tells what happened.
pub(crate) fn check(plan: &Plan, lives: &[Life]) -> Vec<&'static str> {
    let mut generations = BTreeMap::new();
    for (generation, ranks) in lives.iter().flat_map(|life| &life.groups) {
        assert_eq!(*generations.entry(generation).or_insert(ranks), ranks, "two groups: {lives:?}");
    }
    let errors = || lives.iter().flat_map(|life| &life.errors);
    assert!(!errors().any(|error| matches!(error, TransportError::Timeout { .. })), "a hang: {lives:?}");
    check_last_words(plan, lives);
    let is_harmless = plan.is_harmless_but_for(|_| false);
    if is_harmless {
        let is_well = |life: &Life| {
            life.was_told_nothing || life.heard.iter().filter(|(_, heard)| heard.is_ok()).count() + 1 == lives.len()
        };
        assert!(errors().count() == 0 && lives.iter().all(is_well), "a false alarm: {lives:?}");
    }
    check_survivors(plan, lives);

    let has_error = |test: fn(&TransportError) -> bool| errors().any(test);
    let finishers = || lives.iter().filter(|life| life.finished);
    let facts: [_; FACTS] = [
        ("the faults were harmless", is_harmless),
        ("a later generation finished", finishers().any(|life| life.groups.len() > 1)),
        ("the job regrouped twice or more", generations.len() > 2),
        ("a process joined", lives.len() > plan.hosts.len()),
        ("a side had no quorum", has_error(|error| matches!(error, TransportError::NoQuorum { .. }))),
        ("a rank was put out", has_error(|error| matches!(error, TransportError::Excluded { .. }))),
        ("a sender was told of a loss", finishers().any(|life| is_sender(life) && !life.was_told_nothing)),
    ];
    facts.into_iter().filter(|(_, happened)| *happened).map(|(fact, _)| fact).collect()
}

fn is_sender(life: &Life) -> bool {
    life.groups.last().is_some_and(|(_, ranks)| ranks[0] != life.job_rank)
}

fn is_ended(plan: &Plan, rank: usize) -> bool {
    plan.faults.iter().any(|(fault, _)| matches!(*fault, Fault::Crash(victim) | Fault::Exit(victim) if victim == rank))
}

/// What was accepted is delivered, or its sender is told. An exit has nobody to tell, and only warns.
fn check_last_words(plan: &Plan, lives: &[Life]) {
    for (receiver, (sender, heard)) in lives.iter().flat_map(|life| life.heard.iter().map(move |heard| (life, heard))) {
        let is_content = |life: &Life| {
            life.job_rank == *sender && life.was_told_nothing && life.groups.last() == receiver.groups.last()
        };
        let is_missed = heard.as_ref().is_err_and(|error| error.rank() == Some(*sender));
        assert!(!is_missed || is_ended(plan, *sender) || !lives.iter().any(is_content), "a lost message: {lives:?}");
    }
}

/// The end of one rank stops no other, wherever the rest are a quorum or can be certain of it.
fn check_survivors(plan: &Plan, lives: &[Life]) {
    let is_end = |fault: &Fault| matches!(fault, Fault::Crash(_) | Fault::Exit(_));
    let victims = Vec::from_iter((0..plan.hosts.len()).filter(|&rank| is_ended(plan, rank)));
    let is_enough = plan.hosts.len() > 2 || plan.hosts[0] == plan.hosts[1] || victims == [1];
    // One that finished in spite of it has left, and its vote with it.
    let has_left = |life: &Life| life.finished && life.groups.len() == 1 && !victims.contains(&life.job_rank);
    if victims.len() == 1 && is_enough && !lives.iter().any(has_left) && plan.is_harmless_but_for(is_end) {
        assert!(lives.iter().all(|life| life.finished || life.job_rank == victims[0]), "a needless stop: {lives:?}");
    }
}
