//! Chooses an algorithm: a pure function of the call and of facts that all ranks agree on.

use dist_engine::bytes_in_flight;

use crate::Algorithm::{self, *};
use crate::Operation::{self, *};
use crate::layout::Layout;
use crate::plan::pieces_in_flight;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const ANY: usize = usize::MAX;
const FEW_PEERS: usize = 16;
/// What a pipeline between hosts sends from each before it waits for any: 1 Gbit/s for 67 ms, one way.
const AHEAD_BETWEEN_HOSTS: usize = 8 * MIB;

/// The groups that a rule is for.
#[derive(Debug, Clone, Copy)]
enum Group {
    Any,
    /// All on shared memory.
    Shm,
    /// On one host, over TCP.
    Loopback,
    /// On one host that has more ranks than cores, all on shared memory.
    OversubscribedShm,
    /// On one host that has more ranks than cores, over TCP.
    OversubscribedTcp,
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
    /// What `most_bytes` gains for each peer beyond `FEW_PEERS`.
    growth: usize,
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
    Rule { operations, group, most_ranks, most_bytes, growth: 0, choice: Choice { algorithm, piece_bytes, depth } }
}

impl Rule {
    /// For a logarithmic plan. The plan for larger buffers takes a step for each peer, and so pays later the more there
    /// are.
    const fn growing(self, growth: usize) -> Self {
        Self { growth, ..self }
    }
}

/// Figures are microseconds a call, from `cargo xtask bench --algorithm NAME` on two cores of an Ice Lake Xeon. Rules
/// marked *model* are for groups larger than that machine can time. They follow from the plans' steps and bytes, with
/// a message taken to cost as much as 8 KiB do. `plan/cost` checks them for large groups.
#[rustfmt::skip]
const RULES: &[Rule] = &[
    //   operations    group              ranks bytes      algorithm          piece      depth

    // Two ranks, on a Zen 5 EPYC. At 16 KiB and 1 MiB, direct takes 0.5 and 33. Scatter-gather takes 0.7 and 29, with
    // 0.5 and 14 on buffers from `alloc`, and a tenth more in pieces of 64 KiB.
    rule(&[Allreduce], Group::Shm,        2,    32 * KIB,  Direct,            128 * KIB, 0),
    rule(&[Allreduce], Group::Shm,        2,    ANY,       ScatterGather,     128 * KIB, 0),
    // At 256 KiB, 1 and 16 MiB: direct 72, 277 and 5,551; scatter-gather 78, 274 and 5,055, or at depth 1, 71, 313 and
    // 5,319.
    rule(&[Allreduce], Group::Loopback,   2,    512 * KIB, Direct,            256 * KIB, 0),
    rule(&[Allreduce], Group::Loopback,   2,    ANY,       ScatterGather,     256 * KIB, 0),
    // A real link has a delay to cover. Between hosts, any depth but 0 is only the least: see `Facts::adapt`.
    rule(&[Allreduce], Group::Any,        2,    ANY,       Direct,            256 * KIB, 3),

    // Four ranks on two cores.     64 B   4 KiB  16 KiB  64 KiB  256 KiB
    //   shm  star                   4.3     7.0      21      57      245
    //        direct                 4.6     7.1      18      51      203
    //        recursive-doubling     5.8      10      19      58      264
    //        scatter-gather          11      14      21      52      192
    //   tcp  star                    31      45      73     181      635
    //        recursive-doubling      32      29      60     127      478
    //        scatter-gather          87     106     129     186      474
    // On the Zen 5, star takes 5.6 at 64 B and direct 4.4: a core switches between its ranks once a call, not twice.
    rule(&[Allreduce], Group::OversubscribedShm, 4,    16 * KIB,  Direct,            64 * KIB,  0),
    rule(&[Allreduce], Group::OversubscribedShm, 16,   8 * KIB,   Star,              64 * KIB,  0),
    rule(&[Allreduce], Group::OversubscribedTcp, 16,   KIB,       Star,              256 * KIB, 0),
    rule(&[Allreduce], Group::OversubscribedTcp, 4,    256 * KIB, RecursiveDoubling, 256 * KIB, 0),
    // On the Zen 5 at 256 KiB and 1 MiB: 60 and 210; in pieces of 32 KiB, 71 and 288.
    rule(&[Allreduce], Group::OversubscribedShm, 16,   ANY,       ScatterGather,     64 * KIB,  0),
    // At 1 and 16 MiB: 1,460 and 29,166; at depth 1, 1,453 and 33,103.
    rule(&[Allreduce], Group::OversubscribedTcp, 4,    ANY,       ScatterGather,     256 * KIB, 0),

    // Model: up to here, the logarithmic plan's extra bytes cost less than the other's extra messages.
    rule(&[Allreduce], Group::Hosts,      16,   32 * KIB,  TwoLevelTree,      256 * KIB, 0),
    rule(&[Allreduce], Group::Hosts,      16,   ANY,       TwoLevel,          256 * KIB, 3),
    rule(&[Allreduce], Group::Hosts,      ANY,  256 * KIB, TwoLevelTree,      256 * KIB, 0).growing(4 * KIB),
    rule(&[Allreduce], Group::Hosts,      ANY,  ANY,       TwoLevel,          256 * KIB, 3),
    rule(&[Allreduce], Group::Any,        16,   32 * KIB,  RecursiveDoubling, 256 * KIB, 0),
    rule(&[Allreduce], Group::Any,        16,   4 * KIB,   Star,              256 * KIB, 0),
    rule(&[Allreduce], Group::Any,        16,   ANY,       ScatterGather,     256 * KIB, 1),
    rule(&[Allreduce], Group::Any,        ANY,  256 * KIB, RecursiveDoubling, 256 * KIB, 0).growing(4 * KIB),
    rule(&[Allreduce], Group::Any,        ANY,  4 * KIB,   Star,              256 * KIB, 0),
    rule(&[Allreduce], Group::Any,        ANY,  ANY,       ScatterGather,     256 * KIB, 1),

    // On the Zen 5 at 256 KiB and 1 MiB, with `--touch`: 7.9 and 37; in pieces of 32 KiB, 8.8 and 39.
    rule(&[Broadcast],         Group::Shm,   2,   ANY,       Direct,       128 * KIB,  0),
    // Model: a tree sends the buffer log n times, and a chain takes n steps to fill.
    rule(&[Reduce, Broadcast], Group::Any,   2,   ANY,       Direct,       256 * KIB, 0),
    rule(&[Reduce, Broadcast], Group::Hosts, 16,  256 * KIB, TwoLevelTree, 256 * KIB, 0),
    rule(&[Reduce, Broadcast], Group::Hosts, 16,  ANY,       TwoLevel,     256 * KIB, 0),
    rule(&[Reduce, Broadcast], Group::Hosts, ANY, 2 * MIB,   TwoLevelTree, 256 * KIB, 0).growing(16 * KIB),
    rule(&[Reduce, Broadcast], Group::Hosts, ANY, ANY,       TwoLevel,     256 * KIB, 0),
    rule(&[Reduce, Broadcast], Group::Any,   16,  256 * KIB, Tree,         64 * KIB,  0),
    rule(&[Reduce, Broadcast], Group::Any,   16,  ANY,       Chain,        64 * KIB,  0),
    rule(&[Reduce, Broadcast], Group::Any,   ANY, 2 * MIB,   Tree,         64 * KIB,  0).growing(16 * KIB),
    rule(&[Reduce, Broadcast], Group::Any,   ANY, ANY,       Chain,        64 * KIB,  0),
    rule(&[Reduce],            Group::Any,   ANY, ANY,       Direct,       256 * KIB, 0),

    // Two ranks, on the Zen 5. An all-gather at 1 and 4 MiB: 27 and 110; in pieces of 32 KiB at depth 1, 28 and 117.
    rule(&[AllGather, ReduceScatter, AllToAll], Group::Shm, 2, ANY,  Direct,            128 * KIB, 0),
    // Model, as for allreduce.
    rule(&[AllGather, ReduceScatter],  Group::Any,   3,   32 * KIB,  Direct,            256 * KIB, 1),
    rule(&[AllGather],                 Group::Any,   ANY, 64 * KIB,  Dissemination,     256 * KIB, 0).growing(12 * KIB),
    rule(&[ReduceScatter],             Group::Any,   ANY, 8 * KIB,   RecursiveDoubling, 256 * KIB, 0).growing(2 * KIB),
    rule(&[AllGather, ReduceScatter],  Group::Hosts, ANY, ANY,       TwoLevel,          256 * KIB, 3),
    // A reduce-scatter on two ranks at 1 and 16 MiB: 94 and 3,090; in pieces of 16 KiB, 95 and 3,330.
    rule(&[AllGather, ReduceScatter],  Group::Any,   ANY, ANY,       Direct,            256 * KIB, 1),
    rule(&[Gather, Scatter, AllToAll], Group::Any,   ANY, ANY,       Direct,            256 * KIB, 1),

    // Model, as for broadcast.
    rule(&[Scan, ExclusiveScan], Group::Any, 3,   ANY,       Chain,             64 * KIB, 0),
    rule(&[Scan, ExclusiveScan], Group::Any, ANY, 128 * KIB, RecursiveDoubling, 64 * KIB, 0).growing(24 * KIB),
    rule(&[Scan, ExclusiveScan], Group::Any, ANY, ANY,       Chain,             64 * KIB, 0),

    rule(&[Barrier], Group::Any, ANY, ANY, Dissemination, 64 * KIB, 0),
];

/// What the ranks of a group agree on from the start.
#[derive(Clone, Copy)]
pub(crate) struct Facts<'a> {
    pub(crate) ranks: usize,
    pub(crate) layout: &'a Layout,
    pub(crate) all_shared_memory: bool,
    pub(crate) oversubscribed: bool,
    pub(crate) max_piece: usize,
}

impl Facts<'_> {
    /// Peers are hosts, or on one host its ranks.
    fn most_bytes(&self, rule: &Rule) -> usize {
        let peers = if self.layout.hosts() > 1 { self.layout.hosts() } else { self.ranks };
        rule.most_bytes + rule.growth * peers.saturating_sub(FEW_PEERS)
    }

    /// Caps the pieces. Between hosts it also deepens a pipeline for a long link, as far as there is credit.
    fn adapt(&self, operation: Operation, Choice { algorithm, piece_bytes, depth }: Choice) -> Choice {
        let (piece_bytes, hosts) = (piece_bytes.min(self.max_piece), self.layout.hosts());
        if hosts == 1 || depth == 0 {
            return Choice { algorithm, piece_bytes, depth };
        }
        let halves = if operation == Allreduce && algorithm != Direct { 2 } else { 1 };
        let deepest = match algorithm {
            // In one turn of `hosts` nothing leaves a host.
            TwoLevel => {
                AHEAD_BETWEEN_HOSTS * hosts / (halves * piece_bytes * self.layout.smallest_host() * (hosts - 1))
            }
            _ => AHEAD_BETWEEN_HOSTS / (halves * piece_bytes * (self.ranks - 1)),
        };
        let has_credit =
            |&depth: &usize| pieces_in_flight(algorithm, depth) * piece_bytes <= bytes_in_flight(self.ranks);
        Choice { algorithm, piece_bytes, depth: (depth..=deepest).rfind(has_credit).unwrap_or(depth) }
    }

    fn fit(&self, rule: &Rule) -> bool {
        let one_oversubscribed_host = self.oversubscribed && self.layout.hosts() == 1;
        self.ranks <= rule.most_ranks
            && match rule.group {
                Group::Any => true,
                Group::Shm => self.all_shared_memory,
                Group::Loopback => self.layout.hosts() == 1 && !self.all_shared_memory,
                Group::OversubscribedShm => one_oversubscribed_host && self.all_shared_memory,
                Group::OversubscribedTcp => one_oversubscribed_host && !self.all_shared_memory,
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
pub(crate) struct Selector([Vec<(usize, Choice)>; Operation::ALL.len()]);

impl Selector {
    pub(crate) fn new(facts: Facts<'_>) -> Self {
        Self(std::array::from_fn(|index| {
            let operation = Operation::ALL[index];
            let fitting = RULES.iter().filter(|rule| rule.operations.contains(&operation) && facts.fit(rule));
            // Last, where only a call that forces them gets to, come all of the operation's algorithms.
            let untuned = |&algorithm| (ANY, Choice { algorithm, piece_bytes: ANY, depth: 1 });
            let rules = fitting
                .map(|rule| (facts.most_bytes(rule), rule.choice))
                .chain(operation.algorithms().iter().map(untuned));
            rules.map(|(most_bytes, choice)| (most_bytes, facts.adapt(operation, choice))).collect()
        }))
    }

    /// Gives `None` only if `forced` is no algorithm of the operation, or does not keep the rank order.
    #[inline]
    pub(crate) fn choose(
        &self,
        operation: Operation,
        bytes: usize,
        forced: Option<Algorithm>,
        rank_order: bool,
    ) -> Option<&Choice> {
        let allows = |algorithm| {
            forced.is_none_or(|forced| forced == algorithm) && (!rank_order || operation.keeps_rank_order(algorithm))
        };
        let mut rules = self.0[operation as usize].iter();
        rules.find(|(most_bytes, choice)| bytes <= *most_bytes && allows(choice.algorithm)).map(|(_, choice)| choice)
    }
}

#[cfg(test)]
mod tests {
    use dist_engine::IN_FLIGHT;

    use super::*;

    fn selector(hosts: &[usize], oversubscribed: bool) -> Selector {
        let layout = &Layout::new(hosts);
        let all_shared_memory = layout.hosts() == 1;
        Selector::new(Facts { ranks: hosts.len(), layout, all_shared_memory, oversubscribed, max_piece: 64 * KIB })
    }

    #[test]
    fn every_rule_names_a_plan_that_is_proved() {
        for Rule { operations, choice, .. } in RULES {
            assert!(
                operations.iter().all(|operation| operation.algorithms().contains(&choice.algorithm)),
                "{choice:?}"
            );
            let in_flight = pieces_in_flight(choice.algorithm, choice.depth);
            assert!(choice.piece_bytes.is_power_of_two() && in_flight == IN_FLIGHT, "{choice:?}");
        }
    }

    #[test]
    fn pipelines_are_deep_only_between_hosts_and_always_have_their_credit() {
        let depth = |hosts| selector(hosts, false).choose(Allreduce, 64 * MIB, None, false).unwrap().depth;
        assert_eq!([&[0, 0][..], &[0, 1], &[0, 1, 2], &[0, 0, 1, 1]].map(depth), [0, 128, 32, 64]);
        for (ranks, first_host) in (2..70).flat_map(|ranks| [(ranks, 1), (ranks, ranks / 2)]) {
            let hosts = Vec::from_iter((0..ranks).map(|rank| usize::from(rank >= first_host)));
            for (_, choice) in selector(&hosts, false).0.iter().flatten() {
                let bytes = pieces_in_flight(choice.algorithm, choice.depth) * choice.piece_bytes;
                assert!(bytes <= bytes_in_flight(ranks), "{ranks} ranks: {choice:?}");
            }
        }
    }

    #[test]
    fn every_call_has_a_rule_in_rank_order() {
        for operation in Operation::ALL {
            let fits_all =
                |rule: &&Rule| matches!(rule, Rule { group: Group::Any, most_ranks: ANY, most_bytes: ANY, .. });
            let mut last_resorts = RULES.iter().filter(fits_all).filter(|rule| rule.operations.contains(operation));
            assert!(last_resorts.any(|rule| operation.keeps_rank_order(rule.choice.algorithm)), "{operation}");
        }
    }

    #[test]
    fn many_ranks_take_few_steps_for_small_buffers_and_few_bytes_for_large() {
        let by_eights: Vec<usize> = (0..1024).map(|rank| rank / 8).collect();
        let apart: Vec<usize> = (0..1024).collect();
        for (hosts, small, large) in [(by_eights, TwoLevelTree, TwoLevel), (apart, RecursiveDoubling, ScatterGather)] {
            for oversubscribed in [false, true] {
                let selector = selector(&hosts, oversubscribed);
                assert_eq!(selector.choose(Allreduce, 64, None, false).unwrap().algorithm, small);
                assert_eq!(selector.choose(Allreduce, 1 << 30, None, false).unwrap().algorithm, large);
            }
        }
    }
}
