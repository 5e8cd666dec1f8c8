//! `dist-ddp` on candle's CUDA tensors, beside the same training on the CPU.

use std::path::PathBuf;
use std::{env, fs};

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Init, Optimizer, ParamsAdamW, VarBuilder};
use dist_collectives::Communicator;
use dist_ddp::candle::{AdamW, Ddp, Trainer, Unit, cuda, seeded};
use dist_ddp::{Checkpoints, Hook, Next, Options, Result, Strategy};
use dist_nccl::gpu_ordinal;

use super::Needs::{AnyGpus, Double, OneGpu, TwoGpus};
use super::failures::after_the_others;
use super::{Case, Host, OLD_NCCL, ON_ONE_GPU, ONLY_NCCL, case, stage};
use crate::faults::{Fault, interpose};

pub(super) const CASES: &[Case] = &[
    case("training/as-on-the-cpu", AnyGpus, as_on_the_cpu).with(&[ONLY_NCCL]),
    case("training/through-the-host", OneGpu, as_on_the_cpu).with(&[ON_ONE_GPU]).saying("through host memory"),
    case("training/on-old-nccl", AnyGpus, resumes).with(&[OLD_NCCL, CHECKPOINTS]).saying("2.23.4, but 2.27.0 or later"),
    case("training/resumes", AnyGpus, resumes).with(&[ONLY_NCCL, CHECKPOINTS]),
    case("training/random-numbers", OneGpu, random_numbers),
    case("training/stays-on-the-gpu", Double, stays_on_the_gpu).with(&[ONLY_NCCL]),
    case("training/outlives-a-rank", OneGpu, outlives_a_rank).killing(1),
    case("training/a-step-fails", TwoGpus, a_step_fails).with(&[ONLY_NCCL]),
    case("training/a-gather-fails", TwoGpus, a_gather_fails).with(&[ONLY_NCCL]),
];

const CHECKPOINTS: crate::job::Setting = (None, "CHECKPOINTS", "{}/checkpoints");
const WIDTH: usize = 7;
const RANDOM: Init = Init::Uniform { lo: -1.0, up: 1.0 };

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

type Model = (Unit<Layer>, Unit<Layer>, Layer);

struct Run {
    ddp: Ddp,
    model: Model,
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
}

fn weights(ddp: &mut Ddp) -> Vec<f32> {
    let mut weights: Vec<_> = ddp.weights().unwrap().into_iter().collect();
    weights.sort_by(|first, second| first.0.cmp(&second.0));
    weights.iter().flat_map(|(_, tensor)| tensor.to_dtype(DType::F32).unwrap().to_vec1().unwrap()).collect()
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
            weights(&mut run.ddp)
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
    let expected = weights(&mut first.ddp);
    let mut second = Run::new(&place, options.clone(), DType::F32).unwrap();
    assert_eq!(second.ddp.load(&mut checkpoints(), &mut second.optimizer).unwrap(), Some(7));
    second.train(1).unwrap();
    assert_close(&weights(&mut second.ddp), &expected, 1e-4, &options);
}

/// The trainer chooses the way again for the two that are left. All ranks have the same batch, so the weights are those
/// of a run on the CPU that loses none.
fn outlives_a_rank(host: Host) {
    let loss = |model: &Model, device: &Device| {
        let input = seeded(0, DType::F32).set_device(device.clone()).get_with_hints((1, WIDTH), "input", RANDOM)?;
        input.apply(&model.0)?.apply(&model.1)?.apply(&model.2)?.sqr()?.mean_all()
    };
    let (comm, options) = (Communicator::new(host.clone()), Options::default().check_gradients(false));
    let mut whole = Run::new(&(Device::Cpu, comm.clone()), options.clone(), DType::F32).unwrap();
    for _ in 0..4 {
        whole.ddp.step(&mut whole.optimizer, &loss(&whole.model, &Device::Cpu).unwrap(), 1).unwrap();
    }
    let (expected, mut found) = (weights(&mut whole.ddp), Vec::new());

    let place = (Device::new_cuda_with_stream(gpu_ordinal(&*host).unwrap()).unwrap(), comm);
    let Run { ddp, model, optimizer, .. } = Run::new(&place, options.clone().fault_tolerant(true), DType::F32).unwrap();
    let mut trainer = Trainer::new(ddp, optimizer, ()).unwrap();
    let mut work = |ddp: &mut Ddp, _: &mut AdamW, _: &mut ()| match ddp.steps() {
        2 if host.rank() == 1 => std::process::abort(),
        4 => {
            found = weights(ddp);
            Ok(Next::Stop)
        }
        _ => Ok(ddp.accumulate(&loss(&model, &place.0)?, 1).map(|()| Next::Step)?),
    };
    while trainer.step(&mut work).unwrap().is_some() {}
    assert_eq!(trainer.ranks_lost(), [1]);
    assert_close(&found, &expected, 1e-4, &options);
}

/// They differ between ranks and between steps, and follow from the program's seed.
fn random_numbers(host: Host) {
    let place @ (device, comm) = &on_gpu(host);
    let draw = || Tensor::rand(0f32, 1.0, 4, device).unwrap().to_vec1::<f32>().unwrap();
    let of_two_steps = |seed| {
        device.set_seed(seed).unwrap();
        let mut run = Run::new(place, Options::default(), DType::F32).unwrap();
        [draw(), run.train(1).map(|()| draw()).unwrap()]
    };
    let (before, first) = (draw(), of_two_steps(1));
    let own = [&[before][..], &first, &of_two_steps(2)].concat();
    assert_eq!(of_two_steps(1), first);
    let all = comm.all_gather_values(&own).unwrap().concat();
    assert!((1..all.len()).all(|at| !all[..at].contains(&all[at])), "{all:?}");
}

/// Once the first steps' checks are done, only single numbers are copied to the host: the loss and the norm, and where
/// units run again, whether each of the two gave the same.
fn stays_on_the_gpu(host: Host) {
    let place = on_gpu(host.clone());
    let log = PathBuf::from(env::var("DOUBLE_FOLDER").unwrap()).join(std::process::id().to_string());
    for (options, most) in every_strategy(host.world_size()).into_iter().zip([2, 2, 4, 4]) {
        let mut run = Run::new(&place, options.clone().max_grad_norm(0.1), DType::F32).unwrap();
        run.train(2).and_then(|()| run.ddp.barrier()).unwrap();
        fs::write(&log, "").unwrap();
        run.train(1).and_then(|()| run.ddp.barrier()).unwrap();
        let sizes: Vec<usize> = fs::read_to_string(&log).unwrap().lines().map(|size| size.parse().unwrap()).collect();
        assert!((2..=most).contains(&sizes.len()) && sizes.iter().all(|size| *size <= 8), "{options:?}: {sizes:?}");
    }
}

/// Trains for a step, after which rank 1's NCCL fails in the background.
fn about_to_fail(host: Host, options: Options) -> Run {
    interpose();
    let mut run = Run::new(&on_gpu(host.clone()), options, DType::F32).unwrap();
    run.train(1).and_then(|()| run.ddp.barrier()).unwrap();
    after_the_others(&host);
    stage(&host, Fault::CallFails);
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
