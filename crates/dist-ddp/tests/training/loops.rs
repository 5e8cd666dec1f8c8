//! The small things of a training loop.

use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{DType, Device, Tensor};
use dist_collectives::{Communicator, ReduceOp};
use dist_ddp::candle::TensorCollectives;
use dist_ddp::{DdpError, Sampler, StopSignal, rank_zero_first, weighted_mean};
use dist_transport::testing::Processes;
use rustix::process::{Signal, getpid, kill_process};

use crate::common::*;

/// The global batches that `ranks` ranks draw together, one after the other, and the sampler afterwards.
fn draw(sampler: &Sampler, ranks: usize, batches: usize) -> (Vec<usize>, Sampler) {
    let drawn = on_ranks(ranks, |comm| {
        let mut sampler = sampler.clone();
        Ok(((0..batches).map(|_| sampler.next_batch(comm)).collect::<Vec<_>>(), sampler))
    });
    let stream = (0..batches).flat_map(|batch| drawn.iter().flat_map(move |(own, _)| own[batch].clone())).collect();
    (stream, drawn[0].1.clone())
}

#[test]
fn each_epoch_has_every_example_once_in_an_order_of_its_seed() -> Result {
    let (stream, after) = draw(&Sampler::new(25, 10, 1)?, 3, 5);
    for epoch in stream.chunks(25) {
        assert!(!epoch.is_sorted() && (0..25).all(|example| epoch.contains(&example)), "{epoch:?}");
    }
    assert_eq!(after.epoch(), 2);
    assert_ne!(stream[..25], stream[25..]);
    assert_ne!(stream, draw(&Sampler::new(25, 10, 2)?, 3, 5).0);
    assert_eq!(draw(&Sampler::in_order(5, 3)?, 4, 2).0, [0, 1, 2, 3, 4, 0]);
    assert_says(Sampler::new(0, 1, 0), "a data set needs");
    assert_says(Sampler::new(1, 0, 0), "a batch needs");
    Ok(())
}

#[test]
fn a_saved_sampler_resumes_in_mid_epoch_at_another_world_size() -> Result {
    let sampler = Sampler::new(25, 6, 1)?;
    let (first, paused) = draw(&sampler, 4, 3);
    let (second, _) = draw(&serde_json::from_str(&serde_json::to_string(&paused)?)?, 7, 4);
    assert_eq!([first, second].concat(), draw(&sampler, 1, 7).0);
    Ok(())
}

#[test]
fn metrics_are_weighted_and_an_empty_rank_does_not_count() {
    let parts = [(1.0, 10), (3.0, 90), (f64::NAN, 0)];
    assert_eq!(on_ranks(3, |comm| Ok(weighted_mean(comm, parts[comm.rank()].0, parts[comm.rank()].1)?)), [2.8; 3]);
}

#[test]
fn rank_0_goes_first_and_its_failure_stops_the_others() {
    let done = AtomicBool::new(false);
    on_ranks(3, |comm| {
        let work = || {
            std::thread::sleep(std::time::Duration::from_millis(if comm.rank() == 0 { 50 } else { 0 }));
            Ok::<_, DdpError>(done.fetch_or(comm.rank() == 0, Ordering::SeqCst))
        };
        assert_eq!(rank_zero_first(comm, work)?, comm.rank() != 0);
        let failed = rank_zero_first(comm, || -> Result { Err(format!("no data on {}", comm.rank()).into()) });
        assert_eq!(message(failed), ["no data on 0", "rank 0 failed: no data on 0"][comm.rank().min(1)]);
        Ok(())
    });
}

#[test]
fn a_signal_to_one_process_stops_all_at_the_same_step() {
    let outcomes = Processes::new(3).run(|backend| {
        let comm = Communicator::new(backend);
        let stopped_at = [Signal::TERM, Signal::USR1].map(|signal| {
            let (stop, mut step) = (StopSignal::install().unwrap(), 0);
            while !stop.should_stop(&comm).unwrap() {
                step += 1;
                if (comm.rank(), step) == (1, 5) {
                    kill_process(getpid(), signal).unwrap();
                }
            }
            assert!(step >= 5);
            step
        });
        format!("{stopped_at:?}")
    });
    let steps: Vec<_> = outcomes.into_iter().map(|outcome| outcome.unwrap()).collect();
    assert!(steps.iter().all(|own| *own == steps[0]), "{steps:?}");
}

#[test]
fn collectives_work_on_tensors_of_any_layout() {
    on_ranks(3, |comm| {
        let rank = comm.rank();
        for dtype in [DType::U32, DType::BF16, DType::F64] {
            let first = 10 * rank as u32;
            let own = Tensor::arange(first, first + 8, &Device::Cpu)?.to_dtype(dtype)?.reshape((2, 4))?.t()?;
            let sums = [30.0, 42.0, 33.0, 45.0, 36.0, 48.0, 39.0, 51.0];
            let sum = comm.allreduce_tensor(&own, ReduceOp::Sum)?;
            assert_eq!((sum.dims(), sum.dtype(), &numbers(&sum)[..]), (&[4, 2][..], dtype, &sums[..]));
            assert_eq!(
                numbers(&comm.reduce_scatter_tensor(&own, ReduceOp::Sum)?),
                sums[[0..4, 4..6, 6..8][rank].clone()]
            );
            assert_eq!(numbers(&comm.broadcast_tensor(&own, 2)?)[..2], [20.0, 24.0]);
            let gathered = comm.all_gather_tensor(&own.narrow(0, 0, rank)?)?;
            assert_eq!((gathered.dims(), numbers(&gathered)), (&[3, 2][..], vec![10.0, 14.0, 20.0, 24.0, 21.0, 25.0]));
        }
        let crossed = Tensor::zeros(if rank == 1 { (2, 3) } else { (3, 2) }, DType::F32, &Device::Cpu)?;
        assert_says(comm.allreduce_tensor(&crossed, ReduceOp::Sum), "rank 1 has [2, 3], but rank 0 has [3, 2]");
        Ok(())
    });
}

#[test]
fn predictions_can_be_gathered_after_an_uneven_evaluation_of_a_sharded_model() {
    on_ranks(2, |comm| {
        let run = Run::new(comm, under(dist_ddp::Strategy::FullShard))?;
        let losses = (0..=comm.rank()).map(|_| Ok(run.net.loss(0, 0..3)?.detach())).collect::<Result<Vec<_>>>()?;
        let all =
            dist_ddp::candle::TensorCollectives::all_gather_tensor(comm, &candle_core::Tensor::stack(&losses, 0)?)?;
        assert_eq!(all.dims(), [3]);
        Ok(())
    });
}
