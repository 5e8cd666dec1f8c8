//! What this module asks of Linux. `portable.rs` has the same for other systems.
#![allow(unsafe_code)]

use std::hash::{DefaultHasher, Hash, Hasher};
use std::{fs, io};

/// The kernel's number for a thread.
pub type ThreadNumber = i32;

pub fn thread_number() -> ThreadNumber {
    rustix::thread::gettid().as_raw_pid()
}

/// Keeps `dlclose` from unmapping the library that holds this crate, whose threads and hooks may outlive that call.
pub(crate) fn stay_loaded() {
    // Only glibc ever unloads a library, and not in a static program.
    #[cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]
    {
        use std::sync::atomic::{AtomicBool, Ordering};
        // No lock: a caller may be a library's constructor, which holds the loader's.
        static DONE: AtomicBool = AtomicBool::new(false);
        let mut about = std::mem::MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: `dladdr` fills in `about` if it succeeds. Opening a library that is loaded runs none of its code.
        unsafe {
            if !DONE.swap(true, Ordering::Relaxed) && libc::dladdr(stay_loaded as *const _, about.as_mut_ptr()) != 0 {
                libc::dlopen(about.assume_init().dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
            }
        }
    }
}

/// Gives a digest of how often the threads other than `skipped` have run, if each of them sleeps with no timeout on a
/// futex that only this process can reach. Idle pools do, and threads that wait for a lock, a channel or each other.
pub(super) fn threads_asleep_for_ever(skipped: &[ThreadNumber]) -> Option<u64> {
    let number = |entry: io::Result<fs::DirEntry>| entry.ok()?.file_name().to_str()?.parse().ok();
    let threads: Vec<ThreadNumber> = fs::read_dir("/proc/self/task").ok()?.map(number).collect::<Option<_>>()?;
    // A `/proc` of another PID namespace has other numbers.
    threads.contains(&thread_number()).then_some(())?;
    let mut digest = DefaultHasher::new();
    for thread in threads.iter().filter(|thread| !skipped.contains(thread)) {
        let read = |file| fs::read_to_string(format!("/proc/self/task/{thread}/{file}")).ok();
        // The call's number, and then its arguments in hexadecimal: address, operation, value and timeout.
        let call = read("syscall")?;
        let (name, arguments) = call.split_once(' ')?;
        let mut arguments = arguments.split(' ').skip(1).map(|word| u64::from_str_radix(word.get(2..)?, 16).ok());
        let [operation, value, timeout] = [arguments.next()??, arguments.next()??, arguments.next()??];
        // `pthread_join` waits on a shared futex that holds the other thread's number.
        let is_ours = operation as i32 & libc::FUTEX_PRIVATE_FLAG != 0 || threads.contains(&(value as ThreadNumber));
        let is_wait = matches!(operation as i32 & libc::FUTEX_CMD_MASK, libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET);
        (name.parse() == Ok(libc::SYS_futex) && is_wait && is_ours && timeout == 0).then_some(())?;
        let status = read("status")?;
        (thread, status.lines().find(|line| line.starts_with("voluntary_ctxt_switches"))?).hash(&mut digest);
    }
    Some(digest.finish())
}

/// Moves this thread to another of its cores, if it has one. Its affinity ends up as it was.
pub fn change_core() {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let mut others = allowed;
    // rustix would look for the vDSO where the kernel put it, and crash under valgrind, which unmaps it.
    // SAFETY: the call takes no arguments, and touches none of the program's memory.
    let Ok(core) = usize::try_from(unsafe { libc::sched_getcpu() }) else { return };
    others.unset(core.min(CpuSet::MAX_CPU - 1));
    if sched_setaffinity(None, &others).is_ok() {
        let _ = sched_setaffinity(None, &allowed);
    }
}
