//! Jobs that must not start, and what their ranks are told.

use std::net::TcpListener;

use dist_core::config::Transport;

use super::*;
use crate::messages::{Hello, StartFailure, ToMember};

/// The error that every one of these ranks gets.
fn common_error(configs: &[Config]) -> TransportError {
    let mut errors: Vec<_> = start_all(configs).into_iter().map(error_of).collect();
    assert!(errors.iter().all(|error| error.to_string() == errors[0].to_string()), "{errors:?}");
    errors.remove(0)
}

#[test]
fn a_setting_that_differs_is_named_to_every_rank() {
    type Change = fn(&mut Config);
    let changes: [(Change, &str); 6] = [
        (|config| config.transport = Transport::Tcp, "DIST_TRANSPORT is tcp on rank 2, but auto on rank 0"),
        (|config| config.heartbeat_timeout /= 4, "DIST_HEARTBEAT_TIMEOUT is 7.5 on rank 2, but 30 on rank 0"),
        (|config| config.reproducible = true, "DIST_REPRODUCIBLE is 1 on rank 2, but 0 on rank 0"),
        (|config| config.encrypt = Some(true), "DIST_ENCRYPT is 1 on rank 2, but not set on rank 0"),
        (|config| config.timeline = Some("t.json".into()), "DIST_TIMELINE is set on rank 2, but not set on rank 0"),
        (|config| config.world_size = 3, "rank 2 has a world size of 3, but rank 0 has 4"),
    ];
    for (change, message) in changes {
        let mut configs = local_job(4);
        change(&mut configs[2]);
        let error = common_error(&configs);
        assert!(error.to_string().starts_with(message) && error.rank() == Some(2), "{error}");
    }
}

#[test]
fn a_rank_that_starts_just_after_the_job_failed_hears_why() {
    let port = Port::new();
    let master = start(port.config(0, 3));
    let first = error_of(rendezvous(&Config { reproducible: true, ..port.config(1, 3) }));
    assert_eq!(error_of(rendezvous(&port.config(2, 3))).to_string(), first.to_string());
    assert_eq!(error_of(master.join().unwrap()).to_string(), first.to_string());
}

#[test]
fn a_duplicate_rank_fails_a_job_that_is_gathering() {
    let mut configs = local_job(3);
    configs[2].rank = 1;
    assert!(matches!(common_error(&configs), TransportError::Start(StartError::DuplicateRank { rank: 1, .. })));
}

#[test]
fn a_running_job_turns_away_a_rank_too_many() {
    let port = Port::new();
    let _running = started_job(&[port.config(0, 2), port.config(1, 2)]);
    let refusal = |config| match error_of(rendezvous(&config)) {
        TransportError::Start(error) => error,
        other => panic!("{other}"),
    };
    assert!(matches!(refusal(port.config(1, 2)), StartError::DuplicateRank { rank: 1, .. }));
    assert!(matches!(refusal(port.config(2, 3)), StartError::WorldSizeMismatch { rank: 2, .. }));
    assert!(matches!(
        refusal(Config { run_id: Some("old".into()), ..port.config(1, 2) }),
        StartError::StaleRank { .. }
    ));
    assert!(matches!(refusal(port.config(0, 2)), StartError::PortTaken { .. }));
}

#[test]
fn a_rank_of_the_next_job_waits_for_the_last_ones_master_to_end() {
    let port = Port::new();
    let mut last = started_job(&[port.config(0, 2), port.config(1, 2)]);
    last.pop();
    let early = start(port.config(1, 2));
    thread::sleep(Duration::from_millis(100));
    drop(last);
    rendezvous(&port.config(0, 2)).unwrap();
    early.join().unwrap().unwrap();
}

#[test]
fn another_version_is_named_on_both_sides() {
    let port = Port::new();
    let master = start(port.config(0, 2));
    let hello = Hello { version: "9/9.9.9".into(), rank: 1, run_id: None, join: b"of a later layout".to_vec() };
    let error = StartError::VersionMismatch { rank: 1, version: hello.version.clone(), expected: messages::version() };
    assert_eq!(hello_at(&port, &hello).1, ToMember::Failed { failure: StartFailure::from(error.clone()) });
    assert_eq!(error_of(master.join().unwrap()).to_string(), error.to_string());
}

#[test]
fn the_rank_with_the_least_time_ends_the_wait_and_all_name_the_missing() {
    let port = Port::new();
    let master = start(port.config(0, 5));
    let _rank_2 = hello_at(&port, &hello(&port.config(2, 5)));
    let hasty = rendezvous(&Config { timeout: Duration::from_secs(1), ..port.config(3, 5) });
    for outcome in [hasty, master.join().unwrap()] {
        assert_eq!(error_of(outcome).to_string(), "start-up timed out after 1.0s, waiting for rank 1 and rank 4");
    }
}

#[test]
fn a_master_that_never_came_is_named_with_its_address() {
    let port = Port::new();
    let error = error_of(rendezvous(&Config { timeout: Duration::from_millis(200), ..port.config(1, 2) }));
    assert!(matches!(&error, TransportError::Timeout { late, .. } if *late == [0]), "{error}");
    assert!(error.to_string().contains(&format!("{} (Connection refused", port.address())), "{error}");
}

#[test]
fn a_rank_that_leaves_during_start_up_is_named() {
    let port = Port::new();
    let others = [start(port.config(0, 3)), start(port.config(1, 3))];
    let (mut stream, _) = hello_at(&port, &hello(&port.config(2, 3)));
    while !matches!(read_message(&mut stream), ToMember::Listen { .. }) {}
    drop(stream);
    for rank in others {
        assert!(matches!(error_of(rank.join().unwrap()), TransportError::RankLost { rank: 2, .. }));
    }
}

#[test]
fn another_program_on_the_port_is_an_error_for_every_rank() {
    let port = Port::new();
    let server = TcpListener::bind(port.address()).unwrap();
    let error = error_of(rendezvous(&port.config(0, 2))).to_string();
    assert!(
        error.starts_with(&format!("cannot listen on {}: the address is already in use", port.address())),
        "{error}"
    );

    let member = start(port.config(1, 2));
    let (mut client, _) = server.accept().unwrap();
    client.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
    assert!(matches!(error_of(member.join().unwrap()), TransportError::Start(StartError::NotAMaster { .. })));
}

#[test]
fn an_unknown_interface_is_reported_with_those_there_are() {
    let error = error_of(rendezvous(&Config { interface: Some("nope0".into()), ..local_job(2).remove(1) })).to_string();
    assert!(error.starts_with("DIST_INTERFACE: no interface \"nope0\"") && error.contains("(127.0.0.1)"), "{error}");
}

#[test]
fn silence_during_start_up_is_named_after_the_heartbeat_timeout() {
    let config = |port: &Port, rank| Config { heartbeat_timeout: Duration::from_secs(1), ..port.config(rank, 3) };
    let (port, frozen_master, mute_program) = (Port::new(), Port::new(), Port::new());

    let with_frozen_member = [start(config(&port, 0)), start(config(&port, 1))];
    let _member = hello_at(&port, &hello(&config(&port, 2)));

    let _listener = TcpListener::bind(mute_program.address()).unwrap();
    let with_mute_program = start(config(&mute_program, 1));

    let listener = TcpListener::bind(frozen_master.address()).unwrap();
    let with_frozen_master = start(Config { secret: Some("secret".into()), ..config(&frozen_master, 1) });
    let verifier = handshake::Verifier::new(&Secret::Setting("secret".into()), None, "localhost", 0).unwrap();
    let mut master = verifier.verify(listener.accept().unwrap().0).unwrap();
    master.write_all(&message_socket::frame(&ToMember::Alive)).unwrap();

    let message = |rank: thread::JoinHandle<_>| error_of(rank.join().unwrap()).to_string();
    assert_eq!(with_frozen_member.map(message), ["rank 2 was lost: it was silent for 5.0s during start-up"; 2]);
    assert_eq!(message(with_frozen_master), "rank 0 was lost: it was silent for 5.0s during start-up");
    assert!(message(with_mute_program).contains("is not this job's master: it said nothing for 5.0s"));
}
