//! `cargo xtask train`: the example in `examples/train`, under `distrun`.

use std::process::Command;

use crate::{Flags, Result, gpu, shell};

pub(crate) fn run(mut flags: Flags) -> Result {
    let ranks: usize = flags.value("--ranks")?.unwrap_or(2);
    let (device, features) = if gpu::is_chosen(&mut flags)? { ("cuda", "dist-train/cuda") } else { ("cpu", "") };
    let programs = shell::build_release_with(&["dist-launch", "dist-train"], features)?;
    let mut distrun = Command::new(programs.join("distrun"));
    distrun.args(["--raw", "--quiet", "-n", &ranks.to_string()]);
    shell::exec(distrun.arg(programs.join("dist-train")).args(["--device", device]).args(flags.rest()))
}
