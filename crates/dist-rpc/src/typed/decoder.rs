//! postcard's decoder, with the sequences that lie beside the body put back in.

use postcard::de_flavors::Flavor;
use postcard::{Error, Result};
use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, IntoDeserializer, Visitor};

use super::numbers::{ATTACHED, visit_attached};

/// postcard reads the single values. It would hand nested ones its own decoder, so all that nests is read here.
pub(super) struct Decoder<'de, F: Flavor<'de>>(pub(super) postcard::Deserializer<'de, F>);

type Name = &'static str;

macro_rules! single {
    ($($method:ident)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            self.0.$method(visitor)
        }
    )*};
}

impl<'de, F: Flavor<'de> + 'de> Deserializer<'de> for &mut Decoder<'de, F> {
    type Error = Error;

    single!(deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128 deserialize_bool);
    single!(deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128 deserialize_char);
    single!(deserialize_f32 deserialize_f64 deserialize_str deserialize_string deserialize_bytes deserialize_byte_buf);
    single!(deserialize_unit deserialize_any deserialize_identifier deserialize_ignored_any);

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if bool::deserialize(&mut self.0)? { visitor.visit_some(self) } else { visitor.visit_none() }
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: Name, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: Name, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match usize::deserialize(&mut self.0)? {
            len @ ATTACHED.. => visit_attached(len - ATTACHED, visitor),
            len => self.deserialize_tuple(len, visitor),
        }
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(Items(self, len))
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(self, _: Name, len: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: Name, fields: &'static [Name], visitor: V) -> Result<V::Value> {
        self.deserialize_tuple(fields.len(), visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let len = usize::deserialize(&mut self.0)?;
        visitor.visit_map(Items(self, len))
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: Name, _: &'static [Name], visitor: V) -> Result<V::Value> {
        visitor.visit_enum(self)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// With how many are left.
struct Items<'a, 'de, F: Flavor<'de>>(&'a mut Decoder<'de, F>, usize);

/// A peer's length must not size an allocation.
const LARGEST_HINT: usize = 4096;

impl<'de, F: Flavor<'de> + 'de> de::SeqAccess<'de> for Items<'_, 'de, F> {
    type Error = Error;

    #[inline]
    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>> {
        let Some(left) = self.1.checked_sub(1) else { return Ok(None) };
        self.1 = left;
        seed.deserialize(&mut *self.0).map(Some)
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.1).filter(|len| *len <= LARGEST_HINT)
    }
}

impl<'de, F: Flavor<'de> + 'de> de::MapAccess<'de> for Items<'_, 'de, F> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value> {
        seed.deserialize(&mut *self.0)
    }
}

impl<'de, F: Flavor<'de> + 'de> de::EnumAccess<'de> for &mut Decoder<'de, F> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<V: DeserializeSeed<'de>>(self, seed: V) -> Result<(V::Value, Self)> {
        Ok((seed.deserialize(u32::deserialize(&mut self.0)?.into_deserializer())?, self))
    }
}

impl<'de, F: Flavor<'de> + 'de> de::VariantAccess<'de> for &mut Decoder<'de, F> {
    type Error = Error;

    fn unit_variant(self) -> Result<()> {
        Ok(())
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_tuple(len, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: &'static [Name], visitor: V) -> Result<V::Value> {
        self.deserialize_tuple(fields.len(), visitor)
    }
}
