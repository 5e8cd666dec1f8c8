//! `cargo xtask integration`: the tests that start real processes, and the slower suites.

use crate::{Flags, Result, shell};

const USAGE: &str = "\
Usage: cargo xtask integration [FLAGS]

With no flag, runs the multi-process tests.";

pub(crate) fn run(mut flags: Flags) -> Result {
    if flags.help() {
        println!("{USAGE}");
        return Ok(());
    }
    flags.finish()?;
    shell::run(&mut shell::cargo("test --package dist-tests --package dist-launch"))
}
