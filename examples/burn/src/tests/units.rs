//! Sharded units, on Burn's own layers and with a newcomer's slips.

use burn::module::{Lora, Param, ParamGroup};
use burn::nn::transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput};
use burn::nn::{BatchNorm, BatchNormConfig, Dropout, DropoutConfig, Embedding, EmbeddingConfig};
use burn::nn::{Linear, LinearConfig, LinearLayout};
use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamWConfig, GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::tensor::{DType, Distribution};
use dist::Communicator;
use dist::ddp::burn::{Ddp, Trainer, Unit};
use dist::ddp::{Checkpoints, Hook, Next, Options, Strategy};
use dist::testing::Simulation;

use super::{Result, assert_says, on_two_processes};

fn sharded() -> Options {
    Options::default().strategy(Strategy::FullShard)
}

fn linear(device: &Device) -> Unit<Linear> {
    Unit::new(LinearConfig::new(3, 3).init(device))
}

fn input(device: &Device) -> Tensor<2> {
    Tensor::from_data([[1.0, -2.0, 0.5], [0.3, 0.1, -1.0]], device)
}

fn apply(unit: &Unit<Linear>, x: Tensor<2>) -> Tensor<2> {
    unit.forward(x, Linear::forward).unwrap()
}

/// Trains `model` sharded, and a copy with Burn alone. All ranks have the same batch.
fn compare<M: Module>(
    comm: &Communicator,
    mut model: M,
    tolerance: f64,
    loss: impl Fn(&M) -> Result<Tensor<1>>,
) -> [M; 2] {
    let config = SgdConfig::new().with_momentum(Some(MomentumConfig::new().with_nesterov(true)));
    let config = config.with_weight_decay(Some(WeightDecayConfig::new(0.1)));
    let mut ddp = Ddp::new(comm, &mut model, sharded()).unwrap();
    let (mut alone, mut own, mut ours) = (ddp.gather(&model).unwrap(), config.init(), ddp.sgd(&config).unwrap());
    let mut losses = Vec::new();
    for _ in 0..4 {
        let (expected, found) = (loss(&alone).unwrap(), loss(&model).unwrap());
        alone = own.step(0.02, alone.clone(), GradientsParams::from_grads(expected.backward(), &alone));
        let (expected, found) = (expected.into_scalar::<f64>(), ddp.step(&mut model, &mut ours, 0.02, found, 1));
        assert!((found.as_ref().unwrap().loss - expected).abs() < tolerance, "{found:?}, not {expected}");
        losses.push(expected);
    }
    assert!((losses[0] - losses[3]).abs() > 5.0 * tolerance, "{losses:?}");
    ddp.check_replicas(&model).unwrap();
    [ddp.gather(&model).unwrap(), alone]
}

#[derive(Module, Debug)]
struct Transformer {
    embedding: Embedding,
    layers: Vec<Unit<TransformerEncoder>>,
    norm: Unit<BatchNorm>,
    frozen: Unit<Linear>,
    head: Unit<Linear>,
}

#[test]
fn burns_layers_train_as_they_do_alone() {
    on_two_processes(|comm| {
        let device = Device::flex().autodiff();
        let layer = || Unit::new(TransformerEncoderConfig::new(6, 10, 2, 1).with_dropout(0.0).init(&device));
        let model = Transformer {
            embedding: EmbeddingConfig::new(5, 6).init(&device),
            layers: vec![layer(), layer()],
            norm: Unit::new(BatchNormConfig::new(4).init(&device)),
            frozen: Unit::new(LinearConfig::new(6, 6).init(&device).no_grad()),
            head: Unit::new(LinearConfig::new(6, 5).with_layout(LinearLayout::Col).init(&device)),
        };
        let (count, loss) = (model.num_params(), |model: &Transformer| {
            let tokens = Tensor::<2, Int>::from_data([[1, 2, 3, 0], [4, 4, 2, 1]], &model.embedding.weight.device());
            let mut x = model.embedding.forward(tokens.clone());
            // The first runs twice.
            for layer in [0, 1, 0].map(|at| &model.layers[at]) {
                x = layer.forward((x, tokens.clone().equal_elem(0)), |layer, (x, padding)| {
                    layer.forward(TransformerEncoderInput::new(x).mask_pad(padding))
                })?;
            }
            let x = model.frozen.forward(model.norm.forward(x, BatchNorm::forward)?.sin(), Linear::forward)?;
            let (y, x) = model.head.forward(x, |head, x| (head.forward(x.clone()), x))?;
            Ok(y.square().mean() + x.square().mean())
        });
        let [found, expected] = compare(comm, model, 1e-5, loss);
        assert_eq!(found.num_params(), count);
        // An evaluation uses the running statistics, which each step must have updated once.
        let [found, expected] = [found, expected].map(|model| loss(&model.valid()).unwrap().into_scalar::<f64>());
        assert!((found - expected).abs() < 1e-5, "{found}, not {expected}");
    });
}

#[test]
fn adapters_train_in_a_sharded_model_and_so_does_half_precision() {
    on_two_processes(|comm| {
        let device = Device::flex().autodiff().gradient_checkpointing();
        let loss = |units: &Vec<Unit<Linear>>, dtype: DType| {
            Ok(apply(&units[1], apply(&units[0], input(&device).cast(dtype)).tanh()).cast(DType::F32).square().sum())
        };
        let model = vec![linear(&device), linear(&device)].apply_lora(Lora::new(2, 4.0));
        compare(comm, model, 1e-5, |model| loss(model, DType::F32));

        let half = || {
            let weight = Param::from_tensor(Tensor::random([3, 3], Distribution::Default, (&device, DType::F16)));
            Unit::new(Linear { weight, bias: None })
        };
        compare(comm, vec![half(), half()], 2e-2, |model| loss(model, DType::F16));
    });
}

#[derive(Module, Debug)]
struct Dropping {
    weight: Param<Tensor<1>>,
    dropout: Dropout,
}

#[test]
fn the_backward_pass_has_the_forward_passs_dropout_and_the_next_step_another() {
    on_two_processes(|comm| {
        let (device, alone) = (Device::flex().autodiff(), comm.split(comm.rank(), 0).unwrap());
        let (weight, dropout) = (Param::from_tensor(Tensor::ones([64], &device)), DropoutConfig::new(0.5).init());
        let mut unit = Unit::new(Dropping { weight, dropout });
        let mut ddp = Ddp::new(&alone, &mut unit, sharded()).unwrap();
        let (mut optimizer, mut masks) = (ddp.sgd(&SgdConfig::new()).unwrap(), Vec::new());
        let weight = |unit: &Unit<Dropping>| unit.valid().forward(None::<Tensor<1>>, |it, _| it.weight.val()).unwrap();
        for _ in 0..3 {
            let (ones, before) = (Tensor::ones([64], &device), weight(&unit));
            let y = unit.forward(ones, |it, x| it.dropout.forward(x * it.weight.val())).unwrap();
            masks.push(y.clone().not_equal_elem(0.0).into_data());
            ddp.step(&mut unit, &mut optimizer, 0.01, y.sum(), 1).unwrap();
            assert_eq!(Some(&weight(&unit).not_equal(before).into_data()), masks.last());
        }
        assert!(masks[0] != masks[1] && masks[1] != masks[2]);
    });
}

#[test]
fn a_generator_trains_through_a_sharded_critic() {
    on_two_processes(|comm| {
        let device = Device::flex().autodiff();
        let mut critic = linear(&device);
        let mut ddp = Ddp::new(comm, &mut critic, sharded()).unwrap();
        let whole = ddp.gather(&critic).unwrap();
        let calls = std::cell::Cell::new(0);
        compare(comm, linear(&device), 1e-5, |generator| {
            let critic = if calls.replace(calls.get() + 1) % 2 == 0 { &whole } else { &critic };
            Ok(apply(critic, apply(generator, input(&device))).square().mean())
        });
    });
}

#[test]
fn local_sgd_works_with_burns_own_optimizer() {
    on_two_processes(|comm| {
        let device = Device::flex().autodiff();
        let (mut model, mut optimizer) = (LinearConfig::new(3, 1).init(&device), AdamWConfig::new().init());
        let mut ddp = Ddp::new(comm, &mut model, Options::default().hook(Hook::LocalSgd { period: 2 })).unwrap();
        for step in 1..5 {
            let loss = (model.forward(input(&device)) - 20.0 * comm.rank() as f32 + 10.0).square().mean();
            ddp.step(&mut model, &mut optimizer, 0.1, loss, 2).unwrap();
            let own = model.weight.val().sum().into_scalar::<f32>();
            let mut all = [0.0; 2];
            comm.all_gather(&[own], &mut all).unwrap();
            assert_eq!(all[0] == all[1], step % 2 == 0, "step {step}");
        }
    });
}

#[test]
fn slips_are_errors_that_name_their_cause() {
    on_two_processes(|comm| {
        let device = Device::flex().autodiff();
        let start = || {
            let mut model = vec![linear(&device), linear(&device)];
            let ddp = Ddp::new(comm, &mut model, sharded()).unwrap();
            (ddp.sgd(&SgdConfig::new()).unwrap(), ddp, model)
        };
        let (mut optimizer, mut ddp, mut model) = start();
        let loss = |model: &Vec<Unit<Linear>>| apply(&model[1], apply(&model[0], input(&device))).sum();
        assert_says(ddp.finish_step(&mut model, &mut SgdConfig::new().init(), 0.1), "Ddp::adam_w");
        assert_says(ddp.adam_w(&AdamWConfig::new().with_amsgrad(true)), "`amsgrad`");
        let group = ParamGroup::from_predicate("bais");
        assert_says(ddp.sgd(&SgdConfig::new()).unwrap().without_decay(&group), "matches no parameter");
        assert_says(ddp.finish_step(&mut model, &mut start().0, 0.1), "another Ddp");
        assert_says(Ddp::new(comm, &mut model.clone(), sharded()), "sharded already");
        assert_says(ddp.accumulate(&model, loss(&model.valid()), 1), "valid()");

        let tracked = apply(&model[0], input(&device));
        let captured = model[1].forward(input(&device), move |layer, x| layer.forward(x) + tracked.clone());
        assert_says(captured, "unit `1` uses a tensor that needs a gradient");

        let x = apply(&model[0], input(&device));
        let skipping = (apply(&model[1], x.clone()) + x).sum();
        assert_says(ddp.step(&mut model, &mut optimizer, 0.1, skipping, 1), "skip connection");

        let runs = std::cell::Cell::new(0.0);
        let x = apply(&model[0], input(&device));
        let varying = model[1].forward(x, move |layer, x| layer.forward(x) + runs.replace(runs.get() + 5.0)).unwrap();
        assert_says(ddp.step(&mut model, &mut optimizer, 0.1, varying.sum(), 1), "unit `1` gave other results");

        let (old, early, this) = (model.clone(), loss(&model), loss(&model));
        ddp.step(&mut model, &mut optimizer, 0.1, this, 1).unwrap();
        assert_says(old[0].forward(input(&device), Linear::forward), "Ddp::gather");
        assert_says(ddp.step(&mut model, &mut optimizer, 0.1, early, 1), "run backward through");

        // Burn's records gather the weights, and a module that has loaded one is whole.
        let expected = loss(&model.valid()).into_scalar::<f32>();
        let mut loaded = model.clone().load_record(model.clone().into_record());
        assert_eq!(loss(&loaded).into_scalar::<f32>(), expected);
        assert_says(ddp.finish_step(&mut loaded, &mut optimizer, 0.1), "before Ddp::new");
        ddp.barrier().unwrap();
    });
}

#[test]
fn a_joiner_gets_its_shard_and_the_running_statistics() {
    let train = |simulation: Simulation, ranks: usize| {
        let folder = tempfile::tempdir().unwrap();
        simulation.run(|backend| {
            let (comm, device) = (Communicator::new(backend), Device::flex().autodiff());
            let weight = Param::from_tensor(Tensor::<2>::eye(3, &device) * (1 + comm.job_rank()) as f32);
            let mut model = (Unit::new(Linear { weight, bias: None }), BatchNormConfig::new(3).init(&device));
            let ddp = Ddp::new(&comm, &mut model, sharded().fault_tolerant(true)).unwrap();
            let optimizer = ddp.adam_w(&AdamWConfig::new()).unwrap();
            let trainer = Trainer::new(ddp, model, optimizer, 0.1, 0).unwrap();
            let (mut trainer, mut last) =
                (trainer.with_checkpoints(Checkpoints::new(&comm, folder.path()), 0).unwrap(), 0.0);
            let loss = |(unit, norm): &(Unit<Linear>, BatchNorm), device: &Device| {
                norm.forward(apply(unit, input(device)).sin().unsqueeze_dim::<3>(2)).exp().mean()
            };
            let mut work = |ddp: &mut Ddp, model: &_, rate: &mut f64, batches: &mut u32| {
                if *batches == 2 && ddp.comm().world_size() < ranks {
                    return Ok(Next::Step);
                }
                if *batches == 5 {
                    last = loss(&Module::valid(&ddp.gather(model)?), &Device::flex()).into_scalar::<f32>();
                    return Ok(Next::Stop);
                }
                (*batches, *rate) = (*batches + 1, *rate * 0.8);
                ddp.accumulate(model, loss(model, &device), 1)?;
                Ok(Next::Step)
            };
            while trainer.step(&mut work).unwrap().is_some() {}
            last
        })
    };
    let (expected, found) = (train(Simulation::new(1), 1)[0], train(Simulation::new(2).join(1, 200..201), 3));
    assert!(found.len() == 3 && found.iter().all(|loss| (loss - expected).abs() < 1e-4), "{found:?}, not {expected}");
}
