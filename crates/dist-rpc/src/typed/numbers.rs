//! Long vectors of plain numbers, which travel beside the body as an [`RpcBuffer`] does.
//!
//! Serde goes through a `Vec` number by number, and stable Rust cannot specialize that. So the types are compared here.
#![allow(unsafe_code)]

use std::any::{TypeId, type_name};
use std::mem::{ManuallyDrop, transmute_copy};

use bytemuck::Pod;
use serde::de::value::SeqDeserializer;
use serde::de::{IntoDeserializer, Visitor};

use super::buffer::{RpcBuffer, take_attached};

/// In place of a sequence's length, this plus the kind of number says that the next buffer has them.
pub(super) const ATTACHED: usize = usize::MAX - 15;

/// Evaluates `$body` for each kind of number in turn, with its type as `$T` and its number as `$kind`.
macro_rules! for_each_number {
    ($kind:ident, $T:ident => $body:expr) => {
        for_each_number!($kind, $T => $body, 0 u8, 1 i8, 2 u16, 3 i16, 4 u32, 5 i32, 6 u64, 7 i64, 8 f32, 9 f64)
    };
    ($kind:ident, $T:ident => $body:expr, $($number:literal $type:ty),*) => {$({
        type $T = $type;
        let $kind: usize = $number;
        $body
    })*};
}
pub(super) use for_each_number;

/// `items` as a slice, if it is a reference to one or to a `Vec`.
#[inline]
pub(super) fn as_slice<I, T: Pod>(items: &I) -> Option<&[T]> {
    // SAFETY: `I` is that type but for the reference's lifetime, which is no shorter than that of `items`.
    unsafe {
        if typeid::of::<I>() == TypeId::of::<&[T]>() {
            Some(transmute_copy::<I, &[T]>(items))
        } else {
            (typeid::of::<I>() == TypeId::of::<&Vec<T>>()).then(|| &transmute_copy::<I, &Vec<T>>(items)[..])
        }
    }
}

/// Gives `visitor` the next attached buffer, which has numbers of this kind.
pub(super) fn visit_attached<'de, V: Visitor<'de>>(wanted: usize, visitor: V) -> postcard::Result<V::Value> {
    for_each_number!(kind, T => if kind == wanted {
        return take_attached::<T>().map_or(Err(postcard::Error::DeserializeBadEncoding), |it| visit(it, visitor));
    });
    Err(postcard::Error::DeserializeBadEncoding)
}

fn visit<'de, T, V>(numbers: RpcBuffer<T>, visitor: V) -> postcard::Result<V::Value>
where
    T: Pod + IntoDeserializer<'de, postcard::Error>,
    V: Visitor<'de>,
{
    // Another visitor that makes a `Vec` may do more than collect the numbers.
    let only_collects = type_name::<V>().contains("serde") && type_name::<V>().contains("::deserialize::VecVisitor<");
    if only_collects && typeid::of::<V::Value>() == TypeId::of::<Vec<T>>() {
        // SAFETY: the types are the same, since `Vec<T>` has no lifetimes, and the original is not dropped.
        return Ok(unsafe { transmute_copy::<Vec<T>, V::Value>(&ManuallyDrop::new(numbers.into_vec())) });
    }
    let mut items = SeqDeserializer::new(numbers.iter().copied());
    visitor.visit_seq(&mut items).and_then(|value| items.end().map(|()| value))
}
