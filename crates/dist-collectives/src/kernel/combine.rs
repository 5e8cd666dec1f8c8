//! The built-in reductions, on one pair of elements.

/// One reduction on one type.
pub(super) trait Combine {
    type Item: Copy + Default;
    fn combine(left: Self::Item, right: Self::Item) -> Self::Item;
}

pub(super) struct Sum<T>(T);
pub(super) struct Prod<T>(T);
pub(super) struct Min<T>(T);
pub(super) struct Max<T>(T);
pub(super) struct And<T>(T);
pub(super) struct Or<T>(T);
pub(super) struct Xor<T>(T);

macro_rules! combine {
    ($name:ident<$($type:ty),*> |$left:ident, $right:ident| $body:expr) => {$(
        impl Combine for $name<$type> {
            type Item = $type;

            #[inline(always)]
            fn combine($left: $type, $right: $type) -> $type {
                $body
            }
        }
    )*};
}

// Wrapping and bitwise arithmetic does not care about signs, so signed types use the unsigned loops.
combine!(Sum < u8, u32, u64, u128 > |a, b| a.wrapping_add(b));
combine!(Prod < u8, u32, u64 > |a, b| a.wrapping_mul(b));
combine!(And < u8, u32, u64 > |a, b| a & b);
combine!(Or < u8, u32, u64 > |a, b| a | b);
combine!(Xor < u8, u32, u64 > |a, b| a ^ b);
combine!(Min < u8, i8, u32, i32, u64, i64 > |a, b| a.min(b));
combine!(Max < u8, i8, u32, i32, u64, i64 > |a, b| a.max(b));

// Which NaN an instruction gives depends on the processor and on the operand order that the compiler picked, so every
// NaN is replaced by one. The choice is made on the bits, where the compiler may not treat NaNs as alike.
macro_rules! float {
    ($type:ident, $nan:literal) => {
        combine!(Sum<$type> |a, b| $type::from_bits(if (a + b).is_nan() { $nan } else { (a + b).to_bits() }));
        combine!(Prod<$type> |a, b| $type::from_bits(if (a * b).is_nan() { $nan } else { (a * b).to_bits() }));
        // The two picks differ only for zeros of both signs, where joining their bits gives the right sign.
        combine!(Min<$type> |a, b| {
            let bits = (if a < b { a } else { b }).to_bits() | (if b < a { b } else { a }).to_bits();
            $type::from_bits(if a.is_nan() | b.is_nan() { $nan } else { bits })
        });
        combine!(Max<$type> |a, b| {
            let bits = (if a > b { a } else { b }).to_bits() & (if b > a { b } else { a }).to_bits();
            $type::from_bits(if a.is_nan() | b.is_nan() { $nan } else { bits })
        });
    };
}

float!(f32, 0x7fc0_0000);
float!(f64, 0x7ff8_0000_0000_0000);
