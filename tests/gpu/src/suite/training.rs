//! `dist-ddp` on candle's CUDA tensors, beside the same training on the CPU.

use std::path::PathBuf;
use std::{env, fs};

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Init, Optimizer, ParamsAdamW, VarBuilder};
use dist_collectives::Communicator;
use dist_ddp::candle::{AdamW, Ddp, Unit, cuda, seeded};
use dist_ddp::{Checkpoints, Hook, Options, Result, Strategy};

use super::Needs::{AnyGpus, Double};
use super::{Case, Host, case};
use crate::job::Setting;

const FAILS_LATER: Setting = (Some(1), "DOUBLE_FAULT", "error-later");

pub(super) const CASES: &[Case] = &[
    case("training/as-on-the-cpu", AnyGpus, as_on_the_cpu),
    case("training/resumes", AnyGpus, resumes).with(&[(None, "CHECKPOINTS", "{}/checkpoints")]),
    case("training/stays-on-the-gpu", Double, stays_on_the_gpu).with(&[(None, "DOUBLE_FAULT", "numbers-only")]),
    case("training/a-step-fails", Double, a_step_fails).with(&[FAILS_LATER]),
    case("training/a-gather-fails", Double, a_gather_fails).with(&[FAILS_LATER]),
];

const WIDTH: usize = 7;
const RANDOM: Init = Init::Uniform { lo: -1.0, up: 1.0 };

/// It has no matrix product, which the doubles lack.
struct Layer([Tensor; 2]);

impl Layer {
    fn new(vb: VarBuilder) -> candle_core::Result<Self> {
        Ok(Self([vb.get_with_hints(WIDTH, "scale", RANDOM)?, vb.get_with_hints(WIDTH, "shift", RANDOM)?]))
    }
}

impl Module for Layer {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        x.broadcast_mul(&self.0[0])?.broadcast_add(&self.0[1])?.tanh()
    }
}

struct Run {
    ddp: Ddp,
    model: (Unit<Layer>, Unit<Layer>, Layer),
    optimizer: AdamW,
    /// Of this rank's first weights, which give way to rank 0's, and of its data.
    source: VarBuilder<'static>,
    rows: usize,
}

impl Run {
    fn new((device, comm): &(Device, Communicator), options: Options, dtype: DType) -> Result<Self> {
        let source = seeded(comm.rank() as u64, dtype).set_device(device.clone());
        let (ddp, model) = Ddp::build(comm, source.clone(), options, |vb, units| {
            Ok((units.wrap(vb.pp("a"), Layer::new)?, units.wrap(vb.pp("b"), Layer::new)?, Layer::new(vb.pp("head"))?))
        })?;
        let optimizer = AdamW::new(ddp.parameters(), ParamsAdamW { lr: 0.1, ..Default::default() })?;
        Ok(Self { ddp, model, optimizer, source, rows: comm.rank() + 1 })
    }

    fn train(&mut self, steps: usize) -> Result<()> {
        for _ in 0..steps {
            let input = self.source.get_with_hints((self.rows, WIDTH), &self.ddp.steps().to_string(), RANDOM)?;
            let output = input.apply(&self.model.0)?.apply(&self.model.1)?.apply(&self.model.2)?;
            self.ddp.step(&mut self.optimizer, &(output - input)?.sqr()?.mean_all()?, self.rows)?;
        }
        Ok(())
    }

    fn weights(&mut self) -> Vec<f32> {
        let mut weights: Vec<_> = self.ddp.weights().unwrap().into_iter().collect();
        weights.sort_by(|first, second| first.0.cmp(&second.0));
        weights.iter().flat_map(|(_, tensor)| tensor.to_dtype(DType::F32).unwrap().to_vec1().unwrap()).collect()
    }
}

fn under(strategy: Strategy) -> Options {
    Options::default().strategy(strategy)
}

fn every_strategy(ranks: usize) -> [Options; 4] {
    [Strategy::NoShard, Strategy::ShardGradOp, Strategy::FullShard, Strategy::HybridShard { group_size: ranks }]
        .map(under)
}

fn on_gpu(host: Host) -> (Device, Communicator) {
    cuda(&Communicator::new(host)).unwrap()
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, options: &Options) {
    let close = found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() <= tolerance);
    assert!(close && found.len() == 6 * WIDTH, "{options:?}\n{found:?}\n{expected:?}");
}

fn as_on_the_cpu(host: Host) {
    let places = [on_gpu(host.clone()), (Device::Cpu, Communicator::new(host.clone()))];
    let exact = every_strategy(host.world_size()).map(|options| (options.max_grad_norm(0.1), DType::F32, 1e-4));
    let others = [
        (under(Strategy::HybridShard { group_size: 1 }).bucket_bytes(4), DType::F32, 1e-4),
        (under(Strategy::NoShard).hook(Hook::F16), DType::F32, 0.01),
        (under(Strategy::FullShard), DType::BF16, 0.05),
    ];
    for (options, dtype, tolerance) in exact.into_iter().chain(others) {
        let [found, expected] = places.each_ref().map(|place| {
            let mut run = Run::new(place, options.clone(), dtype).unwrap();
            run.train(3).and_then(|()| run.ddp.check_replicas()).unwrap();
            run.weights()
        });
        assert_close(&found, &expected, tolerance, &options);
    }
}

fn resumes(host: Host) {
    let (place, options) = (on_gpu(host), under(Strategy::NoShard));
    let checkpoints = || Checkpoints::new(&place.1, env::var("CHECKPOINTS").unwrap());
    let mut first = Run::new(&place, under(Strategy::FullShard), DType::F32).unwrap();
    first.train(2).and_then(|()| first.ddp.save(&mut checkpoints(), &first.optimizer, &7)).unwrap();
    first.train(1).unwrap();
    let expected = first.weights();
    let mut second = Run::new(&place, options.clone(), DType::F32).unwrap();
    assert_eq!(second.ddp.load(&mut checkpoints(), &mut second.optimizer).unwrap(), Some(7));
    second.train(1).unwrap();
    assert_close(&second.weights(), &expected, 1e-4, &options);
}

/// The doubles end the process if more than a number is copied to the host, once the first steps' checks are done.
fn stays_on_the_gpu(host: Host) {
    let place = on_gpu(host.clone());
    let watch = PathBuf::from(env::var("DOUBLE_FOLDER").unwrap()).join(std::process::id().to_string());
    for options in every_strategy(host.world_size()) {
        let mut run = Run::new(&place, options.max_grad_norm(0.1), DType::F32).unwrap();
        run.train(2).and_then(|()| run.ddp.barrier()).unwrap();
        fs::write(&watch, "").unwrap();
        run.train(2).and_then(|()| run.ddp.barrier()).unwrap();
        fs::remove_file(&watch).unwrap();
    }
}

/// Trains for a step, after which rank 1's NCCL fails in the background.
fn about_to_fail(host: Host, options: Options) -> Run {
    let mut run = Run::new(&on_gpu(host.clone()), options, DType::F32).unwrap();
    run.train(1).and_then(|()| run.ddp.barrier()).unwrap();
    host.barrier().unwrap();
    fs::write(PathBuf::from(env::var("DOUBLE_FOLDER").unwrap()).join("later"), "").unwrap();
    run
}

#[track_caller]
fn assert_rank_1_failed(outcome: Result<()>) {
    let error = outcome.unwrap_err();
    assert!(error.rank() == Some(1) && error.to_string().contains("NCCL failed on rank 1"), "{error}");
}

fn a_step_fails(host: Host) {
    let mut run = about_to_fail(host, Options::default());
    assert_rank_1_failed(run.train(1).and_then(|()| run.ddp.barrier()));
}

/// The gathers are the last calls, so only a wait for them keeps spoilt weights from the caller.
fn a_gather_fails(host: Host) {
    assert_rank_1_failed(about_to_fail(host, under(Strategy::FullShard)).ddp.weights().map(drop));
}
