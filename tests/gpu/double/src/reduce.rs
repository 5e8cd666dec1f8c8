//! NCCL's types and reductions, by their numbers in `nccl.h`.

use std::ffi::c_int;

use half::{bf16, f16};

use crate::broken;

pub(crate) fn size(element: c_int) -> usize {
    *[1, 1, 4, 4, 8, 8, 2, 4, 8, 2].get(element as usize).unwrap_or_else(|| broken("there is no such type"))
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
        _ => fold!(bf16, f64, bf16::to_f64, bf16::from_f64),
    }
}
