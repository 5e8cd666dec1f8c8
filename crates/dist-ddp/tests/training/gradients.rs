//! Gradients that leave a unit by the side, cross ranks, or strain `f16`, are those of one process.

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use candle_core::{DType, Module, Tensor};
use candle_nn::{Init, VarBuilder};
use dist_collectives::{Communicator, ReduceOp};
use dist_ddp::candle::{Ddp, TensorCollectives, Units, seeded};
use dist_ddp::{Hook, Options, Strategy};

use crate::common::*;
use crate::ways::*;

type Cell = Arc<Mutex<Vec<Tensor>>>;

#[derive(Clone, Copy, Debug)]
enum SideDoor {
    /// Each layer adds a loss on its activations.
    Activations,
    /// Each adds a loss on its weights alone, and the last one's result is dropped.
    Weights,
    /// The first one's activations skip the second, and go into the third.
    Skip,
}

struct Layers([Part<Layer>; 3], Cell);

impl Layers {
    fn new(vb: VarBuilder, units: Option<&Units>) -> candle_core::Result<Self> {
        let [a, b, c] = ["a", "b", "c"].map(|name| Part::new(units, vb.pp(name), |vb| Layer::new(5, 5, vb)));
        Ok(Self([a?, b?, c?], Cell::default()))
    }

    fn loss(&self, door: SideDoor, step: u64, range: Range<usize>) -> Result<Tensor> {
        let mut outputs = vec![rows(step, range, 5)?];
        for (index, layer) in self.0.iter().enumerate() {
            let (cell, mut input) = (self.1.clone(), outputs[index].clone());
            if let (SideDoor::Skip, 2) = (door, index) {
                input = (input + &cell.lock().unwrap()[0])?;
            }
            outputs.push(layer.call(&input, move |layer, x| {
                let hidden = x.apply(&layer.0)?;
                cell.lock().unwrap().push(match door {
                    SideDoor::Activations => (hidden.sqr()?.mean_all()? * 3.0)?,
                    SideDoor::Weights => layer.0.weight().sqr()?.sum_all()?,
                    SideDoor::Skip => hidden.sin()?,
                });
                hidden.tanh()
            })?);
        }
        let sides = std::mem::take(&mut *self.1.lock().unwrap());
        Ok(match door {
            SideDoor::Activations => (outputs[3].sqr()?.mean_all()? + Tensor::stack(&sides, 0)?.sum_all()?)?,
            SideDoor::Weights => (outputs[2].sqr()?.mean_all()? + Tensor::stack(&sides, 0)?.sum_all()?)?,
            SideDoor::Skip => outputs[3].sqr()?.mean_all()?,
        })
    }
}

#[test]
fn a_tensor_that_leaves_a_unit_through_a_cell_gets_its_whole_gradient() -> Result {
    for door in [SideDoor::Activations, SideDoor::Weights, SideDoor::Skip] {
        let (varmap, model) = alone(DType::F32, |vb| Layers::new(vb, None))?;
        let expected = train_alone(&varmap, 0.1, 3, |step| model.loss(door, step, 0..9))?;
        in_every_way(4, |comm, way| {
            let options = way.options().allow_unused(true);
            let (ddp, model) =
                Ddp::build(comm, seeded(0, DType::F32), options, |vb, units| Layers::new(vb, Some(units)))?;
            let (weights, _) = way.train(ddp, 0.1, 3, &mut |_, step| {
                model.1.lock().unwrap().clear();
                Ok(vec![(model.loss(door, step, comm.share(9))?, comm.share(9).len())])
            })?;
            assert_close(&weights, &expected, 1e-5, (door, way));
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn what_a_repeated_run_has_left_in_the_cell_is_refused() {
    on_ranks(2, |comm| {
        let way = Way { strategy: Strategy::FullShard, has_trainer: false };
        let (ddp, model) =
            Ddp::build(comm, seeded(0, DType::F32), way.options(), |vb, units| Layers::new(vb, Some(units)))?;
        let trained =
            way.train(ddp, 0.1, 2, &mut |_, step| Ok(vec![(model.loss(SideDoor::Activations, step, 0..2)?, 2)]));
        assert_says(trained, "empty the cell");
        Ok(())
    });
}

#[test]
fn a_cell_that_nobody_empties_keeps_no_graph_alive() {
    in_every_way(2, |comm, way| {
        let (ddp, model) =
            Ddp::build(comm, seeded(0, DType::F32), way.options(), |vb, units| Layers::new(vb, Some(units)))?;
        let mut cells = Vec::new();
        way.train(ddp, 0.1, 5, &mut |_, step| {
            let (cell, mut x) = (Cell::default(), rows(step, 0..2, 5)?);
            for layer in &model.0 {
                let cell = cell.clone();
                x = layer.call(&x, move |layer, x| {
                    let hidden = x.apply(&layer.0)?;
                    cell.lock().unwrap().push(hidden.sqr()?.mean_all()?);
                    Ok(hidden)
                })?;
            }
            // A tensor from outside the units holds their calls, until those are two steps old.
            cell.lock().unwrap().extend((step == 2).then_some(x.mean_all()?));
            assert!(cells.iter().all(|earlier: &Weak<_>| earlier.strong_count() == 0) || step == 3);
            cells.push(Arc::downgrade(&cell));
            let sides = Tensor::stack(&cell.lock().unwrap(), 0)?;
            Ok(vec![((x.mean_all()? + sides.sum_all()?)?, 2)])
        })?;
        assert!(cells.iter().all(|cell| cell.strong_count() == 0));
        Ok(())
    });
}

#[test]
fn a_tensor_from_an_earlier_call_whose_results_are_gone_is_refused() {
    on_ranks(2, |comm| {
        let way = Way { strategy: Strategy::FullShard, has_trainer: false };
        let (ddp, model) =
            Ddp::build(comm, seeded(0, DType::F32), way.options(), |vb, units| Layers::new(vb, Some(units)))?;
        let loss = |step| Ok((model.loss(SideDoor::Weights, step, 0..2)?, 2));
        assert_says(way.train(ddp, 0.1, 1, &mut |_, _| [0, 1].into_iter().map(loss).collect()), "results were dropped");
        Ok(())
    });
}

/// A loss in which each rank's rows meet the others'. With no communicator, it is that of all rows.
fn coupled(name: &str, comm: Option<&Communicator>, x: &Tensor) -> Result<Tensor> {
    let shares = || (0..3).map(|rank| dist_collectives::share(7, rank, 3));
    let sums = |x: &Tensor| x.sum_keepdim(0)?.broadcast_mul(&Tensor::arange(1f32, 5.0, x.device())?.unsqueeze(1)?);
    Ok(match (name, comm) {
        ("all_gather", _) => {
            let all = comm.map_or(Ok(x.clone()), |comm| comm.all_gather_tensor(x))?;
            x.matmul(&all.t()?)?.log_sum_exp(1)?.mean_all()?
        }
        ("sum" | "mean", _) => {
            let op = if name == "sum" { ReduceOp::Sum } else { ReduceOp::Mean };
            let alone = x.sum_keepdim(0)? / if name == "sum" { 1.0 } else { 3.0 };
            let total = comm.map_or(Ok(alone?), |comm| comm.allreduce_tensor(&x.sum_keepdim(0)?, op))?;
            x.broadcast_mul(&total)?.sin()?.mean_all()?
        }
        ("broadcast", None) => x.broadcast_mul(&x.narrow(0, 3, 1)?)?.sin()?.mean_all()?,
        // Only the root's input is in a graph.
        ("broadcast", Some(comm)) => {
            let own = if comm.rank() == 1 { x.narrow(0, 0, 1)? } else { x.narrow(0, 0, 1)?.zeros_like()? };
            x.broadcast_mul(&comm.broadcast_tensor(&own, 1)?)?.sin()?.mean_all()?
        }
        (_, Some(comm)) => comm.reduce_scatter_tensor(&sums(x)?, ReduceOp::Mean)?.sin()?.mean_all()?,
        (_, None) => {
            let mean = (sums(x)? / 3.0)?.sin()?;
            let of = |(rank, rows): (usize, Range<usize>)| {
                let own = dist_collectives::share(4, rank, 3);
                mean.narrow(0, own.start, own.len())?.mean_all()? * (rows.len() as f64 / 7.0)
            };
            Tensor::stack(&shares().enumerate().map(of).collect::<candle_core::Result<Vec<_>>>()?, 0)?.sum_all()?
        }
    })
}

#[test]
fn gradients_flow_back_through_collectives_on_tensors() -> Result {
    for name in ["all_gather", "sum", "mean", "broadcast", "reduce_scatter"] {
        let (varmap, layer) = alone(DType::F32, |vb| Layer::new(5, 4, vb))?;
        let expected = train_alone(&varmap, 0.5, 2, |step| coupled(name, None, &rows(step, 0..7, 5)?.apply(&layer)?))?;
        in_every_way(3, |comm, way| {
            let (ddp, unit) = Ddp::build(comm, seeded(0, DType::F32), way.options(), |vb, units| {
                units.wrap(vb, |vb| Layer::new(5, 4, vb))
            })?;
            let (weights, _) = way.train(ddp, 0.5, 2, &mut |_, step| {
                Ok(vec![(
                    coupled(name, Some(comm), &unit.forward(&rows(step, comm.share(7), 5)?)?)?,
                    comm.share(7).len(),
                )])
            })?;
            assert_close(&weights, &expected, 1e-5, (name, way));
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn a_rank_whose_own_loss_weighs_nothing_still_gets_the_gradient_of_what_it_has_lent() -> Result {
    let loss = |all: &Tensor| all.matmul(&all.t()?)?.sin()?.mean_all();
    let (varmap, layer) = alone(DType::F32, |vb| Layer::new(5, 4, vb))?;
    let expected = train_alone(&varmap, 0.5, 2, |step| Ok(loss(&rows(step, 0..6, 5)?.apply(&layer)?)?))?;
    in_every_way(2, |comm, way| {
        let (ddp, layer) = Ddp::build(comm, seeded(0, DType::F32), way.options(), |vb, _| Layer::new(5, 4, vb))?;
        let (weights, _) = way.train(ddp, 0.5, 2, &mut |_, step| {
            let all = comm.all_gather_tensor(&rows(step, comm.share(6), 5)?.apply(&layer)?)?;
            Ok(vec![(loss(&all)?, 6000 * comm.rank())])
        })?;
        assert_close(&weights, &expected, 1e-5, way);
        Ok(())
    });
    Ok(())
}

#[test]
fn a_collective_with_no_gradient_or_out_of_order_is_refused_when_a_gradient_is_asked_for() {
    let step = |loss: fn(&Communicator, &Tensor) -> Result<Tensor>| {
        on_ranks(2, |comm| {
            let (mut ddp, w) = Ddp::build(comm, seeded(0, DType::F32), Options::default(), |vb, _| vb.get(3, "w"))?;
            let mut optimizer = sgd(&ddp, 0.1)?;
            Ok(ddp.step(&mut optimizer, &loss(comm, &w)?, 1))
        })
    };
    for outcome in step(|comm, w| Ok(comm.allreduce_tensor(w, ReduceOp::Max)?.sum_all()?)) {
        assert_says(outcome, "by max, which has no gradient: detach its input");
    }
    let as_a_metric = step(|comm, w| Ok(comm.allreduce_tensor(w, ReduceOp::Max).map(|_| w.sum_all())??));
    assert!(as_a_metric.iter().all(|outcome| outcome.is_ok()));
    let crossed = step(|comm, w| {
        let mut both = [comm.allreduce_tensor(w, ReduceOp::Sum)?, comm.allreduce_tensor(&w.sqr()?, ReduceOp::Sum)?];
        both.rotate_left(comm.rank());
        Ok((&both[0] + &both[1])?.sum_all()?)
    });
    crossed.into_iter().for_each(|outcome| assert_says(outcome, "in the same order on all ranks"));
}

/// candle leaves what is multiplied by a plain 0 out of the graph.
fn number(value: f64) -> Result<Tensor> {
    Ok(Tensor::new(value as f32, &candle_core::Device::Cpu)?)
}

/// An `f16` weight of zero after steps of SGD at `rate`, in which each of two ranks has this gradient and weight.
fn descend(comm: &Communicator, way: Way, hook: Hook, rate: f64, steps: &[[(f64, usize); 2]]) -> Result<f64> {
    let (ddp, unit) = Ddp::build(comm, seeded(0, DType::F16), way.options().hook(hook), |vb, units| {
        units.wrap(vb, |vb| vb.get_with_hints(2, "w", Init::Const(0.0)))
    })?;
    let (weights, taken) = way.train(ddp, rate, steps.len() as u64, &mut |_, step| {
        let (gradient, weight) = steps[step as usize][comm.rank()];
        let input = Tensor::ones(2, DType::F16, &candle_core::Device::Cpu)?;
        Ok(vec![((unit.call(&input, |w, x| w * x)?.to_dtype(DType::F32)?.sum_all()? * number(gradient)?)?, weight)])
    })?;
    assert!(taken.iter().all(|step| !step.skipped));
    Ok(numbers(&weights["w"])[0])
}

#[test]
fn what_one_process_holds_in_f16_neither_overflows_nor_vanishes_for_any_weights() {
    let cases: [(f64, &[_], f64); 5] = [
        (1.0, &[[(-20.0, 3300); 2]], 20.0),
        (1.0, &[[(-20.0, 1); 2], [(-20.0, 1 << 40); 2]], 40.0),
        (1e5, &[[(0.0, 1 << 40); 2], [(-1e-5, 1); 2]], 1.0),
        // One token's gradient is beyond `f16`, but not its part of the mean.
        (1e-3, &[[(-1e6, 1), (0.0, 999)]], 1.0),
        // Each element is within `f16`, but not the norm.
        (1e-3, &[[(-60_000.0, 5); 2]], 60.0),
    ];
    for (rate, steps, expected) in cases {
        let check = |comm: &Communicator, way, hook| {
            let found = descend(comm, way, hook, rate, steps)?;
            assert!((found / expected - 1.0).abs() < 0.01, "{found} for {expected} after {steps:?}, {way:?}");
            Ok(())
        };
        in_every_way(2, |comm, way| check(comm, way, Hook::None));
        on_ranks(2, |comm| check(comm, Way { strategy: Strategy::NoShard, has_trainer: false }, Hook::F16));
    }
}

#[test]
fn an_overflow_behind_a_collective_has_all_ranks_run_their_pass_again() {
    in_every_way(2, |comm, way| {
        let (ddp, w) = Ddp::build(comm, seeded(0, DType::F16), way.options(), |vb, _| vb.get(1, "w"))?;
        let (weights, _) = way.train(ddp, 1e-3, 1, &mut |_, _| {
            let sum = comm.allreduce_tensor(&w, ReduceOp::Sum)?.to_dtype(DType::F32)?.sum_all()?;
            Ok(vec![((sum * number([0.0, -1000.0][comm.rank()])?)?, [1, 999][comm.rank()])])
        })?;
        assert!((numbers(&weights["w"])[0] - 1.998).abs() < 0.01, "{weights:?}");
        Ok(())
    });
}
