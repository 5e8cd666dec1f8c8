//! The calls whose handlers have started and not ended, so that a cancellation or a timeout can reach them.

use std::collections::{BTreeSet, HashMap};
use std::hash::BuildHasherDefault;
use std::task::Waker;
use std::time::Instant;

use super::Effects;
use super::calls::IdHasher;
use crate::call_context::Cancelled;
use crate::link::wire::{Action, Status};

/// A call's caller and id.
pub(crate) type Key = (usize, u64);

struct Call {
    action: Action,
    deadline: Instant,
    /// The worker while the handler runs, and its responder.
    holders: u8,
    cancelled: Option<Cancelled>,
    task: Option<Waker>,
}

#[derive(Default)]
pub(crate) struct Started {
    calls: HashMap<Key, Call, BuildHasherDefault<IdHasher>>,
    /// The deadlines of those that have a responder. A handler on a thread can only look at the clock itself.
    timers: BTreeSet<(Instant, Key)>,
}

impl Started {
    pub(super) fn len(&self) -> usize {
        self.calls.len()
    }

    /// Whether a caller still waits for any.
    pub(crate) fn are_awaited(&self) -> bool {
        self.calls.values().any(|call| call.cancelled.is_none())
    }

    pub(super) fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|&(deadline, _)| deadline)
    }

    pub(super) fn begin(&mut self, key: Key, action: Action, deadline: Instant) {
        self.calls.entry(key).or_insert(Call { action, deadline, holders: 0, cancelled: None, task: None }).holders +=
            1;
    }

    /// Counts a responder.
    pub(crate) fn defer(&mut self, key: Key) {
        if let Some(call) = self.calls.get_mut(&key) {
            call.holders += 1;
            self.timers.insert((call.deadline, key));
        }
    }

    pub(crate) fn end(&mut self, key: Key, effects: &mut Effects) {
        let Some(call) = self.calls.get_mut(&key) else { return };
        call.holders -= 1;
        if call.holders == 0 {
            self.timers.remove(&(call.deadline, key));
            self.calls.remove(&key).and_then(|call| call.task).into_iter().for_each(|task| effects.discard(task));
        }
    }

    /// Has `task` woken when the call is cancelled, and tells whether it is.
    pub(crate) fn watch(&mut self, key: Key, task: &Waker, effects: &mut Effects) -> bool {
        let Some(call) = self.calls.get_mut(&key) else { return true };
        if !call.task.as_ref().is_some_and(|known| known.will_wake(task)) {
            call.task.replace(task.clone()).into_iter().for_each(|earlier| effects.discard(earlier));
        }
        call.cancelled.is_some()
    }

    /// Tells the handler, and frees the call's place in its caller's window. The caller ignores a second response.
    pub(super) fn cancel(&mut self, key @ (caller, id): Key, responds: bool, effects: &mut Effects) {
        let Some(call) = self.calls.get_mut(&key).filter(|call| call.cancelled.is_none()) else { return };
        call.cancelled = Some(Cancelled::new(caller, id));
        effects.wakers.extend(call.task.take());
        // The release of a value must not overtake its creation.
        if responds && !matches!(call.action, Action::Create | Action::Release) {
            effects.respond(caller, id, Status::Skipped, "");
        }
    }

    /// Cancels the calls of one caller that want a reply, or all calls.
    pub(super) fn cancel_all(&mut self, caller: Option<usize>, effects: &mut Effects) {
        let is_lost =
            |(key, call): &(&Key, &Call)| caller.is_none_or(|caller| key.0 == caller && call.action != Action::OneWay);
        let keys = Vec::from_iter(self.calls.iter().filter(is_lost).map(|(key, _)| *key));
        keys.into_iter().for_each(|key| self.cancel(key, false, effects));
    }

    pub(super) fn expire(&mut self, now: Instant, effects: &mut Effects) {
        while let Some(&(deadline, key)) = self.timers.first().filter(|(deadline, _)| *deadline <= now) {
            self.timers.remove(&(deadline, key));
            self.cancel(key, true, effects);
        }
    }
}
