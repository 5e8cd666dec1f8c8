//! Start-up with real sockets, and a thread for each rank.

mod links;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::*;

/// Long enough for a busy machine. No test that passes waits for it.
const TIMEOUT: Duration = Duration::from_secs(30);

/// A port that nothing else gets while this lives, but on which a master can listen.
struct Port(Socket);

impl Port {
    fn new() -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.bind(&address::scoped(address::LOOPBACK[0], 0, 0)).unwrap();
        Self(socket)
    }

    fn address(&self) -> std::net::SocketAddr {
        address::local_end(&self.0).unwrap()
    }

    fn config(&self, rank: usize, world_size: usize) -> Config {
        let (master_addr, master_port) = ("127.0.0.1".to_owned(), Some(self.address().port()));
        Config { rank, world_size, master_addr, master_port, timeout: TIMEOUT, ..Config::default() }
    }
}

/// The configurations of a job that needs no port.
fn local_job(world_size: usize) -> Vec<Config> {
    static JOBS: AtomicUsize = AtomicUsize::new(0);
    let run_id = Some(format!("{}-{}", std::process::id(), JOBS.fetch_add(1, Ordering::Relaxed)));
    let config = |rank| Config { rank, world_size, run_id: run_id.clone(), timeout: TIMEOUT, ..Config::default() };
    (0..world_size).map(config).collect()
}

fn meet_all(configs: &[Config]) -> Vec<Result<Meeting>> {
    thread::scope(|scope| {
        let ranks: Vec<_> = configs.iter().map(|config| scope.spawn(|| meet(config))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn met(configs: &[Config]) -> Vec<Meeting> {
    meet_all(configs).into_iter().map(Result::unwrap).collect()
}
