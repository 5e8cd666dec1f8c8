//! Collectives of serde values. They travel as CBOR, which describes itself, so untagged enums and flattened
//! structs work too.

use dist_core::wire::type_digest;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Communicator, nested_options};
use crate::kernel::{DefaultEnvironment, Kernel};
use crate::memory::Buffers;
use crate::plan::Task;
use crate::signature::{Form, Request};
use crate::{CollectiveError, ElementType, Operation, Result};

/// The digest of the name of a value's type, and the value as it travels.
#[doc(hidden)]
pub type EncodedValue = (u64, Vec<u8>);

impl Communicator {
    /// Replaces `value` on every rank with that of `root`.
    ///
    /// Values travel as CBOR which, like JSON, has one null. A value with `Some(None)` or `Some(())` in it would arrive
    /// changed, and is refused. Ranks compare the name of `V`, without module paths, as they do an element type.
    #[track_caller]
    pub fn broadcast_value<V: Serialize + DeserializeOwned>(&self, value: &mut V, root: usize) -> Result<()> {
        let request = Request { root, ..request::<V>(Operation::Broadcast) };
        if self.rank() == root {
            return self.broadcast_bytes(request, &mut self.encode(value)?);
        }
        let mut bytes = Vec::new();
        self.broadcast_bytes(request, &mut bytes)?;
        *value = self.decode(&bytes, root)?;
        Ok(())
    }

    /// Every rank's `value`, in rank order. They travel as in [`broadcast_value`](Self::broadcast_value).
    #[track_caller]
    pub fn all_gather_values<V: Serialize + DeserializeOwned>(&self, value: &V) -> Result<Vec<V>> {
        let mut bytes = Vec::new();
        let counts = self.all_gather_any(request::<V>(Operation::AllGather), &self.encode(value)?, &mut bytes)?;
        let mut end = 0;
        let decode = |(rank, count)| {
            end += count;
            self.decode(&bytes[end - count..end], rank)
        };
        counts.into_iter().enumerate().map(decode).collect()
    }

    #[track_caller]
    fn broadcast_bytes(&self, request: Request<'_>, bytes: &mut Vec<u8>) -> Result<()> {
        let root = request.root;
        self.call(&request, |running, kernel, _| {
            let (mut len, counting) = ([bytes.len() as u64], Kernel::moving(ElementType::U64));
            running.run(&Task::Broadcast { len: 1, root }, Buffers::in_place(&mut len), &counting)?;
            self.resize(bytes, len[0].into())?;
            running.choose_for(bytes.len(), &request);
            running.run(&Task::Broadcast { len: bytes.len(), root }, Buffers::in_place(bytes), kernel)
        })
    }

    /// For ranks that want to know whether they have one type, without a call that fails for all if they do not.
    #[doc(hidden)]
    pub fn encode_value<V: Serialize>(&self, value: &V) -> Result<EncodedValue> {
        Ok((type_digest(std::any::type_name::<V>()), self.encode(value)?))
    }

    /// Fails where a value collective of `V` would, with the value that `sender` has encoded.
    #[doc(hidden)]
    pub fn decode_value<V: DeserializeOwned>(&self, (digest, bytes): &EncodedValue, sender: usize) -> Result<V> {
        if *digest != type_digest(std::any::type_name::<V>()) {
            return Err(self.invalid_value(sender, &"its type has another name"));
        }
        self.decode(bytes, sender)
    }

    fn encode<V: Serialize>(&self, value: &V) -> Result<Vec<u8>> {
        // CBOR converts between widths of float.
        let (_environment, mut bytes) = (DefaultEnvironment::enter(), Vec::new());
        nested_options::check(value).map_err(|error| self.refuse(self.invalid_value(self.rank(), &error)))?;
        match ciborium::into_writer(value, &mut bytes) {
            Ok(()) => Ok(bytes),
            Err(error) => Err(self.refuse(self.invalid_value(self.rank(), &error))),
        }
    }

    fn decode<V: DeserializeOwned>(&self, bytes: &[u8], sender: usize) -> Result<V> {
        let _environment = DefaultEnvironment::enter();
        ciborium::from_reader(bytes).map_err(|error| self.invalid_value(sender, &error))
    }

    fn invalid_value(&self, rank: usize, error: &dyn std::fmt::Display) -> CollectiveError {
        CollectiveError::InvalidValue { rank: self.backend().group().job_rank(rank), reason: error.to_string() }
    }
}

fn request<V>(operation: Operation) -> Request<'static> {
    Request {
        form: Form::Value,
        shape: type_digest(std::any::type_name::<V>()),
        ..Request::new(operation, ElementType::U8, 0)
    }
}
