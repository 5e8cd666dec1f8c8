//! Which of the user's calls a thread is in, for the report of a deadlock.

use std::cell::Cell;
use std::marker::PhantomData;
use std::panic::Location;

thread_local! {
    static CURRENT: Cell<Option<CallSite>> = const { Cell::new(None) };
}

/// A call of the user's into a library that communicates for it. A deadlock inside is then reported with that call's
/// name and the user's line, and not with the library's.
///
/// ```
/// #[track_caller]
/// pub fn save(group: &dist_engine::Group) -> dist_core::error::Result<()> {
///     let _call = dist_engine::CallSite::enter("save");
///     group.barrier()
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct CallSite {
    pub name: &'static str,
    pub location: &'static Location<'static>,
}

impl CallSite {
    /// Names this thread's calls until the scope is dropped, unless an outer scope does.
    #[track_caller]
    pub fn enter(name: &'static str) -> CallScope {
        Self::new(name).resume()
    }

    /// A call that is made here, and communicates later or only in part. See [`resume`](Self::resume).
    #[track_caller]
    pub fn new(name: &'static str) -> Self {
        Self { name, location: Location::caller() }
    }

    /// Sets the outer scopes aside until this one is dropped, for user's code that a library runs.
    pub fn clear() -> CallScope {
        CallScope { outer: CURRENT.take(), thread: PhantomData }
    }

    /// The call that this thread is in.
    pub fn current() -> Option<Self> {
        CURRENT.get()
    }

    /// Like [`enter`](Self::enter), at a later time or on another thread.
    pub fn resume(self) -> CallScope {
        let outer = CURRENT.get();
        CURRENT.set(outer.or(Some(self)));
        CallScope { outer, thread: PhantomData }
    }
}

/// See [`CallSite::enter`].
#[derive(Debug)]
#[must_use = "the name holds only while this lives"]
pub struct CallScope {
    outer: Option<CallSite>,
    thread: PhantomData<*const ()>,
}

impl Drop for CallScope {
    fn drop(&mut self) {
        CURRENT.set(self.outer);
    }
}
