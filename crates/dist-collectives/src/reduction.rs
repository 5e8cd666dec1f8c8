//! The reductions that a call accepts, and those that users write.

use crate::Element;
use crate::digest::digest;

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

/// What a reducing call accepts: a [`ReduceOp`](crate::ReduceOp), or a [`CustomOp`] by value or by reference.
pub trait Reduction<T: Element>: sealed::Sealed<T> {}

impl<T: Element, R: sealed::Sealed<T>> Reduction<T> for R {}

mod sealed {
    use super::CustomOp;
    use crate::kernel::{Custom, Reducer};
    use crate::{Element, ReduceOp};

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
