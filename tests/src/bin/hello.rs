//! The rank that the tests of start-up launch. It swaps a message with every other rank, and prints one line.
//!
//! With `hold` it then stays until its input ends. With `fail-once FILE`, the last rank fails if it can create FILE.

use std::io::{Read, Write};
use std::process::ExitCode;

use dist_transport::{Config, TransportError, connect};

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        let _ = std::io::stderr().write_all(format!("error: {error}\n").as_bytes());
        ExitCode::FAILURE
    })
}

fn run() -> Result<ExitCode, TransportError> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let backend = connect(Config::from_env()?)?;
    let (rank, size) = (backend.rank(), backend.world_size());
    if matches!(&args[..], [mode, file] if mode == "fail-once" && rank == size - 1 && std::fs::File::create_new(file).is_ok())
    {
        std::process::exit(3);
    }

    let peers = (0..size).filter(|&peer| peer != rank);
    for peer in peers.clone() {
        backend.send(&(rank * size + peer).to_le_bytes(), peer)?;
    }
    for peer in peers {
        let mut message = [0; size_of::<usize>()];
        backend.recv(&mut message, peer)?;
        assert_eq!(usize::from_le_bytes(message), peer * size + rank);
    }
    backend.barrier()?;

    let group = backend.group();
    let over = if group.all_shared_memory() { "shm" } else { "tcp" };
    println!("rank {rank} of {size}: hosts {:?} over {over}, oversubscribed {}", group.hosts(), group.oversubscribed());
    if args == ["hold"] {
        let _ = std::io::stdin().read(&mut [0]);
    }
    Ok(ExitCode::SUCCESS)
}
