//! Every operation against its definition.

use std::any::type_name;

use dist_collectives::{Collectives, ReduceOp, bf16, f16};
use dist_nccl::{F8E4M3, F8E5M2, Library, NcclCommunicator};

use super::Needs::{Alone, AnyGpus, Double, TwoGpus};
use super::{Case, Host, Number, OLD_NCCL, assert_fails, case, download, nccl, upload};

pub(super) const CASES: &[Case] = &[
    case("operations/every-type", AnyGpus, every_type),
    case("operations/float8", AnyGpus, float8),
    case("operations/float8-old-nccl", AnyGpus, |host| only_moved(&nccl(host), "2.24.0 or later, and this is 2.23.4"))
        .with(&[OLD_NCCL]),
    case("operations/float8-old-gpu", Double, |host| only_moved(&nccl(host), "rank 2 has one of 8.x")).with(&[(
        Some(2),
        "DOUBLE_CAPABILITY",
        "8",
    )]),
    case("operations/uneven", AnyGpus, uneven),
    case("operations/batches", TwoGpus, batches),
    case("operations/split", AnyGpus, split),
    case("operations/refusals", AnyGpus, refusals),
    case("operations/world-of-one", Alone, |host| {
        [every_type, float8, uneven, split, refusals].iter().for_each(|run| run(host.clone()))
    }),
];

const LEN: usize = 5;

fn every_type(host: Host) {
    let gpu = nccl(host);
    macro_rules! each {
        ($($type:ty),*) => {$(reductions::<$type>(&gpu); movements::<$type>(&gpu);)*};
    }
    each!(u8, i8, i32, u32, i64, u64, f16, bf16, f32, f64);
    gpu.barrier().unwrap();
}

fn float8(host: Host) {
    let gpu = nccl(host);
    let mut capability = [gpu.stream().context().compute_capability().unwrap().0];
    gpu.host().allreduce(&mut capability, ReduceOp::Min).unwrap();
    if capability < [9] || Library::load(None).unwrap().version < 22400 {
        return only_moved(&gpu, "or later");
    }
    [reductions::<F8E4M3>, reductions::<F8E5M2>, movements::<F8E4M3>, movements::<F8E5M2>]
        .iter()
        .for_each(|run| run(&gpu));
    gpu.barrier().unwrap();
}

/// Every rank refuses to reduce 8-bit floats, and can still move them.
fn only_moved(gpu: &NcclCommunicator, reason: &str) {
    let (own, stream) = (Some(gpu.rank()), gpu.stream());
    let (mut part, mut whole) = (upload(stream, [F8E5M2::ONE]), upload(stream, vec![F8E5M2::ONE; gpu.world_size()]));
    assert_fails(gpu.allreduce(&mut upload(stream, [F8E4M3::ONE]), ReduceOp::Sum), own, &["F8E4M3 by sum", reason]);
    assert_fails(gpu.reduce(&mut part, ReduceOp::Max, 0), own, &["F8E5M2 by max", reason]);
    assert_fails(gpu.reduce_scatter(&mut whole, &mut part, ReduceOp::Min), own, &["F8E5M2 by min", reason]);
    movements::<F8E4M3>(gpu);
    movements::<F8E5M2>(gpu);
    gpu.barrier().unwrap();
}

/// Small enough that any order of reduction is exact in every type. Some are negative if the type allows, so that
/// a signed type which is taken for an unsigned one shows.
fn value<T: Number>(rank: usize, index: usize) -> f64 {
    let lowest = if T::of(-1.0) < T::of(0.0) { -2.0 } else { 1.0 };
    ((rank * 3 + index) % 5) as f64 + lowest
}

fn reductions<T: Number>(gpu: &NcclCommunicator) {
    let (rank, ranks, stream) = (gpu.rank(), gpu.world_size(), gpu.stream());
    for op in [ReduceOp::Sum, ReduceOp::Prod, ReduceOp::Min, ReduceOp::Max, ReduceOp::Mean] {
        if op == ReduceOp::Mean && size_of::<T>() == 1 && ranks > 1 {
            assert_fails(gpu.allreduce(&mut upload(stream, [T::of(1.0)]), op), Some(rank), &["by mean", "in 8 bits"]);
            continue;
        }
        // NCCL scales floats by a rounded 1/n, which leaves a mean exact only by luck. It is checked within rounding.
        let value =
            |rank, index| if op == ReduceOp::Mean { (rank + index % 3) as f64 * 2.0 } else { value::<T>(rank, index) };
        let reduced = |index| {
            let values = (0..ranks).map(|rank| value(rank, index));
            match op {
                ReduceOp::Sum => values.sum(),
                ReduceOp::Prod => values.product(),
                ReduceOp::Min => values.fold(f64::MAX, f64::min),
                ReduceOp::Max => values.fold(f64::MIN, f64::max),
                _ => values.sum::<f64>() / ranks as f64,
            }
        };
        let is_float = T::of(0.5) != T::of(0.0);
        let slack = if op == ReduceOp::Mean && is_float && ranks > 1 { 0.1 } else { 0.0 };
        let check = |got: Vec<T>, start: usize| {
            let fits = |(got, index)| (T::of(reduced(index) - slack)..=T::of(reduced(index) + slack)).contains(got);
            assert!(got.len() == LEN && got.iter().zip(start..).all(fits), "{op} of {}: {got:?}", type_name::<T>());
        };
        let own = |len| upload(stream, (0..len).map(|index| T::of(value(rank, index))));

        let (mut all, mut rooted, mut part) = (own(LEN), own(LEN), own(LEN));
        gpu.allreduce(&mut all, op).unwrap();
        gpu.reduce(&mut rooted, op, ranks - 1).unwrap();
        gpu.reduce_scatter(&mut own(LEN * ranks), &mut part, op).unwrap();
        check(download(&all), 0);
        check(download(&part), rank * LEN);
        match rank == ranks - 1 {
            true => check(download(&rooted), 0),
            false => assert_eq!(download(&rooted), download(&own(LEN))),
        }
    }
}

fn movements<T: Number>(gpu: &NcclCommunicator) {
    let (rank, ranks, stream) = (gpu.rank(), gpu.world_size(), gpu.stream());
    let of = |rank: usize, indices: std::ops::Range<usize>| indices.map(move |index| T::of((rank * 20 + index) as f64));
    let gathered =
        |share: usize| (0..ranks).flat_map(|from| of(from, share * LEN..(share + 1) * LEN)).collect::<Vec<_>>();

    let mut data = upload(stream, of(rank, 0..LEN));
    let mut whole = upload(stream, of(rank, 0..LEN * ranks));
    gpu.all_gather(&mut data, &mut whole).unwrap();
    assert_eq!(download(&whole), gathered(0));
    gpu.all_to_all(&mut upload(stream, of(rank, 0..LEN * ranks)), &mut whole).unwrap();
    assert_eq!(download(&whole), gathered(rank));

    for counts in [vec![LEN; ranks], [3, 0, 2][..ranks].to_vec()] {
        let share = |from: usize| of(from, counts[..from].iter().sum()..counts[..=from].iter().sum());
        let mut whole = upload(stream, of(rank, 0..counts.iter().sum()));
        gpu.all_gather_in_place(&mut whole, &counts).unwrap();
        assert_eq!(download(&whole), (0..ranks).flat_map(share).collect::<Vec<_>>());
    }

    // A view leaves the rest of its buffer alone.
    gpu.broadcast(&mut data.slice_mut(1..), ranks - 1).unwrap();
    assert_eq!(download(&data), of(rank, 0..1).chain(of(ranks - 1, 1..LEN)).collect::<Vec<_>>());
    gpu.broadcast(&mut data.slice_mut(..0), 0).unwrap();
}

fn uneven(host: Host) {
    let gpu = nccl(host);
    let (rank, ranks) = (gpu.rank(), gpu.world_size());
    // Rank 1 sends rank 0 nothing.
    let share = |from: usize, to: usize| vec![(from * 10 + to) as i32; (from * 2 + to + 1) % 3];
    let [sent, received] = [true, false].map(|sending| {
        (0..ranks).map(|peer| if sending { share(rank, peer) } else { share(peer, rank) }).collect::<Vec<_>>()
    });
    let [send_counts, recv_counts] = [&sent, &received].map(|shares| shares.iter().map(Vec::len).collect::<Vec<_>>());
    let mut recv = upload(gpu.stream(), received.concat().into_iter().map(|_| -1));
    gpu.all_to_all_uneven(&mut upload(gpu.stream(), sent.concat()), &send_counts, &mut recv, &recv_counts).unwrap();
    gpu.synchronize().unwrap();
    assert_eq!(download(&recv), received.concat());
}

fn batches(host: Host) {
    let gpu = nccl(host);
    let (rank, ranks, stream) = (gpu.rank(), gpu.world_size(), gpu.stream());
    let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);

    // A ring in which all receive first, which only a group can finish.
    let (mut own, mut got, mut sum) = (upload(stream, [rank as u32]), upload(stream, [9u32]), upload(stream, [1.5f32]));
    gpu.batch().recv(&mut got, previous).allreduce(&mut sum, ReduceOp::Sum).send(&mut own, next).run().unwrap();
    assert_eq!((download(&got), download(&sum)), (vec![previous as u32], vec![1.5 * ranks as f32]));

    gpu.sendrecv(&mut own, previous, &mut got, next).unwrap();
    assert_eq!(download(&got), [next as u32]);

    match rank {
        0 => gpu.send(&mut upload(stream, [77u32]), 1).unwrap(),
        1 => gpu.recv(&mut got, 0).map(|()| assert_eq!(download(&got), [77])).unwrap(),
        _ => {}
    }

    let mut both = upload(stream, [1i64, 2, 3]);
    let (first, second) = both.split_at_mut(1);
    Collectives::allreduce_many(&gpu, &mut [first, second], ReduceOp::Sum).unwrap();
    gpu.synchronize().unwrap();
    assert_eq!(download(&both), [1, 2, 3].map(|value| value * ranks as i64));
}

fn split(host: Host) {
    let gpu = nccl(host);
    let (rank, ranks) = (gpu.rank(), gpu.world_size());
    let evens_and_odds: Vec<u32> = (0..ranks as u32).rev().filter(|other| *other as usize % 2 == rank % 2).collect();
    let everyone = (0..ranks as u32).collect();
    for (group, members) in [(gpu.split(rank % 2, ranks - rank), evens_and_odds), (gpu.duplicate(), everyone)] {
        let (group, mut all) = (group.unwrap(), upload(gpu.stream(), vec![9; members.len()]));
        group.all_gather(&mut upload(gpu.stream(), [rank as u32]), &mut all).unwrap();
        group.barrier().unwrap();
        assert_eq!(download(&all), members);
    }
}

/// What all ranks refuse leaves the communicator usable.
fn refusals(host: Host) {
    let gpu = nccl(host);
    let (rank, ranks) = (gpu.rank(), gpu.world_size());
    let (own, mut data, mut other) = (Some(rank), upload(gpu.stream(), [1i32; 7]), upload(gpu.stream(), [1i32; 2]));
    assert_fails(gpu.allreduce(&mut data, ReduceOp::BitOr), own, &["cannot reduce i32 by", "no such reduction"]);
    assert_fails(gpu.broadcast(&mut data, ranks), Some(ranks), &["there is no rank"]);
    assert_fails(gpu.all_gather(&mut other, &mut data), own, &["7 elements are not", "shares of 2"]);
    assert_fails(gpu.reduce_scatter(&mut other, &mut data, ReduceOp::Sum), own, &["2 elements are not"]);
    assert_fails(gpu.all_gather_in_place(&mut data, &[]), own, &["`whole` has 7 elements"]);
    assert_fails(gpu.all_to_all(&mut other, &mut data), own, &["all_to_all"]);
    assert_fails(gpu.all_to_all_uneven(&mut other, &[usize::MAX, 3], &mut data, &[7]), own, &["`send` has 2 elements"]);
    assert_fails(gpu.batch().allreduce(&mut data, ReduceOp::Sum).send(&mut other, rank).run(), own, &["itself"]);
    if ranks > 1 {
        let elsewhere = dist_nccl::cudarc::driver::CudaContext::new((rank + 1) % ranks).unwrap().default_stream();
        assert_fails(gpu.allreduce(&mut upload(&elsewhere, [1u8]), ReduceOp::Sum), own, &["is not NCCL's on GPU"]);
        assert_fails(gpu.with_stream(elsewhere), own, &["with_stream"]);
    }
    gpu.allreduce(&mut data, ReduceOp::Sum).unwrap();
    gpu.synchronize().unwrap();
    assert_eq!(download(&data), [ranks as i32; 7]);
}
