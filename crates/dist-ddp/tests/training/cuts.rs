//! A layer that cuts a part of a gradient is refused in the first step, and a sound model never is.

use candle_core::{D, DType, Device, Module, Tensor};
use candle_nn::{Init, Linear, VarBuilder, VarMap, ops};
use dist_collectives::Communicator;
use dist_ddp::candle::{Ddp, Units, seeded};
use dist_ddp::{Options, Strategy};

use crate::common::*;
use crate::ways::*;

const WIDTH: usize = 16;
const CUT: &str = "is lost in the backward pass";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Sound,
    RmsNorm,
    LayerNorm,
    Softmax,
}

/// A frozen block with an adapter, whose second half starts at zero.
struct Block {
    norm: Tensor,
    base: Linear,
    adapter: Option<[Linear; 2]>,
    kind: Kind,
    dropout: f32,
}

impl Block {
    fn new(base: VarBuilder, adapter: Option<VarBuilder>, kind: Kind, dropout: f32) -> candle_core::Result<Self> {
        let adapter = adapter.map(|vb| -> candle_core::Result<_> {
            let second = Linear::new(vb.get_with_hints((WIDTH, 2), "lora_b", Init::Const(0.0))?, None);
            Ok([candle_nn::linear_no_bias(WIDTH, 2, vb.pp("lora_a"))?, second])
        });
        let norm = base.get_with_hints(WIDTH, "base.norm", Init::Uniform { lo: 0.5, up: 1.5 })?;
        Ok(Self {
            norm,
            base: candle_nn::linear(WIDTH, WIDTH, base.pp("base"))?,
            adapter: adapter.transpose()?,
            kind,
            dropout,
        })
    }
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let normed = match self.kind {
            Kind::RmsNorm => ops::rms_norm(x, &self.norm, 1e-5)?,
            Kind::LayerNorm => ops::layer_norm(x, &self.norm, &self.norm.sin()?, 1e-5)?,
            Kind::Sound | Kind::Softmax => ops::rms_norm_slow(x, &self.norm, 1e-5)?,
        };
        let mut hidden = normed.apply(&self.base)?;
        if let Some([a, b]) = &self.adapter {
            let dropped = if self.dropout > 0.0 { ops::dropout(&normed, self.dropout)? } else { normed };
            hidden = (hidden + dropped.apply(a)?.apply(b)?)?;
        }
        let scores = (hidden.matmul(&hidden.t()?)? / WIDTH as f64)?;
        let weights = if self.kind == Kind::Softmax {
            ops::softmax_last_dim(&scores)?
        } else {
            // With axes for the batch and the heads, as in a transformer.
            ops::softmax(&scores.unsqueeze(0)?.unsqueeze(0)?, D::Minus1)?.reshape(scores.shape())?
        };
        x + weights.matmul(&hidden)?.relu()?
    }
}

#[derive(Clone, Copy, Debug)]
struct Case {
    /// The kind of each block, and whether it has an adapter.
    blocks: [(Kind, bool); 3],
    dtype: DType,
    dropout: f32,
    has_units: bool,
}

impl Case {
    fn all(kind: Kind, has_units: bool) -> Self {
        Self { blocks: [(kind, true); 3], dtype: DType::F32, dropout: 0.0, has_units }
    }

    fn build(self, vb: VarBuilder, units: &Units) -> candle_core::Result<Vec<Part<Block>>> {
        let block = |(index, (kind, adapts)): (usize, (Kind, bool))| {
            let new = move |vb: VarBuilder| Block::new(vb.clone(), adapts.then_some(vb), kind, self.dropout);
            Part::new(self.has_units.then_some(units), vb.pp(index), new)
        };
        self.blocks.into_iter().enumerate().map(block).collect()
    }

    fn loss(self, blocks: &[Part<Block>], seed: u64) -> Result<Tensor> {
        let input =
            (rows(seed, 0..6, WIDTH)?.broadcast_mul(&(rows(seed + 1, 0..6, 1)? + 2.0)?))?.to_dtype(self.dtype)?;
        let output = blocks.iter().try_fold(input, |x, block| block.call(&x, Block::forward))?;
        Ok(output.to_dtype(DType::F32)?.sin()?.mean_all()?)
    }

    fn train(self, comm: &Communicator, way: Way, options: Options, steps: u64) -> Result {
        let (ddp, blocks) =
            Ddp::build(comm, seeded(0, self.dtype), options.freeze("*.base.*"), |vb, units| self.build(vb, units))?;
        let loss = &mut |_: &Ddp, step| Ok(vec![(self.loss(&blocks, 10 * step + comm.rank() as u64)?, 6)]);
        way.train(ddp, 0.1, steps, loss).map(drop)
    }
}

#[test]
fn adapters_behind_a_fused_norm_are_refused_on_every_rank_in_the_first_step() {
    for (kind, has_units) in [(Kind::RmsNorm, false), (Kind::RmsNorm, true), (Kind::LayerNorm, false)] {
        let plain = Case::all(kind, has_units);
        for case in [plain, Case { dtype: DType::F16, ..plain }, Case { dropout: 0.1, ..plain }] {
            in_every_way(2, |comm, way| {
                let is_replayed = has_units
                    && case.dropout > 0.0
                    && !matches!(way.strategy, Strategy::NoShard | Strategy::ShardGradOp);
                let message = message(case.train(comm, way, way.options(), 1));
                assert!(
                    is_replayed || (message.contains(CUT) && message.contains("rms_norm_slow")),
                    "{case:?}: {message}"
                );
                Ok(())
            });
        }
    }
}

#[test]
fn so_they_are_where_the_frozen_model_is_in_the_varmap_or_unknown_to_ddp() {
    for is_known in [true, false] {
        on_ranks(2, |comm| {
            let varmap = VarMap::new();
            let vb = VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu);
            let base = if is_known { vb.clone() } else { seeded(0, DType::F32) };
            let block = |index| Block::new(base.pp(index), Some(vb.pp(index)), Kind::RmsNorm, 0.0).map(Part::Plain);
            let blocks = (0..2).map(block).collect::<candle_core::Result<Vec<_>>>()?;
            let options = if is_known { Options::default().freeze("*.base.*") } else { Options::default() };
            let mut ddp = Ddp::with_options(comm, &varmap, options)?;
            let mut optimizer = sgd(&ddp, 0.1)?;
            // Only one rank sees it.
            if comm.rank() == 1 {
                ddp.accumulate(&Case::all(Kind::RmsNorm, false).loss(&blocks, 0)?, 6)?;
            }
            assert_says(ddp.finish_step(&mut optimizer), "a part of the gradient of `0.lora_");
            Ok(())
        });
    }
}

#[test]
fn a_unit_a_trainer_or_one_line_finds_what_a_finished_loss_does_not_show() {
    in_every_way(2, |comm, way| {
        assert_says(Case::all(Kind::Softmax, true).train(comm, way, way.options(), 1), CUT);
        Ok(())
    });
    in_every_way(2, |comm, way| {
        let case = Case::all(Kind::Softmax, false);
        if way.has_trainer {
            assert_says(case.train(comm, way, way.options(), 1), CUT);
            return Ok(());
        }
        for (case, is_cut) in [(case, true), (Case::all(Kind::Sound, true), false)] {
            let options = way.options().freeze("*.base.*");
            let (mut ddp, blocks) =
                Ddp::build(comm, seeded(0, DType::F32), options, |vb, units| case.build(vb, units))?;
            let before = ddp.weights()?;
            let outcome = ddp.check_gradients(|| case.loss(&blocks, 0));
            assert_eq!(outcome.is_err_and(|error| error.to_string().contains("gradient of `")), is_cut);
            assert_close(&ddp.weights()?, &before, 0.0, way);
        }
        Ok(())
    });
}

#[test]
fn a_sound_softmax_is_not_taken_for_pooling_and_so_hides_no_cut() {
    let blocks = [(Kind::Sound, true), (Kind::Softmax, true), (Kind::Softmax, true)];
    let way = Way { strategy: Strategy::NoShard, has_trainer: true };
    on_ranks(2, |comm| {
        assert_says(Case { blocks, ..Case::all(Kind::Sound, false) }.train(comm, way, way.options(), 1), CUT);
        Ok(())
    });
}

#[test]
fn sound_models_are_never_refused() {
    let encoder = [(Kind::RmsNorm, false), (Kind::LayerNorm, false), (Kind::Sound, true)];
    // No trained parameter comes before this norm either.
    let first_is_fused = [(Kind::Softmax, false), (Kind::RmsNorm, true), (Kind::Sound, true)];
    for has_units in [false, true] {
        let plain = Case::all(Kind::Sound, has_units);
        let dropout = Case { dropout: if has_units { 0.0 } else { 0.3 }, ..plain };
        let blocks = [encoder, first_is_fused].map(|blocks| Case { blocks, ..plain });
        for case in [dropout, Case { dtype: DType::F16, ..plain }, Case { dtype: DType::F64, ..plain }]
            .into_iter()
            .chain(blocks)
        {
            if case.dtype != DType::F64 || case.blocks == plain.blocks {
                in_every_way(2, |comm, way| {
                    case.train(comm, way, way.options(), 3).map_err(|e| format!("{case:?}: {e}").into())
                });
            }
        }
    }
}

/// Each has kinks or jumps, or a gradient that candle itself gets slightly wrong.
fn rough(kind: u64, layers: &[Linear; 2], x: &Tensor) -> candle_core::Result<Tensor> {
    let hidden = x.apply(&layers[0])?;
    let hidden = match kind {
        0 => hidden.relu()?,
        1 => hidden.abs()?.clamp(0.2, 0.6)?,
        2 => hidden.gather(&hidden.argmax_keepdim(1)?, 1)?.broadcast_mul(&hidden.gt(0.0)?.to_dtype(DType::F32)?)?,
        3 => hidden.reshape((x.dim(0)?, 1, 4, 4))?.max_pool2d(2)?.flatten_from(1)?.repeat((1, 4))?,
        _ => hidden.to_dtype(DType::BF16)?.gelu()?.to_dtype(DType::F32)?,
    };
    hidden.apply(&layers[1])
}

#[test]
fn kinks_routing_pooling_and_rounding_are_no_cuts() {
    let way = Way { strategy: Strategy::NoShard, has_trainer: true };
    for seed in 0..setting("ROUGH_MODELS", 150) {
        on_ranks(1, |comm| {
            let (ddp, unit) = Ddp::build(comm, seeded(seed, DType::F32), way.options(), |vb, units| {
                units.wrap(vb, |vb| Ok([candle_nn::linear(3, 16, vb.pp("a"))?, candle_nn::linear(16, 2, vb.pp("b"))?]))
            })?;
            let trained = way.train(ddp, 0.1, 1, &mut |_, _| {
                let output =
                    unit.call(&rows(seed, 0..1 + seed as usize % 7, 3)?, move |it, x| rough(seed % 5, it, x))?;
                Ok(vec![(output.abs()?.mean_all()?, 1)])
            });
            trained.map(drop).map_err(|error| format!("seed {seed}: {error}").into())
        });
    }
}

#[test]
fn a_model_that_stops_gradients_on_purpose_turns_the_check_off() {
    in_every_way(2, |comm, way| {
        Case::all(Kind::Softmax, true).train(comm, way, way.options().check_gradients(false), 2)
    });
}

#[test]
fn a_model_that_is_nearly_all_cut_off_gets_a_short_error_with_the_likely_cause() {
    on_ranks(2, |comm| {
        let (mut ddp, all) = Ddp::build(comm, seeded(0, DType::F32), Options::default(), |vb, _| {
            (0..272)
                .map(|index| vb.get(2, &format!("model.layers.{index}.weight")))
                .collect::<candle_core::Result<Vec<_>>>()
        })?;
        let mut optimizer = sgd(&ddp, 0.1)?;
        let message = message(ddp.step(&mut optimizer, &all[0].sum_all()?, 1));
        assert!(
            message.contains("271 of the 272") && message.contains("268 more") && message.contains("rms_norm"),
            "{message}"
        );
        assert!(message.len() < 400 && !message.contains("allow_unused"), "{message}");
        Ok(())
    });
}

#[test]
fn a_unit_shows_a_fused_norm_before_a_frozen_layer_in_half_precision_too() {
    in_every_way(2, |comm, way| {
        let options = way.options().train_only("*.adapter.*");
        let (ddp, units) = Ddp::build(comm, seeded(0, DType::F16), options, |vb, units| {
            let layers = |vb: VarBuilder| {
                Ok((Layer::new(WIDTH, WIDTH, vb.pp("up"))?, Layer::new(WIDTH, WIDTH, vb.pp("adapter"))?))
            };
            Ok([units.wrap(vb.pp(0), layers)?, units.wrap(vb.pp(1), layers)?])
        })?;
        let trained = way.train(ddp, 0.1, 1, &mut |_, step| {
            let block = |(up, adapter): &(Layer, Layer), x: &Tensor| {
                x + ops::rms_norm(x, &Tensor::ones(WIDTH, DType::F16, x.device())?, 1e-5)?.apply(up)?.apply(adapter)?
            };
            let output =
                units.iter().try_fold(rows(step, 0..6, WIDTH)?.to_dtype(DType::F16)?, |x, it| it.call(&x, block))?;
            Ok(vec![(output.to_dtype(DType::F32)?.sin()?.mean_all()?, 6)])
        });
        assert_says(trained, CUT);
        Ok(())
    });
}

#[test]
fn a_gated_way_round_a_norm_and_pooling_beside_a_skip_connection_are_no_cuts() {
    in_every_way(1, |comm, way| {
        let (ddp, (gate, layer, unit)) = Ddp::build(comm, seeded(0, DType::F32), way.options(), |vb, units| {
            let config = candle_nn::Conv2dConfig { padding: 1, ..Default::default() };
            let unit = units.wrap(vb.pp("conv"), move |vb| candle_nn::conv2d(1, 1, 3, config, vb))?;
            Ok((vb.get_with_hints(WIDTH, "gate", Init::Const(1.0))?, Layer::new(WIDTH, WIDTH, vb.pp("layer"))?, unit))
        })?;
        let trained = way.train(ddp, 0.1, 1, &mut |_, step| {
            let x = rows(step, 0..6, WIDTH)?;
            let normed = ops::rms_norm_slow(&x, &gate.ones_like()?, 1e-5)?;
            let image = (x.broadcast_mul(&gate)? + normed.apply(&layer)?)?.reshape((6, 1, 4, 4))?;
            let output = unit.call(&image, |conv, x| {
                let hidden = x.apply(conv)?.tanh()?;
                Tensor::cat(&[&hidden.max_pool2d(2)?.apply(conv)?.upsample_nearest2d(4, 4)?, &hidden.sin()?], 1)?
                    .flatten_all()
            })?;
            Ok(vec![(output.sqr()?.mean_all()?, 6)])
        });
        trained.map(drop)
    });
}

#[test]
fn work_that_evaluates_never_sees_the_weights_of_a_check_which_comes_a_step_later() {
    for kind in [Kind::Sound, Kind::Softmax] {
        on_ranks(2, |comm| {
            let (case, options) = (Case::all(kind, false), Options::default().fault_tolerant(true).freeze("*.base.*"));
            let (ddp, blocks) = Ddp::build(comm, seeded(0, DType::F32), options, |vb, units| case.build(vb, units))?;
            let (optimizer, mut evaluations) = (sgd(&ddp, 0.1)?, 0);
            let mut trainer = dist_ddp::candle::Trainer::new(ddp, optimizer, ())?;
            let mut step = || {
                trainer.step(|ddp, _, ()| {
                    if ddp.steps() == 0 {
                        evaluations += dist_ddp::weighted_mean(ddp.comm(), 1.0, 1)? as u32;
                    }
                    Ok(ddp.accumulate_last(&case.loss(&blocks, 0)?, 6).map(|()| dist_ddp::Next::Step)?)
                })
            };
            step()?;
            assert_eq!((step().is_ok(), evaluations), (kind == Kind::Sound, 1));
            Ok(())
        });
    }
}
