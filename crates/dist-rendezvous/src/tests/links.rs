//! The links that a job has after it has met.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::mpsc::{self, Receiver};

use dist_core::config::Transport;

use super::*;

type Delivery = (usize, u8, Result<LinkSocket>);

fn serve(rendezvous: &Rendezvous) -> Receiver<Delivery> {
    let (sender, receiver) = mpsc::channel();
    rendezvous.link_service.serve(Box::new(move |peer, lane, link| drop(sender.send((peer, lane, link)))));
    receiver
}

fn job(ranks: usize, transport: Transport) -> Vec<Rendezvous> {
    started_job(&local_job(ranks).into_iter().map(|config| Config { transport, ..config }).collect::<Vec<_>>())
}

fn socket_of(connection: &LinkSocket) -> socket2::SockRef<'_> {
    match connection {
        LinkSocket::Tcp(link) => (&link.socket).into(),
        LinkSocket::Shared { doorbell, .. } => doorbell.into(),
    }
}

fn read_byte(socket: &Socket) -> u8 {
    assert!(socket.nonblocking().unwrap());
    socket.set_nonblocking(false).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let mut byte = [0];
    { socket }.read_exact(&mut byte).unwrap();
    byte[0]
}

#[test]
fn every_pair_of_ranks_has_a_control_link_and_one_topology() {
    let port = Port::new();
    let started = started_job(&(0..5).map(|rank| port.config(rank, 5)).collect::<Vec<_>>());
    for (rank, rendezvous) in started.iter().enumerate() {
        assert_eq!(rendezvous.topology, started[0].topology);
        assert!(rendezvous.control[rank].is_none());
        for (peer, other) in started.iter().enumerate().filter(|&(peer, _)| peer != rank) {
            let mut link = &rendezvous.control[peer].as_ref().unwrap().socket;
            assert!(link.nodelay().unwrap() && link.local_addr().unwrap().ip().is_loopback());
            link.write_all(&[(10 * rank + peer) as u8]).unwrap();
            let theirs = socket2::SockRef::from(&other.control[rank].as_ref().unwrap().socket);
            assert_eq!(usize::from(read_byte(&theirs)), 10 * rank + peer);
        }
    }
    assert_eq!((&started[0].topology.hosts, &started[0].topology.shared), (&vec![0; 5], &vec![Some(0); 5]));
}

#[test]
fn ranks_that_use_tcp_still_know_their_host() {
    let topology = job(3, Transport::Tcp).remove(2).topology;
    assert_eq!((topology.hosts, topology.shared), (vec![0; 3], vec![None; 3]));
}

#[test]
fn ranks_that_all_ask_at_once_get_one_link_a_pair_and_lane() {
    for transport in [Transport::Tcp, Transport::Shm].repeat(10) {
        let started = job(4, transport);
        let inboxes: Vec<_> = started.iter().map(serve).collect();
        for (one, other, lane) in (0..32).map(|n| (n % 4, n / 4 % 4, 1 + n as u8 / 16)).filter(|(a, b, _)| a != b) {
            started[one].link_service.request(other, lane, 4096);
            started[other].link_service.request(one, lane, 4096);
        }
        let mut links = Vec::new();
        for (rank, inbox) in inboxes.iter().enumerate() {
            for _ in 0..6 {
                let (peer, lane, link) = inbox.recv_timeout(TIMEOUT).unwrap();
                let link = link.unwrap();
                assert_eq!(matches!(link, LinkSocket::Tcp(_)), transport == Transport::Tcp);
                socket_of(&link).send(&[rank as u8 * 16 + lane]).unwrap();
                links.push((peer, lane, link));
            }
        }
        for (peer, lane, link) in &links {
            assert_eq!(read_byte(&socket_of(link)), *peer as u8 * 16 + lane);
        }
        drop(started);
        assert!(inboxes.iter().all(|inbox| inbox.recv().is_err()), "a link was delivered twice");
    }
}

#[test]
fn shared_memory_is_private_sealed_and_the_same_on_both_sides() {
    let started = job(2, Transport::Auto);
    started[1].link_service.request(0, 1, 8192);
    let inboxes: Vec<_> = started.iter().map(serve).collect();
    let files: Vec<std::fs::File> = inboxes
        .iter()
        .map(|inbox| match inbox.recv_timeout(TIMEOUT).unwrap().2.unwrap() {
            LinkSocket::Shared { memory, .. } => memory.into(),
            LinkSocket::Tcp(_) => panic!("ranks of one host got TCP"),
        })
        .collect();
    files[0].write_all_at(b"ring", 8188).unwrap();
    let mut tail = [1; 6];
    files[1].read_exact_at(&mut tail, 8186).unwrap();
    assert_eq!(&tail, b"\0\0ring");
    assert!(files[0].set_len(4096).is_err() && files[0].set_len(16384).is_err());
    assert_eq!(files[0].metadata().unwrap().mode() & 0o777, 0o600);
}

#[test]
fn the_acceptor_has_a_link_before_the_dialler() {
    for transport in [Transport::Tcp, Transport::Shm] {
        let started = job(2, transport);
        let (sender, order) = mpsc::channel();
        for (rank, rendezvous) in started.iter().enumerate() {
            let sender = sender.clone();
            rendezvous.link_service.serve(Box::new(move |_, _, _| {
                thread::sleep(Duration::from_millis(50 * rank as u64));
                sender.send(rank).unwrap();
            }));
        }
        started[0].link_service.request(1, 2, 4096);
        assert_eq!([(); 2].map(|()| order.recv_timeout(TIMEOUT).unwrap()), [1, 0]);
    }
}

#[test]
fn a_link_to_a_rank_that_has_gone_is_an_error() {
    for transport in [Transport::Tcp, Transport::Shm] {
        let mut started = job(2, transport);
        started.pop();
        started[0].link_service.request(1, 1, 4096);
        let (_, _, link) = serve(&started[0]).recv_timeout(TIMEOUT).unwrap();
        assert!(matches!(link, Err(TransportError::NoConnection { rank: 1, .. })));
    }
}

#[test]
fn threads_meet_again_on_one_port_whether_or_not_the_last_job_is_over() {
    let port = Port::new();
    thread::scope(|scope| {
        for config in (0..3).map(|rank| port.config(rank, 3)) {
            scope.spawn(move || {
                let mut kept = Vec::new();
                for round in 0..6 {
                    let rendezvous = rendezvous(&config).unwrap();
                    kept.extend((round % 2 == 0).then_some(rendezvous));
                }
            });
        }
    });
}
