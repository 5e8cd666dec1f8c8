//! Views of floats of any width.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

#[derive(Clone, Copy)]
pub(crate) enum Floats<'a> {
    F32(&'a [f32]),
    BF16(&'a [bf16]),
    F16(&'a [f16]),
}

impl Floats<'_> {
    /// A view of no elements may start beyond the end.
    #[inline(always)]
    pub(crate) fn skip(self, count: usize) -> Self {
        match self {
            Self::F32(all) => Self::F32(all.get(count..).unwrap_or_default()),
            Self::BF16(all) => Self::BF16(all.get(count..).unwrap_or_default()),
            Self::F16(all) => Self::F16(all.get(count..).unwrap_or_default()),
        }
    }

    /// Asks for the first `len` elements to be brought into the cache.
    #[inline(always)]
    pub(crate) fn prefetch(self, len: usize) {
        match self {
            Self::F32(all) => prefetch(all.as_ptr(), len),
            Self::BF16(all) => prefetch(all.as_ptr(), len),
            Self::F16(all) => prefetch(all.as_ptr(), len),
        }
    }

    /// Fills `out` with the elements from `start`.
    #[inline(always)]
    pub(crate) fn widen(self, start: usize, out: &mut [f32]) {
        let range = start..start + out.len();
        match self {
            Self::F32(all) => out.copy_from_slice(&all[range]),
            // `to_f32` looks at NaNs, which keeps the loop from being vectorised.
            Self::BF16(all) => {
                out.iter_mut().zip(&all[range]).for_each(|(out, x)| *out = f32::from_bits(u32::from(x.to_bits()) << 16))
            }
            Self::F16(all) => all[range].convert_to_f32_slice(out),
        }
    }
}

/// The addresses need not be valid.
#[inline(always)]
pub(super) fn prefetch<T>(start: *const T, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = pulp::x86::V2::try_new() {
        for offset in (0..len * size_of::<T>()).step_by(64) {
            simd.sse._mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(start.cast::<i8>().wrapping_add(offset));
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (start, len);
}

#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub(crate) values: Floats<'a>,
    /// Rows and columns, and the distance from one of each to the next.
    pub(crate) size: (usize, usize),
    pub(crate) strides: (usize, usize),
}

impl<'a> Matrix<'a> {
    /// Of rows that follow each other.
    pub(crate) fn new(values: &'a [f32], rows: usize, columns: usize) -> Self {
        Self { values: Floats::F32(values), size: (rows, columns), strides: (columns, 1) }
    }

    #[inline(always)]
    pub(crate) fn t(self) -> Self {
        Self { size: (self.size.1, self.size.0), strides: (self.strides.1, self.strides.0), ..self }
    }

    #[inline(always)]
    pub(crate) fn rows(self, rows: Range<usize>) -> Self {
        Self { values: self.values.skip(rows.start * self.strides.0), size: (rows.len(), self.size.1), ..self }
    }

    #[inline(always)]
    pub(crate) fn columns(self, columns: Range<usize>) -> Self {
        self.t().rows(columns).t()
    }

    /// Fills `out` with the start of a row.
    #[inline(always)]
    pub(crate) fn read_row(self, row: usize, out: &mut [f32]) {
        let start = row * self.strides.0;
        if self.strides.1 == 1 {
            return self.values.widen(start, out);
        }
        for (column, out) in out.chunks_exact_mut(1).enumerate() {
            self.values.widen(start + column * self.strides.1, out);
        }
    }
}
