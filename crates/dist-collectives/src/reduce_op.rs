//! The built-in reductions.

use std::fmt;

/// A built-in reduction.
///
/// Integers wrap. `f16` and `bf16` accumulate in `f32` and round once. A float result that is not a number is always
/// the same quiet NaN.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum.
    Sum,
    /// The sum divided by the number of ranks in it. For integers that sum is exact, never wrapped, and the quotient
    /// is rounded toward zero.
    Mean,
    /// The product.
    Prod,
    /// The least value. NaN wins, and -0.0 is less than 0.0.
    Min,
    /// The greatest value. NaN wins, and 0.0 is greater than -0.0.
    Max,
    /// Bitwise and, for integers.
    BitAnd,
    /// Bitwise or, for integers.
    BitOr,
    /// Bitwise exclusive or, for integers.
    BitXor,
}

impl ReduceOp {
    pub(crate) const ALL: &[Self] =
        &[Self::Sum, Self::Mean, Self::Prod, Self::Min, Self::Max, Self::BitAnd, Self::BitOr, Self::BitXor];
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
            Self::Prod => "prod",
            Self::Min => "min",
            Self::Max => "max",
            Self::BitAnd => "bit_and",
            Self::BitOr => "bit_or",
            Self::BitXor => "bit_xor",
        })
    }
}
