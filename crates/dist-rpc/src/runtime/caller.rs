//! Making calls, and waiting for them.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use dist_core::log::warn;
use dist_core::process::clock;
use parking_lot::MutexGuard;

use super::worker::yield_permit;
use super::{Core, Locked, Sent, Wait};
use crate::call_context::note_awaits_call;
use crate::link::wire::{self, Action, Carried, Head, MAX_NAME, Request};
use crate::link::{Body, Event, Outgoing, Payload, Refusal, lend};
use crate::options::deadline_after;
use crate::state::{Cost, Driver, MAX_UNCOUNTED, NestedCall, NewCall, NoRoom, Outcome, Site, State, Unsent};
use crate::{CallContext, Result, RpcError};

/// A call that is about to be made.
#[derive(Clone)]
pub(crate) struct Call<'a> {
    pub(crate) callee: usize,
    pub(crate) name: &'a str,
    pub(crate) action: Action,
    pub(crate) types: u64,
    pub(crate) timeout: Duration,
    pub(crate) site: Site,
    /// The number of a remote value, and what keeps it alive.
    pub(crate) object: u64,
    pub(crate) keep: Option<&'a Arc<dyn Send + Sync>>,
}

/// What a sleeping caller is woken for.
#[derive(Clone, Copy)]
enum Interest {
    Call(u64),
    Window(usize),
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Core {
    /// Makes a call and waits for it. Large borrowed arguments are sent from where they lie.
    pub(crate) fn call(self: &Arc<Self>, call: &Call<'_>, args: Outgoing<'_>) -> Result<Payload> {
        // Before anything is sent, so that an overloaded call has no effect.
        let _yielded = yield_permit()?;
        let exchange = |args: Outgoing<'_>| {
            let (sent, request) = self.begin(call, args.len(), None)?;
            let backlog = !self.try_send(call.callee, Head::Request(request), args);
            let mut wait = Wait::new(&sent, sent.started);
            let outcome = self.await_outcome(&sent, call.name, &mut wait, (sent.started, sent.deadline), backlog);
            self.conclude(&sent, call.name, outcome.unwrap_or_else(|| self.give_up(sent.id)))
        };
        match args.body {
            Body::Borrowed(bytes) if wire::is_streamed(&args) => lend(bytes, |loan| exchange(Body::Lent(loan).into())),
            _ => exchange(args),
        }
    }

    /// Makes a call without waiting for it, but for room in the window.
    pub(crate) fn start_call(self: &Arc<Self>, call: &Call<'_>, args: Outgoing<'_>) -> Result<Sent> {
        let (sent, request) = self.begin(call, args.len(), None)?;
        let head = Head::Request(request);
        if self.batches && call.callee != self.rank() && !wire::is_streamed(&args) {
            let mut state = self.state.lock();
            // The next driver sends it: this caller once it waits, or else the standby.
            if state.calls.joins_batch(call.callee, sent.started) && state.pool.driver().is_none() {
                self.links.queue(call.callee, &head, args);
                return Ok(sent);
            }
        }
        self.send(call.callee, head, args);
        Ok(sent)
    }

    /// Makes a call without waiting for anything. If its window is full, it leaves once there is room.
    pub(crate) fn queue_call(self: &Arc<Self>, call: &Call<'_>, args: Outgoing<'_>) -> Result<Sent> {
        if CallContext::current().is_some() {
            return self.start_call(call, args);
        }
        let (sent @ Sent { callee, deadline, .. }, request) = self.begin(call, args.len(), Some(Cost::Unsent))?;
        let (request, args) = (Request { name: call.name.to_owned().into(), ..request }, args.into_static());
        self.update(|state| state.calls.queue(Unsent { callee, deadline, request, args }, &mut state.effects));
        Ok(sent)
    }

    /// Makes a call whose request the program carries.
    pub(crate) fn start_carried(self: &Arc<Self>, call: &Call<'_>, args: &[u8]) -> Result<(Sent, Vec<u8>)> {
        let (sent, request) = self.begin(call, args.len(), Some(Cost::Carried))?;
        Ok((sent, Carried { caller: self.rank(), callee: call.callee, request, args }.encode()))
    }

    pub(crate) fn serve_carried(self: &Arc<Self>, from: usize, bytes: &[u8]) -> Result<()> {
        self.check_rank(from)?;
        let invalid = |reason: String| RpcError::InvalidMessage { rank: self.job_rank(from), reason };
        let Carried { caller, callee, request, args } = Carried::decode(bytes).map_err(|why| invalid(why.into()))?;
        if (caller, callee) != (from, self.rank()) {
            return Err(invalid(format!("it is a request that rank {caller} made for rank {callee}")));
        }
        let fits = self.check_size(args.len());
        let args = match fits {
            Ok(()) => Ok(Outgoing::from(Body::Borrowed(args)).into_payload()),
            Err(_) => Err(Refusal::TooLarge { size: args.len() }),
        };
        let event = Event::Message(Head::Request(request).into_owned(), args);
        self.update(|state| match state.with_room_for(from).unreachable(from) {
            Some(error) => Err(error.clone()),
            None => {
                state.apply(from, event, clock::now());
                fits
            }
        })
    }

    fn begin<'a>(self: &Arc<Self>, call: &Call<'a>, bytes: usize, cost: Option<Cost>) -> Result<(Sent, Request<'a>)> {
        let Call { callee, name, action, types, timeout, site, object, keep } = *call;
        self.group.check_process().map_err(RpcError::from_link)?;
        self.check_rank(callee)?;
        self.check_size(bytes)?;
        if name.len() > MAX_NAME {
            let reason = format!("a function's name has at most {MAX_NAME} bytes, not {}", name.len());
            return Err(RpcError::InvalidArgument { reason });
        }
        let parent = CallContext::current().map(|parent| (parent.caller, parent.id));
        let nested = parent.is_some() || action == Action::Release;
        let cost = match (cost, nested) {
            (Some(cost), _) => cost,
            (None, true) if action == Action::Release => Cost::Release,
            (None, true) => Cost::Nested,
            (None, false) => Cost::Bytes(bytes),
        };
        let started = clock::now();
        let deadline = deadline_after(started, timeout);
        let one_way = matches!(action, Action::OneWay | Action::Release).then_some(name);
        let by_handler = parent.map(|parent| NestedCall { parent, function: name, site, started });
        let new = NewCall { callee, deadline, cost, one_way, nested: by_handler.filter(|_| one_way.is_none()), keep };
        let enter = |state: &mut State| match state
            .with_room_for(callee)
            .unreachable(callee)
            .cloned()
            .map_or_else(|| Ok(state.begin(&new)), Err)
        {
            Err(error) => Some(Err(error)),
            Ok(Ok(id)) => Some(Ok(id)),
            Ok(Err(NoRoom::WindowFull)) => None,
            Ok(Err(NoRoom::Overloaded)) => Some(Err(RpcError::Overloaded {
                rank: self.job_rank(self.rank()),
                reason: format!("its handlers have {MAX_UNCOUNTED} calls unanswered"),
            })),
        };
        let entered = enter(&mut self.state.lock());
        let is_prompt = entered.is_some();
        let id = entered.unwrap_or_else(|| self.await_room(call, started, deadline, enter));
        let id = id.inspect_err(|error| self.blame(Some(callee), error))?;
        let timeout = if is_prompt { timeout } else { deadline.saturating_duration_since(clock::now()) };
        Ok((
            Sent { id, callee, started, deadline, site },
            Request { id, action, nested, timeout, types, object, name: name.into() },
        ))
    }

    /// Waits until the call can `enter` its window.
    fn await_room(
        self: &Arc<Self>,
        &Call { callee, name, site, .. }: &Call<'_>,
        started: Instant,
        deadline: Instant,
        enter: impl Fn(&mut State) -> Option<Result<u64>>,
    ) -> Result<u64> {
        loop {
            let until = deadline.min(started + self.warnings.due_after(site));
            match self.block(started, until, Interest::Window(callee), false, &enter) {
                Some(entered) => return entered,
                None if until == deadline => return Err(self.timeout_error(callee, name, clock::since(started))),
                None if self.warnings.claim(site, clock::since(started)) => {
                    let [own, callee] = [self.rank(), callee].map(|rank| self.job_rank(rank));
                    warn(&format!(
                        "rank {own} has waited {} s to call `{name}` on rank {callee}, at {site}; its window is full \
                         of calls that rank {callee} has not answered",
                        clock::since(started).as_secs()
                    ));
                }
                None => {}
            }
        }
    }

    /// Waits until the call ends, or gives `None` at `until`. `wait` is kept from one wait for the call to the next.
    pub(crate) fn wait(
        self: &Arc<Self>,
        sent: &Sent,
        function: &str,
        wait: &mut Option<Wait>,
        until: Instant,
    ) -> Result<Option<Outcome>> {
        if let Some(outcome) = self.state.lock().calls.take(sent.id) {
            return Ok(Some(outcome));
        }
        let (_yielded, now) = (yield_permit()?, clock::now());
        let wait = wait.get_or_insert_with(|| Wait::new(sent, now));
        let outcome = self.await_outcome(sent, function, wait, (now, until.min(sent.deadline)), false);
        Ok(outcome.or_else(|| (until >= sent.deadline).then(|| self.give_up(sent.id))))
    }

    fn await_outcome(
        self: &Arc<Self>,
        sent: &Sent,
        function: &str,
        wait: &mut Wait,
        (mut now, until): (Instant, Instant),
        backlog: bool,
    ) -> Option<Outcome> {
        loop {
            let (pause, ready) = (until.min(wait.next_look), |state: &mut State| state.calls.take(sent.id));
            let outcome = self.block(now, pause, Interest::Call(sent.id), backlog, ready);
            if outcome.is_some() || pause == until {
                return outcome;
            }
            now = clock::now();
            self.look_at(sent, function, wait, now);
        }
    }

    /// Gives the outcome, or else has `waker` woken when there is one.
    pub(crate) fn poll(
        self: &Arc<Self>,
        sent: &Sent,
        function: &str,
        wait: &mut Option<Wait>,
        waker: &Waker,
    ) -> Option<Outcome> {
        let now = clock::now();
        let wait = wait.get_or_insert_with(|| Wait::new(sent, now));
        if (wait.next_look..sent.deadline).contains(&now) {
            self.look_at(sent, function, wait, now);
        }
        self.update(|state| {
            state.calls.take(sent.id).or_else(|| {
                state.calls.watch(sent.id, waker, Some(wait.next_look), &mut state.effects);
                state.pool.hurry();
                note_awaits_call();
                None
            })
        })
    }

    pub(crate) fn has_ended(&self, sent: &Sent) -> bool {
        self.state.lock().calls.has_ended(sent.id) || clock::now() >= sent.deadline
    }

    /// Ends a call now, and gives its outcome.
    pub(crate) fn give_up(self: &Arc<Self>, id: u64) -> Outcome {
        self.update(|state| {
            state.calls.give_up(id, &mut state.effects);
            state.calls.take(id).unwrap_or(Outcome::Expired)
        })
    }

    /// Waits until `ready` gives a value: as the driver if it can, and else asleep.
    fn block<T>(
        self: &Arc<Self>,
        mut now: Instant,
        deadline: Instant,
        interest: Interest,
        mut backlog: bool,
        mut ready: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let mut state = self.state.lock();
        let mut turn = None;
        let result = loop {
            let result = ready(&mut state);
            if result.is_some() || now >= deadline {
                break result;
            }
            // While others sleep on the leader, displacing it would only mean waking it again.
            if turn.is_none() && (state.listeners() == 0 || state.pool.driver().is_none()) {
                let earlier = state.pool.driver();
                turn = state.pool.drive(Driver::Caller);
                state.displaced |= turn.is_some() && earlier.is_some();
            }
            state.interrupt |= std::mem::take(&mut backlog) && turn.is_none();
            if self.settle(&mut state) {
                continue;
            }
            now = match turn {
                Some(turn) => self.drive(&mut state, turn, Some(deadline)),
                None => self.park(&mut state, interest, deadline),
            };
            if turn.is_some() && state.runnable_since().is_some() {
                state.pool.hurry();
            }
        };
        if turn.is_some() {
            state.pool.stop_driving(now);
        }
        if (turn.is_some() || backlog) && (state.listeners() > 0 || self.links.has_backlog()) {
            state.interrupt = true;
            state.pool.hurry();
        }
        self.settle(&mut state);
        result
    }

    fn park(self: &Arc<Self>, state: &mut Locked<'_>, interest: Interest, deadline: Instant) -> Instant {
        thread_local! {
            static UNPARK: Waker = Arc::new(Unpark(thread::current())).into();
        }
        let State { calls, effects, parked, .. } = &mut **state;
        let waker = UNPARK.try_with(Waker::clone).unwrap_or_else(|_| Arc::new(Unpark(thread::current())).into());
        match interest {
            Interest::Call(id) => calls.watch(id, &waker, None, effects),
            Interest::Window(callee) => calls.watch_window(callee, &waker),
        }
        *parked += 1;
        MutexGuard::unlocked(state, || thread::park_timeout(deadline.saturating_duration_since(clock::now())));
        state.parked -= 1;
        clock::now()
    }
}
