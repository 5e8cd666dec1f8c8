//! The suite that the Burn example runs too, on candle.

mod suite;

use std::path::Path;

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Linear, Optimizer, ParamsAdamW, VarBuilder};
use dist_collectives::Communicator;
use dist_ddp::candle::{AdamW, Ddp, Trainer, Units, seeded};
use dist_ddp::{Checkpoints, Next, Options, Sampler, Step, Strategy};
use dist_transport::testing::Processes;

use crate::common::{ADAM, Layer, Result, varmap_of};

const SETTINGS: ParamsAdamW = ParamsAdamW { eps: 1e-5, ..ADAM };

struct Net {
    blocks: Vec<Box<dyn Module>>,
    head: Linear,
    size: [usize; 2],
}

impl Net {
    fn new(size @ [width, blocks]: [usize; 2], vb: VarBuilder, units: Option<&Units>) -> candle_core::Result<Self> {
        let block = |at| -> candle_core::Result<Box<dyn Module>> {
            Ok(match units {
                Some(units) => Box::new(units.wrap(vb.pp(at), move |vb| Layer::new(width, width, vb))?),
                None => Box::new(Layer::new(width, width, vb.pp(at))?),
            })
        };
        let blocks = (0..blocks).map(block).collect::<candle_core::Result<_>>()?;
        Ok(Self { blocks, head: candle_nn::linear(width, 1, vb.pp("head"))?, size })
    }

    fn loss(&self, batch: &[usize]) -> Result<Tensor> {
        let [inputs, targets] = suite::examples(batch, self.size[0]);
        let x = Tensor::from_vec(inputs, (batch.len(), self.size[0]), &Device::Cpu)?;
        let x = self.blocks.iter().try_fold(x, |x, block| block.forward(&x))?.apply(&self.head)?;
        Ok(candle_nn::loss::mse(&x, &Tensor::from_vec(targets, (batch.len(), 1), &Device::Cpu)?)?)
    }
}

struct Run {
    ddp: Ddp,
    net: Net,
    optimizer: AdamW,
}

impl Run {
    fn new(comm: &Communicator, options: Options, size: [usize; 2]) -> Result<Self> {
        let source = seeded(comm.rank() as u64, DType::F32);
        let (ddp, net) = Ddp::build(comm, source, options, |vb, units| Net::new(size, vb, Some(units)))?;
        Ok(Self { optimizer: AdamW::new(ddp.parameters(), SETTINGS)?, ddp, net })
    }

    fn accumulate(&mut self, batch: &[usize]) -> Result {
        Ok(self.ddp.accumulate(&self.net.loss(batch)?, batch.len())?)
    }

    fn finish_step(&mut self) -> Result<Step> {
        Ok(self.ddp.finish_step(&mut self.optimizer)?)
    }

    fn save(&mut self, checkpoints: &mut Checkpoints, sampler: &Sampler) -> Result {
        Ok(self.ddp.save(checkpoints, &self.optimizer, sampler)?)
    }

    fn resume(&mut self, checkpoints: &mut Checkpoints, fresh: Sampler) -> Result<Sampler> {
        Ok(self.ddp.resume(checkpoints, &mut self.optimizer, fresh)?)
    }

    fn loss_of_export(&mut self, file: &Path, batch: &[usize]) -> Result<f64> {
        self.ddp.export(file)?;
        let vb = VarBuilder::from_buffered_safetensors(std::fs::read(file)?, DType::F32, &Device::Cpu)?;
        Ok(Net::new(self.net.size, vb, None)?.loss(batch)?.to_scalar::<f32>()?.into())
    }

    fn train_without_dist(mut self, batches: &[Vec<usize>]) -> Result<Vec<f64>> {
        let varmap = varmap_of(&self.ddp.weights()?)?;
        let net = Net::new(self.net.size, VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu), None)?;
        let mut optimizer = candle_nn::AdamW::new(varmap.all_vars(), SETTINGS)?;
        let step = |batch: &Vec<usize>| {
            let loss = net.loss(batch)?;
            optimizer.backward_step(&loss)?;
            Ok(loss.to_scalar::<f32>()?.into())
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
        let mut trainer = Trainer::new(self.ddp, self.optimizer, sampler)?.with_checkpoints(checkpoints, 2)?;
        while let Some(step) = trainer.step(|ddp, _, sampler| {
            let Some(batch) = next_batch(ddp.comm(), ddp.steps(), sampler) else { return Ok(Next::Stop) };
            ddp.accumulate(&self.net.loss(&batch)?, batch.len())?;
            Ok(Next::Step)
        })? {
            report(trainer.ddp().steps(), step.loss);
        }
        Ok(trainer.ranks_lost().to_vec())
    }
}
