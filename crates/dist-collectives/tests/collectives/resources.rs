//! What a call may cost in allocations, memory and processor time.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use dist_collectives::{Communicator, CustomOp, Operation, ReduceOp, Result, f16};
use dist_transport::Transport;

use crate::spawn;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every request goes to the system's allocator unchanged; the counter neither allocates nor has a destructor.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn every_call(comm: &Communicator, whole: &mut [f32], other: &mut [f32], halves: &mut [f16]) -> Result<()> {
    let (part, sum) = (whole.len() / 3, ReduceOp::Sum);
    for &algorithm in Operation::Allreduce.algorithms() {
        comm.with_algorithm(algorithm).allreduce(whole, sum)?;
    }
    comm.allreduce(halves, ReduceOp::Mean)?;
    comm.allreduce(whole, CustomOp::new("max", f32::max))?;
    comm.allreduce_many(&mut [whole, other], sum)?;
    comm.reduce(whole, sum, 1)?;
    comm.broadcast(whole, 2)?;
    comm.all_gather(&other[..part], whole)?;
    comm.all_gather_in_place(whole, &[0, part, 2 * part])?;
    comm.gather(&other[..part], whole, 0)?;
    comm.scatter(whole, &mut other[..part], 0)?;
    comm.reduce_scatter(whole, &mut other[..part], sum)?;
    comm.reduce_scatter_uneven(whole, &[part; 3], &mut other[..part], sum)?;
    comm.all_to_all(whole, other)?;
    comm.scan(whole, sum)?;
    comm.exclusive_scan(whole, sum)?;
    comm.barrier()?;
    comm.sendrecv(whole, (comm.rank() + 1) % 3, other, (comm.rank() + 2) % 3)?;
    comm.barrier()
}

fn check_allocations(comm: &Communicator) {
    for len in [3, 600_000] {
        let (mut whole, mut other, mut halves) = (vec![0.0; len], vec![0.0; len], vec![f16::ZERO; len]);
        assert!(ALLOCATIONS.get() >= 3);
        let counts: [usize; 6] = std::array::from_fn(|_| {
            let before = ALLOCATIONS.get();
            every_call(comm, &mut whole, &mut other, &mut halves).unwrap();
            ALLOCATIONS.get() - before
        });
        // A link's buffers grow when timing first calls for it, which may be in any turn. A call's would be in all.
        assert!(counts.contains(&0), "{counts:?} allocations with {len} elements");
    }
}

#[test]
fn calls_allocate_nothing_over_shared_memory() {
    spawn(3, Transport::Shm, |comm| check_allocations(&comm));
}

#[test]
fn calls_allocate_nothing_over_tcp() {
    spawn(3, Transport::Tcp, |comm| check_allocations(&comm));
}

#[cfg(target_os = "linux")]
mod linux {
    use std::fs;
    use std::time::{Duration, Instant};

    use dist_transport::testing::Processes;

    use super::*;

    /// The most that this process has had resident, shared memory and the program itself included.
    fn peak_bytes() -> usize {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
    }

    fn check_memory(comm: &Communicator, len: usize) {
        let pattern = |block: usize, rank: usize| (block % 251 + rank) as u8;
        let mut data = vec![0u8; len];
        data.chunks_mut(1021).enumerate().for_each(|(block, values)| values.fill(pattern(block, comm.rank())));
        comm.allreduce(&mut data, ReduceOp::Sum).unwrap();
        for (block, values) in data.chunks(1021).enumerate() {
            let sum = (0..comm.world_size()).fold(0u8, |sum, rank| sum.wrapping_add(pattern(block, rank)));
            assert!(values == &[sum; 1021][..values.len()], "in block {block}");
        }
        let extra = peak_bytes() - len;
        println!("rank {} had {:.1} MiB beside its buffer", comm.rank(), extra as f64 / f64::from(1 << 20));
        assert!(extra < 16 << 20, "{extra} bytes beside the buffer");
    }

    #[test]
    fn allreduce_needs_under_16_mib_over_shared_memory() {
        spawn(4, Transport::Shm, |comm| check_memory(&comm, 64 << 20));
    }

    #[test]
    fn allreduce_needs_under_16_mib_over_tcp() {
        spawn(4, Transport::Tcp, |comm| check_memory(&comm, 64 << 20));
    }

    fn check_past_4_gib(comm: &Communicator) {
        let len = (4 << 30) + 12_345;
        check_memory(comm, len);
        let (mut data, counts) = (vec![0u8; len], [len - 5, 5]);
        data[len - 6..].fill(comm.rank() as u8 + 1);
        comm.all_gather_in_place(&mut data, &counts).unwrap();
        assert_eq!(data[len - 7..], [0, 1, 2, 2, 2, 2, 2]);
        data[len - 1] = comm.rank() as u8 + 7;
        comm.broadcast(&mut data, 1).unwrap();
        assert_eq!(data[len - 1], 8);
    }

    /// The test profile inlines nothing in the kernels, so on a busy machine this sum takes minutes.
    fn spawn_past_4_gib(transport: Transport) {
        let processes = Processes::new(2).transport(transport).env("DIST_TIMEOUT", "600");
        processes.deadline(Duration::from_secs(900)).check(|backend| check_past_4_gib(&Communicator::new(backend)));
    }

    #[test]
    #[ignore = "needs 9 GiB; run by `cargo xtask integration --large`"]
    fn past_4_gib_over_shared_memory() {
        spawn_past_4_gib(Transport::Shm);
    }

    #[test]
    #[ignore = "needs 9 GiB; run by `cargo xtask integration --large`"]
    fn past_4_gib_over_tcp() {
        spawn_past_4_gib(Transport::Tcp);
    }

    /// Of all this process's threads.
    fn processor_time() -> Duration {
        let threads = fs::read_dir("/proc/self/task").unwrap();
        let stats = threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
        Duration::from_nanos(stats.map(|stat| stat.split(' ').next().unwrap().parse::<u64>().unwrap()).sum())
    }

    fn check_idle_wait(comm: &Communicator) {
        comm.barrier().unwrap();
        let (start, used_before) = (Instant::now(), processor_time());
        if comm.rank() == 1 {
            std::thread::sleep(Duration::from_secs(10));
        }
        comm.allreduce(&mut [1.0f32], ReduceOp::Sum).unwrap();
        let share = (processor_time() - used_before).as_secs_f64() / start.elapsed().as_secs_f64();
        println!("rank {} used {:.3}% of a core", comm.rank(), 100.0 * share);
        assert!(share > 0.0 && share < 0.02, "{share} of a core");
    }

    #[test]
    #[ignore = "waits ten seconds; run by `cargo xtask integration --large`"]
    fn a_waiting_rank_sleeps_over_shared_memory() {
        spawn(2, Transport::Shm, |comm| check_idle_wait(&comm));
    }

    #[test]
    #[ignore = "waits ten seconds; run by `cargo xtask integration --large`"]
    fn a_waiting_rank_sleeps_over_tcp() {
        spawn(2, Transport::Tcp, |comm| check_idle_wait(&comm));
    }
}
