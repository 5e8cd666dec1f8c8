//! One rank's end of RPC.

use std::mem::take;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use dist_core::process::clock;
use dist_transport::Backend;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::link::wire::{Action, Status};
use crate::runtime::Core;
use crate::state::{Answer, Handler, Invocation, Object};
use crate::typed::codec;
use crate::typed::function::{Decode, answer_with};
use crate::{
    CallContext, Callee, Callees, Function, HandlerTask, Method, PendingCall, Procedure, Responder, Result, RpcClient,
    RpcOptions,
};

/// Serves this rank's functions in the background, and calls those of any rank. Any number of threads may share it.
///
/// Each rank of the backend's group makes one. Several agents on one backend pair up by the order of their creation.
///
/// Dropping it stops it alone, once what it has sent has left. Other ranks' calls to it then fail: see
/// [`shutdown`](Self::shutdown).
#[derive(Debug)]
pub struct RpcAgent {
    client: RpcClient,
}

impl RpcAgent {
    /// Starts an agent with the default options.
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        Self::with_options(backend, RpcOptions::default())
    }

    /// Starts an agent.
    pub fn with_options(backend: Arc<dyn Backend>, options: RpcOptions) -> Self {
        Self { client: RpcClient { core: Core::start(backend.group().clone(), options) } }
    }

    /// This rank, in the backend's group, or its job rank if the agent is [elastic](RpcOptions::elastic).
    pub fn rank(&self) -> usize {
        self.client.rank()
    }

    /// The number of ranks in the backend's group, or of the job ranks given so far if the agent is elastic.
    pub fn world_size(&self) -> usize {
        self.client.world_size()
    }

    /// Serves a function of plain bytes. Like the other kinds, it replaces any earlier function of its name.
    pub fn register(&self, name: &str, handler: impl Fn(&[u8]) -> Result<Vec<u8>, String> + Send + Sync + 'static) {
        self.install(name, 0, (<&str>::CODEC.describe)(), move |call| {
            Some(handler(&call.args.body).map_or_else(Answer::failed, |result| Answer::send(result.into())))
        });
    }

    /// Serves a typed function. A caller gets its result, or with [`Callee::create`] a reference to it.
    pub fn register_typed<A, R>(
        &self,
        function: Function<A, R>,
        handler: impl Fn(A) -> Result<R, String> + Send + Sync + 'static,
    ) where
        A: Serialize + DeserializeOwned + 'static,
        R: Serialize + DeserializeOwned + Send + Sync + 'static,
    {
        self.install(function.name, Function::<A, R>::digest(), Function::<A, R>::describe(), move |mut call| {
            let result = decode_args(&mut call, codec::decode).and_then(|args| handler(args).map_err(Answer::failed));
            Some(result.map_or_else(|error| error, |result| (Function::<A, R>::CODEC.answer)(result, call.wants)))
        });
    }

    /// Serves a function, typed or of plain bytes, that replies later through a [`Responder`]: after a batch, say.
    pub fn register_deferred<P: Procedure>(
        &self,
        function: P,
        handler: impl Fn(P::Input, Responder<P::Output>) + Send + Sync + 'static,
    ) {
        let (decode, answer, is_plain) = (P::CODEC.decode_args, P::CODEC.answer, (P::CODEC.digest)() == 0);
        self.install(function.name(), (P::CODEC.digest)(), (P::CODEC.describe)(), move |mut call| {
            let context = CallContext::current()?;
            let args = decode_args(&mut call, decode);
            args.map(|args| {
                handler(args, Responder { reply_handle: (call.defer)(), context, wants: call.wants, is_plain, answer })
            })
            .err()
        });
    }

    /// Serves a function, typed or of plain bytes, whose handler is `async`. `spawn` hands each call to a runtime, as
    /// `move |task| drop(tokio_handle.spawn(task))` does.
    ///
    /// At most [`pool_size`](RpcOptions::pool_size) handlers of any kind are under way, not counting those that await
    /// calls of their own. One whose call is cancelled or times out is dropped.
    pub fn register_async<P: Procedure, F: Future<Output = Result<P::Output, String>> + Send + 'static>(
        &self,
        function: P,
        spawn: impl Fn(HandlerTask) + Send + Sync + 'static,
        handler: impl Fn(P::Input) -> F + Send + Sync + 'static,
    ) {
        let (core, decode, answer) = (Arc::downgrade(&self.client.core), P::CODEC.decode_args, P::CODEC.answer);
        self.install(function.name(), (P::CODEC.digest)(), (P::CODEC.describe)(), move |call| {
            let (core, context, wants) = (core.upgrade()?, CallContext::current()?, call.wants);
            let start = |result: F| {
                let work = async move { result.await.map_or_else(Answer::failed, |value| answer(value, wants)) };
                spawn(HandlerTask::new(core, context, (call.defer)(), work));
            };
            decode(take(call.args)).map_err(undecodable).map(&handler).map(start).err()
        });
    }

    /// Serves a function whose result cannot be serialized, and so only stays here, for [`Callee::create`].
    pub fn register_constructor<A, T>(
        &self,
        function: Function<A, T>,
        handler: impl Fn(A) -> Result<T, String> + Send + Sync + 'static,
    ) where
        A: Serialize + DeserializeOwned,
        T: Send + Sync + 'static,
    {
        self.install(function.name, Function::<A, T>::digest(), Function::<A, T>::describe(), move |mut call| {
            if call.wants.action != Action::Create {
                return Some(Answer::error(Status::TypeMismatch, "it is a constructor, to be called with `create`"));
            }
            let fetch = |_: &_, _| {
                Answer::error(Status::TypeMismatch, "the value was made by a constructor, so it cannot be fetched")
            };
            let value = decode_args(&mut call, codec::decode).and_then(|args| handler(args).map_err(Answer::failed));
            Some(value.map_or_else(|error| error, |value| Answer::keep(Object { value: Arc::new(value), fetch })))
        });
    }

    /// Serves a method of the values of type `T` that live here. Calls on one value may overlap, so it locks what it
    /// changes.
    pub fn register_method<T, A, R>(
        &self,
        method: Method<T, A, R>,
        handler: impl Fn(&T, A) -> Result<R, String> + Send + Sync + 'static,
    ) where
        T: 'static,
        A: Serialize + DeserializeOwned,
        R: Serialize,
    {
        self.install(method.name, Method::<T, A, R>::digest(), Method::<T, A, R>::describe(), move |mut call| {
            let Some(value) = call.object.and_then(|object| object.value.downcast_ref()) else {
                return Some(Answer::error(Status::TypeMismatch, "it is a method of another type of the same name"));
            };
            let result =
                decode_args(&mut call, codec::decode).and_then(|args| handler(value, args).map_err(Answer::failed));
            Some(result.map_or_else(|error| error, |result| answer_with(&result, call.wants)))
        });
    }

    fn install(
        &self,
        name: &str,
        types: u64,
        signature: String,
        run: impl Fn(Invocation<'_>) -> Option<Answer> + Send + Sync + 'static,
    ) {
        let handler = Handler { types, signature, run: Box::new(run) };
        self.client.core.update(|state| match state.stopped() {
            None => state.server.register(name, handler, clock::now(), &mut state.effects),
            Some(_) => state.effects.discard(handler),
        });
    }

    /// Calls a function of plain bytes and waits for its result.
    #[track_caller]
    pub fn rpc_sync(&self, dst_rank: usize, name: &str, args: &[u8]) -> Result<Vec<u8>> {
        self.to(dst_rank).call(name, args)
    }

    /// Calls a function of plain bytes without waiting for its result.
    ///
    /// It does wait while this rank's window at the callee is full: see [`RpcOptions::window_calls`].
    #[track_caller]
    pub fn rpc_async(&self, dst_rank: usize, name: &str, args: &[u8]) -> PendingCall {
        self.to(dst_rank).start(name, args)
    }

    /// Addresses one rank, for typed and one-way calls, remote values and timeouts.
    pub fn to(&self, rank: usize) -> Callee {
        self.client.to(rank)
    }

    /// Addresses several ranks with each call.
    pub fn to_all(&self, ranks: impl IntoIterator<Item = usize>) -> Callees {
        self.client.to_all(ranks)
    }

    /// A handle for handlers that make calls. One that held the agent itself would keep it from being dropped.
    pub fn client(&self) -> RpcClient {
        self.client.clone()
    }

    /// Starts a call whose request the program carries to `dst_rank` by itself, for
    /// [`handle_request`](Self::handle_request).
    ///
    /// The reply comes back in the usual way, to the [`PendingCall`].
    #[track_caller]
    pub fn encode_request(&self, dst_rank: usize, name: &str, args: &[u8]) -> Result<(Vec<u8>, PendingCall)> {
        let core = &self.client.core;
        let (sent, request) = core.start_carried(&self.to(dst_rank).describe(&name, Action::Call), args)?;
        Ok((request, PendingCall::new(core, name, Ok(sent), <&str>::CODEC.decode_result)))
    }

    /// Queues a request that `src_rank` made with [`encode_request`](Self::encode_request), and replies to that rank.
    ///
    /// Other bytes give [`InvalidMessage`](crate::RpcError::InvalidMessage). The function's own errors go to its
    /// caller.
    pub fn handle_request(&self, src_rank: usize, request: &[u8]) -> Result<()> {
        self.client.core.serve_carried(src_rank, request)
    }

    /// Serves until every rank has called this and no call is under way anywhere, then stops the agent. A call is
    /// under way for as long as a thread holds its [`Responder`].
    ///
    /// If a rank died or dropped its agent, the others still finish their calls, and then get an error that names it.
    /// It waits for at most the agent's [`timeout`](RpcOptions::timeout).
    #[track_caller]
    pub fn shutdown(&self) -> Result<()> {
        self.shutdown_timeout(self.client.core.timeout)
    }

    /// [`shutdown`](Self::shutdown) with its own deadline. A rank that only serves may pass `Duration::MAX`.
    ///
    /// When it passes, this rank alone stops, with a `Timeout` that names the late ones.
    #[track_caller]
    pub fn shutdown_timeout(&self, timeout: Duration) -> Result<()> {
        self.client.core.shutdown(timeout, Location::caller())
    }

    /// [`shutdown_timeout`](Self::shutdown_timeout) for `async` code. It begins at once, and goes on if it is dropped.
    #[track_caller]
    pub fn shutdown_async(&self, timeout: Duration) -> impl Future<Output = Result<()>> + Send + 'static {
        let site = Location::caller();
        self.client.core.in_background(move |core| core.shutdown(timeout, site))
    }

    /// Takes no new calls, finishes those that it has taken and made, and stops this agent alone.
    ///
    /// New calls get [`Draining`](crate::RpcError::Draining). The other ranks go on, and to their shutdown this one is
    /// no loss. So this is how a client leaves a server, and how a server ends whatever has become of its clients.
    pub fn drain(&self, timeout: Duration) -> Result<()> {
        self.client.core.drain(timeout)
    }

    /// [`drain`](Self::drain) for `async` code. It begins at once, and goes on if it is dropped.
    pub fn drain_async(&self, timeout: Duration) -> impl Future<Output = Result<()>> + Send + 'static {
        self.client.core.in_background(move |core| core.drain(timeout))
    }
}

impl Drop for RpcAgent {
    fn drop(&mut self) {
        self.client.core.leave();
    }
}

fn decode_args<A>(call: &mut Invocation<'_>, decode: Decode<A>) -> Result<A, Answer> {
    decode(take(call.args)).map_err(undecodable)
}

fn undecodable(reason: String) -> Answer {
    Answer::error(Status::TypeMismatch, format!("the arguments cannot be decoded: {reason}"))
}
