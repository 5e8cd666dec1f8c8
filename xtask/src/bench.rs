//! `cargo xtask bench`: the multi-process benchmark in `benches`.

use std::process::Command;

use crate::{Flags, Result, shell};

pub(crate) fn run(flags: Flags) -> Result {
    let benchmark = shell::build_release(&["dist-benches"])?.join("dist-bench");
    shell::exec(Command::new(benchmark).args(flags.rest()))
}
