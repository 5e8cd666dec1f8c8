//! Joining a running job over real sockets, with a thread for each process.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use dist_transport::{Backend, Change, Config, StartError, Transport, TransportError, connect};

use crate::failures::die;
use crate::jobs::reserve_port;
use crate::regrouping::greet_all;

const LONG: Duration = Duration::from_secs(60);

/// Runs `member` on the first ranks, and gives `outside` the configuration of a process that joins.
fn job(ranks: usize, transport: Transport, member: fn(Arc<dyn Backend>), outside: impl FnOnce(Config)) {
    let (_reserved, master) = reserve_port();
    let mut config = Config::default();
    (config.master_addr, config.master_port) = (master.ip().to_string(), Some(master.port()));
    (config.secret, config.transport, config.timeout) = (Some("sesame".into()), transport, LONG);
    thread::scope(|scope| {
        for rank in 0..ranks {
            let mut config = config.clone();
            (config.rank, config.world_size) = (rank, ranks);
            scope.spawn(move || member(connect(config).unwrap()));
        }
        config.join = vec![master.to_string()];
        outside(config);
    });
}

fn grow_to(mut backend: Arc<dyn Backend>, ranks: usize) -> Arc<dyn Backend> {
    while backend.world_size() != ranks {
        assert!(backend.regroup_due(LONG));
        backend = backend.regroup().unwrap();
    }
    backend
}

#[test]
fn several_processes_join_at_once() {
    fn member(backend: Arc<dyn Backend>) {
        let backend = grow_to(backend, 6);
        assert_eq!(backend.membership().ranks, [0, 1, 2, 3, 4, 5]);
        assert_eq!((backend.local_rank(), backend.local_world_size()), (backend.rank(), 6));
        assert_eq!(backend.group().all_shared_memory(), backend.group().config().transport == Transport::Auto);
        greet_all(&*backend);
    }
    for transport in [Transport::Auto, Transport::Tcp] {
        job(2, transport, member, |config| {
            thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| member(connect(config.clone()).unwrap())))));
        });
    }
}

#[test]
fn the_masters_port_outlives_rank_zero_and_a_joiner_takes_its_slot() {
    static REGROUPED: std::sync::Barrier = std::sync::Barrier::new(2);
    fn member(backend: Arc<dyn Backend>) {
        if backend.rank() == 0 {
            return die(backend);
        }
        // The kernel has seen it go, so one of two is enough.
        let alone = grow_to(backend, 1);
        let mut changes = alone.changes();
        REGROUPED.wait();
        let pair = grow_to(alone, 2);
        assert!(matches!(changes.next_timeout(LONG), Some(Change::Joined { rank: 2 })));
        greet_all(&*pair);
    }
    job(2, Transport::Auto, member, |config| {
        REGROUPED.wait();
        let backend = connect(config).unwrap();
        assert_eq!((backend.rank(), backend.job_rank(), backend.group().local_slot()), (1, 2, 0));
        assert_eq!(backend.membership().joined, [2]);
        greet_all(&*backend);
    });
}

#[test]
fn a_process_joins_at_any_members_address() {
    static ADDRESSES: std::sync::OnceLock<Vec<String>> = std::sync::OnceLock::new();
    fn member(backend: Arc<dyn Backend>) {
        ADDRESSES.get_or_init(|| backend.join_addresses());
        greet_all(&*grow_to(backend, 3));
    }
    job(2, Transport::Auto, member, |mut config| {
        config.join = ADDRESSES.wait()[1..].to_vec();
        let backend = connect(config).unwrap();
        assert_eq!((backend.membership().rank_of(2), backend.membership().rank_of(3)), (Some(2), None));
        greet_all(&*backend);
    });
}

#[test]
fn a_rank_leaves_and_rejoins() {
    fn member(backend: Arc<dyn Backend>) {
        greet_all(&*backend);
        let mut backend = if backend.rank() == 0 { backend.rejoin().unwrap() } else { backend };
        while backend.membership().ranks != [1, 2, 3] {
            assert!(backend.regroup_due(LONG));
            backend = backend.regroup().unwrap();
        }
        greet_all(&*backend);
    }
    job(3, Transport::Auto, member, drop);
}

#[test]
fn a_process_that_does_not_fit_is_refused_and_the_job_goes_on() {
    job(
        2,
        Transport::Auto,
        |backend| greet_all(&*grow_to(backend, 3)),
        |config| {
            let refusal = |change: fn(&mut Config)| {
                let mut config = config.clone();
                change(&mut config);
                match connect(config).unwrap_err() {
                    TransportError::Start(StartError::JoinRefused { reason }) => reason,
                    other => panic!("{other}"),
                }
            };
            assert_eq!(refusal(|config| config.secret = None), "its DIST_SECRET is not the job's");
            assert_eq!(refusal(|config| config.reproducible = true), "its DIST_REPRODUCIBLE is 1, but the job's is 0");
            assert!(refusal(|config| config.run_id = Some("other".into())).contains("DIST_RUN_ID"));
            let backend = connect(config).unwrap();
            assert_eq!(backend.membership().generation, 1);
            greet_all(&*backend);
        },
    );
}

#[test]
fn a_process_that_is_never_admitted_learns_that_the_job_has_ended() {
    job(
        2,
        Transport::Auto,
        |backend| assert!(backend.regroup_due(LONG)),
        |config| assert!(matches!(connect(config), Err(TransportError::Start(StartError::JobGone { .. })))),
    );
}
