//! Which loops serve each type and reduction, on each instruction set.

use std::sync::LazyLock;

use half::{bf16, f16};

use super::combine::{And, Max, Min, Or, Prod, Sum, Xor};
use super::format::Format;
use super::loops::{Average, Body, Finish, Fold, Widen};
use super::{Loop, Loops};
use crate::{ElementType, ReduceOp};

/// Compiles loops for one instruction set.
trait Target {
    type F16: Format<Wide = f32>;
    fn compile<B: Body>() -> Loop;
}

macro_rules! target {
    ($name:ident, $f16:ty $(, $features:literal)?) => {
        struct $name;

        impl Target for $name {
            type F16 = $f16;

            fn compile<B: Body>() -> Loop {
                $(#[target_feature(enable = $features)])?
                unsafe fn run<B: Body>(into: *mut u8, left: *const u8, right: *const u8, len: usize, divisor: usize) {
                    // SAFETY: the caller's promise is passed on.
                    unsafe { B::run(into, [left, right], len, divisor) }
                }
                run::<B>
            }
        }
    };
}

// The baseline has SSE2 on x86-64 and NEON on AArch64.
target!(Baseline, f16);
#[cfg(target_arch = "x86_64")]
target!(Avx2, super::format::F16c, "avx2,f16c");
#[cfg(target_arch = "x86_64")]
target!(Avx512, super::format::F16c, "avx512f,avx512bw,avx512dq,avx512vl,f16c");

/// The loops of one instruction set, which this processor has.
pub(crate) struct Table([[Option<Loops>; ReduceOp::ALL.len()]; ElementType::ALL.len()]);

impl Table {
    /// The fastest.
    pub(crate) fn best() -> &'static Self {
        &AVAILABLE[0].1
    }

    #[inline]
    pub(super) fn get(&self, element: ElementType, op: ReduceOp) -> Option<&Loops> {
        self.0[element as usize][op as usize].as_ref()
    }

    fn of<T: Target>() -> Self {
        Self(std::array::from_fn(|element| {
            std::array::from_fn(|op| loops_for::<T>(ElementType::ALL[element], ReduceOp::ALL[op]))
        }))
    }
}

fn loops_for<T: Target>(element: ElementType, op: ReduceOp) -> Option<Loops> {
    macro_rules! plain {
        ($combine:ident<$type:ty>) => {
            Loops::plain(T::compile::<Fold<$combine<$type>, { 64 / size_of::<$type>() }>>(), size_of::<$type>())
        };
    }
    macro_rules! integer {
        ($type:ty, $unsigned:ty, $accumulator:ty) => {
            match op {
                ReduceOp::Sum => plain!(Sum<$unsigned>),
                // No instruction set divides integers in vectors.
                ReduceOp::Mean => Loops {
                    widen: Some(Baseline::compile::<Widen<$type>>()),
                    finish: Some(Baseline::compile::<Finish<$type>>()),
                    ..plain!(Sum<$accumulator>)
                },
                ReduceOp::Prod => plain!(Prod<$unsigned>),
                ReduceOp::Min => plain!(Min<$type>),
                ReduceOp::Max => plain!(Max<$type>),
                ReduceOp::BitAnd => plain!(And<$unsigned>),
                ReduceOp::BitOr => plain!(Or<$unsigned>),
                ReduceOp::BitXor => plain!(Xor<$unsigned>),
            }
        };
    }
    macro_rules! float {
        ($type:ty) => {
            match op {
                ReduceOp::Sum => Loops { to_both: Some(T::compile::<Average<$type, true>>()), ..plain!(Sum<$type>) },
                ReduceOp::Mean => Loops {
                    finish: Some(T::compile::<Finish<$type>>()),
                    all_in_one: Some(T::compile::<Average<$type, false>>()),
                    to_both: Some(T::compile::<Average<$type, true>>()),
                    ..plain!(Sum<$type>)
                },
                ReduceOp::Prod => plain!(Prod<$type>),
                ReduceOp::Min => plain!(Min<$type>),
                ReduceOp::Max => plain!(Max<$type>),
                ReduceOp::BitAnd | ReduceOp::BitOr | ReduceOp::BitXor => return None,
            }
        };
    }
    macro_rules! half {
        ($format:ty) => {
            Loops {
                widen: Some(T::compile::<Widen<$format>>()),
                finish: Some(T::compile::<Finish<$format>>()),
                all_in_one: matches!(op, ReduceOp::Sum | ReduceOp::Mean).then(T::compile::<Average<$format, false>>),
                to_both: matches!(op, ReduceOp::Sum | ReduceOp::Mean).then(T::compile::<Average<$format, true>>),
                ..float!(f32)
            }
        };
    }
    Some(match element {
        ElementType::U8 => integer!(u8, u8, u32),
        ElementType::I8 => integer!(i8, u8, u32),
        ElementType::U32 => integer!(u32, u32, u64),
        ElementType::I32 => integer!(i32, u32, u64),
        ElementType::U64 => integer!(u64, u64, u128),
        ElementType::I64 => integer!(i64, u64, u128),
        ElementType::F16 => half!(T::F16),
        ElementType::BF16 => half!(bf16),
        ElementType::F32 => float!(f32),
        ElementType::F64 => float!(f64),
    })
}

/// Fastest first. A table exists only if the processor can run it, which is what makes its loops safe to call.
static AVAILABLE: LazyLock<Vec<(&str, Table)>> = LazyLock::new(|| {
    let mut tables = Vec::new();
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        if has!("avx2") && has!("f16c") {
            if has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl") {
                tables.push(("avx512", Table::of::<Avx512>()));
            }
            tables.push(("avx2", Table::of::<Avx2>()));
        }
    }
    tables.push(("baseline", Table::of::<Baseline>()));
    tables
});

/// The kernels of one instruction set that this processor has. For benchmarks.
#[derive(Debug, Clone, Copy)]
pub struct InstructionSet(usize);

impl InstructionSet {
    /// Fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        (0..AVAILABLE.len()).map(Self)
    }

    /// `avx512`, `avx2` or `baseline`.
    pub fn name(self) -> &'static str {
        AVAILABLE[self.0].0
    }

    pub(super) fn table(self) -> &'static Table {
        &AVAILABLE[self.0].1
    }
}
