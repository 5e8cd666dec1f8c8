//! Seeded values, and reductions written as plainly as possible.

use dist_collectives::{Element, ReduceOp, bf16, f16};

/// SplitMix64.
pub(crate) struct Random(pub(crate) u64);

impl Random {
    pub(crate) fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub(crate) fn below(&mut self, end: usize) -> usize {
        self.bits() as usize % end
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

pub(crate) trait Number: Element {
    /// A value that reduces to the same bits in any order, or else one that does not.
    fn random(bits: u64, any_order: bool) -> Self;

    /// The reduction of `values` from left to right.
    fn reduce(op: ReduceOp, values: impl ExactSizeIterator<Item = Self>) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            fn random(bits: u64, _: bool) -> Self {
                bits as Self
            }

            fn reduce(op: ReduceOp, values: impl ExactSizeIterator<Item = Self>) -> Self {
                let count = values.len() as i128;
                let combine = |a: i128, b: i128| match op {
                    ReduceOp::Sum | ReduceOp::Mean => a + b,
                    ReduceOp::Prod => a.wrapping_mul(b),
                    ReduceOp::Min => a.min(b),
                    ReduceOp::Max => a.max(b),
                    ReduceOp::BitAnd => a & b,
                    ReduceOp::BitOr => a | b,
                    _ => a ^ b,
                };
                let total = values.map(i128::from).reduce(combine).unwrap();
                (if op == ReduceOp::Mean { total / count } else { total }) as Self
            }
        }
    )*};
}

integers!(u8, i8, i32, u32, i64, u64);

macro_rules! floats {
    ($($type:ty: $wide:ident, $round:expr);*) => {$(
        impl Number for $type {
            fn random(bits: u64, any_order: bool) -> Self {
                let sign = if bits & 1 == 0 { 1.0 } else { -1.0 };
                let size = if any_order { f64::from(1 << (bits >> 1 & 7)) / 8.0 } else { (bits >> 11) as f64 / 3e15 };
                $round((sign * size) as $wide)
            }

            fn reduce(op: ReduceOp, values: impl ExactSizeIterator<Item = Self>) -> Self {
                let count = values.len() as $wide;
                let combine = |a: $wide, b: $wide| match op {
                    ReduceOp::Sum | ReduceOp::Mean => a + b,
                    ReduceOp::Prod => a * b,
                    ReduceOp::Min => std::cmp::min_by(a, b, $wide::total_cmp),
                    _ => std::cmp::max_by(a, b, $wide::total_cmp),
                };
                let total = values.map($wide::from).reduce(combine).unwrap();
                $round(if op == ReduceOp::Mean { total / count } else { total })
            }
        }
    )*};
}

floats!(f16: f32, f16::from_f32; bf16: f32, bf16::from_f32; f32: f32, |x| x; f64: f64, |x| x);

pub(crate) fn bytes<T: Element>(values: &[T]) -> &[u8] {
    bytemuck::cast_slice(values)
}
