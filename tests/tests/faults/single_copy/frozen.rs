//! A rank that stops while it holds a loan, and goes on after the lender's call has failed.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::Duration;

use dist::{Communicator, CustomOp, ReduceOp};
use rustix::process::Signal;

use super::{buffer, by_reference, fill, holds_only, stay_unchanged};
use crate::harness::{Job, folder, mark, ranks_run, report};

const LEN: usize = 1 << 18;
/// The call takes a part of the buffer that neither starts nor ends on a page.
const MARGIN: usize = 100;

/// Whether some pages of a buffer from `alloc` are now private.
fn is_taken_back(comm: &Communicator, buffer: &[u32]) -> bool {
    let arena = &comm.backend().group().endpoint().arena;
    !buffer.iter().step_by(1024).all(|element| arena.contains(std::ptr::from_ref(element).addr()))
}

#[test]
fn it_neither_writes_to_the_buffer_nor_gets_a_result_from_it() {
    ranks_run(|comm| {
        let [is_shared, is_in_place] = ["SHARED", "IN_PLACE"].map(|name| std::env::var(name).unwrap() == "true");
        let stop_at: usize = std::env::var("STOP_AT").unwrap().parse().unwrap();
        let (mut whole, mut part) = (buffer(comm, is_shared, LEN + 2 * MARGIN), vec![0; LEN / 2]);
        fill(&mut whole, 1);
        let folded = Cell::new(0);
        let sum = CustomOp::new("sum", |a: u32, b: u32| {
            if comm.rank() == 1 && folded.replace(folded.get() + 1) == stop_at {
                mark("fault");
                // SAFETY: it only stops the process, beginning with this thread.
                unsafe { libc::raise(libc::SIGSTOP) };
            }
            a.wrapping_add(b)
        });
        comm.barrier()?;
        let data = &mut whole[MARGIN..][..LEN];
        let outcome = if is_in_place { comm.allreduce(data, &sum) } else { comm.reduce_scatter(data, &mut part, &sum) };
        report("call", &outcome);
        assert!(outcome.is_err() || holds_only(if is_in_place { data } else { &part }, 2), "a wrong result");
        assert!(holds_only(&whole[..MARGIN], 1) && holds_only(&whole[MARGIN + LEN..], 1), "the rest has changed");
        if comm.rank() == 0 {
            if is_shared && is_taken_back(comm, &whole) {
                mark("taken back");
            }
            stay_unchanged(&mut [&mut whole]);
        }
        Ok(())
    });
    let start = |(is_shared, is_in_place, stop_at): (bool, bool, usize)| {
        let done = folder(&format!("frozen-{is_shared}-{is_in_place}-{stop_at}")).join("done");
        let spec = by_reference(2).env("SHARED", is_shared).env("IN_PLACE", is_in_place).env("STOP_AT", stop_at);
        let mut job = spec.env("DONE", done.display()).env("DIST_HEARTBEAT_TIMEOUT", 3).start();
        job.event(1, "fault");
        (job, done)
    };
    let finish = |(mut job, done): (Job, PathBuf)| {
        job.event(0, "returned");
        job.signal(1, Signal::CONT);
        job.succeeds(1, "end");
        std::fs::write(done, "").unwrap();
        job.succeeds(0, "end");
        job.transcript().contains("@taken back")
    };
    let kinds = [(true, true), (true, false), (false, true), (false, false)];
    let cases = [0, LEN / 4, LEN / 2 - 9000].map(|stop_at| kinds.map(|(shared, in_place)| (shared, in_place, stop_at)));
    // On a busy machine a rank may be so late that its pieces are copied.
    let takes_one_back =
        |_| Vec::from_iter(cases.concat().into_iter().map(start)).into_iter().map(finish).max() == Some(true);
    assert!((0..20).any(takes_one_back));
}

#[test]
fn a_buffer_that_was_taken_back_serves_the_next_generation() {
    ranks_run(|comm| {
        let mut data = comm.alloc::<u32>(LEN)?;
        let pair = comm.split(comm.rank() / 2, 0)?;
        if comm.rank() < 2 {
            let folded = Cell::new(0);
            let dies = CustomOp::new("sum", |a: u32, _| {
                if comm.rank() == 1 && folded.replace(folded.get() + 1) == LEN / 4 {
                    crate::harness::send_self(Signal::KILL);
                }
                a
            });
            pair.allreduce(&mut data, &dies).unwrap_err();
        }
        if is_taken_back(comm, &data) {
            mark("taken back");
        }
        comm.with_timeout(Duration::from_secs(20)).barrier().unwrap_err();
        let comm = comm.regroup()?;
        for value in 1..4 {
            fill(&mut data, value);
            comm.allreduce(&mut data, ReduceOp::Sum)?;
            assert!(holds_only(&data, 2 * value));
        }
        Ok(())
    });
    assert!((0..50).any(|_| {
        let mut job = by_reference(3).start();
        [0, 2].into_iter().for_each(|rank| drop(job.succeeds(rank, "end")));
        job.transcript().contains("@taken back")
    }));
}

#[test]
fn a_panic_over_a_loan_is_blamed_on_the_rank_that_panicked() {
    ranks_run(|comm| {
        let mut data = comm.alloc::<u32>(LEN)?;
        let panics = CustomOp::new("sum", |a: u32, _| if comm.rank() == 1 { panic!("in a reduction") } else { a });
        let caught = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| comm.allreduce(&mut data, &panics)));
        caught.into_iter().for_each(|outcome| report("call", &outcome));
        // The link still serves the other communicators.
        let other = comm.duplicate();
        fill(&mut data, 3);
        other.allreduce(&mut data, ReduceOp::Sum).map(|()| assert!(holds_only(&data, 6)))
    });
    let mut job = by_reference(2).start();
    job.blames(0, "call", 1, "panicked");
    (0..2).for_each(|rank| drop(job.succeeds(rank, "end")));
}
