//! Programs that fork, wait for signals, close descriptors, unload libraries, fill their output, or are suspended.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{self, sleep};
use std::time::Duration;

use dist::{CollectiveError, Communicator, ReduceOp, RpcAgent, Transport, TransportError};
use dist_core::log::warn;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};

use crate::harness::{Spec, folder, mark, on_each_transport, ranks_run, report, send_self};

const SECOND: Duration = Duration::from_secs(1);

/// Runs `child` in a forked child, which then exits as `main` would.
pub(crate) fn fork(child: impl FnOnce()) -> Pid {
    // SAFETY: no other thread of these ranks holds a lock of the C library's or of the standard library's.
    Pid::from_raw(unsafe { libc::fork() }).unwrap_or_else(|| {
        std::process::exit(if catch_unwind(AssertUnwindSafe(child)).is_ok() { 0 } else { 101 });
    })
}

pub(crate) fn status_of(child: Pid) -> Option<i32> {
    waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status()
}

#[test]
fn a_forked_child_is_not_the_rank() {
    // The child must drop the last handle, which `ranks_run` would keep.
    if std::env::var("RANK").is_ok() {
        let mut comm = Some(dist::init().unwrap());
        let mut pending = comm.as_ref().map(|comm| comm.submit(|comm| (sleep(SECOND), comm.barrier()).1));
        let refused = fork(|| {
            let comm = comm.take().unwrap();
            comm.leave();
            comm.backend().abort("by a child");
            for result in [
                pending.take().unwrap().wait(),
                comm.allreduce(&mut [1], ReduceOp::Sum),
                comm.barrier_async().wait(),
                comm.duplicate().barrier(),
                comm.send(&[1u8], 1 - comm.rank()),
                comm.regroup().map(drop),
            ] {
                assert!(matches!(result, Err(CollectiveError::Transport(TransportError::ForkedChild { .. }))));
            }
        });
        pending.take().unwrap().wait().unwrap();
        let returns = fork(|| drop(comm.take()));
        let panics = fork(|| {
            let _comm = comm.take();
            std::panic::resume_unwind(Box::new(()));
        });
        assert_eq!([refused, returns, panics].map(status_of), [Some(0), Some(0), Some(101)]);
        return report("end", &comm.unwrap().allreduce_scalar(1, ReduceOp::Sum).map(|sum| assert_eq!(sum, 2)));
    }
    for mut job in on_each_transport(|transport| Spec::new(2, transport)) {
        (0..2).for_each(|rank| drop(job.succeeds(rank, "end")));
    }
}

#[test]
fn a_forked_childs_rpc_is_refused() {
    ranks_run(|comm| {
        let agent = RpcAgent::new(comm.backend().clone());
        agent.register("echo", |args| Ok(args.to_vec()));
        let call = || agent.rpc_sync(1 - comm.rank(), "echo", b"hello");
        call().unwrap();
        let child = fork(|| assert!(call().unwrap_err().to_string().contains("forked child")));
        assert_eq!((status_of(child), call().unwrap()), (Some(0), b"hello".to_vec()));
        agent.shutdown().unwrap();
        Ok(())
    });
    let mut job = Spec::new(2, Transport::Auto).start();
    (0..2).for_each(|rank| drop(job.succeeds(rank, "end")));
}

#[test]
fn a_child_that_lives_on_does_not_hide_its_parents_death() {
    ranks_run(|comm| {
        comm.barrier()?;
        if comm.rank() == 0 {
            fork(|| sleep(5 * SECOND));
            send_self(Signal::KILL);
        }
        report("barrier", &comm.barrier());
        // Alone, it needs the kernel's word that rank 0 has ended.
        comm.regroup().map(drop)
    });
    for mut job in on_each_transport(|transport| Spec::new(2, transport)) {
        let (fault, error) = (job.event(0, "fault"), job.blames(1, "barrier", 0, "was lost"));
        job.within(&fault, &error, SECOND);
        job.succeeds(1, "end");
    }
}

#[test]
fn no_thread_of_ours_takes_a_signal_that_the_program_blocks() {
    // In a child, so that the test harness has no thread that would take it.
    if std::env::var("RANK").is_ok() {
        let rank = fork(|| {
            let comm = dist::init().unwrap();
            let agent = RpcAgent::new(comm.backend().clone());
            comm.barrier_async().wait().unwrap();
            // SAFETY: the set is emptied before it is used.
            unsafe {
                let (mut set, mut signal) = (std::mem::zeroed(), 0);
                libc::sigemptyset(&mut set);
                libc::sigaddset(&mut set, libc::SIGTERM);
                libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
                kill_process(getpid(), Signal::TERM).unwrap();
                sleep(SECOND / 10);
                assert_eq!((libc::sigwait(&set, &mut signal), signal), (0, libc::SIGTERM));
            }
            agent.shutdown().unwrap();
        });
        assert_eq!(status_of(rank), Some(0));
        return mark("end");
    }
    let mut job = Spec::new(2, Transport::Auto).start();
    (0..2).for_each(|rank| drop(job.succeeds(rank, "end")));
}

#[test]
fn no_socket_takes_the_place_of_a_closed_standard_descriptor() {
    if std::env::var("RANK").is_ok() {
        // SAFETY: nothing in this process owns these three.
        let close = || (0..3).for_each(|descriptor| _ = unsafe { libc::close(descriptor) });
        let check = || {
            let target = |descriptor| std::fs::read_link(format!("/proc/self/fd/{descriptor}")).ok();
            assert!((0..3).filter_map(target).all(|target| target.as_os_str() == "/dev/null"));
        };
        close();
        let comm = dist::init().unwrap();
        check();
        close();
        // Links open on first use, which for rank 1 is after this.
        sleep(SECOND * (1 - comm.rank() as u32));
        comm.broadcast(&mut [0u8], 0).unwrap();
        check();
        std::process::exit(42);
    }
    for mut job in on_each_transport(|transport| Spec::new(2, transport)) {
        (0..2).for_each(|rank| assert_eq!(job.exit(rank).0, Some(42)));
    }
}

#[test]
fn a_program_exits_cleanly_after_it_has_unloaded_a_library_that_was_a_rank() {
    if std::env::var("RANK").is_ok() {
        let path = std::env::current_exe().unwrap().with_file_name("libdist_tests.so");
        let path = CString::new(path.into_os_string().into_encoded_bytes()).unwrap();
        // SAFETY: the library is this package's, and has that function. The loader keeps a library that a living thread
        // has thread-local variables of, so the call gets a thread of its own.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
            assert!(!library.is_null());
            let barrier: extern "C" fn() -> bool =
                std::mem::transmute(libc::dlsym(library, c"dist_tests_barrier".as_ptr()));
            assert!(thread::spawn(move || barrier()).join().unwrap());
            assert_eq!(libc::dlclose(library), 0);
        }
        return;
    }
    let mut job = Spec::new(2, Transport::Auto).start();
    (0..2).for_each(|rank| assert_eq!(job.exit(rank).0, Some(0), "{}", job.transcript()));
}

#[test]
fn a_full_standard_error_stops_neither_deadlines_nor_heartbeats() {
    ranks_run(|comm| {
        let (_unread, mut pipe) = std::io::pipe().unwrap();
        // SAFETY: both descriptors are open.
        unsafe { libc::dup2(pipe.as_raw_fd(), 2) };
        thread::spawn(move || pipe.write_all(&vec![0; 16 << 20]));
        comm.barrier()?;
        sleep(SECOND / 10);
        (0..2000).for_each(|_| warn("nobody reads this"));
        // Rank 0's background thread is given the table to print.
        if comm.rank() == 1 {
            report("late", &comm.duplicate().split(0, 0).and_then(|group| group.with_timeout(SECOND).barrier()));
        } else {
            let _group = comm.duplicate().split(0, 0)?;
            sleep(5 * SECOND);
        }
        comm.barrier()
    });
    let mut job = Spec::new(3, Transport::Auto).env("DIST_HEARTBEAT_TIMEOUT", 2).start();
    job.event(1, "late");
    (0..3).for_each(|rank| drop(job.succeeds(rank, "end")));
    (0..3).for_each(|rank| assert_eq!(job.exit(rank).0, Some(0)));
}

#[test]
fn a_timeline_that_nobody_reads_stops_no_heartbeat() {
    ranks_run(|comm| {
        (0..5000).try_for_each(|_| comm.barrier())?;
        sleep(3 * SECOND);
        comm.barrier()
    });
    let path = folder("fifo").join("timeline");
    rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::RWXU).unwrap();
    let _unread = std::fs::OpenOptions::new().read(true).write(true).open(&path).unwrap();
    let mut job =
        Spec::new(2, Transport::Auto).env("DIST_TIMELINE", path.display()).env("DIST_HEARTBEAT_TIMEOUT", 2).start();
    (0..2).for_each(|rank| drop(job.succeeds(rank, "end")));
}

#[test]
fn a_slow_reduction_stops_no_heartbeat() {
    ranks_run(|comm| {
        let (slow, other) = (dist::CustomOp::new("slow", |a: u32, b| (sleep(4 * SECOND), a + b).1), comm.duplicate());
        if comm.rank() == 0 {
            return comm.reduce(&mut [1], slow, 0).and_then(|()| other.recv(&mut vec![0u8; 8 << 20], 1));
        }
        // The full link has rank 0's background thread asked to empty it.
        comm.reduce(&mut [1], slow, 0).and_then(|()| other.send(&vec![0u8; 8 << 20], 0))
    });
    let mut job = Spec::new(2, Transport::Shm).env("DIST_HEARTBEAT_TIMEOUT", 2).start();
    (0..2).for_each(|rank| drop(job.succeeds(rank, "end")));
}

/// Rank 0 waits in `wait` while the whole job is stopped for longer than either timeout.
fn outlives_a_suspension(wait: fn(&Communicator) -> Result<(), CollectiveError>) {
    ranks_run(|comm| {
        comm.barrier()?;
        mark("ready");
        // Many short sleeps, since the clock of a long one would run on.
        (0..100 * comm.rank()).for_each(|_| sleep(SECOND / 100));
        wait(comm)
    });
    suspend_and_finish();
}

fn suspend_and_finish() {
    let mut job = Spec::new(2, Transport::Auto).env("DIST_TIMEOUT", 4).env("DIST_HEARTBEAT_TIMEOUT", 2).start();
    (0..2).for_each(|rank| drop(job.event(rank, "ready")));
    sleep(SECOND / 10);
    (0..2).for_each(|rank| job.signal(rank, Signal::STOP));
    sleep(5 * SECOND);
    (0..2).for_each(|rank| job.signal(rank, Signal::CONT));
    (0..2).for_each(|rank| drop(job.succeeds(rank, "end")));
}

#[test]
fn a_suspended_job_goes_on_with_its_call() {
    outlives_a_suspension(Communicator::barrier);
}

#[test]
fn a_suspended_job_goes_on_with_its_regrouping() {
    outlives_a_suspension(|comm| comm.regroup().map(|next| assert_eq!(next.world_size(), 2)));
}

#[test]
fn a_suspended_job_goes_on_with_its_rpc() {
    outlives_a_suspension(|comm| {
        let agent = RpcAgent::new(comm.backend().clone());
        agent.register("echo", |args| Ok(args.to_vec()));
        agent.rpc_sync(1 - comm.rank(), "echo", b"").unwrap();
        agent.shutdown().unwrap();
        Ok(())
    });
}

#[test]
fn a_suspended_job_goes_on_with_its_start_up() {
    if let Ok(rank) = std::env::var("RANK") {
        mark("ready");
        (0..if rank == "0" { 0 } else { 100 }).for_each(|_| sleep(SECOND / 100));
    }
    ranks_run(Communicator::barrier);
    suspend_and_finish();
}
