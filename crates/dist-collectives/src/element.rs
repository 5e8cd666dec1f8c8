//! The types that a buffer can hold.

use std::fmt;

use half::{bf16, f16};

/// A type that collectives carry: `u8`, `i8`, `i32`, `u32`, `i64`, `u64`, `f16`, `bf16`, `f32` or `f64`.
pub trait Element: bytemuck::Pod + PartialOrd + fmt::Debug + Default + Send + Sync + sealed::Sealed {
    /// The type as a value.
    const TYPE: ElementType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($variant:ident: $type:ident),*) => {
        /// Names an [`Element`] at run time.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ElementType {
            $(#[doc = concat!("`", stringify!($type), "`")] $variant),*
        }

        impl ElementType {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];

            /// The bytes in one element.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>()),*
                }
            }
        }

        impl fmt::Display for ElementType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => stringify!($type)),*
                })
            }
        }

        $(
            impl sealed::Sealed for $type {}

            impl Element for $type {
                const TYPE: ElementType = ElementType::$variant;
            }
        )*
    };
}

elements!(U8: u8, I8: i8, I32: i32, U32: u32, I64: i64, U64: u64, F16: f16, BF16: bf16, F32: f32, F64: f64);

impl ElementType {
    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }
}
