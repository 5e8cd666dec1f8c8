//! Saving on some ranks, and carrying on with others.

use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
use candle_nn::Optimizer;
use dist_ddp::candle::{AdamW, Ddp, ParamsSgd, Sgd, seeded};
use dist_ddp::{Checkpoints, Hook, Options, Sampler, Strategy, export_weights};

use crate::common::*;

pub(crate) fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = folder.read_dir().unwrap().map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.retain(|name| !name.starts_with(".dist-lock-"));
    names.sort();
    names
}

impl Run {
    pub(crate) fn save(&mut self, checkpoints: &mut Checkpoints) -> dist_ddp::Result<()> {
        self.ddp.save(checkpoints, &self.optimizer, &())
    }

    pub(crate) fn load(&mut self, folder: &Path) -> dist_ddp::Result<Option<()>> {
        self.ddp.load(&mut Checkpoints::new(&self.comm, folder), &mut self.optimizer)
    }
}

/// The bytes of all that a run would save, as one rank writes them.
fn saved_again_by_one_rank(from: &Path) -> Result<Vec<u8>> {
    let to = tempfile::tempdir()?;
    on_ranks(1, |comm| {
        let mut run = Run::new(comm, Options::default())?;
        run.load(from)?.unwrap();
        Ok(run.save(&mut Checkpoints::new(comm, to.path()))?)
    });
    let files = ["manifest.json", "rank-0.safetensors"].map(|file| to.path().join("000001-step-3").join(file));
    Ok([std::fs::read(&files[0])?, std::fs::read(&files[1])?].concat())
}

#[test]
fn a_checkpoint_from_4_ranks_loads_on_1_3_and_7_under_any_strategy_bit_for_bit() -> Result {
    let unbroken = Alone::after(5)?;
    for saver in strategies(4) {
        let first = tempfile::tempdir()?;
        let saved = on_ranks(4, |comm| {
            let mut run = Run::new(comm, under(saver))?;
            run.train_to(3)?;
            run.save(&mut Checkpoints::new(comm, first.path()))?;
            Ok(run.ddp.weights()?)
        });
        let everything = saved_again_by_one_rank(first.path())?;
        for (ranks, loader) in [1, 3, 7].into_iter().flat_map(|ranks| strategies(ranks).map(|s| (ranks, s))) {
            let (second, case) = (tempfile::tempdir()?, (saver, ranks, loader));
            on_ranks(ranks, |comm| {
                let mut run = Run::new(comm, under(loader))?;
                run.load(first.path())?.unwrap();
                assert_close(&run.ddp.weights()?, &saved[0], 0.0, case);
                run.save(&mut Checkpoints::new(comm, second.path()))?;
                run.train_to(5)?;
                assert_close(&run.ddp.weights()?, &unbroken, 1e-5, case);
                Ok(())
            });
            assert!(saved_again_by_one_rank(second.path())? == everything, "{case:?}");
        }
    }
    Ok(())
}

#[test]
fn a_resumed_run_is_the_unbroken_run_to_the_bit() -> Result {
    let diloco = Hook::DiLoCo { period: 3, learning_rate: 0.7, momentum: 0.9 };
    let hooks = [diloco, Hook::LocalSgd { period: 2 }, Hook::PowerSgd { matrix_rank: 1, warm_up: 1 }];
    let cases = strategies(4).map(under).into_iter().chain(hooks.map(|hook| Options::default().hook(hook)));
    for (options, dtype) in cases.flat_map(|options| [(options.clone(), DType::F32), (options, DType::F16)]) {
        let (folder, other) = (tempfile::tempdir()?, tempfile::tempdir()?);
        let train = |folder: &Path, last_step, resumes| {
            on_ranks(4, |comm| {
                let (mut ddp, layer) = Ddp::build(comm, seeded(0, dtype), options.clone(), |vb, units| {
                    units.wrap(vb, |vb| Layer::new(5, 6, vb))
                })?;
                let mut optimizer =
                    Sgd::new(ddp.parameters(), ParamsSgd { lr: 0.01, momentum: 0.9, ..Default::default() })?;
                let mut checkpoints = Checkpoints::new(comm, folder);
                let mut sampler = ddp.resume(&mut checkpoints, &mut optimizer, Sampler::new(20, 7, 0)?)?;
                assert_eq!(ddp.steps(), if resumes { 3 } else { 0 });
                while ddp.steps() < last_step {
                    let rows: Vec<_> = sampler.next_batch(comm).into_iter().map(|row| row as u32).collect();
                    let x = random(0, "input", &[20, 5])?.index_select(&Tensor::new(&rows[..], &Device::Cpu)?, 0)?;
                    ddp.step(&mut optimizer, &x.to_dtype(dtype)?.apply(&layer)?.sqr()?.mean_all()?, rows.len())?;
                    if ddp.steps() % 3 == 0 {
                        ddp.save(&mut checkpoints, &optimizer, &sampler)?;
                    }
                }
                Ok(ddp.weights()?)
            })
        };
        let (unbroken, _) = (train(other.path(), 9, false), train(folder.path(), 3, false));
        assert_close(&train(folder.path(), 9, true)[3], &unbroken[3], 0.0, (&options, dtype));
    }
    Ok(())
}

#[test]
fn saves_in_the_background_hold_their_own_step_and_only_the_last_are_kept() -> Result {
    let parent = tempfile::tempdir()?;
    let folder = parent.path().join("not/there yet");
    on_ranks(3, |comm| {
        let mut run = Run::new(comm, under(Strategy::FullShard))?;
        assert_eq!(run.load(&folder)?, None);
        let mut checkpoints = Checkpoints::new(comm, &folder).in_background(true).keep_last(2);
        for step in 1..=4 {
            run.train_to(step)?;
            run.save(&mut checkpoints)?;
        }
        run.train_to(6)?;
        checkpoints.wait()?;
        assert_eq!(names_in(&folder), ["000003-step-3", "000004-step-4"]);
        for (from, step) in [(folder.clone(), 4), (folder.join("000003-step-3"), 3)] {
            run.load(&from)?.unwrap();
            assert_eq!(run.ddp.steps(), step);
            assert_close(&run.ddp.weights()?, &Alone::after(step)?, 1e-5, step);
        }
        assert_says(run.save(&mut Checkpoints::new(comm, folder.join("000003-step-3"))), "is one checkpoint");
        Ok(())
    });
    Ok(())
}

#[test]
fn the_users_state_comes_back_exactly_or_is_refused_when_it_is_saved() -> Result {
    let folder = tempfile::tempdir()?;
    on_ranks(2, |comm| {
        let Run { mut ddp, mut optimizer, net, .. } = Run::new(comm, Options::default())?;
        let mut checkpoints = Checkpoints::new(comm, folder.path());
        assert_says(ddp.save(&mut checkpoints, &optimizer, &Some(f64::INFINITY)), "NaN or infinity");
        let state = (0.1 + 0.2, 1.0715660391465826e-75, u64::MAX, "é\r\n".to_owned());
        ddp.save(&mut checkpoints, &optimizer, &state)?;
        assert_eq!(ddp.load(&mut checkpoints, &mut optimizer)?, Some(state));
        assert_says(ddp.load::<Sampler>(&mut checkpoints, &mut optimizer), "its state is of another type");
        if comm.rank() == 1 {
            ddp.accumulate(&net.loss(0, 0..1)?, 1)?;
        }
        assert_says(ddp.save(&mut checkpoints, &optimizer, &()), "half accumulated");
        Ok(())
    });
    Ok(())
}

#[test]
fn a_checkpoint_of_another_model_or_optimizer_is_refused_by_name() -> Result {
    let folder = tempfile::tempdir()?;
    on_ranks(2, |comm| {
        let build = |tensors: &[(&str, usize)], dtype| -> Result<Ddp> {
            let get_all =
                |vb: candle_nn::VarBuilder| tensors.iter().try_for_each(|&(name, len)| vb.get(len, name).map(drop));
            Ok(Ddp::build(comm, seeded(0, dtype), Options::default(), |vb, _| get_all(vb))?.0)
        };
        let (mut checkpoints, mut stateless) = (Checkpoints::new(comm, folder.path()), candle_nn::SGD::empty(0.1)?);
        let mut ddp = build(&[("a", 2), ("b", 3)], DType::F32)?;
        ddp.save(&mut checkpoints, &stateless, &())?;
        let cases = [
            (&[("a", 2), ("b", 4)][..], DType::F32, "its `model/b` is f32 [3], but this run needs f32 [4]"),
            (&[("a", 2), ("b", 3)], DType::F16, "its `model/a` is f32 [2], but this run needs f16 [2]"),
            (&[("a", 2), ("b", 3), ("c", 1)], DType::F32, "it has no `model/c`"),
            (&[("a", 2)], DType::F32, "it has a parameter `b`"),
        ];
        for (tensors, dtype, expected) in cases {
            assert_says(build(tensors, dtype)?.load::<()>(&mut checkpoints, &mut stateless), expected);
        }
        let mut adam = AdamW::new(ddp.parameters(), ADAM)?;
        assert_says(ddp.load::<()>(&mut checkpoints, &mut adam), "it has no `optimizer/exp_avg/a`");
        ddp.save(&mut checkpoints, &adam, &())?;
        assert_says(ddp.load::<()>(&mut checkpoints, &mut stateless), "`optimizer/exp_avg/a`, which this optimizer");
        let mut mistyped = Checkpoints::new(comm, folder.path().join("000009-step-9"));
        assert_says(ddp.load::<()>(&mut mistyped, &mut adam), "000009-step-9/manifest.json");
        Ok(())
    });
    Ok(())
}

#[test]
fn an_export_is_one_file_that_candle_loads_with_every_name_and_type() -> Result {
    let folder = tempfile::tempdir()?;
    let (file, mut weights) = (folder.path().join("model.safetensors"), Weights::new());
    assert_says(export_weights(folder.path(), &file), "it has no checkpoint");
    let tensors = [("large", &[700, 400][..], DType::F32), ("odd", &[3], DType::BF16), ("scalar", &[], DType::F64)];
    for (name, shape, dtype) in
        tensors.into_iter().chain([("count", &[5][..], DType::U8), ("empty", &[0, 2], DType::F32)])
    {
        weights.insert(name.into(), (random(0, name, shape)? * 100.0)?.abs()?.to_dtype(dtype)?);
    }
    on_ranks(3, |comm| {
        let varmap = varmap_of(&weights)?;
        let twin = varmap.data().lock().unwrap()["odd"].clone();
        varmap.data().lock().unwrap().insert("twin".into(), twin);
        let mut ddp = Ddp::with_options(comm, &varmap, under(Strategy::ShardGradOp))?;
        let optimizer = AdamW::new(ddp.parameters(), ADAM)?;
        Ok(ddp.save(&mut Checkpoints::new(comm, folder.path()), &optimizer, &())?)
    });
    export_weights(folder.path(), &file)?;
    weights.insert("twin".into(), weights["odd"].clone());
    assert_close(&candle_core::safetensors::load(&file, &Device::Cpu)?, &weights, 0.0, ());
    assert_eq!(names_in(folder.path()), ["000001-step-0", "model.safetensors"]);
    Ok(())
}

pub(crate) fn sample_of_version_1() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/checkpoint-v1")
}

/// The sample was saved by two ranks under `FullShard`, after three steps and three batches of its sampler.
#[test]
fn the_sample_of_version_1_still_resumes() -> Result {
    let unbroken = Alone::after(5)?;
    on_ranks(1, |comm| {
        let mut run = Run::new(comm, Options::default())?;
        let mut checkpoints = Checkpoints::new(comm, sample_of_version_1());
        let mut sampler: Sampler = run.ddp.load(&mut checkpoints, &mut run.optimizer)?.unwrap();
        assert_eq!(sampler.next_batch(comm), [3, 52, 93, 92]);
        run.train_to(5)?;
        assert_close(&run.ddp.weights()?, &unbroken, 1e-5, ());
        Ok(())
    });
    Ok(())
}
