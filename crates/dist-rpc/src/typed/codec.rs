//! A typed value on the wire: the digest of its shape, then its postcard encoding, with large buffers beside them.

use std::cell::Cell;

use postcard::ser_flavors::Size;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::buffer::{measure_attached, with_attached};
use super::decoder::Decoder;
use super::depth_limit::DepthLimit;
use super::shape::Shaped;
use crate::link::{Body, Outgoing, Payload};

/// Why a value cannot be sent.
#[derive(Debug, PartialEq)]
pub(crate) enum Unsendable {
    TooLarge { size: usize },
    Unserializable(String),
}

pub(crate) fn encode(value: &impl Serialize, max_bytes: usize) -> Result<Outgoing<'static>, Unsendable> {
    let unserializable = |error| Unsendable::Unserializable(explain(error));
    // Measuring first refuses a value that is too large before anything is allocated for it.
    let (len, attached) = measure_attached(|| postcard::serialize_with_flavor(&Shaped::new(value), Size::default()));
    let len = SHAPE_BYTES + len.map_err(unserializable)?;
    let size = len + attached;
    if size > max_bytes {
        return Err(Unsendable::TooLarge { size });
    }
    let mut body = Vec::with_capacity(len);
    body.extend([0; SHAPE_BYTES]);
    let value = Shaped::new(value);
    let (body, buffers) = with_attached(Vec::new(), || postcard::to_extend(&value, body));
    let mut body = body.map_err(unserializable)?;
    body[..SHAPE_BYTES].copy_from_slice(&value.shape().to_le_bytes());
    Ok(Outgoing { body: Body::Owned(body), buffers })
}

pub(crate) fn decode<T: Serialize + DeserializeOwned>(payload: Payload) -> Result<T, String> {
    let Payload { body, mut buffers } = payload;
    let (shape, encoded) = body.split_first_chunk::<SHAPE_BYTES>().ok_or("it is too short for a typed value")?;
    buffers.reverse();
    let too_deep = Cell::new(false);
    let mut reader = Decoder(postcard::Deserializer::from_flavor(DepthLimit::new(encoded, &too_deep)));
    let (decoded, unused) = with_attached(buffers, || T::deserialize(&mut reader));
    if too_deep.get() {
        return Err("it is nested too deeply".to_owned());
    }
    let (value, rest) = (decoded.map_err(explain)?, reader.0.finalize().map_err(explain)?);
    let shaped = Shaped::new(&value);
    let measured: postcard::Result<usize> = postcard::serialize_with_flavor(&shaped, Size::default());
    if measured.is_ok() && shaped.shape().to_le_bytes() == *shape && rest.is_empty() && unused.is_empty() {
        Ok(value)
    } else {
        Err("its fields or their types are not those that were sent".to_owned())
    }
}

fn explain(error: postcard::Error) -> String {
    match error {
        postcard::Error::WontImplement | postcard::Error::SerializeSeqLengthUnknown => {
            "the type needs a format that describes itself, as `untagged` and `flatten` do".to_owned()
        }
        postcard::Error::SerdeSerCustom => {
            "its `Serialize` gave an error, or left a field out as `skip_serializing_if` does".to_owned()
        }
        other => other.to_string(),
    }
}

const SHAPE_BYTES: usize = size_of::<u64>();
