//! `cargo xtask integration --valgrind`: tests on real processes, each of which runs under memcheck.

use std::fs;

use crate::{Result, ci, shell};

/// Each test binary, and the arguments that pick tests. They leave out what moves gigabytes or takes time.
const TESTS: [(&str, &str); 3] = [
    (
        "conformance",
        "shm_processes::every_length tcp_processes::every_length shm_processes::a_batch tcp_processes::a_batch \
         shm_processes::mailboxes tcp_processes::mailboxes shm_processes::calls_that_differ shm_processes::a_panic \
         shm_processes::what_was_sent tcp_processes::what_was_sent shm_processes::survivors tcp_processes::survivors",
    ),
    (
        "collectives",
        "two_processes_over two_processes_with_large buffers_may_start calls_keep_their_order different_plans_over_shared",
    ),
    ("rpc", "backends::shared_memory backends::tcp a_killed_rank"),
];

/// Ranks end through `process::exit` with threads still running, so only memory that nothing points to is a leak.
const OPTIONS: &str = "--quiet --trace-children=yes --fair-sched=yes --leak-check=full --show-leak-kinds=definite";

pub(crate) fn run() -> Result {
    let logs = shell::target_dir().join("valgrind");
    let cannot = |error| format!("cannot use {}: {error}", logs.display());
    let _ = fs::remove_dir_all(&logs);
    fs::create_dir_all(&logs).map_err(cannot)?;
    let log = format!("--log-file={}/%p", logs.display());
    let suppressions = format!("--suppressions={}", shell::root().join("xtask/valgrind.supp").display());
    let runner: Vec<_> = ["valgrind", &log, &suppressions].into_iter().chain(OPTIONS.split(' ')).collect();
    let outcome = TESTS.into_iter().try_for_each(|(binary, tests)| {
        let mut test = ci::test(&format!("--test {binary} --config"));
        test.arg(format!("target.'cfg(unix)'.runner = {runner:?}"));
        shell::run(test.args(["--", "--test-threads", "1"]).args(tests.split_whitespace()))
    });
    // A rank's exit status fails no test, so each process has a log, which must stay empty.
    let files = fs::read_dir(&logs).map_err(cannot)?;
    let texts: Vec<_> =
        files.map(|file| fs::read_to_string(file?.path())).collect::<std::io::Result<_>>().map_err(cannot)?;
    let faulty = texts.iter().filter(|text| !text.is_empty()).inspect(|text| eprintln!("{text}")).count();
    let summary = format!("valgrind complained about {faulty} of {} processes", texts.len());
    if faulty > 0 {
        return Err(summary);
    }
    println!("{summary}");
    outcome
}
