//! `cargo xtask train`: the example in `examples/train`, which starts its own ranks as `distrun` does.

use std::process::Command;

use crate::{Flags, Result, gpu, shell};

pub(crate) fn run(mut flags: Flags) -> Result {
    let ranks: usize = flags.value("--ranks")?.unwrap_or(2);
    let (device, features) = if gpu::is_chosen(&mut flags)? { ("cuda", "dist-train/cuda") } else { ("cpu", "") };
    let mut train = Command::new(shell::build_release_with(&["dist-train"], features)?.join("dist-train"));
    shell::exec(train.args(["--ranks", &ranks.to_string(), "--device", device]).args(flags.rest()))
}
