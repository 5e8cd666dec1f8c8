//! NCCL's functions, with the rules of its manual enforced.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::ffi::{c_char, c_int};
use std::path::Path;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::{fs, mem, process};

use parking_lot::{Mutex, MutexGuard};

use crate::device::{self, Mark, Stream};
use crate::driver::{capability, identity};
use crate::kernel::{Call, Kind, World};
use crate::{broken, require, setting};

/// The first of the two.
const FLOAT8: c_int = 10;
const AVERAGE: c_int = 4;
const SYSTEM_ERROR: c_int = 2;
const INVALID_USAGE: c_int = 5;
const IN_PROGRESS: c_int = 7;

#[repr(C)]
struct UniqueId([u8; 128]);

/// The start of `ncclConfig_t`.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

/// Never freed, so that a later use can be reported.
struct Comm {
    world: World,
    gpu: usize,
    blocking: bool,
    state: Mutex<State>,
    /// The end of the latest kernel. The next waits for it, on whichever stream.
    latest: Mutex<Option<Mark>>,
}

struct State {
    phase: Phase,
    launches: usize,
    least_capability: u8,
}

enum Phase {
    /// It also waits for the GPU to pass these.
    Joining(Vec<Mark>),
    Ready,
    /// That thread puts the calls on their stream.
    Launching(JoinHandle<()>),
    Finalizing,
    Finalized,
    Freed,
}

/// The non-blocking communicators of this process.
static IN_USE: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static GROUP: RefCell<Vec<(&'static Comm, Stream, Call)>> = const { RefCell::new(Vec::new()) };
}

impl Comm {
    fn enter(&self) -> MutexGuard<'_, State> {
        let state = self.state.try_lock().unwrap_or_else(|| broken("two threads are in calls on one communicator"));
        require(!matches!(state.phase, Phase::Freed), "a communicator was used after its abort or destruction");
        state
    }

    fn poll(&self, state: &mut State) -> c_int {
        let world = &self.world;
        match &state.phase {
            Phase::Joining(earlier) => {
                let hello = |rank| fs::read(world.sign("hello", rank)).ok();
                match (0..world.ranks).map(hello).collect::<Option<HashSet<_>>>() {
                    Some(gpus) if gpus.len() < world.ranks => return INVALID_USAGE,
                    Some(gpus) if earlier.iter().all(|mark| mark.is_completed()) => {
                        state.least_capability = gpus.iter().map(|hello| hello[1]).min().unwrap();
                        state.phase = Phase::Ready;
                    }
                    _ => return IN_PROGRESS,
                }
            }
            Phase::Launching(thread) if !thread.is_finished() => return IN_PROGRESS,
            Phase::Launching(_) => state.phase = Phase::Ready,
            Phase::Finalizing => {
                let is_quiet = |rank| world.sign("finalize", rank).exists() || world.is_gone(rank);
                if !(self.latest.lock().iter().all(|mark| mark.is_completed()) && (0..world.ranks).all(is_quiet)) {
                    return IN_PROGRESS;
                }
                state.phase = Phase::Finalized;
            }
            _ => {}
        }
        world.error.load(SeqCst)
    }

    /// The result of a call that has just begun something.
    fn begun(&self, state: &mut State) -> c_int {
        while self.blocking && self.poll(state) == IN_PROGRESS {
            thread::yield_now();
        }
        if self.blocking { self.poll(state) } else { IN_PROGRESS }
    }

    fn launch(&'static self, calls: Vec<Call>, stream: &Stream) {
        let mut latest = self.latest.lock();
        let earlier = latest.take();
        stream.push(move || {
            earlier.iter().for_each(|mark| mark.wait());
            self.world.run(&calls);
        });
        *latest = Some(stream.mark());
    }

    /// Freeing its memory waits for the whole GPU.
    fn free(&self) -> c_int {
        let phase = mem::replace(&mut self.enter().phase, Phase::Freed);
        IN_USE.fetch_sub((!self.blocking).into(), SeqCst);
        if let Phase::Launching(thread) = phase {
            thread.join().expect("a launch has panicked");
        }
        device::synchronize();
        self.world.leave();
        0
    }
}

unsafe fn issue(comm: &'static Comm, stream: *const Stream, call: Call) -> c_int {
    let World { rank, ranks, .. } = comm.world;
    require(matches!(comm.enter().phase, Phase::Ready), "a call was made before the one in progress had ended");
    require(device::current() == comm.gpu, "the communicator's GPU is not the current one");
    require(call.rank < ranks, "there is no such rank");
    require(
        comm.blocking || stream.addr() != 2,
        "NCCL may launch from a thread of its own, so not on the per-thread stream",
    );
    if call.element >= FLOAT8 {
        require(version() >= 22400, "this version has no 8-bit floats");
        // Some versions refuse even to move them.
        require(comm.enter().least_capability >= 9, "8-bit floats need compute capability 9.0 on all ranks");
        require(call.op != AVERAGE || ranks > 1, "no kernel scales a lone rank's 8-bit floats");
    }
    let (read, written) = call.lens(ranks);
    let apart = call.input + read as u64 <= call.output || call.output + written as u64 <= call.input;
    let in_place = match call.kind {
        Kind::AllGather => call.input == call.output + (rank * read) as u64,
        Kind::ReduceScatter => call.output == call.input + (rank * written) as u64,
        _ => call.input == call.output,
    };
    require(apart || in_place, "buffers overlap, but not as a call in place has them");
    ncclGroupStart();
    GROUP.with_borrow_mut(|group| group.push((comm, unsafe { Stream::of(stream) }, call)));
    ncclGroupEnd()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> c_int {
    DEPTH.set(DEPTH.get() + 1);
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> c_int {
    DEPTH.set(DEPTH.get().checked_sub(1).unwrap_or_else(|| broken("a group was ended that had not been started")));
    let group = if DEPTH.get() == 0 { GROUP.take() } else { Vec::new() };
    let Some((comm, stream, _)) = group.first() else { return 0 };
    require(group.iter().all(|call| std::ptr::eq(call.0, *comm)), "this double has one communicator to a group");
    let mut state = comm.enter();
    let (comm, stream, calls) = (*comm, stream.clone(), Vec::from_iter(group.iter().map(|call| call.2)));
    let awaited = comm.world.offer_connections(&calls);
    state.launches += 1;
    if awaited.is_empty() && state.launches.is_multiple_of(2) {
        comm.launch(calls, &stream);
        return comm.poll(&mut state);
    }
    state.phase = Phase::Launching(thread::spawn(move || {
        // An abort may come too late to keep the kernel from its stream.
        comm.world.wait(|| awaited.iter().all(|sign| sign.exists()).then_some(()));
        device::lag();
        comm.launch(calls, &stream);
    }));
    comm.begun(&mut state)
}

fn version() -> c_int {
    setting("CHECK_NCCL_VERSION").parse().unwrap_or(22809)
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(code: &mut c_int) -> c_int {
    *code = version();
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(result: c_int) -> *const c_char {
    if result == SYSTEM_ERROR { c"unhandled system error" } else { c"another error" }.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_: *const Comm) -> *const c_char {
    c"".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: &mut UniqueId) -> c_int {
    static MADE: AtomicU32 = AtomicU32::new(0);
    id.0.copy_from_slice(format!("{:064}{:064}", process::id(), MADE.fetch_add(1, SeqCst)).as_bytes());
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    out: &mut *const Comm,
    ranks: c_int,
    id: UniqueId,
    rank: c_int,
    config: &Config,
) -> c_int {
    require(config.magic == 0xcafe_beef && (config.size, config.version) == (40, 21700), "the config is not set up");
    require(DEPTH.get() == 0 && (0..ranks).contains(&rank), "a communicator was started in a group, or with no rank");
    let folder = Path::new(&setting("DOUBLE_FOLDER")).join(&*String::from_utf8_lossy(&id.0));
    let (world, gpu, blocking) =
        (World::new(rank as usize, ranks as usize, folder), device::current(), config.blocking != 0);
    let is_one_of_several = !blocking && IN_USE.fetch_add(1, SeqCst) > 0;
    require(!is_one_of_several || version() >= 22600, "this version can crash with several non-blocking communicators");
    world.publish(&world.sign("hello", world.rank), &[identity(gpu).unwrap(), capability()]);
    let state = State { phase: Phase::Joining(Stream::mark_all()), launches: 0, least_capability: 0 }.into();
    let comm = &*Box::leak(Box::new(Comm { world, gpu, blocking, state, latest: None.into() }));
    *out = comm;
    comm.begun(&mut comm.enter())
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(comm: &'static Comm, result: &mut c_int) -> c_int {
    *result = comm.poll(&mut comm.enter());
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(comm: &'static Comm) -> c_int {
    let mut state = comm.enter();
    require(matches!(state.phase, Phase::Ready), "a communicator was finalized with a call in progress");
    state.phase = Phase::Finalizing;
    comm.world.publish(&comm.world.sign("finalize", comm.world.rank), &[]);
    comm.begun(&mut state)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(comm: &'static Comm) -> c_int {
    require(comm.blocking || matches!(comm.enter().phase, Phase::Finalized), "it was destroyed without finalizing");
    comm.free()
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(comm: &'static Comm) -> c_int {
    require(!comm.blocking, "only a communicator that does not block can be aborted safely");
    comm.world.aborted.store(true, SeqCst);
    comm.free()
}

/// What a function has no argument for is zero.
macro_rules! calls {
    ($($name:ident = $kind:ident($($field:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(clippy::needless_update)]
        unsafe extern "C" fn $name($($field: $type,)* comm: &'static Comm, stream: *const Stream) -> c_int {
            let none = Call { kind: Kind::$kind, input: 0, output: 0, count: 0, element: 0, op: 0, rank: 0 };
            unsafe { issue(comm, stream, Call { $($field: $field as _,)* ..none }) }
        }
    )*};
}

calls! {
    ncclAllReduce = AllReduce(input: u64, output: u64, count: usize, element: c_int, op: c_int);
    ncclReduce = Reduce(input: u64, output: u64, count: usize, element: c_int, op: c_int, rank: c_int);
    ncclBroadcast = Broadcast(input: u64, output: u64, count: usize, element: c_int, rank: c_int);
    ncclAllGather = AllGather(input: u64, output: u64, count: usize, element: c_int);
    ncclReduceScatter = ReduceScatter(input: u64, output: u64, count: usize, element: c_int, op: c_int);
    ncclSend = Send(input: u64, count: usize, element: c_int, rank: c_int);
    ncclRecv = Recv(output: u64, count: usize, element: c_int, rank: c_int);
}
