//! Trains a small network by asynchronous SGD. Rank 0 holds the weights; the other ranks send it gradients.
//!
//! ```sh
//! cargo build --release -p dist-launch -p dist-rpc --bins --examples
//! target/release/distrun -n 4 target/release/examples/parameter_server
//! ```
//!
//! Started alone, rank 0 is its own worker. If a worker dies, the others train on.

use std::error::Error;
use std::sync::{Arc, Mutex};

use dist_rpc::{Function, RpcAgent, RpcBuffer};
use dist_transport::{Backend, Config};

const SERVER: usize = 0;
const PULL: Function<(), RpcBuffer<f32>> = Function::new("pull");
/// Applies a gradient, and gives the new weights.
const PUSH: Function<RpcBuffer<f32>, RpcBuffer<f32>> = Function::new("push");

/// Each hidden unit has two input weights, a bias and an output weight.
const HIDDEN: usize = 32;
const STEPS: usize = 3000;
const BATCH: usize = 32;
const LEARNING_RATE: f32 = 0.1;

fn main() -> Result<(), Box<dyn Error>> {
    if let Some([before, after]) = train(dist_transport::connect(Config::from_env()?)?)? {
        println!("accuracy on new points: {:.1}% before, {:.1}% after", before * 100.0, after * 100.0);
    }
    Ok(())
}

/// Runs one rank. The server gives the accuracy before and after.
pub(crate) fn train(backend: Arc<dyn Backend>) -> dist_rpc::Result<Option<[f32; 2]>> {
    let agent = RpcAgent::new(backend);
    let weights = (agent.rank() == SERVER).then(|| serve(&agent));
    let accuracy_now = || weights.as_ref().map(|weights| accuracy(&weights.lock().unwrap()));
    let before = weights.as_ref().map(|_| accuracy(&initial_weights()));
    if agent.rank() != SERVER || agent.world_size() == 1 {
        work(&agent)?;
    }
    // The server serves in here until all the workers are done.
    match agent.shutdown() {
        Err(lost @ dist_rpc::RpcError::NoConnection { .. }) => eprintln!("finished without a worker: {lost}"),
        other => other?,
    }
    Ok(before.zip(accuracy_now()).map(Into::into))
}

fn serve(agent: &RpcAgent) -> Arc<Mutex<RpcBuffer<f32>>> {
    let weights = Arc::new(Mutex::new(initial_weights()));
    let (read, written) = (Arc::clone(&weights), Arc::clone(&weights));
    agent.register_typed(PULL, move |()| Ok(read.lock().unwrap().clone()));
    agent.register_typed(PUSH, move |gradient| {
        let mut weights = written.lock().unwrap();
        if gradient.len() != weights.len() {
            return Err(format!("a gradient of {} numbers for {} weights", gradient.len(), weights.len()));
        }
        weights.iter_mut().zip(gradient.iter()).for_each(|(weight, slope)| *weight -= LEARNING_RATE * slope);
        // A clone shares the memory, and the reply is sent from there.
        Ok(weights.clone())
    });
    weights
}

fn work(agent: &RpcAgent) -> dist_rpc::Result<()> {
    let (server, workers) = (agent.to(SERVER), (agent.world_size() - 1).max(1));
    let mut random = Random(agent.rank() as u64 + 2);
    let mut weights = server.call(PULL, &())?;
    for _ in 0..STEPS.div_ceil(workers) {
        weights = server.call(PUSH, &gradient(&weights, &mut random))?;
    }
    Ok(())
}

fn initial_weights() -> RpcBuffer<f32> {
    let mut random = Random(0);
    (0..HIDDEN).flat_map(|_| [3.0 * random.next(), 3.0 * random.next(), 2.0 * random.next(), 0.0]).collect()
}

/// A point, and whether it lies in a circle that covers half of the square. No straight line tells those apart.
fn sample(random: &mut Random) -> ([f32; 2], bool) {
    let [x, y] = [random.next(), random.next()];
    ([x, y], x * x + y * y < std::f32::consts::FRAC_2_PI)
}

/// The hidden units' values, and the probability that the point lies inside.
fn forward(weights: &[f32], [x, y]: [f32; 2]) -> ([f32; HIDDEN], f32) {
    let units = weights.as_chunks::<4>().0;
    let hidden = std::array::from_fn(|unit| (units[unit][0] * x + units[unit][1] * y + units[unit][2]).tanh());
    let logit: f32 = units.iter().zip(hidden).map(|(unit, value)| unit[3] * value).sum();
    (hidden, 1.0 / (1.0 + (-logit).exp()))
}

/// The gradient of the mean cross-entropy over a new batch.
fn gradient(weights: &[f32], random: &mut Random) -> RpcBuffer<f32> {
    let mut gradient = vec![0.0; weights.len()];
    for (point @ [x, y], inside) in (0..BATCH).map(|_| sample(random)) {
        let (hidden, probability) = forward(weights, point);
        let error = (probability - f32::from(inside)) / BATCH as f32;
        for ((slopes, unit), value) in gradient.chunks_mut(4).zip(weights.chunks(4)).zip(hidden) {
            let inner = error * unit[3] * (1.0 - value * value);
            slopes
                .iter_mut()
                .zip([inner * x, inner * y, inner, error * value])
                .for_each(|(slope, term)| *slope += term);
        }
    }
    gradient.into()
}

fn accuracy(weights: &[f32]) -> f32 {
    let mut random = Random(1);
    let points = (0..2000).map(|_| sample(&mut random));
    points.filter(|&(point, inside)| (forward(weights, point).1 > 0.5) == inside).count() as f32 / 2000.0
}

struct Random(u64);

impl Random {
    /// Evenly from -1 to 1.
    fn next(&mut self) -> f32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 40) as f32 / (1 << 23) as f32 - 1.0
    }
}
