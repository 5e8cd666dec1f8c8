//! Buffers in the CPU's memory.

use std::ops::Range;

use dist_collectives::{Communicator, Element, ElementType, SharedBuffer};

use super::{Buffer, Heap, Memory, Staging, arithmetic};
use crate::{DdpError, Result};

/// A [`Buffer`] in host memory, which a [`Communicator`] sends without a copy. Make one from a `Vec`, or
/// from a [`SharedBuffer`], which is faster within a host.
#[derive(Clone, Debug)]
pub struct HostBuffer<M = Heap> {
    store: Store<M>,
    element_type: ElementType,
    range: Range<usize>,
}

#[derive(Clone, Debug)]
enum Store<M> {
    Own(M),
    /// It never leaves the transfer that it is for.
    Staging(Heap),
}

impl<M: Memory> HostBuffer<M> {
    /// The first `len` elements of `memory`, which must hold that many, aligned for their type.
    #[doc(hidden)]
    pub fn new(memory: M, element_type: ElementType, len: usize) -> Self {
        Self { store: Store::Own(memory), element_type, range: 0..len }
    }

    /// Zeros, in memory of their own.
    pub(crate) fn zeroed(element_type: ElementType, shape: &[usize]) -> Result<Self> {
        Ok(Self::new(M::zeros(element_type, shape)?, element_type, shape.iter().product()))
    }

    /// The memory, and which of its elements this buffer covers.
    #[doc(hidden)]
    pub fn parts(&self) -> (&M, Range<usize>) {
        let Store::Own(memory) = &self.store else { unreachable!("staged elements are only copied and sent") };
        (memory, self.range.clone())
    }

    #[cfg(feature = "candle")]
    pub(crate) fn is_staged(&self) -> bool {
        matches!(self.store, Store::Staging(_))
    }

    /// A copy of the elements, which must be of type `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if T::TYPE != self.element_type {
            return Err(DdpError::invalid(format!("the buffer holds {}, not {}", self.element_type, T::TYPE)));
        }
        self.read(|bytes| bytemuck::cast_slice(bytes).to_vec())
    }

    fn byte_range(&self) -> Range<usize> {
        self.range.start * self.element_type.size()..self.range.end * self.element_type.size()
    }

    fn with_both<R>(&self, other: &Self, work: impl FnOnce(&mut [u8], &[u8]) -> Result<R>) -> Result<R> {
        if self.len() != other.len() {
            return Err(DdpError::invalid(format!(
                "buffers of {} and {} elements do not fit",
                self.len(),
                other.len()
            )));
        }
        other.read(|other| self.write(|own| work(own, other)))??
    }
}

impl<T: Element> From<Vec<T>> for HostBuffer {
    fn from(elements: Vec<T>) -> Self {
        let len = elements.len();
        Self::new(Heap::new(elements), T::TYPE, len)
    }
}

impl<T: Element> From<SharedBuffer<T>> for HostBuffer {
    fn from(elements: SharedBuffer<T>) -> Self {
        let len = elements.len();
        Self::new(Heap::new(elements), T::TYPE, len)
    }
}

impl<M: Memory> Buffer for HostBuffer<M> {
    type Comm = Communicator;

    fn reconnect(_: &Communicator, host: &Communicator) -> Result<Communicator> {
        Ok(host.clone())
    }

    fn zeros(_: &Communicator, element_type: ElementType, shape: &[usize]) -> Result<Self> {
        Self::zeroed(element_type, shape)
    }

    fn staged(comm: &Communicator, staging: &Staging, element_type: ElementType, len: usize) -> Result<Option<Self>> {
        let heap = staging.room(comm, element_type, len)?;
        Ok(heap.map(|heap| Self { store: Store::Staging(heap), element_type, range: 0..len }))
    }

    fn len(&self) -> usize {
        self.range.len()
    }

    fn element_type(&self) -> ElementType {
        self.element_type
    }

    fn slice(&self, Range { start, end }: Range<usize>) -> Self {
        assert!(start <= end && end <= self.len(), "{start}..{end} is not within {} elements", self.len());
        Self { range: self.range.start + start..self.range.start + end, ..self.clone() }
    }

    fn copy_from(&self, source: &Self) -> Result<()> {
        self.with_both(source, |own, bytes| arithmetic::copy(own, self.element_type, bytes, source.element_type))
    }

    fn add_scaled(&self, factor: f64, other: &Self) -> Result<()> {
        self.with_both(other, |own, bytes| arithmetic::add(own, self.element_type, factor, bytes, other.element_type))
    }

    fn scale(&self, factor: f64) -> Result<()> {
        self.write(|bytes| arithmetic::scale(bytes, self.element_type, factor))?
    }

    fn sum_of_squares(&self) -> Result<f64> {
        self.read(|bytes| arithmetic::sum_of_squares(bytes, self.element_type))?
    }

    fn read<R>(&self, look: impl FnOnce(&[u8]) -> R) -> Result<R> {
        let look = |bytes: &[u8]| look(&bytes[self.byte_range()]);
        match &self.store {
            Store::Own(memory) => memory.read(look),
            Store::Staging(heap) => heap.read(look),
        }
    }

    fn write<R>(&self, change: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
        let change = |bytes: &mut [u8]| change(&mut bytes[self.byte_range()]);
        match &self.store {
            Store::Own(memory) => memory.write(change),
            Store::Staging(heap) => heap.write(change),
        }
    }

    fn lend<T: Element>(buffers: &[Self], mut call: impl FnMut(Vec<&mut [T]>) -> Result<()>) -> Result<()> {
        lend_all(buffers, Vec::with_capacity(buffers.len()), &mut call)
    }

    fn lend_pair<T: Element>(
        input: &Self,
        output: &Self,
        call: impl for<'a> FnOnce(&'a [T], &'a mut [T]) -> Result<()>,
    ) -> Result<()> {
        input.read(|input| {
            output.write(|output| call(bytemuck::cast_slice(input), bytemuck::cast_slice_mut(output)))
        })??
    }
}

type Borrower<'a, T> = dyn FnMut(Vec<&mut [T]>) -> Result<()> + 'a;

/// Memory is lent only inside a closure, so holding several buffers at once takes a nested call for each.
fn lend_all<M: Memory, T: Element>(rest: &[HostBuffer<M>], lent: Vec<&mut [T]>, call: &mut Borrower<T>) -> Result<()> {
    let Some((next, rest)) = rest.split_first() else { return call(lent) };
    next.write(|bytes| {
        let mut lent = lent;
        lent.push(bytemuck::cast_slice_mut(bytes));
        lend_all(rest, lent, call)
    })?
}
