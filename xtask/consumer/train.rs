//! What `cargo xtask package` builds on single crates, without the facade: it fits a line on several ranks.

use dist_ddp::{Buffer, HostBuffer, Options, Parameter, Replica};

const EXAMPLES: usize = 21;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let comm = init()?;
    let line = HostBuffer::from(vec![comm.rank() as f64; 2]);
    let mut replica = Replica::new(&comm, vec![Parameter::new("line", &[2], line.clone())], Options::default())?;
    let inputs: Vec<f64> = comm.share(EXAMPLES).map(|example| example as f64 / 10.0 - 1.0).collect();

    for _ in 0..100 {
        let (weights, count) = (line.to_vec::<f64>()?, inputs.len() as f64);
        let (mut loss, mut gradient) = (0.0, vec![0.0; 2]);
        for &x in &inputs {
            let miss = weights[0] * x + weights[1] - x * x - 3.0 * x;
            loss += miss * miss / count;
            gradient[0] += 2.0 * miss * x / count;
            gradient[1] += 2.0 * miss / count;
        }
        let gradient = HostBuffer::from(gradient);
        gradient.scale(replica.loss_scale(inputs.len()))?;
        replica.accumulate(vec![Some(gradient)], loss, inputs.len())?;
        replica.finish_step(0.4, |rate, updates| {
            updates.iter().try_for_each(|update| update.values.add_scaled(-rate, &update.gradient))
        })?;
    }

    // The least-squares line through x² + 3x at these points. A rank that saw only its own would find another.
    let weights = line.to_vec::<f64>()?;
    assert!((weights[0] - 3.0).abs() < 1e-9 && (weights[1] - 11.0 / 30.0).abs() < 1e-9, "{weights:?}");
    println!("rank {} of {} learnt {:.4} x + {:.4}", comm.rank(), comm.world_size(), weights[0], weights[1]);
    Ok(())
}

fn init() -> dist_transport::Result<dist_collectives::Communicator> {
    dist_transport::connect(dist_transport::Config::from_env()?).map(dist_collectives::Communicator::new)
}
