//! Trains a network of two layers as a pipeline: rank 0 holds the first layer, and rank 1 the second and the loss.
//! A batch goes through in micro-batches, so that rank 0 works on one while rank 1 works on the one before.
//!
//! `distrun -n 2 pipeline`

use dist::Communicator;

const HIDDEN: usize = 8;
const BATCH: usize = 30;
/// It does not divide the batch, so the last micro-batch is shorter.
const MICRO_BATCH: usize = 8;
const STEPS: usize = 100;
const RATE: f64 = 0.2;

type Layer = [f64; HIDDEN];

fn inputs() -> Vec<f64> {
    (0..BATCH).map(|at| 2.0 * at as f64 / BATCH as f64 - 1.0).collect()
}

fn target(input: f64) -> f64 {
    (2.0 * input).sin()
}

fn initial(layer: usize) -> Layer {
    std::array::from_fn(|at| ((1 + layer + 3 * at) as f64).cos())
}

fn descend(weights: &mut Layer, gradient: Layer) {
    weights.iter_mut().zip(gradient).for_each(|(weight, gradient)| *weight -= RATE * gradient);
}

/// One step of `hidden = tanh(weights * input)`.
fn first_stage(comm: &Communicator, weights: &mut Layer, inputs: &[f64]) -> dist::Result<()> {
    let mut gradient = [0.0; HIDDEN];
    let mut backward = |inputs: &[f64], hidden: &[f64], slopes: &[f64]| {
        for (at, (hidden, slope)) in hidden.iter().zip(slopes).enumerate() {
            gradient[at % HIDDEN] += slope * (1.0 - hidden * hidden) * inputs[at / HIDDEN];
        }
    };
    let mut in_flight: Option<(&[f64], Vec<f64>)> = None;
    for inputs in inputs.chunks(MICRO_BATCH) {
        let hidden: Vec<f64> = inputs.iter().flat_map(|input| weights.map(|weight| (weight * input).tanh())).collect();
        match &in_flight {
            None => comm.send(&hidden, 1)?,
            // Both stages send at this point, so two plain sends could wait for each other.
            Some((inputs, before)) => {
                let mut slopes = vec![0.0; before.len()];
                comm.sendrecv(&hidden, 1, &mut slopes, 1)?;
                backward(inputs, before, &slopes);
            }
        }
        in_flight = Some((inputs, hidden));
    }
    if let Some((inputs, hidden)) = in_flight {
        let mut slopes = vec![0.0; hidden.len()];
        comm.recv(&mut slopes, 1)?;
        backward(inputs, &hidden, &slopes);
    }
    descend(weights, gradient);
    Ok(())
}

/// One step of `output = weights . hidden`. Gives the mean squared error.
fn second_stage(comm: &Communicator, weights: &mut Layer, targets: &[f64]) -> dist::Result<f64> {
    let (mut gradient, mut loss, mut hidden) = ([0.0; HIDDEN], 0.0, Vec::<f64>::new());
    for targets in targets.chunks(MICRO_BATCH) {
        comm.recv_uneven(&mut hidden, 0)?;
        let mut slopes = Vec::new();
        for (hidden, target) in hidden.chunks(HIDDEN).zip(targets) {
            let miss = hidden.iter().zip(&*weights).map(|(hidden, weight)| hidden * weight).sum::<f64>() - target;
            let slope = 2.0 * miss / BATCH as f64;
            loss += miss * miss / BATCH as f64;
            gradient.iter_mut().zip(hidden).for_each(|(gradient, hidden)| *gradient += slope * hidden);
            slopes.extend(weights.map(|weight| slope * weight));
        }
        comm.send(&slopes, 0)?;
    }
    descend(weights, gradient);
    Ok(loss)
}

/// This rank's trained layer, and the last step's loss.
fn train(comm: &Communicator) -> dist::Result<(Layer, f64)> {
    assert_eq!(comm.world_size(), 2, "the pipeline has two stages");
    let inputs = inputs();
    let targets: Vec<f64> = inputs.iter().copied().map(target).collect();
    let (mut weights, mut loss) = (initial(comm.rank()), [0.0]);
    for _ in 0..STEPS {
        match comm.rank() {
            0 => first_stage(comm, &mut weights, &inputs)?,
            _ => loss[0] = second_stage(comm, &mut weights, &targets)?,
        }
    }
    comm.broadcast(&mut loss, 1)?;
    Ok((weights, loss[0]))
}

fn main() -> dist::Result<()> {
    let comm = dist::init()?;
    let (_, loss) = train(&comm)?;
    if comm.rank() == 0 {
        println!("the loss after {STEPS} steps is {loss:.6}");
    }
    Ok(())
}

/// The reference takes its gradients from differences of the loss, so it shares no backward pass with the pipeline.
#[test]
fn two_processes_agree_with_numerical_gradients() {
    dist::testing::Processes::new(2).check(|backend| {
        let comm = Communicator::new(backend);
        let (weights, last_loss) = train(&comm).unwrap();

        let loss = |[first, second]: [Layer; 2]| {
            let output = |input: f64| (0..HIDDEN).map(|at| second[at] * (first[at] * input).tanh()).sum::<f64>();
            inputs().into_iter().map(|input| (output(input) - target(input)).powi(2)).sum::<f64>() / BATCH as f64
        };
        let (mut layers, mut losses) = ([initial(0), initial(1)], Vec::new());
        for _ in 0..STEPS {
            let before = layers;
            losses.push(loss(before));
            for (layer, at) in (0..2).flat_map(|layer| (0..HIDDEN).map(move |at| (layer, at))) {
                let (mut up, mut down) = (before, before);
                up[layer][at] += 1e-5;
                down[layer][at] -= 1e-5;
                layers[layer][at] -= RATE * (loss(up) - loss(down)) / 2e-5;
            }
        }
        assert!(last_loss < losses[0] / 10.0 && (last_loss - losses[STEPS - 1]).abs() < 1e-8, "{last_loss}");
        for (found, expected) in weights.iter().zip(layers[comm.rank()]) {
            assert!((found - expected).abs() < 1e-7, "{found} is not {expected}");
        }
    });
}
