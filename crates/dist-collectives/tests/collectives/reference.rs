//! Seeded calls of every operation, form, type, reduction and algorithm, against the naive result, on every backend.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use dist_collectives::Operation::{self, *};
use dist_collectives::{Algorithm, Communicator, ReduceOp, Result, bf16, f16};
use dist_transport::testing::Processes;
use dist_transport::{BlockingTransport, Config, PipeBackend, SubBackend, Transport};

use crate::naive::{Number, Random, bytes};
use crate::{simulate, simulate_hosts, spawn};

/// A call that every rank works out from its seed, as it does every rank's data.
#[derive(Debug)]
struct Case {
    seed: u64,
    operation: Operation,
    algorithm: Option<Algorithm>,
    op: ReduceOp,
    ranks: usize,
    root: usize,
    /// Of a share, or of the buffer if it has none.
    len: usize,
    /// 0 is the plain method; 1 and 2 are its uneven, in-place or many-buffer forms.
    form: usize,
    in_rank_order: bool,
}

impl Case {
    fn value<T: Number>(&self, rank: usize, position: usize) -> T {
        T::random(Random(self.seed << 40 ^ (rank as u64) << 32 ^ position as u64).bits(), !self.in_rank_order)
    }

    fn data<T: Number>(&self, rank: usize, positions: Range<usize>) -> Vec<T> {
        positions.map(|position| self.value(rank, position)).collect()
    }

    fn reduced<T: Number>(&self, ranks: usize, positions: Range<usize>) -> Vec<T> {
        positions.map(|position| T::reduce(self.op, (0..ranks).map(|rank| self.value(rank, position)))).collect()
    }

    /// The lengths of the shares of `rank`'s buffer.
    fn counts(&self, rank: usize) -> Vec<usize> {
        let mut random = Random(self.seed << 16 ^ rank as u64);
        let uneven = |_| random.below(self.len + 1) * random.below(3).min(1);
        if self.form == 0 { vec![self.len; self.ranks] } else { (0..self.ranks).map(uneven).collect() }
    }

    /// Lends `data` as it is, or a copy that is all or the middle of a buffer from `alloc`. Ranks differ in that.
    fn placed<T: Number>(
        &self,
        comm: &Communicator,
        data: &mut [T],
        call: impl FnOnce(&mut [T]) -> Result<()>,
    ) -> Result<()> {
        let kinds = [None, Some(0), Some(0), Some(3), Some(3000)];
        let Some(margin) = Random(self.seed << 8 ^ comm.rank() as u64).pick(&kinds) else { return call(data) };
        let mut buffer = comm.alloc::<T>(data.len() + 2 * margin)?;
        let (before, rest) = buffer.split_at_mut(margin);
        let (middle, after) = rest.split_at_mut(data.len());
        middle.copy_from_slice(data);
        call(middle)?;
        data.copy_from_slice(middle);
        assert!(bytes(before).iter().chain(bytes(after).iter()).all(|&byte| byte == 0));
        Ok(())
    }

    /// What this rank got, and what it should have.
    fn run<T: Number>(&self, comm: &Communicator) -> Result<(Vec<T>, Vec<T>)> {
        let Self { op, ranks, root, len, form, .. } = *self;
        let (rank, counts) = (comm.rank(), self.counts(0));
        let (total, mine) = (counts.iter().sum::<usize>(), share(&counts, rank));
        let blank = |len| vec![T::random(77, true); len];
        let gathered = || (0..ranks).flat_map(|from| self.data(from, 0..counts[from])).collect::<Vec<T>>();
        let (mut got, mut part) = (self.data(rank, 0..len), self.data(rank, 0..mine.len()));
        let wanted = match (self.operation, form) {
            (Allreduce, 0) => {
                self.placed(comm, &mut got, |data| comm.allreduce(data, op)).map(|()| self.reduced(ranks, 0..len))?
            }
            (Allreduce, _) => {
                self.placed(comm, &mut got, |mut rest| {
                    let (mut random, mut buffers) = (Random(self.seed), Vec::new());
                    while !rest.is_empty() {
                        let count = random.below(if form == 1 { 20 } else { len + 1 }).min(rest.len());
                        buffers.push(rest.split_off_mut(..count).unwrap());
                    }
                    // So that no buffer starts where the one before it ends.
                    buffers.reverse();
                    comm.allreduce_many(&mut buffers, op)
                })?;
                self.reduced(ranks, 0..len)
            }
            (Reduce, _) => {
                self.placed(comm, &mut got, |data| comm.reduce(data, op, root))?;
                if rank == root { self.reduced(ranks, 0..len) } else { self.data(rank, 0..len) }
            }
            (Broadcast, _) => {
                self.placed(comm, &mut got, |data| comm.broadcast(data, root)).map(|()| self.data(root, 0..len))?
            }
            (Scan, _) => {
                self.placed(comm, &mut got, |data| comm.scan(data, op)).map(|()| self.reduced(rank + 1, 0..len))?
            }
            (ExclusiveScan, _) => comm.exclusive_scan(&mut got, op).map(|()| self.reduced(rank.max(1), 0..len))?,
            (AllGather, _) => {
                got = blank(if form == 1 { len } else { total });
                match form {
                    0 => self.placed(comm, &mut part, |part| comm.all_gather(part, &mut got))?,
                    1 => assert_eq!(comm.all_gather_uneven(&part, &mut got)?, counts),
                    _ => {
                        got[mine].copy_from_slice(&part);
                        self.placed(comm, &mut got, |whole| comm.all_gather_in_place(whole, &counts))?;
                    }
                }
                gathered()
            }
            (Gather, _) => {
                got = blank(if rank == root && form == 0 { total } else { 3 });
                match form {
                    0 => self.placed(comm, &mut part, |part| comm.gather(part, &mut got, root))?,
                    _ => assert_eq!(
                        comm.gather_uneven(&part, &mut got, root)?,
                        if rank == root { &counts[..] } else { &[] }
                    ),
                }
                if rank == root { gathered() } else { blank(3) }
            }
            (Scatter, _) => {
                let (mut whole, known) =
                    if rank == root { (self.data(root, 0..total), &counts[..]) } else { (blank(0), &[][..]) };
                match form {
                    0 => self.placed(comm, &mut whole, |whole| comm.scatter(whole, &mut got, root))?,
                    _ => comm.scatter_uneven(&whole, known, &mut got, root)?,
                }
                self.data(root, mine)
            }
            (ReduceScatter, _) => {
                got = blank(mine.len());
                match form {
                    0 => self.placed(comm, &mut self.data(rank, 0..total), |whole| {
                        comm.reduce_scatter(whole, &mut got, op)
                    })?,
                    _ => comm.reduce_scatter_uneven(&self.data(rank, 0..total), &counts, &mut got, op)?,
                }
                self.reduced(ranks, mine)
            }
            (AllToAll, _) => {
                let mut send = self.data(rank, 0..self.counts(rank).iter().sum());
                let arriving: Vec<usize> = (0..ranks).map(|from| self.counts(from)[rank]).collect();
                got = blank(send.len());
                match form {
                    0 => self.placed(comm, &mut send, |send| comm.all_to_all(send, &mut got))?,
                    _ => assert_eq!(comm.all_to_all_uneven(&send, &self.counts(rank), &mut got)?, arriving),
                }
                (0..ranks).flat_map(|from| self.data(from, share(&self.counts(from), rank))).collect()
            }
            _ => comm.barrier().map(|()| got.clone())?,
        };
        Ok((got, wanted))
    }
}

fn share(counts: &[usize], rank: usize) -> Range<usize> {
    let start = counts[..rank].iter().sum();
    start..start + counts[rank]
}

fn check<T: Number>(comm: &Communicator, random: &mut Random, operation: Operation, algorithm: Option<Algorithm>) {
    use ReduceOp::*;
    let ranks = comm.world_size();
    let ops = [Sum, Mean, Prod, Min, Max, BitAnd, BitOr, BitXor];
    let long = (random.below(1 << 20) + 1) / size_of::<T>() / ranks;
    let lengths = [0, 1, random.below(ranks), random.below(70), random.below(70), random.below(3000), long];
    let comm = algorithm.map_or(comm.clone(), |algorithm| comm.with_algorithm(algorithm));
    let strict = comm.with_reproducible(true);
    let in_rank_order = random.below(2) == 0 && strict.algorithm_for::<T>(operation, 0).is_ok();
    let case = Case {
        seed: random.bits() >> 40,
        operation,
        algorithm,
        op: random.pick(if T::TYPE.is_float() { &ops[..5] } else { &ops }),
        ranks,
        root: random.below(ranks),
        len: random.pick(&lengths),
        form: random.below(3),
        in_rank_order,
    };
    let context = || format!("{} on rank {} as {:?}: {case:?}", T::TYPE, comm.rank(), case.algorithm);
    let result = case.run::<T>(if in_rank_order { &strict } else { &comm });
    let (got, wanted) = result.unwrap_or_else(|error| panic!("{error}; {}", context()));
    assert!(bytes(&got) == bytes(&wanted), "a wrong result; {}", context());
}

/// Each operation with each of its algorithms, and with the automatic choice, `repeats` times.
fn check_all(comm: &Communicator, seed: u64, repeats: usize) {
    let checks = [
        check::<u8>,
        check::<i8>,
        check::<i32>,
        check::<u32>,
        check::<i64>,
        check::<u64>,
        check::<f16>,
        check::<bf16>,
        check::<f32>,
        check::<f64>,
    ];
    let mut random = Random(seed);
    for &operation in Operation::ALL.iter().cycle().take(repeats * Operation::ALL.len()) {
        for algorithm in operation.algorithms().iter().copied().map(Some).chain([None]) {
            random.pick(&checks)(comm, &mut random, operation, algorithm);
        }
    }
}

#[test]
fn simulated_ranks_on_one_host() {
    for ranks in [1, 2, 3, 4, 5, 8, 13] {
        simulate(ranks, |comm| check_all(&comm, ranks as u64, 1 + 16 / ranks));
    }
}

#[test]
fn simulated_ranks_on_several_hosts() {
    let layouts: [&[usize]; 4] = [&[0, 1, 2], &[0, 0, 1, 1], &[0, 1, 1, 1, 1], &[0, 1, 2, 0, 1, 2, 0]];
    for (seed, hosts) in layouts.into_iter().enumerate() {
        simulate_hosts(hosts, |comm| check_all(&comm, 100 + seed as u64, 4));
    }
}

#[test]
fn sub_groups_at_the_same_time() {
    simulate_hosts(&[0, 0, 0, 1, 1, 1], |comm| {
        let members = (comm.rank() % 2..6).step_by(2).collect();
        let half = SubBackend::new(Arc::clone(comm.backend()), members).unwrap();
        check_all(&Communicator::new(Arc::new(half)), 200 + comm.rank() as u64 % 2, 3);
    });
}

#[test]
fn a_transport_written_by_a_user() {
    struct OnePeer(UnixStream);
    impl BlockingTransport for OnePeer {
        fn send(&self, data: &[u8], _: usize) -> io::Result<()> {
            (&self.0).write_all(data)
        }

        fn recv(&self, dst: &mut [u8], _: usize) -> io::Result<()> {
            (&self.0).read_exact(dst)
        }
    }
    std::thread::scope(|scope| {
        for (rank, stream) in <[UnixStream; 2]>::from(UnixStream::pair().unwrap()).into_iter().enumerate() {
            scope.spawn(move || {
                let mut config = Config::default();
                (config.rank, config.world_size) = (rank, 2);
                let backend = PipeBackend::from_blocking(config, OnePeer(stream)).unwrap();
                check_all(&Communicator::new(Arc::new(backend)), 250, 3);
            });
        }
    });
}

#[test]
fn two_processes_over_shared_memory() {
    spawn(2, Transport::Shm, |comm| check_all(&comm, 300, 10));
}

#[test]
fn two_processes_by_reference() {
    Processes::new(2).env("DIST_SINGLE_COPY", "1").check(|backend| check_all(&Communicator::new(backend), 304, 10));
}

#[test]
fn three_processes_by_reference() {
    Processes::new(3).env("DIST_SINGLE_COPY", "1").check(|backend| check_all(&Communicator::new(backend), 305, 5));
}

/// From 4 MiB a call has four paths, each of which takes two of the first eight calls.
#[test]
fn two_processes_with_large_buffers() {
    spawn(2, Transport::Shm, |comm| {
        for (operation, len) in
            [(Broadcast, 530_001), (AllGather, 270_001), (AllToAll, 270_001), (ReduceScatter, 270_001)]
        {
            let (op, in_rank_order) = (ReduceOp::Mean, false);
            let case = Case { seed: 1, operation, algorithm: None, op, ranks: 2, root: 1, len, form: 0, in_rank_order };
            for _ in 0..8 {
                let (got, wanted) = case.run::<f64>(&comm).unwrap();
                assert!(got == wanted, "{case:?}");
            }
        }
    });
}

#[test]
fn two_processes_give_the_same_bits_for_long_half_precision_buffers_on_any_path() {
    spawn(2, Transport::Shm, |comm| {
        for (seed, op) in (0..40).zip([ReduceOp::Sum, ReduceOp::Mean, ReduceOp::Prod].into_iter().cycle()) {
            let (operation, len, form) = (Allreduce, 140_000 + 777 * seed as usize, seed as usize % 2 * 2);
            let case = Case { seed, operation, algorithm: None, op, ranks: 2, root: 0, len, form, in_rank_order: true };
            let (got, wanted) = case.run::<bf16>(&comm).unwrap();
            assert!(bytes(&got) == bytes(&wanted), "{case:?}");
        }
    });
}

#[test]
fn five_processes_over_shared_memory() {
    spawn(5, Transport::Shm, |comm| check_all(&comm, 301, 4));
}

#[test]
fn two_processes_over_tcp() {
    spawn(2, Transport::Tcp, |comm| check_all(&comm, 302, 10));
}

#[test]
fn three_processes_over_tcp() {
    spawn(3, Transport::Tcp, |comm| check_all(&comm, 303, 6));
}
