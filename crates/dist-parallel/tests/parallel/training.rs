//! Every layout takes the steps of one rank, saves for any other, and outlives a lost rank where a copy is left.

use std::panic::{self, AssertUnwindSafe};
use std::path::Path;

use candle_core::{DType, Device};
use dist_ddp::candle::Trainer;
use dist_ddp::{Checkpoints, Ending, Next, Strategy};
use dist_parallel::Pipeline;

use crate::model::*;

fn compare(one: Case, cases: impl IntoIterator<Item = (usize, Case)>) {
    let expected = simulate(1, |comm| one.train(&comm, 3).unwrap()).remove(0);
    assert!(expected.steps[0].grad_norm.unwrap() > 0.5, "the gradient is not clipped");
    for (ranks, case) in cases {
        let case = Case { dtype: one.dtype, has_lora: one.has_lora, ..case };
        simulate(ranks, |comm| case.train(&comm, 3).unwrap().assert_like(&expected, &case));
    }
}

fn sharded(case: Case, strategy: Strategy) -> Case {
    case.with(|options| options.strategy(strategy))
}

#[test]
fn tensor_ranks_take_the_steps_of_one() {
    let recomputing = Case::new(3, 1).with(|options| options.recompute(true));
    let cases = [
        (2, Case::new(2, 1)),
        (3, recomputing),
        (4, Case::new(4, 1)),
        (4, sharded(Case::new(2, 1), Strategy::ShardGradOp)),
    ];
    compare(Case::new(1, 1), cases);
    compare(Case { dtype: DType::F64, ..Case::new(1, 1) }, [(2, Case::new(2, 1))]);
}

#[test]
fn pipelines_take_the_steps_of_one() {
    let gpipe = Case { pipeline: Pipeline::GPipe, ..Case::new(1, 3) };
    let interleaved = [(1, 3), (2, 4), (2, 5)].map(|(ranks, stages)| (ranks, Case { stages, ..Case::new(1, ranks) }));
    compare(Case::new(1, 1), [(2, Case::new(1, 2)), (3, gpipe)].into_iter().chain(interleaved));
}

/// The copies have different numbers of micro-batches, and in the evaluation some have none.
#[test]
fn both_combine_with_every_strategy() {
    let strategies = [Strategy::NoShard, Strategy::ShardGradOp, Strategy::FullShard];
    let hybrid = sharded(Case::new(1, 2), Strategy::HybridShard { group_size: 2 });
    compare(Case::new(1, 1), strategies.map(|it| (8, sharded(Case::new(2, 2), it))).into_iter().chain([(8, hybrid)]));
}

#[test]
fn adapters_are_split_with_their_layers() {
    let cases = [(4, Case::new(2, 2)), (6, sharded(Case::new(3, 1), Strategy::FullShard))];
    compare(Case { has_lora: true, ..Case::new(1, 1) }, cases);
}

#[test]
fn a_step_that_is_not_finite_in_one_stage_of_one_copy_is_skipped_by_all() {
    simulate(8, |comm| {
        let (mut ddp, mut optimizer, model) = Case::new(2, 2).build(&comm).unwrap();
        let (before, factor) = (ddp.weights().unwrap(), if comm.rank() < 4 { 1.0 } else { f64::INFINITY });
        let forward = |stage, example: &usize, arrived| {
            let outputs = model.forward(stage, *example, arrived)?;
            Ok(if stage == 1 { vec![(&outputs[0] * factor)?] } else { outputs })
        };
        Pipeline::default().accumulate(&mut ddp, &micro_batches([3]), forward).unwrap();
        assert!(ddp.finish_step(&mut optimizer).unwrap().skipped);
        assert_same_weights(&ddp.weights().unwrap(), &before);
    });
}

/// Takes one step from the checkpoint in `folder`, saves, exports, and gives the step's loss.
fn one_more_step(ranks: usize, case: &Case, folder: &Path) -> f64 {
    let losses = simulate(ranks, |comm| {
        let (mut ddp, mut optimizer, model) = case.build(&comm).unwrap();
        let mut checkpoints = Checkpoints::new(&comm, folder.join("saved")).without_frozen(true);
        let mut sampler = ddp.resume(&mut checkpoints, &mut optimizer, sampler()).unwrap();
        case.accumulate(&mut ddp, &model, &mut sampler).unwrap();
        let step = ddp.finish_step(&mut optimizer).unwrap();
        ddp.save(&mut checkpoints, &optimizer, &sampler).unwrap();
        assert!(ddp.export(folder.join("no folder/file")).is_err());
        ddp.export(folder.join("exported")).map(|()| step.loss).unwrap()
    });
    losses[0]
}

#[test]
fn a_checkpoint_resumes_under_any_other_layout_and_exports_whole() {
    for has_lora in [false, true] {
        let (folder, unbroken) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let layouts = [
            (8, sharded(Case::new(2, 2), Strategy::FullShard)),
            (3, Case::new(3, 1)),
            (1, Case::new(1, 1)),
            (6, Case::new(2, 3)),
        ];
        for (ranks, case) in layouts {
            let expected = one_more_step(1, &Case { has_lora, ..Case::new(1, 1) }, unbroken.path());
            assert_near(one_more_step(ranks, &Case { has_lora, ..case }, folder.path()), expected, ranks);
        }
        let load = |folder: &Path| candle_core::safetensors::load(folder.join("exported"), &Device::Cpu).unwrap();
        assert_same_weights(&load(folder.path()), &load(unbroken.path()));
        if !has_lora {
            dist_ddp::export_weights(folder.path().join("saved"), folder.path().join("exported")).unwrap();
            assert_same_weights(&load(folder.path()), &load(unbroken.path()));
        }
    }
}

/// Each rank's last loss and ending, where `victim` is lost `at_once`, or in the middle of the third of four steps.
fn lose(ranks: usize, case: Case, victim: usize, at_once: bool) -> Vec<Option<Result<(f64, Ending), String>>> {
    let case = case.with(|options| options.fault_tolerant(true));
    simulate(ranks, |comm| {
        let run = AssertUnwindSafe(|| {
            let (comm, mut loss) = (comm, f64::NAN);
            if at_once && comm.rank() == victim {
                panic::resume_unwind(Box::new(()));
            }
            let (ddp, optimizer, model) = case.build(&comm)?;
            let mut trainer = Trainer::new(ddp, optimizer, sampler())?;
            while let Some(step) = trainer.step(|ddp, _, sampler| {
                let (is_due, batches) =
                    (ddp.steps() == 2 && comm.rank() == victim, micro_batches(sampler.next_batch(&comm)));
                if ddp.steps() == 4 {
                    return Ok(Next::Stop);
                }
                Pipeline::default().accumulate(ddp, &batches, |stage, example, arrived| {
                    match is_due && *example == batches[1].0 {
                        true => panic::resume_unwind(Box::new(())),
                        false => model.forward(stage, *example, arrived),
                    }
                })?;
                Ok(Next::Step)
            })? {
                loss = step.loss;
            }
            Ok::<_, dist_ddp::DdpError>((loss, trainer.ending().unwrap()))
        });
        panic::catch_unwind(run).ok().map(|outcome| outcome.map_err(|error| error.to_string()))
    })
}

#[test]
fn after_a_loss_the_whole_copies_go_on_and_without_one_the_lost_rank_is_named() {
    let expected = simulate(1, |comm| Case::new(1, 1).train(&comm, 4).unwrap().steps[3].loss)[0];
    for at_once in [false, true] {
        let ends = lose(8, Case::new(2, 2), 2, at_once);
        let stopped = Vec::from_iter(
            ends.iter().flatten().map(|end| end.clone().unwrap()).filter(|end| end.1 == Ending::Stopped),
        );
        assert_eq!(stopped.len(), 4);
        stopped.iter().for_each(|(loss, _)| assert_near(*loss, expected, &ends));
        for end in lose(4, Case::new(2, 2), 3, at_once).into_iter().flatten() {
            assert!(
                end.as_ref()
                    .unwrap_err()
                    .starts_with("no rank is left for a part of the model after the loss of rank 3"),
                "{end:?}"
            );
        }
    }
}
