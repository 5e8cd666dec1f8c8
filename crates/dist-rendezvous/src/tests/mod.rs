//! Start-up with real sockets, and a thread for each rank.

mod decoders;
mod errors;
mod golden;
mod links;
mod store;
mod strangers;

use std::io::{Read, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use dist_core::error::TransportError;
use dist_core::wire;
use serde::de::DeserializeOwned;
use socket2::{Domain, Socket, Type};

use crate::handshake::Secret;
use crate::*;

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

fn start_all(configs: &[Config]) -> Vec<Result<Rendezvous>> {
    thread::scope(|scope| {
        let ranks: Vec<_> = configs.iter().map(|config| scope.spawn(|| rendezvous(config))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn started_job(configs: &[Config]) -> Vec<Rendezvous> {
    start_all(configs).into_iter().map(Result::unwrap).collect()
}

/// Meets on a thread of its own, so that a test can act meanwhile.
fn start(config: Config) -> thread::JoinHandle<Result<Rendezvous>> {
    thread::spawn(move || rendezvous(&config))
}

fn error_of(outcome: Result<Rendezvous>) -> TransportError {
    outcome.err().expect("the job started")
}

/// A connection to a listener that may not be there yet.
fn connect_when_up(address: std::net::SocketAddr) -> TcpStream {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match TcpStream::connect(address) {
            Ok(stream) => return stream.set_read_timeout(Some(TIMEOUT)).map(|()| stream).unwrap(),
            Err(error) => assert!(Instant::now() < deadline, "{error}"),
        }
        thread::sleep(Duration::from_millis(1));
    }
}

/// The first message of a rank with this configuration.
fn hello(config: &Config) -> messages::Hello {
    let join = wire::encode(&member::rank_info(config).unwrap());
    messages::Hello { version: messages::version(), rank: config.rank, run_id: config.run_id.clone(), join }
}

/// Proves a `DIST_SECRET`, or with none, to be of the same user and host.
fn prove(stream: &TcpStream, secret: Option<&str>) -> std::io::Result<()> {
    handshake::prove(stream.try_clone()?, &Secret::load(secret, true).unwrap(), None, "localhost").map(drop)
}

/// Plays a rank by hand, up to the master's first answer.
fn hello_at(port: &Port, hello: &messages::Hello) -> (TcpStream, messages::ToMember) {
    let mut stream = connect_when_up(port.address());
    prove(&stream, None).unwrap();
    stream.write_all(&message_socket::frame(&messages::FirstMessage::Hello(hello.clone()))).unwrap();
    let answer = read_message(&mut stream);
    (stream, answer)
}

fn read_message<M: DeserializeOwned>(stream: &mut TcpStream) -> M {
    let mut length = [0; 4];
    stream.read_exact(&mut length).unwrap();
    let mut body = vec![0; u32::from_le_bytes(length) as usize];
    stream.read_exact(&mut body).unwrap();
    wire::decode::<M>(&body).unwrap()
}
