//! What is promised about the bits of a result.

use dist_collectives::{Algorithm, CollectiveError, Communicator, CustomOp, Operation, ReduceOp, bf16, f16};
use dist_transport::Transport;

use crate::naive::{Number, Random, bytes};
use crate::{simulate, simulate_hosts, spawn};

const EIGHT: [usize; 8] = [0, 0, 0, 1, 1, 2, 2, 2];

fn each_allreduce(comm: &Communicator) -> impl Iterator<Item = Communicator> {
    Operation::Allreduce.algorithms().iter().map(|&algorithm| comm.with_algorithm(algorithm)).chain([comm.clone()])
}

fn reduced<T: Number>(comm: &Communicator, value: T, op: ReduceOp) -> T {
    let mut data = [value; 37];
    comm.allreduce(&mut data, op).unwrap();
    assert!(bytes(&data) == bytes(&[data[0]; 37]));
    data[0]
}

#[test]
fn half_precision_rounds_once() {
    simulate_hosts(&EIGHT, |comm| {
        for comm in each_allreduce(&comm) {
            assert_eq!(reduced(&comm, f16::from_f32(30_000.0), ReduceOp::Mean).to_f32(), 30_000.0, "{comm:?}");
            // Each of the six ones is lost if it is rounded into the large value by itself.
            let term = |large| [large, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.0][comm.rank()];
            assert_eq!(reduced(&comm, f16::from_f32(term(2048.0)), ReduceOp::Sum).to_f32(), 2054.0, "{comm:?}");
            assert_eq!(reduced(&comm, bf16::from_f32(term(256.0)), ReduceOp::Sum).to_f32(), 262.0, "{comm:?}");
        }
    });
}

#[test]
fn integers_wrap_but_their_mean_does_not() {
    simulate(3, |comm| {
        assert_eq!(reduced(&comm, 200u8, ReduceOp::Sum), 88);
        assert_eq!(reduced(&comm, 200u8, ReduceOp::Mean), 200);
        assert_eq!(reduced(&comm, i64::MIN, ReduceOp::Mean), i64::MIN);
        assert_eq!(reduced(&comm, [-1, -2, -2][comm.rank()], ReduceOp::Mean), -1);
    });
}

#[test]
fn nan_wins_wherever_it_sits() {
    simulate_hosts(&EIGHT, |comm| {
        for comm in each_allreduce(&comm) {
            for op in [ReduceOp::Min, ReduceOp::Max] {
                let start = |index: usize| if index % 9 == comm.rank() { f32::NAN } else { comm.rank() as f32 };
                let mut data: Vec<f32> = (0..45).map(start).collect();
                comm.allreduce(&mut data, op).unwrap();
                assert!(data.iter().enumerate().all(|(index, value)| value.is_nan() == (index % 9 < 8)), "{comm:?}");
            }
        }
    });
}

#[test]
fn all_ranks_get_the_same_bits_run_after_run() {
    let run = || {
        simulate_hosts(&[0, 0, 0, 1, 1, 2], |comm| {
            let mut results = Vec::new();
            for comm in each_allreduce(&comm) {
                for op in [ReduceOp::Sum, ReduceOp::Prod, ReduceOp::Min, ReduceOp::Max] {
                    let mut random = Random(comm.rank() as u64);
                    let value = |index| match index % 3 {
                        0 => f32::from_bits(random.bits() as u32 | 0x7f80_0001),
                        1 => random.pick(&[0.0, -0.0]),
                        _ => f32::random(random.bits(), false),
                    };
                    let mut data: Vec<f32> = (0..203).map(value).collect();
                    comm.allreduce(&mut data, op).unwrap();
                    results.extend_from_slice(bytes(&data));
                }
            }
            results
        })
    };
    let results = [run(), run()].concat();
    assert!(results.iter().all(|result| *result == results[0]));
}

/// Any cut and any allowed algorithm must give the bits of a plain sum in rank order.
fn check_reproducible(comm: &Communicator) {
    let value = |rank: usize, index: usize| f32::random(Random((rank << 32 | index) as u64).bits(), false);
    let (len, ranks) = (100_003, comm.world_size());
    let sum = |index| f32::reduce(ReduceOp::Sum, (0..ranks).map(|rank| value(rank, index)));
    let wanted: Vec<f32> = (0..len).map(sum).collect();
    let comm = comm.with_reproducible(true);
    let allowed = each_allreduce(&comm).filter(|comm| comm.algorithm_for::<f32>(Operation::Allreduce, len).is_ok());
    let allowed: Vec<Communicator> = allowed.collect();
    assert_eq!(allowed.len(), 4);
    for comm in allowed {
        for cut in [len, 33_333, 1000] {
            let mut data: Vec<f32> = (0..len).map(|index| value(comm.rank(), index)).collect();
            data.chunks_mut(cut).for_each(|chunk| comm.allreduce(chunk, ReduceOp::Sum).unwrap());
            assert!(bytes(&data) == bytes(&wanted), "in calls of {cut} on {comm:?}");
        }
    }
}

#[test]
fn reproducible_bits_on_several_hosts() {
    simulate_hosts(&[0, 1, 0, 1, 2], |comm| check_reproducible(&comm));
}

#[test]
fn reproducible_bits_over_shared_memory() {
    spawn(4, Transport::Shm, |comm| check_reproducible(&comm));
}

#[test]
fn reproducible_bits_over_tcp() {
    spawn(4, Transport::Tcp, |comm| check_reproducible(&comm));
}

#[test]
fn a_custom_reduction_folds_in_rank_order() {
    simulate_hosts(&[0, 1, 0, 1, 2], |comm| {
        let base = 10;
        let append = CustomOp::new("append", |number: u64, digit: u64| number * base + digit);
        for len in [5, 50_000] {
            let start = vec![comm.rank() as u64 + 1; len];
            let (mut all, mut rooted, mut prefix, mut part) =
                (start.clone(), start.clone(), start.clone(), vec![0; len / 5]);
            comm.allreduce(&mut all, &append).unwrap();
            comm.reduce(&mut rooted, &append, 3).unwrap();
            comm.scan(&mut prefix, &append).unwrap();
            comm.reduce_scatter(&start, &mut part, &append).unwrap();
            assert_eq!((all, part), (vec![12345; len], vec![12345; len / 5]));
            assert_eq!(rooted, if comm.rank() == 3 { vec![12345; len] } else { start });
            assert_eq!(prefix, vec![[1, 12, 123, 1234, 12345][comm.rank()]; len]);
        }
        let refused = comm.with_algorithm(Algorithm::Tree).allreduce(&mut [1], append);
        assert!(matches!(refused, Err(CollectiveError::UnsupportedAlgorithm { .. })), "{refused:?}");
    });
}

#[test]
fn buffers_may_start_anywhere() {
    spawn(2, Transport::Shm, |comm| {
        for (skip, len) in (0..70).flat_map(|skip| [(skip, 3), (skip, 5000)]) {
            let (skip, mut data) = (skip + comm.rank(), vec![1u8; len + 80]);
            comm.allreduce(&mut data[skip..][..len], ReduceOp::Sum).unwrap();
            assert_eq!(data, [vec![1; skip], vec![2; len], vec![1; 80 - skip]].concat());
        }
    });
}
