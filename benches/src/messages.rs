//! Timing sends and receives between ranks 0 and 1, and communicators on many threads.

use std::sync::Arc;

use dist_collectives::{Communicator, ReduceOp, wait_all};

use crate::Result;
use crate::options::Op;
use crate::report::Measurement;
use crate::timing::seconds_a_call;

/// The sends of a window, and the threads of `threads`.
const MANY: usize = 64;
/// The allreduces that each thread makes.
const CALLS: usize = 5;

pub(crate) fn measure(comm: &Communicator, op: Op, bytes: usize) -> Result<Measurement> {
    if comm.world_size() != 2 && !matches!(op, Op::Threads | Op::OneThread) {
        return Err(format!("{op} takes 2 ranks").into());
    }
    let message = Vec::from_iter((0..bytes).map(|at| (at % 251) as u8));
    let seconds = match op {
        Op::PingPong => ping_pong(comm, &message)?,
        Op::Window => window(comm, message.into())?,
        Op::Unmatched => unmatched(comm, bytes as u32)?,
        _ => threads(comm, bytes / 4, op == Op::Threads)?,
    };
    comm.barrier()?;
    Ok(Measurement { bytes, seconds, algorithm: "-".into(), bus_factor: 1.0 })
}

fn check(is_right: bool) -> Result {
    if is_right { Ok(()) } else { Err("a wrong result".into()) }
}

/// There and back.
fn ping_pong(comm: &Communicator, message: &[u8]) -> Result<f64> {
    let mut data = if comm.rank() == 0 { message.to_vec() } else { vec![0; message.len()] };
    let seconds = seconds_a_call(comm, || match comm.rank() {
        0 => comm.send(&data, 1).and_then(|()| comm.recv(&mut data, 1)),
        _ => comm.recv(&mut data, 0).and_then(|()| comm.send(&data, 0)),
    })?;
    check(data == message).map(|()| seconds)
}

/// Sends of one buffer into as many, and an empty answer.
fn window(comm: &Communicator, message: Arc<[u8]>) -> Result<f64> {
    let mut buffers = vec![vec![0u8; message.len() * comm.rank()]; MANY];
    let seconds = seconds_a_call(comm, || {
        if comm.rank() == 0 {
            wait_all((0..MANY).map(|_| comm.isend(Arc::clone(&message), 1, 1)))?;
            return comm.recv::<u8>(&mut [], 1);
        }
        let received = wait_all(buffers.drain(..).map(|buffer| comm.irecv(buffer, 0, 1)))?;
        buffers.extend(received.into_iter().map(|(buffer, _)| buffer));
        comm.send::<u8>(&[], 0)
    })?;
    check(comm.rank() == 0 || buffers.iter().all(|buffer| **buffer == *message)).map(|()| seconds)
}

/// A receive by tag from among `count` queued messages, and the send that replaces it.
fn unmatched(comm: &Communicator, count: u32) -> Result<f64> {
    let (comm, mut tag, mut got) = (comm.duplicate(), 0, [0]);
    (0..count).try_for_each(|tag| comm.send_tagged(&[tag], comm.rank(), tag))?;
    let seconds = seconds_a_call(&comm, || {
        tag = (tag + 7919) % count.max(1);
        comm.recv_tagged(&mut got, comm.rank(), tag)?;
        comm.send_tagged(&got, comm.rank(), tag)
    })?;
    check(got == [tag]).map(|()| seconds)
}

/// The allreduces of many communicators, each on its own thread if they run `apart`.
fn threads(comm: &Communicator, len: usize, apart: bool) -> Result<f64> {
    let mut jobs = Vec::from_iter((0..MANY).map(|_| (comm.duplicate(), vec![comm.rank() as f32; len])));
    let run =
        |(comm, data): &mut (Communicator, Vec<f32>)| (0..CALLS).try_for_each(|_| comm.allreduce(data, ReduceOp::Max));
    let seconds = seconds_a_call(comm, || match apart {
        true => std::thread::scope(|scope| {
            let threads = Vec::from_iter(jobs.iter_mut().map(|job| scope.spawn(|| run(job))));
            threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
        }),
        false => jobs.iter_mut().try_for_each(run),
    })?;
    check(jobs.iter().flat_map(|(_, data)| data).all(|value| *value == (comm.world_size() - 1) as f32))
        .map(|()| seconds)
}
