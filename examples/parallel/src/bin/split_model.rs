//! A model of your own on a mesh. Its layers are swapped for split ones, and its stages are named. Nothing else changes.
//!
//! `distrun -n 8 split_model 2 2` trains two copies, each on 2 tensor ranks by 2 pipeline ranks.

use candle_core::{DType, Device, Module, Result, Tensor};
use dist::Communicator;
use dist::ddp::candle::{AdamW, Ddp, seeded};
use dist::ddp::{Options, Sampler};
use dist::nn::{Optimizer, ParamsAdamW, VarBuilder};
use dist::parallel::{ColumnLinear, Pipeline, RowLinear, TensorGroup};

const WIDTH: usize = 6;
const BLOCKS: usize = 4;

struct Block {
    up: ColumnLinear,
    down: RowLinear,
}

impl Block {
    fn new(group: &TensorGroup, vb: VarBuilder) -> Result<Self> {
        let up = ColumnLinear::new(group, WIDTH, 25, true, vb.pp("up"))?;
        Ok(Self { up, down: RowLinear::new(group, 25, WIDTH, true, vb.pp("down"))? })
    }
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x + x.apply(&self.up)?.tanh()?.apply(&self.down)?
    }
}

fn inputs(examples: &[usize]) -> Result<Tensor> {
    let values = examples.iter().flat_map(|example| (0..WIDTH).map(move |at| ((example * WIDTH + at) as f32).sin()));
    Tensor::from_iter(values, &Device::Cpu)?.reshape(((), WIDTH))
}

/// Each step's loss.
fn train(comm: &Communicator, tensor: usize, pipeline: usize) -> dist::ddp::Result<Vec<f64>> {
    let options = Options::default().tensor(tensor).pipeline(pipeline);
    let (mut ddp, blocks) = Ddp::build(comm, seeded(0, DType::F32), options, |vb, units| {
        let block = |at| {
            let group = TensorGroup::of(units);
            units.stage(at * pipeline / BLOCKS).wrap(vb.pp(at), move |vb| Block::new(&group, vb))
        };
        (0..BLOCKS).map(block).collect::<Result<Vec<_>>>()
    })?;
    let mut optimizer = AdamW::new(ddp.parameters(), ParamsAdamW { lr: 0.01, ..Default::default() })?;
    let (mut sampler, mut losses) = (Sampler::new(1000, 32, 0)?, Vec::new());
    for _ in 0..20 {
        let examples = sampler.next_batch(comm);
        let micro_batches: Vec<_> = examples.chunks(5).map(|some| (some, some.len())).collect();
        Pipeline::default().accumulate(&mut ddp, &micro_batches, |stage, examples, arrived| {
            let x = arrived.first().cloned().map_or_else(|| inputs(examples), Ok)?;
            let x = blocks.iter().filter(|block| block.stage() == stage).try_fold(x, |x, block| x.apply(block))?;
            Ok(vec![if stage + 1 < pipeline { x } else { dist::nn::loss::mse(&x, &inputs(examples)?.sqr()?)? }])
        })?;
        losses.push(ddp.finish_step(&mut optimizer)?.loss);
    }
    Ok(losses)
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let size = |at| std::env::args().nth(at).map_or(Ok(1), |text| text.parse());
    let losses = train(&dist::init()?, size(1)?, size(2)?)?;
    println!("the loss has gone from {:.4} to {:.4}", losses[0], losses[losses.len() - 1]);
    Ok(())
}

#[test]
fn eight_ranks_learn_as_one_does() {
    let run = |ranks, size| {
        dist::testing::Simulation::new(ranks).run(|it| train(&Communicator::new(it), size, size).unwrap())
    };
    let (one, eight) = (run(1, 1).remove(0), run(8, 2).remove(7));
    assert!(
        one[19] < 0.2 * one[0] && one.iter().zip(&eight).all(|(a, b)| (a - b).abs() < 1e-4 * a),
        "{one:?} {eight:?}"
    );
}
