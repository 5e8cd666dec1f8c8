//! The random numbers that candle draws on a GPU. Left alone, every process would get the same.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use candle_core::{Device, Result};

use crate::random::derive;

/// What candle starts every GPU's generator at.
const CANDLES_OWN: u64 = 299_792_458;
/// The top bits of each seed that is set here, which tell it from one of the program's.
const MARK: u64 = 0xd157;
const FREE_BITS: u32 = 48;

/// The seed that the program has last given the device, or 0.
#[derive(Default)]
pub(in crate::candle) struct DeviceSeed(AtomicU64);

impl DeviceSeed {
    /// Starts a GPU's generator at a seed that follows from the program's and from `stream`.
    pub(in crate::candle) fn turn(&self, device: &Device, stream: u64) -> Result<()> {
        if !device.is_cuda() {
            return Ok(());
        }
        let current = device.get_current_seed()?;
        if current != CANDLES_OWN && current >> FREE_BITS != MARK {
            self.0.store(current, Relaxed);
        }
        device.set_seed(MARK << FREE_BITS | derive(self.0.load(Relaxed), stream) >> (u64::BITS - FREE_BITS))
    }
}
