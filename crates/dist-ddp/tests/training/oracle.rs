//! PyTorch's DDP as the oracle: the same weights and batches must give the same training.
//!
//! `oracle.py` is PyTorch's side. Its results are kept in `tests/data`, and `cargo xtask integration --oracle`
//! computes them afresh.

use std::path::Path;
use std::process::Command;

use candle_core::{DType, Device, IndexOp, Tensor};
use candle_nn::{Linear, Optimizer, ParamsAdamW};
use dist_collectives::Communicator;
use dist_ddp::candle::{AdamW, Ddp, ParamsSgd, Sgd, SyncBatchNorm, Unit, seeded};
use dist_ddp::{Checkpoints, Strategy, export_weights};

use crate::common::*;

const RANKS: usize = 4;
const STEPS: usize = 20;
const MICRO_BATCHES: usize = 2;
const ROWS: usize = 3;
const MAX_NORM: f64 = 0.7;

struct Model {
    first: Unit<Linear>,
    norm: Unit<SyncBatchNorm>,
    middle: Unit<Layer>,
    last: Linear,
}

fn build(comm: &Communicator, strategy: Strategy) -> Result<(Ddp, Model)> {
    Ok(Ddp::build(comm, seeded(0, DType::F32), under(strategy).max_grad_norm(MAX_NORM), |vb, units| {
        let comm = comm.clone();
        Ok(Model {
            first: units.wrap(vb.pp("first"), |vb| candle_nn::linear_no_bias(6, 10, vb))?,
            norm: units.wrap(vb.pp("norm"), move |vb| SyncBatchNorm::new(&comm, 10, Default::default(), vb))?,
            middle: units.wrap(vb.pp("middle"), |vb| Layer::new(10, 9, vb))?,
            last: candle_nn::linear(9, 3, vb.pp("last"))?,
        })
    })?)
}

/// The inputs and their classes, by step, micro-batch, rank and row.
fn batches() -> Result<(Tensor, Tensor)> {
    let inputs = random(0, "inputs", &[STEPS, MICRO_BATCHES, RANKS, ROWS, 6])?;
    Ok((inputs.clone(), inputs.narrow(4, 0, 3)?.argmax(4)?.to_dtype(DType::I64)?))
}

/// The final weights, with each step's loss and gradient norm beside them.
fn train(comm: &Communicator, ddp: &mut Ddp, model: &Model, mut optimizer: impl Optimizer) -> Result<Weights> {
    let ((inputs, classes), first_rate) = (batches()?, optimizer.learning_rate());
    let loss = |step: usize, micro_batch: usize| {
        let at = (step, micro_batch, comm.rank());
        let hidden = model.norm.forward_t(&inputs.i(at)?.apply(&model.first)?, true)?.tanh()?;
        candle_nn::loss::cross_entropy(&hidden.apply(&model.middle)?.apply(&model.last)?, &classes.i(at)?)
    };
    let (mut losses, mut norms) = (Vec::new(), Vec::new());
    for step in 0..STEPS {
        optimizer.set_learning_rate(first_rate * 0.95f64.powi(step as i32));
        ddp.accumulate(&loss(step, 0)?, ROWS)?;
        let step = ddp.step(&mut optimizer, &loss(step, 1)?, ROWS)?;
        losses.push(step.loss as f32);
        norms.push(step.grad_norm.unwrap() as f32);
    }
    let clipped = norms.iter().filter(|norm| f64::from(**norm) > MAX_NORM).count();
    assert!((2..STEPS - 1).contains(&clipped), "some steps should be clipped and some not: {norms:?}");
    let mut results = ddp.weights()?;
    results.insert("losses".into(), Tensor::new(losses, &Device::Cpu)?);
    results.insert("norms".into(), Tensor::new(norms, &Device::Cpu)?);
    Ok(results)
}

fn compare_with(results: &Path) -> Result {
    let pytorch = candle_core::safetensors::load(results, &Device::Cpu)?;
    for (optimizer, strategy) in ["sgd.", "adamw."].into_iter().flat_map(|name| strategies(RANKS).map(|s| (name, s))) {
        let own = |(name, tensor): (&String, &Tensor)| Some((name.strip_prefix(optimizer)?.to_owned(), tensor.clone()));
        let expected: Weights = pytorch.iter().filter_map(own).collect();
        let found = on_ranks(RANKS, |comm| {
            let (mut ddp, model) = build(comm, strategy)?;
            let (all, vectors) = (ddp.parameters(), ddp.parameters_where(|_, shape| shape.len() == 1));
            if optimizer == "sgd." {
                let sgd = Sgd::new(all, ParamsSgd { lr: 0.1, momentum: 0.9, nesterov: false, weight_decay: 0.1 })?;
                train(comm, &mut ddp, &model, sgd.without_decay(&vectors)?)
            } else {
                let adam = AdamW::new(all, ParamsAdamW { lr: 0.02, ..ADAM })?;
                train(comm, &mut ddp, &model, adam.without_decay(&vectors)?)
            }
        });
        found.iter().for_each(|found| assert_close(found, &expected, 1e-4, (optimizer, strategy)));
        let pairs =
            expected.iter().flat_map(|(name, tensor)| numbers(tensor).into_iter().zip(numbers(&found[0][name])));
        println!(
            "{optimizer} {strategy:?}: at most {:.1e} apart",
            pairs.map(|(a, b)| (a - b).abs()).fold(0.0, f64::max)
        );
    }
    Ok(())
}

#[test]
fn every_strategy_agrees_with_pytorchs_recorded_results() -> Result {
    compare_with(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/pytorch.safetensors"))
}

#[test]
#[ignore = "needs PyTorch: cargo xtask integration --oracle"]
fn every_strategy_agrees_with_pytorch_live() -> Result {
    // PyTorch's first weights are an export of a sharded checkpoint, which shows that Python opens those.
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("oracle");
    on_ranks(RANKS, |comm| {
        let (mut ddp, _) = build(comm, Strategy::FullShard)?;
        Ok(ddp.save(&mut Checkpoints::new(comm, &folder).keep_last(1), &candle_nn::SGD::empty(0.0)?, &())?)
    });
    export_weights(&folder, folder.join("weights.safetensors"))?;
    let (inputs, classes) = batches()?;
    candle_core::safetensors::save(
        &[("inputs", inputs), ("classes", classes)].into(),
        folder.join("batches.safetensors"),
    )?;

    let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let mut torchrun = Command::new("python");
    torchrun.args(["-m", "torch.distributed.run"]).args([
        format!("--nproc-per-node={RANKS}"),
        "--master-addr=127.0.0.1".into(),
        format!("--master-port={port}"),
    ]);
    torchrun.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/training/oracle.py")).arg(&folder);
    torchrun.envs([
        ("GLOO_SOCKET_IFNAME", "lo"),
        ("OMP_NUM_THREADS", "1"),
        ("PYTHONWARNINGS", "ignore::FutureWarning"),
    ]);
    assert!(torchrun.status()?.success());
    compare_with(&folder.join("pytorch.safetensors"))
}
