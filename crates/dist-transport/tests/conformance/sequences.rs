//! Rules for collective calls, as far as the transport knows them.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use dist_engine::{IN_FLIGHT, Sequence, Signature};
use dist_transport::{Backend, Result, TransportError};

use crate::messages::pattern;

fn sequence(backend: &dyn Backend) -> Sequence {
    backend.group().sequence(|Signature([what, ..])| format!("operation {what}"))
}

fn meet(sequence: &mut Sequence, what: u64, timeout: Option<Duration>) -> Result<()> {
    let mut call = sequence.begin(Signature([what, 0, 0]), timeout)?;
    call.barrier()?;
    call.finish();
    Ok(())
}

pub(crate) fn a_barrier_waits_for_the_last_rank(backend: Arc<dyn Backend>) {
    for last in 0..3 {
        if backend.rank() == last {
            for other in (0..3).filter(|&other| other != last) {
                let early = backend.recv_timeout(&mut [], other, Duration::from_millis(20));
                assert!(matches!(early, Err(TransportError::Timeout { .. })), "rank {other} passed the barrier");
            }
        }
        backend.barrier().unwrap();
        if backend.rank() == last {
            (0..3).filter(|&other| other != last).for_each(|other| backend.recv(&mut [], other).unwrap());
        } else {
            backend.send(&[], last).unwrap();
        }
    }
}

pub(crate) fn pieces_in_flight_never_wait_for_the_receiver(backend: Arc<dyn Backend>) {
    let (peer, len, mut sequence) = (1 - backend.rank(), backend.group().max_piece(), sequence(&*backend));
    for round in 0..12 {
        let mut call = sequence.begin(Signature([1, 2, 3]), None).unwrap();
        let piece = pattern(round, len);
        (0..IN_FLIGHT).for_each(|_| call.send(peer, &[&piece[..7], &[], &piece[7..]]).unwrap());
        (1..IN_FLIGHT).for_each(|_| call.recv_with(peer, len, |bytes| assert!(*bytes == piece)).unwrap());
        let mut got = vec![0; len];
        call.recv_into(peer, &mut got).unwrap();
        assert!(got == piece);
        call.barrier().unwrap();
        call.finish();
    }
}

pub(crate) fn calls_that_differ_fail_on_every_rank(backend: Arc<dyn Backend>) {
    let mut sequence = sequence(&*backend);
    meet(&mut sequence, 1, None).unwrap();
    let error = meet(&mut sequence, if backend.rank() == 0 { 5 } else { 6 }, None).unwrap_err();
    let TransportError::CallMismatch { number: 2, rank, call, other_call, .. } = &error else { panic!("{error}") };
    // Rank 0 is the odd one, unless the third rank had not come yet to break the tie.
    assert_eq!(
        [call, other_call],
        if *rank == 0 { ["operation 5", "operation 6"] } else { ["operation 6", "operation 5"] }
    );
    assert!(matches!(meet(&mut sequence, 1, None), Err(TransportError::CallMismatch { number: 2, .. })));
    backend.barrier().expect("other channels still work");
}

pub(crate) fn calls_that_never_meet_fail_too(backend: Arc<dyn Backend>) {
    let mut sequence = sequence(&*backend);
    let mut call = sequence.begin(Signature([backend.rank() as u64, 0, 0]), None).unwrap();
    let error = call.recv_into(1 - backend.rank(), &mut []).unwrap_err();
    assert_eq!(error.to_string(), "ranks disagree on call 1: rank 1 made operation 1, but rank 0 made operation 0");
}

/// No piece passes for longer than a record is.
pub(crate) fn an_unseen_difference_fails_the_next_barrier(backend: Arc<dyn Backend>) {
    let mut sequence = sequence(&*backend);
    let what = |number| if number == 3 && backend.rank() == 1 { 8 } else { 7 };
    let calls = (1..1000).try_for_each(|n| sequence.begin(Signature([what(n), 0, 0]), None)?.finish_unconfirmed());
    let error = calls.and_then(|()| meet(&mut sequence, 0, None)).unwrap_err();
    assert!(matches!(error, TransportError::CallMismatch { number: 3, .. }), "{error}");
    assert!(error.to_string().contains("rank 1 made operation 8"), "{error}");
}

pub(crate) fn a_dropped_sequence_fails_its_peers(backend: Arc<dyn Backend>) {
    let mut sequence = sequence(&*backend);
    meet(&mut sequence, 1, None).unwrap();
    if backend.rank() == 0 {
        assert!(matches!(meet(&mut sequence, 1, None), Err(TransportError::ChannelClosed { rank: 1 })));
    }
    drop(sequence);
    backend.barrier().unwrap();
}

/// Rank 2 is late. Rank 3 waits for it in a receive, and so is late for the others' call, but not to blame.
pub(crate) fn a_late_rank_is_named_by_all(backend: Arc<dyn Backend>) {
    let (mut sequence, mailbox) = (sequence(&*backend), backend.group().mailbox());
    backend.barrier().unwrap();
    let error = match backend.rank() {
        2 => {
            while mailbox.try_recv(0, |_, _| ()).is_ok() {
                thread::sleep(Duration::from_millis(10));
            }
            backend.barrier()
        }
        3 => backend.recv(&mut [], 2),
        _ => meet(&mut sequence, 1, Some(Duration::from_millis(1500))),
    };
    let error = error.unwrap_err();
    assert!(matches!(&error, TransportError::Timeout { late, .. } if late == &[2]), "{error}");
}
