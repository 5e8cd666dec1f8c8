//! Fits a small Burn network to a curve, on any number of processes.
//!
//! ```sh
//! cargo build --profile unoptimized -p dist-launch -p dist-burn-example --features burn
//! target/unoptimized/distrun -n 2 target/unoptimized/dist-burn-example
//! ```

#[cfg(test)]
mod tests;

use burn::nn::{Linear, LinearConfig};
use burn::optim::AdamWConfig;
use burn::prelude::*;
use dist::Communicator;
use dist::ddp::burn::Ddp;
use dist::ddp::{Options, Sampler};

const EXAMPLES: usize = 256;
const GLOBAL_BATCH: usize = 25;

#[derive(Module, Debug)]
struct Network {
    hidden: Linear,
    output: Linear,
}

impl Network {
    fn new(device: &Device) -> Self {
        Self { hidden: LinearConfig::new(1, 16).init(device), output: LinearConfig::new(16, 1).init(device) }
    }

    /// The mean squared distance from a sine wave.
    fn loss(&self, examples: &[usize], device: &Device) -> Tensor<1> {
        let points: Vec<_> = examples.iter().map(|&example| 6.0 * example as f32 / EXAMPLES as f32 - 3.0).collect();
        let x = Tensor::<2>::from_data(TensorData::new(points, [examples.len(), 1]), device);
        (self.output.forward(self.hidden.forward(x.clone()).tanh()) - x.sin()).square().mean()
    }
}

/// Gives each step's loss over the global batch.
fn train(comm: &Communicator) -> dist::Result<Vec<f64>> {
    let device = Device::flex().autodiff();
    device.seed(comm.rank() as u64);
    let (mut network, mut optimizer) = (Network::new(&device), AdamWConfig::new().init());

    // From here on, all ranks have rank 0's weights.
    let mut ddp = Ddp::new(comm, &mut network, Options::default().max_grad_norm(1.0))?;
    let mut sampler = Sampler::new(EXAMPLES, GLOBAL_BATCH, 0)?;
    let mut losses = Vec::new();
    for _ in 0..100 {
        let batch = sampler.next_batch(comm);
        let loss = network.loss(&batch, &device);
        losses.push(ddp.step(&mut network, &mut optimizer, 0.02, loss, batch.len())?.loss);
    }
    ddp.check_replicas(&network)?;
    Ok(losses)
}

fn main() -> dist::Result<()> {
    let comm = dist::init()?;
    let losses = train(&comm)?;
    if comm.rank() == 0 {
        losses.iter().enumerate().step_by(11).for_each(|(step, loss)| println!("step {step:>2}  loss {loss:.5}"));
    }
    Ok(())
}
