//! Chooses an algorithm: a pure function of the call and of facts that all ranks agree on.

use crate::Algorithm::{self, *};
use crate::Operation::{self, *};
use crate::layout::Layout;

const KIB: usize = 1 << 10;
const ANY: usize = usize::MAX;

/// The groups that a rule is for.
#[derive(Debug, Clone, Copy)]
enum Group {
    Any,
    /// All on shared memory.
    Shm,
    /// Not all on shared memory.
    Tcp,
    /// On one host that has more ranks than cores, all on shared memory.
    CrowdedShm,
    /// On one host that has more ranks than cores, over TCP.
    CrowdedTcp,
    /// On several hosts, some of which have several ranks.
    Hosts,
}

/// A call takes the first rule that fits it, and whose algorithm it allows.
struct Rule {
    operations: &'static [Operation],
    group: Group,
    most_ranks: usize,
    /// Of the whole buffer.
    most_bytes: usize,
    choice: Choice,
}

const fn rule(
    operations: &'static [Operation],
    group: Group,
    most_ranks: usize,
    most_bytes: usize,
    algorithm: Algorithm,
    piece_bytes: usize,
    depth: usize,
) -> Rule {
    Rule { operations, group, most_ranks, most_bytes, choice: Choice { algorithm, piece_bytes, depth } }
}

#[rustfmt::skip]
const RULES: &[Rule] = &[
    //   operations              group              ranks bytes       algorithm          piece      depth
    rule(&[Allreduce],           Group::Shm,        2,    ANY,        Direct,            32 * KIB,  1),
    rule(&[Allreduce],           Group::Tcp,        2,    ANY,        Direct,            256 * KIB, 1),
    rule(&[Allreduce],           Group::Hosts,      ANY,  16 * KIB,   TwoLevelTree,      256 * KIB, 0),
    rule(&[Allreduce],           Group::Hosts,      ANY,  ANY,        TwoLevel,          256 * KIB, 2),
    rule(&[Allreduce],           Group::CrowdedShm, 16,   16 * KIB,   Star,              256 * KIB, 0),
    rule(&[Allreduce],           Group::CrowdedTcp, 16,   64 * KIB,   Star,              256 * KIB, 0),
    rule(&[Allreduce],           Group::Any,        ANY,  16 * KIB,   RecursiveDoubling, 256 * KIB, 0),
    rule(&[Allreduce],           Group::Any,        ANY,  16 * KIB,   Star,              256 * KIB, 0),
    rule(&[Allreduce],           Group::Any,        ANY,  ANY,        ScatterGather,     256 * KIB, 1),

    rule(&[Reduce, Broadcast],   Group::Any,        2,    ANY,        Direct,            256 * KIB, 0),
    rule(&[Reduce, Broadcast],   Group::Hosts,      ANY,  64 * KIB,   TwoLevelTree,      256 * KIB, 0),
    rule(&[Reduce, Broadcast],   Group::Hosts,      ANY,  ANY,        TwoLevel,          256 * KIB, 0),
    rule(&[Reduce, Broadcast],   Group::Any,        ANY,  256 * KIB,  Tree,              256 * KIB, 0),
    rule(&[Reduce, Broadcast],   Group::Any,        ANY,  ANY,        Chain,             256 * KIB, 0),
    rule(&[Reduce],              Group::Any,        ANY,  ANY,        Direct,            256 * KIB, 0),

    rule(&[AllGather, ReduceScatter], Group::Any,   2,    ANY,        Direct,            256 * KIB, 1),
    rule(&[AllGather],           Group::Any,        ANY,  16 * KIB,   Dissemination,     256 * KIB, 0),
    rule(&[ReduceScatter],       Group::Any,        ANY,  4 * KIB,    RecursiveDoubling, 256 * KIB, 0),
    rule(&[AllGather, ReduceScatter], Group::Hosts, ANY,  ANY,        TwoLevel,          256 * KIB, 2),
    rule(&[AllGather, ReduceScatter], Group::Any,   ANY,  ANY,        Direct,            256 * KIB, 1),

    rule(&[Gather, Scatter, AllToAll], Group::Any,  ANY,  ANY,        Direct,            256 * KIB, 1),

    rule(&[Scan, ExclusiveScan], Group::Any,        3,    ANY,        Chain,             256 * KIB, 0),
    rule(&[Scan, ExclusiveScan], Group::Any,        ANY,  16 * KIB,   RecursiveDoubling, 256 * KIB, 0),
    rule(&[Scan, ExclusiveScan], Group::Any,        ANY,  ANY,        Chain,             256 * KIB, 0),

    rule(&[Barrier],             Group::Any,        ANY,  ANY,        Dissemination,     256 * KIB, 0),
];

/// What the ranks of a group agree on from the start.
#[derive(Clone, Copy)]
pub(crate) struct Facts<'a> {
    pub(crate) ranks: usize,
    pub(crate) layout: &'a Layout,
    pub(crate) all_shared_memory: bool,
    pub(crate) crowded: bool,
    pub(crate) max_piece: usize,
}

impl Facts<'_> {
    fn fit(&self, rule: &Rule) -> bool {
        let one_crowded_host = self.crowded && self.layout.hosts() == 1;
        self.ranks <= rule.most_ranks
            && match rule.group {
                Group::Any => true,
                Group::Shm => self.all_shared_memory,
                Group::Tcp => !self.all_shared_memory,
                Group::CrowdedShm => one_crowded_host && self.all_shared_memory,
                Group::CrowdedTcp => one_crowded_host && !self.all_shared_memory,
                Group::Hosts => self.layout.hosts() > 1 && self.layout.largest_host() > 1,
            }
    }
}

/// How to run a call.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Choice {
    pub(crate) algorithm: Algorithm,
    /// A power of two.
    pub(crate) piece_bytes: usize,
    pub(crate) depth: usize,
}

/// The rules that fit one group, by operation.
pub(crate) struct Selector {
    rules: [Vec<(usize, Choice)>; Operation::ALL.len()],
    max_piece: usize,
}

impl Selector {
    pub(crate) fn new(facts: Facts<'_>) -> Self {
        let rules = std::array::from_fn(|index| {
            let fitting =
                RULES.iter().filter(|rule| rule.operations.contains(&Operation::ALL[index]) && facts.fit(rule));
            let capped = |choice: Choice| Choice { piece_bytes: choice.piece_bytes.min(facts.max_piece), ..choice };
            fitting.map(|rule| (rule.most_bytes, capped(rule.choice))).collect()
        });
        Self { rules, max_piece: facts.max_piece }
    }

    #[inline]
    pub(crate) fn choose(&self, operation: Operation, bytes: usize, rank_order: bool) -> Choice {
        let choice = self.first(operation, bytes, |algorithm| !rank_order || operation.keeps_rank_order(algorithm));
        choice.expect("each operation's last rule fits every call")
    }

    /// Runs `algorithm` as a rule would, if there is one for it.
    pub(crate) fn force(&self, operation: Operation, bytes: usize, algorithm: Algorithm) -> Choice {
        let untuned = Choice { algorithm, piece_bytes: self.max_piece, depth: 1 };
        self.first(operation, bytes, |other| other == algorithm).unwrap_or(untuned)
    }

    #[inline]
    fn first(&self, operation: Operation, bytes: usize, allows: impl Fn(Algorithm) -> bool) -> Option<Choice> {
        let mut rules = self.rules[operation as usize].iter();
        rules.find(|(most_bytes, choice)| bytes <= *most_bytes && allows(choice.algorithm)).map(|&(_, choice)| choice)
    }
}

#[cfg(test)]
mod tests {
    use dist_transport::engine::IN_FLIGHT;

    use super::*;

    fn selector(hosts: &[usize], crowded: bool) -> Selector {
        let layout = &Layout::new(hosts);
        let all_shared_memory = layout.hosts() == 1;
        Selector::new(Facts { ranks: hosts.len(), layout, all_shared_memory, crowded, max_piece: 64 * KIB })
    }

    #[test]
    fn every_rule_names_a_plan_that_is_proved() {
        for Rule { operations, choice, .. } in RULES {
            assert!(
                operations.iter().all(|operation| operation.algorithms().contains(&choice.algorithm)),
                "{choice:?}"
            );
            assert!(choice.piece_bytes.is_power_of_two() && choice.depth < IN_FLIGHT, "{choice:?}");
        }
    }

    #[test]
    fn every_call_has_a_rule_in_rank_order() {
        let selector = selector(&vec![0; 5000], false);
        for &operation in Operation::ALL {
            assert!(operation.keeps_rank_order(selector.choose(operation, ANY, true).algorithm));
        }
    }

    #[test]
    fn many_ranks_take_few_steps_for_small_buffers_and_few_bytes_for_large() {
        let by_eights: Vec<usize> = (0..1024).map(|rank| rank / 8).collect();
        let apart: Vec<usize> = (0..1024).collect();
        for (hosts, small, large) in [(by_eights, TwoLevelTree, TwoLevel), (apart, RecursiveDoubling, ScatterGather)] {
            for crowded in [false, true] {
                let selector = selector(&hosts, crowded);
                assert_eq!(selector.choose(Allreduce, 64, false).algorithm, small);
                assert_eq!(selector.choose(Allreduce, 1 << 30, false).algorithm, large);
            }
        }
    }
}
