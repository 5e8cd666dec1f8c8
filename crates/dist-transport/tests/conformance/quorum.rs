//! Who may go on, on simulated hosts.

use std::sync::Arc;
use std::time::Duration;

use dist_transport::testing::Simulation;
use dist_transport::{Backend, Config, TransportError};

/// Makes barriers, and regroups when one fails. Gives the members that made 20 in a row.
fn survive(mut backend: Arc<dyn Backend>) -> Result<Vec<usize>, TransportError> {
    while (0..20).try_for_each(|_| backend.barrier()).is_err() {
        backend = backend.regroup()?;
    }
    Ok(backend.membership().ranks.clone())
}

/// Each rank's members, or the kind of its error.
fn outcomes(job: Simulation, rank: impl Fn(Arc<dyn Backend>) -> Result<Vec<usize>, TransportError> + Sync) -> String {
    let show = |outcome| match outcome {
        Ok(ranks) => format!("{ranks:?}").replace(' ', ""),
        Err(error) => format!("{error:?}").split(' ').next().unwrap().to_owned(),
    };
    job.run(rank).into_iter().map(show).collect::<Vec<_>>().join(" ")
}

fn apart(ranks: usize) -> Simulation {
    Simulation::new(ranks).hosts(&(0..ranks).collect::<Vec<_>>())
}

fn with(change: impl FnOnce(&mut Config)) -> Config {
    let mut config = Config::default();
    change(&mut config);
    config
}

#[test]
fn only_the_majority_of_a_partition_goes_on() {
    let job = apart(5).partition(&[0, 1], 3..9);
    assert_eq!(outcomes(job, survive), "NoQuorum NoQuorum [2,3,4] [2,3,4] [2,3,4]");
}

#[test]
fn of_two_halves_the_one_with_the_lowest_rank_goes_on() {
    assert_eq!(outcomes(apart(4).partition(&[1, 2], 3..9), survive), "[0,3] NoQuorum NoQuorum [0,3]");
    assert_eq!(outcomes(apart(2).partition(&[1], 3..9), survive), "[0] NoQuorum");
}

#[test]
fn a_crash_counts_only_where_it_is_certain() {
    assert_eq!(outcomes(apart(2).crash(0, 3..9), survive), "Excluded NoQuorum");
    assert_eq!(outcomes(Simulation::new(2).crash(0, 3..9), survive), "Excluded [1]");
}

#[test]
fn the_quorum_shrinks_with_the_job() {
    // Rank 2 has sent 15 pieces at most when rank 3 crashes, so its own crash is in a later generation.
    let job = apart(5).crash(4, 0..1).crash(3, 6..7).crash(2, 24..25);
    assert_eq!(outcomes(job, survive), "[0,1] [0,1] Excluded Excluded Excluded");
}

#[test]
fn a_job_does_not_go_below_its_minimum() {
    let job = Simulation::new(3).config(with(|config| config.min_ranks = Some(3))).crash(1, 3..9);
    assert_eq!(outcomes(job, survive), "TooFewRanks Excluded TooFewRanks");
}

#[test]
fn an_elastic_job_waits_for_its_minimum() {
    let config = with(|config| (config.min_ranks, config.elastic) = (Some(3), true));
    let rank = |backend: Arc<dyn Backend>| match survive(Arc::clone(&backend)) {
        Err(TransportError::Excluded { .. }) => {
            std::thread::sleep(Duration::from_millis(50));
            let backend = backend.rejoin()?;
            assert_eq!(backend.membership().joined, [3]);
            survive(backend)
        }
        outcome => outcome,
    };
    assert_eq!(outcomes(Simulation::new(3).config(config).freeze(0, 3..9), rank), "[1,2,3] [1,2,3] [1,2,3]");
}

#[test]
fn a_rank_that_never_comes_is_put_out() {
    let config = with(|config| config.timeout = Duration::from_secs(1));
    let rank = |backend: Arc<dyn Backend>| {
        if backend.rank() == 0 {
            backend.changes().next_timeout(Duration::from_secs(60)).unwrap();
        }
        backend.regroup().map(|next| next.membership().ranks.clone())
    };
    assert_eq!(outcomes(Simulation::new(3).config(config), rank), "Excluded [1,2] [1,2]");
}

#[test]
fn a_certain_crash_counts_when_a_late_rank_is_put_out() {
    let config = with(|config| config.timeout = Duration::from_secs(1));
    let rank = |backend: Arc<dyn Backend>| {
        while backend.barrier().is_ok() {}
        let mut changes = backend.changes();
        if backend.rank() == 0 {
            (0..2).for_each(|_| _ = changes.next_timeout(Duration::from_secs(60)).unwrap());
        }
        backend.regroup().map(|next| next.membership().ranks.clone())
    };
    assert_eq!(outcomes(Simulation::new(4).config(config).crash(3, 0..9), rank), "Excluded [1,2] [1,2] Excluded");
}

#[test]
fn joiners_never_outnumber_the_members() {
    let rank = |mut backend: Arc<dyn Backend>| {
        let mut sizes = vec![backend.world_size()];
        if backend.membership().generation == 0 {
            (0..2).try_for_each(|_| backend.barrier())?;
        }
        while backend.world_size() < 7 {
            backend = backend.regroup()?;
            sizes.push(backend.world_size());
        }
        backend.barrier().map(|()| sizes)
    };
    let job = (0..5).fold(Simulation::new(2), |job, _| job.join(0, 0..1));
    assert_eq!(outcomes(job, rank), "[2,4,7] [2,4,7] [4,7] [4,7] [7] [7] [7]");
}

#[test]
fn one_rank_cannot_put_the_majority_out() {
    let config = with(|config| config.timeout = Duration::from_millis(500));
    let rank = |backend: Arc<dyn Backend>| {
        if backend.rank() != 0 {
            backend.changes().next_timeout(Duration::from_secs(60)).unwrap();
        }
        backend.regroup().map(|next| next.membership().ranks.clone())
    };
    assert_eq!(outcomes(Simulation::new(3).config(config), rank), "Timeout [1,2] [1,2]");
}

#[test]
fn an_abort_ends_a_regrouping() {
    let rank = |backend: Arc<dyn Backend>| {
        if backend.rank() == 1 {
            assert!(backend.regroup_due(Duration::from_secs(60)));
            backend.abort("enough");
        }
        backend.regroup().map(|_| Vec::new())
    };
    assert_eq!(outcomes(Simulation::new(2), rank), "Aborted Aborted");
}

#[test]
fn a_simulated_process_joins() {
    let rank = |mut backend: Arc<dyn Backend>| {
        if backend.membership().generation == 0 {
            backend.barrier()?;
            assert!(backend.regroup_due(Duration::from_secs(60)));
            backend = backend.regroup()?;
        }
        assert_eq!(backend.membership().joined, [2]);
        survive(backend)
    };
    assert_eq!(outcomes(Simulation::new(2).join(1, 0..1), rank), "[0,1,2] [0,1,2] [0,1,2]");
}
