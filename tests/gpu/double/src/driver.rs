//! The driver's functions, as far as cudarc calls them for us.

use std::ffi::{c_char, c_int, c_uint};
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::slice;

use parking_lot::Mutex;

use crate::device::{self, CONTEXT, Mark, Stream};
use crate::{has_fault, require, setting};

const STUB_LIBRARY: c_int = 34;
const NO_DEVICE: c_int = 100;
const INVALID_DEVICE: c_int = 101;
const NOT_READY: c_int = 600;
const CAPABILITY_MAJOR: c_int = 75;
const MEMORY_POOLS_SUPPORTED: c_int = 115;

/// Its latest record.
type Event = Mutex<Option<Mark>>;

static PINNED: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());

fn is_pinned(address: usize) -> bool {
    PINNED.lock().iter().any(|range| range.contains(&address))
}

fn visible() -> Vec<u8> {
    let list = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_else(|_| "0,1,2".into());
    list.split(',').map_while(|number| number.parse().ok()).collect()
}

pub(crate) fn identity(ordinal: usize) -> Option<u8> {
    visible().get(ordinal).copied()
}

pub(crate) fn capability() -> u8 {
    setting("DOUBLE_CAPABILITY").parse().unwrap_or(9)
}

/// A function succeeds unless its body returns.
macro_rules! exports {
    ($(fn $name:ident($($argument:tt: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            unsafe { $body };
            0
        }
    )*};
}
pub(crate) use exports;

exports! {
    fn cuInit(_: c_uint) {
        if has_fault("stub") {
            return STUB_LIBRARY;
        } else if identity(0).is_none() {
            return NO_DEVICE;
        }
    }
    fn cuGetErrorString(_: c_int, text: *mut *const c_char) { *text = c"an error of the double".as_ptr() }
    fn cuDeviceGetCount(count: *mut c_int) { *count = visible().len() as c_int }
    fn cuDeviceGet(device: *mut c_int, ordinal: c_int) {
        if identity(ordinal as usize).is_none() {
            return INVALID_DEVICE;
        }
        *device = ordinal;
    }
    fn cuDeviceGetName(name: *mut c_char, _: c_int, _: c_int) { name.copy_from(c"test double".as_ptr(), 12) }
    fn cuDeviceGetAttribute(value: *mut c_int, which: c_int, _: c_int) {
        *value = if which == CAPABILITY_MAJOR { capability().into() } else { (which == MEMORY_POOLS_SUPPORTED).into() }
    }
    fn cuDeviceGetUuid(uuid: *mut [u8; 16], device: c_int) { cuDeviceGetUuid_v2(uuid, device) }
    fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: c_int) { *uuid = [identity(device as usize).unwrap_or(0); 16] }

    fn cuDevicePrimaryCtxRetain(context: *mut usize, device: c_int) { *context = device as usize + 1 }
    fn cuDevicePrimaryCtxRelease_v2(_: c_int) {}
    fn cuCtxGetCurrent(context: *mut usize) { *context = CONTEXT.get() }
    fn cuCtxSetCurrent(context: usize) { CONTEXT.set(context) }
    fn cuCtxSynchronize() { device::synchronize() }

    fn cuStreamCreate(stream: *mut *mut Stream, _: c_uint) {
        device::current();
        *stream = Box::into_raw(Box::new(Stream::new()));
    }
    fn cuStreamDestroy_v2(stream: *mut Stream) { drop(Box::from_raw(stream)) }
    fn cuStreamSynchronize(stream: *const Stream) { Stream::of(stream).mark().wait() }
    fn cuStreamWaitEvent(stream: *const Stream, event: *const Event, _: c_uint) {
        let mark = (*event).lock().clone();
        Stream::of(stream).push(move || mark.iter().for_each(|mark| mark.wait()));
    }

    fn cuEventCreate(event: *mut *mut Event, _: c_uint) {
        device::current();
        *event = Box::into_raw(Box::default());
    }
    fn cuEventDestroy_v2(event: *mut Event) { drop(Box::from_raw(event)) }
    fn cuEventRecord(event: *const Event, stream: *const Stream) { *(*event).lock() = Some(Stream::of(stream).mark()) }
    fn cuEventQuery(event: *const Event) {
        if has_fault("slow-query") {
            cuEventSynchronize(event);
        }
        if (*event).lock().as_ref().is_some_and(|mark| !mark.is_completed()) {
            return NOT_READY;
        }
    }
    fn cuEventSynchronize(event: *const Event) {
        let mark = (*event).lock().clone();
        mark.iter().for_each(|mark| mark.wait());
    }

    fn cuMemAllocAsync(address: *mut u64, len: usize, _: *const Stream) {
        device::current();
        *address = device::allocate(len);
    }
    fn cuMemFreeAsync(address: u64, stream: *const Stream) { Stream::of(stream).push(move || device::free(address)) }
    fn cuMemHostAlloc(memory: *mut *mut u64, len: usize, flags: c_uint) {
        require(flags & 4 == 0, "the CPU reads write-combined memory too slowly to reduce in it");
        *memory = vec![0; len.div_ceil(8)].leak().as_mut_ptr();
        PINNED.lock().push(*memory as usize..*memory as usize + len);
    }
    fn cuMemFreeHost(memory: usize) { PINNED.lock().retain(|range| range.start != memory) }

    fn cuMemsetD8Async(address: u64, value: u8, len: usize, stream: *const Stream) {
        Stream::of(stream).push(move || device::with_memory(address, len, |bytes| bytes.fill(value)))
    }
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: *const Stream) {
        Stream::of(stream).push(move || device::write(to, &device::read(from, len)))
    }
    // Pinned memory is read when the stream gets there, and other memory at once.
    fn cuMemcpyHtoDAsync_v2(to: u64, from: usize, len: usize, stream: *const Stream) {
        let bytes = move || slice::from_raw_parts(from as *const u8, len);
        let early = (!is_pinned(from)).then(|| bytes().to_vec());
        Stream::of(stream).push(move || {
            early.is_none().then(device::lag);
            device::write(to, early.as_deref().unwrap_or_else(|| bytes()))
        });
    }
    // Only a copy to pinned memory returns before it is done.
    fn cuMemcpyDtoHAsync_v2(to: usize, from: u64, len: usize, stream: *const Stream) {
        let log = Path::new(&setting("DOUBLE_FOLDER")).join(std::process::id().to_string());
        let _ = File::options().append(true).open(log).and_then(|mut log| log.write_all(format!("{len}\n").as_bytes()));
        let (stream, pinned) = (Stream::of(stream), is_pinned(to));
        stream.push(move || {
            pinned.then(device::lag);
            device::with_memory(from, len, |bytes| (to as *mut u8).copy_from(bytes.as_ptr(), len))
        });
        if !pinned {
            stream.mark().wait();
        }
    }
}
