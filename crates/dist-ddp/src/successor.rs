//! The communicator that has replaced a trainer's first, for the samplers and layers that the user has given that one.
//!
//! They lie in the user's code, where the trainer cannot reach them. With the first ranks' numbers, a sampler would skip
//! examples in silence.

use std::cell::RefCell;
use std::sync::Arc;

use dist_collectives::Communicator;

thread_local! {
    /// The first communicator and the current one, while a trainer's work runs.
    static PAIR: RefCell<Option<(Communicator, Communicator)>> = const { RefCell::new(None) };
}

/// Runs `work`, in which `now` stands for `first`.
pub(crate) fn during<R>(first: &Communicator, now: Communicator, work: impl FnOnce() -> R) -> R {
    struct Restore(Option<(Communicator, Communicator)>);
    impl Drop for Restore {
        fn drop(&mut self) {
            PAIR.set(self.0.take());
        }
    }
    let _restore = Restore(PAIR.replace(Some((first.clone(), now))));
    work()
}

/// What stands for `comm`: outside a trainer's work, `comm` itself.
pub(crate) fn of(comm: &Communicator) -> Communicator {
    PAIR.with_borrow(|pair| match pair {
        Some((first, now)) if Arc::ptr_eq(first.backend(), comm.backend()) => now.clone(),
        _ => comm.clone(),
    })
}
