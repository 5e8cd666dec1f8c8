//! Sorts numbers across ranks. Each takes its keys in the order in which they come, without knowing how many.
//!
//! `distrun -n 4 sample_sort`

use dist::{Any, Communicator, wait_all};

const KEYS: u32 = 1;

fn keys_of(rank: usize) -> Vec<u64> {
    (0..100_000 + 999 * rank as u64)
        .map(|at| (at + ((rank as u64) << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15))
        .collect()
}

/// This rank's stretch of all ranks' sorted keys.
fn sort(comm: &Communicator, mut keys: Vec<u64>) -> dist::Result<Vec<u64>> {
    let ranks = comm.world_size();
    keys.sort_unstable();
    let mut samples = vec![0; ranks * ranks];
    comm.all_gather(&Vec::from_iter((0..ranks).map(|at| keys[at * keys.len() / ranks])), &mut samples)?;
    samples.sort_unstable();

    let start = |rank| samples.get(rank * ranks).map_or(keys.len(), |first| keys.partition_point(|key| key < first));
    let sends: Vec<_> = (0..ranks).map(|to| comm.isend(keys[start(to)..start(to + 1)].to_vec(), to, KEYS)).collect();
    let mut own = Vec::new();
    for _ in 0..ranks {
        let (next, end) = (comm.probe(Any, KEYS)?, own.len());
        own.resize(end + next.len, 0);
        comm.recv_tagged(&mut own[end..], next.rank, KEYS)?;
    }
    wait_all(sends)?;
    own.sort_unstable();
    Ok(own)
}

fn main() -> dist::Result<()> {
    let comm = dist::init()?;
    println!("this rank has {} of the keys", sort(&comm, keys_of(comm.rank()))?.len());
    Ok(())
}

#[test]
fn the_ranks_stretches_make_up_the_sorted_keys() {
    let run = |comm: Communicator| sort(&comm, keys_of(comm.rank())).unwrap();
    let parts = dist::testing::Simulation::new(4).run(|backend| run(Communicator::new(backend)));
    let mut expected: Vec<_> = (0..4).flat_map(keys_of).collect();
    expected.sort_unstable();
    assert!(parts.concat() == expected && parts.iter().all(|part| !part.is_empty()));
}
