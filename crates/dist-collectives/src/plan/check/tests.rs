//! Every plan is proved, and broken ones are not.

use dist_engine::IN_FLIGHT;

use super::{FlawKind, Proof, Sent, Step};
use crate::layout::Layout;
use crate::plan::Place::{Input, Output, Partial};
use crate::plan::Source::{Local, Peer, PeerPartial};
use crate::plan::{Plan, Shares, Task};
use crate::{Algorithm, Operation};

const PIECE: usize = 2;

/// One call. A share has `share` elements, or from none to that many if `uneven`.
#[derive(Debug, Clone, Copy)]
struct Case<'a> {
    operation: Operation,
    algorithm: Algorithm,
    hosts: &'a [usize],
    share: usize,
    uneven: bool,
    depth: usize,
    root: usize,
}

impl Case<'_> {
    fn with_proof<R>(&self, inspect: impl FnOnce(Proof<'_>) -> R) -> R {
        let Self { operation, algorithm, share, uneven, depth, root, .. } = *self;
        let ranks = self.hosts.len();
        let count = |from: usize, to: usize| if uneven { (3 * from + 5 * to + 1) % 4 * share / 3 } else { share };
        let starts = |count: &dyn Fn(usize) -> usize| {
            (0..ranks).fold(vec![0], |mut starts, rank| {
                starts.push(starts[rank] + count(rank));
                starts
            })
        };
        let common = starts(&|rank| count(0, rank));
        let pairs = (0..ranks).filter(|_| operation == Operation::AllToAll);
        let pairs: Vec<_> =
            pairs.map(|rank| (starts(&|to| count(rank, to)), starts(&|from| count(from, rank)))).collect();
        let shares = if uneven { Shares::Uneven(&common) } else { Shares::Even(share) };
        // Plans that deal the buffer out need a share for each rank to get through as many rounds.
        let is_cyclic =
            operation == Operation::Allreduce && matches!(algorithm, Algorithm::ScatterGather | Algorithm::TwoLevel);
        let len = if is_cyclic { shares.start(ranks) } else { share };
        let task = |rank: usize| {
            let known = if rank == root { shares } else { Shares::Even(shares.of(rank).len) };
            match operation {
                Operation::Allreduce => Task::Allreduce { len },
                Operation::Reduce => Task::Reduce { len, root },
                Operation::Broadcast => Task::Broadcast { len, root },
                Operation::AllGather => Task::AllGather { shares, in_place: root % 2 == 1 },
                Operation::Gather => Task::Gather { shares: known, root },
                Operation::Scatter => Task::Scatter { shares: known, root },
                Operation::ReduceScatter => Task::ReduceScatter { shares },
                Operation::AllToAll => {
                    Task::AllToAll { send: Shares::Uneven(&pairs[rank].0), recv: Shares::Uneven(&pairs[rank].1) }
                }
                Operation::Scan => Task::Scan { len, exclusive: false },
                Operation::ExclusiveScan => Task::Scan { len, exclusive: true },
                Operation::Barrier => unreachable!("the engine runs barriers"),
            }
        };
        let plan = Plan { algorithm, layout: &Layout::new(self.hosts), rank: 0, ranks, piece: PIECE, depth };
        inspect(Proof::new(plan, (0..ranks).map(task).collect()))
    }

    fn prove(&self) {
        assert_eq!(self.with_proof(|proof| proof.check()), Ok(()), "{self:?}");
    }
}

/// Every plan, on one host and, if it looks at hosts, on each of `layouts`.
fn for_each_plan(ranks: usize, layouts: &[fn(usize, usize) -> usize], mut visit: impl FnMut(Case<'_>)) {
    for &operation in Operation::ALL.iter().filter(|&&operation| operation != Operation::Barrier) {
        for &algorithm in operation.algorithms() {
            let is_two_level = matches!(algorithm, Algorithm::TwoLevel | Algorithm::TwoLevelTree);
            for layout in if is_two_level { layouts } else { &[ONE_HOST] } {
                let hosts: Vec<usize> = (0..ranks).map(|rank| layout(rank, ranks)).collect();
                visit(Case { operation, algorithm, hosts: &hosts, share: 0, uneven: false, depth: 1, root: 0 });
            }
        }
    }
}

const ONE_HOST: fn(usize, usize) -> usize = |_, _| 0;
const BY_EIGHTS: fn(usize, usize) -> usize = |rank, _| rank / 8;
const LAYOUTS: &[fn(usize, usize) -> usize] = &[
    ONE_HOST,
    BY_EIGHTS,
    |rank, _| rank,
    |rank, _| rank / 2,
    |rank, _| rank % 3,
    |rank, ranks| usize::from(rank > ranks / 4),
    |rank, _| rank.isqrt(),
];

#[test]
fn every_plan_is_right_for_1_to_33_ranks() {
    for ranks in 1..=33 {
        for_each_plan(ranks, LAYOUTS, |case| {
            case.prove();
            Case { share: 1, uneven: true, root: ranks - 1, ..case }.prove();
            // Pipelines repeat, so enough rounds to fill, run and drain one stand for any number.
            Case { share: 5 * PIECE + 1, uneven: ranks % 2 == 0, depth: ranks % IN_FLIGHT, root: ranks / 2, ..case }
                .prove();
        });
    }
}

#[test]
fn every_depth_and_root_is_right_in_long_pipelines() {
    for ranks in 1..=7 {
        for_each_plan(ranks, LAYOUTS, |case| {
            for depth in 0..IN_FLIGHT {
                for root in 0..ranks {
                    Case { share: 3 * IN_FLIGHT * PIECE, uneven: root % 3 == 1, depth, root, ..case }.prove();
                }
            }
        });
    }
}

#[test]
fn the_depths_for_long_links_are_right() {
    for ranks in 2..=6 {
        for_each_plan(ranks, LAYOUTS, |case| {
            let is_pipelined =
                matches!(case.algorithm, Algorithm::Direct | Algorithm::ScatterGather | Algorithm::TwoLevel);
            for depth in [4, 5, 6, 7, 9, 16, 31].into_iter().filter(|_| is_pipelined) {
                for rounds in [2, depth, 2 * depth + 3] {
                    Case { share: rounds * PIECE + 1, uneven: depth % 3 == 0, depth, root: depth % 2, ..case }.prove();
                }
            }
        });
    }
}

#[test]
fn every_plan_is_right_for_64_and_255_ranks() {
    for_each_plan(64, LAYOUTS, |case| Case { share: 3 * PIECE, depth: 2, root: 37, ..case }.prove());
    for_each_plan(255, &[BY_EIGHTS], |case| Case { share: PIECE + 1, uneven: true, root: 254, ..case }.prove());
}

#[test]
fn every_plan_is_right_for_1024_ranks() {
    for_each_plan(1024, &[BY_EIGHTS], |case| Case { share: 1, root: 600, ..case }.prove());
}

fn allreduce(algorithm: Algorithm, hosts: &[usize], share: usize) -> Case<'_> {
    Case { operation: Operation::Allreduce, algorithm, hosts, share, uneven: false, depth: 1, root: 0 }
}

fn flaw_after(case: Case<'_>, damage: impl FnOnce(&mut [Vec<Step>])) -> Option<FlawKind> {
    case.with_proof(|mut proof| {
        damage(&mut proof.steps);
        proof.check().err().map(|flaw| flaw.kind)
    })
}

#[test]
fn each_kind_of_flaw_is_found() {
    let pair = allreduce(Algorithm::Direct, &[0, 0], PIECE);
    let send = |to, len| Step::Send { to, from: Output(0), len, kind: Sent::Copied };
    let fold = |left, right| Step::Fold { into: Output(0), left, right, len: PIECE };
    let mine = Local(Output(0));
    let as_rank_1 = |case, steps: &[Step]| flaw_after(case, |all| all[1] = steps.to_vec());
    let (give, take) = (send(0, PIECE), fold(Peer(0), mine));
    assert_eq!(as_rank_1(pair, &[give, take]), None);

    assert_eq!(as_rank_1(pair, &[send(1, PIECE), take]), Some(FlawKind::BadStep));
    assert_eq!(as_rank_1(pair, &[give, fold(Peer(0), Local(Input(0)))]), Some(FlawKind::BadStep));
    assert_eq!(as_rank_1(pair, &[send(0, 1), take]), Some(FlawKind::PieceMismatch));
    assert_eq!(as_rank_1(pair, &[give, fold(PeerPartial(0), mine)]), Some(FlawKind::PieceMismatch));
    let lend = Step::Send { to: 0, from: Output(0), len: PIECE, kind: Sent::Lent };
    assert_eq!(as_rank_1(pair, &[lend, take]), Some(FlawKind::ChangedWhileLent));
    assert_eq!(as_rank_1(pair, &[give]), Some(FlawKind::NeverReceived));
    assert_eq!(as_rank_1(pair, &[give, fold(Peer(0), Local(Partial(0)))]), Some(FlawKind::Unwritten));
    assert_eq!(as_rank_1(pair, &[take, give]), Some(FlawKind::RoundedTwice));
    assert_eq!(as_rank_1(pair, &[give, fold(mine, Peer(0))]), Some(FlawKind::NotInRankOrder));
    assert_eq!(
        as_rank_1(pair, &[give, Step::Set { into: Output(0), from: Peer(0), len: PIECE }]),
        Some(FlawKind::WrongResult)
    );
    let twice = Step::Fold { into: Partial(0), left: Peer(0), right: mine, len: PIECE };
    assert_eq!(as_rank_1(pair, &[give, twice, fold(Local(Partial(0)), mine)]), Some(FlawKind::WrongResult));
    assert_eq!(flaw_after(pair, |all| all.iter_mut().for_each(|steps| steps.reverse())), Some(FlawKind::Deadlock));

    let doubling = allreduce(Algorithm::RecursiveDoubling, &[0, 0], PIECE);
    assert_eq!(flaw_after(doubling, |all| all[1][1] = fold(mine, PeerPartial(0))), Some(FlawKind::RanksDiffer));
    let two_pieces = allreduce(Algorithm::Direct, &[0, 0], 2 * PIECE);
    assert_eq!(flaw_after(two_pieces, |all| all[1].swap(0, 1)), Some(FlawKind::Misaligned));
    let empty = allreduce(Algorithm::Direct, &[0, 0], 0);
    assert_eq!(flaw_after(empty, |all| all.fill(Vec::new())), Some(FlawKind::Unconfirmed));
    let too_deep = Case { depth: IN_FLIGHT, ..allreduce(Algorithm::Direct, &[0, 0], 10 * PIECE) };
    let on_short_links = too_deep.with_proof(|proof| Proof { in_flight: IN_FLIGHT, ..proof }.check());
    assert_eq!(on_short_links.map_err(|flaw| flaw.kind), Err(FlawKind::Deadlock));
}

#[test]
fn no_step_of_any_plan_can_be_left_out() {
    for_each_plan(5, &[|rank, _| rank / 2], |case| {
        let case = Case { share: PIECE + 1, ..case };
        for (rank, steps) in case.with_proof(|proof| proof.steps).iter().enumerate() {
            for step in 0..steps.len() {
                let flaw = flaw_after(case, |all| _ = all[rank].remove(step));
                assert!(flaw.is_some(), "step {step} of rank {rank} in {case:?}");
            }
        }
    });
}

#[test]
fn two_levels_send_each_element_between_two_hosts_once_each_way() {
    for hosts in [[0, 0, 1, 1], [0, 1, 0, 1], [0, 1, 1, 1]] {
        let steps = allreduce(Algorithm::TwoLevel, &hosts, 25).with_proof(|proof| proof.steps);
        let mut leaving = [0; 2];
        for (rank, step) in
            steps.iter().enumerate().flat_map(|(rank, steps)| steps.iter().map(move |step| (rank, step)))
        {
            if let Step::Send { to, len, .. } = *step {
                leaving[hosts[rank]] += if hosts[to] == hosts[rank] { 0 } else { len };
            }
        }
        assert_eq!(leaving, [100, 100]);
    }
}
