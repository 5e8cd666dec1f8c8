//! The pool's threads. [`Pool`](crate::state::Pool) explains their roles.

use std::cell::{Cell, OnceCell};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use dist_core::log::warn;
use dist_core::process::{clock, spawn};
use parking_lot::MutexGuard;

use super::{Core, Locked};
use crate::state::{Driver, Job, StandbyAction, State};
use crate::{CallContext, Result, RpcError};

/// How long a thread that is not needed stays.
const IDLE_LIFETIME: Duration = Duration::from_secs(10);
/// How long a handler waits to get a permit back. Those that have them may be waiting for a lock that it holds.
const RESUME_TIMEOUT: Duration = Duration::from_secs(10);

/// More than a main thread's, so that code which runs there also runs as a handler.
const STACK_BYTES: usize = 16 << 20;

thread_local! {
    /// The agent that this thread works for.
    static AGENT: OnceCell<Arc<Core>> = const { OnceCell::new() };
    static HAS_PERMIT: Cell<bool> = const { Cell::new(false) };
}

/// Runs `handler`, which must not unwind, as the server of a call and the holder of a permit of the pool.
pub(super) fn as_handler<T>(call: CallContext, handler: impl FnOnce() -> T) -> T {
    CallContext::set_current(Some(call));
    HAS_PERMIT.set(true);
    let result = handler();
    HAS_PERMIT.set(false);
    CallContext::set_current(None);
    result
}

/// A handler's permit while others may use it. Dropping this waits to get one back.
pub(super) struct Yielded(Arc<Core>);

/// Gives up this thread's permit in its pool, if it has one, for the time of a wait.
pub(super) fn yield_permit() -> Result<Option<Yielded>> {
    let Some(core) = HAS_PERMIT.get().then(|| AGENT.with(|core| core.get().cloned())).flatten() else {
        return Ok(None);
    };
    if !core.update(|state| state.pool.yield_permit()) {
        let reason = format!("{} of its handlers are waiting for calls", core.options.max_waiting_handlers);
        return Err(RpcError::Overloaded { rank: core.job_rank(core.rank()), reason });
    }
    HAS_PERMIT.set(false);
    Ok(Some(Yielded(core)))
}

impl Drop for Yielded {
    fn drop(&mut self) {
        let core = &self.0;
        let mut state = core.state.lock();
        state.pool.want_permit_back();
        let may_resume = |state: &mut State| state.pool.can_resume() || state.stopped().is_some();
        if !clock::wait_for(&core.permit, &mut state, RESUME_TIMEOUT, may_resume) {
            warn("a handler goes on beyond the pool's size; does it hold a lock across a call?");
        }
        state.pool.resume();
        HAS_PERMIT.set(true);
        core.settle(&mut state);
    }
}

impl Core {
    pub(super) fn is_own_thread(&self) -> bool {
        AGENT.try_with(|core| core.get().is_some_and(|core| std::ptr::eq(&**core, self))).unwrap_or(false)
    }

    pub(super) fn spawn_worker(self: &Arc<Self>, state: &mut Locked<'_>) {
        let core = Arc::clone(self);
        match spawn(thread::Builder::new().name("dist-rpc".to_owned()).stack_size(STACK_BYTES), move || core.work()) {
            Ok(thread) => {
                let mut threads = self.threads.lock();
                threads.retain(|thread| !thread.is_finished());
                threads.push(thread);
            }
            Err(error) => {
                state.pool.arrive();
                state.pool.thread_ended();
                let reason = format!("cannot start a thread: {error}");
                if state.pool.threads() == 0 {
                    state.stop(RpcError::Internal { reason });
                } else if !self.warned.swap(true, Ordering::Relaxed) {
                    warn(&format!("the RPC agent serves with fewer threads than it wants: {reason}"));
                }
            }
        }
    }

    fn work(self: Arc<Self>) {
        AGENT.with(|core| _ = core.set(Arc::clone(&self)));
        let mut state = self.state.lock();
        let mut eager = state.pool.arrive();
        let mut now = clock::now();
        while state.stopped().is_none() {
            if eager && let Some(job) = state.start_job() {
                now = self.run(&mut state, job, now);
            } else if eager && let Some(turn) = state.pool.drive(Driver::Leader) {
                eager = self.lead(&mut state, turn, &mut now);
            } else {
                let Some(needed) = self.rest(&mut state) else { break };
                (eager, now) = (needed, clock::now());
            }
        }
        self.settle(&mut state);
        state.pool.thread_ended();
        self.ending.notify_all();
        if state.pool.threads() == 0 && std::mem::take(&mut state.last_thread_closes) {
            drop(state);
            self.close_links(Duration::MAX);
        }
    }

    /// Drives until there is a call to serve, or a caller takes over. Tells whether this thread is still needed.
    fn lead(self: &Arc<Self>, state: &mut Locked<'_>, turn: u64, now: &mut Instant) -> bool {
        loop {
            if !state.pool.is_turn(turn) {
                if state.runnable_since().is_some() {
                    state.pool.hurry();
                }
                return state.pool.arrive();
            }
            if state.runnable_since().is_some() || state.stopped().is_some() {
                state.pool.stop_driving(*now);
                return true;
            }
            if !self.settle(state) {
                *now = self.drive(state, turn, None);
            }
        }
    }

    /// Stands by, or else idles. Gives whether to act now, or `None` if the thread should end.
    fn rest(self: &Arc<Self>, state: &mut Locked<'_>) -> Option<bool> {
        if state.pool.become_standby() {
            while state.stopped().is_none() {
                self.settle(state);
                let runnable_since = state.runnable_since();
                match state.pool.standby_action(clock::now(), runnable_since) {
                    _ if state.stopped().is_some() => break,
                    StandbyAction::TakeOver => return Some(true),
                    StandbyAction::SleepFor(tick) => _ = self.standby.wait_for(state, tick),
                    StandbyAction::Sleep => self.standby.wait(state),
                }
            }
            return None;
        }
        state.pool.become_idle();
        self.settle(state);
        let retirement = clock::now() + IDLE_LIFETIME;
        while !state.pool.take_wakeup() {
            if state.stopped().is_some() || clock::now() >= retirement {
                state.pool.retire_idle();
                return None;
            }
            self.idle.wait_until(state, clock::wake_time(retirement));
        }
        Some(state.pool.arrive())
    }

    /// Serves one call with a permit that is already taken for it, and gives the time afterwards.
    fn run(self: &Arc<Self>, state: &mut Locked<'_>, job: Job, now: Instant) -> Instant {
        self.settle(state);
        let more_to_come = state.server.ready_since().is_some() && state.pool.driver().is_none();
        let key = (job.caller, job.request.id);
        let all_sent = MutexGuard::unlocked(state, || self.serve(job, now, more_to_come));
        state.pool.finish_handler();
        let State { server, effects, .. } = &mut **state;
        server.started.end(key, effects);
        self.links.take_congestion(state.ranks(), |caller, congested| state.server.pause(caller, congested));
        // Whoever drives next sends what is queued, but a driver that is there already may be asleep.
        if state.pool.driver().is_some() {
            state.interrupt |= !all_sent;
        }
        clock::now()
    }
}
