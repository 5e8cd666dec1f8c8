//! A transport of one's own, with nothing but a blocking send and receive.
//!
//! The ranks here are threads and the wires are `std` channels. A serial line, a message broker or a vendor's
//! library fits the same two methods.

use std::io;
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;

use dist_transport::{Backend, BlockingTransport, Config, PipeBackend, TransportError};

/// One rank's ends of the channels to and from every rank.
#[derive(Default)]
struct Channels {
    to: Vec<SyncSender<Vec<u8>>>,
    from: Vec<Mutex<Receiver<Vec<u8>>>>,
}

impl BlockingTransport for Channels {
    fn send(&self, data: &[u8], dst_rank: usize) -> io::Result<()> {
        self.to[dst_rank].send(data.to_vec()).map_err(io::Error::other)
    }

    fn recv(&self, dst: &mut [u8], src_rank: usize) -> io::Result<()> {
        let message = self.from[src_rank].lock().unwrap().recv().map_err(io::Error::other)?;
        dst.copy_from_slice(&message);
        Ok(())
    }
}

/// Makes every rank of a group. Each is a full `Backend`, so collectives, RPC and training run on it unchanged.
pub fn create_group(world_size: usize) -> Result<Vec<PipeBackend>, TransportError> {
    let mut ranks: Vec<Channels> = (0..world_size).map(|_| Channels::default()).collect();
    for from in 0..world_size {
        for to in 0..world_size {
            let (sender, receiver) = sync_channel(4);
            ranks[from].to.push(sender);
            ranks[to].from.push(Mutex::new(receiver));
        }
    }
    let backend = |(rank, channels)| {
        let mut config = Config::default();
        (config.rank, config.world_size) = (rank, world_size);
        PipeBackend::from_blocking(config, channels)
    };
    ranks.into_iter().enumerate().map(backend).collect()
}

/// Passes each rank's number to the next.
fn pass_on(backend: &dyn Backend) -> Result<(), TransportError> {
    let (rank, ranks) = (backend.rank(), backend.world_size());
    let mut got = [0];
    backend.send(&[rank as u8], (rank + 1) % ranks)?;
    backend.recv(&mut got, (rank + ranks - 1) % ranks)?;
    println!("rank {rank} heard from rank {}", got[0]);
    backend.barrier()
}

/// Runs three ranks.
pub fn main() -> Result<(), TransportError> {
    let threads: Vec<_> =
        create_group(3)?.into_iter().map(|backend| thread::spawn(move || pass_on(&backend))).collect();
    threads.into_iter().try_for_each(|thread| thread.join().expect("a rank panicked"))
}
