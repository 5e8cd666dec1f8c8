//! The memory of a contiguous tensor, as `_tensors.py` describes it.
//!
//! That module vouches for the address, and keeps the tensor alive for as long as the call or the request lasts. As with
//! every backend, the program must not touch a tensor that is in a call.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::marker::PhantomData;
use std::ptr::{NonNull, slice_from_raw_parts_mut};

use dist_collectives::Element;
use pyo3::prelude::*;

/// An address, a number of elements, and their type as `with_element` numbers it.
#[derive(Clone, Copy, FromPyObject)]
pub(crate) struct Buffer(usize, usize, u8);

/// Evaluates `$body` with `$T` as the type of the buffer's elements.
macro_rules! with_element {
    ($buffer:expr, $T:ident => $body:expr) => {
        $crate::buffer::with_element!(@ $buffer, $T, $body, 1 i8, 2 i32, 3 u32, 4 i64, 5 u64, 6 dist_collectives::f16,
            7 dist_collectives::bf16, 8 f32, 9 f64)
    };
    (@ $buffer:expr, $T:ident, $body:expr, $($number:literal $type:ty),*) => {
        match $buffer.element() {
            $($number => {
                type $T = $type;
                $body
            })*
            _ => {
                type $T = u8;
                $body
            }
        }
    };
}
pub(crate) use with_element;

impl Buffer {
    pub(crate) fn element(&self) -> u8 {
        self.2
    }

    fn bytes(&self) -> std::ops::Range<usize> {
        self.0..self.0 + self.1 * with_element!(self, T => size_of::<T>())
    }

    fn pointer<T: Element>(&self) -> *mut [T] {
        assert!(with_element!(self, Own => Own::TYPE == T::TYPE), "the tensors of a call have one type");
        let start = if self.1 == 0 { NonNull::dangling().as_ptr() } else { self.0 as *mut T };
        assert!(!start.is_null() && start.is_aligned(), "a tensor's elements are aligned");
        slice_from_raw_parts_mut(start, self.1)
    }

    pub(crate) fn write<T: Element>(&mut self) -> &mut [T] {
        // SAFETY: see the module. A call's other buffers do not overlap it: inputs come from `read`, and outputs are checked.
        unsafe { &mut *self.pointer() }
    }

    /// Its elements, which are copied if the call also writes to some of them.
    pub(crate) fn read<'a, T: Element>(&'a self, outputs: &[Buffer]) -> Cow<'a, [T]> {
        // SAFETY: see the module. If an output overlaps it, the slice is gone before that is borrowed.
        let elements = unsafe { &*self.pointer() };
        if outputs.iter().any(|output| self.overlaps(output)) { elements.to_vec().into() } else { elements.into() }
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.bytes().start.max(other.bytes().start) < self.bytes().end.min(other.bytes().end)
    }

    /// Copies `part` to the element `at`, unless it lies there.
    pub(crate) fn place<T: Element>(&mut self, at: usize, part: &Self) {
        if part.0 != self.0 + at * size_of::<T>() {
            let part = part.read::<T>(&[*self]);
            self.write()[at..][..part.len()].copy_from_slice(&part);
        }
    }
}

/// A buffer together with its tensor, for a transfer that outlives the call which began it.
pub(crate) struct Owned<T>(
    Buffer,
    #[expect(dead_code, reason = "it keeps the memory alive")] Py<PyAny>,
    PhantomData<T>,
);

impl<T> Owned<T> {
    pub(crate) fn new(buffer: Buffer, tensor: Py<PyAny>) -> Self {
        Self(buffer, tensor, PhantomData)
    }
}

impl<T: Element> AsRef<[T]> for Owned<T> {
    fn as_ref(&self) -> &[T] {
        // SAFETY: see the module.
        unsafe { &*self.0.pointer() }
    }
}

impl<T: Element> AsMut<[T]> for Owned<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self.0.write()
    }
}
