//! Everything that an agent knows, as plain state. The caller brings the time, and carries out the [`Effects`].

mod calls;
mod effects;
mod handler;
mod outcome;
mod pool;
mod queue;
mod quiescence;
mod server;
mod started;
#[cfg(test)]
mod tests;
mod trace;
mod window;

use std::collections::BTreeMap;
use std::task::Waker;
use std::time::Instant;

use crate::link::wire::{self, Action, Head, Note, Status};
use crate::link::{Event, Refusal};
use crate::{RpcError, RpcOptions};
pub(crate) use calls::{Calls, Cost, MAX_UNCOUNTED, NestedCall, NewCall, NoRoom, OneWayCalls, Site};
pub(crate) use effects::{Effects, Outbound, Unsent};
pub(crate) use handler::{Answer, Handler, Invocation, Object, Reply, Respond, Wants};
pub(crate) use outcome::Outcome;
pub(crate) use pool::{Driver, Pool, StandbyAction, WakeTarget};
pub(crate) use quiescence::Quiescence;
pub(crate) use server::{Job, Server};

pub(crate) struct State {
    pub(crate) calls: Calls,
    pub(crate) server: Server,
    pub(crate) pool: Pool,
    pub(crate) quiet: Quiescence,
    pub(crate) effects: Effects,
    /// Callers that sleep until a driver wakes them.
    pub(crate) parked: usize,
    /// The driver must look at the state again.
    pub(crate) interrupt: bool,
    /// A leader that is no longer the driver must wake.
    pub(crate) displaced: bool,
    pub(crate) was_serving: bool,
    pub(crate) shutting_down: bool,
    pub(crate) is_draining: bool,
    /// The `async` handlers that want their permits back.
    pub(crate) resuming_tasks: Vec<Waker>,
    /// The agent was dropped by one of its own threads.
    pub(crate) last_thread_closes: bool,
    /// The responders that have yet to reply or be dropped.
    pub(crate) responders: usize,
    rank: usize,
    /// By callee, those that were unanswered when the agent stopped.
    one_way: BTreeMap<usize, OneWayCalls>,
    options: RpcOptions,
    /// Counts the calls that this rank has made or received.
    pub(crate) activity: u64,
    gone: Vec<Option<RpcError>>,
    /// Why no call can be made any more.
    stopped: Option<RpcError>,
}

impl State {
    pub(crate) fn new(rank: usize, ranks: usize, options: &RpcOptions, first_id: u64, now: Instant) -> Self {
        Self {
            calls: Calls::new(rank, ranks, options, first_id),
            server: Server::new(ranks, options),
            pool: Pool::new(options, now),
            quiet: Quiescence::new(rank, ranks),
            effects: Effects::default(),
            parked: 0,
            interrupt: false,
            displaced: false,
            was_serving: false,
            shutting_down: false,
            is_draining: false,
            resuming_tasks: Vec::new(),
            last_thread_closes: false,
            responders: 0,
            rank,
            one_way: BTreeMap::new(),
            options: options.clone(),
            activity: 0,
            gone: vec![None; ranks],
            stopped: None,
        }
    }

    pub(crate) fn ranks(&self) -> usize {
        self.gone.len()
    }

    /// Makes room for the ranks that have joined, if there are any.
    pub(crate) fn grow(&mut self, ranks: usize) {
        if ranks > self.ranks() {
            self.gone.resize(ranks, None);
            self.calls.grow(ranks, &self.options);
            self.server.grow(ranks);
            self.quiet.grow(ranks, &mut self.effects);
        }
    }

    /// A caller, or a thread that polls, may hear of a joiner before the driver does.
    pub(crate) fn with_room_for(&mut self, rank: usize) -> &mut Self {
        self.grow(rank + 1);
        self
    }

    pub(crate) fn stopped(&self) -> Option<&RpcError> {
        self.stopped.as_ref()
    }

    /// Why a rank cannot be called.
    pub(crate) fn unreachable(&self, rank: usize) -> Option<&RpcError> {
        self.stopped.as_ref().or(self.gone[rank].as_ref())
    }

    /// How many threads and tasks count on a driver to wake them.
    pub(crate) fn listeners(&self) -> usize {
        self.parked + self.calls.awaited_by_tasks()
    }

    pub(crate) fn is_serving(&self) -> bool {
        self.server.len() + self.pool.handlers() > 0
    }

    /// Since when there has been a call to serve, if there is also a permit for it.
    pub(crate) fn runnable_since(&self) -> Option<Instant> {
        self.server.ready_since().filter(|_| self.pool.has_place())
    }

    pub(crate) fn next_timer(&self) -> Option<Instant> {
        self.calls.next_timer().into_iter().chain(self.server.next_timer()).min()
    }

    pub(crate) fn begin(&mut self, call: &NewCall<'_>) -> Result<u64, NoRoom> {
        self.activity += 1;
        self.calls.begin(call)
    }

    pub(crate) fn start_job(&mut self) -> Option<Job> {
        let job = self.runnable_since().and_then(|_| self.server.pop())?;
        self.pool.start_handler();
        Some(job)
    }

    pub(crate) fn keep(&mut self, holder: usize, number: u64, object: Object) {
        match self.unreachable(holder) {
            None => self.server.keep(holder, number, object, &mut self.effects),
            Some(_) => self.effects.discard(object),
        }
    }

    pub(crate) fn apply(&mut self, from: usize, event: Event, now: Instant) {
        if self.unreachable(from).is_some() {
            return;
        }
        let effects = &mut self.effects;
        match event {
            // This rank's own calls may still need it to be called back.
            Event::Message(Head::Request(request), _)
                if self.is_draining
                    && request.action != Action::Release
                    && !(request.nested && self.calls.live() > 0) =>
            {
                effects.respond(from, request.id, Status::Draining, "");
            }
            Event::Message(Head::Request(request), Ok(args)) => {
                self.activity += 1;
                self.server.accept(from, request, args, now, effects);
            }
            Event::Message(Head::Request(request), Err(refusal)) => {
                let (status, body) = match refusal {
                    Refusal::TooLarge { size } => {
                        (Status::TooLarge, wire::encode_too_large(size, self.options.max_message_bytes))
                    }
                    Refusal::OutOfMemory { size } => (Status::Overloaded, format!("no memory for {size} bytes").into()),
                    Refusal::Aborted => (Status::Skipped, Vec::new()),
                };
                effects.respond(from, request.id, status, body);
            }
            Event::Message(Head::Response { id, status }, result) => {
                let outcome = result.map_or_else(Outcome::Refused, |result| Outcome::Response(status, result));
                self.calls.answer(from, id, outcome, now, effects);
            }
            Event::Note(Note::Cancel { id }) => self.server.cancel(from, id, effects),
            Event::Note(Note::Trace(trace)) => self.follow(from, trace, now),
            Event::Note(Note::Traced { call, chain }) => self.calls.traced(call, chain),
            Event::Note(note) => {
                // No call is under way anywhere, so no handler will run and answer the responders that it has put by.
                if matches!(note, Note::Probe { last: true, .. }) && self.shutting_down {
                    self.server.drop_deferring(effects);
                }
                self.quiet.accept(from, note, now, effects);
            }
            // Not the loss of one rank, but of the job.
            Event::Gone(error @ RpcError::Transport(_)) => self.stop(error),
            Event::Gone(error) => {
                self.calls.fail(Some(from), &error, effects);
                self.server.lose(from, now, effects);
                self.quiet.lose(from, effects);
                self.gone[from] = Some(error);
            }
        }
    }

    pub(crate) fn expire(&mut self, now: Instant) {
        self.calls.expire(now, &mut self.effects);
        self.server.expire(now, &mut self.effects);
    }

    /// Takes part in a shutdown, if there is one and this rank has nothing under way.
    pub(crate) fn report_if_quiet(&mut self) {
        if self.shutting_down && self.calls.live() == 0 && !self.is_serving() {
            self.quiet.report(self.activity, self.responders > 0, &mut self.effects);
        }
    }

    /// Whether no caller waits for this rank, and it waits for no callee.
    pub(crate) fn is_drained(&self) -> bool {
        self.calls.live() == 0 && !self.is_serving() && !self.server.started.are_awaited()
    }

    /// Gives up the calls whose time is over, and tells a shutdown's coordinator whom this rank only waits for.
    pub(crate) fn sweep(&mut self, now: Instant) {
        self.calls.sweep(now, &mut self.effects);
        let is_working = self.server.len() + self.pool.running() + self.responders > 0;
        self.quiet.wait_for(if is_working { Vec::new() } else { self.calls.callees() }, &mut self.effects);
    }

    /// By callee, the one-way calls that are unanswered, or were when the agent stopped.
    pub(crate) fn take_one_way_calls(&mut self) -> BTreeMap<usize, OneWayCalls> {
        self.calls.count_one_way(&mut self.one_way);
        std::mem::take(&mut self.one_way)
    }

    /// Why a rank was lost, also once the agent has stopped.
    pub(crate) fn loss(&self, rank: usize) -> Option<&RpcError> {
        self.gone.get(rank)?.as_ref()
    }

    /// Fails all calls, and lets go of the handlers, the queue and the kept values.
    pub(crate) fn stop(&mut self, reason: RpcError) {
        let reason = self.stopped.get_or_insert(reason);
        self.calls.count_one_way(&mut self.one_way);
        // A caller that is still there hears of this as a failed call.
        let one_way = |caller| self.server.queued(caller).filter(|request| request.action == Action::OneWay).count();
        let gone = (0..self.gone.len()).filter(|&caller| self.gone[caller].is_some());
        self.effects.unserved.extend(gone.map(|caller| (caller, one_way(caller))).filter(|&(_, count)| count > 0));
        self.calls.fail(None, reason, &mut self.effects);
        let (mut started, fresh) =
            (std::mem::take(&mut self.server.started), Server::new(self.gone.len(), &self.options));
        started.cancel_all(None, &mut self.effects);
        self.effects.discard(std::mem::replace(&mut self.server, fresh));
        self.server.started = started;
        self.interrupt = true;
    }
}
