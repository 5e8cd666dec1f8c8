//! The loops, written once on small arrays, which the compiler turns into vector code for each instruction set.
//!
//! Every loop here needs its pointers to be valid for `len` elements, at any alignment. An output may be the very same
//! as an input of its type, and must not overlap an input otherwise.

use super::combine::{Combine, Sum};
use super::format::{Format, LANES};

/// `into = step(left, right)`, `N` elements at a time. Whole arrays are read before one is written, which shows the
/// compiler that an output on top of an input is harmless.
#[inline(always)]
unsafe fn zip<A: Copy + Default, B: Copy, const N: usize, const OUTPUTS: usize>(
    into: [*mut u8; OUTPUTS],
    [left, right]: [*const u8; 2],
    len: usize,
    step: impl Fn([A; N], [A; N]) -> [B; N],
) {
    let (left, right) = (left.cast::<A>(), right.cast::<A>());
    let (whole, odd) = (len - len % N, len % N);
    // SAFETY: every access is unaligned, and ends at or before element `len`.
    unsafe {
        let mut at = 0;
        while at < whole {
            let (a, b) = (left.add(at).cast::<[A; N]>(), right.add(at).cast::<[A; N]>());
            let results = step(a.read_unaligned(), b.read_unaligned());
            for output in into {
                output.cast::<B>().add(at).cast::<[B; N]>().write_unaligned(results);
            }
            at += N;
            // Or the compiler may vectorise across steps as well, with shuffles that make the loop five times slower.
            std::hint::black_box(());
        }
        if odd > 0 {
            let (mut a, mut b) = ([A::default(); N], [A::default(); N]);
            a.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(left.add(at).cast(), odd * size_of::<A>());
            b.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(right.add(at).cast(), odd * size_of::<A>());
            let results = step(a, b);
            for output in into {
                output.add(at * size_of::<B>()).copy_from_nonoverlapping(results.as_ptr().cast(), odd * size_of::<B>());
            }
        }
    }
}

#[inline(always)]
fn combine<C: Combine, const N: usize>(mut left: [C::Item; N], right: [C::Item; N]) -> [C::Item; N] {
    for lane in 0..N {
        left[lane] = C::combine(left[lane], right[lane]);
    }
    left
}

/// A loop with the arguments of [`Loop`](super::Loop).
pub(super) trait Body {
    /// # Safety
    /// See the module's note.
    unsafe fn run(into: *mut u8, from: [*const u8; 2], len: usize, divisor: usize);
}

/// `into = left op right`.
pub(super) struct Fold<C, const N: usize>(C);
/// `into = left`, in the accumulator's type.
pub(super) struct Widen<F>(F);
/// `into = left / divisor`, from the accumulator's type.
pub(super) struct Finish<F>(F);
/// `into = (left + right) / divisor`: a widening, a sum and a finish in one pass. With `TO_BOTH`, the result goes to
/// the two operands in place of `into`.
pub(super) struct Average<F, const TO_BOTH: bool>(F);

impl<C: Combine, const N: usize> Body for Fold<C, N> {
    #[inline(always)]
    unsafe fn run(into: *mut u8, from: [*const u8; 2], len: usize, _: usize) {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            zip(
                [into],
                from,
                len,
                #[inline(always)]
                |a, b| combine::<C, N>(a, b),
            )
        }
    }
}

impl<F: Format> Body for Widen<F> {
    #[inline(always)]
    unsafe fn run(into: *mut u8, [from, _]: [*const u8; 2], len: usize, _: usize) {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            zip(
                [into],
                [from; 2],
                len,
                #[inline(always)]
                |values, _| F::widen(values),
            )
        }
    }
}

impl<F: Format> Body for Finish<F> {
    #[inline(always)]
    unsafe fn run(into: *mut u8, [from, _]: [*const u8; 2], len: usize, divisor: usize) {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            zip(
                [into],
                [from; 2],
                len,
                #[inline(always)]
                |sums, _| F::finish(sums, divisor),
            )
        }
    }
}

impl<F: Format, const TO_BOTH: bool> Body for Average<F, TO_BOTH>
where
    Sum<F::Wide>: Combine<Item = F::Wide>,
{
    #[inline(always)]
    unsafe fn run(into: *mut u8, from: [*const u8; 2], len: usize, divisor: usize) {
        macro_rules! average {
            ($into:expr) => {
                zip(
                    $into,
                    from,
                    len,
                    #[inline(always)]
                    |a, b| F::finish(combine::<Sum<F::Wide>, LANES>(F::widen(a), F::widen(b)), divisor),
                )
            };
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { if TO_BOTH { average!([from[0].cast_mut(), from[1].cast_mut()]) } else { average!([into]) } }
    }
}

/// `closure` must be the exposed address of an `F`.
pub(super) unsafe fn custom<T: Copy, F: Fn(T, T) -> T>(
    into: *mut u8,
    left: *const u8,
    right: *const u8,
    len: usize,
    closure: usize,
) {
    let (into, left, right) = (into.cast::<T>(), left.cast::<T>(), right.cast::<T>());
    // SAFETY: `Custom` borrows the closure for as long as it can be called; the accesses are unaligned and below `len`.
    unsafe {
        let combine = &*std::ptr::with_exposed_provenance::<F>(closure);
        for at in 0..len {
            into.add(at).write_unaligned(combine(left.add(at).read_unaligned(), right.add(at).read_unaligned()));
        }
    }
}
