//! What a `Ddp` and one of our optimizers know of each other, by the variable that both hold.
//!
//! candle's `Optimizer` passes only variables and gradients, and the user's own type may stand in between.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Weak};

use candle_core::{Tensor, TensorId, Var};
use parking_lot::Mutex;

use crate::candle::device::TensorBuffer;
use crate::optim::Moments;

static ENTRIES: LazyLock<Mutex<HashMap<TensorId, Weak<Entry>>>> = LazyLock::new(Mutex::default);

/// Each side's part ends with that side.
#[derive(Debug)]
pub(in crate::candle) struct Entry {
    id: TensorId,
    share: Mutex<Weak<Range<usize>>>,
    state: Mutex<Weak<State>>,
}

/// What an optimizer keeps for some of a variable's `elements`.
#[derive(Debug)]
pub(in crate::candle) struct State {
    pub(in crate::candle) elements: Range<usize>,
    pub(super) moments: Moments<TensorBuffer>,
    steps: AtomicU64,
}

impl Entry {
    pub(in crate::candle) fn of(var: &Var) -> Arc<Self> {
        let mut entries = ENTRIES.lock();
        entries.get(&var.id()).and_then(Weak::upgrade).unwrap_or_else(|| {
            let entry = Arc::new(Self { id: var.id(), share: Mutex::default(), state: Mutex::default() });
            entries.insert(var.id(), Arc::downgrade(&entry));
            entry
        })
    }

    /// Says that this rank updates only these elements, for as long as `share` lives.
    pub(in crate::candle) fn set_share(&self, share: Option<&Arc<Range<usize>>>) {
        *self.share.lock() = share.map(Arc::downgrade).unwrap_or_default();
    }

    pub(super) fn share(&self) -> Option<Range<usize>> {
        self.share.lock().upgrade().map(Arc::unwrap_or_clone)
    }

    pub(super) fn keep(&self, elements: Range<usize>, moments: Moments<TensorBuffer>) -> Arc<State> {
        let state = Arc::new(State { elements, moments, steps: AtomicU64::new(0) });
        *self.state.lock() = Arc::downgrade(&state);
        state
    }

    /// That of the last of our optimizers that was given the variable, if it is still there.
    pub(in crate::candle) fn state(&self) -> Option<Arc<State>> {
        self.state.lock().upgrade()
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let mut entries = ENTRIES.lock();
        if entries.get(&self.id).is_some_and(|entry| entry.strong_count() == 0) {
            entries.remove(&self.id);
        }
    }
}

impl State {
    pub(in crate::candle) fn tensors(&self) -> Vec<(&'static str, Tensor)> {
        self.moments.named().map(|(name, buffer)| (name, buffer.parts().0.detach())).collect()
    }

    pub(in crate::candle) fn steps(&self) -> u64 {
        self.steps.load(Ordering::Relaxed)
    }

    pub(super) fn set_steps(&self, steps: u64) {
        self.steps.store(steps, Ordering::Relaxed);
    }
}
