//! How each type goes into its accumulator, and comes out again as a result.

use half::{bf16, f16};

/// Elements that are converted at a time: a 512-bit vector of `f32`.
pub(super) const LANES: usize = 16;

/// A type with its accumulator.
pub(super) trait Format {
    type Narrow: Copy + Default;
    type Wide: Copy + Default;
    fn widen(values: [Self::Narrow; LANES]) -> [Self::Wide; LANES];
    /// Divides, and then rounds.
    fn finish(sums: [Self::Wide; LANES], divisor: usize) -> [Self::Narrow; LANES];
}

/// Unlike the standard library's, this is always inlined, and so compiled for its caller's instruction set.
#[inline(always)]
fn map<A: Copy, B: Copy + Default>(values: [A; LANES], change: impl Fn(A) -> B) -> [B; LANES] {
    let mut changed = [B::default(); LANES];
    for lane in 0..LANES {
        changed[lane] = change(values[lane]);
    }
    changed
}

macro_rules! define {
    ($name:ty: $narrow:ty => $wide:ty, |$values:ident| $widen:expr, |$sums:ident, $divisor:ident| $finish:expr) => {
        impl Format for $name {
            type Narrow = $narrow;
            type Wide = $wide;

            #[inline(always)]
            fn widen($values: [$narrow; LANES]) -> [$wide; LANES] {
                $widen
            }

            #[inline(always)]
            fn finish($sums: [$wide; LANES], $divisor: usize) -> [$narrow; LANES] {
                $finish
            }
        }
    };
}

// Multiplying is faster than dividing, and gives the same bits for a power of two.
macro_rules! floats {
    ($($type:ty),*) => {$(
        define!($type: $type => $type, |values| values, |sums, divisor| {
            let (count, inverse) = (divisor as $type, 1.0 / divisor as $type);
            if divisor.is_power_of_two() { map(sums, |sum| sum * inverse) } else { map(sums, |sum| sum / count) }
        });
    )*};
}

floats!(f32, f64);

// An integer mean adds in a type that cannot overflow.
macro_rules! integers {
    ($($type:ty => $wide:ty),*) => {$(
        define!($type: $type => $wide, |values| map(values, <$wide>::from), |sums, divisor| {
            map(sums, |sum| (sum / divisor as $wide) as $type)
        });
    )*};
}

integers!(u8 => u32, i8 => i32, u32 => u64, i32 => i64, u64 => u128, i64 => i128);

define!(f16: f16 => f32, |values| map(values, f16::to_f32), |sums, divisor| map(f32::finish(sums, divisor), f16::from_f32));

define!(bf16: u16 => f32, |values| map(values, |bits| f32::from_bits(u32::from(bits) << 16)), |sums, divisor| {
    // To nearest, ties to even, without a branch. NaNs need no case of their own: those that get here come from a fold
    // or from a `bf16`, so their low half is zero and nothing carries.
    map(map(f32::finish(sums, divisor), f32::to_bits), |bits| (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16)
});

#[cfg(target_arch = "x86_64")]
pub(super) use x86::F16c;

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m128i, __m256, _MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use bytemuck::cast;

    use super::{Format, LANES};

    /// `f16` by the processor's conversions, which the compiler does not find by itself. Only for tables whose
    /// instruction set has them.
    pub(in crate::kernel) struct F16c;

    define!(F16c: u16 => f32, |values| {
        let [low, high]: [__m128i; 2] = cast(values);
        // SAFETY: see the type's note.
        cast(unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] })
    }, |sums, divisor| {
        let [low, high]: [__m256; 2] = cast(f32::finish(sums, divisor));
        const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
        // SAFETY: see the type's note.
        cast(unsafe { [_mm256_cvtps_ph::<NEAREST>(low), _mm256_cvtps_ph::<NEAREST>(high)] })
    });
}
