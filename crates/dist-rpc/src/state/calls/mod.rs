//! The calls that this rank has made.
//!
//! Every request keeps its room in the window until its first response. One that is given up gets that once its callee
//! has heard, so a caller with short timeouts cannot flood a server either.

mod waits;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{BuildHasherDefault, Hasher};
use std::mem::replace;
use std::panic::Location;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use self::waits::Label;
use super::window::Window;
use super::{Effects, Outcome, Unsent};
use crate::link::wire::{Note, Status};
use crate::{RpcError, RpcOptions};

/// How many calls that no window counts may be unanswered.
pub(crate) const MAX_UNCOUNTED: usize = 1 << 18;

/// Where in the program a call was made.
pub(crate) type Site = &'static Location<'static>;

/// How flood control sees a call.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Cost {
    Bytes(usize),
    /// A handler's call, which must never wait.
    Nested,
    /// Must never fail either. There is at most one for each remote value.
    Release,
    /// The program carries the request, so no response may ever come.
    Carried,
    /// It waits for room in the window, and nothing of it has been sent.
    Unsent,
}

#[derive(Clone)]
pub(crate) struct NewCall<'a> {
    pub(crate) callee: usize,
    pub(crate) deadline: Instant,
    pub(crate) cost: Cost,
    /// The function's name, if nobody will wait for the response.
    pub(crate) one_way: Option<&'a str>,
    pub(crate) nested: Option<NestedCall<'a>>,
    /// Kept until the response, so that a remote value outlives the calls on it.
    pub(crate) keep: Option<&'a Arc<dyn Send + Sync>>,
}

/// A call that a handler makes, and may wait for.
#[derive(Clone, Copy)]
pub(crate) struct NestedCall<'a> {
    /// The caller and the id of the call that the handler serves.
    pub(crate) parent: (usize, u64),
    pub(crate) function: &'a str,
    pub(crate) site: Site,
    pub(crate) started: Instant,
}

/// The one-way calls that one callee has not answered, and the last of their deadlines.
pub(crate) struct OneWayCalls {
    pub(crate) count: usize,
    pub(crate) deadline: Instant,
}

#[derive(Debug, PartialEq)]
pub(crate) enum NoRoom {
    WindowFull,
    Overloaded,
}

pub(crate) struct Calls {
    rank: usize,
    next_id: u64,
    entries: HashMap<u64, Entry, BuildHasherDefault<IdHasher>>,
    windows: Vec<Window>,
    uncounted: usize,
    /// Calls that are unanswered and that nobody has given up.
    live: usize,
    /// When to wake the tasks that await calls. A thread keeps its own time.
    timers: BTreeSet<(Instant, u64)>,
}

struct Entry {
    callee: usize,
    deadline: Instant,
    /// `None` once answered.
    cost: Option<Cost>,
    keep: Option<Arc<dyn Send + Sync>>,
    phase: Phase,
    /// Its key in `timers`, if it is there.
    timer: Instant,
    label: Option<Box<Label>>,
}

enum Phase {
    Wanted(Option<Waker>),
    /// Nobody will take the outcome. A one-way call has its name here, for a warning.
    Detached(Option<Box<str>>),
    Ended(Outcome),
    Forgotten,
}

impl Calls {
    /// Ids count up from `first_id` and are never used twice.
    pub(crate) fn new(rank: usize, ranks: usize, options: &RpcOptions, first_id: u64) -> Self {
        Self {
            rank,
            next_id: first_id,
            entries: HashMap::default(),
            windows: (0..ranks).map(|_| Window::new(options)).collect(),
            uncounted: 0,
            live: 0,
            timers: BTreeSet::new(),
        }
    }

    pub(crate) fn grow(&mut self, ranks: usize, options: &RpcOptions) {
        self.windows.resize_with(ranks, || Window::new(options));
    }

    pub(crate) fn live(&self) -> usize {
        self.live
    }

    pub(crate) fn awaited_by_tasks(&self) -> usize {
        self.timers.len()
    }

    pub(crate) fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|&(deadline, _)| deadline)
    }

    pub(crate) fn begin(&mut self, call: &NewCall<'_>) -> Result<u64, NoRoom> {
        match call.cost {
            Cost::Bytes(bytes) => self.windows[call.callee].enter(bytes).then_some(()).ok_or(NoRoom::WindowFull)?,
            Cost::Nested | Cost::Carried if self.uncounted >= MAX_UNCOUNTED => return Err(NoRoom::Overloaded),
            Cost::Unsent => {}
            _ => self.uncounted += 1,
        }
        let id = self.next_id;
        self.next_id = id.wrapping_add(1);
        self.live += 1;
        let phase = call.one_way.map_or(Phase::Wanted(None), |name| Phase::Detached(Some(name.into())));
        let NewCall { callee, deadline, cost, .. } = *call;
        let (keep, label) = (call.keep.cloned(), call.nested.map(Label::nested));
        self.entries.insert(id, Entry { callee, deadline, cost: Some(cost), keep, phase, timer: deadline, label });
        Ok(id)
    }

    /// Sends a call that has begun as [`Cost::Unsent`], once those before it have left and its window has room.
    pub(crate) fn queue(&mut self, call: Unsent, effects: &mut Effects) {
        let callee = call.callee;
        self.windows[callee].unsent.push_back(call);
        self.admit(callee, effects);
    }

    fn admit(&mut self, callee: usize, effects: &mut Effects) {
        let window = &mut self.windows[callee];
        while let Some((id, bytes)) = window.unsent.front().map(|call| (call.request.id, call.args.len())) {
            let entry = self.entries.get_mut(&id).filter(|entry| entry.cost == Some(Cost::Unsent));
            if entry.is_some() && !window.enter(bytes) {
                return;
            }
            let call = window.unsent.pop_front();
            effects.requests.extend(call.filter(|_| entry.is_some()));
            entry.into_iter().for_each(|entry| entry.cost = Some(Cost::Bytes(bytes)));
        }
    }

    pub(crate) fn has_room(&mut self, callee: usize, bytes: usize) -> bool {
        self.windows.get_mut(callee).is_none_or(|window| window.enter(bytes).then(|| window.leave(bytes)).is_some())
    }

    pub(crate) fn joins_batch(&mut self, callee: usize, now: Instant) -> bool {
        self.windows[callee].joins_batch(now)
    }

    /// Wakes `waker` when the callee's window may have room.
    pub(crate) fn watch_window(&mut self, callee: usize, waker: &Waker) {
        let waiters = &mut self.windows[callee].waiters;
        if !waiters.iter().any(|waiter| waiter.will_wake(waker)) {
            waiters.push(waker.clone());
        }
    }

    /// Wakes `waker` when the call ends; with a `wake_at`, which is not after its deadline, also then.
    pub(crate) fn watch(&mut self, id: u64, waker: &Waker, wake_at: Option<Instant>, effects: &mut Effects) {
        if let Some(Entry { phase: Phase::Wanted(task), timer, .. }) = self.entries.get_mut(&id) {
            if !task.as_ref().is_some_and(|task| task.will_wake(waker))
                && let Some(earlier) = task.replace(waker.clone())
            {
                effects.discard(earlier);
            }
            if let Some(wake_at) = wake_at {
                self.timers.remove(&(replace(timer, wake_at), id));
                self.timers.insert((wake_at, id));
            }
        }
    }

    pub(crate) fn has_ended(&self, id: u64) -> bool {
        !matches!(self.entries.get(&id), Some(Entry { phase: Phase::Wanted(_), .. }))
    }

    /// Takes the outcome of a call that has ended.
    pub(crate) fn take(&mut self, id: u64) -> Option<Outcome> {
        let entry = self.entries.get_mut(&id).filter(|entry| matches!(entry.phase, Phase::Ended(_)))?;
        let Phase::Ended(outcome) = replace(&mut entry.phase, Phase::Forgotten) else { return None };
        if entry.cost.is_none() {
            self.entries.remove(&id);
        }
        Some(outcome)
    }

    /// Records a response. One for a call that was never made to `from`, or is already answered, is ignored.
    pub(crate) fn answer(&mut self, from: usize, id: u64, outcome: Outcome, now: Instant, effects: &mut Effects) {
        if let Some(entry) = self.entries.get(&id).filter(|entry| entry.callee == from && entry.cost.is_some()) {
            let is_late = now > entry.deadline && matches!(entry.phase, Phase::Wanted(_));
            self.end(id, if is_late { Outcome::Expired } else { outcome }, effects);
            self.release(id, effects);
        }
    }

    /// Fails the unanswered calls to one rank, or to all.
    pub(crate) fn fail(&mut self, callee: Option<usize>, error: &RpcError, effects: &mut Effects) {
        let windows =
            self.windows.iter_mut().enumerate().filter(|(rank, _)| callee.is_none_or(|callee| callee == *rank));
        windows.for_each(|(_, window)| window.unsent.clear());
        for id in self.select(|entry| entry.cost.is_some() && callee.is_none_or(|callee| callee == entry.callee)) {
            self.end(id, Outcome::Failed(error.clone()), effects);
            self.release(id, effects);
        }
    }

    /// Ends a call as expired unless it has ended, and asks its callee not to start it.
    pub(crate) fn give_up(&mut self, id: u64, effects: &mut Effects) {
        let Some(&Entry { callee, cost, .. }) = self.entries.get(&id).filter(|entry| entry.is_live()) else { return };
        self.end(id, Outcome::Expired, effects);
        if cost == Some(Cost::Unsent) {
            let unsent = &mut self.windows[callee].unsent;
            unsent.iter().position(|call| call.request.id == id).map(|at| unsent.remove(at));
        } else {
            effects.note(callee, Note::Cancel { id });
        }
        if matches!(cost, Some(Cost::Carried | Cost::Unsent)) {
            self.release(id, effects);
        }
    }

    /// Lets a call run on with nobody to take its outcome.
    pub(crate) fn detach(&mut self, id: u64, effects: &mut Effects) {
        if self.entries.get(&id).is_some_and(|entry| entry.cost == Some(Cost::Carried)) {
            self.end(id, Outcome::Expired, effects);
            self.release(id, effects);
        }
        if self.take(id).is_none()
            && let Some(entry) = self.entries.get_mut(&id)
            && let Phase::Wanted(task) = &mut entry.phase
        {
            if let Some(task) = task.take() {
                effects.discard(task);
            }
            self.timers.remove(&(entry.timer, id));
            entry.phase = Phase::Detached(None);
        }
    }

    /// Gives up the awaited calls whose time is over, and wakes the tasks whose timers are due.
    pub(crate) fn expire(&mut self, now: Instant, effects: &mut Effects) {
        while let Some(&(wake_at, id)) = self.timers.first().filter(|(wake_at, _)| *wake_at <= now) {
            self.timers.remove(&(wake_at, id));
            match self.entries.get(&id) {
                Some(Entry { phase: Phase::Wanted(task), deadline, .. }) if now < *deadline => {
                    effects.wakers.extend(task.clone());
                }
                _ => self.give_up(id, effects),
            }
        }
    }

    /// Gives up all calls whose time is over, also those that nobody waits for.
    pub(crate) fn sweep(&mut self, now: Instant, effects: &mut Effects) {
        for id in self.select(|entry| entry.is_live() && entry.deadline <= now) {
            self.give_up(id, effects);
        }
    }

    /// The callees of the calls that are under way, in order.
    pub(crate) fn callees(&self) -> Vec<usize> {
        let callees = self.entries.values().filter(|entry| entry.is_live()).map(|entry| entry.callee);
        BTreeSet::from_iter(callees).into_iter().collect()
    }

    /// Adds the unanswered one-way calls to `by_callee`.
    pub(crate) fn count_one_way(&self, by_callee: &mut BTreeMap<usize, OneWayCalls>) {
        let is_one_way = |entry: &&Entry| matches!(&entry.phase, Phase::Detached(Some(name)) if !name.is_empty());
        for &Entry { callee, deadline, .. } in self.entries.values().filter(is_one_way) {
            let calls = by_callee.entry(callee).or_insert(OneWayCalls { count: 0, deadline });
            (calls.count, calls.deadline) = (calls.count + 1, calls.deadline.max(deadline));
        }
    }

    fn select(&self, wanted: impl Fn(&Entry) -> bool) -> Vec<u64> {
        self.entries.iter().filter(|(_, entry)| wanted(entry)).map(|(&id, _)| id).collect()
    }

    fn end(&mut self, id: u64, outcome: Outcome, effects: &mut Effects) {
        let Some(entry) = self.entries.get_mut(&id).filter(|entry| entry.is_live()) else { return };
        self.live -= 1;
        match replace(&mut entry.phase, Phase::Forgotten) {
            Phase::Wanted(task) => {
                let culprit = entry.label.as_ref().filter(|_| matches!(outcome, Outcome::Expired));
                entry.phase = Phase::Ended(culprit.and_then(|label| label.culprit()).map_or(outcome, Outcome::HeldUp));
                if let Some(task) = task {
                    effects.wakers.push(task);
                    self.timers.remove(&(entry.timer, id));
                }
            }
            // A release has no name. And an agent that stops sees for itself that its calls leave.
            Phase::Detached(Some(name)) if !name.is_empty() => match outcome {
                Outcome::Response(Status::Ok, _) | Outcome::Failed(RpcError::Stopped) => {}
                failure => effects.failures.push((entry.callee, name, failure)),
            },
            _ => {}
        }
    }

    /// Frees what an ended call held while it was unanswered.
    fn release(&mut self, id: u64, effects: &mut Effects) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let (callee, window) = (entry.callee, &mut self.windows[entry.callee]);
        match entry.cost.take() {
            Some(Cost::Bytes(bytes)) => {
                window.leave(bytes);
                effects.wakers.append(&mut window.waiters);
            }
            Some(Cost::Unsent) => {}
            _ => self.uncounted -= 1,
        }
        if let Some(kept) = entry.keep.take() {
            effects.discard(kept);
        }
        if matches!(entry.phase, Phase::Forgotten) {
            self.entries.remove(&id);
        }
        self.admit(callee, effects);
    }

    #[cfg(test)]
    pub(super) fn is_clear(&self) -> bool {
        self.entries.is_empty() && self.timers.is_empty() && self.live == 0 && self.uncounted == 0
    }
}

impl Entry {
    fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Wanted(_) | Phase::Detached(_))
    }
}

/// We choose the keys, and they count up, so one multiplication spreads them well enough.
#[derive(Default)]
pub(super) struct IdHasher(u64);

impl Hasher for IdHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }
    fn write_usize(&mut self, rank: usize) {
        self.write_u64(rank as u64);
    }
    fn write_u64(&mut self, id: u64) {
        self.0 = (self.0 ^ id).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    }
    fn finish(&self) -> u64 {
        self.0
    }
}
