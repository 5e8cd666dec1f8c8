//! What else connects to a job's ports: it must neither get in nor hold the job up.

use std::io::ErrorKind;
use std::net::TcpListener;

use super::*;
use crate::messages::{LinkReply, LinkRequest};
use crate::proof::{Binding, Proof, Role};

fn with_secret(secret: Option<&str>, config: Config) -> Config {
    Config { secret: secret.map(str::to_owned), ..config }
}

#[test]
fn health_checks_and_silent_connections_do_not_hold_up_a_job() {
    let port = Port::new();
    // Less than a silent caller is given, so waiting for one would fail the job.
    assert!(TIMEOUT < listener::CALLER_TIMEOUT);
    let master = start(port.config(0, 2));
    let openings: [&[u8]; 4] = [b"", b"GET /healthz HTTP/1.1\r\n\r\n", b"dist", proof::MAGIC];
    let callers: Vec<_> = (0..160).map(|_| connect_when_up(port.address())).collect();
    for (mut caller, opening) in callers.iter().zip(openings.iter().cycle()) {
        // The oldest have been dropped to make room.
        let _ = caller.write_all(opening);
    }
    drop(connect_when_up(port.address()));
    let mut garbled = connect_when_up(port.address());
    prove(&garbled, None).unwrap();
    garbled.write_all(&[0xFF; 64]).unwrap();

    rendezvous(&port.config(1, 2)).unwrap();
    let _running = master.join().unwrap().unwrap();
    assert!((&callers[0]).read_to_end(&mut Vec::new()).is_ok(), "silent callers are kept without bound");
}

#[test]
fn a_wrong_secret_or_a_stale_run_is_refused_and_the_job_goes_on() {
    let port = Port::new();
    let config = |rank| with_secret(Some("right"), Config { run_id: Some("new".into()), ..port.config(rank, 2) });
    let master = start(config(0));
    for secret in [Some("wrong"), None] {
        let error = error_of(rendezvous(&with_secret(secret, config(1))));
        assert!(matches!(error, TransportError::Start(StartError::WrongSecret { rank: 1, .. })), "{error}");
    }
    let stale = error_of(rendezvous(&Config { run_id: Some("old".into()), ..config(1) }));
    assert!(matches!(stale, TransportError::Start(StartError::StaleRank { rank: 1, .. })), "{stale}");
    rendezvous(&config(1)).unwrap();
    master.join().unwrap().unwrap();
}

#[test]
fn a_ranks_own_port_wants_the_secret_and_its_own_number() {
    let configs: Vec<_> = local_job(2).into_iter().map(|config| with_secret(Some("right"), config)).collect();
    let started = started_job(&configs);
    let (sender, delivered) = std::sync::mpsc::channel();
    started[0].link_service.serve(Box::new(move |peer, _, _| sender.send(peer).unwrap()));
    let address = started[0].control[1].as_ref().unwrap().socket.local_addr().unwrap();

    let refusal = prove(&connect_when_up(address), Some("wrong")).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::PermissionDenied);
    let mut stream = connect_when_up(address);
    prove(&stream, Some("right")).unwrap();
    stream
        .write_all(&message_socket::frame(&messages::FirstMessage::Link(LinkRequest { from: 0, to: 1, lane: 1 })))
        .unwrap();
    assert!(matches!(read_message(&mut stream), LinkReply::Refused { .. }));
    drop(started);
    assert!(delivered.recv().is_err());
}

pub(super) const DIRECT: Binding = Binding { address: [1; 16], name: [2; 16] };

/// One side of an exchange, and what it has said.
pub(super) struct Side(Proof, pub(super) Vec<u8>);

impl Side {
    pub(super) fn new(role: Role, job: u8, nonce: u8) -> Self {
        let (key, mut said) = (JobKey::derive(&Secret::Setting("right".into()), [job; 16]).unwrap(), Vec::new());
        Self(Proof::start(role, Some(&key), [nonce; 16], &mut said), said)
    }

    /// Hears all that the other side has said, from the start, and tells whether that has proved it.
    pub(super) fn hear(mut self, mut bytes: &[u8], binding: Binding) -> (Result<bool, ErrorKind>, Vec<u8>) {
        while let Some(part) = self.0.wanted().and_then(|wanted| bytes.split_off(..wanted)) {
            if let Err(error) = self.0.feed(part, binding, &mut self.1) {
                return (Err(error.kind()), self.1);
            }
        }
        (Ok(self.0.wanted().is_none()), self.1)
    }
}

/// What the dialler and the acceptor of job 1 say, with the nonces 2 and 3.
pub(super) fn transcript(of_acceptor: Binding) -> [Vec<u8>; 2] {
    let dialler = Side::new(Role::Dialler, 1, 2).hear(&Side::new(Role::Acceptor, 1, 3).1, DIRECT).1;
    let acceptor = Side::new(Role::Acceptor, 1, 3).hear(&dialler, of_acceptor).1;
    [dialler, acceptor]
}

#[test]
fn a_proof_holds_for_one_job_one_exchange_and_one_direction() {
    let [dialler, acceptor] = transcript(DIRECT);
    let proves = |role, job, nonce, bytes: &[u8]| Side::new(role, job, nonce).hear(bytes, DIRECT).0;
    assert_eq!([proves(Role::Acceptor, 1, 3, &dialler), proves(Role::Dialler, 1, 2, &acceptor)], [Ok(true); 2]);

    let refused = Err(ErrorKind::PermissionDenied);
    assert_eq!(proves(Role::Acceptor, 9, 3, &dialler), refused, "another job's proof was accepted");
    assert_eq!(proves(Role::Acceptor, 1, 9, &dialler), refused, "a replay was accepted");
    let echo = [&acceptor[..40], &dialler[56..]].concat();
    assert_eq!(proves(Role::Dialler, 1, 2, &echo), refused, "an echo was accepted");
    let to_stranger = Side::new(Role::Acceptor, 1, 9).hear(&dialler, DIRECT).1;
    assert_eq!(to_stranger[40..], [0; 32], "the acceptor proved itself to a stranger");
}

#[test]
fn a_proof_holds_at_the_address_or_the_name_that_was_dialled() {
    let outcomes = |address, name| {
        let binding = Binding { address: [address; 16], name: [name; 16] };
        let [dialler, acceptor] = transcript(binding);
        [
            Side::new(Role::Acceptor, 1, 3).hear(&dialler, binding).0,
            Side::new(Role::Dialler, 1, 2).hear(&acceptor, DIRECT).0,
        ]
    };
    assert_eq!([outcomes(1, 9), outcomes(9, 2)], [[Ok(true); 2]; 2]);
    assert_eq!(outcomes(9, 9), [Err(ErrorKind::InvalidData); 2]);
}

#[test]
fn a_proxy_that_hangs_up_before_rank_0_is_there_is_tried_again() {
    let port = Port::new();
    let proxy = TcpListener::bind(port.address()).unwrap();
    let member = start(port.config(1, 2));
    proxy.incoming().take(3).for_each(drop);
    drop(proxy);
    rendezvous(&port.config(0, 2)).unwrap();
    member.join().unwrap().unwrap();
}
