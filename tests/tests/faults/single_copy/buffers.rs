//! The life of buffers from `alloc`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use dist::{CollectiveError, ReduceOp};

use super::{by_reference, fill, holds_only};
use crate::harness::ranks_run;
use crate::process::{fork, status_of};

/// The shared memory that this process has resident.
fn resident_mebibytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssShmem:")).unwrap();
    line.split_whitespace().next().unwrap().parse::<usize>().unwrap() >> 10
}

#[test]
fn a_dropped_buffer_is_freed_on_every_rank_and_a_new_one_is_zeroed() {
    ranks_run(|comm| {
        // Together they cross from one of the peer's windows into the next.
        for _ in 0..5 {
            let mut data = comm.alloc::<u32>(15_000_001)?;
            assert!(holds_only(&data, 0));
            fill(&mut data, 1);
            comm.allreduce(&mut data, ReduceOp::Sum)?;
            assert!(holds_only(&data, 2) && resident_mebibytes() > 57);
            drop(data);
            comm.barrier()?;
            assert!(resident_mebibytes() < 8);
        }
        Ok(())
    });
    let mut job = by_reference(2).start();
    (0..2).for_each(|rank| drop(job.succeeds(rank, "end")));
}

#[test]
fn any_number_and_size_of_buffers_works_or_is_an_error() {
    ranks_run(|comm| {
        let files = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        comm.barrier()?;
        let before = files();
        let mut buffers = (0..100_000).map(|_| comm.alloc::<u32>(5000)).collect::<Result<Vec<_>, _>>()?;
        for data in buffers.iter_mut().step_by(997) {
            fill(data, 1);
            comm.allreduce(data, ReduceOp::Sum).map(|()| assert!(holds_only(data, 2)))?;
        }
        assert!(files() <= before + 2);
        comm.allreduce(&mut comm.alloc::<f64>(0)?, ReduceOp::Sum)?;
        for len in [usize::MAX, usize::MAX / 8, 1 << 55] {
            assert!(matches!(comm.alloc::<f64>(len), Err(CollectiveError::OutOfMemory { .. })));
        }
        Ok(())
    });
    let mut job = by_reference(2).start();
    (0..2).for_each(|rank| drop(job.succeeds(rank, "end")));
}

#[test]
fn a_forked_child_cannot_harm_its_parents_buffer() {
    ranks_run(|comm| {
        let mut data = Some(comm.alloc::<u32>(100_000)?);
        data.iter_mut().for_each(|data| fill(data, 1));
        let child = fork(|| {
            let mut data = data.take().unwrap();
            assert!(catch_unwind(AssertUnwindSafe(|| data[0] = 9)).is_err() && comm.alloc::<u8>(9000).is_err());
        });
        assert_eq!(status_of(child), Some(0));
        let mut data = data.unwrap();
        comm.allreduce(&mut data, ReduceOp::Sum).map(|()| assert!(holds_only(&data, 2)))
    });
    let mut job = by_reference(2).start();
    (0..2).for_each(|rank| drop(job.succeeds(rank, "end")));
}
