//! The shared-memory ring: the time for a message to go to another rank and for one of the same length to come back.

use std::sync::Arc;
use std::thread;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use dist_transport::{Backend, Config, Transport};

/// One length that travels in a slot, one for each size of block, and one of many pieces.
const LENGTHS: [usize; 4] = [64, 4 << 10, 64 << 10, 4 << 20];

fn join(rank: usize) -> Arc<dyn Backend> {
    let mut config = Config::default();
    (config.rank, config.world_size) = (rank, 2);
    (config.transport, config.run_id) = (Transport::Shm, Some(format!("ring-{}", std::process::id())));
    dist_transport::connect(config).expect("the two ranks meet")
}

/// Answers each message. An empty message says that the next length follows.
fn echo(backend: &dyn Backend) -> dist_transport::Result<()> {
    for len in LENGTHS {
        let mut message = vec![0; len];
        while backend.recv(&mut message, 0).is_ok() {
            backend.send(&message, 0)?;
        }
        backend.recv(&mut [], 0)?;
    }
    Ok(())
}

fn round_trip(criterion: &mut Criterion) {
    let peer = thread::spawn(|| echo(&*join(1)));
    let backend = join(0);
    let mut group = criterion.benchmark_group("ring/round_trip");
    for len in LENGTHS {
        let mut message = vec![1; len];
        group.throughput(Throughput::Bytes(2 * len as u64));
        group.bench_function(BenchmarkId::from_parameter(len), |bencher| {
            bencher.iter(|| backend.send(&message, 1).and_then(|()| backend.recv(&mut message, 1)).expect("an answer"));
        });
        backend.send(&[], 1).expect("the peer is there");
    }
    peer.join().expect("the peer does not panic").expect("the peer answers every length");
}

criterion_group!(benches, round_trip);
criterion_main!(benches);
