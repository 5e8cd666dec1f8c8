//! Lets whichever thread drives a link read a blocked caller's arguments, or a blocked handler's reply, in place.
#![allow(unsafe_code)]

use std::sync::Arc;

use parking_lot::RwLock;

/// Borrowed bytes that can be read until their owner takes them back.
#[derive(Debug, Clone)]
pub(crate) struct Loan {
    bytes: Arc<RwLock<Option<Borrowed>>>,
    len: usize,
}

#[derive(Debug)]
struct Borrowed(*const [u8]);

// SAFETY: it stands for a `&[u8]`, which any thread may read.
unsafe impl Send for Borrowed {}
// SAFETY: as above.
unsafe impl Sync for Borrowed {}

/// Runs `during` with a loan of `bytes`, and takes them back when it returns or unwinds.
pub(crate) fn lend<T>(bytes: &[u8], during: impl FnOnce(Loan) -> T) -> T {
    struct TakeBack(Loan);
    impl Drop for TakeBack {
        fn drop(&mut self) {
            *self.0.bytes.write() = None;
        }
    }
    let lender = TakeBack(Loan { bytes: Arc::new(RwLock::new(Some(Borrowed(bytes)))), len: bytes.len() });
    during(lender.0.clone())
}

impl Loan {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Whether anything holds it but its lender and one more.
    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.bytes) > 2
    }

    /// Reads the bytes, or gives `None` once they are taken back.
    pub(crate) fn read<T>(&self, read: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let lent = self.bytes.read();
        // SAFETY: `lend` holds the borrow until it has cleared the pointer, which it cannot do while we hold the lock.
        lent.as_ref().map(|bytes| read(unsafe { &*bytes.0 }))
    }
}
