//! Adapters, recomputation, dropout, and checkpoints and exports of a model that is mostly frozen.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Optimizer, VarBuilder};
use dist_collectives::Communicator;
use dist_ddp::candle::{AdamW, Ddp, Trainer, Units, seeded, with_new_tensors};
use dist_ddp::{Checkpoints, Next, Options, Schedule, Strategy};
use dist_nn::{Embedding, Linear, Lora, SwiGlu, no_grad};
use dist_transport::testing::Simulation;

use crate::common::*;
use crate::ways::*;

const WIDTH: usize = 8;
const TOKENS: usize = 11;

/// A tied embedding and head, around two blocks that pass on two tensors and an auxiliary loss.
struct Model {
    embedding: Part<Embedding>,
    blocks: Vec<Part<(Linear, SwiGlu)>>,
    head: Part<Linear>,
    dropout: f32,
    /// How often a block has run.
    runs: Arc<AtomicUsize>,
}

impl Model {
    fn new(vb: VarBuilder, units: Option<&Units>) -> candle_core::Result<Self> {
        let block = |vb: VarBuilder| {
            let layer = |inputs, outputs, name| dist_nn::linear_no_bias(inputs, outputs, vb.pp(name));
            let wide = SwiGlu::new(layer(WIDTH, 13, "gate")?, layer(WIDTH, 13, "up")?, layer(13, WIDTH, "down")?);
            Ok((dist_nn::linear(WIDTH, WIDTH, vb.pp("mix"))?, wide))
        };
        Ok(Self {
            embedding: Part::new(units, vb.pp("table"), |vb| dist_nn::embedding(TOKENS, WIDTH, vb))?,
            blocks: (0..2).map(|at| Part::new(units, vb.pp(at), block)).collect::<candle_core::Result<_>>()?,
            head: Part::new(units, vb.pp("table"), |vb| dist_nn::linear_no_bias(WIDTH, TOKENS, vb))?,
            dropout: 0.0,
            runs: Arc::default(),
        })
    }

    fn loss(&self, step: u64, rows: std::ops::Range<usize>) -> Result<Tensor> {
        let tokens = |shift| {
            Tensor::from_iter(rows.clone().map(|row| ((row * shift + step as usize) % TOKENS) as u32), &Device::Cpu)
        };
        let mut x = self.embedding.call(&tokens(1)?, Embedding::forward)?;
        let (mut memory, mut sides) = (x.tanh()?, Vec::new());
        for block in &self.blocks {
            let (runs, dropout) = (self.runs.clone(), self.dropout);
            let outputs = block.call_many(&[&x, &memory], move |(mix, wide), inputs| {
                runs.fetch_add(1, Ordering::Relaxed);
                let mixed = dist_nn::ops::dropout(&(inputs[1].apply(mix)? + &inputs[0])?.tanh()?, dropout)?;
                Ok(vec![mixed.apply(wide)?.tanh()?, mixed.sqr()?.mean_all()?, mixed.argmax(1)?, mixed])
            })?;
            (x, memory) = (outputs[0].clone(), outputs[3].clone());
            sides.push(outputs[1].clone());
        }
        let targets = tokens(3)?;
        let loss = self.head.call(&x, move |head, x| dist_nn::loss::linear_cross_entropy(x, head, &targets))?;
        Ok((loss + Tensor::stack(&sides, 0)?.sum_all()?)?)
    }
}

fn build(comm: &Communicator, source: VarBuilder, options: Options) -> Result<(Ddp, Model)> {
    Ok(Ddp::build(comm, source, options, |vb, units| Model::new(vb, Some(units)))?)
}

fn adapted(base: u64) -> VarBuilder<'static> {
    Lora::new(2, ["mix", "down"]).unwrap().adapt(seeded(base, DType::F32), seeded(9, DType::F32))
}

fn adapters(strategy: Strategy) -> Options {
    under(strategy).train_only(Lora::PARAMETERS)
}

#[test]
fn units_of_several_inputs_and_results_train_as_one_process_with_and_without_recomputation() -> Result {
    let (varmap, model) = alone(DType::F32, |vb| Model::new(vb, None))?;
    let expected = train_alone(&varmap, 0.1, 4, |step| model.loss(step, 0..6))?;
    for recompute in [false, true] {
        in_every_way(2, |comm, way| {
            let (ddp, model) = build(comm, seeded(0, DType::F32), way.options().recompute(recompute))?;
            let (weights, _) = way.train(ddp, 0.1, 4, &mut |_, step| {
                model.runs.store(0, Ordering::Relaxed);
                Ok(vec![(model.loss(step, comm.share(6))?, 3)])
            })?;
            assert_close(&weights, &expected, 1e-5, (way, recompute));
            assert_eq!(model.runs.load(Ordering::Relaxed), if recompute { 4 } else { 2 });
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn one_loss_can_be_accumulated_twice() -> Result {
    let (varmap, model) = alone(DType::F32, |vb| Model::new(vb, None))?;
    let expected = train_alone(&varmap, 0.1, 2, |step| model.loss(step, 0..6))?;
    in_every_way(2, |comm, way| {
        let (ddp, model) = build(comm, seeded(0, DType::F32), way.options().recompute(false))?;
        let twice = &mut |_: &Ddp, step| model.loss(step, comm.share(6)).map(|it| vec![(it.clone(), 5), (it, 2)]);
        assert_close(&way.train(ddp, 0.1, 2, twice)?.0, &expected, 1e-5, way);
        Ok(())
    });
    Ok(())
}

#[test]
fn dropout_differs_by_rank_and_step_and_is_the_same_in_every_way_and_after_resuming() -> Result {
    let folder = tempfile::tempdir()?;
    let run = |options: Options, last: u64, folder: &Path| {
        on_ranks(2, |comm| {
            let (mut ddp, model) = build(comm, seeded(0, DType::F32), options.clone())?;
            let (model, mut optimizer) = (Model { dropout: 0.3, ..model }, sgd(&ddp, 0.0)?);
            let (mut checkpoints, mut losses) = (Checkpoints::new(comm, folder), Vec::new());
            ddp.resume(&mut checkpoints, &mut optimizer, ())?;
            while ddp.steps() < last {
                let loss = model.loss(0, 0..6)?;
                losses.push((numbers(&loss)[0], ddp.step(&mut optimizer, &loss, 6)?.grad_norm.unwrap()));
            }
            Ok(ddp.save(&mut checkpoints, &optimizer, &()).map(|()| losses)?)
        })
    };
    let unbroken = run(Options::default(), 3, &folder.path().join("unbroken"));
    assert!(unbroken[0][0].0 != unbroken[1][0].0 && unbroken[0][0].0 != unbroken[0][1].0);
    for (at, strategy) in strategies(2).into_iter().enumerate() {
        let folder = folder.path().join(at.to_string());
        let broken = [2, 3].map(|last| run(under(strategy).recompute(at > 0), last, &folder).remove(1)).concat();
        assert_eq!(broken.len(), 3);
        assert!(broken.iter().zip(&unbroken[1]).all(|(a, b)| a.0 == b.0 && (a.1 - b.1).abs() < 1e-5), "{strategy:?}");
    }
    Ok(())
}

#[test]
fn an_evaluation_has_no_graph() {
    for strategy in strategies(2) {
        on_ranks(2, |comm| {
            let (_ddp, model) = build(comm, seeded(0, DType::F32), under(strategy))?;
            let (with, without) = (model.loss(0, 0..4)?, no_grad(|| model.loss(0, 0..4))?);
            assert_eq!((with.track_op(), without.track_op(), numbers(&with)), (true, false, numbers(&without)));
            Ok(())
        });
    }
}

#[test]
fn a_checkpoint_of_adapters_is_small_refuses_another_base_and_exports_merged() -> Result {
    for strategy in strategies(4) {
        let folder = tempfile::tempdir()?;
        let (checkpoints, file) = (folder.path().join("checkpoints"), folder.path().join("merged.safetensors"));
        let run = |comm: &Communicator, base, strategy, last| -> Result<_> {
            let (mut ddp, model) = build(comm, adapted(base), adapters(strategy))?;
            let mut optimizer = AdamW::new(ddp.parameters(), ADAM)?;
            let mut checkpoints = Checkpoints::new(comm, &checkpoints).without_frozen(true);
            ddp.resume(&mut checkpoints, &mut optimizer, ())?;
            while ddp.steps() < last {
                let rows = comm.share(12);
                ddp.step(&mut optimizer, &model.loss(ddp.steps(), rows.clone())?, rows.len())?;
            }
            ddp.save(&mut checkpoints, &optimizer, &())?;
            ddp.export(&file)?;
            Ok((ddp.trained_weights()?, numbers(&model.loss(9, 0..5)?)[0]))
        };
        let (trained, loss) = on_ranks(4, |comm| run(comm, 0, strategy, 3)).remove(0);
        assert_eq!(trained.len(), 8);
        dist_ddp::export_weights(&checkpoints, folder.path().join("saved"))?;
        assert_close(
            &candle_core::safetensors::load(folder.path().join("saved"), &Device::Cpu)?,
            &trained,
            0.0,
            strategy,
        );

        let merged = candle_core::safetensors::load(&file, &Device::Cpu)?;
        assert_eq!(merged.len(), 11);
        let plain = Model::new(VarBuilder::from_tensors(merged, DType::F32, &Device::Cpu), None)?;
        assert!((numbers(&plain.loss(9, 0..5)?)[0] - loss).abs() < 1e-5);

        for other in [Strategy::NoShard, Strategy::FullShard] {
            on_ranks(3, |comm| {
                assert_says(run(comm, 1, other, 3), "another base model: the frozen `0.down.weight`, ");
                assert_close(&run(comm, 0, other, 3)?.0, &trained, 0.0, other);
                Ok(())
            });
        }
    }
    Ok(())
}

#[test]
fn an_export_that_fails_does_so_on_every_rank() {
    on_ranks(2, |comm| {
        let (mut ddp, _) = build(comm, seeded(0, DType::F32), under(Strategy::FullShard))?;
        assert_says(ddp.export(tempfile::tempdir()?.path().join("missing/model")), "missing/model");
        Ok(ddp.barrier()?)
    });
}

#[test]
fn a_trainer_reads_a_lost_ranks_frozen_share_from_the_source() -> Result {
    let run = |ranks, keeps_source: bool| {
        let folder = tempfile::tempdir().unwrap();
        let outcomes = Simulation::new(ranks).run(|backend| -> Result<_> {
            let comm = Communicator::new(backend);
            let (mut ddp, model) = build(&comm, adapted(0), adapters(Strategy::FullShard).fault_tolerant(true))?;
            keeps_source.then(|| ddp.keep_source(adapted(0)));
            let (optimizer, mut weights) = (sgd(&ddp, 0.1)?, Weights::new());
            let checkpoints = Checkpoints::new(&comm, folder.path()).without_frozen(true);
            let mut trainer = Trainer::new(ddp, optimizer, ())?.with_checkpoints(checkpoints, 2)?;
            while let Some(_step) = trainer.step(|ddp, _, ()| match (ddp.steps(), comm.job_rank()) {
                (3, 1) => Err("lost".into()),
                (4, _) => ddp.weights().map(|it| weights = it).map(|()| Next::Stop).map_err(Into::into),
                (step, _) => {
                    let rows = ddp.comm().share(6);
                    Ok(ddp.accumulate_last(&model.loss(step, rows.clone())?, rows.len()).map(|()| Next::Step)?)
                }
            })? {}
            Ok((weights, trainer.steps_lost()))
        });
        outcomes.into_iter().next().unwrap()
    };
    let (unbroken, (weights, steps_lost)) = (run(1, true)?.0, run(3, true)?);
    assert_close(&weights, &unbroken, 1e-5, "after a loss");
    assert_eq!(steps_lost, 1);
    assert_says(run(3, false), "call Ddp::keep_source");
    Ok(())
}

#[test]
fn only_the_tensors_that_are_named_as_new_are_drawn() {
    on_ranks(2, |comm| {
        let body = random(0, "body", &[3])?;
        let pretrained = || VarBuilder::from_tensors([("body".into(), body.clone())].into(), DType::F32, &Device::Cpu);
        let build = |names: [&str; 2]| {
            let source = with_new_tensors(pretrained(), seeded(0, DType::F32), ["head.*"]);
            let get = |vb: VarBuilder| {
                names.iter().try_for_each(|name| vb.get_with_hints(3, name, candle_nn::init::ONE).map(drop))
            };
            Ddp::build(comm, source, Options::default().train_only("head.*"), |vb, _| get(vb))
        };
        assert_says(build(["bdoy", "head.w"]), "bdoy");
        let (mut ddp, ()) = build(["body", "head.w"])?;
        let weights = ddp.weights()?;
        assert_eq!((numbers(&weights["body"]), numbers(&weights["head.w"])), (numbers(&body), vec![1.0; 3]));
        assert_eq!(ddp.parameters().len(), 1);
        Ok(())
    });
}

#[test]
fn groups_follow_the_schedule_by_their_factors() {
    for strategy in strategies(2) {
        on_ranks(2, |comm| {
            let (mut ddp, [a, b]) = Ddp::build(comm, seeded(0, DType::F32), under(strategy), |vb, _| {
                Ok([vb.get(3, "a")?, vb.get(3, "b")?])
            })?;
            let mut optimizer = sgd(&ddp, 0.0)?.with_rate_factor(&ddp.parameters_where(|name, _| name == "b"), 0.25)?;
            for rate in [0.0, 4.0, 8.0, 4.0, 0.0, 0.0] {
                optimizer.set_learning_rate(Schedule::linear(8.0, 4).warmup(2).rate(ddp.steps()));
                assert_eq!(optimizer.learning_rate(), rate);
                ddp.step(&mut optimizer, &(&a + &b)?.sum_all()?, 1)?;
            }
            assert_eq!([numbers(&a), numbers(&b)], [[-16.0; 3], [-4.0; 3]]);
            Ok(())
        });
    }
}
