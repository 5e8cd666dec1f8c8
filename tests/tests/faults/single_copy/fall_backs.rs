//! Whatever keeps a rank from another's memory, its calls give the same results with no error.

use std::time::Duration;

use dist::{CollectiveError, Communicator, ReduceOp};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{buffer, by_reference, fill, holds_only};
use crate::harness::{Job, ranks_run};

const LEN: usize = 600_000;

/// Makes large calls of each shape, and gives whether this rank has read any piece by reference.
fn reads_by_reference(comm: &Communicator, is_shared: bool) -> Result<bool, CollectiveError> {
    let (mut input, mut output) = (buffer(comm, is_shared, LEN), buffer(comm, is_shared, LEN));
    let (rank, before) = (comm.rank() as u32, comm.backend().counters().bytes_by_reference);
    for round in 0..12 {
        fill(&mut input, round + rank);
        comm.sendrecv(&input, 1 - comm.rank(), &mut output, 1 - comm.rank())?;
        assert!(holds_only(&output, round + 1 - rank));
        comm.all_gather(&input[..LEN / 2], &mut output)?;
        assert!(holds_only(&output[..LEN / 2], round) && holds_only(&output[LEN / 2..], round + 1));
        comm.allreduce(&mut input, ReduceOp::Sum)?;
        assert!(holds_only(&input, 2 * round + 1));
    }
    Ok(comm.backend().counters().bytes_by_reference > before)
}

/// Checks which kinds of buffer travel by reference: plain ones, and those from `alloc`.
fn expect(comm: &Communicator, [plain, shared]: [bool; 2]) -> Result<(), CollectiveError> {
    assert_eq!([reads_by_reference(comm, false)?, reads_by_reference(comm, true)?], [plain, shared]);
    Ok(())
}

fn obstacle(comm: &Communicator) -> Option<String> {
    comm.backend().group().obstacle_to_reading(1 - comm.rank())
}

fn both_succeed(mut job: Job) {
    (0..2).for_each(|rank| drop(job.succeeds(rank, "end")));
}

/// Answers every `process_vm_readv` of this process, and of those that it starts, with `action`.
fn forbid_reading(action: u32) {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, libc::SYS_process_vm_readv as u32),
        step(libc::BPF_RET | libc::BPF_K, 0, action),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the program, which only narrows what this process may do.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize), 0);
        let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
        assert_eq!(libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program), 0);
    }
}

#[test]
fn with_nothing_in_the_way_both_kinds_travel_by_reference() {
    ranks_run(|comm| {
        comm.barrier()?;
        // The machine that runs the test may itself forbid the first kind.
        expect(comm, [obstacle(comm).is_none(), true])
    });
    both_succeed(by_reference(2).start());
}

#[test]
fn the_setting_turns_both_off_even_on_one_rank() {
    if std::env::var("RANK").as_deref() == Ok("1") {
        // SAFETY: the test's only other thread waits for this one.
        unsafe { std::env::set_var("DIST_SINGLE_COPY", "0") };
    }
    ranks_run(|comm| expect(comm, [false, false]));
    both_succeed(by_reference(2).start());
}

#[test]
fn a_seccomp_filter_may_refuse_the_call_or_kill_its_caller() {
    if let Ok(action) = std::env::var("ACTION") {
        forbid_reading(action.parse().unwrap());
    }
    ranks_run(|comm| {
        expect(comm, [false, true])?;
        assert_eq!(obstacle(comm).unwrap(), "a seccomp filter forbids process_vm_readv");
        Ok(())
    });
    let refusals = [libc::EPERM, libc::ENOSYS].map(|error| libc::SECCOMP_RET_ERRNO | error as u32);
    for action in refusals.into_iter().chain([libc::SECCOMP_RET_KILL_PROCESS, libc::SECCOMP_RET_TRAP]) {
        both_succeed(by_reference(2).env("ACTION", action).start());
    }
}

/// This is the check that Yama adds to, and that a process of another user fails.
#[test]
fn the_kernel_may_withdraw_its_permission_in_the_middle_of_a_job() {
    ranks_run(|comm| {
        reads_by_reference(comm, false)?;
        // SAFETY: these only narrow what the process may do, and what may be done to it.
        unsafe {
            assert!(libc::geteuid() != 0 || libc::setuid(65533) == 0);
            assert_eq!(libc::prctl(libc::PR_SET_DUMPABLE, 0usize), 0);
        }
        comm.barrier()?;
        expect(comm, [false, true])?;
        assert!(obstacle(comm).is_some());
        Ok(())
    });
    both_succeed(by_reference(2).start());
}

mod pid_namespaces {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn each_rank_may_have_its_own() {
        if std::env::var("RANK").is_ok() && std::process::id() != 1 {
            let mut unshare = std::process::Command::new("unshare");
            unshare.args(["--pid", "--fork", "--kill-child"]).args(std::env::args());
            panic!("{}", std::os::unix::process::CommandExt::exec(&mut unshare));
        }
        ranks_run(|comm| {
            expect(comm, [false, true])?;
            assert_eq!(obstacle(comm).unwrap(), "the ranks are in different PID namespaces");
            Ok(())
        });
        both_succeed(by_reference(2).start());
    }
}

#[test]
fn a_rank_may_lack_what_it_takes_to_share_or_map_a_buffer() {
    ranks_run(|comm| {
        let (mut data, lacking) = (buffer(comm, true, LEN), std::env::var("LACKING").unwrap());
        // So only mapping is left.
        forbid_reading(libc::SECCOMP_RET_ERRNO | libc::EPERM as u32);
        comm.barrier()?;
        let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
        let mapped = statm.split(' ').next().unwrap().parse::<u64>().unwrap() * rustix::param::page_size() as u64;
        let (resource, limit) = match &*lacking {
            "files" => (Resource::Nofile, 3),
            "addresses" => (Resource::As, mapped + (200 << 20)),
            _ => (Resource::Fsize, 1 << 20),
        };
        let before = getrlimit(resource);
        setrlimit(resource, Rlimit { current: Some(limit), ..before }).unwrap();
        comm.barrier()?;
        let mut later = buffer(comm, true, LEN);
        for data in [&mut data, &mut later] {
            fill(data, 4);
            comm.allreduce(data, ReduceOp::Sum)?;
            assert!(holds_only(data, 8));
        }
        setrlimit(resource, before).unwrap();
        let arena = &comm.backend().group().endpoint().arena;
        assert_eq!(arena.contains(later.as_ptr().addr()), lacking != "file size");
        assert!(lacking == "file size" || comm.backend().counters().bytes_by_reference == 0);
        Ok(())
    });
    for lacking in ["files", "addresses", "file size"] {
        both_succeed(by_reference(2).env("LACKING", lacking).start());
    }
}

/// The sender copies what its receiver is late for, so the same programs finish as over any other transport.
#[test]
fn a_sender_does_not_wait_for_a_receiver_that_has_not_come() {
    ranks_run(|comm| {
        let (mut data, mut message) = (buffer(comm, true, 1 << 18), buffer(comm, true, 300_000));
        let comm = comm.with_timeout(Duration::from_secs(20));
        let (other, sends) = (comm.duplicate(), comm.duplicate());
        if comm.rank() == 0 {
            fill(&mut data, 7);
            fill(&mut message, 8);
            comm.broadcast(&mut data, 0)?;
            sends.send(&message, 1)?;
            fill(&mut data, 0);
            fill(&mut message, 0);
            return other.barrier();
        }
        other.barrier()?;
        sends.recv(&mut message, 0)?;
        comm.broadcast(&mut data, 0)?;
        assert!(holds_only(&data, 7) && holds_only(&message, 8));
        Ok(())
    });
    both_succeed(by_reference(2).start());
}
