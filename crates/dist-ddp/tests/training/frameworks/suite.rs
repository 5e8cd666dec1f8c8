//! The tests that run on both frameworks. The module that includes them has a `Run` of its framework's.
//!
//! They use processes, not threads, because Burn's generator is global.

use std::path::PathBuf;

use rustix::process::{Signal, getpid, kill_process};

use super::{Checkpoints, Communicator, Options, Processes, Result, Run, Sampler, Strategy};

/// The width and the number of blocks. No tensor divides evenly among 3 or 4 ranks.
const SMALL: [usize; 2] = [7, 3];
const STRATEGIES: [Strategy; 4] =
    [Strategy::NoShard, Strategy::ShardGradOp, Strategy::FullShard, Strategy::HybridShard { group_size: 2 }];

/// The inputs and the targets of some examples.
pub(super) fn examples(numbers: &[usize], width: usize) -> [Vec<f32>; 2] {
    let inputs = numbers.iter().flat_map(|&number| (0..width).map(move |at| ((number * 31 + at * 17) as f32).sin()));
    [inputs.collect(), numbers.iter().map(|&number| (number as f32).cos()).collect()]
}

fn sampler() -> Sampler {
    Sampler::new(70, 14, 0).unwrap()
}

fn under(strategy: Strategy) -> Options {
    Options::default().strategy(strategy)
}

fn alone(comm: &Communicator) -> Result<Communicator> {
    Ok(comm.split(comm.rank(), 0)?)
}

/// The losses of the framework's own training loop, with its own optimizer.
fn expected(comm: &Communicator, steps: usize) -> Result<Vec<f64>> {
    let (alone, mut sampler) = (alone(comm)?, sampler());
    let batches = Vec::from_iter((0..steps).map(|_| sampler.next_batch(&alone)));
    let losses = Run::new(&alone, Options::default(), SMALL)?.train_without_dist(&batches)?;
    assert!(losses.windows(2).all(|pair| (pair[0] - pair[1]).abs() > 1e-3), "{losses:?}");
    Ok(losses)
}

/// Each rank cuts its share into micro-batches of another size.
fn train(comm: &Communicator, run: &mut Run, sampler: &mut Sampler, steps: usize) -> Result<Vec<f64>> {
    let step = |_| {
        sampler.next_batch(comm).chunks(comm.rank() + 2).try_for_each(|batch| run.accumulate(batch))?;
        Ok(run.finish_step()?.loss)
    };
    (0..steps).map(step).collect()
}

#[track_caller]
fn assert_close(found: &[f64], expected: &[f64], what: impl std::fmt::Debug) {
    let is_close = found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 2e-5);
    assert!(is_close, "{what:?}: {found:?}, not {expected:?}");
}

/// Runs `rank` in four processes, with a folder that they share.
fn on_four(rank: fn(&Communicator, PathBuf) -> Result) -> Vec<bool> {
    let folder = std::env::var_os("SUITE_FOLDER").is_none().then(|| tempfile::tempdir().unwrap());
    let path = folder.as_ref().map(|folder| folder.path().to_owned()).unwrap_or_default();
    let outcomes = Processes::new(4).env("SUITE_FOLDER", path).run(|backend| {
        rank(&Communicator::new(backend), std::env::var_os("SUITE_FOLDER").unwrap().into()).unwrap();
        String::new()
    });
    outcomes.iter().map(|outcome| outcome.as_ref().inspect_err(|error| eprintln!("{error}")).is_ok()).collect()
}

#[test]
fn every_strategy_agrees_with_one_process_and_exports_its_model() {
    let passed = on_four(|comm, folder| {
        let (expected, alone) = (expected(comm, 7)?, alone(comm)?);
        let all = STRATEGIES.map(under).into_iter().chain([Options::default().recompute(true)]);
        for options in all {
            let (mut run, mut sampler) = (Run::new(comm, options.clone(), SMALL)?, sampler());
            let mut losses = train(comm, &mut run, &mut sampler, 6)?;
            losses.push(run.loss_of_export(&folder.join("model"), &sampler.next_batch(&alone))?);
            assert_close(&losses, &expected, options);
        }
        Ok(())
    });
    assert_eq!(passed, [true; 4]);
}

#[test]
fn clipping_is_by_the_norm_of_the_whole_gradient() {
    let passed = on_four(|comm, _| {
        let (unclipped, alone) = (expected(comm, 5)?, alone(comm)?);
        let clipped = |comm, options: Options| {
            train(comm, &mut Run::new(comm, options.max_grad_norm(1e-4), SMALL)?, &mut sampler(), 5)
        };
        let expected = clipped(&alone, Options::default())?;
        assert!((expected[4] - unclipped[4]).abs() > 1e-3);
        for options in STRATEGIES.map(under).into_iter().chain([under(Strategy::FullShard).overlap(false)]) {
            assert_close(&clipped(comm, options.clone())?, &expected, options);
        }
        Ok(())
    });
    assert_eq!(passed, [true; 4]);
}

#[test]
fn a_checkpoint_of_four_shards_resumes_on_three_ranks_and_on_one() {
    let passed = on_four(|comm, folder| {
        let expected = expected(comm, 7)?;
        let (mut run, mut first) = (Run::new(comm, under(Strategy::FullShard), SMALL)?, sampler());
        train(comm, &mut run, &mut first, 3)?;
        run.save(&mut Checkpoints::new(comm, &folder), &first)?;
        drop(run);
        let group = comm.split(usize::from(comm.rank() == 3), 0)?;
        for (size, strategy) in [(3, Strategy::FullShard), (1, Strategy::NoShard)] {
            comm.barrier()?;
            if group.world_size() == size {
                let mut run = Run::new(&group, under(strategy), SMALL)?;
                let mut sampler = run.resume(&mut Checkpoints::new(&group, &folder), sampler())?;
                assert_close(&train(&group, &mut run, &mut sampler, 4)?, &expected[3..], strategy);
            }
        }
        Ok(comm.barrier()?)
    });
    assert_eq!(passed, [true; 4]);
}

fn survive(comm: &Communicator, folder: PathBuf, strategy: Strategy) -> Result {
    let (expected, mut losses) = (expected(comm, 7)?, vec![f64::NAN; 7]);
    let run = Run::new(comm, under(strategy).fault_tolerant(true), SMALL)?;
    let next_batch = |comm: &Communicator, steps: u64, sampler: &mut Sampler| {
        if steps == 3 && comm.job_rank() == 0 {
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        (steps < 7).then(|| sampler.next_batch(comm))
    };
    let report = |steps: u64, loss| losses[steps as usize - 1] = loss;
    let lost = run.train_with_trainer(Checkpoints::new(comm, folder), sampler(), next_batch, report)?;
    assert_eq!(lost, [0]);
    assert_close(&losses, &expected, strategy);
    Ok(())
}

#[test]
fn a_fully_sharded_model_survives_a_killed_rank() {
    assert_eq!(on_four(|comm, folder| survive(comm, folder, Strategy::FullShard)), [false, true, true, true]);
}

#[test]
fn a_replicated_model_survives_a_killed_rank() {
    assert_eq!(on_four(|comm, folder| survive(comm, folder, Strategy::NoShard)), [false, true, true, true]);
}

#[test]
#[ignore = "it takes 2 GB"]
fn full_sharding_peaks_at_under_half_the_memory() {
    let passed = on_four(|comm, _| {
        let peak = |strategy| -> Result<u64> {
            std::fs::write("/proc/self/clear_refs", "5")?;
            train(comm, &mut Run::new(comm, under(strategy), [1024, 32])?, &mut Sampler::new(8, 4, 0)?, 2)?;
            let status = std::fs::read_to_string("/proc/self/status")?;
            let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
            Ok(peak.ok_or("no VmHWM")?.parse::<u64>()? / 1024)
        };
        let (sharded, replicated) = (peak(Strategy::FullShard)?, peak(Strategy::NoShard)?);
        eprintln!("rank {}: FullShard {sharded} MiB, NoShard {replicated} MiB", comm.rank());
        assert!(2 * sharded < replicated);
        Ok(())
    });
    assert_eq!(passed, [true; 4]);
}
