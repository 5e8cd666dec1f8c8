//! From how each rank ended to the job's exit status and summary. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use serde::{Deserialize, Serialize};

use crate::rank_exit::{Exit, RankExit, signal_name};

/// The first thing that told the launchers to end an attempt.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum StopCause {
    /// A rank failed. It may be only a victim, of `culprit` or of whoever that one blames.
    Failed {
        rank: Option<u32>,
        culprit: Option<u32>,
        /// Why a job that may lose ranks cannot go on.
        reason: Option<String>,
    },
    Interrupted {
        node: u32,
        signal: i32,
    },
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct JobResult {
    pub(crate) status: u8,
    /// Empty for a job that succeeded with all of its ranks.
    pub(crate) summary: String,
    /// The user has heard it already, as from a rank that exited with an error code.
    pub(crate) self_explained: bool,
}

/// The result of an attempt, given how its ranks ended.
pub(crate) fn job_result(cause: Option<&StopCause>, exits: &BTreeMap<u32, RankExit>) -> JobResult {
    let several_nodes = exits.values().any(|ending| ending.node > 0);
    let on = |node: u32| if several_nodes { format!(" on node {node}") } else { String::new() };
    let failed = || exits.values().filter(|ending| !ending.succeeded());
    let saved_itself = exits.values().any(RankExit::succeeded) && failed().all(|ending| ending.dispensable);
    match cause {
        Some(StopCause::Failed { rank, reason, .. }) => {
            let reason = reason.as_ref().map(|reason| format!("\n  {reason}")).unwrap_or_default();
            match rank.and_then(|rank| exits.get(&rank)) {
                Some(first) => explain(first, &reason, exits, on),
                // It went with its node.
                None => {
                    let mut summary = format!("the job failed{reason}");
                    list(&mut summary, exits.values());
                    JobResult { status: 1, summary, self_explained: false }
                }
            }
        }
        Some(&StopCause::Interrupted { node, signal }) if !saved_itself => {
            let mut summary = format!("stopped by {}{}", signal_name(signal), on(node));
            list(&mut summary, exits.values().filter(|end| end.exit != Some(Exit::Signal(signal))));
            JobResult { status: Exit::Signal(signal).status(), summary, self_explained: false }
        }
        _ if failed().next().is_some() => {
            let mut summary = "the job finished without some of its ranks".to_owned();
            list(&mut summary, failed());
            JobResult { status: 0, summary, self_explained: true }
        }
        _ => JobResult::default(),
    }
}

/// The result of a job in which `first` was seen to fail. `on` says where a node is.
fn explain(first: &RankExit, reason: &str, exits: &BTreeMap<u32, RankExit>, on: impl Fn(u32) -> String) -> JobResult {
    let (cause, blamer) = first_cause(first, exits);
    let mut summary =
        format!("the job failed because of rank {} (process {}{})", cause.rank, cause.pid, on(cause.node));
    let _ = write!(summary, ", which {cause}");
    if cause.failure() == Some(Exit::Signal(libc::SIGKILL)) {
        summary.push_str("; the kernel does that when memory runs out");
    }
    summary.push_str(reason);
    // A cause that blames another does so only if that one went with its node.
    if let Some(blame) = &blamer.unwrap_or(cause).blame {
        let _ = write!(summary, "\n  what the job saw: {}", blame.message);
    }
    if !cause.last_lines.is_empty() {
        let _ = write!(summary, "\n  last output of rank {}:\n    {}", cause.rank, cause.last_lines.join("\n    "));
    }
    list(&mut summary, exits.values().filter(|ending| ending.rank != cause.rank));
    JobResult {
        // A rank that left early, froze or was late has no failing status of its own.
        status: cause.failure().or(first.failure()).map_or(1, Exit::status),
        summary,
        self_explained: matches!(cause.failure(), Some(Exit::Code(_))),
    }
}

/// Follows blame from the first rank seen to fail, to a rank that blames nobody. Also gives that rank's blamer.
///
/// Where ranks blame each other, the cause is one that failed a call, and then only saw its victims leave. Or else, as
/// across a cut link, it is the one that was blamed first.
fn first_cause<'a>(first: &'a RankExit, exits: &'a BTreeMap<u32, RankExit>) -> (&'a RankExit, Option<&'a RankExit>) {
    let mut blamers = BTreeMap::new();
    let mut suspect = first;
    while let Some(blamed) = suspect.culprit().and_then(|culprit| exits.get(&culprit)) {
        let blamer = std::mem::replace(&mut suspect, blamed);
        if blamers.contains_key(&blamed.rank) {
            let circle = std::iter::successors(Some(blamed), |ending| exits.get(&ending.culprit()?));
            let is_suspicious = |ending: &&RankExit| ending.blame.as_ref().is_some_and(|it| it.is_suspicion);
            let victim = circle.take(blamers.len()).find(is_suspicious);
            if let Some(cause) = victim.and_then(|victim| exits.get(&victim.culprit()?)) {
                return (cause, victim);
            }
            break;
        }
        blamers.insert(blamed.rank, blamer);
    }
    (suspect, blamers.get(&suspect.rank).copied())
}

/// Adds a line for each way in which `exits` ended, so that a thousand ranks take a few lines.
fn list<'a>(summary: &mut String, exits: impl Iterator<Item = &'a RankExit>) {
    let mut ways: BTreeMap<String, BTreeSet<u32>> = BTreeMap::new();
    for ending in exits {
        ways.entry(ending.to_string()).or_default().insert(ending.rank);
    }
    for (way, ranks) in ways {
        let several = ranks.len() > 1;
        let _ = write!(summary, "\n  {} {} {way}", if several { "each of ranks" } else { "rank" }, runs(ranks));
    }
}

/// Writes rising numbers as `0-3, 5`.
pub(crate) fn runs(numbers: impl IntoIterator<Item = u32>) -> String {
    let numbers: Vec<u32> = numbers.into_iter().collect();
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rank_exit::Blame;

    /// Ranks as (exit code, whom it blames); rank 0 is the first seen to fail. Gives the cause and the job's status.
    fn check(ranks: &[(i32, Option<u32>)], cause: u32, status: u8) {
        let exits = (0..).zip(ranks).map(|(rank, &(code, culprit))| {
            let blame = culprit.map(|culprit| Blame { culprit, message: String::new(), is_suspicion: false });
            (rank, RankExit { rank, exit: Some(Exit::Code(code)), blame, ..RankExit::default() })
        });
        let result =
            job_result(Some(&StopCause::Failed { rank: Some(0), culprit: None, reason: None }), &exits.collect());
        assert!(result.summary.starts_with(&format!("the job failed because of rank {cause} ")), "{result:?}");
        assert_eq!(result.status, status);
    }

    #[test]
    fn a_rank_that_blames_nobody_is_the_cause() {
        check(&[(3, None), (1, Some(0))], 0, 3);
    }

    #[test]
    fn blame_is_followed_through_victims() {
        check(&[(1, Some(1)), (1, Some(2)), (7, None)], 2, 7);
    }

    #[test]
    fn a_failure_that_a_rank_survived_is_not_the_cause_of_anothers() {
        check(&[(9, None), (0, Some(2)), (0, None)], 0, 9);
    }

    #[test]
    fn in_a_circle_of_blame_the_first_blamed_is_the_cause() {
        check(&[(1, Some(1)), (5, Some(0))], 1, 5);
        check(&[(1, Some(1)), (5, Some(2)), (1, Some(1))], 1, 5);
        check(&[(1, Some(1)), (5, Some(1))], 1, 5);
    }

    #[test]
    fn a_rank_that_left_early_is_the_cause_but_the_job_does_not_succeed() {
        check(&[(4, Some(1)), (0, None)], 1, 4);
    }

    #[test]
    fn blame_on_a_rank_outside_the_job_is_ignored() {
        check(&[(4, Some(99))], 0, 4);
    }

    #[test]
    fn a_failure_stays_one_though_its_rank_went_with_its_node() {
        let cause = StopCause::Failed { rank: Some(7), culprit: None, reason: Some("why".to_owned()) };
        let result = job_result(Some(&cause), &BTreeMap::new());
        assert_eq!((result.status, &*result.summary), (1, "the job failed\n  why"));
    }

    #[test]
    fn neighbouring_ranks_are_written_as_runs() {
        assert_eq!(runs([0, 1, 2, 4, 6, 7]), "0-2, 4, 6-7");
    }
}
