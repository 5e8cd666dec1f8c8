//! Starting a job: under each launcher, on awkward networks, and with every mistake that users make.

mod launchers;
mod namespaces;
mod one_host;
mod threads;

use std::process::Command;
use std::time::Duration;

use crate::process::{Process, this_test};

const HELLO: &str = env!("CARGO_BIN_EXE_hello");

/// Checks that the processes succeed, and that between them each rank reports these hosts and this transport. Gives
/// what they printed.
fn expect_job(processes: impl IntoIterator<Item = Process>, hosts: &[usize], over: &str) -> String {
    let processes: Vec<_> = processes.into_iter().collect();
    let output: String = processes.into_iter().map(|process| process.finish(true)).collect();
    for rank in 0..hosts.len() {
        let line = format!("rank {rank} of {}: hosts {hosts:?} over {over}", hosts.len());
        assert!(output.contains(&line), "expected {line:?} in:\n{output}");
    }
    output
}

fn with_args<const N: usize>(mut command: Command, args: [&str; N]) -> Command {
    command.args(args);
    command
}
