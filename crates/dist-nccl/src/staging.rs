//! A round trip through pinned host memory, in which the copies overlap the host's collective.
//!
//! ```text
//! down   0 1 2 3        While piece 1 is with the other ranks, piece 2 comes down from the GPU and piece 0 goes up.
//! host     0 1 2 3      Three slots hold them. The two directions have a stream each, since a GPU copies both
//! up         0 1 2 3    ways at once.
//! ```

#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DevicePtrMut, DriverError, PinnedHostSlice, result};
use dist_collectives::{Communicator, Element};
use dist_transport::TransportError;
use parking_lot::Mutex;

use crate::lease::StreamOrder;
use crate::{NcclError, Result};

const SLOTS: usize = 3;
const SLOT_BYTES: usize = 4 << 20;
/// A buffer is cut into this many pieces, unless they would be under `LEAST_BYTES` or over a slot.
const PIECES: usize = 16;
const LEAST_BYTES: usize = 256 << 10;

/// Which ways this rank's data travels.
#[derive(Clone, Copy)]
pub(crate) struct Directions {
    pub down: bool,
    pub up: bool,
}

/// Pinning memory takes milliseconds, so stages are kept: one for each GPU and thread that has needed one at once.
static IDLE: Mutex<Vec<Stage>> = Mutex::new(Vec::new());

struct Stage {
    down: Arc<CudaStream>,
    up: Arc<CudaStream>,
    /// Words, so that they are aligned for any element.
    memory: PinnedHostSlice<u64>,
    /// The end of each slot's latest copy.
    copied: Vec<CudaEvent>,
    stream_order: StreamOrder,
}

/// Passes `data` through `collective`, a piece at a time.
pub(crate) fn round_trip<T: Element>(
    host: &Communicator,
    data: &mut impl DevicePtrMut<T>,
    directions: Directions,
    mut collective: impl FnMut(&mut [T]) -> dist_collectives::Result<()>,
) -> Result<()> {
    let (len, stream) = (data.len(), data.stream().clone());
    let piece = (len / PIECES).next_power_of_two().clamp(LEAST_BYTES / size_of::<T>(), SLOT_BYTES / size_of::<T>());
    if len == 0 {
        return Ok(collective(&mut [])?);
    }
    if len > piece {
        check_same_length(host, len)?;
    }
    let mut trip = || {
        let mut stage = Stage::take(stream.context())?;
        let (address, _write) = data.device_ptr_mut(&stream);
        stage.stream_order.order(&stream, &stage.down)?;
        stage.stream_order.order(&stream, &stage.up)?;
        // SAFETY: `data` has `len` elements, and stays borrowed until both streams have been waited for.
        let outcome = unsafe { stage.run(address, len, piece, directions, &mut collective) };
        let ended = stage.wait();
        IDLE.lock().push(stage);
        outcome.and(ended)
    };
    trip().inspect_err(|error| tell_others(host, error))
}

/// Fills `output` with what `collective` makes of all of `input`.
pub(crate) fn in_one_piece<T: Element>(
    host: &Communicator,
    (input, output): (&mut impl DevicePtrMut<T>, &mut impl DevicePtrMut<T>),
    collective: impl FnOnce(&[T], &mut [T]) -> dist_collectives::Result<()>,
) -> Result<()> {
    let (mut taken, mut given) = (vec![T::default(); input.len()], vec![T::default(); output.len()]);
    let trip = || {
        // SAFETY: both have the buffer's length, and `copy` waits for the stream.
        copy(input, |address, stream| unsafe { result::memcpy_dtoh_async(&mut taken, address, stream.cu_stream()) })?;
        collective(&taken, &mut given)?;
        // SAFETY: as above.
        copy(output, |address, stream| unsafe { result::memcpy_htod_async(address, &given, stream.cu_stream()) })
    };
    trip().inspect_err(|error| tell_others(host, error))
}

/// Has `start` put a copy on the buffer's own stream, and waits for it.
fn copy<T>(
    buffer: &mut impl DevicePtrMut<T>,
    start: impl FnOnce(u64, &CudaStream) -> Result<(), DriverError>,
) -> Result<()> {
    if buffer.is_empty() {
        return Ok(());
    }
    let stream = buffer.stream().clone();
    stream.context().bind_to_thread()?;
    let (address, _write) = buffer.device_ptr_mut(&stream);
    Ok(start(address, &stream).and(stream.synchronize())?)
}

/// After an error of the driver, the other ranks would wait for this one's next piece.
fn tell_others(host: &Communicator, error: &NcclError) {
    if let NcclError::Driver(_) = error {
        let group = host.backend().group();
        group.fail(TransportError::RankLost { rank: group.job_rank(group.rank()), reason: error.to_string() });
    }
}

/// The pieces alone would let a rank with a shorter buffer finish in silence. One that has a single piece is in another
/// call, and finds that out.
fn check_same_length(host: &Communicator, len: usize) -> Result<()> {
    let mut lens = vec![0; host.world_size()];
    host.all_gather(&[len as u64], &mut lens)?;
    let Some(odd) = lens.iter().position(|&len| len != lens[0]) else { return Ok(()) };
    let [rank, other_rank] = [odd, 0].map(|rank| host.backend().group().job_rank(rank));
    let [call, other_call] = [odd, 0].map(|rank| format!("a call on {} elements of GPU memory", lens[rank]));
    Err(TransportError::CallMismatch { number: 1, rank, call, other_rank, other_call }.into())
}

impl Stage {
    fn take(context: &Arc<CudaContext>) -> Result<Self> {
        let idle = IDLE.lock().extract_if(.., |stage| stage.down.context() == context).next();
        if let Some(stage) = idle {
            return Ok(stage);
        }
        // SAFETY: the memory is written here, before anything reads it. Without flags it is not write-combined.
        let memory = unsafe {
            let mut memory = context.alloc_pinned_with_flags::<u64>(SLOTS * SLOT_BYTES / 8, 0)?;
            memory.as_mut_ptr()?.write_bytes(0, memory.len());
            memory
        };
        let event = |_| context.new_event(Some(CUevent_flags::CU_EVENT_DISABLE_TIMING));
        let copied = (0..SLOTS).map(event).collect::<Result<_, _>>()?;
        Ok(Self {
            down: context.new_stream()?,
            up: context.new_stream()?,
            memory,
            copied,
            stream_order: StreamOrder::new(context)?,
        })
    }

    fn wait(&self) -> Result<()> {
        Ok(self.down.synchronize().and(self.up.synchronize())?)
    }

    /// # Safety
    ///
    /// `address` must hold `len` elements until both streams are idle, and the stage must not be used until then.
    unsafe fn run<T: Element>(
        &mut self,
        address: u64,
        len: usize,
        piece: usize,
        directions: Directions,
        collective: &mut impl FnMut(&mut [T]) -> dist_collectives::Result<()>,
    ) -> Result<()> {
        let (memory, pieces) = (self.memory.as_mut_ptr()?, len.div_ceil(piece));
        let on_gpu = |index: usize| address + (index * piece * size_of::<T>()) as u64;
        // SAFETY: a piece fits its slot, whose bytes are set and are any element's. No copy is under way in a slot
        // while its elements are used, and no two of these slices live at once.
        let slot = |index: usize| unsafe {
            let start = memory.byte_add(index % SLOTS * SLOT_BYTES).cast::<T>();
            std::slice::from_raw_parts_mut(start, piece.min(len - index * piece))
        };
        let copied = |index: usize| &self.copied[index % SLOTS];
        let fetch = |index: usize| {
            if directions.down && index < pieces {
                self.down.wait(copied(index))?;
                // SAFETY: the piece lies within the buffer, and the slot is next used after `copied`.
                unsafe { result::memcpy_dtoh_async(slot(index), on_gpu(index), self.down.cu_stream()) }?;
                copied(index).record(&self.down)?;
            }
            Ok::<_, NcclError>(())
        };
        fetch(0)?;
        for index in 0..pieces {
            fetch(index + 1)?;
            copied(index).synchronize()?;
            collective(slot(index))?;
            if directions.up {
                // SAFETY: as in `fetch`.
                unsafe { result::memcpy_htod_async(on_gpu(index), slot(index), self.up.cu_stream()) }?;
                copied(index).record(&self.up)?;
            }
        }
        Ok(())
    }
}

/// A panic must not free either end of a copy that is under way.
impl Drop for Stage {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}
