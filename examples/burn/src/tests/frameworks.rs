//! The suite that dist-ddp runs on candle.

#[path = "../../../../crates/dist-ddp/tests/training/frameworks/suite.rs"]
mod suite;

use std::path::Path;

use burn::nn::{Initializer, Linear, LinearConfig};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use dist::Communicator;
use dist::ddp::burn::{Ddp, DistributedOptimizer, Trainer, Unit};
use dist::ddp::{Checkpoints, Next, Options, Sampler, Step, Strategy};
use dist::testing::Processes;

use super::Result;

const LEARNING_RATE: f64 = 0.01;

#[derive(Module, Debug)]
struct Net<B: Module> {
    blocks: Vec<B>,
    head: Linear,
}

impl<B: Module> Net<B> {
    fn new([width, blocks]: [usize; 2], wrap: fn(Linear) -> B) -> Self {
        let device = Device::flex().autodiff();
        // Large weights would take long to draw.
        let config = LinearConfig::new(width, width);
        let config = if width > 100 { config.with_initializer(Initializer::Constant { value: 1e-3 }) } else { config };
        let blocks = (0..blocks).map(|_| wrap(config.init(&device))).collect();
        Self { blocks, head: LinearConfig::new(width, 1).init(&device) }
    }

    fn loss(&self, batch: &[usize], run: impl Fn(&B, Tensor<2>) -> Result<Tensor<2>>) -> Result<Tensor<1>> {
        let ([width, _], device) = (self.head.weight.dims(), self.head.weight.device());
        let [x, y] = suite::examples(batch, width).map(|all| Tensor::<1>::from_data(&all[..], &device));
        let x = self.blocks.iter().try_fold(x.reshape([batch.len(), width]), |x, block| run(block, x))?;
        Ok((self.head.forward(x) - y.unsqueeze_dim(1)).square().mean())
    }
}

fn plain(block: &Linear, x: Tensor<2>) -> Result<Tensor<2>> {
    Ok(block.forward(x).tanh())
}

fn in_unit(block: &Unit<Linear>, x: Tensor<2>) -> Result<Tensor<2>> {
    Ok(block.forward(x, |block, x| block.forward(x).tanh())?)
}

fn adam_w() -> AdamWConfig {
    AdamWConfig::new().with_weight_decay(0.1)
}

struct Run {
    ddp: Ddp,
    net: Net<Unit<Linear>>,
    optimizer: DistributedOptimizer,
    size: [usize; 2],
}

impl Run {
    fn new(comm: &Communicator, options: Options, size: [usize; 2]) -> Result<Self> {
        Device::flex().seed(comm.rank() as u64);
        let mut net = Net::new(size, Unit::new);
        let ddp = Ddp::new(comm, &mut net, options)?;
        Ok(Self { optimizer: ddp.adam_w(&adam_w())?, ddp, net, size })
    }

    fn accumulate(&mut self, batch: &[usize]) -> Result {
        Ok(self.ddp.accumulate(&self.net, self.net.loss(batch, in_unit)?, batch.len())?)
    }

    fn finish_step(&mut self) -> Result<Step> {
        Ok(self.ddp.finish_step(&mut self.net, &mut self.optimizer, LEARNING_RATE)?)
    }

    fn save(&mut self, checkpoints: &mut Checkpoints, sampler: &Sampler) -> Result {
        Ok(self.ddp.save(checkpoints, &self.net, &self.optimizer, sampler)?)
    }

    fn resume(&mut self, checkpoints: &mut Checkpoints, fresh: Sampler) -> Result<Sampler> {
        Ok(self.ddp.resume(checkpoints, &mut self.net, &mut self.optimizer, fresh)?)
    }

    fn loss_of_export(&mut self, file: &Path, batch: &[usize]) -> Result<f64> {
        self.ddp.export(&self.net, file)?;
        Ok(Net::new(self.size, |block| block).try_load_file(file)?.loss(batch, plain)?.into_scalar())
    }

    fn train_without_dist(self, batches: &[Vec<usize>]) -> Result<Vec<f64>> {
        let (mut net, mut optimizer) =
            (Net::new(self.size, |block| block).load_record(self.net.into_record()), adam_w().init());
        let step = |batch: &Vec<usize>| {
            let loss = net.loss(batch, plain)?;
            net = optimizer.step(LEARNING_RATE, net.clone(), GradientsParams::from_grads(loss.backward(), &net));
            Ok(loss.into_scalar())
        };
        batches.iter().map(step).collect()
    }

    fn train_with_trainer(
        self,
        checkpoints: Checkpoints,
        sampler: Sampler,
        next_batch: impl Fn(&Communicator, u64, &mut Sampler) -> Option<Vec<usize>>,
        mut report: impl FnMut(u64, f64),
    ) -> Result<Vec<usize>> {
        let trainer = Trainer::new(self.ddp, self.net, self.optimizer, LEARNING_RATE, sampler)?;
        let mut trainer = trainer.with_checkpoints(checkpoints, 2)?;
        while let Some(step) = trainer.step(|ddp, net, _, sampler| {
            let Some(batch) = next_batch(ddp.comm(), ddp.steps(), sampler) else { return Ok(Next::Stop) };
            ddp.accumulate(net, net.loss(&batch, in_unit)?, batch.len())?;
            Ok(Next::Step)
        })? {
            report(trainer.ddp().steps(), step.loss);
        }
        Ok(trainer.ranks_lost().to_vec())
    }
}
