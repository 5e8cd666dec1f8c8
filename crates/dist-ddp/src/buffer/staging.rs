//! The buffer into which a rank packs what it is about to send.

use dist_collectives::{Communicator, ElementType};
use parking_lot::Mutex;

use super::Heap;
use crate::Result;

/// A larger one would be too much memory to keep between transfers.
const MOST_BYTES: usize = 64 << 20;

/// Memory from `alloc`, which the ranks of a host read in place. It is kept, and serves one transfer at a time.
#[derive(Default)]
pub struct Staging(Mutex<Option<(Heap, usize)>>);

impl Staging {
    /// Room for `len` elements, which hold whatever was there. `None` if it would be of no use.
    pub(super) fn room(&self, comm: &Communicator, element_type: ElementType, len: usize) -> Result<Option<Heap>> {
        let (bytes, mut kept) = (len * element_type.size(), self.0.lock());
        if kept.as_ref().is_none_or(|(_, room)| *room < bytes) {
            if bytes > MOST_BYTES || !comm.backend().group().shares_memory() {
                return Ok(None);
            }
            *kept = None;
            *kept = Some((Heap::new(comm.alloc::<u8>(bytes)?), bytes));
        }
        Ok(kept.as_ref().map(|(heap, _)| heap.clone()))
    }
}
