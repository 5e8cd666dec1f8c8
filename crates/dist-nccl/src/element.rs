//! The types that NCCL carries, and their numbers in `nccl.h`.

use std::any::TypeId;
use std::ffi::c_int;

use cudarc::driver::{DeviceRepr, ValidAsZeroBits};
use dist_collectives::{bf16, f16};
use float8::{F8E4M3, F8E5M2};

use crate::sys;

/// A type that NCCL carries: each of the host's [`Element`](dist_collectives::Element) types, [`F8E4M3`] and [`F8E5M2`].
///
/// The 8-bit floats can always be moved. Reducing them needs NCCL 2.24 and, on every rank, a GPU of compute capability
/// 9.0. The mean of an 8-bit type over several ranks is refused, since NCCL would compute it in 8 bits.
pub trait NcclElement: DeviceRepr + ValidAsZeroBits + Copy + Send + Sync + 'static + sealed::Sealed {}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ident = $code:ident),*) => {
        const TYPES: &[(TypeId, &str, c_int)] = &[$((TypeId::of::<$type>(), stringify!($type), sys::$code)),*];
        $(
            impl sealed::Sealed for $type {}

            impl NcclElement for $type {}
        )*
    };
}

elements! {
    u8 = ncclUint8, i8 = ncclInt8, i32 = ncclInt32, u32 = ncclUint32, i64 = ncclInt64, u64 = ncclUint64,
    f16 = ncclFloat16, bf16 = ncclBfloat16, f32 = ncclFloat32, f64 = ncclFloat64,
    F8E4M3 = ncclFloat8e4m3, F8E5M2 = ncclFloat8e5m2
}

/// It takes any type, because generic code has an `Element`, which the compiler cannot know to be an `NcclElement`.
#[inline]
pub(crate) fn type_code<T: 'static>() -> Option<c_int> {
    TYPES.iter().find(|row| row.0 == TypeId::of::<T>()).map(|row| row.2)
}

pub(crate) fn type_name(code: c_int) -> &'static str {
    TYPES.iter().find(|row| row.2 == code).map_or("?", |row| row.1)
}

pub(crate) fn is_float8(code: c_int) -> bool {
    matches!(code, sys::ncclFloat8e4m3 | sys::ncclFloat8e5m2)
}

pub(crate) fn is_one_byte(code: c_int) -> bool {
    is_float8(code) || matches!(code, sys::ncclInt8 | sys::ncclUint8)
}
