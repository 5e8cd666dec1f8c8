//! The calling side of an agent.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use dist_core::process::clock;
use serde::Serialize;

use crate::link::Outgoing;
use crate::link::wire::Action;
use crate::pending::decode_result;
use crate::runtime::{Call, Core};
use crate::typed::codec::{self, Unsendable};
use crate::typed::function::Decode;
use crate::{PendingCall, Procedure, Result, RpcError};

/// Makes calls through an agent without keeping it alive. This is what a handler holds to call back.
///
/// Once the agent has stopped, calls fail with [`RpcError::Stopped`].
#[derive(Clone)]
pub struct RpcClient {
    pub(crate) core: Arc<Core>,
}

impl RpcClient {
    /// This rank, in the agent's group.
    pub fn rank(&self) -> usize {
        self.core.rank()
    }

    /// The number of ranks in the agent's group.
    pub fn world_size(&self) -> usize {
        self.core.size()
    }

    /// Addresses one rank, which may be this one.
    pub fn to(&self, rank: usize) -> Callee {
        Callee { core: Arc::clone(&self.core), rank, timeout: self.core.timeout }
    }

    /// Addresses several ranks with each call.
    pub fn to_all(&self, ranks: impl IntoIterator<Item = usize>) -> Callees {
        Callees { client: self.clone(), ranks: ranks.into_iter().collect(), timeout: self.core.timeout }
    }
}

/// One rank to call, and the time that each call may take. It can be kept, and shared among threads.
///
/// Outside a handler, a call first waits for room in this rank's window, within its timeout. All but
/// [`call_async`](Self::call_async) block for that.
#[derive(Clone)]
#[must_use]
pub struct Callee {
    pub(crate) core: Arc<Core>,
    pub(crate) rank: usize,
    pub(crate) timeout: Duration,
}

impl Callee {
    /// Gives each call this much time, in place of the agent's default.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Makes a call and waits for its result.
    #[track_caller]
    pub fn call<P: Procedure>(&self, function: P, args: &P::Args) -> Result<P::Output> {
        let args = encode_args(&self.core, &function, args)?;
        self.exchange(&self.describe(&function, Action::Call), args, P::CODEC.decode_result)
    }

    /// Makes a call without waiting for its result.
    #[track_caller]
    pub fn start<P: Procedure>(&self, function: P, args: &P::Args) -> PendingCall<P::Output> {
        let args = encode_args(&self.core, &function, args);
        self.launch(&self.describe(&function, Action::Call), args, P::CODEC.decode_result)
    }

    /// Makes a call from `async` code. It never blocks: while the window is full, the call waits in its future.
    ///
    /// Dropping the future cancels the call.
    #[track_caller]
    pub fn call_async<P: Procedure>(&self, function: P, args: &P::Args) -> PendingCall<P::Output> {
        let call = self.describe(&function, Action::Call);
        let sent = encode_args(&self.core, &function, args).and_then(|args| self.core.queue_call(&call, args));
        PendingCall::new(&self.core, call.name, sent, P::CODEC.decode_result).cancel_on_drop()
    }

    /// Makes a one-way call. `Ok` means only that it is on its way; a later failure is logged as a warning.
    ///
    /// It still leaves if the agent is dropped or the process exits, which then waits for that.
    #[track_caller]
    pub fn notify<P: Procedure>(&self, function: P, args: &P::Args) -> Result<()> {
        let args = encode_args(&self.core, &function, args)?;
        self.core.start_call(&self.describe(&function, Action::OneWay), args).map(drop)
    }

    #[track_caller]
    pub(crate) fn describe<'a, P: Procedure>(&self, function: &'a P, action: Action) -> Call<'a> {
        let (name, types) = (function.name(), (P::CODEC.digest)());
        Call {
            callee: self.rank,
            name,
            action,
            types,
            timeout: self.timeout,
            site: Location::caller(),
            object: 0,
            keep: None,
        }
    }

    pub(crate) fn exchange<T>(&self, call: &Call<'_>, args: Outgoing<'_>, decode: Decode<T>) -> Result<T> {
        decode_result(&self.core, self.rank, call.name, self.core.call(call, args)?, decode)
    }

    pub(crate) fn launch<T>(&self, call: &Call<'_>, args: Result<Outgoing<'_>>, decode: Decode<T>) -> PendingCall<T> {
        PendingCall::new(&self.core, call.name, args.and_then(|args| self.core.start_call(call, args)), decode)
    }
}

/// Several ranks to call alike. The arguments are encoded once, and each rank has its own result, in the ranks' order.
#[derive(Debug, Clone)]
#[must_use]
pub struct Callees {
    client: RpcClient,
    ranks: Vec<usize>,
    timeout: Duration,
}

impl Callees {
    /// Gives each call this much time, in place of the agent's default.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Makes the calls, all at once, and waits for their results.
    #[must_use = "each result tells whether a call succeeded"]
    #[track_caller]
    pub fn call<P: Procedure>(&self, function: P, args: &P::Args) -> Vec<Result<P::Output>> {
        self.start(function, args).into_iter().map(PendingCall::wait).collect()
    }

    /// Makes the calls without waiting for their results.
    #[must_use = "each result tells whether a call succeeded"]
    #[track_caller]
    pub fn start<P: Procedure>(&self, function: P, args: &P::Args) -> Vec<PendingCall<P::Output>> {
        self.each(&function, args, Action::Call, |callee, call, args| callee.launch(call, args, P::CODEC.decode_result))
    }

    /// Makes one-way calls, and tells for each whether it is on its way.
    #[must_use = "each result tells whether a call was sent"]
    #[track_caller]
    pub fn notify<P: Procedure>(&self, function: P, args: &P::Args) -> Vec<Result<()>> {
        self.each(&function, args, Action::OneWay, |callee, call, args| callee.core.start_call(call, args?).map(drop))
    }

    #[track_caller]
    fn each<P: Procedure, T>(
        &self,
        function: &P,
        args: &P::Args,
        action: Action,
        send: impl Fn(&Callee, &Call<'_>, Result<Outgoing<'_>>) -> T,
    ) -> Vec<T> {
        let args = encode_args(&self.client.core, function, args).map(Outgoing::share);
        let (started, bytes) = (clock::now(), args.as_ref().map_or(0, Outgoing::len));
        // Ranks whose windows are full come last, and all share one deadline.
        let mut order: Vec<_> = self.ranks.iter().copied().enumerate().collect();
        self.client.core.update(|state| order.sort_by_cached_key(|&(_, rank)| !state.calls.has_room(rank, bytes)));
        let site = Location::caller();
        let call = |(index, rank)| {
            let callee = self.client.to(rank).with_timeout(self.timeout.saturating_sub(clock::since(started)));
            (index, send(&callee, &Call { site, ..callee.describe(function, action) }, args.clone()))
        };
        let mut sent: Vec<_> = order.into_iter().map(call).collect();
        sent.sort_by_key(|&(index, _)| index);
        sent.into_iter().map(|(_, sent)| sent).collect()
    }
}

fn encode_args<'a, P: Procedure>(core: &Core, _: &P, args: &'a P::Args) -> Result<Outgoing<'a>> {
    let args = (P::CODEC.encode_args)(args, core.options.max_message_bytes).map_err(|why| refuse(core, why))?;
    core.check_size(args.len()).map(|()| args)
}

pub(crate) fn encode_typed(core: &Core, args: &impl Serialize) -> Result<Outgoing<'static>> {
    codec::encode(args, core.options.max_message_bytes).map_err(|why| refuse(core, why))
}

fn refuse(core: &Core, why: Unsendable) -> RpcError {
    match why {
        Unsendable::TooLarge { size } => core.too_large(size),
        Unsendable::Unserializable(reason) => {
            RpcError::InvalidArgument { reason: format!("the arguments cannot be serialized: {reason}") }
        }
    }
}

impl fmt::Debug for RpcClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RpcClient").field("rank", &self.rank()).field("world_size", &self.world_size()).finish()
    }
}

impl fmt::Debug for Callee {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Callee").field("rank", &self.rank).field("timeout", &self.timeout).finish()
    }
}
