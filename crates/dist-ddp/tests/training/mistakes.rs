//! What would otherwise train wrongly in silence, or hang, is an error that names the cause.

use candle_core::{DType, Device, Module, Tensor, Var};
use candle_nn::{Optimizer, SGD, VarBuilder, VarMap};
use dist_ddp::candle::{AdamW, Ddp, seeded};
use dist_ddp::{DdpError, HostBuffer, Options, Parameter, Replica, Strategy};

use crate::common::*;

fn zeros(tensors: &[(&str, &[usize], DType)]) -> Result<VarMap> {
    let zeros =
        |&(name, shape, dtype): &(&str, &[usize], DType)| Ok((name.into(), Tensor::zeros(shape, dtype, &Device::Cpu)?));
    varmap_of(&tensors.iter().map(zeros).collect::<Result<_>>()?)
}

#[test]
fn models_that_differ_fail_on_every_rank_naming_the_parameter() {
    let (first, second) = (("a", &[4][..], DType::F32), ("b", &[2, 3][..], DType::F32));
    let cases = [
        (vec![first, ("b", &[3, 2], DType::F32)], "`b` is f32 [3, 2] on rank 2, but f32 [2, 3] on rank 0"),
        (vec![first, ("b", &[2, 3], DType::BF16)], "`b` is bf16 [2, 3] on rank 2"),
        (vec![first, ("c", &[2, 3], DType::F32)], "`b` is missing on rank 2"),
        (vec![first, second, ("c", &[1], DType::F32)], "`c` is f32 [1] on rank 2, but missing on rank 0"),
    ];
    on_ranks(3, |comm| {
        for (odd, expected) in &cases {
            let varmap = if comm.rank() == 2 { zeros(odd)? } else { zeros(&[first, second])? };
            let error = Ddp::new(comm, &varmap).err().unwrap();
            assert!(error.to_string().contains(expected) && error.rank() == Some(2), "{error}");
        }
        let options = Options::default().allow_unused(comm.rank() == 1);
        assert_says(
            Ddp::with_options(comm, &zeros(&[first])?, options),
            "disagree on Options::allow_unused: rank 1 has true",
        );
        assert_says(Ddp::new(comm, &VarMap::new()), "no trainable parameter");
        let unsupported = zeros(&[("a", &[4], if comm.rank() == 1 { DType::I16 } else { DType::F32 })])?;
        assert_says(Ddp::new(comm, &unsupported), "`a`: i16 tensors are not supported");
        Ok(())
    });
}

#[test]
fn a_source_that_lacks_a_tensor_fails_every_rank() {
    for strategy in strategies(2) {
        on_ranks(2, |comm| {
            let empty = VarBuilder::from_tensors(Weights::new(), DType::F32, &Device::Cpu);
            let source = if comm.rank() == 0 { empty } else { seeded(0, DType::F32) };
            let built = Ddp::build(comm, source, under(strategy), |vb, units| units.wrap(vb, |vb| vb.get(3, "w")));
            assert_says(built, "cannot find tensor w");
            Ok(())
        });
    }
}

#[test]
fn a_layer_that_cuts_gradients_is_an_error_that_names_what_it_cut_off() {
    for strategy in strategies(2) {
        on_ranks(2, |comm| {
            let varmap = VarMap::new();
            let vb = VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu);
            let (first, last) = (Layer::new(5, 4, vb.pp("first"))?, Layer::new(4, 1, vb.pp("last"))?);
            let mut ddp = Ddp::with_options(comm, &varmap, under(strategy))?;
            let (mut optimizer, before) = (AdamW::new(ddp.parameters(), ADAM)?, weights_of(&varmap));
            let hidden = random(0, "input", &[2, 5])?.apply(&first)?;

            let cut = candle_nn::ops::softmax_last_dim(&hidden)?.apply(&last)?.sum_all()?;
            assert_says(
                ddp.step(&mut optimizer, &cut, 2),
                "2 of the 4 trainable parameters (`first.bias`, `first.weight`):",
            );
            assert_close(&weights_of(&varmap), &before, 0.0, strategy);
            ddp.step(&mut optimizer, &hidden.apply(&last)?.sum_all()?, 2)?;
            Ok(())
        });
    }
}

#[test]
fn a_replica_that_drifted_by_one_bit_is_found() {
    let nudge = |var: &Var| -> Result {
        let mut values = var.flatten_all()?.to_vec1::<f32>()?;
        values[0] = f32::from_bits(values[0].to_bits() ^ 1);
        Ok(var.set(&Tensor::from_vec(values, var.shape(), &Device::Cpu)?)?)
    };
    for (strategy, culprit) in [(Strategy::NoShard, 0), (Strategy::HybridShard { group_size: 2 }, 3)] {
        on_ranks(6, |comm| {
            let mut run = Run::new(comm, under(strategy))?;
            run.ddp.check_replicas()?;
            if comm.rank() == culprit {
                nudge(&run.ddp.parameters_where(|name, _| name == "b.weight")[0])?;
            }
            assert_says(run.ddp.check_replicas(), &format!("`b.weight` differs on rank {culprit}"));
            Ok(())
        });
    }
}

#[test]
fn different_learning_rates_are_refused() {
    on_ranks(3, |comm| {
        let mut run = Run::new(comm, Options::default())?;
        run.optimizer.set_learning_rate([0.1, 0.1, 0.2][comm.rank()]);
        assert_says(run.train_to(1), "the learning rate: rank 2 has 0.2, but rank 0 has 0.1");
        Ok(())
    });
}

#[test]
fn units_refuse_what_would_lose_or_falsify_a_gradient() {
    on_ranks(1, |comm| {
        let input = random(0, "input", &[64, 5])?;
        let build = || -> Result<_> {
            let (ddp, model) = Ddp::build(comm, seeded(0, DType::F32), under(Strategy::FullShard), |vb, units| {
                Ok((units.wrap(vb.pp("layer"), |vb| Layer::new(5, 4, vb))?, vb.get(4, "outside")?))
            })?;
            Ok((SGD::new(ddp.parameters(), 0.1)?, ddp, model))
        };

        let (mut optimizer, mut ddp, (unit, _)) = build()?;
        assert_says(ddp.step(&mut optimizer, &unit.forward(&input)?, 1), "the loss must be one number");
        assert_says(unit.forward(&input)?.sum_all()?.backward(), "through Ddp::step");
        let dropped = unit.call(&input, |layer, x| candle_nn::ops::dropout(&layer.forward(x)?, 0.5))?;
        // The latest run would not be repeated.
        let dropped = (dropped + unit.forward(&input)?)?;
        assert_says(ddp.step(&mut optimizer, &dropped.sum_all()?, 1), "unit `layer` gave another result");

        let (mut optimizer, mut ddp, (unit, outside)) = build()?;
        let smuggled = unit.call(&input, move |layer, x| layer.forward(x)?.broadcast_add(&outside))?;
        assert_says(ddp.step(&mut optimizer, &smuggled.sum_all()?, 1), "neither an input nor from its VarBuilder");

        let has_no_backward =
            unit.call(&input, |layer, x| layer.forward(x)?.reshape((1, 1, 64, 4))?.avg_pool2d_with_stride(2, 1))?;
        assert_says(ddp.step(&mut optimizer, &has_no_backward.sum_all()?, 1), "backward not supported");
        assert_says(ddp.finish_step(&mut optimizer), "failed half way");
        Ok(())
    });
}

#[test]
fn a_rank_that_leaves_is_named_with_a_typed_error_even_inside_a_unit() {
    for strategy in strategies(2) {
        on_ranks(2, |comm| {
            let mut run = Run::new(comm, under(strategy))?;
            run.train_to(1)?;
            if comm.rank() == 0 {
                let error = match run.train_to(2).unwrap_err().downcast::<candle_core::Error>() {
                    Ok(in_forward) => DdpError::from(*in_forward),
                    Err(other) => *other.downcast().unwrap(),
                };
                assert!(matches!(error, DdpError::Collective(_)) && error.rank() == Some(1), "{error:?}");
            }
            Ok(())
        });
    }
}

#[test]
fn the_core_refuses_buffers_that_do_not_fit() {
    on_ranks(2, |comm| {
        let floats = |len| HostBuffer::from(vec![0f32; len]);
        let new = |names: [&str; 2], len| {
            Replica::new(comm, names.map(|name| Parameter::new(name, &[2, 2], floats(len))).into(), Options::default())
        };
        assert_says(new(["a", "a"], 4), "two parameters have the name `a`");
        assert_says(new(["a", "b"], 3), "`a` has the shape [2, 2], but 3 values");

        let mut replica = new(["a", "b"], 4)?;
        assert_says(replica.accumulate(vec![None], 0.0, 1), "1 gradients for 2 parameters");
        assert_says(replica.accumulate(vec![None, Some(floats(5))], 0.0, 1), "`b` needs a gradient of 4 floats");
        replica.accumulate(vec![Some(floats(4)); 2], 0.0, 1)?;
        assert_says(replica.finish_step(0.1, |_, _| Ok(())), "in use twice");
        Ok(())
    });
}
