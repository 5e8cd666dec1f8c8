//! Asynchronous calls.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};

use dist_collectives::{CollectiveError, ReduceOp};
use dist_transport::{Transport, TransportError};

use crate::{simulate, spawn};

#[test]
fn calls_keep_their_order_with_each_other_and_with_blocking_calls() {
    spawn(3, Transport::Shm, |comm| {
        for _ in 0..20 {
            let pending: Vec<_> =
                (0..10).map(|call| comm.allreduce_async(vec![call; 1 + 999 * call as usize], ReduceOp::Sum)).collect();
            let mut after = [1u64];
            comm.allreduce(&mut after, ReduceOp::Sum).unwrap();
            assert_eq!(after, [3]);
            for (call, pending) in pending.into_iter().enumerate().rev() {
                assert_eq!(pending.wait().unwrap(), vec![3 * call as u32; 1 + 999 * call]);
            }
        }
    });
}

#[test]
fn each_form_gives_its_buffers_back() {
    simulate(2, |comm| {
        let rank = comm.rank() as i32;
        drop(comm.barrier_async());
        let broadcast = comm.broadcast_async([rank], 1);
        let reduce = comm.reduce_async(vec![rank + 1], ReduceOp::Sum, 0);
        let all_gather = comm.all_gather_async(Arc::<[i32]>::from([rank]), [9; 2]);
        let reduce_scatter = comm.reduce_scatter_async([rank, 5], [9], ReduceOp::Sum);
        let all_to_all = comm.all_to_all_async([rank, rank + 10], [9; 2]);
        let nested = comm.submit(move |comm| comm.allreduce_async([rank], ReduceOp::Max).wait());
        assert_eq!(broadcast.wait().unwrap(), [1]);
        assert_eq!(reduce.wait().unwrap(), [3 - rank]);
        assert_eq!(all_gather.wait().unwrap().1, [0, 1]);
        assert_eq!(reduce_scatter.wait().unwrap(), ([rank, 5], [1 + 9 * rank]));
        assert_eq!(all_to_all.wait().unwrap().1, [10 * rank, 10 * rank + 1]);
        assert_eq!(nested.wait().unwrap(), [1]);
    });
}

#[test]
fn a_handle_is_a_future() {
    struct ChannelWaker(mpsc::Sender<()>);
    impl Wake for ChannelWaker {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
        }
    }
    simulate(2, |comm| {
        let ((open, gate), (wakes, woken)) = (mpsc::channel::<()>(), mpsc::channel());
        drop(comm.submit(move |_| Ok(gate.recv())));
        let mut pending = pin!(comm.allreduce_async([2.0f64], ReduceOp::Prod));
        let waker = Waker::from(Arc::new(ChannelWaker(wakes)));
        assert!(pending.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() && !pending.is_finished());
        drop(open);
        woken.recv().unwrap();
        assert!(matches!(pending.poll(&mut Context::from_waker(&waker)), Poll::Ready(Ok([4.0]))));
    });
}

#[test]
fn a_panic_in_a_job_is_its_error() {
    simulate(2, |comm| {
        let error = comm.submit::<()>(|_| panic!("on purpose")).wait().unwrap_err();
        assert!(
            matches!(&error, CollectiveError::JobFailed { reason, .. } if reason.contains("on purpose")),
            "{error}"
        );
        comm.barrier_async().wait().unwrap();
    });
}

#[test]
fn a_job_outlives_its_communicator() {
    simulate(2, |comm| {
        let pending = comm.allreduce_async(vec![1u8; 1 << 20], ReduceOp::Sum);
        drop(comm);
        assert!(pending.wait().unwrap().iter().all(|&sum| sum == 2));
    });
}

#[test]
#[should_panic(expected = "deadlock")]
fn the_simulator_sees_a_deadlock_through_a_handle() {
    simulate(2, |comm| {
        let other = comm.duplicate();
        [&comm, &other][comm.rank()].barrier_async().wait().unwrap();
    });
}

#[test]
fn a_job_that_fails_on_one_rank_is_not_paired_with_its_next_call() {
    simulate(2, |comm| {
        let first = comm.submit(|comm| {
            comm.sendrecv(&[0u8; 1], comm.rank(), &mut vec![0; 1 + comm.rank()], comm.rank())?;
            comm.allreduce(&mut [1], ReduceOp::Sum)
        });
        let second = comm.allreduce_async([100], ReduceOp::Sum);
        assert!(first.wait().is_err() && second.wait().is_err());
    });
}

#[test]
fn a_wait_for_the_queue_has_the_timeout_of_its_call() {
    simulate(2, |comm| {
        let (open, gate) = mpsc::channel::<()>();
        let stuck = comm.submit(move |_| Ok(gate.recv().is_err()));
        let result = comm.with_timeout(std::time::Duration::from_millis(20)).barrier();
        assert!(matches!(result, Err(CollectiveError::QueueTimeout { .. })), "{result:?}");
        drop(open);
        assert!(stuck.wait().unwrap());
        comm.barrier().unwrap();
    });
}

/// Rank 0's own thread comes first, and rank 1's second thread. The signatures are the same.
#[test]
fn calls_of_two_threads_never_pair_crosswise() {
    simulate(2, |comm| {
        let start = |value: u32, elsewhere: bool| {
            let call = || comm.allreduce_async([value], ReduceOp::Sum);
            if elsewhere { std::thread::scope(|scope| scope.spawn(call).join().unwrap()) } else { call() }
        };
        let first = start([1, 100][comm.rank()], comm.rank() == 1);
        // The claim outlasts the call itself.
        while !first.is_finished() {
            std::thread::yield_now();
        }
        let second = start([100, 1][comm.rank()], comm.rank() == 0);
        for result in [first.wait(), second.wait()] {
            assert!(matches!(result, Err(CollectiveError::ConcurrentUse)), "{result:?}");
        }
    });
}

/// Only rank 1 can see that anything is wrong, and only after rank 0 has its result.
#[test]
fn a_rank_that_was_paired_with_the_wrong_thread_gets_an_error() {
    spawn(2, Transport::Auto, |comm| {
        let first = comm.allreduce_async([[1, 100][comm.rank()]], ReduceOp::Sum);
        while !first.is_finished() {
            std::thread::yield_now();
        }
        if comm.rank() == 1 {
            let second = std::thread::scope(|scope| scope.spawn(|| comm.barrier()).join().unwrap());
            assert!(matches!(second, Err(CollectiveError::ConcurrentUse)) && first.wait().is_err());
        }
        let error = comm.barrier().unwrap_err();
        assert!(matches!(error, CollectiveError::Transport(TransportError::ConcurrentUse { rank: 1, .. })), "{error}");
    });
}

#[test]
fn threads_may_take_turns_and_with_any_thread_overlap() {
    simulate(2, |comm| {
        std::thread::scope(|scope| scope.spawn(|| comm.barrier_async().wait()).join().unwrap()).unwrap();
        comm.barrier_async().wait().unwrap();
        let comm = comm.with_any_thread(true);
        let pending = comm.barrier_async();
        std::thread::scope(|scope| scope.spawn(|| comm.barrier()).join().unwrap()).unwrap();
        pending.wait().unwrap();
    });
}
