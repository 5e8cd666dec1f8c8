//! Keeping the inputs of a call whose results are dropped, for a tensor that has escaped from it.
//!
//! That tensor cannot own them, or a cell would keep a whole graph alive through itself. So the model does, for each
//! unit's latest call only.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::Tensor;
use parking_lot::Mutex;

type Inputs = Option<Arc<[Tensor]>>;

/// By unit: the serial number of the call, and its inputs once it is gone.
///
/// Dropping inputs drops other calls, which come here, so that is never done under the lock.
#[derive(Default)]
pub(super) struct LatestCalls(Mutex<HashMap<usize, (u64, Inputs)>>);

impl LatestCalls {
    pub(super) fn begin(&self, unit: usize, serial: u64) {
        let earlier = self.0.lock().insert(unit, (serial, None));
        drop(earlier);
    }

    pub(super) fn keep(&self, unit: usize, serial: u64, inputs: &Arc<[Tensor]>) {
        if let Some((_, kept)) = self.0.lock().get_mut(&unit).filter(|(latest, _)| *latest == serial) {
            *kept = Some(inputs.clone());
        }
    }

    pub(super) fn clear(&self) {
        let all = std::mem::take(&mut *self.0.lock());
        drop(all);
    }
}
