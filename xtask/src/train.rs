//! `cargo xtask train`: the example in `examples/train`, under `distrun`.

use std::process::Command;

use crate::{Flags, Result, shell};

pub(crate) fn run(mut flags: Flags) -> Result {
    let ranks: usize = flags.value("--ranks")?.unwrap_or(2);
    let programs = shell::build_release(&["dist-launch", "dist-train"])?;
    let mut distrun = Command::new(programs.join("distrun"));
    distrun.args(["--raw", "--quiet", "-n", &ranks.to_string()]);
    shell::exec(distrun.arg(programs.join("dist-train")).args(flags.rest()))
}
