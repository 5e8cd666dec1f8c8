//! What else connects to a job's ports: it must neither get in nor hold the job up.

use std::io::ErrorKind;
use std::net::TcpListener;

use super::*;
use crate::net::messages::{Answer, Hello};

fn with_secret(secret: Option<&str>, config: Config) -> Config {
    Config { secret: secret.map(str::to_owned), ..config }
}

#[test]
fn health_checks_and_silent_connections_do_not_hold_up_a_job() {
    let port = Port::new();
    // Less than a silent caller is given, so waiting for one would fail the job.
    assert!(TIMEOUT < door::CALLER_TIMEOUT);
    let master = start(port.config(0, 2));
    let openings: [&[u8]; 4] = [b"", b"GET /healthz HTTP/1.1\r\n\r\n", b"dist", proof::MAGIC];
    let callers: Vec<_> = (0..160).map(|_| connect_when_up(port.address())).collect();
    for (mut caller, opening) in callers.iter().zip(openings.iter().cycle()) {
        // The oldest have been dropped to make room.
        let _ = caller.write_all(opening);
    }
    drop(connect_when_up(port.address()));
    let mut garbled = connect_when_up(port.address());
    handshake::prove(&mut garbled, None).unwrap();
    garbled.write_all(&[0xFF; 64]).unwrap();

    meet(&port.config(1, 2)).unwrap();
    let _running = master.join().unwrap().unwrap();
    assert!((&callers[0]).read_to_end(&mut Vec::new()).is_ok(), "silent callers are kept without bound");
}

#[test]
fn a_wrong_secret_or_a_stale_run_is_refused_and_the_job_goes_on() {
    let port = Port::new();
    let config = |rank| with_secret(Some("right"), Config { run_id: Some("new".into()), ..port.config(rank, 2) });
    let master = start(config(0));
    for secret in [Some("wrong"), None] {
        let error = error_of(meet(&with_secret(secret, config(1))));
        assert!(matches!(error, TransportError::Start(StartError::WrongSecret { rank: 1, .. })), "{error}");
    }
    let stale = error_of(meet(&Config { run_id: Some("old".into()), ..config(1) }));
    assert!(matches!(stale, TransportError::Start(StartError::StaleRank { rank: 1, .. })), "{stale}");
    meet(&config(1)).unwrap();
    master.join().unwrap().unwrap();
}

#[test]
fn a_ranks_own_port_wants_the_secret_and_the_jobs_name() {
    let configs: Vec<_> = local_job(2).into_iter().map(|config| with_secret(Some("right"), config)).collect();
    let meetings = met(&configs);
    let (sender, delivered) = std::sync::mpsc::channel();
    meetings[0].switchboard.serve(Box::new(move |peer, _, _| sender.send(peer).unwrap()));
    let address = meetings[0].control[1].as_ref().unwrap().local_addr().unwrap();

    let refusal = handshake::prove(&mut connect_when_up(address), Some("wrong")).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::PermissionDenied);
    let mut stream = connect_when_up(address);
    handshake::prove(&mut stream, Some("right")).unwrap();
    stream.write_all(&line::frame(&Hello { job: Token::default(), from: 1, to: 0, lane: 1 })).unwrap();
    assert!(matches!(read_message(&mut stream), Answer::Refused { .. }));
    drop(meetings);
    assert!(delivered.recv().is_err());
}

#[test]
fn a_proof_holds_for_one_exchange_and_one_direction() {
    use proof::{Key, Proof, Role};
    let key = Key::new(Some("right"));
    let greet = |role| {
        let mut greeting = Vec::new();
        (Proof::start(&key, role, &mut greeting).unwrap(), greeting)
    };
    let feed = |proof: &mut Proof, mut bytes: &[u8]| {
        let mut out = Vec::new();
        while let Some(part) = proof.wanted().and_then(|wanted| bytes.split_off(..wanted)) {
            proof.feed(part, &mut out)?;
        }
        std::io::Result::Ok(out)
    };
    let ((mut dialler, greeting), (mut acceptor, challenge)) = (greet(Role::Dialler), greet(Role::Acceptor));
    let response = feed(&mut dialler, &challenge).unwrap();
    assert_eq!(feed(&mut acceptor, &greeting).unwrap(), [], "the acceptor proved itself to a stranger");
    let answer = feed(&mut acceptor, &response).unwrap();
    feed(&mut dialler, &answer).unwrap();
    assert!(dialler.wanted().is_none() && acceptor.wanted().is_none());

    assert!(feed(&mut greet(Role::Acceptor).0, &[greeting, response].concat()).is_err(), "a replay was accepted");
    let (mut dialler, greeting) = greet(Role::Dialler);
    let response = feed(&mut dialler, &greeting).unwrap();
    assert!(feed(&mut dialler, &response).is_err(), "an echo was accepted");
}

#[test]
fn a_proxy_that_hangs_up_before_rank_0_is_there_is_tried_again() {
    let port = Port::new();
    let proxy = TcpListener::bind(port.address()).unwrap();
    let member = start(port.config(1, 2));
    proxy.incoming().take(3).for_each(drop);
    drop(proxy);
    meet(&port.config(0, 2)).unwrap();
    member.join().unwrap().unwrap();
}
