//! Reduction kernels: loops over raw bytes of any alignment, picked for the processor at run time.
//!
//! Every instruction set gives the same bits. Loops work in the accumulator's type; where that is wider than the
//! caller's, a [`Kernel`] converts on the way in and out, a block at a time on the stack.
#![allow(unsafe_code)]

mod combine;
mod environment;
mod format;
mod loops;
mod stream;
mod table;
#[cfg(test)]
mod tests;

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr;

use crate::{Element, ElementType, ReduceOp};
pub(crate) use environment::DefaultEnvironment;
pub(crate) use stream::copy_around_cache;
pub use table::InstructionSet;
pub(crate) use table::Table;

/// Computes `len` elements of `into` from `left`, and from `right` if it has two operands. `context` is the divisor of
/// a built-in reduction, or the address of a custom one's closure.
type Loop = unsafe fn(into: *mut u8, left: *const u8, right: *const u8, len: usize, context: usize);

/// The loops of one reduction on one type.
#[derive(Clone, Copy)]
struct Loops {
    /// In the accumulator's type.
    fold: Loop,
    /// From the caller's type to the accumulator's, if they differ.
    widen: Option<Loop>,
    /// From the accumulator's type to a result, if that is more than a copy.
    finish: Option<Loop>,
    /// From two operands of the caller's type to a result, where speed matters most.
    all_in_one: Option<Loop>,
    /// The same, with the result written over both operands.
    to_both: Option<Loop>,
    partial_size: usize,
}

impl Loops {
    #[inline]
    fn plain(fold: Loop, size: usize) -> Self {
        Self { fold, widen: None, finish: None, all_in_one: None, to_both: None, partial_size: size }
    }
}

/// A reduction with its element type erased.
#[derive(Clone, Copy)]
pub enum Reducer<'a> {
    BuiltIn(ReduceOp),
    Custom { name: u64, combine: Custom<'a> },
}

/// A user's closure with its type erased.
#[derive(Clone, Copy)]
pub struct Custom<'a> {
    closure: usize,
    fold: Loop,
    size: usize,
    borrow: PhantomData<&'a *const ()>,
}

impl<'a> Custom<'a> {
    pub(crate) fn new<T: Element, F: Fn(T, T) -> T>(closure: &'a F) -> Self {
        let closure = ptr::from_ref(closure).expose_provenance();
        Self { closure, fold: loops::custom::<T, F>, size: size_of::<T>(), borrow: PhantomData }
    }
}

/// The start of some elements: the caller's, or partial results.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub(crate) start: *mut u8,
    pub(crate) is_partial: bool,
}

/// The arithmetic of one call.
pub(crate) struct Kernel<'a> {
    loops: Loops,
    context: usize,
    size: usize,
    /// It computes with floats, or runs the user's code, and so needs a [`DefaultEnvironment`].
    pub(crate) is_float: bool,
    borrow: PhantomData<Custom<'a>>,
}

/// Bytes that are converted at a time: small enough to stay in the first-level cache.
const BLOCK: usize = 8192;

#[repr(align(64))]
struct Block(MaybeUninit<[u8; BLOCK]>);

impl<'a> Kernel<'a> {
    /// For a call that only moves elements.
    #[inline]
    pub(crate) fn moving(element: ElementType) -> Self {
        Self::plain(|_, _, _, _, _| unreachable!("this operation has no reduction"), 1, element.size())
    }

    /// For a reduction whose results have `contributions` ranks in them, if it has a meaning for the type.
    #[inline]
    pub(crate) fn reducing(
        table: &Table,
        element: ElementType,
        reducer: Reducer<'a>,
        contributions: usize,
    ) -> Result<Self, ReduceOp> {
        match reducer {
            Reducer::Custom { combine, .. } => {
                Ok(Self { is_float: true, ..Self::plain(combine.fold, combine.closure, combine.size) })
            }
            Reducer::BuiltIn(op) => Ok(Self {
                loops: *table.get(element, op).ok_or(op)?,
                context: if op == ReduceOp::Mean { contributions.max(1) } else { 1 },
                is_float: matches!(element, ElementType::F16 | ElementType::BF16 | ElementType::F32 | ElementType::F64),
                ..Self::moving(element)
            }),
        }
    }

    #[inline]
    fn plain(fold: Loop, context: usize, size: usize) -> Self {
        Self { loops: Loops::plain(fold, size), context, size, is_float: false, borrow: PhantomData }
    }

    /// The bytes in one element of the caller's, or in one partial result.
    #[inline]
    pub(crate) fn size(&self, is_partial: bool) -> usize {
        if is_partial { self.loops.partial_size } else { self.size }
    }

    #[inline]
    fn conversion(&self, into_partial: bool, from_partial: bool) -> Option<Loop> {
        match (into_partial, from_partial) {
            (true, false) => self.loops.widen,
            (false, true) => self.loops.finish,
            _ => None,
        }
    }

    /// Whether [`set`](Self::set) between these kinds of operand only copies bytes.
    #[inline]
    pub(crate) fn only_copies(&self, into_partial: bool, from_partial: bool) -> bool {
        self.conversion(into_partial, from_partial).is_none()
    }

    /// `into = from`, widened or finished as their kinds require.
    ///
    /// # Safety
    /// `from` is readable and `into` writable for `len` elements of their kinds, and they do not overlap.
    #[inline]
    pub(crate) unsafe fn set(&self, into: Operand, from: Operand, len: usize) {
        // SAFETY: as the caller promises; kinds that need no conversion have the same size.
        unsafe {
            match self.conversion(into.is_partial, from.is_partial) {
                Some(convert) => convert(into.start, from.start, from.start, len, self.context),
                None => dist_engine::copy_raw(from.start, into.start, len * self.size(into.is_partial)),
            }
        }
    }

    /// `into = left op right`, finished unless `into` is partial.
    ///
    /// # Safety
    /// `left` and `right` are readable and `into` writable for `len` elements of their kinds. `into` is either the very
    /// same as another operand, or does not overlap it.
    #[inline]
    pub(crate) unsafe fn fold(&self, into: Operand, left: Operand, right: Operand, len: usize) {
        let Loops { fold, widen, finish, all_in_one, .. } = self.loops;
        let all_narrow = || widen.is_none() || !(left.is_partial || right.is_partial);
        // SAFETY: as the caller promises. Without `widen`, both kinds of operand have the same type; and a reduction
        // that has `widen` has `finish` too.
        unsafe {
            let one_pass = match (finish, all_in_one) {
                (None, _) => fold,
                _ if into.is_partial && widen.is_none() => fold,
                (_, Some(all_in_one)) if !into.is_partial && all_narrow() => all_in_one,
                (Some(finish), _) => return self.fold_in_blocks(finish, into, left, right, len),
            };
            one_pass(into.start, left.start, right.start, len, self.context);
        }
    }

    /// Like [`fold`](Self::fold) in the caller's type, with the result written over both operands.
    ///
    /// # Safety
    /// Both are readable and writable for `len` elements, and do not overlap.
    pub(crate) unsafe fn fold_to_both(&self, left: Operand, right: Operand, len: usize) {
        if let Some(to_both) = self.loops.to_both {
            // SAFETY: as the caller promises.
            return unsafe { to_both(left.start, left.start, right.start, len, self.context) };
        }
        let step = BLOCK / self.size;
        for done in (0..len).step_by(step) {
            // SAFETY: the elements from `done` on are within each operand.
            unsafe {
                let (left, right, count) = (self.after(left, done), self.after(right, done), step.min(len - done));
                self.fold(left, left, right, count);
                self.set(right, left, count);
            }
        }
    }

    #[inline(always)]
    fn after(&self, operand: Operand, elements: usize) -> Operand {
        Operand { start: operand.start.wrapping_add(elements * self.size(operand.is_partial)), ..operand }
    }

    /// Like [`fold`](Self::fold) into the caller's type, with stores that go around the cache.
    ///
    /// # Safety
    /// As for that function.
    #[inline(never)]
    pub(crate) unsafe fn fold_around_cache(&self, into: Operand, left: Operand, right: Operand, len: usize) {
        let mut block = Block(MaybeUninit::uninit());
        let result = Operand { start: block.0.as_mut_ptr().cast(), is_partial: false };
        let step = BLOCK / self.size;
        for done in (0..len).step_by(step) {
            let count = step.min(len - done);
            // SAFETY: `done + count` elements are within each operand, and `count` results fit the block, which
            // overlaps nothing.
            unsafe {
                self.fold(result, self.after(left, done), self.after(right, done), count);
                copy_around_cache(result.start, self.after(into, done).start, count * self.size);
            }
        }
    }

    /// # Safety
    /// As for [`fold`](Self::fold).
    unsafe fn fold_in_blocks(&self, finish: Loop, into: Operand, left: Operand, right: Operand, len: usize) {
        let mut blocks = [Block(MaybeUninit::uninit()), Block(MaybeUninit::uninit())];
        let [first, second] = blocks.each_mut().map(|block| block.0.as_mut_ptr().cast::<u8>());
        let step = BLOCK >> self.loops.partial_size.trailing_zeros();
        for done in (0..len).step_by(step) {
            let count = step.min(len - done);
            // SAFETY: `done + count` elements are within each operand, and `count` partial results fit a block. A block
            // is read only after it is written, and `into` is written only after the same stretch has been read.
            unsafe {
                let at = |operand: Operand| operand.start.add(done * self.size(operand.is_partial));
                let widened = |operand: Operand, block: *mut u8| match self.conversion(true, operand.is_partial) {
                    Some(widen) => {
                        widen(block, at(operand), at(operand), count, 1);
                        block
                    }
                    None => at(operand),
                };
                let (left, right) = (widened(left, first), widened(right, second));
                (self.loops.fold)(if into.is_partial { at(into) } else { first }, left, right, count, 1);
                if !into.is_partial {
                    finish(at(into), first, first, count, self.context);
                }
            }
        }
    }
}

impl InstructionSet {
    /// `left = left op right`, as the last step of a two-rank reduction does it. For benchmarks.
    ///
    /// # Panics
    /// If the lengths differ, or `op` has no meaning for `T`.
    pub fn fold<T: Element>(self, op: ReduceOp, left: &mut [T], right: &[T]) {
        assert_eq!(left.len(), right.len());
        let kernel =
            Kernel::reducing(self.table(), T::TYPE, Reducer::BuiltIn(op), 2).expect("a reduction for this type");
        let into = Operand { start: left.as_mut_ptr().cast(), is_partial: false };
        let right = Operand { start: right.as_ptr().cast_mut().cast(), is_partial: false };
        // SAFETY: both slices hold that many `T`, and a unique borrow does not overlap a shared one.
        unsafe { kernel.fold(into, into, right, left.len()) }
    }
}
