//! A resumed run is the unbroken one, but for what the program now asks for.

use std::path::Path;

use candle_core::{DType, Module};
use candle_nn::Optimizer;
use dist_collectives::Communicator;
use dist_ddp::candle::{AdamW, Ddp, ParamsSgd, Sgd, Trainer, seeded};
use dist_ddp::{Checkpoints, HostBuffer, Next, Options, Parameter, Replica, Sampler, Strategy};
use dist_transport::testing::Simulation;
use serde_json::{Value, json};

use crate::common::*;
use crate::ways::*;

/// Resumes with `sampler` and `lr`, and gives the examples and the learning rate of each of two more steps.
///
/// Under a trainer, each step halves the rate.
fn two_more(folder: &Path, way: Way, sampler: &Sampler, lr: f64, restart: bool) -> Result<Vec<(Vec<usize>, f64)>> {
    let run = |comm: &Communicator| -> Result<_> {
        let (mut ddp, w) = Ddp::build(comm, seeded(0, DType::F32), way.options(), |vb, _| vb.get(3, "w"))?;
        let (mut optimizer, mut seen) = (sgd(&ddp, lr)?, Vec::new());
        let (mut checkpoints, fresh) =
            (Checkpoints::new(comm, folder).restart_epoch(restart), (0u8, vec![sampler.clone()]));
        if !way.has_trainer {
            let mut state = ddp.resume(&mut checkpoints, &mut optimizer, fresh)?;
            for _ in 0..2 {
                seen.push((state.1[0].next_batch(comm), lr));
                ddp.step(&mut optimizer, &w.sum_all()?, 1)?;
            }
            return Ok(ddp.save(&mut checkpoints, &optimizer, &state).map(|()| seen)?);
        }
        let (mut trainer, mut last) = (Trainer::new(ddp, optimizer, fresh)?.with_checkpoints(checkpoints, 0)?, None);
        // Leaving by `break` saves as `Next::Stop` does.
        while seen.len() < 2 {
            trainer.step(|ddp, optimizer, state| {
                last = Some((state.1[0].next_batch(comm), optimizer.learning_rate()));
                optimizer.set_learning_rate(optimizer.learning_rate() / 2.0);
                Ok(ddp.accumulate_last(&w.sum_all()?, 1).map(|()| Next::Step)?)
            })?;
            seen.extend(last.take());
        }
        Ok(seen)
    };
    let [first, second] = on_ranks(2, |comm| Ok(run(comm))).try_into().ok().unwrap();
    Ok(first?.into_iter().zip(second?).map(|((a, rate), (b, _))| ([a, b].concat(), rate)).collect())
}

#[test]
fn what_the_program_asks_for_anew_wins_unless_examples_would_be_skipped() -> Result {
    for way in ways(2) {
        let folder = tempfile::tempdir()?;
        let more =
            |sampler: dist_ddp::Result<Sampler>, lr, restart| two_more(folder.path(), way, &sampler?, lr, restart);
        let halved = |rate: f64, times| if way.has_trainer { rate / 2f64.powi(times) } else { rate };
        more(Sampler::in_order(20, 2), 8.0, false)?;
        assert_eq!(more(Sampler::in_order(20, 2), 8.0, false)?[0], (vec![4, 5], halved(8.0, 2)), "{way:?}");
        assert_eq!(more(Sampler::in_order(20, 3), 3.0, false)?[0], (vec![8, 9, 10], 3.0), "{way:?}");
        // Examples that are added after those that have been dealt skip none.
        assert_eq!(more(Sampler::in_order(30, 3), 3.0, false)?[1], (vec![17, 18, 19], halved(3.0, 3)), "{way:?}");
        let refusal = message(more(Sampler::in_order(10, 3), 3.0, false));
        let parts = ["30 examples in batches of 3", "asks for 10 examples", "Checkpoints::restart_epoch"];
        assert!(parts.iter().all(|part| refusal.contains(part)), "{refusal}");
        assert_says(more(Sampler::new(30, 3, 1), 3.0, false), "with the seed 1, which would skip");
        assert_eq!(more(Sampler::in_order(6, 3), 3.0, true)?[0].0, [0, 1, 2]);
        // At the end of an epoch, anything may follow.
        assert_eq!(more(Sampler::in_order(4, 2), 3.0, false)?[0].0, [0, 1]);
    }
    Ok(())
}

#[test]
fn a_trainer_over_bare_buffers_saves_no_learning_rate() -> Result {
    let folder = tempfile::tempdir()?;
    on_ranks(2, |comm| {
        let parameters = vec![Parameter::new("w", &[3], HostBuffer::from(vec![0f32; 3]))];
        let replica = Replica::new(comm, parameters, Options::default().fault_tolerant(true))?;
        let trainer = dist_ddp::Trainer::new(replica, (0u8, [Sampler::in_order(20, 2)?]), &[], |_, _| Ok(()))?;
        Ok(trainer.with_checkpoints(Checkpoints::new(comm, folder.path()), 0)?.step(|_, _| Ok(Next::Stop))?)
    });
    let way = Way { strategy: Strategy::NoShard, has_trainer: true };
    assert_eq!(two_more(folder.path(), way, &Sampler::in_order(20, 2)?, 0.5, false)?[0].1, 0.5);
    Ok(())
}

#[test]
fn a_rank_that_drops_its_trainer_alone_hands_its_part_over() -> Result {
    let expected = Alone::after(4)?;
    for strategy in strategies(4) {
        on_ranks(4, |comm| {
            let Run { ddp, net, optimizer, .. } = Run::new(comm, under(strategy).fault_tolerant(true))?;
            let mut trainer = Trainer::new(ddp, optimizer, ())?;
            while let Some(_step) = trainer.step(|ddp, _, ()| {
                if ddp.steps() == 4 {
                    assert_close(&ddp.weights()?, &expected, 1e-5, strategy);
                    return Ok(Next::Stop);
                }
                let rows = ddp.comm().share(14);
                Ok(ddp.accumulate_last(&net.loss(ddp.steps(), rows.clone())?, rows.len()).map(|()| Next::Step)?)
            })? {
                if (comm.job_rank(), trainer.ddp().steps()) == (0, 2) {
                    return Ok(());
                }
            }
            assert_eq!((trainer.ddp().steps(), trainer.ranks_lost()), (4, &[][..]));
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn a_joiner_with_other_optimizer_settings_or_another_sampler_fails_alone() {
    let joiner = |weight_decay: f64, examples: usize| {
        let mut outcomes = Simulation::new(2).join(0, 60..61).run(|backend| -> Result {
            let (comm, options) = (Communicator::new(backend), Options::default().fault_tolerant(true));
            let (weight_decay, examples) = if comm.job_rank() == 2 { (weight_decay, examples) } else { (0.0, 10) };
            let (ddp, _) = Ddp::build(&comm, seeded(0, DType::F32), options, |vb, _| vb.get(3, "w"))?;
            let optimizer = Sgd::new(ddp.parameters(), ParamsSgd { weight_decay, ..Default::default() })?;
            let mut trainer = Trainer::new(ddp, optimizer, Sampler::in_order(examples, 2)?)?;
            let until_it_is_gone = |ddp: &mut Ddp, _: &mut Sgd, _: &mut Sampler| {
                Ok(if ddp.comm().membership().generation < 2 { Next::Step } else { Next::Stop })
            };
            while trainer.step(until_it_is_gone)?.is_some() {}
            Ok(())
        });
        let message = message(outcomes.pop().unwrap());
        outcomes.into_iter().for_each(Result::unwrap);
        message
    };
    assert!(joiner(0.5, 10).contains("the optimizer's `weight_decay` for `w`: rank 2 has 0.5, but rank 0 has 0"));
    assert!(joiner(0.0, 11).contains("the Sampler in the state: rank 2 has 11 examples"));
}

#[test]
fn each_rank_gets_its_own_state_back_or_hears_why_it_cannot() -> Result {
    let folder = tempfile::tempdir()?;
    on_ranks(3, |comm| {
        let (mut run, own) =
            (Run::new(comm, Options::default())?, (Sampler::new(9, 3, comm.rank() as u64)?, u128::MAX));
        let mut checkpoints = Checkpoints::new(comm, folder.path()).state_of_rank(0);
        run.ddp.save(&mut checkpoints, &run.optimizer, &own)?;
        assert_eq!(run.ddp.load(&mut checkpoints, &mut run.optimizer)?, Some(own));
        Ok(())
    });
    on_ranks(2, |comm| {
        let Run { mut ddp, mut optimizer, .. } = Run::new(comm, Options::default())?;
        let state_of = |rank: usize| Sampler::new(9, 3, rank as u64).map(|sampler| (sampler, u128::MAX));
        let checkpoints = || Checkpoints::new(comm, folder.path());
        let refusal = "each of its 3 ranks saved a state of its own, and this job has 2";
        assert_says(ddp.resume(&mut checkpoints(), &mut optimizer, state_of(0)?), refusal);
        assert_says(ddp.load::<(Sampler, u128)>(&mut checkpoints(), &mut optimizer), refusal);
        assert_says(
            ddp.load::<(Sampler, u128)>(&mut checkpoints().state_of_rank(3), &mut optimizer),
            "names rank 3, but 3 ranks saved it",
        );

        let chosen = comm.rank() + 1;
        let mut checkpoints = checkpoints().state_of_rank(chosen);
        assert_eq!(ddp.load(&mut checkpoints, &mut optimizer)?, Some(state_of(chosen)?));
        assert_eq!(ddp.resume(&mut checkpoints, &mut optimizer, state_of(chosen)?)?, state_of(chosen)?);
        Ok(())
    });
    Ok(())
}

#[test]
fn a_rank_that_has_joined_is_not_saved_with_anothers_state() -> Result {
    let folder = tempfile::tempdir()?;
    on_ranks(2, |comm| {
        let (Run { mut ddp, mut optimizer, .. }, mut checkpoints) =
            (Run::new(comm, Options::default())?, Checkpoints::new(comm, folder.path()));
        let file = ddp.resume(&mut checkpoints, &mut optimizer, format!("part-{}", comm.rank()))?;
        let outcome =
            if comm.rank() == 0 { ddp.save(&mut checkpoints, &optimizer, &file) } else { ddp.join(&mut optimizer) };
        assert_says(outcome, "rank 1 is in `join` without its");
        Ok(())
    });
    Ok(())
}

#[test]
fn an_export_waits_for_the_end_of_a_trainer_that_was_left_and_a_last_save_that_fails_panics() -> Result {
    for fails in [false, true] {
        let parent = tempfile::tempdir()?;
        let (folder, file) = (parent.path().join("run"), parent.path().join("weights"));
        on_ranks(1, |comm| {
            let (ddp, w) =
                Ddp::build(comm, seeded(0, DType::F32), Options::default().fault_tolerant(true), |vb, _| {
                    vb.get(1, "w")
                })?;
            let optimizer = sgd(&ddp, 1.0)?;
            let mut trainer = Trainer::new(ddp, optimizer, ())?.with_checkpoints(Checkpoints::new(comm, &folder), 2)?;
            for step in 1..=3 {
                trainer.step(|ddp, _, ()| Ok(ddp.accumulate_last(&w.sum_all()?, 1).map(|()| Next::Step)?))?;
                assert_eq!(dist_ddp::export_weights(&folder, &file).is_ok(), step == 2);
            }
            if fails {
                std::fs::remove_dir_all(&folder).and_then(|()| std::fs::write(&folder, ""))?;
            }
            assert_eq!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(trainer))).is_err(), fails);
            Ok(())
        });
        if !fails {
            dist_ddp::export_weights(&folder, &file)?;
            assert_eq!(numbers(&candle_core::safetensors::load(&file, &candle_core::Device::Cpu)?["w"]), [-3.0]);
        }
    }
    Ok(())
}

#[test]
fn a_state_that_is_saved_loads_however_deep_it_is() -> Result {
    let folder = tempfile::tempdir()?;
    on_ranks(1, |comm| {
        let (mut run, mut checkpoints) = (Run::new(comm, Options::default())?, Checkpoints::new(comm, folder.path()));
        let nested = |depth| (0..depth).fold(json!(1), |inner, _| json!([inner]));
        for depth in [126, 127] {
            run.ddp.save(&mut checkpoints, &run.optimizer, &nested(depth))?;
            assert_eq!(run.ddp.resume(&mut checkpoints, &mut run.optimizer, Value::Null)?, nested(depth));
        }
        assert_says(run.ddp.save(&mut checkpoints, &run.optimizer, &nested(128)), "nested more than 127 deep");
        Ok(())
    });
    Ok(())
}

/// The run whose checkpoint after step 3 is the sample of format 2. It has all that format 1 could not hold.
fn run_of_version_2(folder: &Path, resumes: bool, last_step: u64) -> Vec<(Weights, (Sampler, usize))> {
    let hook = dist_ddp::Hook::DiLoCo { period: 3, learning_rate: 0.7, momentum: 0.9 };
    on_ranks(2, |comm| {
        let (mut ddp, layer) =
            Ddp::build(comm, seeded(0, DType::F16), Options::default().hook(hook), |vb, _| Layer::new(3, 2, vb))?;
        let (mut optimizer, mut checkpoints) = (AdamW::new(ddp.parameters(), ADAM)?, Checkpoints::new(comm, folder));
        let mut state = ddp.resume(&mut checkpoints, &mut optimizer, (Sampler::new(20, 4, 1)?, 0))?;
        assert_eq!(ddp.steps(), if resumes { 3 } else { 0 });
        while ddp.steps() < last_step {
            let first = state.0.next_batch(comm)[0];
            state.1 += first;
            let loss = layer.forward(&rows(0, first..first + 2, 3)?.to_dtype(DType::F16)?)?.sqr()?.mean_all()?;
            ddp.step(&mut optimizer, &loss, 2)?;
        }
        if !resumes {
            ddp.save(&mut checkpoints, &optimizer, &state)?;
        }
        Ok((ddp.weights()?, state))
    })
}

#[test]
fn the_sample_of_version_2_still_resumes() -> Result {
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/checkpoint-v2");
    if let Some(folder) = std::env::var_os("MAKE_SAMPLE") {
        run_of_version_2(folder.as_ref(), false, 3);
    }
    let unbroken = run_of_version_2(tempfile::tempdir()?.path(), false, 9);
    for ((weights, state), (expected, expected_state)) in run_of_version_2(&sample, true, 9).iter().zip(&unbroken) {
        assert_close(weights, expected, 1e-3, ());
        assert_eq!(state, expected_state);
    }
    assert_ne!(unbroken[0].1.1, unbroken[1].1.1);
    Ok(())
}
