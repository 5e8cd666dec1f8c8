//! Ranks that make different calls.

use dist_collectives::{Algorithm, CollectiveError, Communicator, CustomOp, ReduceOp, Result};
use dist_transport::{Transport, TransportError};

use crate::{simulate, spawn};

type Call = fn(&Communicator) -> Result<()>;

fn sum(comm: &Communicator, len: usize) -> Result<()> {
    comm.allreduce(&mut vec![1.0f32; len], ReduceOp::Sum)
}

fn assert_shows(result: Result<()>, sides: [&str; 2]) {
    let error = result.expect_err(sides[0]);
    let text = error.to_string();
    assert!(matches!(error, CollectiveError::Transport(TransportError::CallMismatch { .. })), "{text}");
    assert!(sides.iter().all(|side| text.contains(side)), "{text} lacks one of {sides:?}");
}

#[test]
fn every_difference_is_shown_on_every_rank() {
    let odd_calls: [(Call, &str); 9] = [
        (|comm| sum(comm, 9), "allreduce of 9 f32 by sum"),
        (|comm| sum(comm, 0), "allreduce of 0 f32 by sum"),
        (|comm| comm.allreduce(&mut [1i32; 6], ReduceOp::Sum), "allreduce of 6 i32 by sum"),
        (|comm| comm.allreduce(&mut [1f32; 6], ReduceOp::Max), "allreduce of 6 f32 by max"),
        (|comm| comm.allreduce(&mut [1f32; 6], CustomOp::new("add", |a: f32, b| a + b)), "custom reduction"),
        (|comm| comm.all_to_all(&[1f32; 6], &mut [0.0; 6]), "all_to_all of 6 f32"),
        (|comm| comm.barrier(), "barrier"),
        (|comm| sum(&comm.with_algorithm(Algorithm::Tree), 6), "as tree"),
        (|comm| sum(&comm.with_reproducible(true), 6), "(reproducible)"),
    ];
    for (ranks, (odd_call, shown)) in [2, 3].into_iter().flat_map(|ranks| odd_calls.map(|call| (ranks, call))) {
        simulate(ranks, |comm| {
            let result = if comm.rank() == 1 { odd_call(&comm) } else { sum(&comm, 6) };
            assert_shows(result, [shown, "allreduce of 6 f32 by sum"]);
            assert!(comm.barrier().is_err());
        });
    }
}

#[test]
fn lists_and_names_are_compared() {
    let calls: [Call; 4] = [
        |comm| {
            let mut data = [1; 5];
            let (first, second) = data.split_at_mut(2 + comm.rank());
            comm.allreduce_many(&mut [first, second], ReduceOp::Sum)
        },
        |comm| comm.all_gather_in_place(&mut [1; 5], &[[2, 3], [3, 2]][comm.rank()]),
        |comm| comm.allreduce(&mut [1], CustomOp::new(["low", "high"][comm.rank()], |a: i32, _| a)),
        |comm| comm.mesh(&[[("a", 2), ("b", 1)], [("a", 1), ("b", 2)]][comm.rank()]).map(drop),
    ];
    for call in calls {
        simulate(2, |comm| assert_shows(call(&comm), ["rank 0", "rank 1"]));
    }
}

/// The lengths are far enough apart for the ranks to run different plans.
fn check_lengths_far_apart(comm: &Communicator) {
    for (first, others) in [(100_000, 8_000_000), (100_000, 0), (4, 1_000_000)] {
        let comm = comm.duplicate();
        sum(&comm, 1).unwrap();
        let result = sum(&comm, if comm.rank() == 0 { first } else { others });
        assert_shows(result, [&format!("of {first} f32"), &format!("of {others} f32")]);
    }
}

#[test]
fn different_plans_on_the_simulator() {
    simulate(5, |comm| check_lengths_far_apart(&comm));
}

#[test]
fn different_plans_over_shared_memory() {
    spawn(4, Transport::Shm, |comm| check_lengths_far_apart(&comm));
}

#[test]
fn different_plans_over_tcp() {
    spawn(3, Transport::Tcp, |comm| check_lengths_far_apart(&comm));
}

#[test]
fn different_roots_fail_by_the_next_barrier() {
    for roots in [[0, 1, 0], [1, 0, 0], [0, 1, 2], [0, 0, 1]] {
        simulate(3, |comm| {
            let (root, mut data) = (roots[comm.rank()], [comm.rank() as u32]);
            let result = comm.broadcast(&mut data, root);
            assert!(result.is_err() || data == [root as u32], "{roots:?}");
            assert_shows(result.and_then(|()| comm.barrier()), ["with root", "broadcast of 1 u32"]);
        });
    }
}

#[test]
fn a_call_that_one_rank_refused_is_not_paired_with_its_next() {
    simulate(2, |comm| {
        if comm.rank() == 0 {
            assert!(comm.all_gather(&[1], &mut [0; 3]).is_err());
        }
        assert_shows(comm.all_gather(&[1], &mut [0; 2]), ["rank 0", "rank 1"]);
    });
}

#[test]
fn a_panic_in_a_reduction_reaches_the_other_rank() {
    simulate(2, |comm| {
        let fails_on_0 = CustomOp::new("add", |a: u32, b| if comm.rank() == 0 { panic!("on purpose") } else { a + b });
        let call = std::panic::AssertUnwindSafe(|| comm.allreduce(&mut [1], fails_on_0));
        let result = std::panic::catch_unwind(call);
        assert_eq!(result.is_err(), comm.rank() == 0);
        assert_eq!(comm.barrier().unwrap_err().rank(), Some(0));
    });
}
