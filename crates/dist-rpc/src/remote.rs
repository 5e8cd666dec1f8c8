//! References to values that live on other ranks.

use std::fmt;
use std::marker::PhantomData;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::client::encode_typed;
use crate::link::Outgoing;
use crate::link::wire::Action;
use crate::runtime::{Call, Core};
use crate::typed::codec;
use crate::{Callee, Function, Method, PendingCall, Result};

/// A value that lives on its owner, made by [`Callee::create`].
///
/// It is freed once this reference and its clones are dropped and the calls on it have ended, or when this rank's
/// agent stops or its process dies. A reference belongs to the rank that made it and cannot be sent.
pub struct RemoteRef<T> {
    owner: Callee,
    number: u64,
    lease: Arc<dyn Send + Sync>,
    value: PhantomData<fn() -> T>,
}

/// Frees a value when dropped. Each call on the value holds it until answered, so a release overtakes none of them.
struct Lease {
    core: Arc<Core>,
    owner: usize,
    number: u64,
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (name, action, timeout) = ("", Action::Release, Duration::MAX);
        let call = Call {
            callee: self.owner,
            name,
            action,
            types: 0,
            timeout,
            site: Location::caller(),
            object: self.number,
            keep: None,
        };
        // It fails only if one of the two agents is gone, which frees the value too.
        let _ = self.core.start_call(&call, Vec::new().into());
    }
}

impl Callee {
    /// Calls a function, waits for it, and leaves its result on the callee.
    #[track_caller]
    pub fn create<A: Serialize, T>(&self, function: Function<A, T>, args: &A) -> Result<RemoteRef<T>> {
        RemoteRef::create(self, function, encode_typed(&self.core, args)?)
    }
}

impl<T> RemoteRef<T> {
    #[track_caller]
    fn create<A>(owner: &Callee, function: Function<A, T>, args: Outgoing<'_>) -> Result<Self> {
        // The holder picks the number, so that it can free a value that was made after it stopped waiting.
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);
        let number = NEXT_NUMBER.fetch_add(1, Ordering::Relaxed);
        let lease = Arc::new(Lease { core: Arc::clone(&owner.core), owner: owner.rank, number });
        let made = Self { owner: owner.clone(), number, lease, value: PhantomData };
        owner.core.call(&made.describe(function.name, Action::Create, Function::<A, T>::digest()), args)?;
        Ok(made)
    }

    /// The rank that the value lives on.
    pub fn owner(&self) -> usize {
        self.owner.rank
    }

    /// A reference to the same value that gives each call this much time. At first it has that of its [`Callee`].
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { owner: self.owner.clone().with_timeout(timeout), ..self.clone() }
    }

    /// Calls a method on the value and waits for its result.
    #[track_caller]
    pub fn call<A: Serialize, R: Serialize + DeserializeOwned>(&self, method: Method<T, A, R>, args: &A) -> Result<R> {
        let call = self.describe(method.name, Action::Method, Method::<T, A, R>::digest());
        self.owner.exchange(&call, encode_typed(&self.owner.core, args)?, codec::decode)
    }

    /// Calls a method on the value without waiting for its result.
    #[track_caller]
    pub fn start<A: Serialize, R: Serialize + DeserializeOwned>(
        &self,
        method: Method<T, A, R>,
        args: &A,
    ) -> PendingCall<R> {
        let call = self.describe(method.name, Action::Method, Method::<T, A, R>::digest());
        self.owner.launch(&call, encode_typed(&self.owner.core, args), codec::decode)
    }

    /// A copy of the value as it is now. This fails if its function was registered as a constructor.
    #[track_caller]
    pub fn fetch(&self) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
    {
        self.owner.exchange(&self.describe("fetch", Action::Fetch, 0), Vec::new().into(), codec::decode)
    }

    #[track_caller]
    fn describe<'a>(&'a self, name: &'a str, action: Action, types: u64) -> Call<'a> {
        let Callee { rank: callee, timeout, .. } = self.owner;
        Call {
            callee,
            name,
            action,
            types,
            timeout,
            site: Location::caller(),
            object: self.number,
            keep: Some(&self.lease),
        }
    }
}

impl<T> Clone for RemoteRef<T> {
    fn clone(&self) -> Self {
        Self { owner: self.owner.clone(), number: self.number, lease: Arc::clone(&self.lease), value: PhantomData }
    }
}

impl<T> fmt::Debug for RemoteRef<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteRef").field("owner", &self.owner.rank).field("number", &self.number).finish()
    }
}
