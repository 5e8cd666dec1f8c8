//! Buffers that the other ranks of a host can map.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use dist_engine::SharedBytes;

use crate::Element;

/// Elements from [`Communicator::alloc`](crate::Communicator::alloc), which work as a slice.
///
/// The other ranks of the host read them where they are, which spares a large call a copy of every byte. Any call takes
/// the buffer or a part of it, on any communicator of the job, whatever kind of buffer the other ranks pass.
///
/// # Panics
///
/// On any use in a forked child, which does not inherit the memory.
pub struct SharedBuffer<T>(SharedBytes, PhantomData<T>);

impl<T> SharedBuffer<T> {
    pub(crate) fn new(bytes: SharedBytes) -> Self {
        Self(bytes, PhantomData)
    }
}

impl<T: Element> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.0)
    }
}

impl<T: Element> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

impl<T: Element> AsRef<[T]> for SharedBuffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Element> AsMut<[T]> for SharedBuffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<'a, T: Element> IntoIterator for &'a SharedBuffer<T> {
    type Item = &'a T;
    type IntoIter = std::slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a, T: Element> IntoIterator for &'a mut SharedBuffer<T> {
    type Item = &'a mut T;
    type IntoIter = std::slice::IterMut<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
