//! `cargo xtask ci`: every check that CI runs, the quick ones first.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use crate::shell::{self, cargo};
use crate::{Flags, Result, gpu};

const USAGE: &str = "\
Usage: cargo xtask ci [--only STEP]

Runs these steps in order: fmt, python, clippy, doc, macos, test, api, hosts, loom.
`python` is skipped without ruff and mypy, `macos` without that target and Xcode, and `hosts` without root and iproute2.";

/// What the tests are built with. It leaves out the features whose dependencies take minutes to compile: `burn`, `cuda`
/// and `hub`.
pub(crate) const WORKSPACE: &str =
    "--locked --workspace --no-default-features --features dist-rs/default,dist-tests/candle,dist-tests/nccl";
const MACOS: &str = "aarch64-apple-darwin";

/// `cargo test` with these words. All suites use CI's features, so that they share one build.
pub(crate) fn test(words: &str) -> Command {
    cargo(&format!("test {WORKSPACE} {words}"))
}

struct Step {
    name: &'static str,
    /// What it needs and cannot find.
    missing: Option<&'static str>,
    commands: Vec<Command>,
}

pub(crate) fn run(mut flags: Flags) -> Result {
    if flags.help() {
        println!("{USAGE}");
        return Ok(());
    }
    let only: Option<String> = flags.value("--only")?;
    flags.finish()?;
    let mut steps = steps()?;
    steps.retain(|step| only.as_ref().is_none_or(|only| only == step.name));
    if steps.is_empty() {
        return Err(format!("there is no such step\n\n{USAGE}"));
    }

    let mut summary = String::new();
    for Step { name, missing, mut commands } in steps {
        let outcome = match missing {
            Some(missing) => format!("skipped: needs {missing}"),
            None => {
                eprintln!("\n== {name}");
                let start = Instant::now();
                commands.iter_mut().try_for_each(shell::run)?;
                format!("passed in {:.0} s", start.elapsed().as_secs_f64())
            }
        };
        summary += &format!("\n{name:<8}{outcome}");
    }
    eprintln!("{summary}");
    Ok(())
}

fn steps() -> Result<Vec<Step>> {
    let step = |name, commands| Step { name, missing: None, commands };
    let python = ["ruff check", "ruff format --check", "mypy .", "python3 -m unittest discover -s benches/peers"];
    let has_python = ["ruff --version", "mypy --version"].into_iter().all(|line| output(line).is_some());
    let has_macos = output("xcrun --find cc").is_some()
        && output(&format!("rustc --print target-libdir --target {MACOS}"))
            .is_some_and(|path| Path::new(&path).exists());
    let has_namespaces = output("unshare --net ip link").is_some();

    let hosts = "--test job --test faults -- --ignored namespaces:: --skip after_a_minute";
    let mut clippy = with_every_feature("clippy --all-targets")?;
    clippy.args(["--", "-D", "warnings"]);
    let mut doc = with_every_feature("doc --no-deps")?;
    doc.env("RUSTDOCFLAGS", "-D warnings");
    // Other flags would otherwise replace everything that the other steps have built.
    let mut loom = cargo("test --locked --package dist-engine --lib loom --target-dir");
    loom.arg(shell::target_dir().join("loom")).env("RUSTFLAGS", "--cfg loom");

    Ok(vec![
        step("fmt", vec![cargo("fmt --all --check")]),
        Step { missing: (!has_python).then_some("ruff and mypy"), ..step("python", python.map(command).into()) },
        step("clippy", vec![clippy]),
        step("doc", vec![doc]),
        Step {
            missing: (!has_macos).then_some("Xcode's C compiler, and `rustup target add aarch64-apple-darwin`"),
            ..step("macos", vec![cargo(&format!("check --locked --package dist-collectives --target {MACOS}"))])
        },
        // This includes a short chaos run, and a few histories.
        step("test", vec![test("--no-fail-fast")]),
        step("api", vec![cargo("xtask api --check")]),
        Step { missing: (!has_namespaces).then_some("root and iproute2"), ..step("hosts", vec![test(hosts)]) },
        step("loom", vec![loom]),
    ])
}

/// Cargo for a step that compiles no code, with every feature of the crates. All such steps share what they check.
pub(crate) fn with_every_feature(words: &str) -> Result<Command> {
    let features = "dist-tests/candle,dist-tests/nccl,dist-burn-example/burn,dist-gpu-check/cuda,dist-train/cuda,dist-torch/python,dist-rs/s3";
    gpu::without_kernels(&format!("{words} --locked --workspace --features {features}"))
}

fn command(line: &str) -> Command {
    let (program, args) = line.split_once(' ').unwrap_or((line, ""));
    shell::command(program, args)
}

/// What a command prints, if it can be run and succeeds.
fn output(line: &str) -> Option<String> {
    let output = command(line).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
