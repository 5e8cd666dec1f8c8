//! Element-wise arithmetic on bytes whose type is known only at run time.

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use dist_collectives::{ElementType, bf16, f16};

use super::with_float;
use crate::Result;

/// A float of any width.
pub(crate) trait Float:
    Pod + PartialEq + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn widen(self) -> f64;
    fn round_from(value: f64) -> Self;
    #[cfg(any(feature = "burn", feature = "candle"))]
    fn sqrt(self) -> Self {
        Self::round_from(self.widen().sqrt())
    }
}

macro_rules! impl_float {
    ($($float:ty: $widen:expr, $round:expr;)*) => {$(
        impl Float for $float {
            #[inline]
            fn widen(self) -> f64 {
                $widen(self)
            }

            #[inline]
            fn round_from(value: f64) -> Self {
                $round(value)
            }
        }
    )*};
}

impl_float! {
    f16: |x: f16| f64::from(x.to_f32()), |x| f16::from_f32(x as f32);
    bf16: |x: bf16| f64::from(x.to_f32()), |x| bf16::from_f32(x as f32);
    f32: f64::from, |x| x as f32;
    f64: std::convert::identity, std::convert::identity;
}

pub(super) fn copy(target: &mut [u8], target_type: ElementType, source: &[u8], source_type: ElementType) -> Result<()> {
    if target_type == source_type {
        target.copy_from_slice(source);
        return Ok(());
    }
    combine(target, target_type, source, source_type, |_, x| x)
}

pub(super) fn add(
    sum: &mut [u8],
    sum_type: ElementType,
    factor: f64,
    term: &[u8],
    term_type: ElementType,
) -> Result<()> {
    combine(sum, sum_type, term, term_type, |sum, term| sum + factor * term)
}

fn combine(
    target: &mut [u8],
    target_type: ElementType,
    source: &[u8],
    source_type: ElementType,
    rule: impl Fn(f64, f64) -> f64,
) -> Result<()> {
    with_float!(target_type, T => with_float!(source_type, S => {
        for (target, source) in cast_slice_mut::<_, T>(target).iter_mut().zip(cast_slice::<_, S>(source)) {
            *target = T::round_from(rule(target.widen(), source.widen()));
        }
        Ok(())
    }))
}

pub(super) fn scale(bytes: &mut [u8], element_type: ElementType, factor: f64) -> Result<()> {
    with_float!(element_type, T => {
        cast_slice_mut::<_, T>(bytes).iter_mut().for_each(|x| *x = T::round_from(x.widen() * factor));
        Ok(())
    })
}

pub(super) fn sum_of_squares(bytes: &[u8], element_type: ElementType) -> Result<f64> {
    with_float!(element_type, T => {
        // Separate sums let the compiler use vector instructions.
        let mut sums = [0.0; 8];
        let (chunks, rest) = cast_slice::<_, T>(bytes).as_chunks::<8>();
        for chunk in chunks {
            sums.iter_mut().zip(chunk).for_each(|(sum, x)| *sum += x.widen() * x.widen());
        }
        Ok(sums.into_iter().chain(rest.iter().map(|x| x.widen() * x.widen())).sum())
    })
}
