//! Which thread has asynchronous calls outstanding on a communicator.
//!
//! Calls that two threads make side by side can pair up differently on each rank, and no signature tells them apart. So
//! a call claims the communicator for its thread until its result is taken, as a blocking call does until it returns.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ThreadId};

use parking_lot::Mutex;

use crate::{CollectiveError, Result};

#[derive(Default)]
pub(super) struct Claims {
    /// Each [`Claim`] is another reference to it.
    contested: Arc<AtomicBool>,
    /// Whose the claims are, if there are any.
    owner: Mutex<Option<ThreadId>>,
}

#[derive(Clone)]
pub(super) struct Claim {
    contested: Arc<AtomicBool>,
}

impl Claims {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        Arc::strong_count(&self.contested) == 1
    }

    /// Adds a claim for this thread. If another thread has any, this fails and spoils those too: they came first here,
    /// but may have come second on another rank.
    pub(super) fn add(&self) -> Result<Claim> {
        let (mut owner, caller) = (self.owner.lock(), Some(thread::current().id()));
        if self.is_empty() {
            *owner = caller;
            self.contested.store(false, Ordering::Relaxed);
        } else if *owner != caller {
            self.contested.store(true, Ordering::Relaxed);
            return Err(CollectiveError::ConcurrentUse);
        }
        Ok(Claim { contested: Arc::clone(&self.contested) })
    }
}

impl Claim {
    /// Ends the claim, and fails if another thread made a call meanwhile.
    pub(super) fn release(self) -> Result<()> {
        if self.contested.load(Ordering::Relaxed) { Err(CollectiveError::ConcurrentUse) } else { Ok(()) }
    }
}
