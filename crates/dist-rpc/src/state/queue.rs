//! The order in which calls are served: nested ones first, since a thread waits for each, then the callers in turn.

use std::collections::VecDeque;

pub(super) struct Queue<T> {
    nested: VecDeque<(usize, T)>,
    callers: Vec<CallerQueue<T>>,
    /// The callers that have a call to serve and are not paused.
    turns: VecDeque<usize>,
    len: usize,
}

struct CallerQueue<T> {
    calls: VecDeque<T>,
    paused: bool,
}

impl<T> Queue<T> {
    pub(super) fn new(ranks: usize) -> Self {
        let mut queue = Self { nested: VecDeque::new(), callers: Vec::new(), turns: VecDeque::new(), len: 0 };
        queue.grow(ranks);
        queue
    }

    pub(super) fn grow(&mut self, ranks: usize) {
        self.callers.resize_with(ranks, || CallerQueue { calls: VecDeque::new(), paused: false });
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn can_pop(&self) -> bool {
        !self.nested.is_empty() || !self.turns.is_empty()
    }

    pub(super) fn push(&mut self, caller: usize, nested: bool, call: T) {
        self.len += 1;
        if nested {
            return self.nested.push_back((caller, call));
        }
        let line = &mut self.callers[caller];
        if line.calls.is_empty() && !line.paused {
            self.turns.push_back(caller);
        }
        line.calls.push_back(call);
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        let call = self.nested.pop_front().map(|(_, call)| call).or_else(|| {
            let caller = self.turns.pop_front()?;
            let calls = &mut self.callers[caller].calls;
            if calls.len() > 1 {
                self.turns.push_back(caller);
            }
            calls.pop_front()
        })?;
        self.len -= 1;
        Some(call)
    }

    /// The calls that a caller has waiting.
    pub(super) fn of(&self, caller: usize) -> impl Iterator<Item = &T> {
        let nested = self.nested.iter().filter(move |(from, _)| *from == caller).map(|(_, call)| call);
        self.callers[caller].calls.iter().chain(nested)
    }

    /// Holds back a caller's calls, except nested ones, or lets them go on.
    pub(super) fn pause(&mut self, caller: usize, paused: bool) {
        self.callers[caller].paused = paused;
        self.settle_turn(caller);
    }

    /// Takes out those of a caller's calls that are `unwanted`.
    pub(super) fn remove(&mut self, caller: usize, unwanted: impl Fn(&T) -> bool) -> Vec<T> {
        let mut removed = extract(&mut self.callers[caller].calls, &unwanted);
        let nested = extract(&mut self.nested, |(from, call)| *from == caller && unwanted(call));
        removed.extend(nested.into_iter().map(|(_, call)| call));
        self.len -= removed.len();
        self.settle_turn(caller);
        removed
    }

    fn settle_turn(&mut self, caller: usize) {
        let line = &self.callers[caller];
        if line.paused || line.calls.is_empty() {
            self.turns.retain(|&turn| turn != caller);
        } else if !self.turns.contains(&caller) {
            self.turns.push_back(caller);
        }
    }
}

fn extract<T>(items: &mut VecDeque<T>, unwanted: impl Fn(&T) -> bool) -> Vec<T> {
    let mut flat = Vec::from(std::mem::take(items));
    let removed = flat.extract_if(.., |item| unwanted(item)).collect();
    *items = flat.into();
    removed
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(queue: &mut Queue<&'static str>) -> Vec<&'static str> {
        std::iter::from_fn(|| queue.pop()).collect()
    }

    #[test]
    fn nested_calls_go_first_and_callers_take_turns() {
        let mut queue = Queue::new(2);
        for (caller, nested, call) in
            [(0, false, "a1"), (0, false, "a2"), (0, false, "a3"), (1, false, "b"), (1, true, "n")]
        {
            queue.push(caller, nested, call);
        }
        assert_eq!(drain(&mut queue), ["n", "a1", "b", "a2", "a3"]);
        assert_eq!(queue.len(), 0);
    }

    #[test]
    fn a_paused_caller_waits_but_its_nested_calls_do_not() {
        let mut queue = Queue::new(2);
        queue.push(0, false, "a1");
        queue.pause(0, true);
        for (caller, nested, call) in [(0, false, "a2"), (0, true, "n"), (1, false, "b"), (1, true, "m")] {
            queue.push(caller, nested, call);
        }
        assert_eq!(queue.remove(1, |_| true), ["b", "m"]);
        assert_eq!(drain(&mut queue), ["n"]);
        queue.pause(0, false);
        assert_eq!(drain(&mut queue), ["a1", "a2"]);
    }
}
