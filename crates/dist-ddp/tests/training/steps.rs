//! A step on many ranks is the step that one process would take.

use candle_core::{DType, Device, ModuleT, Tensor, Var};
use candle_nn::{Optimizer, SGD, VarBuilder, VarMap};
use dist_collectives::Communicator;
use dist_ddp::Strategy;
use dist_ddp::candle::{AdamW, Ddp, SyncBatchNorm, seeded};
use dist_transport::testing::Processes;

use crate::common::*;

#[test]
fn every_strategy_matches_one_process() -> Result {
    let expected = Alone::after(6)?;
    for ranks in [1, 2, 3, 4, 6] {
        for (strategy, overlap) in strategies(ranks).into_iter().flat_map(|s| [(s, true), (s, false)]) {
            on_ranks(ranks, |comm| {
                let mut run = Run::new(comm, under(strategy).overlap(overlap))?;
                run.train_to(6)?;
                assert_close(&run.ddp.weights()?, &expected, 1e-5, (ranks, strategy, overlap));
                Ok(run.ddp.check_replicas()?)
            });
        }
    }
    Ok(())
}

#[test]
fn every_strategy_matches_one_process_on_real_processes() {
    let outcomes = Processes::new(4).run(|backend| {
        let (comm, expected) = (Communicator::new(backend), Alone::after(4).unwrap());
        for strategy in strategies(4) {
            let mut run = Run::new(&comm, under(strategy)).unwrap();
            run.train_to(4).unwrap();
            assert_close(&run.ddp.weights().unwrap(), &expected, 1e-5, strategy);
        }
        String::new()
    });
    outcomes.into_iter().for_each(|outcome| drop(outcome.unwrap()));
}

#[test]
fn an_unedited_model_trains_with_candles_own_optimizer_under_every_strategy() -> Result {
    let (first, expected) = (Alone::after(0)?, Alone::after(4)?);
    for strategy in strategies(4) {
        on_ranks(4, |comm| {
            let varmap = if comm.rank() == 0 { varmap_of(&first)? } else { VarMap::new() };
            let net = Net::new(VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu), None)?;
            let mut ddp = Ddp::with_options(comm, &varmap, under(strategy))?;
            assert_close(&weights_of(&varmap), &first, 0.0, strategy);
            let mut optimizer = candle_nn::AdamW::new(ddp.parameters(), ADAM)?;
            for step in 0..4 {
                let rows = comm.share(14);
                ddp.step(&mut optimizer, &net.loss(step, rows.clone())?, rows.len())?;
            }
            assert_close(&weights_of(&varmap), &expected, 1e-5, strategy);
            Ok(())
        });
    }
    Ok(())
}

fn scalars(values: &[(&str, f32)]) -> Result<(VarMap, Vec<Var>)> {
    let varmap = VarMap::new();
    let vars =
        values.iter().map(|(_, value)| Var::new(&[*value], &Device::Cpu)).collect::<candle_core::Result<Vec<_>>>()?;
    varmap.data().lock().unwrap().extend(values.iter().map(|(name, _)| name.to_string()).zip(vars.clone()));
    Ok((varmap, vars))
}

#[test]
fn the_mean_is_weighted_by_tokens() {
    for strategy in strategies(3) {
        on_ranks(3, |comm| {
            let (varmap, w) = scalars(&[("w", 1.0)])?;
            let mut ddp = Ddp::with_options(comm, &varmap, under(strategy))?;
            let mut optimizer = SGD::new(ddp.parameters(), 1.0)?;
            // The second step is scaled from what the first one weighed.
            for (before, nothing) in [(1.0, None), (-1.8, Some(f64::NAN))] {
                let step = match ([(1.0, 10), (3.0, 90)].get(comm.rank()), nothing) {
                    (Some(&(gradient, tokens)), _) => ddp.step(&mut optimizer, &(&*w[0] * gradient)?, tokens)?,
                    (None, Some(nan)) => ddp.step(&mut optimizer, &(&*w[0] * nan)?, 0)?,
                    (None, None) => ddp.finish_step(&mut optimizer)?,
                };
                assert!((numbers(&w[0])[0] - (before - 2.8)).abs() < 1e-6, "{strategy:?}");
                assert!((step.loss - before * 2.8).abs() < 1e-6 && step.weight == 100, "{step:?}");
            }
            let empty = ddp.finish_step(&mut optimizer)?;
            assert!(empty.skipped && empty.loss.is_nan() && (numbers(&w[0])[0] + 4.6).abs() < 1e-6);
            Ok(())
        });
    }
}

#[test]
fn ranks_accumulate_different_numbers_of_micro_batches() -> Result {
    let expected = Alone::after(3)?;
    let micro_batches = [&[0..1, 1..4, 4..6][..], &[6..7, 7..9], &[], std::slice::from_ref(&(9..14))];
    for strategy in strategies(4) {
        on_ranks(4, |comm| {
            let Run { mut ddp, net, mut optimizer, .. } = Run::new(comm, under(strategy))?;
            for step in 0..3 {
                let Some((last, others)) = micro_batches[comm.rank()].split_last() else {
                    ddp.finish_step(&mut optimizer)?;
                    continue;
                };
                let before = bytes_sent(comm);
                others.iter().try_for_each(|rows| -> Result {
                    Ok(ddp.accumulate(&net.loss(step, rows.clone())?, rows.len())?)
                })?;
                if matches!(strategy, Strategy::NoShard | Strategy::ShardGradOp) {
                    assert_eq!(bytes_sent(comm), before, "accumulating communicated under {strategy:?}");
                }
                ddp.step(&mut optimizer, &net.loss(step, last.clone())?, last.len())?;
            }
            assert_close(&ddp.weights()?, &expected, 1e-5, strategy);
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn a_unit_may_be_unused_on_some_ranks_in_some_micro_batches_or_when_allowed_on_all() -> Result {
    // In step 2 nobody uses it, so not even its decay may apply.
    let uses_b = |step: u64, part: usize| step != 2 && (step as usize + part).is_multiple_of(3);
    let mut alone = Alone::new()?;
    for step in 0..3 {
        let losses = (0..8).map(|part| alone.net.loss_with(step, part..part + 1, uses_b(step, part)));
        alone.optimizer.backward_step(&Tensor::stack(&losses.collect::<Result<Vec<_>>>()?, 0)?.mean_all()?)?;
    }
    for strategy in strategies(4) {
        on_ranks(4, |comm| {
            let Run { mut ddp, net, mut optimizer, .. } = Run::new(comm, under(strategy).allow_unused(true))?;
            for step in 0..3 {
                let loss = |part: usize| net.loss_with(step, part..part + 1, uses_b(step, part));
                ddp.accumulate(&loss(2 * comm.rank())?, 1)?;
                ddp.step(&mut optimizer, &loss(2 * comm.rank() + 1)?, 1)?;
            }
            assert_close(&ddp.weights()?, &weights_of(&alone.varmap), 1e-5, strategy);
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn ranks_with_10_7_and_0_batches_finish_with_equal_weights() -> Result {
    let (batches, rate) = ([0, 10, 7], |step: u64| 0.02 / (1 + step) as f64);
    let mut alone = Alone::new()?;
    for step in 0..10 {
        alone.optimizer.set_learning_rate(rate(step));
        alone.optimizer.backward_step(&alone.net.loss(step, if step < 7 { 2..6 } else { 2..4 })?)?;
    }
    for strategy in strategies(3) {
        let weights = on_ranks(3, |comm| {
            let Run { mut ddp, net, mut optimizer, .. } = Run::new(comm, under(strategy))?;
            for step in 0..batches[comm.rank()] {
                optimizer.set_learning_rate(rate(step));
                ddp.step(&mut optimizer, &net.loss(step, comm.share(6))?, 2)?;
            }
            ddp.join(&mut optimizer)?;
            assert_eq!(ddp.steps(), 10);
            Ok(ddp.weights()?)
        });
        assert_close(&weights[0], &weights_of(&alone.varmap), 1e-5, strategy);
        weights.iter().for_each(|other| assert_close(other, &weights[0], 0.0, strategy));
    }
    Ok(())
}

#[test]
fn clipping_uses_the_norm_of_the_whole_mean_gradient() {
    for strategy in strategies(4) {
        on_ranks(4, |comm| {
            let (varmap, vars) = scalars(&[("x", 0.0), ("y", 0.0)])?;
            let mut ddp = Ddp::with_options(comm, &varmap, under(strategy).max_grad_norm(1.0))?;
            let mut optimizer = SGD::new(ddp.parameters(), 1.0)?;
            let loss = ((&*vars[0] * (2 * comm.rank()) as f64)? + (&*vars[1] * 4.0)?)?;
            let step = ddp.step(&mut optimizer, &loss, 7)?;
            assert!((step.grad_norm.unwrap() - 5.0).abs() < 1e-6, "{step:?} {strategy:?}");
            assert!((numbers(&vars[0])[0] + 0.6).abs() < 1e-6 && (numbers(&vars[1])[0] + 0.8).abs() < 1e-6);
            Ok(())
        });
    }
}

#[test]
fn all_ranks_skip_a_step_that_is_not_finite_on_one() -> Result {
    let expected = Alone::after(1)?;
    for (strategy, poison) in strategies(4).into_iter().zip([f64::NAN, f64::INFINITY, f64::NAN, f64::NEG_INFINITY]) {
        on_ranks(4, |comm| {
            let Run { mut ddp, net, mut optimizer, .. } = Run::new(comm, under(strategy).skip_non_finite(true))?;
            let rows = comm.share(14);
            let poisoned = (net.loss(9, rows.clone())? * if comm.rank() == 2 { poison } else { 1.0 })?;
            assert!(ddp.step(&mut optimizer, &poisoned, rows.len())?.skipped);
            assert!(!ddp.step(&mut optimizer, &net.loss(0, rows.clone())?, rows.len())?.skipped);
            assert_close(&ddp.weights()?, &expected, 1e-5, strategy);
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn frozen_parameters_stay_and_the_others_train_as_alone() -> Result {
    let mut alone = Alone::new()?;
    let vars = alone.varmap.data().lock().unwrap().clone();
    let trained = vars.into_iter().filter(|(name, _)| !name.starts_with("a.") && name != "head.bias");
    alone.optimizer = candle_nn::AdamW::new(trained.map(|(_, var)| var).collect(), ADAM)?;
    (0..3).try_for_each(|step| -> Result { Ok(alone.optimizer.backward_step(&alone.net.loss(step, 0..14)?)?) })?;
    for strategy in strategies(2) {
        on_ranks(2, |comm| {
            let mut run = Run::new(comm, under(strategy).freeze("a.*").freeze("head.bias"))?;
            run.train_to(3)?;
            assert_close(&run.ddp.weights()?, &weights_of(&alone.varmap), 1e-5, strategy);
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn types_mix_a_tied_variable_steps_once_and_buffers_follow_rank_0() {
    for strategy in strategies(2) {
        on_ranks(2, |comm| {
            let own = comm.rank() as f64 + 1.0;
            let filled = |dtype| Var::from_tensor(&Tensor::full(own, 3, &Device::Cpu)?.to_dtype(dtype)?);
            let floats = [DType::F16, DType::BF16, DType::F32, DType::F64].map(|dtype| filled(dtype).unwrap());
            let (counter, average) = (filled(DType::I64)?, filled(DType::F32)?);
            let varmap = VarMap::new();
            let named = floats.iter().map(|var| (var.dtype().as_str(), var));
            let named = named.chain([("twin", &floats[2]), ("counter", &counter), ("average", &average)]);
            varmap.data().lock().unwrap().extend(named.map(|(name, var)| (name.to_owned(), var.clone())));

            let mut ddp = Ddp::with_options(comm, &varmap, under(strategy).buffer("average"))?;
            let mut optimizer = SGD::new(ddp.parameters(), 0.5)?;
            counter.set(&Tensor::full(10 * own as i64, 3, &Device::Cpu)?)?;
            average.set(&Tensor::full(20.0 * own as f32, 3, &Device::Cpu)?)?;
            let sums = floats
                .iter()
                .map(|var| var.to_dtype(DType::F64)?.sum_all())
                .collect::<candle_core::Result<Vec<_>>>()?;
            ddp.step(&mut optimizer, &(Tensor::stack(&sums, 0)?.sum_all()? * own)?, 1)?;

            floats.iter().for_each(|var| assert_eq!(numbers(var), [0.25; 3], "{:?} {strategy:?}", var.dtype()));
            assert_eq!((numbers(&counter), numbers(&average)), (vec![10.0; 3], vec![20.0; 3]));
            assert_eq!(numbers(&ddp.weights()?["twin"]), [0.25; 3]);
            Ok(())
        });
    }
}

#[test]
fn synchronised_batch_norm_is_batch_norm_over_uneven_batches() -> Result {
    let loss = |first: &Layer, norm: &dyn ModuleT, step, rows: std::ops::Range<usize>| -> Result<Tensor> {
        let take = |name, width| -> Result<Tensor> {
            Ok(random(step, name, &[9, 2, width])?.narrow(0, rows.start, rows.len())?)
        };
        let x = take("input", 5)?.reshape((2 * rows.len(), 5))?.apply(first)?.reshape((rows.len(), 2, 4))?;
        let output = norm.forward_t(&x.transpose(1, 2)?, true)?.transpose(1, 2)?;
        Ok(((output - take("target", 4)?)?.sqr()?.sum_all()? / rows.len() as f64)?)
    };
    let train = |comm: &Communicator, strategy, rows: std::ops::Range<usize>, steps| -> Result<Weights> {
        let (mut ddp, (first, norm)) = Ddp::build(comm, seeded(0, DType::F32), under(strategy), |vb, units| {
            let comm = comm.clone();
            let norm = units.wrap(vb.pp("norm"), move |vb| SyncBatchNorm::new(&comm, 4, Default::default(), vb))?;
            Ok((Layer::new(5, 4, vb.pp("first"))?, norm))
        })?;
        let mut optimizer = AdamW::new(ddp.parameters(), ADAM)?;
        for step in 0..steps {
            ddp.step(
                &mut optimizer,
                &loss(&first, &|x: &Tensor| norm.forward_t(x, true), step, rows.clone())?,
                rows.len(),
            )?;
        }
        Ok(ddp.weights()?)
    };

    let varmap = varmap_of(&on_ranks(1, |comm| train(comm, Strategy::NoShard, 0..9, 0))[0])?;
    let vb = VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu);
    let (first, norm) = (Layer::new(5, 4, vb.pp("first"))?, candle_nn::batch_norm(4, 1e-5, vb.pp("norm"))?);
    let mut optimizer = candle_nn::AdamW::new(varmap.all_vars(), ADAM)?;
    (0..4).try_for_each(|step| -> Result { Ok(optimizer.backward_step(&loss(&first, &norm, step, 0..9)?)?) })?;

    for strategy in strategies(4) {
        for weights in on_ranks(4, |comm| train(comm, strategy, [0..1, 1..2, 2..6, 6..9][comm.rank()].clone(), 4)) {
            assert_close(&weights, &weights_of(&varmap), 1e-5, strategy);
        }
    }
    for refusal in on_ranks(2, |comm| Ok(train(comm, Strategy::NoShard, 0..comm.rank(), 1))) {
        assert_says(refusal, "rank 0 has an empty batch");
    }
    Ok(())
}

#[test]
fn a_rank_may_step_with_an_empty_batch() -> Result {
    let expected = Alone::after(2)?;
    for strategy in strategies(2) {
        on_ranks(2, |comm| {
            let Run { mut ddp, net, mut optimizer, .. } = Run::new(comm, under(strategy))?;
            let rows = 14 * comm.rank();
            for step in 0..2 {
                ddp.step(&mut optimizer, &net.loss(step, 0..rows)?, rows)?;
            }
            assert_close(&ddp.weights()?, &expected, 1e-5, strategy);
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn weights_set_after_set_up_count_and_buffers_come_from_a_rank_that_trained() {
    let local = dist_ddp::Options::default().hook(dist_ddp::Hook::LocalSgd { period: 1 });
    for options in strategies(2).map(under).into_iter().chain([local]) {
        on_ranks(2, |comm| {
            let (varmap, vars) = scalars(&[("w", 1.0), ("running_mean", 0.0)])?;
            let mut ddp = Ddp::with_options(comm, &varmap, options.clone())?;
            let mut optimizer = SGD::new(ddp.parameters(), 1.0)?;
            vars[0].set(&Tensor::new(&[5f32], &Device::Cpu)?)?;
            if comm.rank() == 1 {
                vars[1].set(&Tensor::new(&[7f32], &Device::Cpu)?)?;
                ddp.accumulate(&vars[0].sum_all()?, 1)?;
            }
            ddp.finish_step(&mut optimizer)?;
            assert_eq!([numbers(&vars[0]), numbers(&vars[1])], [[4.0], [7.0]], "{options:?}");
            Ok(())
        });
    }
}

#[test]
fn a_nan_that_a_rank_of_weight_0_has_passed_on_skips_the_step() {
    for strategy in strategies(2) {
        on_ranks(2, |comm| {
            let (varmap, w) = scalars(&[("w", 1.0)])?;
            let mut ddp = Ddp::with_options(comm, &varmap, under(strategy))?;
            let mut optimizer = SGD::new(ddp.parameters(), 1.0)?;
            // As through synchronised batch norm, rank 0's gradient has the NaN of rank 1, which counts for nothing.
            let step = ddp.step(&mut optimizer, &(&*w[0] * f64::NAN)?, 1 - comm.rank())?;
            assert!(step.skipped && numbers(&w[0]) == [1.0], "{step:?} {strategy:?}");
            Ok(())
        });
    }
}

#[test]
fn a_gradient_that_only_f32_can_hold_skips_the_step_of_an_f16_model() {
    for strategy in strategies(2) {
        on_ranks(2, |comm| {
            let varmap = varmap_of(&[("w".into(), Tensor::zeros(1, DType::F16, &Device::Cpu)?)].into())?;
            let mut ddp = Ddp::with_options(comm, &varmap, under(strategy).skip_non_finite(true))?;
            let (mut optimizer, w) = (SGD::new(ddp.parameters(), 1.0)?, varmap.all_vars().remove(0));
            let loss = |gradient: f64| w.to_dtype(DType::F32)?.sum_all()? * gradient;
            ddp.step(&mut optimizer, &loss(1.0)?, 100)?;
            let step = ddp.step(&mut optimizer, &loss(100_000.0)?, 1)?;
            assert!(step.skipped && step.grad_norm.is_some_and(f64::is_finite), "{step:?} {strategy:?}");
            assert_eq!(numbers(&w), [-1.0]);
            Ok(())
        });
    }
}
