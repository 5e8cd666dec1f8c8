//! The thread that moves a channel's transfers while the program does something else.
//!
//! A program that begins transfers and waits for them at once is faster by itself. So the thread looks only every
//! millisecond, and steps in if no wait has begun or ended since it last looked. For a future it steps in at once.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use dist_core::error::{Result, TransportError};
use dist_core::process::{clock, spawn_service};

use super::Shared;
use super::state::{Helper, State, Watcher};
use crate::backoff::{Backoff, Effort};
use crate::control::message::ControlMessage;
use crate::endpoint::waits::Busy;

const TICK: Duration = Duration::from_millis(1);
/// After this many ticks with nothing to do, it sleeps until a transfer begins.
const IDLE_TICKS: u32 = 50;
/// How often it asks a silent peer whether that has closed the channel.
const PROBE_GAP: Duration = Duration::from_millis(400);

impl Helper {
    /// Makes sure that the thread will look. If it `is_urgent`, that is now.
    #[inline]
    pub(super) fn call(&mut self, shared: &Arc<Shared>, is_urgent: bool) -> Result<()> {
        let was_ticking = std::mem::replace(&mut self.is_ticking, true);
        match &self.thread {
            Some(thread) if !was_ticking || is_urgent && !self.is_moving => thread.thread().unpark(),
            Some(_) => {}
            None => {
                let own = Arc::clone(shared);
                let thread = spawn_service("dist-messages", move || run(&own));
                self.thread = Some(thread.map_err(|error| TransportError::io("start a thread", error))?);
            }
        }
        Ok(())
    }

    pub(super) fn is_started(&self) -> bool {
        self.thread.is_some()
    }

    /// Tells the thread to end, and gives it for joining.
    pub(super) fn stop(&mut self) -> Option<JoinHandle<()>> {
        self.is_stopped = true;
        self.thread.take().inspect(|thread| thread.thread().unpark())
    }
}

fn run(shared: &Shared) {
    let (mut waits_seen, mut idle_ticks) = (u64::MAX, 0);
    loop {
        let mut state = shared.state.lock();
        if state.helper.is_stopped {
            return;
        }
        let is_neglected = std::mem::replace(&mut waits_seen, state.waits) == state.waits;
        if state.open > 0 && (state.futures > 0 || state.waiters == 0 && is_neglected) {
            state.helper.is_moving = true;
            drop(state);
            while move_once(shared) {}
            idle_ticks = 0;
            continue;
        }
        // A thread that waits moves all transfers, and calls this one when it leaves some behind.
        idle_ticks = if is_neglected { idle_ticks + 1 } else { 0 };
        state.helper.is_ticking = idle_ticks < IDLE_TICKS;
        drop(state);
        if idle_ticks < IDLE_TICKS {
            thread::park_timeout(TICK);
        } else {
            thread::park();
            idle_ticks = 0;
        }
    }
}

/// Waits until something has moved. Gives `false` once the thread is not needed.
fn move_once(shared: &Shared) -> bool {
    let (channel, endpoint) = (&shared.channel, &shared.channel.endpoint);
    let mut backoff = Backoff::new(endpoint.signal(channel.lane), endpoint.spin_policy.for_background());
    let (mut probed_at, mut busy) = (Instant::now(), None);
    loop {
        let (effort, mut until) = (backoff.effort(), None);
        let outcome = shared.with_state(false, |state| {
            let before = state.moves;
            state.advance(channel, effort);
            if effort == Effort::Arm {
                until = Some(end_late_futures(shared, state).min(probed_at + PROBE_GAP));
            }
            if effort == Effort::Arm && probed_at.elapsed() >= PROBE_GAP {
                probed_at = Instant::now();
                let probe = ControlMessage::Probe { channel: channel.id, number: 0, stamp: 0, insist: false };
                let blocked = state.blocked(channel, 0..state.slots.len(), true);
                blocked.iter().for_each(|blocked| endpoint.send_control(blocked.peer, &probe));
            }
            // A future that is woken may end a wait which otherwise looks like a deadlock.
            busy = (state.futures > 0).then(|| busy.take().unwrap_or_else(|| Busy::new(endpoint)));
            let is_needed = state.open > 0 && (state.futures > 0 || state.waiters == 0) && !state.helper.is_stopped;
            state.helper.is_moving = is_needed;
            (!is_needed || state.moves != before).then_some(is_needed)
        });
        match outcome {
            Some(is_needed) => return is_needed,
            None => backoff.pause(until),
        }
    }
}

/// Fails the futures whose time is up, and gives when to look again.
fn end_late_futures(shared: &Shared, state: &mut State) -> Instant {
    let (channel, mut next) = (&shared.channel, PROBE_GAP);
    for slot in 0..if state.futures > 0 { state.slots.len() } else { 0 } {
        let Watcher::Future(_, since, timeout) = state.slots[slot].watcher else { continue };
        let waited = clock::since(since);
        if waited < timeout {
            next = next.min(timeout - waited);
            continue;
        }
        let late = state.blocked(channel, [slot].into_iter(), false).iter().map(|blocked| blocked.peer).collect();
        let call = if state.slots[slot].wish.is_send() { "send" } else { "recv" };
        state.fail(channel, slot, TransportError::Timeout { call: call.to_owned(), waited, late });
    }
    Instant::now() + next
}
