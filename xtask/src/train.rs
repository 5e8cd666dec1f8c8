//! `cargo xtask train`: the example in `examples/train`, which starts its own ranks as `distrun` does.

use crate::{Flags, Result, gpu, shell};

pub(crate) fn run(mut flags: Flags) -> Result {
    let ranks: usize = flags.value("--ranks")?.unwrap_or(2);
    let is_on_gpu = gpu::is_chosen(&mut flags)?;
    let profile = if flags.switch("--release") || is_on_gpu { "release" } else { "quick" };
    let (mut train, device) = (gpu::build("dist-train", profile, is_on_gpu)?, if is_on_gpu { "cuda" } else { "cpu" });
    shell::exec(train.args(["--ranks", &ranks.to_string(), "--device", device]).args(flags.rest()))
}
