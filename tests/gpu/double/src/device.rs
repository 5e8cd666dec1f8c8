//! A GPU's memory, streams and events.

use std::cell::{Cell, LazyCell};
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, LazyLock, Once};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use crate::broken;

thread_local!(pub(crate) static CONTEXT: Cell<usize> = const { Cell::new(0) });

/// The ordinal of the current context's GPU.
pub(crate) fn current() -> usize {
    CONTEXT.get().checked_sub(1).unwrap_or_else(|| broken("no context is current"))
}

static MEMORY: Mutex<BTreeMap<u64, Vec<u8>>> = Mutex::new(BTreeMap::new());

/// The address is none that the host has, and is never used again.
pub(crate) fn allocate(len: usize) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1 << 62);
    let address = NEXT.fetch_add(len.next_multiple_of(256) as u64 + 256, Relaxed);
    MEMORY.lock().insert(address, vec![0xa5; len]);
    address
}

pub(crate) fn free(address: u64) {
    MEMORY.lock().remove(&address).unwrap_or_else(|| broken("memory was freed twice"));
}

pub(crate) fn with_memory<R>(address: u64, len: usize, work: impl FnOnce(&mut [u8]) -> R) -> R {
    let mut memory = MEMORY.lock();
    let found = memory.range_mut(..=address).next_back();
    let bytes = found.and_then(|(start, bytes)| bytes.get_mut((address - start) as usize..)?.get_mut(..len));
    work(bytes.unwrap_or_else(|| broken("the GPU touched memory that is freed, or past a buffer's end")))
}

pub(crate) fn read(address: u64, len: usize) -> Vec<u8> {
    with_memory(address, len, |bytes| bytes.to_vec())
}

pub(crate) fn write(address: u64, bytes: &[u8]) {
    with_memory(address, bytes.len(), |memory| memory.copy_from_slice(bytes));
}

pub(crate) fn synchronize() {
    Stream::mark_all().iter().for_each(|mark| mark.wait());
}

/// Makes work late enough that whatever fails to wait for it gets there first.
pub(crate) fn lag() {
    thread::sleep(Duration::from_micros(500));
}

/// A point in a stream, complete once the stream has passed it.
pub(crate) type Mark = Arc<Once>;

#[derive(Clone)]
pub(crate) struct Stream(Sender<Box<dyn FnOnce() + Send>>);

static STREAMS: Mutex<Vec<Stream>> = Mutex::new(Vec::new());

impl Stream {
    pub(crate) fn new() -> Self {
        let (sender, queue) = channel();
        let stream = Self(sender);
        // A stream that died would leave its process waiting.
        let run = AssertUnwindSafe(move || queue.into_iter().for_each(|work| work()));
        thread::spawn(move || catch_unwind(run).unwrap_or_else(|_| broken("work on a stream panicked")));
        STREAMS.lock().push(stream.clone());
        stream
    }

    /// Null is the default stream, and 2 the calling thread's own.
    pub(crate) unsafe fn of(handle: *const Self) -> Self {
        static DEFAULT: LazyLock<Stream> = LazyLock::new(Stream::new);
        thread_local!(static OWN: LazyCell<Stream> = const { LazyCell::new(Stream::new) });
        match handle.addr() {
            0 => DEFAULT.clone(),
            2 => OWN.with(|stream| (**stream).clone()),
            _ => unsafe { (*handle).clone() },
        }
    }

    /// The end of all work so far.
    pub(crate) fn mark_all() -> Vec<Mark> {
        STREAMS.lock().iter().map(Self::mark).collect()
    }

    pub(crate) fn push(&self, work: impl FnOnce() + Send + 'static) {
        self.0.send(Box::new(work)).expect("a stream's thread has panicked");
    }

    pub(crate) fn mark(&self) -> Mark {
        let mark = Arc::new(Once::new());
        let passed = mark.clone();
        self.push(move || passed.call_once(|| ()));
        mark
    }
}
