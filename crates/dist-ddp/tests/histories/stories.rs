//! Single histories, whose outcome is known exactly.

use std::time::Duration;

use dist_collectives::Communicator;
use dist_ddp::{Checkpoints, DdpError, Ending, HostBuffer, Next, Options, Parameter, Replica, Strategy, Trainer};
use dist_transport::testing::Simulation;

use crate::judge::judge;
use crate::plan::{Fault, Plan};
use crate::rank::STEPS;

const HYBRID: Strategy = Strategy::HybridShard { group_size: 2 };

#[test]
fn a_rank_leaves_after_the_next_step_with_nothing_lost_under_every_strategy() {
    for (leaver, strategy) in [Strategy::FullShard, Strategy::NoShard, HYBRID, Strategy::ShardGradOp].iter().enumerate()
    {
        let plan = Plan { leaver: Some((leaver, 3)), ..Plan::unbroken(4, *strategy) };
        let lives = plan.run();
        judge(&plan, &lives);
        for (rank, life) in lives.iter().enumerate() {
            let steps = if rank == leaver { 3 } else { STEPS as usize };
            assert!(life.error.is_none() && life.moments.len() == steps && life.ranks_lost.is_empty(), "{life:?}");
            assert_eq!(life.ending, Some(if rank == leaver { Ending::Left } else { Ending::Stopped }));
            assert_eq!(life.attempts.len(), steps + usize::from(rank != leaver), "no work is done twice");
        }
    }
}

#[test]
fn where_too_few_would_remain_all_ranks_end_together() {
    let plan = Plan { leaver: Some((1, 3)), min_ranks: Some(3), ..Plan::unbroken(3, Strategy::FullShard) };
    assert!(plan.run().iter().all(|life| life.ending == Some(Ending::TooFewRanks) && life.moments.len() == 3));
}

/// This covers a vote that some ranks pass and others fail, and the very last step.
#[test]
fn a_crash_before_any_piece_is_survived() {
    for (ranks, strategy) in [(3, Strategy::NoShard), (4, HYBRID)] {
        for piece in (0..).step_by(if strategy == HYBRID { 3 } else { 1 }) {
            let victim = piece as usize % ranks;
            let plan =
                Plan { seed: piece, faults: vec![(Fault::Crash(victim), piece)], ..Plan::unbroken(ranks, strategy) };
            let lives = plan.run();
            judge(&plan, &lives);
            if lives.iter().all(|life| life.error.is_none()) {
                assert!(piece > 5 * STEPS);
                break;
            }
        }
    }
}

fn trainer(comm: &Communicator, len: usize, options: Options) -> dist_ddp::Result<Trainer<HostBuffer, ()>> {
    let parameters = vec![Parameter::new("w", &[len], HostBuffer::from(vec![0f32; len]))];
    Trainer::new(Replica::new(comm, parameters, options.allow_unused(true))?, (), &[], |_, _| Ok(()))
}

fn tolerant() -> Options {
    Options::default().fault_tolerant(true)
}

#[test]
fn a_joiner_with_another_model_fails_alone() {
    let outcomes = Simulation::new(2).join(0, 40..41).run(|backend| {
        let comm = Communicator::new(backend);
        let mut trainer = trainer(&comm, if comm.job_rank() < 2 { 4 } else { 5 }, tolerant())?;
        let until_it_is_gone = |replica: &mut Replica<HostBuffer>, _: &mut ()| {
            Ok(if replica.comm().membership().generation < 2 { Next::Step } else { Next::Stop })
        };
        while trainer.step(until_it_is_gone)?.is_some() {}
        Ok::<_, DdpError>(())
    });
    assert!(matches!(outcomes[..], [Ok(()), Ok(()), Err(DdpError::Disagreement { rank: 2, .. })]), "{outcomes:?}");
}

#[test]
fn misuse_is_refused_by_name() {
    let says = |error: Option<DdpError>, expected: &str| {
        let message = error.expect(expected).to_string();
        assert!(message.contains(expected), "{message}");
    };
    Simulation::new(2).run(|backend| {
        let comm = Communicator::new(backend);
        says(trainer(&comm, 4, Options::default()).err(), "Options::fault_tolerant");
        says(trainer(&comm.split(comm.rank(), 0).unwrap(), 4, tolerant()).err(), "not on a sub-group");
        let one = Checkpoints::new(&comm, "000001-step-1");
        says(trainer(&comm, 4, tolerant()).unwrap().with_checkpoints(one, 0).err(), "is one checkpoint");
        let mut trainer = trainer(&comm, 4, tolerant()).unwrap();
        let stops_alone = trainer.step(|replica, _| {
            says(replica.finish_step(0.1, |_, _| Ok(())).err(), "`finish_step` is not for a fault-tolerant model");
            Ok(if replica.comm().rank() == 1 { Next::Stop } else { Next::Step })
        });
        says(stops_alone.err(), "rank 1 has Next::Stop, but rank 0 has a step");
        says(trainer.step(|_, _| Ok(Next::Step)).err(), "has left the job");
    });
    Simulation::new(2).run(|backend| {
        let (comm, w) = (Communicator::new(backend), Parameter::new("w", &[1], HostBuffer::from(vec![0f32])));
        let replica = Replica::new(&comm, vec![w], tolerant()).unwrap();
        let mut trainer = Trainer::new(replica, comm.rank(), &[], |_, _| Ok(())).unwrap();
        says(trainer.step(|_, _| Ok(Next::Stop)).err(), "state must be the same on all ranks");
    });
}

#[test]
fn an_error_of_one_ranks_own_is_returned_to_it_and_the_others_go_on() {
    let outcomes = Simulation::new(3).run(|backend| {
        let mut trainer = trainer(&Communicator::new(backend), 4, tolerant())?;
        let work = |replica: &mut Replica<HostBuffer>, _: &mut ()| match (replica.steps(), replica.comm().job_rank()) {
            (2, 0) => Err("no such file".into()),
            (5, _) => Ok(Next::Stop),
            // The others' errors have lost their type, as those that pass through a user's code may.
            _ => replica.barrier().map(|()| Next::Step).map_err(|error| error.to_string().into()),
        };
        while trainer.step(work)?.is_some() {}
        Ok::<_, DdpError>((trainer.steps(), trainer.ranks_lost().to_vec()))
    });
    let outcomes: Vec<_> = outcomes.into_iter().map(|outcome| outcome.map_err(|error| error.to_string())).collect();
    assert_eq!(outcomes, [Err("no such file".into()), Ok((5, vec![0])), Ok((5, vec![0]))]);
}

#[test]
fn a_failure_that_no_regroup_cures_is_returned() {
    let attempts = Simulation::new(2).run(|backend| {
        let (mut trainer, mut attempts) = (trainer(&Communicator::new(backend), 4, tolerant()).unwrap(), 0);
        let error = trainer.step(|replica, _| {
            attempts += 1;
            let comm = replica.comm().with_timeout(Duration::from_millis(20));
            comm.recv(&mut [0u8], 1 - comm.rank())?;
            Ok(Next::Step)
        });
        assert!(error.as_ref().is_err_and(|error| error.to_string().contains("timed out")), "{error:?}");
        attempts
    });
    assert!(attempts.iter().all(|attempts| *attempts <= 3) && attempts.contains(&3), "{attempts:?}");
}
