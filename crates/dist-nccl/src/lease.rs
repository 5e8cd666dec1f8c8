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
        let home = (**buffer.stream() != *stream).then(|| buffer.stream().clone());
        Self::new(buffer.device_ptr(stream), stream, home)
    }

    pub(crate) fn write<T>(buffer: &'a mut impl DevicePtrMut<T>, stream: &'a CudaStream) -> Result<Self, DriverError> {
        let tracks = |stream: &CudaStream| stream.context().is_managing_stream_synchronization();
        let home = buffer.stream();
        let home = (**home != *stream && !(tracks(home) && tracks(stream))).then(|| home.clone());
        Self::new(buffer.device_ptr_mut(stream), stream, home)
    }

    fn new(
        (address, _events): (u64, SyncOnDrop<'a>),
        stream: &'a CudaStream,
        home: Option<Arc<CudaStream>>,
    ) -> Result<Self, DriverError> {
        home.as_ref().map(|home| stream.join(home)).transpose()?;
        Ok(Self { address, stream, home, _events })
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        if let Some(home) = &self.home {
            home.context().record_err(home.join(self.stream));
        }
    }
}
