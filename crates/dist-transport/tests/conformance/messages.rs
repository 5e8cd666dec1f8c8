//! Rules for sends and receives.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use dist_engine::Transfer;
use dist_transport::{Backend, SubBackend, TransportError};

const MIB: usize = 1 << 20;

/// Bytes that depend on `seed` and whose period divides no piece.
pub(crate) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes =
        (0..4099).map(|at| (at * 7 + at / 256 + seed * 31) as u8).collect::<Vec<_>>().repeat(len / 4099 + 1);
    bytes.truncate(len);
    bytes
}

pub(crate) fn expect(backend: &dyn Backend, from: usize, seed: usize, len: usize) {
    let mut got = vec![0; len];
    backend.recv(&mut got, from).unwrap();
    assert!(got == pattern(seed, len), "the message of {len} bytes with seed {seed} is wrong");
}

pub(crate) fn a_world_of_one_works(backend: Arc<dyn Backend>) {
    assert_eq!((backend.rank(), backend.world_size(), backend.local_rank(), backend.local_world_size()), (0, 1, 0, 1));
    backend.barrier().unwrap();
}

pub(crate) fn bad_ranks_are_refused(backend: Arc<dyn Backend>) {
    let me = backend.rank();
    assert!(matches!(backend.send(&[], 2), Err(TransportError::InvalidRank { rank: 2, world_size: 2 })));
    assert!(matches!(backend.recv(&mut [], usize::MAX), Err(TransportError::InvalidRank { .. })));
    let sub = |members| SubBackend::new(Arc::clone(&backend), members).unwrap_err();
    assert!(matches!(sub(vec![]), TransportError::InvalidWorldSize { world_size: 0, .. }));
    assert!(matches!(sub(vec![me, 2]), TransportError::InvalidRank { rank: 2, .. }));
    assert!(matches!(sub(vec![1 - me]), TransportError::NotAMember { rank } if rank == me));
    backend.barrier().unwrap();
}

pub(crate) fn every_length_arrives_whole_and_in_order(backend: Arc<dyn Backend>) {
    let edges = [1, 224, 1000, 4096, 8168, 1 << 16, 1 << 17, 1 << 18, 2 * MIB, 5 * MIB];
    let lengths = edges.into_iter().flat_map(|edge| [edge - 1, edge, edge + 1]).chain((0..600).map(|n| n * 13));
    for sender in 0..2 {
        for (seed, len) in lengths.clone().enumerate() {
            if backend.rank() == sender {
                backend.send(&pattern(seed, len), 1 - sender).unwrap();
            } else {
                expect(&*backend, sender, seed, len);
            }
        }
    }
}

pub(crate) fn every_rank_reaches_every_other(backend: Arc<dyn Backend>) {
    let me = backend.rank();
    let others = (0..backend.world_size()).filter(|&rank| rank != me);
    others.clone().for_each(|to| backend.send(&pattern(me * 10 + to, 70_000), to).unwrap());
    others.rev().for_each(|from| expect(&*backend, from, from * 10 + me, 70_000));
}

pub(crate) fn a_wrong_length_consumes_nothing(backend: Arc<dyn Backend>) {
    for len in [0, 10, 3 * MIB] {
        if backend.rank() == 0 {
            backend.send(&pattern(1, len), 1).unwrap();
            continue;
        }
        for wrong in [len + 1, 5] {
            let mut untouched = vec![9; wrong];
            let error = backend.recv(&mut untouched, 0).unwrap_err();
            assert!(
                matches!(error, TransportError::SizeMismatch { rank: 0, expected, actual } if (expected, actual) == (wrong, len))
            );
            assert!(untouched.iter().all(|&byte| byte == 9));
        }
        expect(&*backend, 0, 1, len);
    }
}

pub(crate) fn a_timed_out_receive_consumes_nothing(backend: Arc<dyn Backend>) {
    let peer = 1 - backend.rank();
    for timeout in [Duration::ZERO, Duration::from_millis(70)] {
        let error = backend.recv_timeout(&mut [0; 8], peer, timeout).unwrap_err();
        assert!(matches!(error, TransportError::Timeout { waited, .. } if waited >= timeout), "{error}");
        assert_eq!(error.rank(), Some(peer));
    }
    backend.barrier().unwrap();
    backend.send(&pattern(2, 8), peer).unwrap();
    let mut got = [0; 8];
    backend.recv_timeout(&mut got, peer, Duration::MAX).unwrap();
    assert_eq!(got[..], pattern(2, 8));
}

/// Both ranks send the whole stated budget before either receives. Rank 1 is in no call on that lane meanwhile.
pub(crate) fn small_sends_do_not_wait_for_the_receiver(backend: Arc<dyn Backend>) {
    let (me, peer, mailbox) = (backend.rank(), 1 - backend.rank(), backend.group().mailbox());
    let take_turn = || mailbox.wait(None, || mailbox.try_recv(peer, |_, _| ()).unwrap().then_some(()));
    let give_turn = || mailbox.wait(None, || mailbox.try_send(peer, 0, &[]).unwrap().then_some(()));
    for len in [MIB - 64, 960, 100_000, 960] {
        let count = MIB / (len + 64);
        if me == 1 {
            take_turn();
        }
        (0..count).for_each(|seed| backend.send(&pattern(seed, len), peer).unwrap());
        give_turn();
        if me == 0 {
            take_turn();
        }
        (0..count).for_each(|seed| expect(&*backend, peer, seed, len));
        backend.barrier().unwrap();
    }
}

pub(crate) fn a_large_send_waits_for_the_receiver(backend: Arc<dyn Backend>) {
    if backend.rank() == 1 {
        backend.barrier().unwrap();
        return expect(&*backend, 0, 3, 4 * MIB);
    }
    let sent = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            backend.send(&pattern(3, 4 * MIB), 1).unwrap();
            sent.store(true, SeqCst);
        });
        thread::sleep(Duration::from_millis(150));
        assert!(!sent.load(SeqCst), "4 MiB were buffered");
        backend.barrier().unwrap();
    });
}

pub(crate) fn swap(backend: &dyn Backend, len: usize) {
    let (me, peer) = (backend.rank(), 1 - backend.rank());
    let (outgoing, mut incoming) = (pattern(me, len), vec![0; len]);
    thread::scope(|scope| {
        scope.spawn(|| backend.send(&outgoing, peer).unwrap());
        backend.recv(&mut incoming, peer).unwrap();
    });
    let period = pattern(peer, 4099);
    assert!(incoming.chunks(period.len()).all(|chunk| chunk == &period[..chunk.len()]));
}

pub(crate) fn one_thread_receives_while_another_sends(backend: Arc<dyn Backend>) {
    swap(&*backend, 24 * MIB + 5);
}

pub(crate) fn messages_of_many_threads_do_not_mix(backend: Arc<dyn Backend>) {
    let (peer, len) = (1 - backend.rank(), 600_000);
    let mut firsts: Vec<u8> = thread::scope(|scope| {
        let backend = &*backend;
        (0..3).for_each(|byte| {
            drop(scope.spawn(move || (0..4).for_each(|_| backend.send(&vec![byte; len], peer).unwrap())))
        });
        let receive = move |_| {
            let mut got = vec![0; len];
            backend.recv(&mut got, peer).unwrap();
            assert!(got.iter().all(|&byte| byte == got[0]));
            got[0]
        };
        let receivers: Vec<_> = (0..3).map(|_| scope.spawn(move || (0..4).map(receive).collect::<Vec<_>>())).collect();
        receivers.into_iter().flat_map(|receiver| receiver.join().unwrap()).collect()
    });
    firsts.sort_unstable();
    assert_eq!(firsts, [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2]);
}

pub(crate) fn a_batch_moves_together(backend: Arc<dyn Backend>) {
    let (me, messages) = (backend.rank(), backend.group().messages());
    let (next, previous) = ((me + 1) % 3, (me + 2) % 3);
    let (large, small, mut got_large, mut got_small) = (pattern(me, 6 * MIB), [me as u8], vec![0; 6 * MIB], [9]);
    let mut batch = [
        Transfer::send(next, &large),
        Transfer::send(next, &small),
        Transfer::recv(previous, &mut got_large),
        Transfer::recv(previous, &mut got_small),
    ];
    messages.exchange(&mut batch, None).unwrap();
    assert!(got_large == pattern(previous, 6 * MIB) && got_small == [previous as u8]);

    messages.exchange(&mut [Transfer::send(next, &small).kind(1)], None).unwrap();
    let error = messages.exchange(&mut [Transfer::recv(previous, &mut got_small).kind(2)], None).unwrap_err();
    assert!(matches!(error, TransportError::TypeMismatch { expected: 2, actual: 1, .. }));
    messages.exchange(&mut [Transfer::recv(previous, &mut got_small).kind(1)], None).unwrap();
}

pub(crate) fn a_mismatch_in_a_large_swap_does_not_hang(backend: Arc<dyn Backend>) {
    let (peer, len) = (1 - backend.rank(), 4 * MIB + backend.rank());
    let (outgoing, mut incoming, messages) = (vec![1; len], vec![0; len], backend.group().messages());
    let error = messages.exchange(&mut [Transfer::send(peer, &outgoing), Transfer::recv(peer, &mut incoming)], None);
    assert!(error.unwrap_err().to_string().contains("bytes, but the buffer has"));
    assert!(backend.barrier().is_err(), "half a message is left, so the group must have failed");
}

pub(crate) fn sub_groups_have_channels_of_their_own(backend: Arc<dyn Backend>) {
    if backend.rank() == 1 {
        return;
    }
    let [first, second] = [(); 2].map(|()| Arc::new(SubBackend::new(Arc::clone(&backend), vec![2, 0, 2]).unwrap()));
    assert_eq!(
        (first.members(), first.to_global(1), first.to_local(2), first.to_local(1)),
        (&[0, 2][..], 2, Some(1), None)
    );
    assert_eq!(first.parent().world_size(), 3);
    let nested = SubBackend::new(first.clone(), vec![0, 1]).unwrap();
    let groups: [(&dyn Backend, usize); 4] = [(&*backend, 2), (&*first, 1), (&*second, 1), (&nested, 1)];
    if backend.rank() == 0 {
        groups.iter().enumerate().for_each(|(seed, (group, to))| group.send(&pattern(seed, 300_000), *to).unwrap());
    } else {
        groups.iter().enumerate().rev().for_each(|(seed, (group, _))| expect(*group, 0, seed, 300_000));
    }
}

pub(crate) fn counters_count(backend: Arc<dyn Backend>) {
    if backend.rank() == 0 {
        backend.recv(&mut [], 1).unwrap();
        thread::sleep(Duration::from_millis(200));
        backend.send(&[0; 1000], 1).unwrap();
    } else {
        backend.send(&[], 0).unwrap();
        backend.recv(&mut [0; 1000], 0).unwrap();
        assert!(backend.counters().waited > Duration::ZERO);
    }
    backend.barrier().unwrap();
    let (counters, me) = (backend.counters(), backend.rank() as u64);
    assert_eq!((counters.calls, counters.bytes_sent, counters.bytes_received), (3, 1000 * (1 - me), 1000 * me));
}

pub(crate) fn mailboxes_pass_pieces_beside_a_blocked_send(backend: Arc<dyn Backend>) {
    let (peer, mailbox, count) = (1 - backend.rank(), backend.group().mailbox(), 300);
    let piece = |tag: u64| pattern(tag as usize, tag as usize * 211);
    thread::scope(|scope| {
        scope.spawn(|| backend.send(&pattern(0, 4 * MIB), peer).unwrap());
        let (mut sent, mut got) = (0, 0);
        mailbox.wait(None, || {
            while sent < count && mailbox.try_send(peer, sent, &[&piece(sent), &[]]).unwrap() {
                sent += 1;
            }
            while got < count
                && mailbox.try_recv(peer, |tag, bytes| assert!(tag == got && bytes == piece(got))).unwrap()
            {
                got += 1;
            }
            (sent == count && got == count).then_some(())
        });
        expect(&*backend, peer, 0, 4 * MIB);
    });
}
