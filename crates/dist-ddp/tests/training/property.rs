//! Seeded draws of small models and jobs, each held to one process that candle alone runs on the whole batch.
//!
//! `TRAINING_CASES` sets their number and `TRAINING_SEED` the first seed.

use std::sync::{Arc, Mutex};

use candle_core::{DType, Tensor, Var};
use candle_nn::{Init, Optimizer, VarBuilder};
use dist_ddp::candle::{Ddp, ParamsSgd, Sgd, Units, seeded};
use dist_ddp::seed_for;

use crate::common::*;
use crate::ways::*;

const STEPS: u64 = 4;
const RANDOM: Init = Init::Uniform { lo: -1.0, up: 1.0 };

struct Draws(u64, u64);

impl Draws {
    fn below(&mut self, limit: usize) -> usize {
        self.1 += 1;
        (seed_for(self.0, 0, self.1) % limit as u64) as usize
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }
}

#[derive(Clone, Copy, Debug)]
struct LayerPlan {
    /// Layers with the same number are tied.
    matrix: usize,
    is_unit: bool,
    has_scalar: bool,
    has_side_loss: bool,
    has_unused: bool,
    is_fused: bool,
}

/// A loss's seed, its weight, and the layer that it leaves out.
type MicroBatch = (u64, usize, Option<usize>);

#[derive(Debug)]
struct Plan {
    ranks: usize,
    way: Way,
    dtype: DType,
    width: usize,
    layers: Vec<LayerPlan>,
    frozen: Option<String>,
    overlaps: bool,
    recomputes: bool,
    bucket_bytes: usize,
    max_norm: Option<f64>,
    optimizer: ParamsSgd,
    /// By step and rank.
    batches: Vec<Vec<Vec<MicroBatch>>>,
    /// The step in which a loss is NaN.
    poisoned: Option<u64>,
}

impl Plan {
    fn draw(seed: u64) -> Self {
        let draws = &mut Draws(seed, 0);
        let (ranks, count) = (1 + draws.below(5), 1 + draws.below(4));
        let layer = |index: usize| LayerPlan {
            matrix: if draws.one_in(4) { draws.below(index + 1) } else { index },
            is_unit: !draws.one_in(4),
            has_scalar: draws.one_in(2),
            has_side_loss: draws.one_in(3),
            has_unused: draws.one_in(5),
            is_fused: draws.one_in(2),
        };
        let layers: Vec<_> = (0..count).map(layer).collect();
        let mut micro_batches = |_| -> Vec<MicroBatch> {
            let one = |draws: &mut Draws| {
                let weight = [0, 1, 3, 17, 3300, 1 << 30][draws.below(6)];
                (draws.below(1 << 30) as u64, weight, draws.one_in(4).then(|| draws.below(count)))
            };
            (0..draws.below(3)).map(|_| one(draws)).collect()
        };
        let batches = (0..STEPS).map(|_| (0..ranks).map(&mut micro_batches).collect()).collect();
        let momentum = [0.0, 0.9][draws.below(2)];
        Self {
            ranks,
            way: ways(ranks).nth(draws.below(8)).unwrap(),
            dtype: [DType::F32, DType::F64, DType::F16, DType::BF16][draws.below(4)],
            width: 1 + draws.below(6),
            frozen: draws.one_in(3).then(|| format!("matrix.{}", layers[draws.below(count)].matrix)),
            overlaps: draws.one_in(2),
            recomputes: draws.one_in(2),
            bucket_bytes: [1, 60, 1 << 20][draws.below(3)],
            max_norm: draws.one_in(3).then_some(0.3),
            optimizer: ParamsSgd { lr: 0.1, momentum, nesterov: false, weight_decay: 0.1 * draws.below(2) as f64 },
            poisoned: draws.one_in(2).then(|| draws.below(STEPS as usize) as u64),
            layers,
            batches,
        }
    }

    fn build(&self, vb: VarBuilder, units: Option<&Units>) -> candle_core::Result<Model> {
        let width = self.width;
        let layer = |(index, &plan): (usize, &LayerPlan)| {
            Part::new(units.filter(|_| plan.is_unit), vb.clone(), move |vb| {
                let own = |is_there: bool, shape: &[usize], name| {
                    is_there.then(|| vb.pp(index).get_with_hints(shape, name, RANDOM))
                };
                own(plan.has_unused, &[3], "unused").transpose()?;
                let matrix = vb.get_with_hints((width, width), &format!("matrix.{}", plan.matrix), RANDOM)?;
                Ok((matrix, own(plan.has_scalar, &[], "scalar").transpose()?))
            })
        };
        let layers = self.layers.iter().enumerate().map(layer).collect::<candle_core::Result<_>>()?;
        Ok(Model { layers, head: vb.get_with_hints(width, "head", RANDOM)?, steps: vb.get(1, "steps.running_mean")? })
    }

    fn loss(&self, model: &Model, step: u64, (seed, weight, left_out): MicroBatch) -> Result<Tensor> {
        let (mut x, sides) = (rows(seed, 0..3, self.width)?.to_dtype(self.dtype)?, Arc::new(Mutex::new(Vec::new())));
        for (_, (layer, plan)) in
            model.layers.iter().zip(&self.layers).enumerate().filter(|(at, _)| Some(*at) != left_out)
        {
            let (cell, is_fused) = (plan.has_side_loss.then(|| sides.clone()), plan.is_fused);
            x = layer.call(&x, move |(matrix, scalar), x| {
                let hidden = match is_fused {
                    true => x.apply(&dist_nn::Linear::new(matrix.clone(), None))?.tanh()?,
                    // candle has no matrix product in `bf16`.
                    false => x.unsqueeze(1)?.broadcast_mul(matrix)?.sum(2)?.tanh()?,
                };
                if let Some(cell) = &cell {
                    cell.lock().unwrap().push(hidden.to_dtype(DType::F64)?.sqr()?.mean_all()?);
                }
                x + scalar.as_ref().map_or(Ok(hidden.clone()), |scalar| hidden.broadcast_mul(scalar))?
            })?;
        }
        let main = x.broadcast_mul(&model.head)?.to_dtype(DType::F64)?.sin()?.mean_all()?;
        let loss = sides.lock().unwrap().iter().try_fold(main, |sum, side| sum + side)?;
        Ok((loss * if self.poisoned == Some(step) && weight > 0 { f64::NAN } else { 1.0 })?)
    }

    /// The weights after each step, and the steps' losses.
    fn expected(&self) -> Result<(Weights, Weights, Vec<Option<f64>>)> {
        let (varmap, model) = alone(self.dtype, |vb| self.build(vb, None))?;
        let (first, mut vars) = (weights_of(&varmap), varmap.data().lock().unwrap().clone());
        vars.retain(|name, _| Some(name) != self.frozen.as_ref());
        let (mut optimizer, mut losses) = (Sgd::new(vars.values().cloned().collect(), self.optimizer)?, Vec::new());
        for (step, batches) in (0..).zip(self.batches.iter().map(|by_rank| by_rank.concat())) {
            let total: f64 = batches.iter().map(|batch| batch.1 as f64).sum();
            if total == 0.0 || self.poisoned == Some(step) {
                losses.push(None);
                continue;
            }
            // A weight of 0 still makes a parameter used, which candle's `affine` by 0 would hide.
            let weighed = |batch: &MicroBatch| {
                Ok((self.loss(&model, step, *batch)? * Tensor::new(batch.1 as f64 / total, model.head.device())?)?)
            };
            let loss = Tensor::stack(&batches.iter().map(weighed).collect::<Result<Vec<_>>>()?, 0)?.sum_all()?;
            let mut gradients = loss.backward()?;
            let all: Vec<_> = vars.values().filter_map(|var| Some((var, gradients.remove(var)?))).collect();
            let norm = all.iter().flat_map(|(_, gradient)| numbers(gradient)).map(|x| x * x).sum::<f64>().sqrt();
            for (var, gradient) in all {
                gradients.insert(var, (gradient * self.max_norm.map_or(1.0, |max| (max / (norm + 1e-6)).min(1.0)))?);
            }
            optimizer.step(&gradients)?;
            model.count_step()?;
            losses.push(Some(numbers(&loss)[0]));
        }
        Ok((first, weights_of(&varmap), losses))
    }

    fn check(&self) -> Result {
        let (first, expected, losses) = self.expected()?;
        let moved =
            |name: &String| numbers(&expected[name]).into_iter().zip(numbers(&first[name])).map(|(a, b)| (a - b).abs());
        let furthest = expected.keys().filter(|name| !name.starts_with("steps")).flat_map(moved).fold(0.0, f64::max);
        // In half precision, each weight may be rounded the other way, and the gradients follow.
        let tolerance = match self.dtype {
            DType::F64 => 1e-10,
            DType::F32 => 1e-5,
            DType::F16 => 2e-3 + 0.02 * furthest,
            _ => 1.6e-2 + 0.15 * furthest,
        };
        on_ranks(self.ranks, |comm| {
            let options = self.way.options().allow_unused(true).skip_non_finite(true);
            let options = options.overlap(self.overlaps).recompute(self.recomputes).bucket_bytes(self.bucket_bytes);
            let options = self.frozen.iter().fold(options, |options, name| options.freeze(name));
            let options = self.max_norm.into_iter().fold(options, |options, norm| options.max_grad_norm(norm));
            let source = seeded(comm.rank() as u64, self.dtype);
            let (ddp, model) = Ddp::build(comm, source, options, |vb, units| self.build(vb, Some(units)))?;
            let optimizer = Sgd::new(ddp.parameters(), self.optimizer)?;
            let (weights, steps) = self.way.train_with(ddp, optimizer, STEPS, &mut |_, step| {
                let own = &self.batches[step as usize][comm.rank()];
                if own.iter().any(|batch| batch.1 > 0) {
                    model.count_step()?;
                }
                own.iter().map(|batch| Ok((self.loss(&model, step, *batch)?, batch.1))).collect()
            })?;
            assert_close(&weights, &expected, tolerance, self.way);
            for (step, loss) in steps.iter().zip(&losses) {
                assert!(
                    loss.map_or(step.skipped, |loss| !step.skipped && (step.loss - loss).abs() <= 10.0 * tolerance)
                );
            }
            Ok(())
        });
        Ok(())
    }
}

struct Model {
    layers: Vec<Part<(Tensor, Option<Tensor>)>>,
    head: Tensor,
    /// A buffer.
    steps: Tensor,
}

impl Model {
    fn count_step(&self) -> candle_core::Result<()> {
        Var::from_tensor(&self.steps)?.set(&(self.steps.detach() + 1.0)?)
    }
}

#[test]
fn any_small_job_ends_with_the_weights_of_one_process() {
    let first = setting("TRAINING_SEED", 0);
    for seed in first..first + setting("TRAINING_CASES", 200) {
        let plan = Plan::draw(seed);
        let outcome = std::panic::catch_unwind(|| plan.check().unwrap());
        assert!(outcome.is_ok(), "TRAINING_SEED={seed} repeats {plan:?}");
    }
}
