//! `cargo xtask integration --burn` runs these. Burn's seed is global, so they use processes, not threads.

mod frameworks;
mod units;

use burn::nn::{BatchNorm, BatchNormConfig};
use burn::optim::SgdConfig;
use dist::ddp::burn::Unit;
use dist::ddp::{DdpError, Strategy};
use dist::testing::Processes;

use super::*;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[track_caller]
fn assert_says<T: std::fmt::Debug>(outcome: dist::ddp::Result<T>, words: &str) {
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}

fn on_two_processes(rank: fn(&Communicator)) {
    for outcome in Processes::new(2).run(|backend| {
        let comm = Communicator::new(backend);
        Device::flex().seed(comm.rank() as u64);
        rank(&comm);
        String::new()
    }) {
        outcome.unwrap();
    }
}

#[test]
fn two_processes_match_one() {
    on_two_processes(|comm| {
        let together = train(comm).unwrap();
        let alone = comm.split(comm.rank(), 0).unwrap();
        let alone = train(&alone).unwrap();
        assert!(together[99] < together[0] / 10.0, "{together:?}");
        for (step, (together, alone)) in together.iter().zip(alone).enumerate() {
            assert!((together - alone).abs() < 1e-4, "step {step}: {together} on two, {alone} on one");
        }
    });
}

#[derive(Module, Debug)]
struct Mixed {
    frozen: Linear,
    norm: BatchNorm,
    tied: Vec<Linear>,
}

impl Mixed {
    fn new(device: &Device) -> Self {
        let linear = || LinearConfig::new(2, 2).init(device);
        let tied = linear();
        Self { frozen: linear().no_grad(), norm: BatchNormConfig::new(2).init(device), tied: vec![tied.clone(), tied] }
    }

    fn loss(&self, device: &Device) -> Tensor<1> {
        let x = self.frozen.forward(Tensor::<2>::random([4, 2], burn::tensor::Distribution::Default, device));
        let x = self.norm.forward(x.unsqueeze_dim::<3>(2)).reshape([4, 2]);
        self.tied[1].forward(self.tied[0].forward(x)).square().mean()
    }
}

#[test]
fn frozen_weights_buffers_and_uneven_inputs_stay_equal() {
    on_two_processes(|comm| {
        let device = Device::flex().autodiff();
        device.seed(comm.rank() as u64);
        let (mut model, mut optimizer) = (Mixed::new(&device), SgdConfig::new().init());
        let mut ddp = Ddp::new(comm, &mut model, Options::default()).unwrap();
        let weights = |layer: &Linear| layer.weight.val().into_data();
        let (frozen, trained) = (weights(&model.frozen), weights(&model.tied[0]));
        assert_eq!(weights(&model.tied[1]), trained);
        for _ in 0..2 + 3 * comm.rank() {
            let loss = model.loss(&device);
            ddp.step(&mut model, &mut optimizer, 0.1, loss, 4).unwrap();
        }
        ddp.join(&mut model, &mut optimizer).unwrap();
        ddp.check_replicas(&model).unwrap();
        assert_eq!(weights(&model.frozen), frozen);
        assert_ne!(weights(&model.tied[0]), trained);
        assert_eq!(weights(&model.tied[1]), weights(&model.tied[0]));
        assert!(model.norm.running_mean.value().abs().sum().into_scalar::<f32>() > 0.0);

        model.norm.beta = model.norm.beta.map(|beta| beta + comm.rank() as f32);
        let error = ddp.check_replicas(&model).unwrap_err();
        assert!(matches!(&error, DdpError::Diverged { rank: 1, parameter } if parameter == "norm.beta"), "{error}");
    });
}

#[derive(Module, Debug)]
struct Twice {
    layers: Vec<Linear>,
}

#[test]
fn two_fields_that_hold_one_parameter_train_as_one_field_used_twice_and_answer_to_both_names() {
    on_two_processes(|comm| {
        let device = Device::flex().autodiff();
        let layer = LinearConfig::new(2, 2).init(&device);
        let train = |fields: usize, options: Options| {
            let (mut model, mut optimizer) = (Twice { layers: vec![layer.clone(); fields] }, SgdConfig::new().init());
            let mut ddp = Ddp::new(comm, &mut model, options).unwrap();
            for step in 0..3 {
                let x = Tensor::<2>::from_data([[step as f32, comm.rank() as f32]], &device);
                let loss = model.layers[fields - 1].forward(model.layers[0].forward(x)).square().mean();
                ddp.step(&mut model, &mut optimizer, 0.1, loss, 1).unwrap();
            }
            model.layers[fields - 1].weight.val().into_data()
        };
        let _ = (layer.weight.val(), layer.bias.as_ref().map(|bias| bias.val()));
        train(2, Options::default()).assert_approx_eq::<f32>(&train(1, Options::default()), Default::default());
        let frozen = train(2, Options::default().freeze("layers.1.weight"));
        assert_eq!(frozen, train(1, Options::default().freeze("layers.0.weight")));
    });
}

#[test]
fn different_modules_are_refused_and_keep_their_weights() {
    on_two_processes(|comm| {
        let device = Device::flex().autodiff();
        for strategy in [Strategy::NoShard, Strategy::FullShard] {
            let mut layer = Unit::new(LinearConfig::new(2, 2 + comm.rank()).init(&device));
            assert_says(Ddp::new(comm, &mut layer, Options::default().strategy(strategy)), "`bias` is f32 [3]");
            let output = layer.forward(Tensor::<2>::ones([1, 2], &device), Linear::forward).unwrap();
            assert!(output.sum().into_scalar::<f32>().is_finite());
        }
    });
}
