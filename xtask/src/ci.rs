//! `cargo xtask ci`: every check that CI runs.

use crate::shell::cargo;
use crate::{Flags, Result, shell};

pub(crate) fn run(flags: Flags) -> Result {
    flags.finish()?;
    shell::run(&mut cargo("fmt --all --check"))?;
    shell::run(&mut cargo("clippy --workspace --all-targets -- -D warnings"))?;
    shell::run(&mut cargo("test --workspace"))
}
