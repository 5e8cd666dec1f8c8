//! Rules for ranks that fail or leave.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use dist_transport::{Backend, SubBackend, TransportError};

use crate::messages::{expect, pattern};

/// Drops a rank's backends as a panicking rank does, without failing the test.
pub(crate) fn die<T>(backend: T) {
    let _ = panic::catch_unwind(AssertUnwindSafe(move || {
        let _backend = backend;
        panic::resume_unwind(Box::new(()));
    }));
}

/// Returns on rank `last` once the others are past all of their earlier calls.
pub(crate) fn report_to(backend: &dyn Backend, last: usize) {
    if backend.rank() == last {
        (0..backend.world_size()).filter(|&rank| rank != last).for_each(|rank| backend.recv(&mut [], rank).unwrap());
    } else {
        backend.send(&[], last).unwrap();
    }
}

pub(crate) fn an_abort_wakes_every_call(backend: Arc<dyn Backend>) {
    let mailbox = backend.group().mailbox();
    report_to(&*backend, 1);
    let (next, large) = ((backend.rank() + 1) % 3, vec![0; 4 << 20]);
    thread::scope(|scope| {
        let calls = [
            scope.spawn(|| backend.recv(&mut [], if backend.rank() == 2 { 1 } else { 2 })),
            scope.spawn(|| if backend.rank() == 0 { backend.send(&large, 1) } else { backend.barrier() }),
            scope.spawn(|| mailbox.wait(None, || mailbox.try_recv(next, |_, _| ()).err()).map_or(Ok(()), Err)),
        ];
        if backend.rank() == 1 {
            thread::sleep(Duration::from_millis(100));
            backend.abort("the data is bad");
        }
        for call in calls {
            assert_eq!(call.join().unwrap().unwrap_err().to_string(), "rank 1 aborted the job: the data is bad");
        }
    });
}

pub(crate) fn a_panic_reaches_every_rank(backend: Arc<dyn Backend>) {
    report_to(&*backend, 1);
    if backend.rank() == 1 {
        return die(backend);
    }
    // Unwinding closes rank 1's channels before it is known that nothing catches the panic, and a call may see that.
    let is_unwinding = |_: &u32| matches!(backend.recv(&mut [], 1), Err(TransportError::ChannelClosed { rank: 1 }));
    (0..6000).take_while(is_unwinding).for_each(|_| thread::sleep(Duration::from_millis(10)));
    assert_eq!(backend.recv(&mut [], 1).unwrap_err().to_string(), "rank 1 was lost: it panicked");
    assert!(matches!(backend.send(&[], 1), Err(TransportError::RankLost { rank: 1, .. })));
    // Messages between the others go on, and their collective calls do not.
    let peer = 2 - backend.rank();
    backend.send(&pattern(1, 10), peer).unwrap();
    expect(&*backend, peer, 1, 10);
    assert!(matches!(backend.barrier(), Err(TransportError::RankLost { rank: 1, .. })));
}

pub(crate) fn what_was_sent_before_an_exit_arrives(backend: Arc<dyn Backend>) {
    if backend.rank() == 0 {
        return (0..10).for_each(|seed| backend.send(&pattern(seed, 100_000), 1).unwrap());
    }
    // Sending fails once the goodbye is here. What it leaves unread over there must not cost any of the data.
    while backend.send(&[1], 0).is_ok() {
        thread::sleep(Duration::from_millis(1));
    }
    (0..10).for_each(|seed| expect(&*backend, 0, seed, 100_000));
    assert!(matches!(backend.recv(&mut [], 0), Err(TransportError::ChannelClosed { rank: 0 })));
}

pub(crate) fn an_exit_fails_only_the_calls_that_it_missed(backend: Arc<dyn Backend>) {
    backend.barrier().unwrap();
    if backend.rank() == 2 {
        return;
    }
    assert!(matches!(backend.barrier(), Err(TransportError::ChannelClosed { rank: 2 })));
    backend.send(&pattern(1, 10), 1 - backend.rank()).unwrap();
    expect(&*backend, 1 - backend.rank(), 1, 10);
}

pub(crate) fn a_sub_group_outlives_an_outsider(backend: Arc<dyn Backend>) {
    report_to(&*backend, 0);
    if backend.rank() == 0 {
        return die(backend);
    }
    assert_eq!(backend.barrier().unwrap_err().rank(), Some(0));
    SubBackend::new(backend, vec![1, 2]).unwrap().barrier().unwrap();
}

pub(crate) fn a_closed_mailbox_fails_after_its_pieces(backend: Arc<dyn Backend>) {
    if backend.rank() == 0 {
        let mailbox = backend.group().mailbox();
        mailbox.wait(None, || mailbox.try_send(1, 7, &[b"last"]).unwrap().then_some(()));
        drop(mailbox);
        return backend.barrier().and_then(|()| backend.barrier()).unwrap();
    }
    backend.barrier().unwrap();
    let mailbox = backend.group().mailbox();
    let mut got = Vec::new();
    let error = mailbox.wait(None, || mailbox.try_recv(0, |tag, bytes| got.push((tag, bytes.to_vec()))).err());
    assert!(matches!(error, Some(TransportError::ChannelClosed { rank: 0 })));
    assert_eq!(got, [(7, b"last".to_vec())]);
    assert!(matches!(mailbox.try_send(0, 0, &[]), Err(TransportError::ChannelClosed { rank: 0 })));
    backend.barrier().unwrap();
}
