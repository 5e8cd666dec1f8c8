//! Calls that are refused, and the settings of a handle.

use std::time::Duration;

use dist_collectives::{Algorithm, CollectiveError, Communicator, CustomOp, Operation, ReduceOp, Result};
use dist_transport::TransportError;

use crate::simulate;

#[test]
fn bad_arguments_are_explained_and_change_nothing() {
    type Call = fn(&Communicator, &mut [f32]) -> Result<()>;
    let calls: [(Call, &str); 12] = [
        (|comm, data| comm.allreduce(data, ReduceOp::BitAnd), "cannot reduce f32 by bit_and"),
        (|comm, data| comm.broadcast(data, 2), "no rank 2"),
        (|comm, data| comm.all_gather(&[1.0], data), "whole has 3 elements, not 2 parts of 1"),
        (|comm, data| comm.reduce_scatter(&[1.0; 4], data, ReduceOp::Sum), "not 2 parts of 3"),
        (|comm, data| comm.all_to_all(&[1.0; 3], data), "multiple of 2 ranks"),
        (|comm, data| comm.all_gather_in_place(data, &[3]), "1 counts for 2 ranks"),
        (|comm, data| comm.all_gather_in_place(data, &[usize::MAX, 4]), "add up to 18446744073709551619"),
        (|comm, data| comm.reduce_scatter_uneven(&[1.0; 2], &[1, 1], data, ReduceOp::Sum), "count is 1"),
        (|comm, data| comm.with_algorithm(Algorithm::Star).broadcast(data, 0), "choose from direct, tree"),
        (
            |comm, data| comm.with_algorithm(Algorithm::Tree).with_reproducible(true).allreduce(data, ReduceOp::Sum),
            "rank order",
        ),
        (|comm, _| comm.mesh(&[("data", 3)]).map(drop), "do not multiply to 2"),
        (|comm, _| comm.mesh(&[("data", 2), ("data", 1)]).map(drop), "two axes are named \"data\""),
    ];
    simulate(2, |comm| {
        for (call, reason) in calls {
            let mut data = [5.0; 3];
            let error = call(&comm, &mut data).unwrap_err();
            assert!(error.to_string().contains(reason), "{error}");
            assert!(error.to_string().contains(&format!("rank {}", error.rank().unwrap())), "{error}");
            comm.allreduce(&mut data, ReduceOp::Sum).unwrap();
            assert_eq!(data, [10.0; 3]);
        }
    });
}

#[test]
fn algorithms_are_named_forced_and_reported() {
    for &algorithm in Algorithm::ALL {
        assert_eq!(algorithm.to_string().parse::<Algorithm>().unwrap(), algorithm);
    }
    assert!("ring".parse::<Algorithm>().unwrap_err().to_string().contains("scatter-gather"));
    simulate(4, |comm| {
        assert_eq!(comm.algorithm_for::<f32>(Operation::Allreduce, 1 << 24).unwrap(), Algorithm::ScatterGather);
        let forced = comm.with_algorithm(Algorithm::Star);
        assert_eq!(forced.algorithm_for::<f32>(Operation::Allreduce, 1 << 24).unwrap(), Algorithm::Star);
        forced.barrier().unwrap();
    });
}

#[test]
fn a_call_has_its_own_timeout() {
    let done = std::sync::Barrier::new(2);
    simulate(2, |comm| {
        let result = (comm.rank() == 0).then(|| comm.with_timeout(Duration::from_millis(50)).barrier());
        done.wait();
        if let Some(result) = result {
            let error = result.unwrap_err();
            assert!(matches!(error, CollectiveError::Transport(TransportError::Timeout { .. })), "{error}");
            assert_eq!(error.rank(), Some(1));
        }
    });
}

/// Each rank's first call has another rank's second value, so their sum would be 11.
#[test]
fn blocking_calls_that_overlap_fail_both_and_the_communicator() {
    let (both_inside, both_refused) = (std::sync::Barrier::new(4), std::sync::Barrier::new(4));
    simulate(2, |comm| {
        std::thread::scope(|scope| {
            let second = scope.spawn(|| {
                both_inside.wait();
                let results = [comm.barrier(), comm.barrier_async().wait()];
                both_refused.wait();
                results
            });
            let pause = CustomOp::new("pause", |a: u32, b| (both_inside.wait(), both_refused.wait(), a + b).2);
            let first = comm.with_algorithm(Algorithm::Direct).allreduce(&mut [[1, 10][comm.rank()]], pause);
            for result in second.join().unwrap().into_iter().chain([first]) {
                assert!(matches!(result, Err(CollectiveError::ConcurrentUse)), "{result:?}");
            }
        });
        let error = comm.barrier().unwrap_err();
        assert!(matches!(error, CollectiveError::Transport(TransportError::ConcurrentUse { .. })), "{error}");
    });
}
