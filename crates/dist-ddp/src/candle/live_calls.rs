//! What a model keeps of its units' calls, so that no graph keeps itself alive.
//!
//! A graph holds a call's closure, which may capture a cell, which may hold a part of that graph. So a tensor that has
//! escaped into a cell does not own its call's inputs, and a closure is dropped once it is two steps old.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use candle_core::Tensor;
use parking_lot::Mutex;

type Inputs = Arc<[Tensor]>;

/// A call's closure, until it is taken away.
pub(super) type Closure<F> = Mutex<Option<Arc<F>>>;

pub(super) trait Release: Send + Sync {
    fn release(&self);
}

impl<F: Send + Sync> Release for Closure<F> {
    fn release(&self) {
        let closure = self.lock().take();
        drop(closure);
    }
}

/// Dropping inputs or a closure drops other calls, which come here, so that is never done under the lock.
#[derive(Default)]
pub(super) struct LiveCalls(Mutex<State>);

#[derive(Default)]
struct State {
    /// By unit: the serial number of its latest call, and that call's inputs once it is gone.
    latest: HashMap<usize, (u64, Option<Inputs>)>,
    step: u64,
    /// Those of that step, and of the one before.
    closures: [Vec<Weak<dyn Release>>; 2],
}

impl LiveCalls {
    pub(super) fn begin(&self, (unit, serial, step): (usize, u64, u64), closure: Weak<dyn Release>) {
        let (mut state, mut old) = (self.0.lock(), Vec::new());
        if std::mem::replace(&mut state.step, step) != step {
            state.closures.swap(0, 1);
            old = std::mem::take(&mut state.closures[0]);
        }
        let closures = &mut state.closures[0];
        // An evaluation makes any number of calls in one step.
        if closures.len() == closures.capacity() {
            closures.retain(|closure| closure.strong_count() > 0);
        }
        closures.push(closure);
        let earlier = state.latest.insert(unit, (serial, None));
        drop(state);
        drop(earlier);
        release(&old);
    }

    /// Keeps the inputs of a call that is dropped, for a tensor that has escaped from it, until the unit's next call.
    pub(super) fn keep(&self, unit: usize, serial: u64, inputs: &Inputs) {
        if let Some((_, kept)) = self.0.lock().latest.get_mut(&unit).filter(|(latest, _)| *latest == serial) {
            *kept = Some(inputs.clone());
        }
    }

    pub(super) fn clear(&self) {
        let state = std::mem::take(&mut *self.0.lock());
        release(&state.closures.concat());
    }
}

fn release(closures: &[Weak<dyn Release>]) {
    closures.iter().filter_map(Weak::upgrade).for_each(|closure| closure.release());
}
