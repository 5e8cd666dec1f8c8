//! Typed messages between two ranks.

use dist_collectives::{CollectiveError, ElementType};
use dist_transport::{Transport, TransportError};

use crate::{simulate, spawn};

#[test]
fn a_wrong_type_or_length_leaves_the_message_queued() {
    simulate(2, |comm| {
        if comm.rank() == 0 {
            comm.send(&[1.5f32, 2.5], 1).unwrap();
        }
        comm.barrier().unwrap();
        if comm.rank() == 1 {
            let error = comm.recv(&mut [0i32; 2], 0).unwrap_err();
            let (i32, f32) = (ElementType::I32, ElementType::F32);
            assert!(
                matches!(error, CollectiveError::TypeMismatch { rank: 0, expected, actual } if (expected, actual) == (i32, f32))
            );
            let error = comm.recv(&mut [0f32; 3], 0).unwrap_err();
            assert!(matches!(error, CollectiveError::Transport(TransportError::SizeMismatch { .. })), "{error}");
            let mut data = [0f32; 2];
            comm.recv(&mut data, 0).unwrap();
            assert_eq!(data, [1.5, 2.5]);
        }
    });
}

#[test]
fn a_ring_of_any_size_passes_large_messages() {
    for ranks in 1..=3 {
        simulate(ranks, |comm| {
            let (next, previous) = ((comm.rank() + 1) % ranks, (comm.rank() + ranks - 1) % ranks);
            let mut got = vec![9; 1 << 20];
            comm.sendrecv(&vec![comm.rank() as u64; 1 << 20], next, &mut got, previous).unwrap();
            assert!(got.iter().all(|&value| value == previous as u64));
        });
    }
}

#[test]
fn a_batch_progresses_together_and_keeps_its_order() {
    spawn(2, Transport::Tcp, |comm| {
        let other = 1 - comm.rank();
        let (large, small) = (vec![comm.rank() as f64; 2 << 20], [comm.rank() as u8; 3]);
        let (mut got_large, mut got_small) = (vec![9.0; large.len()], [9; 3]);
        let sends = comm.batch().send(&large, other).send(&small, other);
        sends.recv(&mut got_large, other).recv(&mut got_small, other).run().unwrap();
        assert!(got_large.iter().all(|&value| value == other as f64) && got_small == [other as u8; 3]);
    });
}

#[test]
fn a_receiver_need_not_know_the_length() {
    simulate(2, |comm| {
        let mut got = Vec::<u64>::new();
        for len in [3, 3, 1 << 20, 0, 1] {
            let message: Vec<u64> = (0..len).collect();
            if comm.rank() == 0 {
                comm.send(&message, 1).unwrap();
            } else {
                let error = comm.recv_uneven(&mut Vec::<f64>::new(), 0).unwrap_err();
                assert!(matches!(error, CollectiveError::TypeMismatch { .. }), "{error}");
                comm.recv_uneven(&mut got, 0).unwrap();
                assert!(got == message);
            }
        }
    });
}

#[test]
fn a_transfer_without_a_peer_is_left_out() {
    for ranks in [1, 3] {
        simulate(ranks, |comm| {
            let (before, after) = (comm.rank().checked_sub(1), Some(comm.rank() + 1).filter(|&rank| rank < ranks));
            let mut got = [9];
            comm.batch().send(&[comm.rank() as u64], after).recv(&mut got, before).run().unwrap();
            assert_eq!(got, [before.map_or(9, |rank| rank as u64)]);
        });
    }
}
