//! Each hook converges, and saves the bytes that it promises.

use candle_core::{DType, Device, Tensor};
use candle_nn::{Optimizer, ParamsAdamW, SGD};
use dist_ddp::candle::{AdamW, Ddp, seeded};
use dist_ddp::{Hook, Options, Strategy, seed_for};

use crate::common::*;

const STEPS: u64 = 200;

/// Teaches a network to imitate a fixed one. Gives the loss on unseen data before and after, and the bytes sent.
fn imitate(ranks: usize, options: Options) -> (f64, f64, f64) {
    let outcomes = on_ranks(ranks, |comm| {
        let (mut ddp, (first, last)) = Ddp::build(comm, seeded(0, DType::F32), options.clone(), |vb, units| {
            Ok((units.wrap(vb.pp("first"), |vb| Layer::new(48, 96, vb))?, candle_nn::linear(96, 48, vb.pp("last"))?))
        })?;
        let teacher = (random(0, "teacher", &[48, 48])? * 0.2)?;
        let loss = |seed, rows| -> Result<Tensor> {
            let x = random(seed, "input", &[rows, 48])?;
            Ok(candle_nn::loss::mse(&x.apply(&first)?.apply(&last)?, &x.matmul(&teacher)?.tanh()?)?)
        };
        let mut optimizer = AdamW::new(ddp.parameters(), ParamsAdamW { lr: 0.005, ..ADAM })?;
        let (before, sent) = (numbers(&loss(0, 64)?)[0], bytes_sent(comm));
        for step in 0..STEPS {
            ddp.step(&mut optimizer, &loss(seed_for(1, comm.rank(), step), 16)?, 16)?;
        }
        let sent = bytes_sent(comm) - sent;
        ddp.join(&mut optimizer)?;
        ddp.check_replicas()?;
        let after = numbers(&loss(0, 64)?)[0];
        ddp.barrier()?;
        Ok((before, after, sent as f64))
    });
    outcomes[0]
}

#[test]
fn hooks_converge_on_fewer_bytes() {
    let (_, exact_loss, exact_bytes) = imitate(2, Options::default());
    println!("{:?}: loss {exact_loss:.4}, {exact_bytes} bytes", Hook::None);
    let cases = [
        (Hook::F16, 0.51),
        (Hook::Bf16, 0.51),
        (Hook::PowerSgd { matrix_rank: 4, warm_up: 2 }, 0.16),
        (Hook::LocalSgd { period: 10 }, 0.11),
        (Hook::DiLoCo { period: 10, learning_rate: 0.7, momentum: 0.6 }, 0.11),
    ];
    for (hook, share_of_bytes) in cases {
        let (before, after, bytes) = imitate(2, Options::default().hook(hook));
        println!("{hook:?}: loss {before:.4} to {after:.4}, {:.1}% of the bytes", 100.0 * bytes / exact_bytes);
        assert!(after < before / 20.0 && after < 2.0 * exact_loss, "{hook:?}: {after} against {exact_loss}");
        assert!(bytes < share_of_bytes * exact_bytes, "{hook:?}: {bytes} against {exact_bytes}");
    }
}

#[test]
fn rounding_works_between_the_groups_of_a_hybrid() {
    let bytes_and_weights = |hook| {
        let options = Options::default().strategy(Strategy::HybridShard { group_size: 2 }).hook(hook);
        let train = |comm: &_| {
            let mut run = Run::new(comm, options.clone())?;
            run.train_to(4)?;
            run.ddp.check_replicas()?;
            Ok((bytes_sent(comm), run.ddp.weights()?))
        };
        on_ranks(4, train).remove(0)
    };
    let (exact, rounded) = (bytes_and_weights(Hook::None), bytes_and_weights(Hook::F16));
    assert!(rounded.0 < exact.0 - 500, "{} against {}", rounded.0, exact.0);
    assert_close(&rounded.1, &exact.1, 1e-3, ());
}

/// A matrix `w` of zeros after steps of plain SGD at rate 1 on two ranks, with these gradients and weights.
fn descend(options: Options, steps: &[[(f64, usize); 2]]) -> Vec<f64> {
    let each = on_ranks(2, |comm| {
        let varmap = varmap_of(&[("w".into(), Tensor::zeros((8, 8), DType::F32, &Device::Cpu)?)].into())?;
        let mut ddp = Ddp::with_options(comm, &varmap, options.clone())?;
        let (mut optimizer, w) = (SGD::new(ddp.parameters(), 1.0)?, varmap.all_vars().remove(0));
        let mut path = Vec::new();
        for (gradient, weight) in steps.iter().map(|step| step[comm.rank()]) {
            ddp.step(&mut optimizer, &(w.sum_all()? * gradient)?, weight)?;
            path.push((numbers(&w)[0] * 1e4).round() / 1e4);
        }
        Ok(path)
    });
    each.into_iter().next().unwrap()
}

#[test]
fn local_sgd_weighs_ranks_by_their_examples_and_diloco_adds_nesterov_momentum() {
    let steps = [[(1.0, 10), (3.0, 90)]; 4];
    assert_eq!(descend(Options::default().hook(Hook::LocalSgd { period: 2 }), &steps), [-1.0, -5.6, -6.6, -11.2]);
    // The outer gradient is 5.6 each time, so the velocities are 5.6 and 8.4, and the steps half of 8.4 and 9.8.
    let diloco = Hook::DiLoCo { period: 2, learning_rate: 0.5, momentum: 0.5 };
    assert_eq!(descend(Options::default().hook(diloco), &steps), [-1.0, -4.2, -5.2, -9.1]);
}

#[test]
fn an_overflow_or_a_nan_on_the_way_spoils_no_later_step() {
    let (fine, huge, nan) =
        ([(1.0, 100_000); 2], [(1.0, 100_000), (1e6, 100_000)], [(1.0, 100_000), (f64::NAN, 100_000)]);
    assert_eq!(
        descend(Options::default().hook(Hook::F16), &[fine, fine, huge, fine]),
        [-1.0, -2.0, -500_002.5, -500_003.5]
    );
    let power = Options::default().hook(Hook::PowerSgd { matrix_rank: 1, warm_up: 0 }).skip_non_finite(true);
    assert_eq!(descend(power, &[fine, fine, nan, fine]), [-1.0, -2.0, -2.0, -3.0]);
}

#[test]
fn power_sgd_takes_the_same_steps_however_much_each_weighs() {
    let train = |weights: [usize; 5]| {
        on_ranks(2, |comm| {
            let varmap = varmap_of(&[("w".into(), Tensor::zeros((8, 8), DType::F32, &Device::Cpu)?)].into())?;
            let options = Options::default().hook(Hook::PowerSgd { matrix_rank: 1, warm_up: 0 });
            let mut ddp = Ddp::with_options(comm, &varmap, options)?;
            let (mut optimizer, w) = (SGD::new(ddp.parameters(), 1.0)?, varmap.all_vars().remove(0));
            for (step, weight) in (0..).zip(weights) {
                ddp.step(&mut optimizer, &w.mul(&random(step, "gradient", &[8, 8])?)?.sum_all()?, weight)?;
            }
            Ok(weights_of(&varmap))
        })
    };
    assert_close(&train([1000, 1000, 10, 1000, 1000])[0], &train([1000; 5])[0], 1e-3, ());
}
