//! Jobs under `distrun --min-ranks` that lose a rank before their first step.

use std::time::Duration;

use dist::ddp::{Buffer, Checkpoints, HostBuffer, Next, Options, Parameter, Replica, Strategy, Trainer};
use dist::{Communicator, Transport};
use rustix::process::Signal;

use crate::harness::{Job, Spec, TRANSPORTS, folder, mark, ranks_run, send_self};
use crate::regrouping::carry_on;

/// Whether `variable` lists this process, which is one of the job's first.
fn is_named_in(variable: &str) -> bool {
    let value = |name| std::env::var(name).unwrap_or_default();
    value("DIST_JOIN").is_empty() && value("RANK").len() == 1 && value(variable).contains(&value("RANK"))
}

/// The ranks in `AT_ONCE` are killed before they call the library, and those in `WAITING` while they wait for `LATE`.
pub(crate) fn meet() {
    if is_named_in("AT_ONCE") {
        send_self(Signal::KILL);
    } else if is_named_in("LATE") {
        let killed = std::env::var("KILLED").unwrap();
        while !std::fs::exists(&killed).unwrap() {
            std::thread::sleep(Duration::from_millis(10));
        }
        std::thread::sleep(Duration::from_millis(200));
    } else if is_named_in("WAITING") {
        std::thread::spawn(|| {
            std::thread::sleep(Duration::from_millis(300));
            std::fs::write(std::env::var("KILLED").unwrap(), "").unwrap();
            send_self(Signal::KILL)
        });
    }
    ranks_run(|comm| carry_on(comm, |_| true));
}

#[track_caller]
pub(crate) fn ends_with(job: &mut Job, process: usize, event: &str, ranks: usize) {
    let (code, output) = job.exit(process);
    job.check(code == Some(0) && output.matches(event).count() == ranks, || format!("status {code:?}, for `{event}`"));
}

#[test]
fn a_job_starts_without_the_ranks_that_are_killed_before_all_have_met() {
    meet();
    let spec = || Spec::new(3, Transport::Auto);
    let waiting = |rank: usize| {
        let killed = folder(&format!("waiting-{rank}")).join("killed");
        spec().env("WAITING", rank).env("LATE", 2).env("KILLED", killed.display())
    };
    let jobs = [
        (spec().env("AT_ONCE", "01").launch("--min-ranks 1"), "@with [2]", 1),
        (waiting(0).launch("--min-ranks 2"), "@with [1, 2]", 2),
        (waiting(1).launch("--min-ranks 2"), "@with [0, 2]", 2),
        (spec().env("AT_ONCE", 0).launch("--min-ranks 3 --elastic"), "@with [1, 2, 3]", 3),
    ];
    jobs.into_iter().for_each(|(mut job, event, ranks)| ends_with(&mut job, 0, event, ranks));

    let (code, output) = spec().env("AT_ONCE", 1).launch("--min-ranks 3").exit(0);
    assert!(code != Some(0) && output.contains("too few ranks") && !output.contains("@with"), "{output}");
}

#[test]
fn ranks_may_be_killed_at_any_moment_of_start_up() {
    if is_named_in("VICTIMS") {
        let delay = Duration::from_micros(std::env::var("DELAY").unwrap().parse().unwrap());
        std::thread::spawn(move || {
            std::thread::sleep(delay);
            send_self(Signal::KILL)
        });
    }
    ranks_run(|comm| carry_on(comm, |comm| comm.world_size() == 2));
    for round in 0..std::env::var("STARTS").map_or(6, |rounds| rounds.parse().unwrap()) {
        let (victims, left) = [("01", [2, 3]), ("13", [0, 2]), ("02", [1, 3])][round % 3];
        let spec = Spec::new(4, TRANSPORTS[round % 2]).env("VICTIMS", victims).env("DELAY", round * 7919 % 40_000);
        ends_with(&mut spec.launch("--min-ranks 2"), 0, &format!("@with {left:?}"), 2);
    }
}

/// Takes steps of 1 from a weight of 10, up to step `STEPS`.
fn train(comm: &Communicator, strategy: Strategy) -> dist::ddp::Result<()> {
    let kill_if = |variable| is_named_in(variable).then(|| send_self(Signal::KILL));
    let (weights, steps) = (HostBuffer::from(vec![10f32; 6]), std::env::var("STEPS").unwrap().parse::<u64>().unwrap());
    kill_if("BEFORE_MODEL");
    let options = Options::default().strategy(strategy).fault_tolerant(true);
    let replica = Replica::new(comm, vec![Parameter::new("w", &[6], weights.clone())], options)?;
    let trainer = Trainer::new(replica, (), &[], |update, _| update.values.add_scaled(-1.0, &update.gradient))?;
    kill_if("BEFORE_CHECKPOINT");
    let mut trainer = trainer.with_checkpoints(Checkpoints::new(comm, std::env::var("FOLDER").unwrap()), 0)?;
    let mut work = |replica: &mut Replica<HostBuffer>, _: &mut ()| {
        if replica.steps() == steps {
            return Ok(Next::Stop);
        }
        replica.accumulate(vec![Some(vec![replica.loss_scale(1) as f32; 6].into())], 0.0, 1)?;
        Ok(Next::Step)
    };
    let taken = std::iter::from_fn(|| trainer.step(&mut work).unwrap()).count();
    assert!(weights.to_vec::<f32>()?.iter().all(|weight| (weight + steps as f32 - 10.0).abs() < 1e-5));
    mark(&format!("{taken} steps without {:?}", trainer.ranks_lost()));
    Ok(())
}

#[test]
fn training_begins_though_ranks_are_killed_while_the_model_is_made_and_loaded() {
    ranks_run(|comm| {
        train(comm, if std::env::var("SHARDED").is_ok() { Strategy::ShardGradOp } else { Strategy::NoShard }).unwrap();
        Ok(())
    });
    for (name, victim) in [("SHARDED", 0), ("WHOLE", 1)] {
        let spec = Spec::new(3, Transport::Auto).env(name, 1).env("FOLDER", folder(name).display());
        let mut job = spec.clone().env("STEPS", 2).env("BEFORE_MODEL", victim).launch("--min-ranks 2");
        ends_with(&mut job, 0, &format!("@2 steps without [{victim}]"), 2);
        assert_eq!(job.exit(0).1.contains("starts from the values of rank 1"), victim == 0);
        let mut job = spec.env("STEPS", 5).env("BEFORE_CHECKPOINT", victim).launch("--min-ranks 2");
        ends_with(&mut job, 0, &format!("@3 steps without [{victim}]"), 2);
    }
}
