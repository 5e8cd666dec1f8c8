//! A step that is not taken leaves nothing behind, and a run that cannot go on says so.

use candle_core::{DType, Device, ModuleT, Tensor};
use candle_nn::{Optimizer, VarBuilder, VarMap};
use dist_collectives::Communicator;
use dist_ddp::candle::{Ddp, SyncBatchNorm, seeded};
use dist_ddp::{Hook, Options, Strategy};

use crate::common::*;
use crate::ways::*;

/// Trains on these batches. Number 100 has a NaN among rank 1's inputs, and 101 gives it a NaN for a loss.
fn train(comm: &Communicator, way: Way, options: Options, batches: &[u64]) -> Result<Weights> {
    let (ddp, (layer, norm, plain)) = Ddp::build(comm, seeded(0, DType::F32), options, |vb, units| {
        let (comm, plain) = (comm.clone(), candle_nn::batch_norm(12, 1e-5, vb.pp("plain"))?);
        let norm = units.wrap(vb.pp("norm"), move |vb| SyncBatchNorm::new(&comm, 12, Default::default(), vb))?;
        Ok((Layer::new(12, 12, vb.pp("layer"))?, norm, plain))
    })?;
    let trained = way.train(ddp, 0.1, batches.len() as u64, &mut |_, step| {
        let batch = batches[step as usize];
        let poison = |number| if (batch, comm.rank()) == (number, 1) { f64::NAN } else { 1.0 };
        let x = (rows(batch, comm.share(8), 12)? * poison(100))?.apply(&layer)?;
        Ok(vec![((plain.forward_t(&norm.forward_t(&x, true)?.sin()?, true)?.sin()?.mean_all()? * poison(101))?, 4)])
    });
    Ok(trained?.0)
}

#[test]
fn a_skipped_step_leaves_no_trace_in_running_statistics_or_in_a_hook() {
    let check = |way: Way, hook| {
        let run = |batches: &[u64]| {
            on_ranks(2, |comm| train(comm, way, way.options().hook(hook).skip_non_finite(true), batches))
        };
        assert_close(&run(&[101, 1, 100, 101, 2, 3])[1], &run(&[1, 2, 3])[1], 1e-5, (way, hook));
    };
    for way in ways(2) {
        check(way, Hook::None);
        if way.strategy == Strategy::NoShard {
            check(way, Hook::PowerSgd { matrix_rank: 1, warm_up: 0 });
        }
    }
}

#[test]
fn a_gradient_that_is_not_finite_is_an_error_by_default_and_after_ten_in_a_row() {
    in_every_way(2, |comm, way| {
        assert_says(
            train(comm, way, way.options(), &[1, 101]),
            "the gradient of `layer.bias` is infinite or NaN: check",
        );
        Ok(())
    });
    in_every_way(2, |comm, way| {
        let batches = [&[101; 9][..], &[1], &[101; 10]].concat();
        assert_says(train(comm, way, way.options().max_grad_norm(1.0), &batches), "for 10 steps in a row");
        Ok(())
    });
    on_ranks(2, |comm| {
        let way = Way { strategy: Strategy::NoShard, has_trainer: false };
        let alone = || way.options().hook(Hook::LocalSgd { period: 2 });
        train(comm, way, alone().max_grad_norm(1.0), &[&[101; 9][..], &[1]].concat())?;
        assert_says(train(comm, way, alone(), &[101]), "is infinite or NaN");
        Ok(())
    });
}

#[test]
fn buffers_that_were_loaded_with_new_weights_outlast_a_skipped_step() {
    on_ranks(2, |comm| {
        let mut varmap = VarMap::new();
        let norm = candle_nn::batch_norm(2, 1e-5, VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu))?;
        let mut ddp = Ddp::with_options(comm, &varmap, Options::default().skip_non_finite(true))?;
        let (mut optimizer, loaded) = (sgd(&ddp, 0.1)?, Tensor::new(&[3f32, 4.0], &Device::Cpu)?);
        varmap.set(["weight", "bias", "running_mean"].into_iter().map(|name| (name, &loaded)))?;
        let loss = (norm.forward_t(&rows(0, 0..3, 2)?, false)?.sum_all()? * f64::NAN)?;
        assert!(ddp.step(&mut optimizer, &loss, 3)?.skipped);
        assert_eq!(numbers(norm.running_mean()), [3.0, 4.0]);
        Ok(())
    });
}

#[test]
fn an_optimizer_that_overflows_f16_weights_is_an_error() {
    for strategy in strategies(2) {
        on_ranks(2, |comm| {
            let (mut ddp, w) = Ddp::build(comm, seeded(0, DType::F16), under(strategy), |vb, _| vb.get(3, "w"))?;
            // Its epsilon and the gradient's square are both 0 in `f16`.
            let mut optimizer = candle_nn::AdamW::new(ddp.parameters(), ADAM)?;
            let stepped = ddp.step(&mut optimizer, &(w.sum_all()? * 1e-4)?, 1);
            assert_says(stepped, "the f16 weights of `w` infinite or NaN: use our AdamW");
            Ok(())
        });
    }
}
