//! The variables of the loss, of the optimizer and of `Ddp` are the same, or the step says which are not.

use candle_core::{DType, Device, Module, Tensor, Var};
use candle_nn::{Optimizer, SGD, VarBuilder, VarMap};
use dist_ddp::candle::{AdamW, Ddp, ParamsSgd, Resumable, Sgd, seeded};
use dist_ddp::{Options, Strategy};

use crate::common::*;
use crate::ways::*;

const PLAIN: ParamsSgd = ParamsSgd { lr: 0.1, momentum: 0.0, nesterov: false, weight_decay: 0.0 };

fn shards_weights(strategy: Strategy) -> bool {
    !matches!(strategy, Strategy::NoShard | Strategy::ShardGradOp)
}

#[test]
fn a_model_built_from_a_varmap_trains_that_maps_variables_or_says_that_it_cannot() -> Result {
    let (varmap, net) = alone(DType::F32, |vb| Net::new(vb, None))?;
    let (first, expected) = (weights_of(&varmap), train_alone(&varmap, 0.1, 2, |step| net.loss(step, 0..14))?);
    for has_units in [false, true] {
        in_every_way(2, |comm, way| {
            let varmap = varmap_of(&first)?;
            let source = VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu);
            let (ddp, net) =
                Ddp::build(comm, source, way.options(), |vb, units| Net::new(vb, has_units.then_some(units)))?;
            let optimizer = Sgd::new(varmap.all_vars(), PLAIN)?;
            let trained =
                way.train_with(ddp, optimizer, 2, &mut |_, step| Ok(vec![(net.loss(step, comm.share(14))?, 7)]));
            if has_units && shards_weights(way.strategy) {
                assert_says(trained, "(among `a.bias`, `a.weight`, `b.bias` and 3 more)");
            } else {
                assert_close(&trained?.0, &expected, 1e-5, way);
                assert_close(&weights_of(&varmap), &expected, 1e-5, way);
            }
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn an_optimizer_that_holds_none_of_the_model_is_refused() {
    in_every_way(2, |comm, way| {
        let (ddp, net) = Ddp::build(comm, seeded(0, DType::F32), way.options(), |vb, units| Net::new(vb, Some(units)))?;
        let made_too_early = Sgd::new(VarMap::new().all_vars(), PLAIN)?;
        let trained = way.train_with(ddp, made_too_early, 1, &mut |_, step| Ok(vec![(net.loss(step, 0..3)?, 3)]));
        assert_says(trained, "changed neither `a.bias` nor any other parameter: make it from Ddp::parameters");
        Ok(())
    });
}

#[test]
fn a_variable_that_is_added_later_is_refused_on_every_rank_if_the_optimizer_holds_it() {
    in_every_way(2, |comm, way| {
        let varmap = VarMap::new();
        let vb = VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu);
        let layer = Layer::new(5, 4, vb.pp("layer"))?;
        let ddp = Ddp::with_options(comm, &varmap, way.options())?;
        let temperature = vb.get((), "temperature")?;
        let trained = way.train_with(ddp, Sgd::new(varmap.all_vars(), PLAIN)?, 4, &mut |_, step| {
            let loss = rows(step, 0..2, 5)?.apply(&layer)?.sum_all()?;
            Ok(vec![(if (step, comm.rank()) == (3, 1) { (loss * temperature.exp()?)? } else { loss }, 2)])
        });
        assert_says(trained, "a variable that Ddp does not train (among `temperature`)");
        Ok(())
    });
}

#[test]
fn candles_own_optimizers_are_refused_alike_and_so_are_optimizers_that_differ() {
    fn check<O: Optimizer>(config: impl Fn() -> O::Config + Sync) {
        on_ranks(2, |comm| {
            let (mut ddp, w) = Ddp::build(comm, seeded(0, DType::F32), Options::default(), |vb, _| vb.get(3, "w"))?;
            let other = Var::ones(3, DType::F32, &Device::Cpu)?;
            let mut optimizer = O::new([ddp.parameters(), vec![other.clone()]].concat(), config())?;
            assert_says(ddp.step(&mut optimizer, &(w * &*other)?.sum_all()?, 1), "(among `f32 [3]`)");
            Ok(())
        });
    }
    check::<SGD>(|| 0.1);
    check::<candle_nn::AdamW>(|| ADAM);
    on_ranks(3, |comm| {
        let mut run = Run::new(comm, Options::default())?;
        let weight_decay = if comm.rank() == 1 { 0.5 } else { 0.0 };
        run.optimizer = AdamW::new(run.ddp.parameters(), candle_nn::ParamsAdamW { weight_decay, ..ADAM })?;
        assert_says(run.train_to(1), "`a.bias` differs on rank 1");
        Ok(())
    });
}

#[test]
fn a_second_model_in_the_loss_is_left_as_it_is_as_in_a_gan() -> Result {
    let both = |vb: VarBuilder| Ok((Layer::new(5, 5, vb.pp("generator"))?, Layer::new(5, 1, vb.pp("critic"))?));
    let (varmap, (generator, critic)) = alone(DType::F32, both)?;
    let first = weights_of(&varmap);
    varmap.data().lock().unwrap().retain(|name, _| name.starts_with("generator"));
    let expected =
        train_alone(&varmap, 0.1, 2, |step| Ok(rows(step, 0..6, 5)?.apply(&generator)?.apply(&critic)?.mean_all()?))?;
    in_every_way(2, |comm, way| {
        let build = |options, name: &str, outputs| {
            Ddp::build(comm, seeded(0, DType::F32), options, |vb, units| {
                units.wrap(vb.pp(name), move |vb| Layer::new(5, outputs, vb))
            })
        };
        let ((ddp, generator), (mut other, critic)) =
            (build(way.options(), "generator", 5)?, build(under(way.strategy), "critic", 1)?);
        let (weights, _) = way.train(ddp, 0.1, 2, &mut |_, step| {
            Ok(vec![(critic.forward(&generator.forward(&rows(step, comm.share(6), 5)?)?)?.mean_all()?, 3)])
        })?;
        assert_close(&weights, &expected, 1e-5, way);
        // A trainer that has ended has left the job.
        if !way.has_trainer {
            assert_eq!(numbers(&other.weights()?["critic.weight"]), numbers(&first["critic.weight"]));
        }
        Ok(())
    });
    Ok(())
}

#[test]
fn a_write_to_the_parameters_is_what_the_model_reads_and_a_penalty_on_them_counts_or_is_refused() {
    let run = |strategy| {
        let outcomes = on_ranks(2, |comm| {
            let mut run = Run::new(comm, under(strategy))?;
            run.train_to(2)?;
            run.ddp.parameters().iter().try_for_each(|var| var.set(&(var.detach() * 0.5)?))?;
            let swapped_in = numbers(&run.net.loss(0, 0..14)?)[0];
            run.train_to(3)?;
            let squares =
                run.ddp.parameters().iter().map(|it| it.sqr()?.sum_all()).collect::<candle_core::Result<Vec<_>>>()?;
            let loss = (run.net.loss(3, comm.share(14))? + Tensor::stack(&squares, 0)?.sum_all()?)?;
            let before_penalty = run.ddp.weights()?;
            let after = run.ddp.step(&mut run.optimizer, &loss, 7).and_then(|_| run.ddp.weights());
            Ok((swapped_in, before_penalty, after))
        });
        outcomes.into_iter().next_back().unwrap()
    };
    let expected = run(Strategy::NoShard);
    for strategy in strategies(2) {
        let (swapped_in, before_penalty, after) = run(strategy);
        assert!((swapped_in - expected.0).abs() < 1e-6, "{swapped_in} for {} under {strategy:?}", expected.0);
        assert_close(&before_penalty, &expected.1, 1e-5, strategy);
        match shards_weights(strategy) {
            true => assert_says(after, "the loss uses this rank's share of `"),
            false => assert_close(&after.unwrap(), expected.2.as_ref().unwrap(), 1e-5, strategy),
        }
    }
}

#[test]
fn our_optimizers_keep_state_for_only_their_share_and_refuse_another() {
    for (strategy, copies) in strategies(4).into_iter().zip([4, 1, 1, 2]) {
        let held = on_ranks(4, |comm| {
            let run = Run::new(comm, under(strategy))?;
            Ok(run.ddp.parameters().iter().map(|var| run.optimizer.tensors(var)[0].1.elem_count()).sum::<usize>())
        });
        assert_eq!(held.iter().sum::<usize>(), copies * 233, "{strategy:?}");
        assert!(held.iter().all(|count| count.abs_diff(copies * 233 / 4) <= 8), "{held:?}");
    }
    on_ranks(2, |comm| {
        let varmap = varmap_of(&[("w".into(), random(0, "w", &[4])?)].into())?;
        let mut optimizer = sgd(&Ddp::with_options(comm, &varmap, under(Strategy::ShardGradOp))?, 0.1)?;
        let stepped = Ddp::new(comm, &varmap)?.step(&mut optimizer, &varmap.all_vars()[0].sum_all()?, 1);
        assert_says(stepped, "another share of `w`");
        Ok(())
    });
}

#[test]
fn a_tied_tensor_answers_to_each_of_its_names() {
    for (strategy, is_built) in strategies(2).into_iter().flat_map(|strategy| [(strategy, false), (strategy, true)]) {
        on_ranks(2, |comm| {
            let varmap =
                varmap_of(&["embed", "other"].map(|name| (name.into(), random(0, name, &[3]).unwrap())).into())?;
            let twin = varmap.data().lock().unwrap()["embed"].clone();
            varmap.data().lock().unwrap().insert("head".into(), twin);
            let source = || VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu);
            let get_all =
                |vb: VarBuilder| ["embed", "head", "other"].into_iter().try_for_each(|name| vb.get(3, name).map(drop));
            let new = |options| match is_built {
                true => Ddp::build(comm, source(), options, |vb, _| get_all(vb)).map(|(ddp, ())| ddp),
                false => Ddp::with_options(comm, &varmap, options),
            };
            for name in ["embed", "head"] {
                assert_eq!(new(under(strategy))?.parameters_where(|found, _| found == name).len(), 1);
                assert_eq!(new(under(strategy).freeze(name))?.parameters().len(), 1);
                assert_eq!(new(under(strategy).buffer(name))?.parameters().len(), 1);
            }
            if shards_weights(strategy) {
                let in_a_unit = Ddp::build(comm, source(), under(strategy), |vb, units| units.wrap(vb, get_all));
                assert_says(in_a_unit, "`embed` and `head` are one variable");
            }
            Ok(())
        });
    }
}

#[test]
fn a_varmap_that_a_sharded_model_has_left_behind_is_neither_written_nor_read_in_silence() -> Result {
    let first = weights_of(&alone(DType::F32, |vb| Net::new(vb, None))?.0);
    for is_written in [false, true] {
        on_ranks(2, |comm| {
            let mut varmap = varmap_of(&first)?;
            let source = VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu);
            let (mut ddp, net) =
                Ddp::build(comm, source, under(Strategy::FullShard), |vb, units| Net::new(vb, Some(units)))?;
            if is_written {
                varmap.set_one("b.bias", random(1, "b", &[7])?)?;
            }
            let stepped = ddp.step(&mut sgd(&ddp, 0.1)?, &net.loss(0, 0..3)?, 3);
            match is_written {
                true => assert_says(stepped, "`b.bias` has been written to in a VarMap"),
                false => {
                    assert_eq!(numbers(&weights_of(&varmap)["b.bias"])[0].is_nan(), stepped.is_ok() && comm.rank() == 0)
                }
            }
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn weights_that_one_rank_swaps_back_early_are_not_served_to_one_that_still_evaluates() {
    for (batches, waits) in [(0, false), (1, false), (1, true)] {
        on_ranks(2, |comm| {
            let mut run = Run::new(comm, under(Strategy::FullShard))?;
            run.train_to(1)?;
            let scale = |ddp: &Ddp, by: f64| ddp.parameters().iter().try_for_each(|var| var.set(&(var.detach() * by)?));
            scale(&run.ddp, 0.5)?;
            let mut evaluate = || -> Result {
                (0..[2, batches][comm.rank()]).try_for_each(|_| run.net.loss(0, 0..3).map(drop))?;
                waits.then(|| run.ddp.barrier()).transpose()?;
                scale(&run.ddp, 2.0)?;
                Ok(run.ddp.weighted_mean(1.0, 1).map(drop)?)
            };
            if waits {
                evaluate()?
            } else {
                assert_says(evaluate(), "shares of `a.weight` while another still runs")
            }
            Ok(())
        });
    }
}
