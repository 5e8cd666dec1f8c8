//! A backend that has NCCL beside its host transport.

use std::any::Any;
use std::path::PathBuf;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use dist_collectives::Communicator;
use dist_engine::Group;
use dist_transport::Backend;

use crate::library::name_version;
use crate::session::{agree, prepare};
use crate::{NcclCommunicator, Result, gpu_context, network};

/// What [`NcclBackend::with_options`] can be told.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct NcclOptions {
    library: Option<PathBuf>,
    stream: Option<Arc<CudaStream>>,
    /// More communicators will be made from this one.
    pub(crate) is_one_of_several: bool,
}

impl NcclOptions {
    /// Loads this `libnccl.so.2`, or the one in this folder, and no other.
    ///
    /// The default is `DIST_NCCL_LIB`, and without that the system's library, or else a pip wheel's.
    pub fn library(self, path: impl Into<PathBuf>) -> Self {
        Self { library: Some(path.into()), ..self }
    }

    /// Uses this stream, and so its GPU. The default is a new stream on the GPU of [`gpu_ordinal`](crate::gpu_ordinal).
    pub fn stream(self, stream: Arc<CudaStream>) -> Self {
        Self { stream: Some(stream), ..self }
    }
}

/// A host backend together with an NCCL communicator of the same ranks.
///
/// As a [`Backend`] it is the host's: bytes, barriers and a [`Communicator`] made from it travel as before, and
/// [`regroup`](Backend::regroup) gives a host backend, on which all ranks make a new one of these.
#[derive(Debug)]
pub struct NcclBackend {
    communicator: NcclCommunicator,
}

impl NcclBackend {
    /// Loads NCCL, takes this rank's GPU, and joins the other ranks of `host`. Collective.
    ///
    /// If any rank lacks a driver, a GPU of its own or the same NCCL, or if NCCL does not start, all get an error, and
    /// `host` stays usable.
    pub fn new(host: Arc<dyn Backend>) -> Result<Self> {
        Self::with_options(host, NcclOptions::default())
    }

    /// As [`new`](Self::new).
    pub fn with_options(host: Arc<dyn Backend>, options: NcclOptions) -> Result<Self> {
        let stream = || options.stream.map_or_else(|| Ok(gpu_context(&*host)?.new_stream()?), Ok);
        let (stream, host) = (stream(), Communicator::new(host.clone()));
        let own = stream.and_then(|stream| Ok((prepare(stream.context(), options.library.as_deref())?, stream)));
        let own = own.and_then(|own| match options.is_one_of_several {
            true => own.0.library.allow_several().map(|()| own),
            false => Ok(own),
        });
        agree(&host, own.as_ref().map(|(ready, _)| ready))?;
        let (ready, stream) = own?;
        let (rank, gpu, version) = (host.rank(), stream.context().ordinal(), name_version(ready.library.version));
        tracing::info!(target: "dist", rank, gpu, "GPU collectives use NCCL {version} ({})", ready.library.path.display());
        let communicator = NcclCommunicator::start(host, ready.library, stream, None)?;
        network::warn_of_gaps(communicator.host().backend().group());
        Ok(Self { communicator })
    }

    /// The collectives on GPU memory.
    pub fn communicator(&self) -> &NcclCommunicator {
        &self.communicator
    }
}

impl Backend for NcclBackend {
    fn group(&self) -> &Group {
        self.communicator.host().backend().group()
    }
}

/// Finds an [`NcclBackend`] behind any backend.
pub trait AsNcclBackend {
    /// The backend itself, if it is one. A sub-group of one is not: [`NcclCommunicator::split`] makes NCCL's.
    fn as_nccl_backend(&self) -> Option<&NcclBackend>;
}

impl AsNcclBackend for dyn Backend {
    fn as_nccl_backend(&self) -> Option<&NcclBackend> {
        (self as &dyn Any).downcast_ref()
    }
}

impl<B: Backend> AsNcclBackend for B {
    fn as_nccl_backend(&self) -> Option<&NcclBackend> {
        (self as &dyn Any).downcast_ref()
    }
}
