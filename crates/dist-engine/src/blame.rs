//! From all ranks' answers to the ranks at fault, and the table that shows it. Pure functions.

use std::collections::BTreeSet;
use std::fmt::Write;

use dist_core::log::name_ranks;

use crate::call_log::Signature;
use crate::status::Answers;

/// The most rows in a table. Ranks in the same state share a row.
const MAX_ROWS: usize = 40;

/// The ranks that hold up a call which waits for `peer`: those at the ends of the chains of waits.
///
/// `number` is 0 for a send or receive. In a collective call, every member that has not come starts a chain too.
pub(crate) fn late_ranks(answers: &Answers, members: &[usize], number: u64, peer: usize) -> Vec<usize> {
    let has_come = |rank: &usize| number > 0 && answers.get(rank).is_some_and(|status| status.calls >= number);
    let absent: Vec<usize> = members.iter().copied().filter(|rank| number > 0 && !has_come(rank)).collect();
    let (mut seen, mut ends) = (BTreeSet::new(), BTreeSet::new());
    let mut queue = [&absent[..], &[peer]].concat();
    while let Some(rank) = queue.pop() {
        match answers.get(&rank).filter(|status| !status.waits_for.is_empty()) {
            _ if !seen.insert(rank) => {}
            Some(status) => queue.extend(&status.waits_for),
            None => drop(ends.insert(rank)),
        }
    }
    // A rank that is in the call and not asleep is most likely at work, so it is blamed only if no other can be. With
    // no end at all, the waits form a circle.
    let outside: Vec<usize> = ends.iter().copied().filter(|rank| !has_come(rank)).collect();
    [outside, ends.into_iter().collect(), absent].into_iter().find(|late| !late.is_empty()).unwrap_or(vec![peer])
}

/// Orders two ranks that disagree so that the first is the one that fewer others agree with; in a tie, the higher.
pub(crate) fn odd_one_first(answers: &Answers, mut sides: [(usize, Signature); 2]) -> [(usize, Signature); 2] {
    let ranks = sides.map(|(rank, _)| rank);
    sides.sort_by_key(|&(rank, signature)| (votes(answers, ranks, signature), std::cmp::Reverse(rank)));
    sides
}

/// Whether as many others agree with one of two ranks as with the other.
pub(crate) fn is_tie(answers: &Answers, [(a, of_a), (b, of_b)]: [(usize, Signature); 2]) -> bool {
    votes(answers, [a, b], of_a) == votes(answers, [a, b], of_b)
}

fn votes(answers: &Answers, disagreeing: [usize; 2], signature: Signature) -> usize {
    answers.iter().filter(|(rank, status)| !disagreeing.contains(rank) && status.signature == Some(signature)).count()
}

/// Shows which call each of `ranks` is in, and whom it waits for.
pub(crate) fn table(headline: &str, answers: &Answers, ranks: &[usize]) -> String {
    let mut rows: Vec<(Vec<usize>, String, &str)> = Vec::new();
    for &rank in ranks {
        let (state, call) = match answers.get(&rank) {
            None => ("does not answer".to_owned(), ""),
            Some(status) if status.waits_for.is_empty() => ("waits for nobody".to_owned(), &*status.call),
            Some(status) => (format!("waits for {}", name_ranks(&status.waits_for)), &*status.call),
        };
        match rows.iter_mut().find(|row| row.1 == state && row.2 == call) {
            Some(row) => row.0.push(rank),
            None => rows.push((vec![rank], state, call)),
        }
    }
    let hidden = rows.len().saturating_sub(MAX_ROWS);
    // The ranks that wait for nobody are the ones that matter, so they are the last to be cut.
    if hidden > 0 {
        rows.sort_by_key(|row| row.1.starts_with("waits for rank"));
    }
    let mut lines = vec![["rank".to_owned(), "state".to_owned(), "current or last call".to_owned()]];
    lines.extend(rows.into_iter().take(MAX_ROWS).map(|(ranks, state, call)| [ranges(&ranks), state, call.to_owned()]));
    let [first, second] = [0, 1].map(|column| lines.iter().map(|line| line[column].len()).max().unwrap_or(0));
    let mut text = headline.to_owned();
    for [ranks, state, call] in lines {
        text += format!("\n  {ranks:first$}  {state:second$}  {call}").trim_end();
    }
    if hidden > 0 {
        let _ = write!(text, "\n  and {hidden} more rows");
    }
    text
}

/// Writes sorted ranks as `0-3,7`.
fn ranges(ranks: &[usize]) -> String {
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::super::status::Status;
    use super::*;

    /// Each rank's count of calls and whom it waits for; `None` is a silent rank.
    fn answers(ranks: &[Option<(u64, &[usize])>]) -> Answers {
        let status = |(calls, waits_for): (u64, &[usize])| Status {
            calls,
            signature: None,
            call: format!("call {calls}"),
            waits_for: waits_for.to_vec(),
        };
        ranks.iter().enumerate().filter_map(|(rank, answer)| Some((rank, status((*answer)?)))).collect()
    }

    #[test]
    fn a_ring_of_receives_blames_its_end() {
        let answers = answers(&[Some((0, &[3])), Some((0, &[])), Some((0, &[1])), Some((0, &[2]))]);
        assert_eq!(late_ranks(&answers, &[0, 1, 2, 3], 0, 3), [1]);
    }

    #[test]
    fn a_collective_blames_all_who_are_absent_and_nobody_who_waits_for_them() {
        let answers = answers(&[Some((5, &[1])), Some((4, &[2])), Some((3, &[])), None, Some((5, &[]))]);
        assert_eq!(late_ranks(&answers, &[0, 1, 2, 3, 4], 5, 1), [2, 3]);
    }

    #[test]
    fn a_chain_may_leave_the_group() {
        let answers = answers(&[Some((1, &[1])), Some((0, &[2])), Some((0, &[]))]);
        assert_eq!(late_ranks(&answers, &[0, 1], 1, 1), [2]);
    }

    #[test]
    fn a_circle_blames_the_rank_that_is_in_another_call() {
        let answers = answers(&[Some((1, &[1])), Some((1, &[2])), Some((0, &[0]))]);
        assert_eq!(late_ranks(&answers, &[0, 1, 2], 1, 1), [2]);
    }

    #[test]
    fn ranks_in_one_state_share_a_row() {
        let answers = answers(&[Some((2, &[3])), Some((2, &[3])), None, Some((1, &[])), Some((2, &[3]))]);
        let expected = "stuck\n  rank   state             current or last call\n  0-1,4  waits for rank 3  call 2\n  \
                        2      does not answer\n  3      waits for nobody  call 1";
        assert_eq!(table("stuck", &answers, &[0, 1, 2, 3, 4]), expected);
    }
}
