//! The program that every process runs, and the same training as plain arithmetic.

use std::path::Path;
use std::sync::LazyLock;

use dist_collectives::Communicator;
use dist_ddp::{
    Buffer, Checkpoints, DdpError, Ending, HostBuffer, Next, Options, Parameter, Replica, Sampler, Trainer,
};
use dist_transport::testing::Simulation;

use crate::plan::{Fault, Plan};

pub(crate) const STEPS: u64 = 8;
pub(crate) const BATCH: usize = 11;
/// The lengths of the trained parameters. One is shorter than most groups.
const LENGTHS: [usize; 2] = [7, 2];

/// What a process knew when a step had returned.
#[derive(Clone, Debug)]
pub(crate) struct Moment {
    pub(crate) job_rank: usize,
    pub(crate) steps: u64,
    pub(crate) steps_lost: u64,
    pub(crate) examples: u64,
    /// The loss, the weights, and what the state and the model's buffer have counted.
    pub(crate) numbers: Vec<f64>,
}

#[derive(Debug, Default)]
pub(crate) struct Life {
    pub(crate) is_joiner: bool,
    pub(crate) began_to_train: bool,
    /// For each run of the work: the generation, its job ranks, and the steps before it.
    pub(crate) attempts: Vec<(u64, Vec<usize>, u64)>,
    pub(crate) moments: Vec<Moment>,
    /// Its weights, if it has seen the training to its end.
    pub(crate) last_weights: Option<Vec<f64>>,
    pub(crate) ending: Option<Ending>,
    pub(crate) ranks_lost: Vec<usize>,
    pub(crate) steps_lost: u64,
    pub(crate) error: Option<DdpError>,
}

fn sampler() -> Sampler {
    Sampler::new(37, BATCH, 5).unwrap()
}

fn first_weights() -> Vec<f64> {
    (0..LENGTHS.iter().sum()).map(|i: usize| (i as f64).cos()).collect()
}

/// The mean loss and its gradient. Each example pulls each weight its own way, so none can stand in for another.
fn learn(weights: &[f64], examples: &[usize]) -> (f64, Vec<f64>) {
    let (mut loss, mut gradient) = (0.0, vec![0.0; weights.len()]);
    for (&example, i) in examples.iter().flat_map(|example| (0..weights.len()).map(move |i| (example, i))) {
        let miss = weights[i] - ((example * 13 + i * 7) as f64).sin();
        loss += miss * miss / examples.len() as f64;
        gradient[i] += 2.0 * miss / examples.len() as f64;
    }
    (loss, gradient)
}

fn learning_rate(updates: u64) -> f64 {
    0.2 / (updates as f64).sqrt()
}

/// What [`Moment::numbers`] must be after each step.
pub(crate) static UNBROKEN: LazyLock<Vec<Vec<f64>>> = LazyLock::new(|| {
    let draw = |backend| {
        let (comm, mut sampler) = (Communicator::new(backend), sampler());
        (0..STEPS).map(|_| sampler.next_batch(&comm)).collect::<Vec<_>>()
    };
    let mut weights = first_weights();
    let mut velocity = vec![0.0; weights.len()];
    let step = |(step, batch): (u64, Vec<usize>)| {
        let (loss, gradient) = learn(&weights, &batch);
        for ((weight, velocity), gradient) in weights.iter_mut().zip(&mut velocity).zip(gradient) {
            *velocity = 0.8 * *velocity + gradient;
            *weight -= learning_rate(step) * *velocity;
        }
        [&[loss][..], &weights, &[step as f64; 2]].concat()
    };
    (1..).zip(Simulation::new(1).run(draw).remove(0)).map(step).collect()
});

pub(crate) fn live(plan: &Plan, comm: &Communicator, folder: &Path) -> Life {
    let mut life = Life { is_joiner: comm.membership().generation > 0, ..Life::default() };
    life.error = train(plan, comm, folder, &mut life).err();
    life
}

fn train(plan: &Plan, comm: &Communicator, folder: &Path, life: &mut Life) -> dist_ddp::Result<()> {
    // Only rank 0 starts with the right values, unless it may be lost before it has handed them out.
    let spares_rank_zero = |(fault, _): &(Fault, u64)| matches!(fault, Fault::Crash(1..) | Fault::Join(_));
    let is_source = comm.job_rank() == 0 || !life.is_joiner && !plan.faults.iter().all(spares_rank_zero);
    let start = if is_source { first_weights() } else { vec![f64::NAN; first_weights().len()] };
    let (a, b) = start.split_at(LENGTHS[0]);
    let [a, b, passes] = [a.to_vec(), b.to_vec(), vec![f64::from(!is_source)]].map(HostBuffer::from);
    let named = [("a", &a), ("b", &b), ("passes", &passes)];
    let parameters = named.map(|(name, values)| Parameter::new(name, &[values.len()], values.clone()));
    let options = Options::default().strategy(plan.strategy).hook(plan.hook).buffer("passes").bucket_bytes(60);
    let replica = Replica::new(comm, parameters.into(), options.fault_tolerant(true))?;
    let mut trainer = Trainer::new(replica, (sampler(), 0u64), &["velocity"], |update, state| {
        let velocity = &state.buffers[0].1;
        velocity.scale(0.8)?;
        velocity.add_scaled(1.0, &update.gradient)?;
        update.values.add_scaled(-learning_rate(state.steps), velocity)
    })?;
    if let Some(in_background) = plan.checkpoints {
        let checkpoints = Checkpoints::new(comm, folder).keep_last(2).in_background(in_background);
        trainer = trainer.with_checkpoints(checkpoints, 3)?;
    }
    life.began_to_train = true;

    let weights = || -> dist_ddp::Result<Vec<f64>> { Ok([a.to_vec()?, b.to_vec()?].concat()) };
    let mut seen_last = Vec::new();
    while let Some(step) = trainer.step(|replica, (sampler, count)| {
        let membership = replica.comm().membership();
        life.attempts.push((membership.generation, membership.ranks.clone(), replica.steps()));
        if replica.steps() == STEPS {
            seen_last = weights()?;
            return Ok(Next::Stop);
        }
        *count += 1;
        passes.add_scaled(1.0, &vec![1.0].into())?;
        // The first communicator stands for the current one here.
        for examples in sampler.next_batch(if *count % 2 == 0 { comm } else { replica.comm() }).chunks(3) {
            let (loss, mut gradient) = learn(&weights()?, examples);
            gradient.iter_mut().for_each(|part| *part *= replica.loss_scale(examples.len()));
            let of_b = gradient.split_off(LENGTHS[0]);
            replica.accumulate(vec![Some(gradient.into()), Some(of_b.into()), None], loss, examples.len())?;
        }
        Ok(Next::Step)
    })? {
        let (job_rank, steps, steps_lost) = (trainer.comm().job_rank(), trainer.steps(), trainer.steps_lost());
        let numbers = [vec![step.loss], weights()?, vec![trainer.state().1 as f64], passes.to_vec()?].concat();
        life.moments.push(Moment { job_rank, steps, steps_lost, examples: step.weight, numbers });
        if plan.leaver.is_some_and(|(rank, after)| rank == job_rank && after <= steps + 1) {
            trainer.leave();
        }
    }
    life.ending = trainer.ending();
    life.last_weights = (life.ending == Some(Ending::Stopped)).then_some(seen_last);
    (life.ranks_lost, life.steps_lost) = (trainer.ranks_lost().to_vec(), trainer.steps_lost());
    Ok(())
}
