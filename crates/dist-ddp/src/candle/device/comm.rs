//! The collectives for the device that a model is on.

use candle_core::Device;
use dist_collectives::{Collectives, Communicator, Element, ReduceOp};
#[cfg(feature = "cuda")]
use dist_nccl::{
    AsNcclBackend, NcclBackend, NcclCommunicator, StagedBackend, StagedCommunicator, cudarc::driver::CudaViewMut,
};

use crate::agree::if_all_succeed;
use crate::{DdpError, Options, Result};

pub(in crate::candle) struct DeviceComm {
    pub(super) device: Device,
    inner: Inner,
}

enum Inner {
    Host(Communicator),
    #[cfg(feature = "cuda")]
    Gpu(NcclCommunicator),
    /// A GPU without NCCL.
    #[cfg(feature = "cuda")]
    Staged(StagedCommunicator),
}

pub(in crate::candle) enum Shared<'a, T> {
    Host(&'a [T]),
    #[cfg(feature = "cuda")]
    Gpu(CudaViewMut<'a, T>),
}

pub(in crate::candle) enum Exclusive<'a, T> {
    Host(&'a mut [T]),
    #[cfg(feature = "cuda")]
    Gpu(CudaViewMut<'a, T>),
}

impl DeviceComm {
    /// The one for a model with these options. Collective.
    pub(in crate::candle) fn open(comm: &Communicator, device: &Device, options: &Options) -> Result<Self> {
        if_all_succeed(comm, if options.fault_tolerant { Self::start(comm, device) } else { Self::new(comm, device) })
    }

    pub(in crate::candle) fn device(&self) -> &Device {
        &self.device
    }

    /// Starts NCCL itself where the device needs it, as a trainer must after each regroup. Collective.
    pub(super) fn start(host: &Communicator, device: &Device) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(gpu) = device {
            let stream = gpu.cuda_stream().context().new_stream().map_err(dist_nccl::NcclError::from)?;
            return Self::new(&Communicator::new(dist_nccl::training_backend(host.backend(), stream)?), device);
        }
        Self::new(host, device)
    }

    /// Does not communicate.
    fn new(comm: &Communicator, device: &Device) -> Result<Self> {
        let inner = match device {
            Device::Cpu => Inner::Host(comm.clone()),
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => on_gpu(comm, device)?,
            _ => {
                let place = device.location();
                return Err(DdpError::invalid(format!(
                    "tensors must be on the CPU or, with the feature `cuda`, on a CUDA device, not on {place:?}"
                )));
            }
        };
        Ok(Self { device: device.clone(), inner })
    }
}

#[cfg(feature = "cuda")]
fn on_gpu(comm: &Communicator, device: &candle_core::CudaDevice) -> Result<Inner> {
    let context = device.cuda_stream().context().clone();
    let inner = match comm.backend().as_nccl_backend().map(NcclBackend::communicator) {
        Some(nccl) => std::sync::Arc::ptr_eq(nccl.stream().context(), &context).then(|| Inner::Gpu(nccl.clone())),
        None => (&**comm.backend() as &dyn std::any::Any)
            .is::<StagedBackend>()
            .then(|| Inner::Staged(StagedCommunicator(comm.clone()))),
    };
    let unfit =
        || DdpError::invalid("a model on a GPU needs the device and the communicator that `candle::cuda` gives");
    // The per-thread stream would be another one on the thread that sends the gradients.
    inner.filter(|_| device.cuda_stream() != context.per_thread_stream()).ok_or_else(unfit)
}

#[cfg(feature = "cuda")]
fn views<'a, T>(buffers: &'a mut [Exclusive<'_, T>]) -> Result<Vec<CudaViewMut<'a, T>>> {
    let views = buffers.iter_mut().map(|buffer| match buffer {
        Exclusive::Gpu(view) => Ok(view.slice_mut(..)),
        Exclusive::Host(_) => Err(misplaced()),
    });
    views.collect()
}

/// Calls a collective of whichever communicator the buffers are for.
macro_rules! dispatch {
    ($comm:expr, $method:ident($($kind:ident $buffer:ident),* $(; $argument:expr)?)) => {
        match (&$comm.inner, $($buffer),*) {
            (Inner::Host(comm), $($kind::Host($buffer)),*) => Ok(Collectives::$method(comm, $($buffer),* $(, $argument)?)?),
            #[cfg(feature = "cuda")]
            (Inner::Gpu(comm), $($kind::Gpu($buffer)),*) => Ok(Collectives::$method(comm, $($buffer),* $(, $argument)?)?),
            #[cfg(feature = "cuda")]
            (Inner::Staged(comm), $($kind::Gpu($buffer)),*) => Ok(Collectives::$method(comm, $($buffer),* $(, $argument)?)?),
            #[cfg(feature = "cuda")]
            _ => Err(misplaced()),
        }
    };
}

#[cfg(feature = "cuda")]
pub(super) fn misplaced() -> DdpError {
    DdpError::invalid("a tensor is not on the model's device")
}

impl Collectives for DeviceComm {
    type Buffer<'a, T: Element> = Shared<'a, T>;
    type BufferMut<'a, T: Element> = Exclusive<'a, T>;
    type Error = DdpError;

    fn host(&self) -> &Communicator {
        match &self.inner {
            Inner::Host(comm) => comm,
            #[cfg(feature = "cuda")]
            Inner::Gpu(comm) => comm.host(),
            #[cfg(feature = "cuda")]
            Inner::Staged(comm) => comm.host(),
        }
    }

    fn synchronize(&self) -> Result<()> {
        match &self.inner {
            Inner::Host(_) => Ok(()),
            #[cfg(feature = "cuda")]
            Inner::Gpu(comm) => Ok(comm.synchronize()?),
            #[cfg(feature = "cuda")]
            Inner::Staged(comm) => Ok(comm.synchronize()?),
        }
    }

    fn duplicate(&self) -> Result<Self> {
        let inner = match &self.inner {
            Inner::Host(comm) => Inner::Host(comm.duplicate()),
            #[cfg(feature = "cuda")]
            Inner::Gpu(comm) => Inner::Gpu(comm.duplicate()?),
            #[cfg(feature = "cuda")]
            Inner::Staged(comm) => Inner::Staged(comm.duplicate()?),
        };
        Ok(Self { device: self.device.clone(), inner })
    }

    fn split(&self, color: usize, key: usize) -> Result<Self> {
        let inner = match &self.inner {
            Inner::Host(comm) => Inner::Host(comm.split(color, key)?),
            #[cfg(feature = "cuda")]
            Inner::Gpu(comm) => Inner::Gpu(comm.split(color, key)?),
            #[cfg(feature = "cuda")]
            Inner::Staged(comm) => Inner::Staged(comm.split(color, key)?),
        };
        Ok(Self { device: self.device.clone(), inner })
    }

    fn allreduce<T: Element>(&self, data: Exclusive<'_, T>, op: ReduceOp) -> Result<()> {
        dispatch!(self, allreduce(Exclusive data; op))
    }

    fn allreduce_many<T: Element>(&self, buffers: &mut [Exclusive<'_, T>], op: ReduceOp) -> Result<()> {
        match &self.inner {
            Inner::Host(comm) => {
                let slices = buffers.iter_mut().map(|buffer| match buffer {
                    Exclusive::Host(slice) => Ok(&mut **slice),
                    #[cfg(feature = "cuda")]
                    Exclusive::Gpu(_) => Err(misplaced()),
                });
                Ok(comm.allreduce_many(&mut slices.collect::<Result<Vec<_>>>()?, op)?)
            }
            #[cfg(feature = "cuda")]
            Inner::Gpu(comm) => Ok(comm.allreduce_many(&mut views(buffers)?, op)?),
            #[cfg(feature = "cuda")]
            Inner::Staged(comm) => Ok(comm.allreduce_many(&mut views(buffers)?, op)?),
        }
    }

    fn broadcast<T: Element>(&self, data: Exclusive<'_, T>, root: usize) -> Result<()> {
        dispatch!(self, broadcast(Exclusive data; root))
    }

    fn all_gather<T: Element>(&self, part: Shared<'_, T>, whole: Exclusive<'_, T>) -> Result<()> {
        dispatch!(self, all_gather(Shared part, Exclusive whole))
    }

    fn reduce_scatter<T: Element>(&self, whole: Shared<'_, T>, part: Exclusive<'_, T>, op: ReduceOp) -> Result<()> {
        dispatch!(self, reduce_scatter(Shared whole, Exclusive part; op))
    }

    fn all_to_all<T: Element>(&self, send: Shared<'_, T>, recv: Exclusive<'_, T>) -> Result<()> {
        dispatch!(self, all_to_all(Shared send, Exclusive recv))
    }
}
