//! What would be wrong in silence is an error that names the cause.

use candle_core::{DType, Device, Module, Result, Tensor};
use dist_collectives::Communicator;
use dist_ddp::candle::{Ddp, seeded};
use dist_ddp::{Hook, Options};
use dist_nn::{Optimizer, SGD, VarBuilder, VarMap};
use dist_parallel::{ColumnLinear, Pipeline, RowLinear, TensorGroup};

use crate::model::*;

#[track_caller]
fn assert_refused<T>(ranks: usize, expected: &str, rank: impl Fn(&Communicator) -> dist_ddp::Result<T> + Sync) {
    let errors = simulate(ranks, |comm| rank(&comm).err().map(|error| error.to_string()));
    assert!(
        errors.iter().all(Option::is_some) && errors.iter().flatten().any(|it| it.contains(expected)),
        "{errors:?}"
    );
}

#[test]
fn a_layout_that_cannot_work_is_refused_at_once() {
    assert_refused(4, "nearest layout is tensor 4 and pipeline 1", |comm| Case::new(3, 1).build(comm));
    assert_refused(8, "`0.gate.weight` has the shape [7, 10]", |comm| Case::new(8, 1).build(comm));
    assert_refused(3, "the model has 2: name more", |comm| Case { stages: 2, ..Case::new(1, 3) }.build(comm));
    assert_refused(2, "does not work with tensor", |comm| {
        Case::new(2, 1).with(|it| it.hook(Hook::LocalSgd { period: 2 })).build(comm)
    });
    assert_refused(2, "that Ddp::build makes", |comm| {
        Ddp::with_options(comm, &VarMap::new(), Options::default().tensor(2))
    });
}

#[test]
fn the_ranks_of_a_copy_must_have_the_same_examples() {
    let step = |comm: &Communicator, case: Case, examples: &[usize]| {
        let (mut ddp, mut optimizer, model) = case.build(comm)?;
        let forward = |stage, example: &usize, arrived| model.forward(stage, *example, arrived);
        Pipeline::default().accumulate(&mut ddp, &micro_batches(examples.iter().copied()), forward)?;
        ddp.finish_step(&mut optimizer)
    };
    assert_refused(2, "differ in their tokens", |comm| step(comm, Case::new(2, 1), &[1 + 6 * comm.rank()]));
    assert_refused(2, "number 0 of 1, of weight 2", |comm| step(comm, Case::new(1, 2), &[1, 2][..=comm.rank()]));
    assert_refused(2, "which another rank holds", |comm| {
        Ok(Case::new(1, 2).build(comm)?.2.forward(1 - comm.rank(), 0, vec![])?)
    });
}

/// One step of two split layers, with whatever `loss` does with them and a whole weight.
fn step(comm: &Communicator, loss: impl Fn(Tensor, &RowLinear, &Tensor) -> Result<Tensor>) -> dist_ddp::Result<()> {
    let layers = |vb: VarBuilder, units: &dist_ddp::candle::Units| {
        let group = TensorGroup::of(units);
        let gain = vb.get_with_hints(1, "gain", dist_nn::Init::Const(2.0))?;
        Ok((
            ColumnLinear::new(&group, 3, 6, true, vb.pp("up"))?,
            RowLinear::new(&group, 6, 1, true, vb.pp("down"))?,
            gain,
        ))
    };
    let (mut ddp, (up, down, gain)) =
        Ddp::build(comm, seeded(0, DType::F32), Options::default().tensor(2).allow_unused(true), layers)?;
    let loss = loss(up.forward(&Tensor::ones((2, 3), DType::F32, &Device::Cpu)?)?, &down, &gain)?.sqr()?.mean_all()?;
    ddp.step(&mut SGD::new(ddp.parameters(), 0.1)?, &loss, 2).map(drop)
}

#[test]
fn a_split_tensor_that_is_taken_for_a_whole_one_is_found() {
    simulate(2, |comm| step(&comm, |split, down, gain| split.apply(down)?.broadcast_mul(gain)).unwrap());
    assert_refused(2, "`gain` is whole on each", |comm| {
        step(comm, |split, down, gain| split.broadcast_mul(gain)?.apply(down))
    });
    assert_refused(2, "ranks disagree on the loss", |comm| step(comm, |split, _, _| Ok(split)));
}
