//! Whom a timeout names, in jobs where a healthy rank looks guilty.

use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use dist_engine::{Sequence, Signature};
use dist_transport::testing::Simulation;
use dist_transport::{Backend, Result, SubBackend, TransportError};

fn sequence(backend: &dyn Backend) -> Sequence {
    backend.group().sequence(|_| "gather".to_owned())
}

/// Every rank sends rank 0 a piece, which waits for them for a second.
fn gather(backend: &dyn Backend, sequence: &mut Sequence) -> Result<()> {
    let mut call = sequence.begin(Signature([0; 3]), Some(Duration::from_secs(1)))?;
    match backend.rank() {
        0 => (1..backend.world_size()).try_for_each(|from| call.recv_into(from, &mut []))?,
        _ => call.send(0, &[])?,
    }
    call.finish_unconfirmed()
}

fn late(result: Result<()>) -> Vec<usize> {
    match result {
        Err(TransportError::Timeout { late, .. }) => late,
        other => panic!("{other:?} is no timeout"),
    }
}

/// Rank 1 makes the call and leaves, rank 2 makes it and drops the channel, and rank 3 is late.
#[test]
fn ranks_that_made_the_call_and_went_are_not_late() {
    let (went, over) = (Barrier::new(3), Barrier::new(3));
    Simulation::new(4).run(|backend| {
        let (rank, mut sequence) = (backend.rank(), sequence(&*backend));
        if rank == 1 || rank == 2 {
            gather(&*backend, &mut sequence).unwrap();
            drop(sequence);
            let _kept = Some(backend).filter(|_| rank == 2);
            went.wait();
            if rank == 2 {
                over.wait();
            }
            return;
        }
        let outcome = (rank == 0).then(|| (went.wait(), gather(&*backend, &mut sequence)).1);
        over.wait();
        assert!(outcome.is_none_or(|outcome| late(outcome) == [3]));
    });
}

/// Rank 1 is late, while a thread of its own listens to rank 2, which is not even in the group.
#[test]
fn a_thread_that_listens_does_not_pass_the_blame_on() {
    let over = Barrier::new(3);
    Simulation::new(3).run(|world| {
        if world.rank() == 2 {
            over.wait();
            return;
        }
        let pair = SubBackend::new(Arc::clone(&world), vec![0, 1]).unwrap();
        let mut sequence = sequence(&pair);
        let outcome = thread::scope(|scope| {
            if world.rank() == 1 {
                scope.spawn(|| world.recv(&mut [], 2));
                thread::sleep(Duration::from_millis(500));
            }
            pair.barrier().unwrap();
            let outcome = (world.rank() == 0).then(|| gather(&pair, &mut sequence));
            over.wait();
            outcome
        });
        assert!(outcome.is_none_or(|outcome| late(outcome) == [1]));
    });
}
