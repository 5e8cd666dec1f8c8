//! Tags, receiving from any rank, probes, and transfers that go on by themselves.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use dist_collectives::{Any, CollectiveError, Communicator, ElementType, wait_all, wait_any};
use dist_transport::{Transport, TransportError};

use crate::{simulate, spawn};

/// More than the credit, in `u64`s.
const LARGE: usize = 400_001;

fn block_on<F: Future>(future: F) -> F::Output {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (Waker::from(Arc::new(Unpark(thread::current()))), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

fn message(tag: u32, number: u64, len: usize) -> Vec<u64> {
    (0..len as u64).map(|at| at * 3 + number * 1000 + u64::from(tag)).collect()
}

/// Each rank sends three messages of each of four tags before it receives any, and takes the tags in reverse.
fn tags_in_reverse(comm: Communicator) {
    let (peer, lengths) = (1 - comm.rank(), [0, 1, 5000, LARGE]);
    let all = (0..3).flat_map(|number| (0..4).map(move |tag| (tag, number)));
    let sends: Vec<_> =
        all.map(|(tag, n)| comm.isend(message(tag, n, lengths[(tag as usize + n as usize) % 4]), peer, tag)).collect();
    for (tag, number) in (1..4).rev().flat_map(|tag| (0..3).map(move |number| (tag, number))) {
        let (mut got, len) = (Vec::<u64>::new(), lengths[(tag as usize + number as usize) % 4]);
        let status = comm.recv_uneven_tagged(&mut got, Any, tag).unwrap();
        assert!(got == message(tag, number, len) && (status.rank, status.tag, status.len) == (peer, tag, len));
    }
    let rest = wait_all((0..3).map(|number| comm.irecv(vec![0u64; lengths[number]], peer, Any))).unwrap();
    assert!((0..).zip(rest).all(|(number, (got, status))| got == message(0, number, status.len) && status.tag == 0));
    wait_all(sends).unwrap();
    assert_eq!(comm.try_probe(peer, 1).unwrap_or_default(), None);
}

#[test]
fn order_holds_within_a_tag_and_not_across_tags() {
    simulate(2, tags_in_reverse);
}

#[test]
fn the_same_over_shared_memory() {
    spawn(2, Transport::Shm, tags_in_reverse);
}

#[test]
fn requests_move_during_a_collective_call_and_as_futures() {
    spawn(2, Transport::Tcp, |comm| {
        let (sent, mut got) = (message(1, 2, LARGE), vec![0u64; LARGE]);
        if comm.rank() == 0 {
            let (send, receive) = (comm.isend(sent.clone(), 1, 0), comm.irecv(got, 1, 0));
            comm.barrier().unwrap();
            block_on(send).unwrap();
            assert!(block_on(receive).unwrap().0 == sent);
            comm.barrier().unwrap();
            assert_eq!(block_on(comm.irecv([0u8], 1, 3)).unwrap().0, [5]);
        } else {
            comm.recv(&mut got, 0).and_then(|()| comm.send(&got, 0)).unwrap();
            comm.barrier().and_then(|()| comm.barrier()).unwrap();
            thread::sleep(Duration::from_millis(20));
            comm.send_tagged(&[5u8], 0, 3).unwrap();
        }
    });
}

#[test]
fn a_batch_moves_during_its_work() {
    simulate(2, |comm| {
        let mut data = if comm.rank() == 0 { message(0, 0, LARGE) } else { vec![0; LARGE] };
        match comm.rank() {
            0 => comm.batch().tag(4).send(&data, 1).run_during(|| comm.barrier()).unwrap().unwrap(),
            _ => comm.recv_tagged(&mut data, 0, 4).and_then(|_| comm.barrier()).unwrap(),
        }
        assert!(data == message(0, 0, LARGE));
    });
}

#[test]
fn a_probe_describes_a_message_and_leaves_it() {
    simulate(3, |comm| {
        if comm.rank() == 0 {
            assert_eq!(comm.try_probe(Any, Any).unwrap(), None);
        }
        comm.barrier().unwrap();
        if comm.rank() == 2 {
            comm.send_tagged(&[1u8], 0, 1).and_then(|()| comm.send_tagged(&vec![0.5f32; LARGE], 0, u32::MAX)).unwrap();
        } else if comm.rank() == 0 {
            let status = comm.probe(Any, u32::MAX).unwrap();
            assert_eq!((status.rank, status.len, status.element_type), (2, LARGE, ElementType::F32));
            assert_eq!(comm.try_probe(2, Any).unwrap().map(|status| status.tag), Some(1));
            let mut got = vec![0f32; status.len];
            assert_eq!(comm.recv_tagged(&mut got, 2, u32::MAX).unwrap(), status);
            assert!(got.iter().all(|value| *value == 0.5));
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn no_sender_starves() {
    simulate(4, |comm| {
        if comm.rank() > 0 {
            (0..50).for_each(|_| comm.send(&[0u8], 0).unwrap());
            comm.send_tagged(&[0u8], 0, 1).unwrap();
        }
        comm.barrier().unwrap();
        if comm.rank() == 0 {
            // All of rank 1's are then on the heap, and those of the others still in their links.
            comm.probe(1, 1).and_then(|_| comm.probe(2, 0)).and_then(|_| comm.probe(3, 0)).unwrap();
            let senders = Vec::from_iter((0..3).map(|_| comm.recv_tagged(&mut [0u8], Any, 0).unwrap().rank));
            assert_eq!(senders, [1, 2, 3]);
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn a_rank_sends_to_itself_in_every_call() {
    simulate(2, |comm| {
        let (me, sent, mut got) = (comm.rank(), message(0, 0, LARGE), vec![0; LARGE]);
        comm.send(&sent, me).and_then(|()| comm.recv(&mut got, me)).unwrap();
        let (mut first, mut second) = ([0], [0]);
        comm.batch().recv(&mut first, me).send(&[1], me).send(&[2], me).recv(&mut second, me).run().unwrap();
        assert!(got == sent && (first, second) == ([1], [2]));
        let mut receive = comm.irecv([0u8], Any, 9);
        assert!(!receive.test());
        drop(comm.isend([7u8], me, 9));
        assert!(receive.test() && receive.wait().unwrap().0 == [7]);
        comm.barrier().unwrap();
    });
}

#[test]
fn wait_any_gives_the_one_that_is_done_also_across_communicators() {
    simulate(2, |comm| {
        for other in [comm.clone(), comm.duplicate()] {
            if comm.rank() == 1 {
                other
                    .send_tagged(&[2u8], 0, 2)
                    .and_then(|()| comm.barrier())
                    .and_then(|()| comm.send_tagged(&[1u8], 0, 1))
                    .unwrap();
                continue;
            }
            let mut requests =
                vec![comm.with_timeout(Duration::from_secs(60)).irecv([0u8], 1, 1), other.irecv([0u8], 1, 2)];
            assert_eq!(wait_any(&mut requests).unwrap(), Some(1));
            assert_eq!(requests.remove(1).wait().unwrap().0, [2]);
            comm.barrier().unwrap();
            assert_eq!(wait_any(&mut requests).unwrap(), Some(0));
            assert_eq!(requests.remove(0).wait().unwrap().0, [1]);
            assert_eq!(wait_any(&mut requests).unwrap(), None);
        }
    });
}

#[test]
fn dropped_leaked_and_late_requests_harm_nothing() {
    simulate(2, |comm| {
        let sent = message(0, 0, LARGE);
        if comm.rank() == 0 {
            comm.barrier().unwrap();
            (0..2).for_each(|_| drop(comm.isend(sent.clone(), 1, 0)));
            return;
        }
        drop(comm.irecv(vec![0u64; LARGE], 0, 0));
        let hurried = comm.with_timeout(Duration::from_millis(10));
        let waited = hurried.irecv(vec![0u64; LARGE], 0, 0).wait();
        for outcome in [waited, block_on(hurried.irecv(vec![0u64; LARGE], 0, 0))] {
            assert!(
                matches!(outcome, Err(CollectiveError::Transport(TransportError::Timeout { late, .. })) if late == [0])
            );
        }
        std::mem::forget(comm.irecv(vec![0u64; LARGE], 0, 0));
        comm.barrier().unwrap();
        assert!(comm.irecv(vec![0u64; LARGE], 0, 0).wait().unwrap().0 == sent);
        let error = block_on(comm.irecv([0u8], Any, Any)).unwrap_err();
        assert_eq!(error.to_string(), "rank 0 left without making this call");
        comm.backend().leave();
    });
}

#[test]
fn unmatched_messages_are_limited() {
    simulate(2, |comm| {
        if comm.rank() == 0 {
            // Its pages are never touched.
            assert!(comm.send_tagged(&vec![0u8; (1 << 30) + 1], 1, 1).is_err());
        } else {
            let error = comm.recv_tagged(&mut [0u8], 0, 2).unwrap_err().to_string();
            assert!(error.starts_with("rank 1 cannot keep more than 1 GiB") && error.ends_with("the tag 1"), "{error}");
        }
    });
}
