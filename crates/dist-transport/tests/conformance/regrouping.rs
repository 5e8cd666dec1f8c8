//! Rules for going on after ranks are lost or have left.

use std::sync::Arc;
use std::time::Duration;

use dist_transport::{Backend, Change, SubBackend, TransportError};

use crate::failures::{die, report_to};
use crate::messages::{expect, pattern};

const LONG: Duration = Duration::from_secs(60);

/// Every rank sends to every other, which opens every link.
pub(crate) fn greet_all(backend: &dyn Backend) {
    let others = || (0..backend.world_size()).filter(|&rank| rank != backend.rank());
    others().for_each(|rank| backend.send(&backend.job_rank().to_le_bytes(), rank).unwrap());
    for rank in others() {
        let mut name = [0; size_of::<usize>()];
        backend.recv(&mut name, rank).unwrap();
        assert_eq!(usize::from_le_bytes(name), backend.membership().ranks[rank]);
    }
    backend.barrier().unwrap();
}

pub(crate) fn survivors_go_on_without_rank_zero(backend: Arc<dyn Backend>) {
    let mut changes = backend.changes();
    report_to(&*backend, 0);
    if backend.rank() == 0 {
        return die(backend);
    }
    assert!(backend.barrier().unwrap_err().is_survivable());
    assert!(backend.regroup_due(LONG));
    assert!(matches!(
        changes.next_timeout(LONG),
        Some(Change::Left { rank: 0, cause: TransportError::RankLost { .. } })
    ));
    let next = backend.regroup().unwrap();
    let membership = next.membership();
    assert_eq!((membership.generation, &membership.ranks[..], &membership.left[..]), (1, &[1, 2, 3][..], &[0][..]));
    assert_eq!((next.rank(), next.world_size(), next.job_rank()), (backend.rank() - 1, 3, backend.rank()));
    assert!(!next.regroup_due(Duration::ZERO) && changes.next_timeout(Duration::ZERO).is_none());
    greet_all(&*next);
}

/// Rank 0 gives up in the middle of a large message, and has sent a small one that nobody took.
pub(crate) fn nothing_old_reaches_a_new_generation(backend: Arc<dyn Backend>) {
    match backend.rank() {
        0 => {
            backend.send(&pattern(1, 8), 1).unwrap();
            backend.send(&[], 2).unwrap();
            assert!(backend.send(&pattern(2, 16 << 20), 1).is_err());
        }
        1 => assert!(backend.regroup_due(LONG)),
        _ => {
            backend.recv(&mut [], 0).unwrap();
            std::thread::sleep(Duration::from_millis(50));
            return die(backend);
        }
    }
    let next = backend.regroup().unwrap();
    for (len, seed) in [(8, 3), (16 << 20, 4)] {
        match next.rank() {
            0 => next.send(&pattern(seed, len), 1).unwrap(),
            _ => expect(&*next, 0, seed, len),
        }
    }
    next.barrier().unwrap();
}

/// Rank 1 waits for rank 2 and rank 0 for rank 1, in groups that lose nobody, while rank 2 regroups.
pub(crate) fn a_wait_for_a_rank_that_regroups_fails_too(backend: Arc<dyn Backend>) {
    let pair = |low: usize| SubBackend::new(Arc::clone(&backend), vec![low, low + 1]).ok();
    let [first, second, third] = [0, 1, 2].map(pair);
    report_to(&*backend, 3);
    let error = match backend.rank() {
        0 => first.as_ref().unwrap().recv(&mut [], 1),
        1 => second.as_ref().unwrap().barrier(),
        2 => third.as_ref().unwrap().barrier(),
        _ => return die(vec![backend, Arc::new(third.unwrap())]),
    };
    assert!(error.unwrap_err().is_survivable());
    greet_all(&*backend.regroup().unwrap());
}

/// Each of the first two ranks regroups on one thread, a while apart, and keeps their sub-group busy on another.
pub(crate) fn a_sub_group_on_another_thread_goes_on(backend: Arc<dyn Backend>) {
    report_to(&*backend, 2);
    if backend.rank() == 2 {
        return die(backend);
    }
    let pair = SubBackend::new(Arc::clone(&backend), vec![0, 1]).unwrap();
    let pause =
        |rank, millis| std::thread::sleep(Duration::from_millis(if backend.rank() == rank { millis } else { 0 }));
    let is_in_use = std::sync::Barrier::new(2);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            pair.barrier().unwrap();
            is_in_use.wait();
            pause(0, 200);
            pair.barrier().unwrap();
        });
        is_in_use.wait();
        pause(1, 300);
        assert_eq!(backend.regroup().unwrap().membership().left, [2]);
    });
}

/// The lowest rank leaves each time, so the last has neither a majority nor the tie.
pub(crate) fn goodbyes_never_cost_the_quorum(mut backend: Arc<dyn Backend>) {
    while backend.rank() > 0 {
        greet_all(&*backend);
        let leaver = backend.membership().ranks[0];
        backend = backend.regroup().unwrap();
        assert_eq!(backend.membership().left, [leaver]);
    }
    greet_all(&*backend);
    backend.leave();
    assert!(matches!(backend.barrier(), Err(TransportError::ChannelClosed { .. })));
    assert!(matches!(backend.regroup(), Err(TransportError::ChannelClosed { .. })));
}

pub(crate) fn only_the_latest_whole_group_regroups(backend: Arc<dyn Backend>) {
    let part = SubBackend::new(Arc::clone(&backend), vec![0, 1]).unwrap();
    assert!(part.regroup().unwrap_err().to_string().contains("sub-group"));
    let next = backend.regroup().unwrap();
    assert!(backend.regroup().unwrap_err().to_string().contains("generation 0, and the job has gone on to 1"));
    // Nobody was lost, so the older groups still work.
    [&part as &dyn Backend, &*backend, &*next].into_iter().for_each(greet_all);
}
