//! Things that pair up across ranks by the order in which they are made, and the threads that make them.
//!
//! Two threads have no order that other ranks share. So those of one parent come from its owner, which is the thread
//! that made it or last called it, and then from one other thread at a time. Anything else fails the job. The first of
//! two rivals cannot know of the second, so each other thread waits a little for a rival when it first makes one.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::call_log::this_thread;
use crate::endpoint::Endpoint;
use crate::failure::{Cause, Failure, Scope};
use crate::link::flow::Unhashed;

const RIVAL_TIME: Duration = Duration::from_millis(500);
/// `thread::scope` returns a moment before its threads have ended.
const ENDING_TIME: Duration = Duration::from_millis(100);

/// Names something by the channel that it comes from, so that threads with channels of their own need not agree on an
/// order in which they make things.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub(crate) family: u64,
    pub(crate) number: u64,
}

struct Thread {
    /// Rises with each thread that is started.
    number: u64,
    life: Weak<()>,
}

impl Thread {
    fn current() -> Self {
        thread_local!(static LIFE: Arc<()> = Arc::default());
        let mut number = Unhashed::default();
        std::thread::current().id().hash(&mut number);
        Self { number: number.finish(), life: LIFE.try_with(Arc::downgrade).unwrap_or_default() }
    }

    fn has_ended(&self) -> bool {
        let began = Instant::now();
        while self.life.strong_count() > 0 && began.elapsed() < ENDING_TIME {
            std::thread::sleep(ENDING_TIME / 200);
        }
        self.life.strong_count() == 0
    }
}

pub(crate) struct CreationOrder {
    endpoint: Arc<Endpoint>,
    /// The channel of the parent's collective calls.
    channel: u64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    owner: Option<u64>,
    /// The parent's calls when the last thing was made.
    calls: u64,
    /// By kind, how many have been made.
    counts: HashMap<u64, u64>,
    /// By kind, the thread that made the last one, unless that was the owner.
    other_threads: HashMap<u64, Thread>,
    /// The last thread that waited for a rival.
    waited: Option<u64>,
}

impl CreationOrder {
    pub(crate) fn new(endpoint: Arc<Endpoint>, channel: u64) -> Self {
        let state = State { owner: Some(Thread::current().number), ..State::default() };
        Self { endpoint, channel, state: Mutex::new(state) }
    }

    /// The owner is this thread from now on or, without `is_here`, the next that makes something.
    pub(crate) fn set_owner(&self, is_here: bool) {
        self.state.lock().owner = is_here.then(|| Thread::current().number);
    }

    /// The number, from 1, of the next thing of a kind. Without `is_checked` the caller answers for the order.
    pub(crate) fn next(&self, kind: u64, is_checked: bool) -> u64 {
        let (endpoint, mut state) = (&self.endpoint, self.state.lock());
        let number = *state.counts.entry(kind).and_modify(|count| *count += 1).or_insert(1);
        if !is_checked || endpoint.is_forked_child() {
            return number;
        }
        let (me, parent) = (Thread::current(), endpoint.call_logs.lock().get(self.channel).cloned());
        let (calls, caller) = parent.map_or((0, 0), |call_log| (call_log.calls(), call_log.user()));
        if std::mem::replace(&mut state.calls, calls) != calls && caller == this_thread() {
            (state.owner, state.other_threads) = (None, HashMap::new());
        }
        let is_owner = *state.owner.get_or_insert(me.number) == me.number;
        // Threads that follow one another do so in the order of their starts. In a race they would not on every rank.
        let has_made_way = |last: &Thread| (is_owner || last.number < me.number) && last.has_ended();
        let is_rival =
            state.other_threads.remove(&kind).is_some_and(|last| last.number != me.number && !has_made_way(&last));
        let waits = !is_owner && state.waited.replace(me.number) != Some(me.number);
        state.other_threads.extend((!is_owner).then_some((kind, me)));
        drop(state);
        if is_rival {
            let what = "made communicators, groups or agents from one parent, which may have paired wrongly; make them on one thread, and hand them out";
            let cause = Cause::ConcurrentUse { rank: endpoint.rank(), what: what.to_owned() };
            endpoint.declare(Failure { scope: Scope::Job, cause });
        } else if waits {
            endpoint.control_events.wait_for(RIVAL_TIME, || endpoint.is_aborted.load(Acquire));
        }
        number
    }
}
