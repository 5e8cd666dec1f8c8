//! What units allow: overlap, shared weights, and ranks that run them unequally often.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use candle_core::{CpuStorage, CustomOp1, DType, Device, Layout, Module, Shape, Tensor};
use candle_nn::{Optimizer, VarBuilder};
use dist_collectives::Communicator;
use dist_ddp::candle::{AdamW, Ddp, seeded};
use dist_ddp::{Sampler, Strategy};

use crate::common::*;

#[test]
fn evaluation_counts_each_example_once_with_uneven_numbers_of_batches() -> Result {
    let alone = Alone::new()?;
    for (examples, strategy) in [3, 9].into_iter().flat_map(|examples| strategies(4).map(|s| (examples, s))) {
        let expected = numbers(&alone.net.loss(0, 0..examples)?)[0];
        on_ranks(4, |comm| {
            let mut run = Run::new(comm, under(strategy))?;
            let (mut sum, mut count) = (0.0, 0);
            for rows in Sampler::evaluation(comm, examples, 2)? {
                sum += numbers(&run.net.loss(0, rows.clone())?)[0] * rows.len() as f64;
                count += rows.len();
            }
            let mean = run.ddp.weighted_mean(sum / count as f64, count)?;
            assert!((mean - expected).abs() < 1e-6, "{mean} for {expected} under {strategy:?}");
            run.train_to(1)
        });
    }
    Ok(())
}

#[test]
fn weights_may_be_tied_between_units_and_to_the_outside_and_a_unit_may_run_twice() -> Result {
    let loss =
        |first: &dyn Module, second: &dyn Module, outside: &Tensor, rows: std::ops::Range<usize>| -> Result<Tensor> {
            let x = random(0, "input", &[6, 5])?.narrow(0, rows.start, rows.len())?;
            Ok(second.forward(&first.forward(&first.forward(&x)?)?)?.broadcast_mul(outside)?.sqr()?.mean_all()?)
        };
    let layer = |vb: VarBuilder| Layer::new(5, 5, vb);
    let train = |comm: &Communicator, strategy, steps| -> Result<Weights> {
        let (mut ddp, (first, second, bias)) =
            Ddp::build(comm, seeded(0, DType::F32), under(strategy), |vb, units| {
                let (first, second) = (units.wrap(vb.pp("tied"), layer)?, units.wrap(vb.pp("tied"), layer)?);
                Ok((first, second, vb.get(5, "tied.bias")?))
            })?;
        let mut optimizer = AdamW::new(ddp.parameters(), ADAM)?;
        for _ in 0..steps {
            // Both forward passes come before the first backward pass.
            let rows = comm.share(6);
            let [one, rest] =
                [rows.start..rows.start + 1, rows.start + 1..rows.end].map(|rows| loss(&first, &second, &bias, rows));
            ddp.accumulate(&one?, 1)?;
            ddp.step(&mut optimizer, &rest?, rows.len() - 1)?;
        }
        Ok(ddp.weights()?)
    };

    let varmap = varmap_of(&on_ranks(1, |comm| train(comm, Strategy::NoShard, 0))[0])?;
    let tied = layer(VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu).pp("tied"))?;
    let mut optimizer = candle_nn::AdamW::new(varmap.all_vars(), ADAM)?;
    for _ in 0..3 {
        optimizer.backward_step(&loss(&tied, &tied, tied.0.bias().unwrap(), 0..6)?)?;
    }
    for strategy in strategies(2) {
        assert_close(&on_ranks(2, |comm| train(comm, strategy, 3))[1], &weights_of(&varmap), 1e-5, strategy);
    }
    Ok(())
}

/// Passes its input on, and calls a function when the backward pass gets to it.
struct Tripwire<F>(F);

impl<F: Fn()> CustomOp1 for Tripwire<F> {
    fn name(&self) -> &'static str {
        "tripwire"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        Ok((storage.clone(), layout.shape().clone()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> candle_core::Result<Option<Tensor>> {
        self.0();
        Ok(Some(gradient.clone()))
    }
}

#[test]
fn a_units_gradients_travel_while_the_backward_pass_is_still_running() {
    for strategy in strategies(2) {
        on_ranks(2, |comm| {
            let (mut ddp, (first, last)) = Ddp::build(comm, seeded(0, DType::F32), under(strategy), |vb, units| {
                Ok((Layer::new(5, 64, vb.pp("first"))?, units.wrap(vb.pp("last"), |vb| Layer::new(64, 64, vb))?))
            })?;
            let mut optimizer = AdamW::new(ddp.parameters(), ADAM)?;
            // Gathering the unit twice, where it is sharded, and then half of its gradient.
            let halves = if matches!(strategy, Strategy::NoShard | Strategy::ShardGradOp) { 1 } else { 3 };
            let (goal, arrived) = (bytes_sent(comm) + halves * 64 * 64 * 2, Arc::new(AtomicBool::new(false)));
            let (watched, noted) = (comm.clone(), arrived.clone());
            let wait_for_them = move || {
                let deadline = Instant::now() + Duration::from_secs(30);
                while bytes_sent(&watched) < goal && Instant::now() < deadline {
                    std::thread::sleep(Duration::from_millis(1));
                }
                noted.store(bytes_sent(&watched) >= goal, Ordering::Relaxed);
            };
            let hidden = random(0, "input", &[2, 5])?.apply(&first)?.apply_op1(Tripwire(wait_for_them))?;
            ddp.step(&mut optimizer, &hidden.apply(&last)?.sum_all()?, 2)?;
            assert!(arrived.load(Ordering::Relaxed), "{strategy:?}");
            Ok(())
        });
    }
}
