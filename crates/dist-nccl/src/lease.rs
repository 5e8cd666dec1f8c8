//! Lending a buffer to work on a stream, so that nothing frees or reuses it before that work is done.
//!
//! A buffer is freed in the order of its own stream, so work on that stream needs nothing. For another stream, cudarc
//! keeps events with each buffer, but only once the buffer's `CudaContext` value has made a stream, and only for the
//! latest of several reads. Where those fall short, the two streams wait for each other instead.

use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DriverError, SyncOnDrop};

/// Hold it until the work is really on the stream.
pub(crate) struct Lease<'a> {
    pub address: u64,
    stream: &'a CudaStream,
    /// The buffer's own stream, if it must wait for the work.
    home: Option<Arc<CudaStream>>,
    _events: SyncOnDrop<'a>,
}

impl<'a> Lease<'a> {
    pub(crate) fn read<T>(buffer: &'a impl DevicePtr<T>, stream: &'a CudaStream) -> Result<Self, DriverError> {
        let home = follow(buffer.stream(), stream)?;
        let (address, _events) = buffer.device_ptr(stream);
        Ok(Self { address, stream, home, _events })
    }

    pub(crate) fn write<T>(buffer: &'a mut impl DevicePtrMut<T>, stream: &'a CudaStream) -> Result<Self, DriverError> {
        let home = follow(buffer.stream(), stream)?.filter(|home| !events_suffice(home, stream));
        let (address, _events) = buffer.device_ptr_mut(stream);
        Ok(Self { address, stream, home, _events })
    }
}

/// Orders `stream` after the buffer's own, and gives that if it is another.
fn follow(home: &Arc<CudaStream>, stream: &CudaStream) -> Result<Option<Arc<CudaStream>>, DriverError> {
    (**home != *stream).then(|| stream.join(home).map(|()| home.clone())).transpose()
}

/// Whether cudarc will make later uses of a buffer wait for a write. It stops doing so when its context's last made
/// stream is dropped, so one must be sure to outlive the work: the buffer keeps its own, and the session keeps `stream`.
fn events_suffice(home: &CudaStream, stream: &CudaStream) -> bool {
    let tracks = |stream: &CudaStream| stream.context().is_managing_stream_synchronization();
    // The handles up to 2 are the legacy and per-thread default streams.
    let was_made = |stream: &CudaStream| stream.cu_stream().addr() > 2;
    let lasts = was_made(home) || was_made(stream) && Arc::ptr_eq(home.context(), stream.context());
    tracks(home) && tracks(stream) && lasts
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        if let Some(home) = &self.home {
            home.context().record_err(home.join(self.stream));
        }
    }
}
