//! Every instruction set against plain arithmetic.

use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Folds at odd addresses, into each operand in turn, into a third buffer, into both and around the cache, which must all agree.
fn fold<T: Element>(set: InstructionSet, op: ReduceOp, divisor: usize, left: &[T], right: &[T]) -> Vec<u8> {
    let kernel = Kernel::reducing(set.table(), T::TYPE, Reducer::BuiltIn(op), divisor).unwrap();
    let results = [(0, 0), (1, 1), (2, 2), (3, 0), (3, 1), (4, 2)].map(|(way, target)| {
        let mut buffers =
            [left, right, right].map(|values| [&[7], bytemuck::cast_slice::<T, u8>(values), &[7]].concat());
        let operands = buffers.each_mut().map(|bytes| Operand { start: bytes[1..].as_mut_ptr(), is_partial: false });
        // SAFETY: each buffer holds `left.len()` elements after its first byte, and they are separate.
        unsafe {
            match way {
                3 => kernel.fold_to_both(operands[0], operands[1], left.len()),
                4 => kernel.fold_around_cache(operands[target], operands[0], operands[1], left.len()),
                _ => kernel.fold(operands[target], operands[0], operands[1], left.len()),
            }
        }
        let [7, result @ .., 7] = &buffers[target][..] else { panic!("a write outside the buffer") };
        result.to_vec()
    });
    assert!(results.iter().all(|result| *result == results[0]));
    results[0].clone()
}

fn check<T: Element>(op: ReduceOp, divisor: usize, left: &[T], right: &[T], naive: impl Fn(T, T) -> T) {
    let wanted: Vec<T> = left.iter().zip(right).map(|(&a, &b)| naive(a, b)).collect();
    for set in InstructionSet::available() {
        let got = fold(set, op, divisor, left, right);
        for (index, (got, wanted)) in got.chunks(size_of::<T>()).zip(&wanted).enumerate() {
            let (a, b) = (left[index], right[index]);
            assert_eq!(got, bytemuck::bytes_of(wanted), "{} {op} of {a:?} and {b:?} on {}", T::TYPE, set.name());
        }
    }
}

macro_rules! check_floats {
    ($left:expr, $right:expr, $divisor:expr, $wide:ident, $widen:expr, $round:expr) => {
        for op in [ReduceOp::Sum, ReduceOp::Mean, ReduceOp::Prod, ReduceOp::Min, ReduceOp::Max] {
            check(op, $divisor, $left, $right, |a, b| {
                let (a, b): ($wide, $wide) = ($widen(a), $widen(b));
                let result = match op {
                    ReduceOp::Sum => a + b,
                    ReduceOp::Mean => (a + b) / $divisor as $wide,
                    ReduceOp::Prod => a * b,
                    _ if a.is_nan() || b.is_nan() => $wide::NAN,
                    ReduceOp::Min => std::cmp::min_by(a, b, $wide::total_cmp),
                    _ => std::cmp::max_by(a, b, $wide::total_cmp),
                };
                $round($wide::from_bits(if result.is_nan() { $wide::NAN.to_bits() } else { result.to_bits() }))
            });
        }
    };
}

macro_rules! check_integers {
    ($left:expr, $right:expr, $divisor:expr, $($type:ty),*) => {$(
        for &op in ReduceOp::ALL {
            check::<$type>(op, $divisor, bytemuck::cast_slice($left), bytemuck::cast_slice($right), |a, b| match op {
                ReduceOp::Sum => a.wrapping_add(b),
                ReduceOp::Mean => ((i128::from(a) + i128::from(b)) / $divisor as i128) as $type,
                ReduceOp::Prod => a.wrapping_mul(b),
                ReduceOp::Min => a.min(b),
                ReduceOp::Max => a.max(b),
                ReduceOp::BitAnd => a & b,
                ReduceOp::BitOr => a | b,
                ReduceOp::BitXor => a ^ b,
            });
        }
    )*};
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_bits_fold_as_plain_arithmetic(pairs in prop::collection::vec(any::<(u64, u64)>(), 0..400), divisor in 2usize..9) {
        let (left, right): (Vec<u64>, Vec<u64>) = pairs.into_iter().unzip();
        let (left, right) = (&left[..], &right[..]);
        use bytemuck::cast_slice as cast;
        check_integers!(left, right, divisor, u8, i8, u32, i32, u64, i64);
        check_floats!(cast(left), cast(right), divisor, f64, |x: f64| x, |x| x);
        check_floats!(cast(left), cast(right), divisor, f32, |x: f32| x, |x| x);
        check_floats!(cast(left), cast(right), divisor, f32, f16::to_f32, f16::from_f32);
        check_floats!(cast(left), cast(right), divisor, f32, bf16::to_f32, bf16::from_f32);
    }
}

#[test]
fn every_pair_of_special_floats_folds_as_plain_arithmetic() {
    let nans = [0x7fc0_0001, 0xffe0_0000, 0x7fa0_0000].map(f32::from_bits);
    let special = [0.0, 1.0, f32::INFINITY, f32::MAX, 65504.0, f32::MIN_POSITIVE / 4.0, 6e-8];
    let special: Vec<f32> = special.iter().flat_map(|&value| [value, -value]).chain(nans).collect();
    let (left, right): (Vec<f32>, Vec<f32>) =
        special.iter().flat_map(|&a| special.iter().map(move |&b| (a, b))).unzip();
    fn all<T>(values: &[f32], change: fn(f32) -> T) -> Vec<T> {
        values.iter().copied().map(change).collect()
    }
    for divisor in [2, 3] {
        check_floats!(&left, &right, divisor, f32, |x: f32| x, |x| x);
        check_floats!(&all(&left, f64::from), &all(&right, f64::from), divisor, f64, |x: f64| x, |x| x);
        check_floats!(
            &all(&left, f16::from_f32),
            &all(&right, f16::from_f32),
            divisor,
            f32,
            f16::to_f32,
            f16::from_f32
        );
        check_floats!(
            &all(&left, bf16::from_f32),
            &all(&right, bf16::from_f32),
            divisor,
            f32,
            bf16::to_f32,
            bf16::from_f32
        );
    }
}

#[test]
fn a_copy_around_the_cache_is_a_copy() {
    let from: Vec<u8> = (1..=255).collect();
    for (skip, len) in (0..64).flat_map(|skip| [0, 1, 63, 64, 130, 255].map(|len| (skip, len))) {
        let mut into = vec![0; skip + len + 64];
        // SAFETY: both have `len` bytes there, and are separate.
        unsafe { copy_around_cache(from.as_ptr(), into[skip..].as_mut_ptr(), len) };
        assert_eq!(into, [&vec![0; skip], &from[..len], &[0; 64]].concat());
    }
}
