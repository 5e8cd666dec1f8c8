//! A rank of a history. It trains until told to stop, and panics on weights that an unbroken run would not have.

use std::error::Error;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::time::Duration;

use dist::ddp::{Buffer, HostBuffer, Next, Options, Parameter, Replica, Sampler, Trainer};
use dist::{Communicator, Config, ReduceOp};

use super::record::Record;

const LENGTHS: [usize; 2] = [5, 3000];
const MOMENTUM: f64 = 0.9;
const RATE: f64 = 0.1;

fn sampler() -> Sampler {
    Sampler::new(1000, 23, 7).unwrap()
}

/// The gradient is this times [`direction`]. It does not depend on the weights, so no mistake ever fades.
fn slope(rows: &[usize]) -> f64 {
    rows.iter().map(|&row| (row * row % 101) as f64 - 50.0).sum::<f64>() / rows.len().max(1) as f64
}

fn direction(at: usize) -> f64 {
    1.0 + (at % 7) as f64
}

/// The weights of an unbroken run, divided by [`direction`], from the first step on.
fn unbroken() -> impl Iterator<Item = (u64, f64)> {
    let alone = dist::init_with(Config::default()).unwrap();
    let (mut sampler, mut velocity, mut weight) = (sampler(), 0.0, 0.0);
    (1..).map(move |step| {
        velocity = MOMENTUM * velocity + slope(&sampler.next_batch(&alone));
        weight -= RATE * velocity;
        (step, weight)
    })
}

/// Files in `folder` say when to stop, and which process is to leave.
pub(super) fn run(comm: &Communicator, folder: &Path) -> Result<(), Box<dyn Error>> {
    let weights = LENGTHS.map(|length| HostBuffer::from(vec![0f64; length]));
    let parameter = |(name, values): (&str, &HostBuffer)| Parameter::new(name, &[values.len()], values.clone());
    let parameters = ["a", "b"].into_iter().zip(&weights).map(parameter).collect();
    let replica = Replica::new(comm, parameters, Options::default().fault_tolerant(true))?;
    let mut trainer = Trainer::new(replica, (sampler(), 0u64), &["velocity"], |update, state| {
        let velocity = &state.buffers[0].1;
        velocity.scale(MOMENTUM)?;
        velocity.add_scaled(1.0, &update.gradient)?;
        update.values.add_scaled(-RATE, velocity)
    })?;
    let work = |replica: &mut Replica<HostBuffer>, (sampler, lineage): &mut (Sampler, u64)| {
        let comm = replica.comm().clone();
        let mut stop = [u8::from(folder.join("stop").exists())];
        comm.allreduce(&mut stop, ReduceOp::Max)?;
        if stop == [1] {
            replica.check_replicas()?;
            return Ok(Next::Stop);
        }
        // Ranks take turns to be late, so that a fault finds them at different points of a step.
        std::thread::sleep(Duration::from_micros((replica.steps() + comm.rank() as u64) % 4 * 500));
        let group = (comm.membership().generation, &comm.membership().ranks);
        *lineage = BuildHasherDefault::<DefaultHasher>::default().hash_one((*lineage, group));
        let rows = sampler.next_batch(&comm);
        let slope = slope(&rows) * replica.loss_scale(rows.len());
        let gradient = |length| Some(HostBuffer::from(Vec::from_iter((0..length).map(|at| slope * direction(at)))));
        replica.accumulate(LENGTHS.map(gradient).into(), 0.0, rows.len())?;
        Ok(Next::Step)
    };

    let mut unbroken = unbroken();
    while trainer.step(work)?.is_some() {
        let step = trainer.steps();
        let (_, expected) = unbroken.find(|(number, _)| *number >= step).unwrap();
        for (at, found) in weights.iter().flat_map(|values| values.to_vec::<f64>().unwrap().into_iter().enumerate()) {
            assert!(
                (found / direction(at) - expected).abs() < 1e-6,
                "step {step}: weight {at} is {found}, not {expected}"
            );
        }
        let (membership, rank) = (trainer.comm().membership(), trainer.comm().job_rank());
        let (generation, members) = (membership.generation, membership.ranks.clone());
        println!("{}", Record { step, lineage: trainer.state().1, rank, generation, members });
        if folder.join(format!("leave-{}", std::process::id())).exists() {
            trainer.leave();
        }
    }
    Ok(())
}
