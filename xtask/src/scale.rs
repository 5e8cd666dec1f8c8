//! The suites behind `docs/scaling.md` and `docs/performance.md`.

use std::num::NonZeroU32;

use crate::{Result, ci, shell};

const TEST: &str = "--test scale --";

pub(crate) fn measure() -> Result {
    let test = || ci::test(&format!("{TEST} --quiet --nocapture --ignored figures::"));
    ["4", "16", "64"].into_iter().try_for_each(|ranks| shell::run(test().env("SCALE_RANKS", ranks)))?;
    shell::run(&mut ci::test(&format!("{TEST} --ignored large::")))
}

/// A job over shared memory and one over TCP, side by side.
pub(crate) fn soak(minutes: NonZeroU32) -> Result {
    let mut test = ci::test(&format!("{TEST} --nocapture --test-threads 2 soak::"));
    shell::run(test.env("SOAK_MINUTES", minutes.to_string()))
}
