//! Our optimizers by themselves. `oracle` compares them with PyTorch's.

use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW};
use dist_ddp::candle::{AdamW, ParamsSgd, Sgd};

use crate::common::*;

fn ones(dtype: DType) -> Result<Var> {
    Ok(Var::ones(3, dtype, &Device::Cpu)?)
}

#[test]
fn adam_w_is_candles_adam_w_under_a_changing_learning_rate() -> Result {
    let (mut theirs, twin) = (Alone::new()?, Alone::new()?);
    let mut ours = AdamW::new(twin.varmap.all_vars(), ADAM)?;
    for step in 0..20 {
        theirs.optimizer.set_learning_rate(0.03 / (1 + step) as f64);
        ours.set_learning_rate(theirs.optimizer.learning_rate());
        theirs.optimizer.backward_step(&theirs.net.loss(step, 0..8)?)?;
        ours.backward_step(&twin.net.loss(step, 0..8)?)?;
    }
    assert_close(&weights_of(&twin.varmap), &weights_of(&theirs.varmap), 1e-5, ());
    Ok(())
}

#[test]
fn sgd_has_momentum_in_both_forms() -> Result {
    // With a gradient of 1, the velocities are 1 and 1.5.
    for (momentum, nesterov, moved) in [(0.0, false, 2.0), (0.5, false, 2.5), (0.5, true, 3.25)] {
        let var = ones(DType::F64)?;
        let mut sgd = Sgd::new(vec![var.clone()], ParamsSgd { lr: 1.0, momentum, nesterov, weight_decay: 0.0 })?;
        (0..2).try_for_each(|_| sgd.backward_step(&var.sum_all()?))?;
        assert_eq!(numbers(&var), [1.0 - moved; 3]);
    }
    Ok(())
}

#[test]
fn a_group_can_go_without_decay() -> Result {
    let vars = vec![ones(DType::F32)?, ones(DType::F32)?];
    let flat = (&*vars[0] + &*vars[1])?.mul(&vars[0].zeros_like()?)?.sum_all()?;
    let adam = AdamW::new(vars.clone(), ParamsAdamW { lr: 1.0, weight_decay: 0.5, ..ADAM })?;
    adam.without_decay(&vars[1..])?.backward_step(&flat)?;
    let sgd = || Sgd::new(vars.clone(), ParamsSgd { lr: 1.0, weight_decay: 0.5, ..Default::default() });
    sgd()?.without_decay(&vars[1..])?.backward_step(&flat)?;
    assert_eq!((numbers(&vars[0]), numbers(&vars[1])), (vec![0.25; 3], vec![1.0; 3]));
    assert_says(sgd()?.without_decay(&[ones(DType::F32)?]), "not one of the optimizer's");
    Ok(())
}

#[test]
fn master_weights_collect_updates_that_half_precision_would_lose_and_follow_a_set() -> Result {
    for dtype in [DType::F16, DType::BF16] {
        let var = ones(dtype)?;
        let mut sgd = Sgd::new(vec![var.clone()], ParamsSgd { lr: 1.0 / 8192.0, ..Default::default() })?;
        (0..512).try_for_each(|_| sgd.backward_step(&var.sum_all()?))?;
        assert_eq!(numbers(&var), [0.9375; 3]);
        var.set(&Tensor::full(4f32, 3, &Device::Cpu)?.to_dtype(dtype)?)?;
        sgd.backward_step(&var.sum_all()?)?;
        assert_eq!(numbers(&var), [4.0; 3]);
    }
    Ok(())
}
