//! How the ranks' values are combined.

use std::fmt;

use crate::Element;
use crate::kernel::Custom;
use crate::signature::digest;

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

/// A reduction written by the user.
///
/// It is always folded in rank order, as `f(f(x0, x1), x2)`, so it need be neither commutative nor associative. It
/// must give the same answer on every rank, and must not communicate.
#[derive(Debug, Clone)]
pub struct CustomOp<F> {
    name: u64,
    combine: F,
}

impl<F> CustomOp<F> {
    /// Ranks cannot compare code, so they compare `name`: a call in which the names differ is a mismatch.
    pub fn new<T: Element>(name: &str, combine: F) -> Self
    where
        F: Fn(T, T) -> T,
    {
        Self { name: digest(name.bytes().map(usize::from)), combine }
    }
}

/// What a reducing call accepts: a [`ReduceOp`], or a [`CustomOp`] by value or by reference.
pub trait Reduction<T: Element>: sealed::Sealed<T> {}

impl<T: Element, R: sealed::Sealed<T>> Reduction<T> for R {}

pub(crate) use sealed::Reducer;

mod sealed {
    use super::{Custom, CustomOp, Element, ReduceOp};

    /// A reduction with its element type erased.
    #[derive(Clone, Copy)]
    pub enum Reducer<'a> {
        BuiltIn(ReduceOp),
        Custom { name: u64, combine: Custom<'a> },
    }

    pub trait Sealed<T> {
        fn reducer(&self) -> Reducer<'_>;
    }

    impl<T> Sealed<T> for ReduceOp {
        fn reducer(&self) -> Reducer<'_> {
            Reducer::BuiltIn(*self)
        }
    }

    impl<T: Element, F: Fn(T, T) -> T> Sealed<T> for CustomOp<F> {
        fn reducer(&self) -> Reducer<'_> {
            Reducer::Custom { name: self.name, combine: Custom::new(&self.combine) }
        }
    }

    impl<T: Element, F: Fn(T, T) -> T> Sealed<T> for &CustomOp<F> {
        fn reducer(&self) -> Reducer<'_> {
            (**self).reducer()
        }
    }
}
