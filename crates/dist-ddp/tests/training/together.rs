//! Loops in which the ranks do not all do the same: some have joined, or evaluate alone, or have another sampler.

use std::sync::mpsc;

use candle_core::{DType, Module};
use dist_collectives::Communicator;
use dist_ddp::candle::{Ddp, SyncBatchNorm, Trainer, seeded};
use dist_ddp::{Checkpoints, Next, Options, Sampler, StopSignal, Strategy, rank_zero_first, weighted_mean};

use crate::common::*;
use crate::ways::*;

#[test]
fn a_loop_that_ends_in_join_may_stop_save_evaluate_and_check() -> Result {
    let (batches, mut alone) = ([1, 5, 3, 0], Alone::new()?);
    let mut expected = Vec::new();
    for step in 0..5 {
        let active = (0..4).filter(|&rank| step < batches[rank]).map(|rank| alone.net.loss(step, rank..rank + 1));
        let loss = candle_core::Tensor::stack(&active.collect::<Result<Vec<_>>>()?, 0)?.mean_all()?;
        candle_nn::Optimizer::backward_step(&mut alone.optimizer, &loss)?;
        expected.push((numbers(&loss)[0], numbers(&alone.net.loss(9, 0..7)?)[0], weights_of(&alone.varmap)));
    }
    for (strategy, in_background) in strategies(4).into_iter().zip([false, true, false, true]) {
        let folder = tempfile::tempdir()?;
        on_ranks(4, |comm| {
            let (Run { mut ddp, net, mut optimizer, .. }, signal) =
                (Run::new(comm, under(strategy))?, StopSignal::install()?);
            let mut checkpoints = Checkpoints::new(comm, folder.path()).in_background(in_background);
            for (step, (mean, evaluated, weights)) in (0..batches[comm.rank()]).zip(&expected) {
                assert!(!signal.should_stop(comm)?);
                let loss = net.loss(step, comm.share(4))?;
                ddp.step(&mut optimizer, &loss, 1)?;
                assert!((weighted_mean(comm, numbers(&loss)[0], 1)? - mean).abs() < 1e-5);
                let own: Vec<_> = Sampler::evaluation(comm, 7, 7)?.collect();
                let loss = numbers(&net.loss(9, own[0].clone())?)[0];
                assert!((ddp.weighted_mean(loss, own[0].len())? - evaluated).abs() < 1e-5);
                if step < 4 {
                    ddp.save(&mut checkpoints, &optimizer, &step)?;
                }
                ddp.check_replicas()?;
                assert_close(&ddp.weights()?, weights, 1e-5, strategy);
            }
            ddp.join(&mut optimizer)?;
            Ok(checkpoints.wait()?)
        });
        // Three of the four ranks had joined when this was saved.
        on_ranks(1, |comm| {
            let Run { mut ddp, net, mut optimizer, .. } = Run::new(comm, Options::default())?;
            assert_eq!(ddp.load(&mut Checkpoints::new(comm, folder.path()), &mut optimizer)?, Some(3));
            ddp.step(&mut optimizer, &net.loss(4, 1..2)?, 1)?;
            assert_close(&ddp.weights()?, &expected[4].2, 1e-5, strategy);
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn what_a_joined_rank_cannot_do_is_an_error_on_all() {
    let others_do = |work: fn(&mut Run) -> Result| {
        on_ranks(2, |comm| {
            let mut run = Run::new(comm, Options::default())?;
            Ok(if comm.rank() == 1 { message(run.ddp.join(&mut run.optimizer)) } else { message(work(&mut run)) })
        })
    };
    let loading = others_do(|run| Ok(run.load("nowhere".as_ref()).map(drop)?));
    assert!(loading.iter().all(|message| message.contains("rank 1 is in `join`, and cannot take part in `load`")));
    let evaluating = others_do(|run| {
        let count = Sampler::evaluation(&run.comm, 8, 1)?.count();
        Ok(run.ddp.weighted_mean(1.0, count).map(drop)?)
    });
    assert!(evaluating.iter().all(|message| message.contains("left out its share of the evaluation")));
    let normalising = others_do(|run| {
        run.train_to(1)?;
        let norm = SyncBatchNorm::new(&run.comm, 5, Default::default(), seeded(0, DType::F32))?;
        Ok(candle_core::ModuleT::forward_t(&norm, &rows(0, 0..3, 5)?, true).map(drop)?)
    });
    assert!(normalising[0].contains("cannot take part in SyncBatchNorm"), "{normalising:?}");
}

#[test]
fn a_save_on_one_rank_alone_is_an_error_on_all_at_once() {
    for strategy in strategies(2) {
        on_ranks(2, |comm| {
            let mut run = Run::new(comm, under(strategy))?;
            let outcome = if comm.rank() == 0 {
                Ok(run.save(&mut Checkpoints::new(comm, "nowhere"))).and_then(|it| Ok(it?))
            } else {
                run.train_to(1)
            };
            assert_says(outcome, "rank 1 has a step, but rank 0 has `save`");
            Ok(())
        });
    }
}

#[test]
fn rank_0_may_evaluate_alone_before_a_call_that_has_only_the_communicator() {
    in_every_way(4, |comm, way| {
        let (ddp, net) = Ddp::build(comm, seeded(0, DType::F32), way.options(), |vb, units| Net::new(vb, Some(units)))?;
        let signal = StopSignal::install()?;
        let evaluate = || if comm.rank() == 0 { net.loss(0, 0..4).map(drop) } else { Ok(()) };
        let trained = way.train(ddp, 0.1, 2, &mut |ddp, step| {
            evaluate().and_then(|()| Ok(signal.should_stop(ddp.comm())?))?;
            evaluate().and_then(|()| Ok(weighted_mean(ddp.comm(), 1.0, 1)?))?;
            rank_zero_first(ddp.comm(), evaluate)?;
            Ok(vec![(net.loss(step, comm.share(8))?, 2)])
        });
        trained.map(drop)
    });
}

#[test]
fn samplers_that_differ_between_ranks_are_refused_in_the_first_step_that_shows_it() {
    let refusals = |sampler: fn(usize) -> dist_ddp::Result<Sampler>, draws_twice: bool, expected: &str| {
        in_every_way(2, |comm, way| {
            let (ddp, w) = Ddp::build(comm, seeded(0, DType::F32), way.options(), |vb, _| vb.get(3, "w"))?;
            let mut sampler = sampler(comm.rank())?;
            let trained = way.train(ddp, 0.1, 3, &mut |_, step| {
                if draws_twice && (step, comm.rank()) == (2, 1) {
                    sampler.next_batch(comm);
                }
                Ok(vec![(w.sum_all()?, sampler.next_batch(comm).len())])
            });
            assert_says(trained, expected);
            Ok(())
        });
    };
    refusals(
        |rank| Sampler::new(50, 4, 7 + rank as u64),
        false,
        "rank 1 has 50 examples in batches of 4 with the seed 8",
    );
    refusals(|rank| Sampler::in_order(50 + rank, 4), false, "but rank 0 has 50 examples in batches of 4 in order");
    refusals(|_| Sampler::new(50, 4, 7), true, "rank 1 has 16, but rank 0 has 12");
}

/// The examples that each rank has trained on in six steps, where rank 0 leaves after the second.
fn examples_around_a_regroup(
    batch: impl Fn(&Communicator, &mut Sampler, &mpsc::Receiver<Vec<usize>>) -> Vec<usize> + Sync,
    prefetches: bool,
) -> Vec<Result<Vec<usize>>> {
    let train = |comm: &Communicator| -> Result<Vec<usize>> {
        let options = Options::default().strategy(Strategy::NoShard).fault_tolerant(true);
        let (ddp, layer) = Ddp::build(comm, seeded(0, DType::F32), options, |vb, _| Layer::new(1, 1, vb))?;
        let (optimizer, sampler) = (sgd(&ddp, 0.1)?, Sampler::in_order(100, 6)?);
        let (sender, queue) = mpsc::sync_channel(2);
        let (mut ahead, first) = (sampler.clone(), comm.clone());
        if prefetches {
            sender.send(ahead.next_batch(comm))?;
            std::thread::spawn(move || while sender.send(ahead.next_batch(&first)).is_ok() {});
        }
        let (mut trainer, mut seen, mut last) = (Trainer::new(ddp, optimizer, sampler)?, Vec::new(), Vec::new());
        while let Some(_step) = trainer.step(|ddp, _, sampler| {
            if ddp.steps() == 6 {
                return Ok(Next::Stop);
            }
            last = batch(comm, sampler, &queue);
            ddp.accumulate_last(&layer.forward(&rows(0, 0..1, 1)?)?.sum_all()?, last.len())?;
            Ok(Next::Step)
        })? {
            seen.append(&mut last);
            if comm.job_rank() == 0 {
                trainer.leave();
            }
        }
        Ok(seen)
    };
    on_ranks(3, |comm| Ok(train(comm)))
}

#[test]
fn a_sampler_follows_a_regroup_on_any_thread_and_one_that_has_run_ahead_is_refused() {
    let on_a_thread = |comm: &Communicator, sampler: &mut Sampler, _: &_| {
        std::thread::scope(|scope| scope.spawn(|| sampler.next_batch(comm)).join().unwrap())
    };
    let mut seen: Vec<_> = examples_around_a_regroup(on_a_thread, false).into_iter().flat_map(Result::unwrap).collect();
    seen.sort_unstable();
    assert!(seen.iter().copied().eq(0..36), "{seen:?}");
    for outcome in examples_around_a_regroup(|_, _, queue| queue.recv().unwrap(), true).into_iter().skip(1) {
        assert_says(outcome, "start a loader again");
    }
}
