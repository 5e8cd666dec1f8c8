//! The helpers that users test with.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use dist_transport::testing::{Processes, RankFailure, Simulation};
use dist_transport::{Backend, Config, SimulatedBackend, TransportError};

fn failure(simulation: Simulation, rank: impl Fn(Arc<dyn Backend>) + Sync) -> String {
    *panic::catch_unwind(AssertUnwindSafe(|| simulation.run(rank))).unwrap_err().downcast().unwrap()
}

#[test]
fn a_deadlock_fails_with_who_waits_for_whom() {
    let message = failure(Simulation::new(3).seed(41), |backend| match backend.rank() {
        0 => backend.barrier().unwrap(),
        1 => backend.recv(&mut [], 2).unwrap(),
        _ => backend.send(&vec![0; 4 << 20], 0).unwrap(),
    });
    let expected = "the simulation with seed 41 failed: deadlock:\n  rank 0 waits for rank 2 in call 1, barrier\n  \
                    rank 1 waits for rank 2 in recv\n  rank 2 waits for rank 0 in send";
    assert_eq!(message, expected);
}

#[test]
fn a_timed_wait_and_a_busy_rank_are_no_deadlock() {
    Simulation::new(2).run(|backend| {
        if backend.rank() == 0 {
            backend.recv_timeout(&mut [], 1, Duration::from_millis(700)).unwrap_err();
            thread::sleep(Duration::from_millis(700));
        }
        backend.barrier().unwrap();
    });
}

#[test]
fn a_panic_is_reported_before_its_victims_and_with_the_seed() {
    let message = failure(Simulation::new(4).seed(9), |backend| {
        assert_ne!(backend.rank(), 2, "no twos");
        backend.barrier().unwrap();
    });
    assert!(message.starts_with("the simulation with seed 9 failed: rank 2 panicked") && message.contains("no twos"));
}

#[test]
fn the_seed_sets_the_moment_of_a_crash() {
    let crash = |seed| {
        let simulation = Simulation::new(3).seed(seed).delays(Duration::from_micros(200)).crash(1, 0..100);
        let outcomes = simulation.run(|backend| {
            let step = || if backend.rank() == 1 { backend.send(&[], 0) } else { backend.recv(&mut [], 1) };
            (0..).find_map(|count| Some((count, step().err()?.rank()))).unwrap()
        });
        assert!(outcomes.iter().all(|&(_, culprit)| culprit == Some(1)), "seed {seed}: {outcomes:?}");
        outcomes[1].0
    };
    let moments: Vec<usize> = (0..10).map(crash).collect();
    assert_eq!(moments, (0..10).map(crash).collect::<Vec<_>>());
    assert!(moments.iter().any(|&moment| moment != moments[0]));
}

#[test]
fn each_side_of_a_partition_loses_the_other() {
    let first_error = |backend: Arc<dyn Backend>| (0..).find_map(|_| backend.barrier().err()).unwrap().rank();
    assert_eq!(Simulation::new(4).partition(&[2, 3], 5..9).run(first_error), [Some(2), Some(2), Some(0), Some(0)]);
}

#[test]
fn hosts_set_the_local_ranks() {
    let places = Simulation::new(3).hosts(&[7, 3, 7]).run(|backend| (backend.local_rank(), backend.local_world_size()));
    assert_eq!(places, [(0, 2), (0, 1), (1, 2)]);
}

#[test]
fn the_jobs_timeout_blames_the_end_of_a_ring() {
    let config = Config { timeout: Duration::from_secs(1), ..Config::default() };
    Simulation::new(4).config(config).run(|backend| {
        let mailbox = backend.group().mailbox();
        if backend.rank() == 1 {
            mailbox.wait(None, || mailbox.try_recv(2, |_, _| ()).err());
            return;
        }
        let error = backend.recv(&mut [], (backend.rank() + 3) % 4).unwrap_err();
        assert!(matches!(&error, TransportError::Timeout { late, .. } if late == &[1]), "{error}");
    });
}

#[test]
fn a_group_needs_a_rank() {
    for size in [0, 1 << 20] {
        assert!(matches!(SimulatedBackend::create_group(size), Err(TransportError::InvalidWorldSize { .. })));
    }
}

#[test]
fn processes_give_back_results_panics_and_deaths() {
    let results = Processes::new(3).env("WORD", "two\nlines").run(|backend| match backend.rank() {
        0 => std::env::var("WORD").unwrap(),
        1 => panic!("on purpose"),
        _ => std::process::exit(7),
    });
    assert_eq!(results[..2], [Ok("two\nlines".to_owned()), Err(RankFailure::Panicked("on purpose".to_owned()))]);
    assert!(matches!(results[2], Err(RankFailure::Exited(status)) if status.code() == Some(7)));
}

#[test]
fn processes_end_at_the_deadline() {
    let results = Processes::new(1).deadline(Duration::from_millis(300)).run(|_| {
        loop {
            thread::park();
        }
    });
    assert_eq!(results, [Err(RankFailure::TimedOut)]);
}

#[test]
fn an_exit_without_dropping_the_backend_is_a_goodbye() {
    let results = Processes::new(2).run(|backend| {
        if backend.rank() == 0 {
            backend.send(&[5; 500_000], 1).unwrap();
            std::process::exit(0);
        }
        let error = backend.barrier().unwrap_err();
        backend.recv(&mut vec![0; 500_000], 0).unwrap();
        error.to_string()
    });
    assert_eq!(results[1], Ok("rank 0 left without making this call".to_owned()));
}

#[test]
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn a_panic_that_does_not_drop_the_backend_is_no_goodbye() {
    let results = Processes::new(3).run(|backend| {
        if backend.rank() == 0 {
            // How the runtime ends a program whose `main` has panicked.
            std::process::exit(101);
        }
        backend.recv(&mut [], 0).unwrap_err().to_string()
    });
    assert_eq!(results[1..], vec![Ok("rank 0 was lost: it panicked".to_owned()); 2]);
}

#[test]
#[should_panic(expected = "rank 1: it panicked: on purpose")]
fn a_check_fails_if_any_process_does() {
    Processes::new(2).check(|backend| assert!(backend.rank() == 0, "on purpose"));
}
