//! How the time to distribute, step, save and load a model grows with the number of its parameters.

use std::time::Instant;

use dist_collectives::Communicator;
use dist_ddp::{Checkpoints, HostBuffer, OptimizerState, Options, Parameter, Replica, Result};
use dist_transport::testing::Simulation;

const RANKS: usize = 2;
const LEN: usize = 16;

/// The seconds of each phase, for parameters with the two moments of AdamW.
fn measure(comm: &Communicator, folder: &std::path::Path, count: usize) -> Result<[f64; 4]> {
    let floats = || HostBuffer::from(vec![1f32; LEN]);
    let parameters = (0..count).map(|index| Parameter::new(format!("layers.{index}.weight"), &[LEN], floats()));
    let moments = |index| OptimizerState::new(index, vec![("exp_avg", floats()), ("exp_avg_sq", floats())]);
    let (parameters, mut states): (Vec<_>, Vec<_>) = (parameters.collect(), (0..count).map(moments).collect());
    let (gradients, mut checkpoints) = ((0..count).map(|_| Some(floats())).collect(), Checkpoints::new(comm, folder));

    comm.barrier()?;
    let mut start = Instant::now();
    let mut lap = || std::mem::replace(&mut start, Instant::now()).elapsed().as_secs_f64();
    let (mut replica, distribute) = (Replica::new(comm, parameters, Options::default())?, lap());
    replica.accumulate(gradients, 0.0, 1)?;
    let (_, step) = (replica.finish_step(0.1, |_, _| Ok(()))?, lap());
    let ((), save) = (replica.save(&mut checkpoints, &states, &count)?, lap());
    let (state, load) = (replica.load(&mut checkpoints, &mut states)?, lap());
    assert_eq!(state, Some(count));
    Ok([distribute, step, save, load])
}

fn main() {
    println!("{:>10} {:>10} {:>8} {:>8} {:>8}  save and load", "parameters", "distribute", "step", "save", "load");
    let mut before = None;
    for count in [4_000, 40_000, 400_000] {
        let once = |_| {
            let folder = tempfile::tempdir().unwrap();
            Simulation::new(RANKS).run(|backend| measure(&Communicator::new(backend), folder.path(), count).unwrap())[0]
        };
        let mut runs: Vec<_> = (0..3).map(once).collect();
        runs.sort_by(|a, b| (a[2] + a[3]).total_cmp(&(b[2] + b[3])));
        let [distribute, step, save, load] = runs[1];
        let growth = before.replace(save + load).map(|before: f64| format!(", {:.1} times", (save + load) / before));
        println!(
            "{count:>10} {distribute:>10.3} {step:>8.3} {save:>8.3} {load:>8.3}  {:.3} s{}",
            save + load,
            growth.unwrap_or_default()
        );
    }
}
