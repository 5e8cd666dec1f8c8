//! The kinds of job that each rule runs on.

use std::io::{self, IoSlice, Read, Write};
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::Waker;
use std::thread;
use std::time::Duration;

use dist_transport::testing::{Processes, Simulation};
use dist_transport::{Backend, Config, Pipe, PipeBackend, Readiness, SubBackend, TcpBackend, Transport};
use socket2::{Domain, Socket, Type};

pub(crate) type Rule = fn(Arc<dyn Backend>);

pub(crate) fn simulated(ranks: usize, rule: Rule) {
    Simulation::new(ranks).run(rule);
}

pub(crate) fn shm_processes(ranks: usize, rule: Rule) {
    processes(Processes::new(ranks).transport(Transport::Shm), rule);
}

pub(crate) fn tcp_processes(ranks: usize, rule: Rule) {
    processes(Processes::new(ranks).transport(Transport::Tcp), rule);
}

fn processes(job: Processes, rule: Rule) {
    let results = job.run(|backend| {
        rule(backend);
        String::new()
    });
    assert!(results.iter().all(Result::is_ok), "{results:?}");
}

/// A bound socket that does not listen keeps the port from other tests, but not from rank 0.
pub(crate) fn reserve_port() -> (Socket, SocketAddr) {
    let reserved = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    reserved.set_reuse_address(true).unwrap();
    reserved.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let address = reserved.local_addr().unwrap().as_socket().unwrap();
    (reserved, address)
}

/// Ranks start from the last to the first, so most wait for rank 0.
pub(crate) fn tcp_threads(ranks: usize, rule: Rule) {
    let (_reserved, master) = reserve_port();
    let master = &master.to_string();
    threads((0..ranks).rev().map(|rank| move || TcpBackend::new(rank, ranks, master).unwrap()), rule);
}

/// A sub-group of a sub-group. Its members are the job's first ranks, so that errors name them by the same numbers.
pub(crate) fn nested_sub_group(ranks: usize, rule: Rule) {
    Simulation::new(ranks + 2).run(|world| {
        if world.rank() < ranks {
            let outer = Arc::new(SubBackend::new(world, (0..=ranks).collect()).unwrap());
            rule(Arc::new(SubBackend::new(outer, (0..ranks).rev().chain([0]).collect()).unwrap()));
        }
    });
}

pub(crate) fn own_transport(ranks: usize, rule: Rule) {
    threads(crate::own_transport::create_group(ranks).unwrap().into_iter().map(|backend| || backend), rule);
}

/// Pipes that fill up early and move odd amounts, so that frames are cut everywhere.
pub(crate) fn own_pipes(ranks: usize, rule: Rule) {
    let mut ends: Vec<Vec<Vec<UnixStream>>> = (0..ranks).map(|_| (0..ranks).map(|_| Vec::new()).collect()).collect();
    for (low, high) in (0..ranks).flat_map(|high| (0..high).map(move |low| (low, high))) {
        (ends[low][high], ends[high][low]) = (0..PipeBackend::PIPES).map(|_| UnixStream::pair().unwrap()).unzip();
    }
    let start = |(rank, mut ends): (usize, Vec<Vec<UnixStream>>)| {
        let mut config = Config::default();
        (config.rank, config.world_size) = (rank, ranks);
        move || PipeBackend::new(config, |peer, _| Awkward::new(ends[peer].remove(0))).unwrap()
    };
    threads(ends.into_iter().enumerate().map(start), rule);
}

fn threads<B: Backend>(starts: impl Iterator<Item = impl FnOnce() -> B + Send>, rule: Rule) {
    thread::scope(|scope| starts.for_each(|start| drop(scope.spawn(move || rule(Arc::new(start()))))));
}

struct Awkward(UnixStream);

impl Awkward {
    fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true).map(|()| Self(socket))
    }
}

impl Pipe for Awkward {
    fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let part = parts.iter().find(|part| !part.is_empty()).unwrap();
        (&self.0).write(&part[..part.len().min(50_021)])
    }

    fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = buffer.len().min(30_011);
        (&self.0).read(&mut buffer[..len])
    }

    fn wake_when(&self, ready: Readiness, waker: &Waker) {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        let (socket, waker) = (self.0.try_clone().unwrap(), waker.clone());
        let flags = if ready == Readiness::Readable { PollFlags::IN } else { PollFlags::OUT };
        thread::spawn(move || {
            // Gives up in the end, so that the copy does not keep the socket open for ever.
            let _ =
                poll(&mut [PollFd::new(&socket, flags)], Some(&Timespec::try_from(Duration::from_secs(5)).unwrap()));
            waker.wake();
        });
    }

    fn close(&self) {
        let _ = self.0.shutdown(std::net::Shutdown::Write);
    }
}
