//! Digests of types, which tell when caller and callee disagree.
//!
//! The encoding does not describe itself, so a `u32` could be read as an `f32`, or one field as another. Two checks
//! rule that out. The names of the types must match before a handler runs. And a value's *shape*, which is all that
//! serde sees of it except the numbers and text, must be the same after decoding as it was before encoding.

use std::cell::Cell;

use dist_core::wire::type_digest;
use serde::ser::{self, Serialize, SerializeSeq, Serializer};

use super::buffer::attach_copy;
use super::numbers::{ATTACHED, as_slice, for_each_number};

const SEED: u64 = 0xCBF2_9CE4_8422_2325;

/// One step of 64-bit FNV-1a.
const fn step(digest: u64, byte: u8) -> u64 {
    (digest ^ byte as u64).wrapping_mul(0x100_0000_01B3)
}

const fn text(text: &str) -> u64 {
    let (mut digest, mut rest) = (SEED, text.as_bytes());
    while let [byte, more @ ..] = rest {
        (digest, rest) = (step(digest, *byte), more);
    }
    digest
}

#[inline]
fn mix(digest: u64, more: u64) -> u64 {
    let mixed = (digest.rotate_left(23) ^ more).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    mixed ^ (mixed >> 32)
}

/// The digest of some types' names, which is never 0.
pub(super) fn digest_names(names: &[&str]) -> u64 {
    names.iter().fold(SEED, |digest, name| mix(digest, type_digest(name))) | 1
}

/// A type's name without its module paths.
pub(super) fn shorten(name: &str) -> String {
    let parts = name.split_inclusive(['<', '(', '[', ' ', '&']);
    parts.filter_map(|part| part.rsplit(':').next()).collect()
}

/// Serializes as its value does, and notes the shape on the way. One pass, since a shared value may change.
pub(super) struct Shaped<'a, T: ?Sized> {
    value: &'a T,
    shape: Cell<u64>,
}

impl<'a, T: ?Sized> Shaped<'a, T> {
    #[inline]
    pub(super) fn new(value: &'a T) -> Self {
        Self { value, shape: Cell::new(0) }
    }

    #[inline]
    pub(super) fn shape(&self) -> u64 {
        self.shape.get()
    }
}

impl<T: Serialize + ?Sized> Serialize for Shaped<'_, T> {
    #[inline]
    fn serialize<S: Serializer>(&self, inner: S) -> Result<S::Ok, S::Error> {
        self.value.serialize(ShapeSerializer { inner, shape: &self.shape })
    }
}

/// A serializer, or one of its compounds, whose calls are digested into `shape`.
struct ShapeSerializer<'a, S> {
    inner: S,
    shape: &'a Cell<u64>,
}

type Name = &'static str;

macro_rules! leaves {
    ($($method:ident($type:ty)),*) => {$(
        #[inline]
        fn $method(self, value: $type) -> Result<S::Ok, S::Error> {
            self.shape.set(const { text(stringify!($method)) });
            self.inner.$method(value)
        }
    )*};
}

/// The method's own name, and the names given as arguments, say what is serialized.
macro_rules! named {
    ($method:ident $(, $name:ident)*) => {
        [$($name),*].into_iter().map(text).fold(const { text(stringify!($method)) }, mix)
    };
}

macro_rules! units {
    ($($method:ident($($arg:ident: $type:ty),*) by ($($name:ident),*);)*) => {$(
        #[inline]
        fn $method(self, $($arg: $type),*) -> Result<S::Ok, S::Error> {
            self.shape.set(named!($method $(, $name)*));
            self.inner.$method($($arg),*)
        }
    )*};
}

macro_rules! wrappers {
    ($($method:ident($($arg:ident: $type:ty),*) by ($($name:ident),*);)*) => {$(
        #[inline]
        fn $method<T: Serialize + ?Sized>(self, $($arg: $type,)* value: &T) -> Result<S::Ok, S::Error> {
            let value = Shaped::new(value);
            let done = self.inner.$method($($arg,)* &value);
            self.shape.set(mix(named!($method $(, $name)*), value.shape()));
            done
        }
    )*};
}

macro_rules! compounds {
    ($($method:ident($($arg:ident: $type:ty),*) by ($($name:ident),*) -> $compound:ident;)*) => {$(
        type $compound = ShapeSerializer<'a, S::$compound>;

        #[inline]
        fn $method(self, $($arg: $type),*) -> Result<Self::$compound, S::Error> {
            self.shape.set(named!($method $(, $name)*));
            Ok(ShapeSerializer { inner: self.inner.$method($($arg),*)?, shape: self.shape })
        }
    )*};
}

impl<'a, S: Serializer> Serializer for ShapeSerializer<'a, S> {
    type Ok = S::Ok;
    type Error = S::Error;

    leaves!(serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64), serialize_i128(i128));
    leaves!(serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64), serialize_u128(u128));
    leaves!(serialize_bool(bool), serialize_f32(f32), serialize_f64(f64), serialize_char(char));
    leaves!(serialize_str(&str), serialize_bytes(&[u8]));
    units! {
        serialize_none() by ();
        serialize_unit() by ();
        serialize_unit_struct(name: Name) by (name);
        serialize_unit_variant(name: Name, index: u32, variant: Name) by (name, variant);
    }
    wrappers! {
        serialize_some() by ();
        serialize_newtype_struct(name: Name) by (name);
        serialize_newtype_variant(name: Name, index: u32, variant: Name) by (name, variant);
    }
    compounds! {
        serialize_seq(len: Option<usize>) by () -> SerializeSeq;
        serialize_map(len: Option<usize>) by () -> SerializeMap;
        serialize_tuple(len: usize) by () -> SerializeTuple;
        serialize_tuple_struct(name: Name, len: usize) by (name) -> SerializeTupleStruct;
        serialize_struct(name: Name, len: usize) by (name) -> SerializeStruct;
        serialize_tuple_variant(name: Name, index: u32, variant: Name, len: usize) by (name, variant) -> SerializeTupleVariant;
        serialize_struct_variant(name: Name, index: u32, variant: Name, len: usize) by (name, variant) -> SerializeStructVariant;
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Result<S::Ok, S::Error> {
        for_each_number!(kind, T => if let Some(numbers) = as_slice::<I, T>(&items).filter(|numbers| attach_copy(numbers)) {
            // The shape that they would have one by one.
            let number = Shaped::new(&numbers[0]);
            drop(postcard::serialize_with_flavor::<_, _, usize>(&number, postcard::ser_flavors::Size::default()));
            let each = mix(named!(serialize_element), number.shape());
            self.shape.set(add(named!(serialize_seq), each.wrapping_mul(numbers.len() as u64)));
            return self.inner.serialize_seq(Some(ATTACHED + kind))?.end();
        });
        let mut items = items.into_iter();
        let (least, most) = items.size_hint();
        let mut sequence = self.serialize_seq(most.filter(|most| *most == least))?;
        items.try_for_each(|item| sequence.serialize_element(&item)).and_then(|()| sequence.end())
    }

    fn is_human_readable(&self) -> bool {
        self.inner.is_human_readable()
    }
}

/// The order of items does not count, since a hash map has its own on each side. That of fields is told by `mix`.
#[inline]
fn add(digest: u64, more: u64) -> u64 {
    digest.wrapping_add(more)
}

macro_rules! parts {
    ($($compound:ident: $($method:ident($($key:ident)?)),* with $combine:ident;)*) => {$(
        impl<C: ser::$compound> ser::$compound for ShapeSerializer<'_, C> {
            type Ok = C::Ok;
            type Error = C::Error;

            $(#[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $($key: Name,)? value: &T) -> Result<(), C::Error> {
                let value = Shaped::new(value);
                self.inner.$method($($key,)? &value)?;
                self.shape.set($combine(self.shape.get(), mix(named!($method $(, $key)?), value.shape())));
                Ok(())
            })*

            $($(/// The encoding has no room to say that a field is missing, so the next would be read in its place.
            fn skip_field(&mut self, $key: Name) -> Result<(), C::Error> {
                Err(ser::Error::custom($key))
            })?)*

            fn end(self) -> Result<C::Ok, C::Error> {
                self.inner.end()
            }
        }
    )*};
}

parts! {
    SerializeSeq: serialize_element() with add;
    SerializeMap: serialize_key(), serialize_value() with add;
    SerializeTuple: serialize_element() with mix;
    SerializeTupleStruct: serialize_field() with mix;
    SerializeTupleVariant: serialize_field() with mix;
    SerializeStruct: serialize_field(key) with mix;
    SerializeStructVariant: serialize_field(key) with mix;
}
