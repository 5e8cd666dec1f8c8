//! The ids of channels, and remembering in little memory which have been closed.

use std::collections::VecDeque;

use parking_lot::Mutex;

/// The ids of one family are this far apart. It is odd, and spreads them over all bits, as a hash map needs.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
const STEP_INVERSE: u64 = 0xf1de_83e1_9937_733d;
const _: () = assert!(STEP.wrapping_mul(STEP_INVERSE) == 1);

/// How many runs of ids are remembered.
const RUNS_KEPT: usize = 4096;

/// The id of the thing with this `number` in a `family`, which is a hash. Never 0.
pub(crate) fn id(family: u64, number: u64) -> u64 {
    family.wrapping_add(number.wrapping_mul(STEP)).max(1)
}

/// The channels that this rank has closed, so that what still comes for them is dropped. A loop that makes and drops
/// channels of one family adds to one run, however long it goes on.
#[derive(Default)]
pub(crate) struct ClosedChannels(Mutex<VecDeque<Run>>);

#[derive(Clone, Copy)]
struct Run {
    first: u64,
    len: u64,
}

impl ClosedChannels {
    pub(crate) fn add(&self, channel: u64) {
        let (mut runs, mut new) = (self.0.lock(), Run { first: channel.wrapping_mul(STEP_INVERSE), len: 1 });
        runs.retain(|run| {
            let is_before = run.first.wrapping_add(run.len) == new.first;
            let is_adjacent = is_before || new.first.wrapping_add(new.len) == run.first;
            if is_adjacent {
                new = Run { first: if is_before { run.first } else { new.first }, len: new.len + run.len };
            }
            !is_adjacent
        });
        if runs.len() == RUNS_KEPT {
            runs.pop_front();
        }
        runs.push_back(new);
    }

    pub(crate) fn contains(&self, channel: u64) -> bool {
        let place = channel.wrapping_mul(STEP_INVERSE);
        self.0.lock().iter().any(|run| place.wrapping_sub(run.first) < run.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_family_that_is_closed_in_any_order_takes_one_run() {
        let closed = ClosedChannels::default();
        (1..50_000).step_by(3).flat_map(|n| [n, n + 2, n + 1]).for_each(|number| closed.add(id(77, number)));
        assert_eq!(closed.0.lock().len(), 1);
        let asked = [id(77, 0), id(77, 1), id(77, 50_001), id(77, 50_002), id(78, 1)];
        assert_eq!(asked.map(|channel| closed.contains(channel)), [false, true, true, false, false]);
    }
}
