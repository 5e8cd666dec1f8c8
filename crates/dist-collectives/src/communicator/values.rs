//! Collectives of serde values. They travel as CBOR, which describes itself, so untagged enums and flattened
//! structs work too.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Communicator;
use crate::kernel::Kernel;
use crate::memory::Buffers;
use crate::plan::Task;
use crate::signature::{Form, Request, digest};
use crate::{CollectiveError, ElementType, Operation, Result};

impl Communicator {
    /// Replaces `value` on every rank with that of `root`.
    ///
    /// Values travel as CBOR which, like JSON, has one null: `Some(None)` and `Some(())` arrive as `None`. Ranks compare the
    /// name of `V`, without module paths, as they do an element type.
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

    fn encode<V: Serialize>(&self, value: &V) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        match ciborium::into_writer(value, &mut bytes) {
            Ok(()) => Ok(bytes),
            Err(error) => Err(self.refuse(self.invalid_value(self.rank(), &error))),
        }
    }

    fn decode<V: DeserializeOwned>(&self, bytes: &[u8], sender: usize) -> Result<V> {
        ciborium::from_reader(bytes).map_err(|error| self.invalid_value(sender, &error))
    }

    fn invalid_value(&self, rank: usize, error: &dyn std::fmt::Display) -> CollectiveError {
        CollectiveError::InvalidValue { rank: self.backend().group().job_rank(rank), reason: error.to_string() }
    }
}

fn request<V>(operation: Operation) -> Request<'static> {
    // Module paths differ between programs and between compilers.
    let words = std::any::type_name::<V>().split_inclusive(['<', '(', '[', ' ', '&']);
    let name = words.flat_map(|word| word.rsplit("::").next().unwrap_or(word).bytes());
    Request { form: Form::Value, shape: digest(name.map(usize::from)), ..Request::new(operation, ElementType::U8, 0) }
}
