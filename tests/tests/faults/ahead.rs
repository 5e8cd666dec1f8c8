//! Correct programs in which a sender is far ahead of its receiver, or that use very many of something.

use std::thread::sleep;
use std::time::{Duration, Instant};

use dist::{Communicator, Transport};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::harness::{Spec, linger, on_each_transport, ranks_run, report};

const MIB: usize = 1 << 20;

fn succeeds_on_each_transport() {
    for mut job in on_each_transport(|transport| Spec::new(2, transport)) {
        (0..2).for_each(|rank| drop(job.succeeds(rank, "end")));
    }
}

fn peak_mib() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() >> 10
}

/// Rank 1 is in no call until rank 0 has sent all, and left.
#[test]
fn a_mebibyte_of_small_messages_does_not_wait_for_its_receiver() {
    ranks_run(|comm| {
        let mut numbers = 0..MIB as u64 / 8;
        if comm.rank() == 0 {
            return numbers.try_for_each(|number| comm.send(&[number], 1));
        }
        assert!(comm.regroup_due(Duration::from_secs(60)));
        let mut got = [0];
        numbers.try_for_each(|number| comm.recv(&mut got, 0).map(|()| assert_eq!(got, [number])))
    });
    succeeds_on_each_transport();
}

#[test]
fn a_sender_that_is_far_ahead_on_many_communicators_waits() {
    ranks_run(|comm| {
        let mut data = vec![0u8; MIB];
        sleep(Duration::from_secs(3) * comm.rank() as u32);
        for round in 0..600 {
            data[MIB - 1] = if comm.rank() == 0 { round as u8 } else { 0 };
            comm.duplicate().broadcast(&mut data, 0)?;
            assert_eq!(data[MIB - 1], round as u8);
        }
        assert!(peak_mib() < 450, "{} MiB", peak_mib());
        Ok(())
    });
    succeeds_on_each_transport();
}

#[test]
fn what_lies_behind_the_limit_can_still_be_received_first() {
    ranks_run(|comm| {
        let (mut data, all) = (vec![0u8; MIB], Vec::from_iter((0..300).map(|_| comm.duplicate())));
        match comm.rank() {
            0 => all.iter().try_for_each(|one| one.send(&data, 1)),
            _ => all.iter().rev().try_for_each(|one| one.recv(&mut data, 0)),
        }
    });
    succeeds_on_each_transport();
}

#[test]
fn messages_for_dropped_communicators_do_not_pile_up() {
    ranks_run(|comm| {
        let data = vec![0u8; MIB];
        let all = (0..500).map(|_| comm.duplicate());
        if comm.rank() == 0 {
            comm.recv(&mut [0u8], 1)?;
            // One that was dropped only lately may be refused instead.
            all.take(400).try_for_each(|one| one.send(&data, 1))?;
        } else {
            all.for_each(drop);
            comm.send(&[0u8], 0)?;
        }
        comm.barrier()?;
        assert!(peak_mib() < 64, "{} MiB", peak_mib());
        Ok(())
    });
    succeeds_on_each_transport();
}

#[test]
fn seventy_thousand_communicators_can_each_have_a_message_waiting() {
    ranks_run(|comm| {
        let is_sender = comm.rank() == 0;
        let broadcast = |round: u32| {
            let mut value = [if is_sender { round } else { 0 }];
            comm.duplicate().broadcast(&mut value, 0).map(|()| assert_eq!(value, [round]))
        };
        match is_sender {
            true => (0..70_000).try_for_each(broadcast).and_then(|()| comm.barrier()),
            false => comm.barrier().and_then(|()| (0..70_000).try_for_each(broadcast)),
        }
    });
    succeeds_on_each_transport();
}

/// A goodbye has the calls that no other rank has confirmed, here 20 MiB of them.
#[test]
fn a_long_goodbye_arrives() {
    ranks_run(|comm| {
        let all = Vec::from_iter((0..7000).map(|_| comm.duplicate()));
        let call = |one: &Communicator| (0..125).try_for_each(|_| one.broadcast::<u8>(&mut [], 0));
        if comm.rank() == 0 {
            all.iter().try_for_each(call)?;
            return comm.try_leave();
        }
        assert!(comm.regroup_due(Duration::from_secs(60)));
        all.iter().try_for_each(call)
    });
    let mut job = Spec::new(2, Transport::Tcp).start();
    (0..2).for_each(|rank| drop(job.succeeds(rank, "end")));
}

#[test]
fn a_receiver_that_is_out_of_descriptors_fails_and_says_so() {
    ranks_run(|comm| {
        if comm.rank() == 0 {
            sleep(Duration::from_secs(1));
            report("send", &comm.send(&[0u8], 1));
            linger();
        }
        setrlimit(Resource::Nofile, Rlimit { current: Some(100), ..getrlimit(Resource::Nofile) }).unwrap();
        let _all = Vec::from_iter(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
        comm.recv(&mut [0u8], 0)
    });
    for mut job in on_each_transport(|transport| Spec::new(2, transport)) {
        job.blames(1, "end", 1, "open files");
        job.blames(0, "send", 1, "open files");
    }
}

#[test]
fn a_batch_takes_time_in_proportion_to_its_length() {
    ranks_run(|comm| {
        const COUNT: usize = 200_000;
        let (peer, sent, mut got) = (1 - comm.rank(), Vec::from_iter(0..COUNT as u32), vec![0; COUNT]);
        let began = Instant::now();
        let batch = sent.chunks(1).fold(comm.batch(), |batch, one| batch.send(one, peer));
        got.chunks_mut(1).fold(batch, |batch, one| batch.recv(one, peer)).run()?;
        println!("{COUNT} each way took {:?}", began.elapsed());
        assert_eq!(got, sent);
        Ok(())
    });
    // In time that grows with the square, this would pass for a hang.
    succeeds_on_each_transport();
}
