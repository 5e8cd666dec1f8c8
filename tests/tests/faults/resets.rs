//! Connections that are reset between live ranks. With `DIST_ENCRYPT=1`, loopback's are treated as those between hosts.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use dist::{Communicator, ReduceOp, Transport};
use rustix::process::Signal;
use socket2::Socket;

use crate::harness::{Spec, linger, ranks_run, report, send_self};

const RANKS: usize = 3;

fn connection(descriptor: i32) -> Option<Socket> {
    // SAFETY: any number may be duplicated, and the copy has no other owner.
    let socket = unsafe { Some(libc::dup(descriptor)).filter(|copy| *copy >= 0).map(|copy| Socket::from_raw_fd(copy)) };
    socket.filter(|socket| socket.peer_addr().is_ok_and(|peer| peer.as_socket().is_some()))
}

/// The descriptors of this process's TCP connections.
fn connections() -> Vec<i32> {
    (3..100).filter(|&descriptor| connection(descriptor).is_some()).collect()
}

/// Resets one of this process's TCP connections, if it has any just now.
fn reset_one(choice: usize) -> bool {
    let open = connections();
    open.get(choice % open.len().max(1)).and_then(|&descriptor| connection(descriptor)).is_some_and(|socket| {
        // SAFETY: zeros are an address of the family `AF_UNSPEC`, to which a connection is dissolved.
        unsafe { libc::connect(socket.as_raw_fd(), &std::mem::zeroed(), size_of::<libc::sockaddr>() as _) == 0 }
    })
}

fn gradient(weights: &[f32], rank: usize, step: usize) -> Vec<f32> {
    weights.iter().enumerate().map(|(at, weight)| weight - ((at + 7 * rank + step) % 13) as f32).collect()
}

/// Trains until all ranks have had their resets, and holds each step to what one process computes.
fn train(comm: &Communicator, is_over: impl Fn() -> bool) -> Result<(), dist::CollectiveError> {
    let mut weights = vec![0.0f32; 200_000];
    for step in 0.. {
        let some = &mut weights[..[5, 3000, 200_000][step % 3]];
        let mut sum = gradient(some, comm.rank(), step);
        comm.with_reproducible(true).allreduce(&mut sum, ReduceOp::Sum)?;
        let add = |sum: Vec<f32>, term: Vec<f32>| sum.iter().zip(term).map(|(a, b)| a + b).collect();
        assert!(Some(&sum) == (0..RANKS).map(|rank| gradient(some, rank, step)).reduce(add).as_ref(), "step {step}");
        some.iter_mut().zip(sum).for_each(|(weight, sum)| *weight -= 0.01 * sum);
        if comm.allreduce_scalar(u8::from(is_over()), ReduceOp::Min)? == 1 {
            break;
        }
    }
    Ok(())
}

#[test]
fn a_thousand_resets_change_no_weight_and_lose_no_rank() {
    ranks_run(|comm| {
        static RESETS: AtomicUsize = AtomicUsize::new(0);
        // A link that has never been open is given up after 32 resets in a row, which a busy machine would reach.
        comm.all_to_all(&[0u8; RANKS], &mut [0; RANKS])?;
        let (mut random, is_over) = (comm.rank() as u64, || RESETS.load(Relaxed) * RANKS >= 1000);
        std::thread::spawn(move || {
            while !is_over() {
                random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                std::thread::sleep(Duration::from_micros((random >> 20) % 15_000));
                RESETS.fetch_add(reset_one((random >> 40) as usize).into(), Relaxed);
            }
        });
        train(comm, is_over)
    });
    let mut job = Spec::new(RANKS, Transport::Tcp).env("DIST_ENCRYPT", 1).start();
    (0..RANKS).for_each(|rank| drop(job.succeeds(rank, "end")));
}

#[test]
fn a_busy_link_has_four_streams_and_each_outlives_a_reset() {
    ranks_run(|comm| {
        let sent = Vec::from_iter(0..1u32 << 20);
        let pass_on = |from| {
            let mut data = if comm.rank() == from { sent.clone() } else { vec![0; sent.len()] };
            comm.broadcast(&mut data, from).map(|()| assert!(data == sent))
        };
        // One is the control link. The streams open in the background.
        while comm.allreduce_scalar(connections().len() as u64, ReduceOp::Min)? < 5 {
            pass_on(0)?;
        }
        for round in 0..20 {
            pass_on(round / 10)?;
            reset_one(round / 2);
        }
        comm.barrier()
    });
    let mut job = Spec::new(2, Transport::Tcp).env("DIST_ENCRYPT", 1).start();
    (0..2).for_each(|rank| drop(job.succeeds(rank, "end")));
}

#[test]
fn a_killed_rank_is_not_waited_for() {
    ranks_run(|comm| {
        train(comm, || true)?;
        if comm.rank() == 1 {
            send_self(Signal::KILL);
        }
        report("call", &comm.barrier());
        linger()
    });
    let mut job = Spec::new(RANKS, Transport::Tcp).env("DIST_ENCRYPT", 1).env("DIST_HEARTBEAT_TIMEOUT", 600).start();
    [0, 2].into_iter().for_each(|rank| drop(job.blames(rank, "call", 1, "without a goodbye")));
}
