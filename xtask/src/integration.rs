//! `cargo xtask integration`: the tests that start real processes, and the slower suites.

use crate::{Flags, Result, shell};

const USAGE: &str = "\
Usage: cargo xtask integration [FLAGS]

With no flag, runs the multi-process tests.

  --namespaces   jobs that span hosts, which are network namespaces (needs root and iproute2)";

pub(crate) fn run(mut flags: Flags) -> Result {
    if flags.help() {
        println!("{USAGE}");
        return Ok(());
    }
    let namespaces = flags.switch("--namespaces");
    flags.finish()?;
    if namespaces {
        return run_ignored("namespaces::");
    }
    shell::run(&mut shell::cargo("test --package dist-tests --package dist-launch"))
}

/// Runs the ignored tests whose path has `filter` in it.
fn run_ignored(filter: &str) -> Result {
    shell::run(&mut shell::cargo(&format!("test --package dist-tests --test job -- --ignored {filter}")))
}
