//! Host memory: a framework's, or a plain `Vec`.

use std::fmt;
use std::sync::Arc;

use dist_collectives::{Element, ElementType, SharedBuffer};
use parking_lot::RwLock;

use crate::{DdpError, Result};

/// A handle on bytes in host memory that something else may own, such as a framework's tensor. Clones share them.
pub trait Memory: Clone + Send + Sync + 'static {
    /// Zeros, aligned for their type.
    fn zeros(element_type: ElementType, shape: &[usize]) -> Result<Self>;
    /// Shows the bytes.
    fn read<R>(&self, look: impl FnOnce(&[u8]) -> R) -> Result<R>;
    /// Lets the bytes be changed.
    fn write<R>(&self, change: impl FnOnce(&mut [u8]) -> R) -> Result<R>;
}

/// The memory of a `Vec` or a [`SharedBuffer`]. `HostBuffer::from` makes one without a copy.
#[derive(Clone)]
pub struct Heap(Arc<RwLock<dyn Bytes>>);

pub(super) trait Bytes: Send + Sync {
    fn bytes(&self) -> &[u8];
    fn bytes_mut(&mut self) -> &mut [u8];
}

impl<T: Element> Bytes for Vec<T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(self)
    }
}

impl<T: Element> Bytes for SharedBuffer<T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(self)
    }
}

impl Heap {
    pub(super) fn new(elements: impl Bytes + 'static) -> Self {
        Self(Arc::new(RwLock::new(elements)))
    }
}

impl Memory for Heap {
    fn zeros(element_type: ElementType, shape: &[usize]) -> Result<Self> {
        let bytes = shape.iter().product::<usize>() * element_type.size();
        Ok(Self::new(vec![0u64; bytes.div_ceil(size_of::<u64>())]))
    }

    fn read<R>(&self, look: impl FnOnce(&[u8]) -> R) -> Result<R> {
        Ok(look(self.0.try_read().ok_or_else(in_use)?.bytes()))
    }

    fn write<R>(&self, change: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
        Ok(change(self.0.try_write().ok_or_else(in_use)?.bytes_mut()))
    }
}

/// Waiting for the lock would never end where one call was given the same memory twice.
fn in_use() -> DdpError {
    DdpError::invalid("a buffer is in use twice at once: give each gradient memory of its own")
}

impl fmt::Debug for Heap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Heap").finish_non_exhaustive()
    }
}
