//! The threads, locks and I/O around the agent's [`State`].

mod blame;
mod caller;
mod closing;
mod ending;
mod errors;
mod links;
mod serve;
mod shutdown;
mod slow;
mod worker;

use std::hash::{BuildHasher, RandomState};
use std::mem::take;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use dist_core::log::warn;
use dist_core::process::{at_exit, clock};
use dist_engine::{Busy, Group};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::link::wire::{Head, Note, Request};
use crate::link::{Event, Outgoing, Refusal};
use crate::state::{Driver, Effects, Outbound, Site, State, Unsent, WakeTarget};
use crate::{RpcError, RpcOptions};
pub(crate) use caller::Call;
use links::Links;
pub(crate) use slow::Wait;

/// What an agent, its threads and its handles share.
pub(crate) struct Core {
    pub(crate) group: Group,
    pub(crate) options: RpcOptions,
    pub(crate) timeout: Duration,
    /// Whether a piece may cost a system call, so that a burst of calls should share them.
    batches: bool,
    links: Links,
    state: Mutex<State>,
    /// Tells the simulator that this rank may yet send. Locked only under `state`.
    busy: Mutex<Option<Busy>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    /// These wait on `state`: the standby, idle workers, handlers that want their permits back, and a shutdown.
    standby: Condvar,
    idle: Condvar,
    permit: Condvar,
    ending: Condvar,
    warned: AtomicBool,
    warnings: slow::Warnings,
    one_way_failures: AtomicU64,
    blame: blame::Blame,
}

/// A call that is under way.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sent {
    pub(crate) id: u64,
    pub(crate) callee: usize,
    pub(crate) started: Instant,
    pub(crate) deadline: Instant,
    pub(crate) site: Site,
}

type Locked<'a> = MutexGuard<'a, State>;

impl Core {
    pub(crate) fn start(group: Group, options: RpcOptions) -> Arc<Self> {
        // A random start keeps a response to another agent's carried request from being taken for one of ours.
        let first_id = RandomState::new().hash_one(group.rank());
        let links = Links::new(&group, &options);
        let rank = links.mailbox.rank();
        let core = Arc::new(Self {
            timeout: options.timeout.unwrap_or(group.config().timeout),
            batches: !group.all_shared_memory(),
            state: Mutex::new(State::new(rank, links.mailbox.size(), &options, first_id, clock::now())),
            links,
            busy: Mutex::new(None),
            threads: Mutex::new(Vec::new()),
            standby: Condvar::new(),
            idle: Condvar::new(),
            permit: Condvar::new(),
            ending: Condvar::new(),
            warned: AtomicBool::new(false),
            warnings: slow::Warnings::default(),
            one_way_failures: AtomicU64::new(0),
            blame: blame::Blame::new(),

            group,
            options,
        });
        core.update(|_| {});
        at_exit(&core);
        core
    }

    pub(crate) fn rank(&self) -> usize {
        self.links.mailbox.rank()
    }

    pub(crate) fn size(&self) -> usize {
        self.links.mailbox.size()
    }

    pub(crate) fn job_rank(&self, rank: usize) -> usize {
        self.links.mailbox.job_rank(rank)
    }

    /// Changes the state, on a thread that is not about to serve or drive.
    pub(crate) fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let (timer, was_runnable) = (state.next_timer(), state.runnable_since().is_some());
        let result = change(&mut state);
        if !was_runnable && state.runnable_since().is_some() {
            state.pool.hurry();
        }
        let is_sooner = state.next_timer().is_some_and(|next| timer.is_none_or(|timer| next < timer));
        state.interrupt |= is_sooner;
        self.settle(&mut state);
        result
    }

    /// Acts on all that changes of the state have left to do. Tells whether it released the lock meanwhile.
    fn settle(self: &Arc<Self>, state: &mut Locked<'_>) -> bool {
        let mut unlocked = false;
        loop {
            state.report_if_quiet();
            self.wake_threads(state);
            let interrupt = take(&mut state.interrupt) && state.pool.driver().is_some() || take(&mut state.displaced);
            if state.effects.is_empty() && !interrupt {
                return unlocked;
            }
            let effects = take(&mut state.effects);
            MutexGuard::unlocked(state, || {
                if interrupt {
                    self.links.interrupt();
                }
                self.carry_out(effects);
            });
            unlocked = true;
        }
    }

    fn wake_threads(self: &Arc<Self>, state: &mut Locked<'_>) {
        if state.is_serving() != state.was_serving {
            state.was_serving = !state.was_serving;
            *self.busy.lock() = state.was_serving.then(|| self.group.busy());
        }
        if state.pool.can_resume() {
            self.permit.notify_one();
            let State { effects, resuming_tasks, .. } = &mut **state;
            effects.wakers.append(resuming_tasks);
        }
        if state.stopped().is_some() {
            for sleepers in [&self.standby, &self.idle, &self.permit, &self.ending] {
                sleepers.notify_all();
            }
            return;
        }
        if state.quiet.shutdown_result().is_some() || state.quiet.late.is_some() || state.is_draining {
            self.ending.notify_all();
        }
        let runnable = state.runnable_since().is_some();
        match state.pool.thread_to_wake(runnable) {
            None => {}
            Some(WakeTarget::Leader) => state.interrupt = true,
            Some(WakeTarget::Standby) => _ = self.standby.notify_one(),
            Some(WakeTarget::Idle) => _ = self.idle.notify_one(),
            Some(WakeTarget::New) => self.spawn_worker(state),
        }
    }

    fn carry_out(self: &Arc<Self>, effects: Effects) {
        let Effects { outbound, requests, wakers, failures, unserved, garbage } = effects;
        for (to, message) in outbound {
            match message {
                Outbound::Note(note) => self.send_note(to, note),
                Outbound::Response { id, status, body } => self.send(to, Head::Response { id, status }, body.into()),
            }
        }
        for Unsent { callee, deadline, request, args } in requests {
            let timeout = deadline.saturating_duration_since(clock::now());
            self.send(callee, Head::Request(Request { timeout, ..request }), args);
        }
        for (callee, function, outcome) in failures {
            self.warn_of_one_way(callee, &function, outcome);
        }
        for (caller, count) in unserved {
            let caller = self.job_rank(caller);
            warn(&format!("the RPC agent has stopped without running {count} one-way calls of rank {caller}"));
        }
        // A panic in a waker or a `drop` has been printed, and must not take one of our threads with it.
        for waker in wakers {
            let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
        }
        for value in garbage {
            let _ = catch_unwind(AssertUnwindSafe(|| drop(value)));
        }
    }

    /// Sends what fits at once, and sees to it that a driver sends the rest.
    fn send(self: &Arc<Self>, to: usize, head: Head<'_>, payload: Outgoing<'_>) {
        if !self.try_send(to, head, payload) {
            self.request_driver();
        }
    }

    /// Sends what fits at once, and tells whether that was all.
    fn try_send(self: &Arc<Self>, to: usize, head: Head<'_>, payload: Outgoing<'_>) -> bool {
        if to != self.rank() {
            return self.links.send(to, &head, payload);
        }
        self.receive_own(Event::Message(head.into_owned(), Ok::<_, Refusal>(payload.into_payload())));
        true
    }

    fn send_note(self: &Arc<Self>, to: usize, note: Note) {
        if to == self.rank() {
            self.receive_own(Event::Note(note));
        } else if !self.links.send_note(to, &note) {
            self.request_driver();
        }
    }

    fn receive_own(self: &Arc<Self>, event: Event) {
        self.update(|state| {
            state.apply(self.rank(), event, clock::now());
            state.interrupt |= state.pool.driver() == Some(Driver::Caller);
        });
    }

    fn request_driver(self: &Arc<Self>) {
        self.update(|state| {
            state.interrupt = true;
            state.pool.hurry();
        });
    }

    /// One round of the driver's work: waits until something happens or `deadline` passes, and gives the time then.
    fn drive(self: &Arc<Self>, state: &mut Locked<'_>, turn: u64, deadline: Option<Instant>) -> Instant {
        let deadline = deadline.into_iter().chain(state.next_timer()).min();
        let interrupts = self.links.interrupts();
        MutexGuard::unlocked(state, || self.links.wait(deadline, interrupts));
        let now = self.take_events(state);
        // A displaced leader may have taken what the driver waits for.
        state.interrupt |= !state.pool.is_turn(turn);
        now
    }

    fn take_events(&self, state: &mut State) -> Instant {
        let now = clock::now();
        state.grow(self.size());
        self.links.take_events(|from, event| state.with_room_for(from).apply(from, event, now));
        self.links.take_congestion(state.ranks(), |caller, congested| state.server.pause(caller, congested));
        state.expire(now);
        now
    }

    fn warn_of_one_way(&self, callee: usize, function: &str, outcome: crate::state::Outcome) {
        let Err(error) = self.interpret(callee, function, Duration::ZERO, outcome) else { return };
        let text = match error {
            RpcError::Timeout { late, .. } => format!("`{function}` may not have run on rank {} in time", late[0]),
            lost @ RpcError::NoConnection { .. } => format!("`{function}` may not have run: {lost}"),
            other => other.to_string(),
        };
        // A program without a subscriber must hear of it, but not be flooded.
        match self.one_way_failures.fetch_add(1, Ordering::Relaxed) + 1 {
            1 => warn(&format!("a one-way call failed: {text}")),
            count if count.is_power_of_two() => {
                warn(&format!("{count} one-way calls have failed, the last so: {text}"))
            }
            _ => tracing::warn!(target: "dist", "a one-way call failed: {text}"),
        }
    }
}
