//! The slow suites of training, which `cargo xtask integration` runs on request.

use std::env;
use std::path::PathBuf;
use std::process::Stdio;

use crate::Result;
use crate::shell::{self, cargo};

/// Runs the ignored tests of `suite` whose path has `filter` in it.
fn ignored_tests(suite: &str, filter: &str) -> std::process::Command {
    cargo(&format!("test --package dist-ddp --package dist-train --test {suite} -- --ignored --nocapture {filter}"))
}

pub(crate) fn oracle() -> Result {
    let output = shell::command(shell::root().join("benches/peers/run"), "env").stderr(Stdio::inherit()).output();
    let output = output.ok().filter(|output| output.status.success()).ok_or("cannot install PyTorch")?;
    let programs = PathBuf::from(String::from_utf8_lossy(&output.stdout).trim());
    let packages = shell::target_dir().join("python");
    if !packages.join("safetensors").exists() {
        shell::run(
            shell::command(programs.join("python"), "-m pip install -q --no-deps safetensors -t").arg(&packages),
        )?;
    }
    let inherited = env::var_os("PATH").unwrap_or_default();
    let path =
        env::join_paths([programs].into_iter().chain(env::split_paths(&inherited))).map_err(|e| e.to_string())?;
    shell::run(ignored_tests("training", "oracle::").env("PATH", path).env("PYTHONPATH", packages))
}

/// Holds `cases` seeded jobs to one process, and has as many rough but sound models pass the gradient check.
pub(crate) fn properties(cases: u32, first_seed: u32) -> Result {
    let mut test = cargo("test --package dist-ddp --features candle --test training -- property:: are_no_cuts");
    let cases = cases.to_string();
    shell::run(
        test.env("TRAINING_CASES", &cases).env("ROUGH_MODELS", &cases).env("TRAINING_SEED", first_seed.to_string()),
    )
}

pub(crate) fn memory() -> Result {
    shell::run(&mut ignored_tests("train", "memory::"))
}

/// The program fails unless its loss falls.
pub(crate) fn finetune() -> Result {
    let programs = shell::build_release(&["dist-launch", "dist-finetune"])?;
    let mut distrun = shell::command(programs.join("distrun"), "-n 2");
    shell::run(distrun.arg(programs.join("dist-finetune")).args(["--text", "README.md"]))
}

pub(crate) fn burn() -> Result {
    let build =
        "--profile unoptimized --package dist-burn-example --package dist-ddp --features dist-burn-example/burn";
    shell::run(&mut cargo(&format!("clippy {build} --all-targets -- -D warnings")))?;
    shell::run(&mut cargo(&format!("test {build} --bins")))
}
