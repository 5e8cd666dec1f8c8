//! Ranks whose training calls wait for each other are told which calls those are, and at which lines.

use std::time::Duration;

use candle_core::{DType, Module, Tensor};
use dist_collectives::{Communicator, ReduceOp};
use dist_ddp::candle::{Ddp, TensorCollectives, Trainer, Unit, seeded};
use dist_ddp::{Checkpoints, Next, Options, Strategy};
use dist_transport::testing::Processes;

use crate::common::*;

const GATHER: &str = "a unit's gather of weights, which the others serve in `ddp.barrier()`";

/// Both ranks must fail with a report that has, for each, its call and the line that ends with that comment.
fn deadlocks(waits: [(&str, &str); 2], rank: impl FnOnce(&Communicator) -> Result) {
    // Left to itself, the test harness keeps a thread with a timer in each rank.
    let job = Processes::new(2).env("RUST_TEST_THREADS", "1").deadline(Duration::from_secs(60));
    for error in job.run(|backend| message(rank(&Communicator::new(backend)))) {
        let error = error.unwrap();
        for (rank, (call, mark)) in waits.into_iter().enumerate() {
            let line = include_str!("deadlocks.rs").lines().position(|line| line.ends_with(&format!("// {mark}")));
            let place = format!(" at {}:{}:", file!(), line.unwrap() + 1);
            let wait = error.lines().find(|wait| wait.starts_with(&format!("  rank {rank} waits"))).expect(&error);
            assert!(wait.contains(call) && wait.contains(&place), "no `{call}`{place} in {error}");
        }
    }
}

fn leave_early(comm: &Communicator, then: impl FnOnce() -> Result) -> Result {
    let Run { mut ddp, net, mut optimizer, .. } = Run::new(comm, Options::default())?;
    for step in 0..2 + comm.rank() as u64 {
        ddp.step(&mut optimizer, &net.loss(step, 0..4)?, 4)?; // step
    }
    then()
}

#[test]
fn a_rank_leaves_its_loop_early_for_another_collective() {
    deadlocks([("allreduce of 1 f64", "metric"), ("Ddp::step", "step")], |comm| {
        leave_early(comm, || Ok(comm.allreduce(&mut [0.5], ReduceOp::Mean)?)) // metric
    });
}

#[test]
fn a_rank_leaves_its_loop_early_and_waits_for_a_message() {
    deadlocks([("recv", "recv"), ("Ddp::step", "step")], |comm| {
        leave_early(comm, || Ok(comm.recv(&mut [0u8], 1)?)) // recv
    });
}

#[test]
fn rank_zero_saves_alone() {
    deadlocks([("Ddp::save", "save"), ("barrier", "after the save")], |comm| {
        let (mut run, folder) = (Run::new(comm, Options::default())?, tempfile::tempdir()?);
        run.train_to(1)?;
        if comm.rank() == 0 {
            run.ddp.save(&mut Checkpoints::new(comm, folder.path()), &run.optimizer, &0)?; // save
        }
        Ok(comm.barrier()?) // after the save
    });
}

fn sharded(comm: &Communicator) -> Result<(Ddp, Unit<Layer>, Tensor)> {
    let options = Options::default().strategy(Strategy::FullShard);
    let (ddp, unit) = Ddp::build(comm, seeded(0, DType::F32), options, |vb, units| {
        units.wrap(vb.pp("layer"), |vb| Layer::new(5, 5, vb))
    })?;
    Ok((ddp, unit, random(0, "input", &[2, 5])?))
}

#[test]
fn rank_zero_evaluates_a_sharded_model_alone() {
    deadlocks([(GATHER, "evaluation"), ("barrier", "after the evaluation")], |comm| {
        let (_ddp, unit, input) = sharded(comm)?;
        if comm.rank() == 0 {
            unit.forward(&input)?; // evaluation
        }
        Ok(comm.barrier()?) // after the evaluation
    });
}

#[test]
fn two_sharded_models_are_used_unevenly() {
    deadlocks([(GATHER, "teacher"), (GATHER, "student")], |comm| {
        let ((_first, teacher, input), (_second, student, _)) = (sharded(comm)?, sharded(comm)?);
        for _ in 0..2 - comm.rank() {
            teacher.forward(&input)?; // teacher
        }
        Ok(student.forward(&input).map(drop)?) // student
    });
}

#[test]
fn only_one_loss_depends_on_a_collective_of_tensors() {
    deadlocks([("the backward pass of allreduce_tensor", "tensors"), ("Ddp::step", "plain step")], |comm| {
        let Run { mut ddp, net, mut optimizer, .. } = Run::new(comm, Options::default())?;
        let own = net.loss(0, 0..4)?;
        let sum = comm.allreduce_tensor(&own, ReduceOp::Sum)?; // tensors
        Ok(ddp.step(&mut optimizer, [&sum, &own][comm.rank()], 4).map(drop)?) // plain step
    });
}

#[test]
fn a_call_in_a_trainers_work_has_its_own_line() {
    deadlocks([("barrier", "work"), ("Trainer::step", "trainer")], |comm| {
        let Run { ddp, net, optimizer, .. } = Run::new(comm, Options::default().fault_tolerant(true))?;
        let work = |ddp: &mut Ddp, _: &mut _, _: &mut u8| {
            if comm.rank() == 0 {
                comm.barrier()?; // work
            }
            ddp.accumulate(&net.loss(0, 0..4)?, 4)?;
            Ok(Next::Step)
        };
        Ok(Trainer::new(ddp, optimizer, 0)?.step(work).map(drop)?) // trainer
    });
}
