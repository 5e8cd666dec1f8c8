//! Burn's learner and data loader, on any number of processes.
//!
//! ```sh
//! cargo build --profile unoptimized -p dist-launch -p dist-burn-example --features burn
//! target/unoptimized/distrun -n 2 target/unoptimized/dist-burn-learner FOLDER
//! ```

use std::path::Path;
use std::sync::{Arc, Mutex};

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::nn::{Linear, LinearConfig};
use burn::optim::{GradientsParams, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn::train::metric::LossMetric;
use burn::train::{InferenceStep, Learner, RegressionOutput, SupervisedTraining, TrainOutput, TrainStep};
use dist::Communicator;
use dist::ddp::Options;
use dist::ddp::burn::Ddp;

const EXAMPLES: usize = 120;

#[derive(Module, Debug)]
struct Model {
    line: Linear,
    #[module(skip)]
    ddp: Arc<Mutex<Ddp>>,
}

impl InferenceStep for Model {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, x: Tensor<2>) -> RegressionOutput {
        let (output, targets) = (self.line.forward(x.clone()), x * 3.0 - 1.0);
        RegressionOutput::new((output.clone() - targets.clone()).square().mean(), output, targets)
    }
}

// Neither method can return an error. A rank that panics is named by the others.
impl TrainStep for Model {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, x: Tensor<2>) -> TrainOutput<RegressionOutput> {
        let ([examples, _], item) = (x.dims(), InferenceStep::step(self, x));
        self.ddp.lock().unwrap().accumulate(&self.line, item.loss.clone(), examples).unwrap();
        TrainOutput { grads: GradientsParams::new(), item }
    }

    fn optimize(mut self, optimizer: &mut ModuleOptimizer, rate: ModuleLearningRate, _: GradientsParams) -> Self {
        self.ddp.lock().unwrap().finish_step(&mut self.line, optimizer, rate.base()).unwrap();
        self
    }
}

struct Column;

impl Batcher<f32, Tensor<2>> for Column {
    fn batch(&self, points: Vec<f32>, device: &Device) -> Tensor<2> {
        Tensor::<1>::from_data(&points[..], device).unsqueeze_dim(1)
    }
}

/// Gives the slope and the offset that it has learnt.
fn train(comm: &Communicator, folder: &Path) -> dist::Result<[f32; 2]> {
    let mut line = LinearConfig::new(1, 1).init(&Device::flex().autodiff());
    let ddp = Arc::new(Mutex::new(Ddp::new(comm, &mut line, Options::default())?));

    let points = (0..EXAMPLES).map(|example| 2.0 * example as f32 / EXAMPLES as f32 - 1.0).collect();
    let all = DataLoaderBuilder::new(Column).batch_size(10).shuffle(0).build(InMemDataset::new(points));
    // The learner cannot wait for ranks that have more batches, so all get as many examples.
    let share = EXAMPLES / comm.world_size();
    let own = all.slice(comm.rank() * share, (comm.rank() + 1) * share);

    let training = SupervisedTraining::new(folder.join(format!("rank-{}", comm.rank())), own.clone(), own);
    let learner = Learner::new(Model { line, ddp }, SgdConfig::new().init(), 0.3);
    let Model { line, ddp } = training.metric_train_numeric(LossMetric::new()).num_epochs(8).launch(learner).model;
    ddp.lock().unwrap().check_replicas(&line)?;
    Ok([line.weight.val().into_scalar(), line.bias.map_or(0.0, |bias| bias.val().into_scalar())])
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = std::env::args_os().nth(1).ok_or("give a folder for the learner's logs")?;
    let [slope, offset] = train(&dist::init()?, folder.as_ref())?;
    println!("y = {slope:.3} x + {offset:.3}");
    Ok(())
}

#[test]
fn two_learners_fit_one_line() {
    dist::testing::Processes::new(2).check(|backend| {
        let [slope, offset] = train(&Communicator::new(backend), tempfile::tempdir().unwrap().path()).unwrap();
        assert!((slope - 3.0).abs() < 0.01 && (offset + 1.0).abs() < 0.01, "{slope} {offset}");
    });
}
