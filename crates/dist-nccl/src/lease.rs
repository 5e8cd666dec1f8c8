//! Lending a buffer to work on a stream, so that nothing frees or reuses it before that work is done.
//!
//! cudarc keeps two events with each buffer, for its latest read and its latest write. Any read replaces the first, so
//! only work that counts as a write is sure to be waited for. That is why inputs, too, are borrowed mutably.
//!
//! The events work only while the buffer's `CudaContext` value has a stream that it made. Otherwise the buffer's own
//! stream, in whose order it is freed, waits for the work.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DevicePtrMut, DriverError, SyncOnDrop};
use parking_lot::Mutex;

/// Makes one stream wait for another, without the new event that cudarc's `join` makes each time.
pub(crate) struct StreamOrder(Mutex<CudaEvent>);

impl StreamOrder {
    pub(crate) fn new(context: &Arc<CudaContext>) -> Result<Self, DriverError> {
        Ok(Self(Mutex::new(context.new_event(None)?)))
    }

    pub(crate) fn order(&self, first: &CudaStream, second: &CudaStream) -> Result<(), DriverError> {
        let event = self.0.lock();
        event.record(first)?;
        second.wait(&event)
    }
}

/// Hold it until the work is really on the stream.
pub(crate) struct Lease<'a> {
    pub address: u64,
    stream: &'a CudaStream,
    stream_order: &'a StreamOrder,
    /// The buffer's own stream, if it must wait for the work.
    home: Option<Arc<CudaStream>>,
    write: SyncOnDrop<'a>,
}

impl<'a> Lease<'a> {
    pub(crate) fn new<T>(
        buffer: &'a mut impl DevicePtrMut<T>,
        stream: &'a CudaStream,
        stream_order: &'a StreamOrder,
    ) -> Result<Self, DriverError> {
        let mut home = None;
        if **buffer.stream() != *stream {
            // The events miss work from before they were turned on, and kernels that were given a bare address.
            stream_order.order(buffer.stream(), stream)?;
            home = (!events_last(buffer.stream(), stream)).then(|| buffer.stream().clone());
        }
        let (address, write) = buffer.device_ptr_mut(stream);
        Ok(Self { address, stream, stream_order, home, write })
    }
}

/// Whether cudarc will go on using a buffer's events. It stops when their context's last made stream is dropped, so one
/// must be sure to outlive the work: the buffer keeps its own, and the session keeps `stream`.
fn events_last(home: &CudaStream, stream: &CudaStream) -> bool {
    // The handles up to 2 are the legacy and per-thread default streams.
    let was_made = |stream: &CudaStream| stream.cu_stream().addr() > 2;
    let outlives = was_made(home) || was_made(stream) && Arc::ptr_eq(home.context(), stream.context());
    home.context().is_managing_stream_synchronization() && outlives
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        // cudarc would record it only if the stream's context uses events, but it is the buffer's that waits for them.
        if let SyncOnDrop::Record(write) = &mut self.write
            && let Some((event, stream)) = write.take()
            && event.context().is_managing_stream_synchronization()
        {
            event.context().record_err(event.record(stream));
        }
        if let Some(home) = &self.home {
            home.context().record_err(self.stream_order.order(self.stream, home));
        }
    }
}
