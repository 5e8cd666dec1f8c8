//! Finding the values that CBOR would change. It writes `None` and `()` as one null, and `Some(x)` as `x`.

use serde::de::value::Error;
use serde::ser::{self, Error as _, Serialize, Serializer};

pub(super) fn check<V: Serialize + ?Sized>(value: &V) -> Result<(), Error> {
    value.serialize(Check { is_in_some: false })
}

/// A serializer that writes nothing.
struct Check {
    /// Nothing would be written between a `Some` and this value.
    is_in_some: bool,
}

macro_rules! scalars {
    ($($method:ident($($type:ty),*)),* $(,)?) => {$(
        fn $method(self, $(_: $type),*) -> Result<(), Error> {
            Ok(())
        }
    )*};
}

macro_rules! containers {
    ($($part:ident = $method:ident($($type:ty),*)),* $(,)?) => {$(
        type $part = Self;

        fn $method(self, $(_: $type),*) -> Result<Self, Error> {
            Ok(self)
        }
    )*};
}

impl Serializer for Check {
    type Ok = ();
    type Error = Error;

    scalars! {
        serialize_bool(bool), serialize_char(char), serialize_str(&str), serialize_bytes(&[u8]),
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64), serialize_i128(i128),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64), serialize_u128(u128),
        serialize_f32(f32), serialize_f64(f64), serialize_unit_variant(&'static str, u32, &'static str),
    }

    containers! {
        SerializeSeq = serialize_seq(Option<usize>),
        SerializeMap = serialize_map(Option<usize>),
        SerializeTuple = serialize_tuple(usize),
        SerializeStruct = serialize_struct(&'static str, usize),
        SerializeTupleStruct = serialize_tuple_struct(&'static str, usize),
        SerializeTupleVariant = serialize_tuple_variant(&'static str, u32, &'static str, usize),
        SerializeStructVariant = serialize_struct_variant(&'static str, u32, &'static str, usize),
    }

    fn serialize_none(self) -> Result<(), Error> {
        match self.is_in_some {
            true => Err(Error::custom(
                "it holds a `Some` of `None` or of a unit, which would arrive as `None`; use an enum",
            )),
            false => Ok(()),
        }
    }

    fn serialize_unit(self) -> Result<(), Error> {
        self.serialize_none()
    }

    fn serialize_unit_struct(self, _: &'static str) -> Result<(), Error> {
        self.serialize_none()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<(), Error> {
        value.serialize(Self { is_in_some: true })
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Result<(), Error> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        _: &'static str,
        value: &T,
    ) -> Result<(), Error> {
        check(value)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

macro_rules! parts {
    ($($part:ident { $($method:ident($($key:ty)?)),* }),* $(,)?) => {$(
        impl ser::$part for Check {
            type Ok = ();
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $(_: $key,)? value: &T) -> Result<(), Error> {
                check(value)
            })*

            fn end(self) -> Result<(), Error> {
                Ok(())
            }
        }
    )*};
}

parts! {
    SerializeSeq { serialize_element() },
    SerializeMap { serialize_key(), serialize_value() },
    SerializeTuple { serialize_element() },
    SerializeStruct { serialize_field(&'static str) },
    SerializeTupleStruct { serialize_field() },
    SerializeTupleVariant { serialize_field() },
    SerializeStructVariant { serialize_field(&'static str) },
}
