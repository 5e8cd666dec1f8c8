//! NCCL's types and reductions, by their numbers in `nccl.h`.

use std::ffi::c_int;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use crate::broken;

pub(crate) fn size(element: c_int) -> usize {
    *[1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1].get(element as usize).unwrap_or_else(|| broken("there is no such type"))
}

/// Combines the ranks' buffers, element by element.
pub(crate) fn reduce(inputs: &[Vec<u8>], element: c_int, op: c_int) -> Vec<u8> {
    macro_rules! fold {
        ($type:ty, $wide:ty, $widen:expr, $narrow:expr) => {{
            let result = |at: usize| {
                let value = |input: &Vec<u8>| $widen(<$type>::from_ne_bytes(*input[at..].first_chunk().unwrap()));
                let values = inputs.iter().map(value);
                let wide: $wide = match op {
                    0 => values.sum(),
                    1 => values.product(),
                    2 => values.reduce(<$wide>::max).unwrap(),
                    3 => values.reduce(<$wide>::min).unwrap(),
                    4 => values.sum::<$wide>() / inputs.len() as $wide,
                    _ => broken("there is no such reduction"),
                };
                <$type>::to_ne_bytes($narrow(wide))
            };
            (0..inputs[0].len()).step_by(size_of::<$type>()).flat_map(result).collect()
        }};
        ($type:ty, $wide:ty) => {
            fold!($type, $wide, <$wide>::from, |wide| wide as $type)
        };
    }
    macro_rules! fold_float8 {
        ($type:ty) => {{
            // NCCL scales by a 1/n of the same type.
            let ranks = inputs.len() as f64;
            let error = if op == 4 { <$type>::from_f64(ranks.recip()).to_f64() * ranks } else { 1.0 };
            fold!(u8, f64, |bits| <$type>::from_bits(bits).to_f64(), |wide| <$type>::from_f64(wide * error).to_bits())
        }};
    }
    match element {
        0 => fold!(i8, i128),
        1 => fold!(u8, i128),
        2 => fold!(i32, i128),
        3 => fold!(u32, i128),
        4 => fold!(i64, i128),
        5 => fold!(u64, i128),
        6 => fold!(f16, f64, f16::to_f64, f16::from_f64),
        7 => fold!(f32, f64),
        8 => fold!(f64, f64),
        9 => fold!(bf16, f64, bf16::to_f64, bf16::from_f64),
        10 => fold_float8!(F8E4M3),
        _ => fold_float8!(F8E5M2),
    }
}
